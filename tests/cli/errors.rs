//! Bad input ends in a message that names the cause.

use super::*;

#[test]
fn files_that_are_no_model_are_named() {
    let folder = tempfile::tempdir().unwrap();
    let model = fs::read(fixture("llama2c-v0/model.bin")).unwrap();
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n";
    let files = [
        ("cut.bin", &model[..5000], ""),
        ("notes.txt", b"These are notes, and not a model at all.", ""),
        ("lfs.bin", pointer, "LFS"),
    ];
    for (name, bytes, cause) in files {
        let path = folder.path().join(name);
        fs::write(&path, bytes).unwrap();
        assert_fails(&mut shadelm("run --ids 1", &[path.to_str().unwrap()]), 1, &[name, cause]);
    }
    assert_fails(&mut shadelm("run --ids 1", &[folder.path().join("missing.bin").to_str().unwrap()]), 1, &["missing.bin"]);
}

#[test]
fn requests_past_a_limit_are_refused() {
    let long = format!("--ids {}", vec!["1"; 65].join(","));
    let cases = [
        ("--ids 1,203", &["token id 203", "203 tokens"][..]),
        (&long, &["65 tokens", "holds 64"]),
        ("--ids 1 --context 65", &["1 to 64", "65"]),
        ("--ids 1 --memory 100KB", &["too large", "--weights q8"]),
        ("-i hello", &["no tokenizer", "-z"]),
        ("--ids 1 --stop x", &["tokenizer"]),
    ];
    for device in DEVICES {
        for (flags, words) in cases {
            assert_fails(&mut shadelm(&format!("run --device {device} {flags}"), &[&fixture("hf-gpt2")]), 1, words);
        }
    }
    let data = fixture("hf-gpt2/tokens.bin");
    assert_fails(
        &mut shadelm("eval --seq 64 --windows 99 --data", &[&data, &fixture("hf-gpt2")]),
        1,
        &["tokens.bin", "needs 6337"],
    );
    assert_fails(&mut shadelm("run --ids 1 --device abacus", &[&fixture("hf-gpt2")]), 1, &["abacus", "shadelm devices"]);
}

#[test]
fn wrong_usage_exits_with_2() {
    let cases = [
        ("-p hello", "after -i"),
        ("-p 1.5", "top-p"),
        ("-t nan", "temperature"),
        ("--ids 1,x", "`x`"),
        ("--weights q3", "q8"),
        ("--kernels x", "subgroup"),
    ];
    for (flags, word) in cases {
        assert_fails(&mut shadelm(&format!("run shape:stories260k {flags}"), &[]), 2, &[word]);
    }
}

#[test]
fn logits_that_are_not_finite_are_never_sampled() {
    let folder = copy_of("llama2c-v0");
    let path = folder.path().join("model.bin");
    let mut bytes = fs::read(&path).unwrap();
    let middle = bytes.len() / 8 * 4;
    bytes[middle..middle + 4].copy_from_slice(&f32::NAN.to_le_bytes());
    fs::write(&path, bytes).unwrap();
    for device in DEVICES {
        for flags in ["--math exact", "--weights q8"] {
            let mut command = shadelm(&format!("run --ids 1,2 --device {device} {flags}"), &[path.to_str().unwrap()]);
            assert_fails(&mut command, 1, &["not finite"]);
            command.assert().stdout("");
        }
    }
}

#[test]
fn no_output_replaces_an_input_and_only_force_replaces_another_file() {
    let folder = copy_of("hf-gpt2");
    let command = |line: &str| {
        let mut command = shadelm(line, &[]);
        command.current_dir(&folder).env("SHADELM_DEVICE", "cpu");
        command
    };
    let contents = |name: &str| fs::read(folder.path().join(name)).unwrap();
    fs::write(folder.path().join("ids.json"), "[1]").unwrap();
    fs::hard_link(folder.path().join("model.safetensors"), folder.path().join("link")).unwrap();
    command("convert . m.gguf").assert().success();
    for (line, input) in [
        ("run . --ids 1 --trace", "link"),
        ("run . --prompts ids.json --trace", "ids.json"),
        ("bench . --trace", "config.json"),
        ("eval . --data tokens.bin --trace", "./tokens.bin"),
        ("train . --data tokens.* --out out --trace", "tokens.bin"),
        ("tokenize shape:stories260k --data tokens.bin --out", "tokens.bin"),
        ("convert m.gguf --weights q4", "m.gguf"),
    ] {
        let before = contents(input);
        assert_fails(&mut command(&format!("{line} {input} --force")), 1, &[input, "is an input"]);
        assert!(contents(input) == before, "{line}");
    }
    for line in ["run . --ids 1 -n 1 --trace old", "tokenize shape:stories260k -i a --out old", "convert . --format gguf old"] {
        let before = contents("tokens.bin");
        fs::write(folder.path().join("old"), &before).unwrap();
        assert_fails(&mut command(line), 1, &["old exists", "--force"]);
        assert!(contents("old") == before, "{line}");
        command(line).arg("--force").assert().success();
        assert!(contents("old") != before, "{line}");
    }
    assert_fails(&mut command("run . --ids 1 --trace absent/trace.json"), 1, &["absent", "no such folder"]);
}

/// Windows lets nobody rewrite a mapped file.
#[cfg(unix)]
#[test]
fn a_model_that_is_rewritten_gives_an_error_and_not_other_answers() {
    let folder = copy_of("llama2c-v0");
    let path = folder.path().join("model.bin");
    let options = shadelm::Options { device: shadelm::DeviceChoice::Cpu, ..Default::default() };
    let mut engine = shadelm::Engine::load(path.to_str().unwrap(), &options).unwrap();
    let mut feed = || engine.forward(&[shadelm::Feed { sequence: 0, position: 0, tokens: &[1, 2] }]);
    feed().unwrap();
    fs::write(&path, "").unwrap();
    assert!(format!("{:#}", feed().unwrap_err()).contains("model.bin changed on disk"));
}
