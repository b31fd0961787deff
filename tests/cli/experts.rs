//! Mixtures of experts through `verify` and LoRA. The tests of every fixture cover the rest.

use super::*;

#[test]
fn verify_passes_on_experts_forward_and_backward() {
    for flags in ["verify", "verify --backward"] {
        shadelm(flags, &[&fixture("hf-gpt-oss-mxfp4")]).assert().success();
    }
}

#[test]
fn an_adapter_trains_beside_packed_experts_and_leaves_them_and_the_routers_alone() {
    let (model, tokens) = (fixture("hf-qwen3-moe"), fixture("hf-qwen3-moe/tokens.bin"));
    let losses = DEVICES.map(|device| {
        let folder = tempfile::tempdir().unwrap();
        let out = folder.path().join("out").to_str().unwrap().to_owned();
        let flags = format!("train --device {device} --math exact --weights q8 --lora 4 --seq 16 --batch 2 --steps 4 --lr 0.01");
        let lines = json_lines(&flags, &[&model, "--data", &tokens, "--val", &tokens, "--val-batches", "1", "--out", &out]);
        let column = |key| Value::from_iter(lines.iter().filter_map(|line| line.get(key).cloned()));

        let eval = "eval --device cpu --math exact --weights q8 --seq 16 --windows 2 --data";
        let [before, after] =
            [&[&*tokens, &model][..], &[&tokens, &model, "--adapter", &out]].map(|rest| json(eval, rest)["loss"].take());
        assert!((before.as_f64().unwrap() - after.as_f64().unwrap()).abs() > 0.01);
        assert_close(&column("val_loss"), &vec![before, after].into(), 1e-4);
        let targets = read_json(format!("{out}/adapter_config.json"))["target_modules"].to_string();
        assert!(targets.contains("q_proj") && !targets.contains("gate") && !targets.contains("down"), "{targets}");
        column("loss")
    });
    assert_close(&losses[0], &losses[1], 5e-4);
}
