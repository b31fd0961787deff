//! Writing K-quants, rounding by data, `eval --against`, and GGUF files that are split or cannot run.

use super::{convert::path, *};
use serde_json::json;
use tempfile::{TempDir, tempdir};

/// A shard of ids below 100.
fn shard(folder: &TempDir, name: &str, count: usize, seed: u64) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    fs::write(path(folder, name), Vec::from_iter((0..count).flat_map(|_| random.u32(..100).to_le_bytes()))).unwrap();
    path(folder, name)
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn data_lessens_the_divergence_of_a_file_of_the_same_size() {
    let folder = tempdir().unwrap();
    let model = path(&folder, "f32.gguf");
    shadelm("convert --weights f32", &[&fixture("gguf-kquants/model.gguf"), &model]).assert().success();
    let (data, held_out) = (shard(&folder, "data.bin", 300, 1), shard(&folder, "held-out.bin", 100, 2));
    let write = |name: &str, flags: &[&str]| {
        shadelm("convert --weights q4", &[&model, &path(&folder, name)]).args(flags).assert().success();
        let divergence = json("eval --device cpu --data", &[&held_out, &path(&folder, name), "--against", &model]);
        (number(&divergence["kl_divergence"]), fs::metadata(path(&folder, name)).unwrap().len())
    };
    let (plain, size) = write("plain.gguf", &[]);
    let at_load = json("eval --device cpu --weights q4_k_m --data", &[&held_out, &model, "--against", &model]);
    assert_eq!(number(&at_load["kl_divergence"]), plain);
    for device in DEVICES {
        let (fitted, same) = write(&format!("{device}.gguf"), &["--data", &data, "--device", device]);
        assert!(fitted < 0.75 * plain && same == size, "{device}: {fitted} beside {plain}");
    }
    for (name, flags) in [("a.gguf", "--weights f16"), ("a.gguf", ""), ("a.bin", "--weights q8 --format llama2c")] {
        let mut command = shadelm(&format!("convert --device cpu {flags} --data"), &[&data, &model, &path(&folder, name)]);
        assert_fails(&mut command, 1, &["only the quantizing of a GGUF file", "--weights q4"]);
    }
    assert_fails(&mut shadelm("convert --weights q4 --format gguf --force --data", &[&data, &model, &data]), 1, &["is an input"]);
}

#[test]
fn the_divergence_is_that_of_the_logits_that_run_gives() {
    let (folder, model) = (tempdir().unwrap(), fixture("hf-llama3"));
    fs::write(path(&folder, "ids.bin"), [5u32, 17, 99, 3].map(u32::to_le_bytes).concat()).unwrap();
    let log_softmax = |flags: &str, ids: &str| {
        let logits =
            numbers(&json(&format!("run --device cpu --math exact -n 1 --logits --ids {ids} {flags}"), &[&model])["last_logits"]);
        let total = logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
        logits.into_iter().map(move |logit| logit - total)
    };
    let term = |ids| log_softmax("", ids).zip(log_softmax("--weights q4_0", ids)).map(|(p, q)| p.exp() * (p - q)).sum::<f64>();
    let expected = ["5", "5,17", "5,17,99"].map(term).iter().sum::<f64>() / 3.0;
    let eval = |flags: &str, against: &str| {
        shadelm(&format!("eval --json --math exact {flags} --data"), &[&path(&folder, "ids.bin"), &model, "--against", against])
    };
    let divergence =
        |flags| number(&serde_json::from_str::<Value>(&stdout(eval(flags, &model).assert())).unwrap()["kl_divergence"]);
    for flags in ["--weights q4_0 --device cpu", "--weights q4_0 --device gpu"] {
        assert!((divergence(flags) / expected - 1.0).abs() < 1e-3, "{} is not {expected}", divergence(flags));
    }
    assert_eq!(divergence("--device cpu"), 0.0);
    assert_fails(&mut eval("--device cpu", &fixture("gguf-kquants/model.gguf")), 1, &["has 101 tokens", "131"]);
}

#[test]
fn any_part_of_a_split_file_opens_the_whole() {
    let (folder, case) = (copy_of("gguf-split"), fixture("gguf-q8_0"));
    let part = |number: usize| path(&folder, &format!("model-0000{number}-of-00003.gguf"));
    (1..=3).for_each(|number| assert_runs_as(&part(number), &case, "cpu"));
    let run = |model: &str| shadelm("run --device cpu --ids 1", &[model]);
    fs::rename(part(2), path(&folder, "renamed.gguf")).unwrap();
    assert_fails(&mut run(&part(1)), 1, &["part 2 of 3 is missing", "model-00002-of-00003.gguf"]);
    assert_fails(&mut run(&path(&folder, "renamed.gguf")), 1, &["part 2 of a split file", "NAME-00002-of-00003.gguf"]);
    fs::copy(part(3), part(2)).unwrap();
    assert_fails(&mut run(&part(1)), 1, &["holds part 3 of 3"]);
}

#[test]
fn inspect_lists_a_gguf_file_that_cannot_run() {
    let lines = json_lines("inspect --tensors", &[&fixture("weight-types.gguf")]);
    assert_eq!((&lines[0]["family"], &lines[0]["parameters"], lines.len()), (&json!("none"), &json!(44 * 512), 45));
    assert!(lines[0]["cannot_run"].as_str().unwrap().contains("none"));
    assert_eq!(lines[1], json!({"name": "IQ1_S", "shape": [1, 512], "type": "iq1_s", "bytes": 128}));
    let text = stdout(shadelm("inspect --tensors", &[&fixture("weight-types.gguf")]).assert());
    assert!(text.contains("general.architecture = \"none\"") && text.contains("1×512 mxfp4"), "{text}");

    let (folder, whole) = (tempdir().unwrap(), fs::read(fixture("gguf-q8_0/model.gguf")).unwrap());
    fs::write(path(&folder, "cut.gguf"), &whole[..whole.len() - 40]).unwrap();
    assert_fails(&mut shadelm("inspect", &[&path(&folder, "cut.gguf")]), 1, &["truncated"]);
}
