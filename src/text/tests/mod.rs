mod folders;
mod formats;
mod pieces;

use super::*;
use crate::{
    model::Checkpoint,
    testing::{assert_refused, fixture, read_json, reference, seeded},
};
use anyhow::Result;
use proptest::prelude::*;
use serde_json::{Value, json};
use std::{fs, path::Path, sync::LazyLock};
use tempfile::TempDir;

/// Loads the first of these files.
pub(crate) fn load(files: &[(&str, &[u8])]) -> Result<Tokenizer> {
    let folder = TempDir::new().unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
    Tokenizer::load(folder.path().join(files[0].0).to_str().unwrap())
}

/// The `config.json` of a model that is quick to convert.
fn tiny_config(vocab: usize) -> Value {
    json!({
        "model_type": "llama", "vocab_size": vocab, "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1,
        "num_attention_heads": 1, "max_position_embeddings": 4, "rms_norm_eps": 1e-5,
    })
}

/// The pieces that follow the three special tokens and the bytes, from id 259, with their scores.
const PIECES: [(&str, f32); 11] = [
    (" ", -9.0),
    ("a", -9.0),
    ("b", -9.0),
    ("é", -9.0),
    ("aa", -1.0),
    ("ab", -1.0),
    (" a", -3.0),
    ("b ", 0.5),
    ("aab", -2.0),
    ("éa", 2.0),
    (" aa", -1.0),
];

pub(crate) fn tokenizer_bin() -> Vec<u8> {
    let specials = ["<unk>", "\n<s>\n", "\n</s>\n"].map(String::from).into_iter();
    let fixed = specials.chain((0..=255).map(|byte| format!("<0x{byte:02X}>"))).map(|text| (text, 0.0));
    let records = fixed.chain(PIECES.map(|(text, score)| (text.into(), score)));
    let records =
        records.flat_map(|(text, score)| [&score.to_le_bytes(), &(text.len() as u32).to_le_bytes(), text.as_bytes()].concat());
    6u32.to_le_bytes().into_iter().chain(records).collect()
}

fn specials(first: u32) -> Value {
    let flags = |(content, id)| json!({"id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": id == first});
    ["<s>", "</s>", "<é>"].into_iter().zip(first..).map(flags).collect()
}

fn adds_bos(id: u32) -> Value {
    let (bos, text) = (json!({"SpecialToken": {"id": "<s>", "type_id": 0}}), |id| json!({"Sequence": {"id": id, "type_id": 0}}));
    json!({
        "type": "TemplateProcessing", "single": [bos, text("A")], "pair": [bos, text("A"), text("B")],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [id], "tokens": ["<s>"]}},
    })
}

/// As Llama 3's: byte b is id b, then come ` a` (256), `<s>`, `</s>` and `<é>`.
pub(crate) fn byte_level_json() -> Vec<u8> {
    let mut spare = '\u{100}'..;
    let spell = |byte: u8| if matches!(byte, 33..=126 | 161..=172 | 174..) { byte.into() } else { spare.next().unwrap() };
    let vocab: serde_json::Map<_, _> =
        (0..=255).map(spell).map(String::from).chain(["Ġa".into()]).zip((0..).map(Value::from)).collect();
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    let json = json!({
        "added_tokens": specials(257), "pre_tokenizer": byte_level, "decoder": byte_level, "post_processor": adds_bos(257),
        "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "model": {"type": "BPE", "vocab": vocab, "merges": ["Ġ a"]},
    });
    json.to_string().into()
}

/// As Llama 2's: byte b is id b, then come `▁` (256), `a`, `▁a`, `<s>`, `</s>` and `<é>`.
pub(crate) fn sentencepiece_json() -> Vec<u8> {
    let pieces = (0..=255).map(|byte| format!("<0x{byte:02X}>")).chain(["▁", "a", "▁a"].map(String::from));
    let vocab: serde_json::Map<_, _> = pieces.zip((0..).map(Value::from)).collect();
    let json = json!({
        "added_tokens": specials(259), "post_processor": adds_bos(259),
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]},
        "model": {"type": "BPE", "vocab": vocab, "merges": ["▁ a"], "byte_fallback": true},
    });
    json.to_string().into()
}

static SCORED: LazyLock<Tokenizer> = LazyLock::new(|| load(&[("tokenizer.bin", &tokenizer_bin())]).unwrap());
pub(crate) static BYTE_LEVEL: LazyLock<Tokenizer> = LazyLock::new(|| load(&[("tokenizer.json", &byte_level_json())]).unwrap());
static SENTENCEPIECE: LazyLock<Tokenizer> = LazyLock::new(|| load(&[("tokenizer.json", &sentencepiece_json())]).unwrap());

/// llama2.c's way: look at every pair again after each merge.
fn merge_slowly(text: &str) -> Vec<u32> {
    let find = |text: &str| PIECES.iter().position(|piece| piece.0 == text);
    let mut parts: Vec<String> = format!(" {text}").chars().map(String::from).collect();
    loop {
        let scores = parts.windows(2).enumerate().filter_map(|(at, pair)| Some((at, PIECES[find(&pair.concat())?].1)));
        let Some((at, _)) = scores.reduce(|best, next| if next.1 > best.1 { next } else { best }) else { break };
        let right = parts.remove(at + 1);
        parts[at] += &right;
    }
    let ids =
        |part: &String| find(part).map_or(part.bytes().map(|byte| 3 + u32::from(byte)).collect(), |at| vec![259 + at as u32]);
    parts.iter().flat_map(ids).collect()
}

/// The text after each id, and then at the end.
fn stream(tokenizer: &Tokenizer, prompt: &[u32], ids: &[u32]) -> Vec<String> {
    let (mut stream, mut pieces) = (tokenizer.stream(prompt), vec![String::new(); ids.len() + 1]);
    ids.iter().zip(&mut pieces).for_each(|(&id, piece)| stream.push(id, piece).unwrap());
    stream.finish(&mut pieces[ids.len()]);
    pieces
}

#[test]
fn a_prompt_has_one_bos_where_the_tokenizer_adds_it() {
    assert_eq!(BYTE_LEVEL.encode("bcde a</s>").unwrap(), [98, 99, 100, 101, 256, 258]);
    for text in ["b", "<s>b"] {
        assert_eq!(BYTE_LEVEL.encode_prompt(text).unwrap(), [257, 98]);
    }
    assert_eq!(SCORED.encode_prompt("a").unwrap(), [1, 265]);
    assert_eq!(SCORED.encode_prompt("").unwrap(), [1]);
    let mut json: Value = serde_json::from_slice(&byte_level_json()).unwrap();
    json["post_processor"] = Value::Null;
    let settings = br#"{"bos_token": {"content": "</s>"}}"#;
    let without = load(&[("tokenizer.json", json.to_string().as_bytes()), ("tokenizer_config.json", settings)]).unwrap();
    assert_eq!((without.encode_prompt("b").unwrap(), without.encode_prompt("").unwrap()), (vec![98], vec![258]));
}

#[test]
fn a_split_character_waits_for_its_last_byte() {
    let crab = [0xf0, 0x9f, 0xa6, 0x80];
    assert_eq!(stream(&BYTE_LEVEL, &[], &crab), ["", "", "", "🦀", ""]);
    assert_eq!(stream(&SCORED, &[1], &crab.map(|byte| byte + 3)), ["", "", "", "🦀", ""]);
    assert_eq!(stream(&SENTENCEPIECE, &[257, 0xf0, 0x9f, 0xa6], &[0x80]), ["🦀", ""]);
    assert_eq!(stream(&BYTE_LEVEL, &[], &crab[..2]), ["", "", "\u{fffd}"]);
    assert_eq!(stream(&BYTE_LEVEL, &[], &[0xf0, 97, 0x80]), ["", "\u{fffd}a", "\u{fffd}", ""]);
}

#[test]
fn only_the_space_that_encoding_added_is_dropped() {
    assert_eq!(stream(&SCORED, &[1], &[265, 265, 1, 265]), ["a", " a", "\n<s>\n", "a", ""]);
    assert_eq!(stream(&SCORED, &[1, 265], &[265]), [" a", ""]);
    assert_eq!(stream(&SENTENCEPIECE, &[], &[258, 258]), ["a", " a", ""]);
    assert_eq!(stream(&SENTENCEPIECE, &[258], &[258]), [" a", ""]);
}

#[test]
fn special_tokens_keep_their_text_and_padding_has_none() {
    assert_eq!(stream(&BYTE_LEVEL, &[], &[258, 259, 260, u32::MAX]), ["</s>", "<é>", "", "", ""]);
    assert_eq!(stream(&SCORED, &[], &[9999]), ["", ""]);
}

#[test]
fn a_model_takes_only_a_tokenizer_that_fits() {
    let small = Checkpoint::open(fixture("hf-gpt2").to_str().unwrap()).unwrap();
    assert!(Tokenizer::open(&small, None).unwrap().is_none());
    let folder = TempDir::new().unwrap();
    for (name, bytes, size) in [("tokenizer.bin", tokenizer_bin(), "270"), ("tokenizer.json", byte_level_json(), "257")] {
        fs::write(folder.path().join(name), bytes).unwrap();
        assert_refused(Tokenizer::open(&small, folder.path().to_str()), &[size, "203", "`Options::tokenizer`"]);
    }
    let padded = Checkpoint::open("shape:stories260k").unwrap();
    assert_eq!(Tokenizer::open(&padded, folder.path().to_str()).unwrap().unwrap().encode(" a").unwrap(), [256]);
}

#[test]
fn a_shape_has_a_tokenizer_for_every_command() {
    let tokenizer = Tokenizer::open(&Checkpoint::open("shape:llama2-7b").unwrap(), None).unwrap().unwrap();
    assert_eq!(tokenizer.encode_prompt("aé").unwrap(), [97, 0xc3, 0xa9]);
    assert_eq!(tokenizer.encode_prompt("").unwrap(), [10]);
    assert_eq!(tokenizer.decode(&[0xc3, 0xa9, 260, 31_999]).unwrap(), "éat");
    assert_eq!(tokenizer.decode(&tokenizer.encode_chat(&[Message::user("hi")]).unwrap()).unwrap(), "user: hi\nassistant:");
}

#[test]
fn bad_files_are_named_with_the_cause() {
    let (bin, json) = (tokenizer_bin(), byte_level_json());
    let wordpiece =
        String::from_utf8(sentencepiece_json()).unwrap().replace(r#"{"type":"Fuse"}"#, r#"{"type":"BPEDecoder","suffix":"b"}"#);
    let cases: [(&[u8], _); 6] = [
        (&bin[..bin.len() - 1], "truncated at token 269"),
        (b"\x06\0\0\0\0\0\0\0\xff\xff\xff\xff", "truncated at token 0"),
        (&json[..json.len() - 1], "not a whole tokenizer.json"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"{}", "`model`"),
        (wordpiece.as_bytes(), "`decoder`"),
    ];
    for (bytes, cause) in cases {
        assert_refused(load(&[("odd.file", bytes)]), &["odd.file", cause]);
    }
}

#[test]
fn an_id_far_past_the_vocabulary_is_refused_in_any_file() {
    let with_id = |old: &str| String::from_utf8(byte_level_json()).unwrap().replace(old, ":4294967295").into_bytes();
    let cases = [
        ("tokenizer.json", with_id(":256")),
        ("tokenizer.json", with_id(":259")),
        ("tokenizer_config.json", br#"{"added_tokens_decoder": {"4294967295": {"content": "<new>"}}}"#.into()),
        ("added_tokens.json", br#"{"<new>": 4294967295}"#.into()),
    ];
    for (name, bytes) in cases {
        assert_refused(load(&[("tokenizer.json", &byte_level_json()), (name, &bytes)]), &[name, "4294967295", "far past"]);
    }
}

#[test]
fn no_token_covers_more_than_max_token_bytes() {
    assert_eq!([&*BYTE_LEVEL, &SENTENCEPIECE, &SCORED].map(Tokenizer::max_token_bytes), ["<é>".len(), 4, "\n</s>\n".len()]);
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn merging_matches_the_slow_way(text in "[aaab é🦀\n]{1,40}") {
        prop_assert_eq!(SCORED.encode(&text).unwrap(), merge_slowly(&text));
    }

    #[test]
    fn text_survives_a_round_trip(text in "b([a é\n\t\u{0}\u{ad}\u{7f}]|[^▁<]){0,30}") {
        for tokenizer in [&SCORED, &BYTE_LEVEL, &SENTENCEPIECE] {
            prop_assert_eq!(&tokenizer.decode(&tokenizer.encode(&text).unwrap()).unwrap(), &text);
        }
    }

    #[test]
    fn streamed_pieces_join_to_the_librarys_decoding(prompt in "[ab é]{0,5}", ids in prop::collection::vec(0..262u32, 0..30)) {
        static LIBRARY: LazyLock<tokenizers::Tokenizer> = LazyLock::new(|| tokenizers::from_bytes(byte_level_json()).unwrap());
        let start = BYTE_LEVEL.encode(&prompt).unwrap();
        let whole = LIBRARY.decode(&[&start[..], &ids].concat(), &tokenizers::DecodeOptions::keep_specials()).unwrap();
        prop_assert_eq!(prompt + &stream(&BYTE_LEVEL, &start, &ids).concat(), whole);
    }

    #[test]
    fn a_damaged_tokenizer_works_or_is_named(is_json: bool, at: usize, byte in prop_oneof![any::<u8>(), b'0'..=b'9']) {
        let mut bytes = if is_json { byte_level_json() } else { tokenizer_bin() };
        let at = at % bytes.len();
        bytes[at] = byte;
        match load(&[("odd.file", &bytes)]) {
            Ok(tokenizer) => prop_assert!(tokenizer.encode_prompt("aab é").is_ok_and(|ids| tokenizer.decode(&ids).is_ok())),
            Err(error) => prop_assert!(error.to_string().contains("odd.file"), "{error:#}"),
        }
    }
}

pub(crate) const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

pub(crate) fn ids_of(list: &Value) -> Vec<u32> {
    serde_json::from_value(list.clone()).unwrap()
}

#[test]
#[ignore = "needs the reference data"]
fn real_tokenizers_give_the_reference_ids() {
    let local = |name| reference(name).display().to_string();
    let cases = [
        ("openai-community/gpt2".into(), "gpt2", Some(338_025)),
        (SMOLLM2.into(), "smollm2", Some(341_094)),
        (local("tiny/llama2-tokenizer/tokenizer.bin"), "tiny/llama2-tokenizer", None),
        (local("tiny/stories260K/tok512.bin"), "tiny/stories260K", None),
    ];
    for (name, folder, count) in cases {
        let tokenizer = Tokenizer::load(&name).unwrap();
        for case in read_json(&reference(folder).join("tokenize.json")).as_array().unwrap() {
            let (text, ids) = (case["text"].as_str().unwrap(), ids_of(&case["ids"]));
            assert_eq!(tokenizer.encode(text).unwrap(), ids, "{folder}: {text:?}");
            assert_eq!(tokenizer.decode(&ids).unwrap(), text, "{folder}");
        }
        if let Some(count) = count {
            assert_eq!(
                crate::data::read_tokens(&reference("data/tiny_shakespeare.txt"), Some(&tokenizer), 50_257).unwrap().len(),
                count
            );
        }
    }
}

#[test]
#[ignore = "needs the reference data"]
fn gpt2_starts_from_end_of_text_only_with_no_prompt() {
    let tokenizer = Tokenizer::open(&Checkpoint::open("openai-community/gpt2").unwrap(), None).unwrap().unwrap();
    assert_eq!((tokenizer.encode_prompt("").unwrap(), tokenizer.encode_prompt("Hello").unwrap()), (vec![50_256], vec![15_496]));
}
