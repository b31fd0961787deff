//! A text in pieces has the ids that it has as a whole.

use super::*;
use crate::text::pieces::PieceEncoder;

/// With Llama 3's split rule, a normalizer, tokens of several digits and spaces, and a special token that takes the spaces by it.
static INTRICATE: LazyLock<Tokenizer> = LazyLock::new(|| {
    let mut json: Value = serde_json::from_slice(&byte_level_json()).unwrap();
    let merges = ["a a", "aa aa", "1 1", "11 1", "Ġ Ġ", "ĠĠ ĠĠ", "Ġ Ċ", "Ġ a"];
    for (merge, id) in merges[..7].iter().zip(257..) {
        json["model"]["vocab"][merge.replace(' ', "")] = json!(id);
    }
    json["model"]["merges"] = json!(merges);
    json["normalizer"] = json!({"type": "NFC"});
    let pattern = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let split = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false});
    json["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [split, byte_level]});
    (json["added_tokens"][1]["lstrip"], json["added_tokens"][1]["rstrip"]) = (true.into(), true.into());
    load(&[("tokenizer.json", json.to_string().as_bytes())]).unwrap()
});

/// The ids that the sink gets each time, with the smallest pieces.
fn in_pieces(tokenizer: &Tokenizer, parts: &[String]) -> Vec<Vec<u32>> {
    let (mut encoder, mut pieces) = (PieceEncoder::new(&*tokenizer.vocabulary, false, 0), Vec::new());
    let mut sink = |ids: &[u32]| {
        pieces.push(ids.to_vec());
        Ok(())
    };
    parts.iter().for_each(|part| encoder.push(part, &mut sink).unwrap());
    encoder.finish(&mut sink).unwrap();
    pieces
}

#[test]
fn every_kind_of_text_is_cut_by_every_kind_of_tokenizer() {
    for tokenizer in [&SCORED, &BYTE_LEVEL, &SENTENCEPIECE, &INTRICATE] {
        for unit in ["ab a\n", "a", "1", "日本語", "</s>"] {
            let text = unit.repeat(40_000 / unit.len());
            let pieces = in_pieces(tokenizer, std::slice::from_ref(&text));
            assert!(pieces.len() > 4 && pieces.concat() == tokenizer.encode(&text).unwrap(), "{unit:?} by {tokenizer:?}");
        }
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn pieces_give_the_ids_of_the_whole(
        runs in prop::collection::vec(("(a|b|1| |\n|é|e\u{301}|🦀|</s>){1,4}", prop_oneof![1..4usize, 1..3000usize]), 1..16),
    ) {
        let parts = Vec::from_iter(runs.iter().map(|(unit, count)| unit.repeat(*count)));
        for tokenizer in [&SCORED, &BYTE_LEVEL, &SENTENCEPIECE, &INTRICATE] {
            prop_assert!(in_pieces(tokenizer, &parts).concat() == tokenizer.encode(&parts.concat()).unwrap());
        }
    }
}
