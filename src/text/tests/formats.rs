//! Tokenizers that have been through other formats.

use super::*;
use crate::model::Conversion;

const TEMPLATE: &[u8] = b"{% for message in messages %}{{ message.content }}{% endfor %}{{ bos_token }}{{ eos_token }}";
const SETTINGS: &[u8] = br#"{"bos_token": "<s>", "eos_token": "</s>"}"#;

/// Converts a tiny model with this tokenizer to each name in turn, and returns the tokenizer's file of the last.
fn through(tokenizer: &[u8], vocab: usize, names: &[&str]) -> Result<(TempDir, String)> {
    let folder = TempDir::new().unwrap();
    let path = |name: &str| folder.path().join(name).display().to_string();
    let config = tiny_config(vocab).to_string();
    let files = [("config.json", config.as_bytes()), ("tokenizer.json", tokenizer), ("chat_template.jinja", TEMPLATE)];
    files
        .into_iter()
        .chain([("tokenizer_config.json", SETTINGS)])
        .for_each(|(name, bytes)| fs::write(path(name), bytes).unwrap());
    let mut model = Checkpoint::initial(&path("config.json"), 1)?;
    for name in names {
        model.convert(path(name).as_ref(), &Conversion::default())?.tokenizer_left_out.map_or(Ok(()), Err)?;
        model = Checkpoint::open(&path(name))?;
    }
    let Some(TokenizerSource::File(file)) = model.tokenizer else { panic!("{names:?} lost the tokenizer") };
    Ok((folder, file.display().to_string()))
}

fn converted(tokenizer: &[u8], vocab: usize, names: &[&str]) -> Tokenizer {
    let (_folder, file) = through(tokenizer, vocab, names).unwrap();
    Tokenizer::load(&file).unwrap()
}

/// llm.c's file: the bytes, then these tokens, then end-of-text.
fn llmc_file(tokens: &[&str]) -> Vec<u8> {
    let count = 256 + tokens.len() as u32;
    let mut file = bytemuck::cast_slice(&[20_240_328, 2, count + 1, count]).to_vec();
    file.resize(1024, 0);
    file.extend((0..=255).flat_map(|byte| [1, byte]));
    file.extend(tokens.iter().chain(&["<|endoftext|>"]).flat_map(|token| [&[token.len() as u8], token.as_bytes()].concat()));
    file
}

#[test]
fn llmc_joins_the_lowest_id_first_within_each_word() {
    let tokenizer = load(&[("gpt2_tokenizer.bin", &llmc_file(&["bc", "ab", " a", "c ", "abc"]))]).unwrap();
    assert_eq!(tokenizer.encode("abc ab ac<|endoftext|>").unwrap(), [260, 32, 257, 258, 99, 261]);
    assert_eq!(tokenizer.encode_prompt("").unwrap(), [261]);
    assert_eq!(tokenizer.decode(&[258, 0xc3, 0xa9, 261]).unwrap(), " aé<|endoftext|>");
}

#[test]
fn special_tokens_bos_and_the_chat_template_survive() {
    for (json, bos) in [(byte_level_json(), 257), (sentencepiece_json(), 259)] {
        let original = converted(&json, 300, &[]);
        for names in [&["a.gguf"][..], &["a.gguf", "b"], &["a"]] {
            let tokenizer = converted(&json, 300, names);
            assert_eq!(tokenizer.encode_prompt("a<é>").unwrap(), [bos, original.encode("a").unwrap()[0], bos + 2], "{names:?}");
            let chat = tokenizer.encode_chat(&[Message::user("</s>")]).unwrap();
            assert_eq!(chat[chat.len() - 6..], [60, 47, 115, 62, bos, bos + 1], "{names:?}");
            assert_eq!(tokenizer.decode(&[bos + 2, 299]).unwrap(), "<é>", "{names:?}");
        }
    }
}

/// A case's name is the one by which llama.cpp knows its rule.
#[test]
fn each_familys_rule_gives_the_librarys_ids_in_gguf_and_back() {
    let all = read_json(&fixture("tokenizers/rules.json"));
    for case in all["cases"].as_array().unwrap() {
        let (mut json, name) = (case["keys"].clone(), case["name"].as_str().unwrap());
        json["model"] = all["bases"][case["base"].as_str().unwrap()]["model"].clone();
        json["model"]["ignore_merges"] = case["keys"]["model"]["ignore_merges"].clone();
        for names in [&[][..], &["a.gguf"], &["a.gguf", "b"]] {
            let (_folder, file) = through(json.to_string().as_bytes(), 400, names).unwrap();
            let tokenizer = Tokenizer::load(&file).unwrap();
            for (text, ids) in all["texts"].as_array().unwrap().iter().zip(case["ids"].as_array().unwrap()) {
                assert_eq!(json!(tokenizer.encode(text.as_str().unwrap()).unwrap()), *ids, "{name} through {names:?}: {text}");
            }
            if names.len() == 1 {
                let keys = crate::format::gguf::read_keys(&fs::read(file).unwrap().into()).unwrap();
                assert!(keys.0.values().any(|value| value == name), "no key is {name}");
            }
        }
    }
}

#[test]
fn llama2cs_file_comes_back_byte_for_byte() {
    let (_folder, file) = through(&tokenizer_bin(), 270, &["a.gguf", "b.bin", "c", "d/e.bin"]).unwrap();
    assert!(file.ends_with("tok270.bin") && fs::read(file).unwrap() == tokenizer_bin());
}

#[test]
fn llama2cs_chat_format_survives() {
    let chats = [
        vec![Message::user("ab")],
        vec![Message::system("s"), Message::user("u"), Message::assistant(" a"), Message::user("v")],
        vec![Message::user("u"), Message::assistant("aa"), Message::user("v")],
    ];
    // From GGUF, a folder has no copy of llama2.c's own file.
    for names in [&["a.gguf"][..], &["a.gguf", "b"]] {
        let tokenizer = converted(&tokenizer_bin(), 270, names);
        for chat in &chats {
            assert_eq!(tokenizer.encode_chat(chat).unwrap(), SCORED.encode_chat(chat).unwrap(), "{names:?}");
        }
        assert_refused(tokenizer.encode_chat(&[Message::assistant("a")]), &["user and assistant in turn"]);
    }
}

#[test]
fn a_tokenizer_that_a_format_cannot_hold_is_named() {
    let spaced =
        String::from_utf8(byte_level_json()).unwrap().replace(r#""add_prefix_space":false"#, r#""add_prefix_space":true"#);
    assert_refused(through(spaced.as_bytes(), 300, &["a.gguf"]), &["tokenizer.json", "pre_tokenizer"]);
    assert_refused(through(&byte_level_json(), 300, &["a.bin"]), &["only SentencePiece"]);
    let (_folder, file) = through(&byte_level_json(), 300, &["a.gguf"]).unwrap();
    let mut bytes = fs::read(file).unwrap();
    let at = bytes.windows(5).position(|window| window == b"gpt-2").unwrap();
    bytes[at..at + 5].copy_from_slice(b"bloom");
    assert_refused(load(&[("a.gguf", &bytes)]), &["a.gguf", "tokenizer.ggml.pre", "bloom", "`Options::tokenizer`"]);
}

#[test]
fn a_bin_file_goes_without_a_tokenizer_that_would_give_other_ids() {
    let (_folder, file) = through(&tokenizer_bin(), 270, &["a"]).unwrap();
    // It is llama2.c's vocabulary, but llama2.c's file stands for Llama 2's chat format.
    let json = fs::read(Path::new(&file).with_file_name("tokenizer.json")).unwrap();
    assert_refused(through(&json, 270, &["a.bin"]), &["cannot hold", "a chat is"]);
}

#[test]
fn a_gguf_file_that_names_no_bos_or_eos_is_read_as_llama_cpp_reads_it() {
    let (_folder, file) = through(&tokenizer_bin(), 270, &["a.gguf"]).unwrap();
    let mut bytes = fs::read(file).unwrap();
    for key in [b"bos_token_id", b"eos_token_id"] {
        let at = bytes.windows(key.len()).position(|window| window == key).unwrap();
        bytes[at..at + 3].copy_from_slice(&key[..3].to_ascii_uppercase());
    }
    let tokenizer = load(&[("a.gguf", &bytes)]).unwrap();
    assert_eq!(tokenizer.encode_prompt("a").unwrap(), [1, 265]);
    assert_eq!(tokenizer.with_end_tokens(Generation::default(), 270).end_tokens, [2]);
}

#[test]
fn a_missing_tokenizers_error_gives_the_flag() {
    for (vocab, hint) in [(50_257, "= openai-community/gpt2`"), (32_000, "= tokenizer.bin`"), (512, "= tok512.bin`")] {
        assert!(no_tokenizer(vocab).contains(hint));
    }
}

/// Quadratic work on this word would take hours.
#[test]
fn one_unbroken_word_of_megabytes_is_encoded() {
    let word = "a".repeat(2 << 20);
    let llmc = load(&[("a.bin", &llmc_file(&["aa", "aaaa"]))]).unwrap();
    assert_eq!(llmc.encode(&word).unwrap().len(), word.len() / 4);
    assert_eq!(load(&[("a.bin", &tokenizer_bin())]).unwrap().encode(&word).unwrap().len(), word.len() / 2);
}

static FILES: LazyLock<[Vec<u8>; 3]> = LazyLock::new(|| {
    let gguf = |json: Vec<u8>| through(&json, 264, &["a.gguf"]).map(|(_folder, file)| fs::read(file).unwrap()).unwrap();
    [llmc_file(&["aa", "ab"]), gguf(byte_level_json()), gguf(sentencepiece_json())]
});

static PAIRS: LazyLock<[[Tokenizer; 2]; 3]> = LazyLock::new(|| {
    let pair = |file: Vec<u8>, names| [converted(&file, 270, &[]), converted(&file, 270, names)];
    [pair(byte_level_json(), &["a.gguf"][..]), pair(sentencepiece_json(), &["a.gguf"]), pair(tokenizer_bin(), &["a.gguf"])]
});

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn gguf_gives_the_ids_of_its_source(text in "[ab][aaab é🦀\n1']{0,30}") {
        for [original, converted] in &*PAIRS {
            let ids = converted.encode(&text).unwrap();
            prop_assert_eq!((&ids, &converted.decode(&ids).unwrap()), (&original.encode(&text).unwrap(), &text));
        }
    }

    #[test]
    fn a_damaged_file_works_or_is_named(which in 0..3usize, at: usize, byte: u8, cut: bool) {
        let mut bytes = FILES[which].clone();
        // Half of the changes fall among the first fields.
        let at = at / 2 % if at.is_multiple_of(2) { 16 } else { bytes.len() };
        bytes[at] = byte;
        bytes.truncate(if cut { at + 1 } else { usize::MAX });
        match load(&[("odd.file", &bytes)]) {
            Ok(tokenizer) => prop_assert!(tokenizer.encode_prompt("aab é").map_or(true, |ids| tokenizer.decode(&ids).is_ok())),
            Err(error) => prop_assert!(error.to_string().contains("odd.file"), "{error:#}"),
        }
    }
}
