//! `embed`, against sentence-transformers. `scripts/embedding_fixtures.py` wrote the fixtures.

use super::*;
use serde_json::json;

const MODELS: [&str; 2] = ["embed-bert", "embed-qwen3"];
const TRANSFORMER: &str = r#"{"type": "models.Transformer", "path": ""}, {"type": "models.Pooling", "path": "1_Pooling"}"#;

/// Embeds the fixture's texts, of which the last is too long.
fn assert_embeds(model: &Path, case: &str, key: &str, flags: &str, tolerance: f64) {
    let expected = read_json(fixture(&format!("{case}/embeddings.json")));
    let texts = expected["texts"].as_array().unwrap().iter().flat_map(|text| ["-i", text.as_str().unwrap()]);
    let found = json_lines(&format!("embed --truncate {flags}"), &Vec::from_iter(texts.chain(model.to_str())));
    assert_eq!(found.len(), 5);
    found.iter().enumerate().for_each(|(index, line)| assert_close(&line["embedding"], &expected[key][index], tolerance));
}

/// A copy of a fixture, with one file replaced.
fn with_file(case: &str, name: &str, text: &str) -> tempfile::TempDir {
    let folder = copy_of(case);
    fs::write(folder.path().join(name), text).unwrap();
    folder
}

#[test]
fn every_pooling_matches_on_both_devices() {
    for case in MODELS {
        for device in DEVICES {
            assert_embeds(Path::new(&fixture(case)), case, "folder", &format!("--device {device}"), 5e-3);
        }
        let folder = with_file(case, "modules.json", &format!("[{TRANSFORMER}]"));
        for (mode, device) in ["mean", "cls", "lasttoken"].into_iter().flat_map(|mode| DEVICES.map(|device| (mode, device))) {
            fs::write(folder.path().join("1_Pooling/config.json"), json!({"pooling_mode": mode}).to_string()).unwrap();
            assert_embeds(folder.path(), case, mode, &format!("--device {device} --math exact"), 1e-4);
        }
    }
}

#[test]
fn a_file_of_texts_keeps_its_order_over_many_steps() {
    let (expected, folder) = (read_json(fixture("embed-bert/embeddings.json")), tempfile::tempdir().unwrap());
    let order = Vec::from_iter((0..700).map(|index| index * index % 7 % 4));
    let lines = String::from_iter(order.iter().map(|&index| format!("{}\r\n", expected["texts"][index].as_str().unwrap())));
    let path = folder.path().join("texts.txt");
    fs::write(&path, format!("\u{feff}{lines}")).unwrap();
    let found = json_lines("embed --device cpu --math exact --prompts", &[path.to_str().unwrap(), &fixture("embed-bert")]);
    assert_eq!(found.len(), order.len());
    found.iter().zip(order).for_each(|(line, index)| assert_close(&line["embedding"], &expected["folder"][index], 1e-5));
}

#[test]
fn the_library_s_default_options_embed_many_texts_in_one_step() {
    let mut engine = shadelm::Engine::load(&fixture("embed-bert"), &shadelm::Options::default()).unwrap();
    assert_eq!((engine.embed(&["a cat"; 40]).unwrap().len(), engine.steps()), (40, 1));
}

#[test]
fn a_long_text_and_settings_that_are_not_implemented_are_refused() {
    let bert = fixture("embed-bert");
    assert_fails(
        shadelm("embed --device cpu", &[&bert]).write_stdin("a ".repeat(47)),
        1,
        &["49 tokens", "takes 48", "--truncate"],
    );
    assert_fails(&mut shadelm("run --device cpu -i a", &[&bert]), 1, &["gives embeddings"]);
    let folder = tempfile::tempdir().unwrap();
    for flags in ["train --device cpu --data README.md --seq 8 --out", "convert"] {
        let (command, rest) = flags.split_once(' ').unwrap_or((flags, ""));
        assert_fails(
            shadelm(command, &[&bert]).args(rest.split_whitespace()).arg(folder.path().join("out")),
            1,
            &["an embedding model"],
        );
    }
    for (name, text, word) in [
        ("modules.json", format!(r#"[{TRANSFORMER}, {{"type": "models.Dense"}}]"#), "Dense"),
        ("1_Pooling/config.json", json!({"pooling_mode_max_tokens": true}).to_string(), "pooling_mode_max_tokens"),
        ("1_Pooling/config.json", json!({"pooling_mode": ["mean", "cls"]}).to_string(), "mean and cls"),
    ] {
        let folder = with_file("embed-bert", name, &text);
        assert_fails(&mut shadelm("embed -i a", &[folder.path().to_str().unwrap()]), 1, &[name, word]);
    }
}

#[test]
#[ignore = "downloads a model"]
fn minilm_matches_sentence_transformers() {
    let expected = read_json(fixture("minilm.json"));
    let texts = expected["texts"].as_array().unwrap().iter().flat_map(|text| ["-i", text.as_str().unwrap()]);
    let arguments = Vec::from_iter(texts.chain(["sentence-transformers/all-MiniLM-L6-v2"]));
    let found = json_lines("embed --truncate --device cpu --math exact", &arguments);
    assert_eq!(found.len(), 5);
    found.iter().enumerate().for_each(|(index, line)| assert_close(&line["embedding"], &expected["embeddings"][index], 1e-5));
}
