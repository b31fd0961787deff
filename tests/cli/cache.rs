//! `list`, `rm` and `pull`, on a cache in `huggingface_hub`'s layout.
#![cfg(unix)]

use super::*;
use serde_json::json;
use std::os::unix::fs::symlink;

const COMMITS: [&str; 2] = ["1111111111111111111111111111111111111111", "2222222222222222222222222222222222222222"];

/// `me/M` has two revisions that share a blob, and `me/tiny` is a model that runs.
fn cache() -> tempfile::TempDir {
    let cache = tempfile::tempdir().unwrap();
    let add = |folder: &str, commit: &str, name: &str, blob: &str, bytes: &[u8]| {
        let root = cache.path().join(folder);
        let snapshot = root.join("snapshots").join(commit);
        [&snapshot, &root.join("blobs"), &root.join("refs")].into_iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
        fs::write(root.join("blobs").join(blob), bytes).unwrap();
        fs::write(root.join("refs/main"), commit).unwrap();
        symlink(format!("../../blobs/{blob}"), snapshot.join(name)).unwrap();
    };
    add("models--me--M", COMMITS[0], "M-Q8_0.gguf", "a", &[0; 800]);
    add("models--me--M", COMMITS[0], "old.txt", "d", &[0; 7]);
    add("models--me--M", COMMITS[1], "M-Q8_0.gguf", "a", &[0; 800]);
    add("models--me--M", COMMITS[1], "M-Q4_K_M-00001-of-00002.gguf", "b", &[0; 300]);
    add("models--me--M", COMMITS[1], "M-Q4_K_M-00002-of-00002.gguf", "c", &[0; 100]);
    add("models--me--M", COMMITS[1], "mmproj-Q4_K_M.gguf", "e", &[]);
    add("models--me--M", COMMITS[1], "M-UD-Q8_0.gguf", "f", &[]);
    add("datasets--D", COMMITS[0], "train.jsonl", "a", &[0; 50]);
    for name in ["config.json", "model.safetensors"] {
        add("models--me--tiny", COMMITS[0], name, name, &fs::read(fixture(&format!("hf-qwen3/{name}"))).unwrap());
    }
    cache
}

fn on(cache: &Path, flags: &str) -> Command {
    let mut command = shadelm(flags, &["--json"]);
    command.env("HF_HUB_CACHE", cache).env("HF_HUB_OFFLINE", "1");
    command
}

fn sizes(command: &mut Command) -> Vec<Value> {
    let lines = stdout(command.assert());
    lines
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .map(|line| json!([line["name"], line["bytes"]]))
        .collect()
}

#[test]
fn rm_deletes_only_what_it_names_and_only_after_a_yes() {
    let folder = cache();
    let run = |flags: &str| on(folder.path(), flags);
    let before = sizes(&mut run("list"));
    assert_eq!(before[..2], [json!(["datasets/D", 50]), json!(["me/M", 1207])]);
    for answer in ["", "n\n", "yellow\n"] {
        assert_fails(run("rm me/M").write_stdin(answer), 1, &["M-Q8_0.gguf", "Delete?", "nothing was deleted"]);
    }
    assert_fails(&mut run("rm me/M:Q4 --yes"), 1, &["no file Q4"]);
    assert_fails(&mut run("rm me/M:Q8_0 --yes"), 1, &["several files", "M-UD-Q8_0.gguf"]);
    assert_fails(&mut run("rm me/other --yes"), 1, &["not in the cache"]);
    assert_fails(&mut run("rm ../.. --yes"), 1, &["no Hugging Face id"]);
    assert_eq!(sizes(&mut run("list")), before);

    assert_eq!(sizes(run("rm me/M:q4_k_m").write_stdin("Y\r\n")), [json!(["me/M", 400])]);
    assert_eq!(sizes(&mut run(&format!("rm me/M@{} --yes", COMMITS[0]))), [json!(["me/M", 7])]);
    assert_eq!(fs::read(folder.path().join(format!("models--me--M/snapshots/{}/M-Q8_0.gguf", COMMITS[1]))).unwrap().len(), 800);
    assert!(stdout(run("list").assert()).contains("mmproj"));
    assert_eq!(sizes(&mut run("rm me/M --yes")), [json!(["me/M", 800])]);
    assert_eq!(sizes(&mut run("rm hf://datasets/D --yes")), [json!(["datasets/D", 50])]);
    assert_eq!(sizes(&mut run("list")), before[2..]);
}

#[test]
fn pull_reports_a_model_that_is_whole() {
    let folder = cache();
    assert_eq!(sizes(&mut on(folder.path(), "pull me/tiny")), sizes(&mut on(folder.path(), "list"))[2..]);
    assert_fails(&mut on(folder.path(), "pull me/absent"), 1, &["HF_HUB_OFFLINE", "me/absent"]);
    assert_eq!(sizes(&mut on(&folder.path().join("nothing"), "list")), [] as [Value; 0]);
}
