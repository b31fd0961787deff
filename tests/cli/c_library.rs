//! The C library, from C and from Python.
#![cfg(unix)]

use super::*;
use std::{
    env::consts::{DLL_PREFIX, DLL_SUFFIX},
    path::PathBuf,
};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Cargo leaves the library beside the test binaries.
fn library() -> PathBuf {
    env::current_exe().unwrap().with_file_name(format!("{DLL_PREFIX}shadelm{DLL_SUFFIX}"))
}

fn compile_and_run(source: &str, arguments: &[&str]) -> String {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("program");
    let flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-Iinclude", source];
    Command::new("cc").current_dir(ROOT).args(flags).arg(library()).arg("-o").arg(&program).assert().success();
    stdout(Command::new(program).current_dir(ROOT).args(arguments).assert())
}

#[test]
fn wrong_use_from_c_gives_errors() {
    assert_eq!(compile_and_run("tests/cli/c_library.c", &[]), "");
}

#[test]
fn the_c_example_streams_the_command_line_s_text() {
    let expected = json("run shape:stories260k -i hello -t 0 -n 40", &[]);
    assert_eq!(compile_and_run("examples/stream.c", &["shape:stories260k", "hello"]), expected["text"]);
}

#[test]
fn embeddings_from_c_are_sentence_transformers() {
    let (model, expected) = (fixture("embed-bert"), read_json(fixture("embed-bert/embeddings.json")));
    let texts = expected["texts"].as_array().unwrap().iter().map(|text| text.as_str().unwrap());
    let printed = compile_and_run("tests/cli/c_embed.c", &Vec::from_iter([model.as_str()].into_iter().chain(texts)));
    assert_eq!(printed.lines().count(), 5);
    for (index, line) in printed.lines().enumerate() {
        assert_close(&serde_json::from_str(line).unwrap(), &expected["folder"][index], 1e-5);
    }
}

#[test]
fn the_python_example_gives_the_expected_ids_and_logits() {
    let folder = fixture("openelm-q8");
    let expected = read_json(format!("{folder}/expected.json"));
    let (prompt, length) = (ids(&expected["prompt_ids"]), numbers(&expected["prompt_ids"]).len());
    for device in DEVICES {
        let mut python = Command::new("python3");
        python.arg(format!("{ROOT}/examples/openelm.py")).arg(library()).arg(format!("{folder}/model.bin"));
        python.args([&vec!["7"; length].join(","), &prompt, "--steps", &(length + 15).to_string()]);
        let printed = stdout(python.args(["--math", "exact", "--device", device]).assert());
        let found: Value = serde_json::from_str(printed.lines().nth(1).unwrap()).unwrap();
        assert_eq!([&found["forward"], &found["generate"]], [&expected["ids"]; 2], "on the {device}");
        assert_close(&found["first_logits"], &numbers(&expected["last_logits"])[..8].into(), 1e-3);
    }
}
