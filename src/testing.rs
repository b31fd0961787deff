//! What the unit tests of several modules share.

use proptest::test_runner::{Config, RngSeed};
use serde_json::Value;
use std::{
    env, fs,
    path::{Path, PathBuf},
};

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// The fixtures that are whole models and have this `file`. `SHADELM_CASES` keeps those whose names contain it.
pub fn cases(file: &str) -> Vec<String> {
    let names = fs::read_dir(fixture("")).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let is_case = |name: &String| fixture(name).join(file).exists() && !fixture(name).join("adapter_config.json").exists();
    let wanted = env::var("SHADELM_CASES").unwrap_or_default();
    let cases = Vec::from_iter(names.filter(|name| is_case(name) && name.contains(&wanted)));
    assert!(!cases.is_empty(), "no fixture has {file}");
    cases
}

pub fn reference(name: &str) -> PathBuf {
    Path::new(&env::var_os("SHADELM_REFERENCE").expect("SHADELM_REFERENCE names the reference data")).join(name)
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// The same cases on every run.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Asserts a failure whose message, with its causes, has all of `words`.
#[track_caller]
pub fn assert_refused<T>(result: anyhow::Result<T>, words: &[&str]) {
    let Err(error) = result else { panic!("no error, where one should say {words:?}") };
    let message = format!("{error:#}");
    assert!(words.iter().all(|word| message.contains(word)), "`{message}` should say {words:?}");
}
