//! What a run leaves besides its last weights: the best ones, TensorBoard's events and a model card.

use super::*;

/// So high a rate soon makes the validation loss rise.
const OVERFIT: &str = "--device cpu --math exact --seq 16 --steps 200 --lr 0.02 --schedule constant --val-every 2";

#[test]
fn a_run_keeps_its_best_weights_and_stops_when_patience_runs_out() {
    let (out, tokens) = (Out::new(), fixture("hf-gpt2/tokens.bin"));
    let mut train = out.train("hf-gpt2", &format!("{OVERFIT} --val-batches 1 --patience 3 --val {tokens}"));
    assert_fails(&mut train, 0, &["--patience ended the run", "the last model is", "the best model is"]);
    let losses = numbers(&out.metrics("val_loss"));
    let lowest = (1..losses.len()).min_by(|&a, &b| losses[a].total_cmp(&losses[b])).unwrap();
    assert_eq!([&out.record()["best"]["step"], &out.record()["step"]], [2 * lowest, 2 * (lowest + 3)]);
    for (folder, loss) in [("out/best", losses[lowest]), ("out", losses[lowest + 3])] {
        let found = json("eval --device cpu --math exact --seq 16 --windows 4 --data", &[&tokens, &out.beside(folder)]);
        assert_close(&vec![found["loss"].clone()].into(), &vec![loss].into(), 1e-4);
    }
    let card = fs::read_to_string(out.beside("out/README.md")).unwrap();
    let best = format!("| {} | {:.4} | the validation data; the best step |", 2 * lowest, losses[lowest]);
    assert!(card.contains(&best) && card.contains(r#""model": "hf-gpt2""#) && card.contains(r#""lr": 0.02,"#), "{card}");

    // The run has ended, unless it is given more patience. A card that the user has made their own stays.
    fs::write(out.beside("out/README.md"), "mine").unwrap();
    shadelm("train --resume --out", &[&out.path()]).assert().success().stdout("");
    shadelm("train --patience 4 --resume", &[&out.path()]).assert().success();
    assert!(numbers(&out.metrics("val_loss")).len() > losses.len() && out.files()["README.md"] == b"mine");

    assert_fails(
        &mut Out::new().train("hf-gpt2", "--device cpu --val-every 0 --patience 1"),
        1,
        &["--patience counts validations"],
    );
    assert_fails(&mut shadelm("train --resume", &[&fixture("hf-gpt2")]), 1, &["holds no run"]);
    assert_fails(&mut shadelm("train --resume", &[&fixture("run-v1")]), 1, &["repeat its command"]);
}

#[test]
fn a_resume_notices_a_flag_at_its_default() {
    let (out, tokens) = (Out::new(), fixture("hf-gpt2/tokens.bin"));
    let flags = "train --device cpu --steps 1 --seq 8 --batch 2 --weight-decay 0 --math exact --val-every 0 --data";
    shadelm(flags, &[&tokens, "--out", &out.path(), "--", &fixture("hf-gpt2")]).assert().success();
    let resume = |flags: &str| shadelm(&format!("train {flags} --resume"), &[&out.path()]);
    for (flag, change) in [
        ("--batch 4", "--batch was 2, and now is 4"),
        ("--weight-decay 0.1", "--weight-decay was 0.0, and now is 0.1"),
        ("--math fast", "--math was"),
        ("--epochs 1", "--epochs was unset"),
    ] {
        assert_fails(&mut resume(flag), 1, &[change]);
    }
    resume("--accumulate 1 --batch 2").assert().success();
}

#[test]
fn best_weights_are_never_replaced_by_another_run() {
    let out = Out::new();
    out.train("hf-gpt2", "--device cpu --steps 1").assert().success();
    // This is what a kill before the first save leaves.
    let mut record = out.record();
    record["step"] = 0.into();
    fs::write(out.beside("out/training.json"), record.to_string()).unwrap();
    assert_fails(&mut out.train("hf-gpt2", "--device cpu --steps 1"), 1, &["already holds a run"]);
    assert_fails(&mut out.train("hf-gpt2", "--device cpu --steps 2 --resume"), 1, &["--steps was 1"]);
    out.train("hf-gpt2", "--device cpu --steps 1 --resume").assert().success();
}

#[test]
fn best_weights_outlive_a_kill_between_saves_and_a_change_of_data() {
    let (out, tokens, flags) = (Out::new(), fixture("hf-gpt2/tokens.bin"), "--device cpu --seq 8 --val-every 1 --val-batches 1");
    out.train("hf-gpt2", &format!("{flags} --steps 1 --val {tokens}")).assert().success();
    // A later step was the best when the run was killed.
    fs::write(out.beside("out/best/best.json"), r#"{"step": 9, "val_loss": 0.5}"#).unwrap();
    let best = out.files()["best/model.safetensors"].clone();
    let other = fixture("lora/tokens.bin");
    let resume =
        |flags: &str| shadelm(&format!("train --resume {} --allow-data-change {flags}", out.path()), &[]).assert().success();
    resume(&format!("--steps 2 --data {other}"));
    assert!(out.files()["best/model.safetensors"] == best);
    resume(&format!("--steps 3 --val {other}"));
    assert!(fs::read(out.beside("out/best-step-9/model.safetensors")).unwrap() == best);
    assert_eq!(out.record()["best"]["step"], 3);
}
