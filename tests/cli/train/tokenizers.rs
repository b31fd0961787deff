//! What a run does with its tokenizer.

use super::*;
use serde_json::json;

const NEW: &str = "train --new stories260k --device cpu --seq 4 --batch 1 --steps 1 --val-every 0";

/// A llama2.c tokenizer of 512 tokens, whose pieces are `stem` and a number.
fn llama2c_tokenizer(stem: &str) -> Vec<u8> {
    let specials = ["<unk>", "\n<s>\n", "\n</s>\n"].map(String::from).into_iter();
    let texts = specials.chain((0..=255).map(|byte| format!("<0x{byte:02X}>"))).chain((259..512).map(|id| format!("{stem}{id}")));
    let records = texts.flat_map(|text| [&[0; 4], &(text.len() as u32).to_le_bytes(), text.as_bytes()].concat());
    6u32.to_le_bytes().into_iter().chain(records).collect()
}

/// A llama2.c shard whose largest id is its last.
fn shard(out: &Out, name: &str, last: u16) -> String {
    let ids = [1u16, 7, 9].repeat(9).into_iter().chain([last]);
    fs::write(out.beside(name), Vec::from_iter(ids.flat_map(u16::to_le_bytes))).unwrap();
    out.beside(name)
}

#[test]
fn a_new_model_starts_and_ends_with_its_tokenizer_s_tokens() {
    // As in GPT-2's own repository, no setting names end-of-text.
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    let end = json!({
        "id": 256, "content": "<|endoftext|>", "special": true, "single_word": false, "lstrip": false, "rstrip": false,
        "normalized": false,
    });
    let alphabet = ('!'..='~').chain('¡'..='¬').chain('®'..='\u{143}');
    let vocab = serde_json::Map::from_iter(alphabet.zip(0..).map(|(letter, id)| (letter.into(), id.into())));
    let model = json!({"type": "BPE", "vocab": vocab, "merges": []});
    let gpt2 = json!({"added_tokens": [end], "pre_tokenizer": byte_level, "decoder": byte_level, "model": model});

    for (tokenizer, start, ends) in [(llama2c_tokenizer("a"), 1, json!([1, 2])), (gpt2.to_string().into(), 256, json!(256))] {
        let out = Out::new();
        fs::write(out.beside("z"), tokenizer).unwrap();
        shadelm(NEW, &["-z", &out.beside("z"), "--data", &shard(&out, "a.bin", 9), "--out", &out.path()]).assert().success();
        for name in ["out/config.json", "out/generation_config.json"] {
            let found = read_json(out.beside(name));
            assert_eq!((&found["bos_token_id"], &found["eos_token_id"]), (&start.into(), &ends), "{name}");
        }
    }
}

#[test]
fn bytes_and_another_tokenizer_s_ids_are_never_mixed() {
    let out = Out::new();
    let (text, bytes, other) = (out.beside("t.txt"), shard(&out, "bytes.bin", 255), shard(&out, "other.bin", 256));
    fs::write(&text, "Now is the winter of our discontent.").unwrap();
    let train = |data: &[&str]| {
        shadelm("train --new stories260k --device cpu --seq 4 --steps 1 --out", &[&[&*out.path()], data].concat())
    };
    for data in [["--data", &text, &other].as_slice(), &["--data", &other, "--val", &text], &["--data", &other, &bytes]] {
        let small = if data.contains(&text.as_str()) { "t.txt" } else { "bytes.bin" };
        assert_fails(&mut train(data), 1, &["other.bin", "256", small, "-z"]);
        assert!(!Path::new(&out.path()).exists());
    }
    train(&["--data", &other]).assert().success();
    assert!(!out.files().contains_key("tokenizer.json"));
}

#[test]
fn a_resume_refuses_another_tokenizer() {
    let out = Out::new();
    let data = shard(&out, "a.bin", 300);
    let train = |tokenizer: &str, stem| {
        fs::write(out.beside(tokenizer), llama2c_tokenizer(stem)).unwrap();
        shadelm(NEW, &["--resume", "--data", &data, "--out", &out.path(), "-z", &out.beside(tokenizer)])
    };
    train("first.bin", "a").assert().success();
    let before = out.files();
    assert_fails(&mut train("second.bin", "b"), 1, &["tokenizer has changed", "first.bin", "second.bin"]);
    assert_fails(&mut shadelm(NEW, &["--resume", "--data", &data, "--out", &out.path()]), 1, &["tokenizer has changed", "none"]);
    train("moved.bin", "a").assert().success();
    assert!(out.files() == before);
}
