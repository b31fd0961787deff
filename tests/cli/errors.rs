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
