//! `convert` and `inspect`.

use super::*;
use serde_json::json;
use shadelm::model::Checkpoint;
use tempfile::{TempDir, tempdir};

pub fn path(folder: &TempDir, name: &str) -> String {
    folder.path().join(name).to_str().unwrap().into()
}

fn convert(from: &str, to: &str, flags: &str) {
    shadelm(&format!("convert {flags}"), &[from, to]).assert().success();
}

fn names(folder: impl AsRef<Path>) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// The formats that hold a case without loss, by the name of the output.
fn lossless(case: &str) -> &'static [&'static str] {
    let has_own_file = ["llama2c", "llmc", "gpt_weights", "hf-gpt2", "openelm-q8"].iter().any(|start| case.starts_with(start));
    if has_own_file { &["hf", "model.gguf", "model.bin"] } else { &["hf", "model.gguf"] }
}

#[test]
fn every_case_gives_its_expected_logits_in_every_format_that_holds_it() {
    for case in cases() {
        let folder = tempdir().unwrap();
        for name in lossless(&case) {
            convert(&model_of(&fixture(&case)), &path(&folder, name), "");
            assert_runs_as(&path(&folder, name), &fixture(&case), "cpu");
        }
    }
}

#[test]
fn a_round_trip_gives_the_same_bits() {
    for case in cases() {
        let (folder, model) = (tempdir().unwrap(), model_of(&fixture(&case)));
        let weights = |model: &str| {
            convert(model, &path(&folder, "f32"), "--weights f32 --force");
            let tensors = Checkpoint::open(&path(&folder, "f32")).unwrap().tensors.into_iter();
            // GGUF holds an exponential of `A_log`, and a query scalar only as a factor of the queries' gain.
            let is_recomputed = |name: &str| name.ends_with("A_log") || case == "hf-gemma3" && name.ends_with("q_norm.weight");
            Vec::from_iter(tensors.filter(|(name, _)| !is_recomputed(name)).map(|(name, tensor)| (name, tensor.bytes().to_vec())))
        };
        let original = weights(&model);
        for name in lossless(&case) {
            convert(&model, &path(&folder, name), "");
            assert!(weights(&path(&folder, name)) == original, "{case} through {name}");
        }
    }
}

#[test]
fn the_original_programs_files_come_out_byte_for_byte() {
    for (case, through) in [("llama2c-v2", "a.bin"), ("llama2c-v2-spanning", "a.bin"), ("llmc-v3", "a.gguf"), ("llmc-v5", "a")] {
        let (folder, model) = (tempdir().unwrap(), model_of(&fixture(case)));
        convert(&model, &path(&folder, through), "");
        convert(&path(&folder, through), &path(&folder, "b.bin"), "");
        assert!(fs::read(path(&folder, "b.bin")).unwrap() == fs::read(model).unwrap(), "{case}");
    }
}

#[test]
fn widened_weights_quantize_back_to_the_original_programs_values() {
    for (case, name) in [("gguf-q8_0", "a.gguf"), ("openelm-q8", "a.bin"), ("llama2c-v2", "a.bin")] {
        let folder = tempdir().unwrap();
        convert(&model_of(&fixture(case)), &path(&folder, "wide"), "");
        convert(&path(&folder, "wide"), &path(&folder, name), "--weights q8");
        assert_runs_as(&path(&folder, name), &fixture(case), "cpu");
    }
}

#[test]
fn a_row_that_is_no_multiple_of_a_block_is_written_wider() {
    let folder = tempdir().unwrap();
    convert(&fixture("hf-qwen3"), &path(&folder, "a.gguf"), "--weights q4_0");
    for tensor in &json_lines("inspect --tensors", &[&path(&folder, "a.gguf")])[1..] {
        let expected = match numbers(&tensor["shape"])[..] {
            [1.0, _] => "f32",
            [_, 44.0] => "f16",
            _ => "q4_0",
        };
        assert_eq!(tensor["type"], expected, "{tensor}");
    }
}

#[test]
fn what_a_format_cannot_hold_is_refused_and_leaves_nothing() {
    let folder = tempdir().unwrap();
    for (case, name, flags, cause) in [
        ("hf-llama3", "a.bin", "", "RoPE scaling"),
        ("gguf-q8_0", "a.bin", "", "θ of 10000, not 100000"),
        ("hf-qwen2", "a.bin", "", "no .bin format"),
        ("hf-qwen2", "a.bin", "--format llama2c", "not qwen2"),
        ("hf-llama3", "a", "--format llmc", "not llama"),
        ("hf-gpt2", "a", "--format openelm", "not gpt2"),
        ("hf-gpt2", "a", "--weights q8", "not q8"),
        ("hf-gpt2", "a.bin", "--weights f16", "not f16"),
        ("llama2c-v0", "a.bin", "--weights q4", "not q4"),
        ("hf-openelm", "a.bin", "--weights f32", "not f32"),
        ("hf-gpt2", "a.safetensors", "", "name a folder"),
    ] {
        assert_fails(&mut shadelm(&format!("convert {flags}"), &[&model_of(&fixture(case)), &path(&folder, name)]), 1, &[cause]);
        assert_eq!(names(&folder), [""; 0]);
    }
}

#[test]
fn only_force_replaces_and_it_keeps_other_files() {
    let folder = tempdir().unwrap();
    for name in ["a.gguf", "a"] {
        let out = path(&folder, name);
        convert("shape:stories260k", &out, "");
        assert_fails(&mut shadelm("convert", &[&fixture("hf-gpt2"), &out]), 1, &["exists", "--force"]);
        assert_eq!(json("inspect", &[&out])["family"], "llama");
        assert_eq!(json("tokenize -i aé", &[&out])["ids"], json!([97, 0xc3, 0xa9]));
        assert_fails(&mut shadelm("convert --force --weights f16", &[&out, &out]), 1, &["is an input"]);
        convert("shape:stories260k", &out, "--force --weights f16");
        assert!(json("inspect", &[&out])["types"]["f16"].is_u64());
    }
    fs::write(path(&folder, "a/notes.txt"), "mine").unwrap();
    // This model has no tokenizer to put in place of the one that is there.
    let before = names(path(&folder, "a"));
    assert_fails(&mut shadelm("convert --force", &[&fixture("hf-gpt2"), &path(&folder, "a")]), 1, &["tokenizer.json"]);
    fs::write(path(&folder, "a/llama2c_tokenizer.bin"), "stale").unwrap();
    assert_fails(&mut shadelm("convert --force shape:stories260k", &[&path(&folder, "a")]), 1, &["llama2c_tokenizer.bin"]);
    fs::remove_file(path(&folder, "a/llama2c_tokenizer.bin")).unwrap();
    assert_eq!((names(path(&folder, "a")), &json("inspect", &[&path(&folder, "a")])["family"]), (before, &json!("llama")));

    fs::remove_file(path(&folder, "a/tokenizer.json")).unwrap();
    convert(&fixture("hf-gpt2"), &path(&folder, "a"), "--force");
    assert_eq!(fs::read_to_string(path(&folder, "a/notes.txt")).unwrap(), "mine");
    assert_runs_as(&path(&folder, "a"), &fixture("hf-gpt2"), "cpu");
    assert_eq!(names(&folder), ["a", "a.gguf"]);
}

#[cfg(unix)]
#[test]
fn a_write_that_fails_halfway_leaves_what_was_there() {
    let folder = tempdir().unwrap();
    fs::write(path(&folder, "a.gguf"), "old").unwrap();
    for name in ["a.gguf", "a"] {
        let mut command = Command::new("sh");
        command.args([
            "-c",
            r#"trap "" XFSZ; ulimit -f 64; exec "$@""#,
            "sh",
            env!("CARGO_BIN_EXE_shadelm"),
            "convert",
            "--force",
        ]);
        assert_fails(command.args([fixture("hf-gpt2"), path(&folder, name)]), 1, &["cannot convert", "too large"]);
    }
    assert_eq!((names(&folder), fs::read(path(&folder, "a.gguf")).unwrap()), (vec!["a.gguf".into()], b"old".into()));
}

#[cfg(unix)]
#[test]
fn ctrl_c_leaves_nothing() {
    for name in ["a.gguf", "a"] {
        let folder = tempdir().unwrap();
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_shadelm"));
        let mut child = command.args(["convert", "shape:gpt2-355m", &path(&folder, name)]).spawn().unwrap();
        let has_begun = || names(&folder).first().is_some_and(|hidden| !names(path(&folder, hidden)).is_empty());
        while !has_begun() && child.try_wait().unwrap().is_none() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        signal(&child, "INT");
        assert_eq!((child.wait().unwrap().code(), names(&folder)), (Some(130), vec![]));
    }
}

#[test]
fn end_tokens_and_sampling_survive() {
    let (model, folder) = (copy_of("hf-llama3"), tempdir().unwrap());
    let settings = json!({"eos_token_id": [9, 4, 7, 2], "do_sample": true, "temperature": 0.6, "top_k": 20, "top_p": 0.95});
    fs::write(path(&model, "generation_config.json"), settings.to_string()).unwrap();
    convert(&path(&model, ""), &path(&folder, "a.gguf"), "");
    convert(&path(&folder, "a.gguf"), &path(&folder, "b"), "");
    let found = read_json(path(&folder, "b/generation_config.json"));
    settings.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&found[key], value, "{key}"));
    assert_eq!(read_json(path(&folder, "b/config.json"))["rope_scaling"], read_json(path(&model, "config.json"))["rope_scaling"]);
}

/// The ids are those of `generate(do_sample=False)` in `transformers`.
#[test]
fn greedy_decoding_keeps_the_model_s_repetition_penalty() {
    let model = copy_of("hf-qwen2");
    fs::write(path(&model, "generation_config.json"), r#"{"do_sample": true, "repetition_penalty": 1.1}"#).unwrap();
    convert(&path(&model, ""), &path(&model, "a.gguf"), "");
    for name in ["", "a.gguf"] {
        let found =
            json("run --device cpu --math exact --ids 5,9,33,2,77,41,8,60 -t 0 -n 8 --ignore-eos", &[&path(&model, name)]);
        assert_eq!(ids(&found["ids"]), "179,84,147,5,114,42,52,20");
    }
}

/// llama2.c's fixture, with a weight of the embedding and the last of the head replaced.
fn with_weights(first: f32, last: f32) -> TempDir {
    let folder = copy_of("llama2c-v0-unshared");
    let mut bytes = fs::read(path(&folder, "model.bin")).unwrap();
    bytes[28..32].copy_from_slice(&first.to_le_bytes());
    *bytes.last_chunk_mut().unwrap() = last.to_le_bytes();
    fs::write(path(&folder, "model.bin"), bytes).unwrap();
    folder
}

#[test]
fn every_tensor_that_is_not_finite_is_named() {
    let folder = with_weights(f32::INFINITY, f32::NAN);
    let words = ["not finite", "model.embed_tokens.weight", "lm_head.weight"];
    assert_fails(&mut shadelm("inspect", &[&path(&folder, "model.bin")]), 1, &words);
    assert_fails(&mut shadelm("convert --weights q8", &[&path(&folder, "model.bin"), &path(&folder, "a.bin")]), 1, &words);
    let folder = with_weights(0.0, 1e5);
    assert_fails(
        &mut shadelm("convert --weights f16", &[&path(&folder, "model.bin"), &path(&folder, "a")]),
        1,
        &["lm_head.weight"],
    );
}

#[test]
fn inspect_gives_the_shape_and_what_numpy_gives() {
    let lines = json_lines("inspect --tensors", &[&fixture("hf-openelm")]);
    let expected = json!({
        "format": "Hugging Face", "family": "openelm", "heads": [2, 4, 6], "kv_heads": [1, 2, 3], "ffn": [32, 32, 64],
        "parameters": 25_008, "weight_bytes": 4 * 25_008, "cache_bytes_per_token": 2 * 6 * 8 * 2,
    });
    expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&lines[0][key], value, "{key}"));
    let tensor = lines.iter().find(|line| line["name"] == "transformer.layers.2.ffn.proj_2.weight").unwrap();
    let found = json!([tensor["min"], tensor["max"], tensor["mean"], tensor["deviation"]]);
    assert_close(&found, &json!([-0.029219037, 0.027940299, -0.000136436, 0.007561086]), 1e-7);
    assert!(stdout(shadelm("inspect", &[&fixture("hf-openelm")]).assert()).contains("2 to 6 heads of 8"));
}

#[test]
#[ignore = "needs the reference data"]
fn real_tokenizers_give_the_reference_ids_in_every_format() {
    let (stories, llama2) = (reference("tiny/stories260K/stories260K.bin"), reference("tiny/llama2-tokenizer/tokenizer.bin"));
    let shakespeare = reference("data/tiny_shakespeare.txt");
    // A tiny model with the tokenizer's number of tokens, where the real one would take a while to write.
    let resized = |case: &str, vocab: usize| {
        let folder = copy_of(case);
        let mut config = read_json(path(&folder, "config.json"));
        (config["vocab_size"], config["rope_theta"], config["rope_scaling"]) = (vocab.into(), 1e4.into(), Value::Null);
        fs::write(path(&folder, "config.json"), config.to_string()).unwrap();
        let model = shadelm::model::Checkpoint::initial(&path(&folder, "config.json"), 1).unwrap();
        model.write_huggingface(folder.path()).unwrap();
        folder
    };
    let models = [resized("hf-gpt2", 50_257), resized("hf-llama3", 49_152), resized("hf-llama3", 32_000)];
    for (model, tokenizer, case, chain) in [
        (path(&models[0], ""), GPT2, "gpt2", &["a.gguf", "b", "c.bin", "d.gguf", "e"][..]),
        (path(&models[1], ""), SMOLLM2, "smollm2", &["a.gguf", "b", "c.gguf"]),
        (path(&models[2], ""), &llama2, "tiny/llama2-tokenizer", &["a.gguf", "b.bin", "c", "c/tokenizer.json"]),
        (stories, &reference("tiny/stories260K/tok512.bin"), "tiny/stories260K", &["a.gguf", "b", "c.gguf", "d.bin"]),
    ] {
        let folder = tempdir().unwrap();
        let whole = json("tokenize --data", &[&shakespeare, &model, "-z", tokenizer]);
        let mut from = [model, "-z".into(), tokenizer.into()].to_vec();
        for name in chain {
            if name.ends_with(".json") {
                from.extend(["-z".into(), path(&folder, name)]);
            } else {
                shadelm("convert", &[]).args(&from).arg(path(&folder, name)).assert().success();
                from = vec![path(&folder, name)];
            }
            let source: Vec<_> = from.iter().map(String::as_str).collect();
            assert!(json("tokenize --data", &[&[shakespeare.as_str()], &source[..]].concat()) == whole, "{case} as {name}");
            let (tokenizer, _) = shadelm::text::Tokenizer::of_model(source[0], source.get(2).copied()).unwrap();
            for example in read_json(reference(&format!("{case}/tokenize.json"))).as_array().unwrap() {
                // Only llama2.c's own file takes the text of BOS as plain text.
                if example["text"].as_str().unwrap().starts_with("<s>") && case.starts_with("tiny") && !name.ends_with(".bin") {
                    continue;
                }
                let ids = tokenizer.encode(example["text"].as_str().unwrap()).unwrap();
                assert_eq!(
                    (json!(ids), json!(tokenizer.decode(&ids).unwrap())),
                    (example["ids"].clone(), example["text"].clone()),
                    "{name}"
                );
            }
            if case == "smollm2" {
                let runs = read_json(reference("smollm2/generate.json"));
                let run = runs.as_array().unwrap().iter().find(|run| run["chat"] == true && run["system"].is_null()).unwrap();
                let ids = tokenizer.encode_chat(&[shadelm::Message::user(run["prompt"].as_str().unwrap())]).unwrap();
                assert_eq!(json!(ids), run["prompt_ids"], "{name}");
            }
        }
    }
}
