//! The product as users run it. Tests that need outside data are ignored unless `SHADELM_REFERENCE` is given.

mod c_library;
mod cache;
mod chat;
mod commands;
mod convert;
mod embed;
mod errors;
mod experts;
mod libraries;
mod prompts;
mod quantize;
mod reference;
mod run;
mod serve;
mod speed;
mod tiny_chat;
mod train;

use assert_cmd::{Command, assert::Assert};
use serde_json::Value;
use std::{env, fs, path::Path};

const DEVICES: [&str; 2] = ["cpu", "gpu"];
const GPT2: &str = "openai-community/gpt2";
const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// `flags` are split at spaces, and `rest` are passed as they are.
fn shadelm(flags: &str, rest: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shadelm"));
    command.args(flags.split_whitespace()).args(rest).env_remove("SHADELM_DEVICE");
    command
}

fn stdout(assert: Assert) -> String {
    String::from_utf8(assert.success().get_output().stdout.clone()).unwrap()
}

fn json_lines(flags: &str, rest: &[&str]) -> Vec<Value> {
    stdout(shadelm(flags, rest).arg("--json").assert()).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn json(flags: &str, rest: &[&str]) -> Value {
    let [line] = json_lines(flags, rest).try_into().unwrap();
    line
}

/// Asserts an exit status, and a message that has all of `words` and is no panic.
#[track_caller]
fn assert_fails(command: &mut Command, status: i32, words: &[&str]) {
    let assert = command.assert().code(status);
    let message = String::from_utf8_lossy(&assert.get_output().stderr);
    assert!(words.iter().all(|word| message.contains(word)) && !message.contains("panicked"), "`{message}` should say {words:?}");
}

#[cfg(unix)]
fn signal(child: &std::process::Child, name: &str) {
    Command::new("sh").args(["-c", &format!("kill -{name} {}", child.id())]).assert().success();
}

fn fixture(name: &str) -> String {
    format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// Every fixture that is a whole model with expected values. `SHADELM_CASES` keeps those whose names contain it.
fn cases() -> Vec<String> {
    let names = fs::read_dir(fixture("")).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let expected = |name: &String| fixture(&format!("{name}/expected.json"));
    let mut cases = Vec::from_iter(
        names.filter(|name| Path::new(&expected(name)).exists() && read_json(expected(name))["adapter"].is_null()),
    );
    assert!(cases.len() >= 18, "{cases:?}");
    cases.retain(|name| name.contains(&env::var("SHADELM_CASES").unwrap_or_default()));
    assert!(!cases.is_empty(), "no fixture's name contains SHADELM_CASES");
    cases
}

fn reference(name: &str) -> String {
    format!("{}/{name}", env::var("SHADELM_REFERENCE").expect("SHADELM_REFERENCE names the reference data"))
}

fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().map(|number| number.as_f64().unwrap()).collect()
}

/// A list of ids as `--ids` takes it.
fn ids(list: &Value) -> String {
    numbers(list).iter().map(f64::to_string).collect::<Vec<_>>().join(",")
}

#[track_caller]
fn assert_close(found: &Value, expected: &Value, tolerance: f64) {
    let (found, expected) = (numbers(found), numbers(expected));
    assert!(
        found.len() == expected.len() && found.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= tolerance),
        "{found:?}\n{expected:?}"
    );
}

/// A writable copy of a fixture's folder.
fn copy_of(name: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    copy_files(Path::new(&fixture(name)), folder.path());
    folder
}

fn copy_files(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if from.is_dir() { copy_files(&from, &to) } else { fs::write(to, fs::read(from).unwrap()).unwrap() }
    }
}

/// Checks a case's `expected.json` with exact math.
fn assert_case(folder: &str, device: &str) {
    assert_runs_as(&model_of(folder), folder, device);
}

fn model_of(case: &str) -> String {
    format!("{case}/{}", read_json(format!("{case}/expected.json"))["model"].as_str().unwrap())
}

fn assert_runs_as(model: &str, folder: &str, device: &str) {
    let expected = read_json(format!("{folder}/expected.json"));
    let flags =
        format!("run --device {device} --math exact -t 0 -n 16 --ignore-eos --logits --ids {}", ids(&expected["prompt_ids"]));
    let found = json(&flags, &[model]);
    assert_eq!(found["ids"], expected["ids"], "{model} on the {device}");
    assert_close(&found["logprobs"], &expected["logprobs"], 1e-3);
    assert_close(&found["last_logits"], &expected["last_logits"], 1e-3);
}
