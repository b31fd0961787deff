//! `train`, `verify --backward` and `bench --train`.

mod adapters;
#[cfg(unix)]
mod crashes;
mod examples;
mod muon;
mod ranks;
mod results;
mod tokenizers;
mod tuning;

use super::{
    reference::{MODELS, in_full},
    *,
};
use std::collections::BTreeMap;

/// An output folder that does not exist yet.
struct Out(tempfile::TempDir);

impl Out {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self) -> String {
        self.beside("out")
    }

    fn beside(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    /// The arguments that train a fixture on its own tokens.
    fn args(&self, case: &str, flags: &str) -> Vec<String> {
        let paths = [fixture(case), "--data".into(), fixture(&format!("{case}/tokens.bin")), "--out".into(), self.path()];
        ["train".into()].into_iter().chain(paths).chain(flags.split_whitespace().map(Into::into)).collect()
    }

    fn train(&self, case: &str, flags: &str) -> Command {
        let mut command = shadelm("", &[]);
        command.args(self.args(case, flags));
        command
    }

    fn files(&self) -> BTreeMap<String, Vec<u8>> {
        let entries = ["", "best/"].map(|folder| {
            fs::read_dir(self.beside(&format!("out/{folder}"))).into_iter().flatten().map(move |entry| (folder, entry.unwrap()))
        });
        let files = entries.into_iter().flatten().filter(|(_, entry)| entry.file_name() != "best");
        files
            .map(|(folder, entry)| (format!("{folder}{}", entry.file_name().display()), fs::read(entry.path()).unwrap()))
            .collect()
    }

    fn record(&self) -> Value {
        read_json(self.beside("out/training.json"))
    }

    fn metrics(&self, key: &str) -> Value {
        column(&fs::read_to_string(self.beside("out/metrics.jsonl")).unwrap(), key)
    }
}

/// One key's values in JSON Lines.
fn column(lines: &str, key: &str) -> Value {
    lines.lines().filter_map(|line| serde_json::from_str::<Value>(line).unwrap().get(key).cloned()).collect()
}

#[track_caller]
fn assert_ratios(found: &Value, expected: &Value, tolerance: f64) {
    let logs = |list| numbers(list).into_iter().map(f64::ln).collect();
    assert_close(&logs(found), &logs(expected), tolerance);
}

/// The flags for a fixture's `train.json`.
fn recipe(case: &Value) -> String {
    let keys = ["batch", "seq", "steps", "lr", "beta1", "beta2", "weight_decay", "clip"];
    keys.map(|key| format!("--{} {} ", key.replace('_', "-"), case[key])).concat() + "--schedule constant --warmup 0 --no-shuffle"
}

/// A software GPU takes seconds to compile each model's kernels, so it leaves out the cases that are `skipped`.
fn assert_steps_match_pytorch(device: &str, skipped: &[&str]) {
    let is_wanted =
        |case: &&String| Path::new(&fixture(&format!("{case}/train.json"))).exists() && !skipped.contains(&case.as_str());
    for case in cases().iter().filter(is_wanted) {
        let (expected, tokens) = (read_json(fixture(&format!("{case}/train.json"))), fixture(&format!("{case}/tokens.bin")));
        let (out, flags) = (Out::new(), format!("{} --device {device} --math exact --json", recipe(&expected)));
        let lines = stdout(out.train(case, &flags).assert());
        assert_close(&column(&lines, "loss"), &expected["losses"], 5e-4);
        assert_ratios(&column(&lines, "grad_norm"), &expected["grad_norms"], 1e-3);
        assert_eq!(column(&lines, "step"), serde_json::json!([0, 1, 2, 3, 4, 5, 6, 7, 8, 8]));
        assert_eq!(numbers(&column(&lines, "tok_s")).into_iter().filter(|&speed| speed > 0.0).count(), 8);
        for key in ["step", "loss", "grad_norm", "lr", "val_loss"] {
            assert_eq!(out.metrics(key), column(&lines, key));
        }

        // The folder, read as a model, has the last validation's loss.
        let out = Out::new();
        out.train(case, &flags).args(["--val", &tokens, "--val-batches", "2"]).assert().success();
        let eval = format!(
            "eval --device cpu --math exact --seq {} --windows {} --data",
            expected["seq"],
            2 * expected["batch"].as_u64().unwrap()
        );
        let loss = json(&eval, &[&tokens, &out.path()])["loss"].clone();
        assert_close(&vec![loss].into(), &vec![out.metrics("val_loss")[1].clone()].into(), 1e-4);
    }
}

#[test]
fn steps_on_the_cpu_match_pytorch_and_leave_the_trained_model() {
    assert_steps_match_pytorch("cpu", &[]);
}

/// OpenELM has the head norms of Qwen 3, and `hf-gemma3` has every op of the text-only one.
#[test]
fn steps_on_the_gpu_match_pytorch_and_leave_the_trained_model() {
    assert_steps_match_pytorch("gpu", &["hf-qwen3", "hf-gemma3-text"]);
}

#[test]
fn a_model_with_interleaved_rows_is_saved_with_its_logits() {
    let (out, case) = (Out::new(), fixture("llama2c-v0"));
    let paths = [&model_of(&case), "--data", &fixture("hf-gpt2/tokens.bin"), "--out", &out.path()];
    shadelm("train --device cpu --steps 1 --lr 0", &paths).assert().success();
    assert_runs_as(&out.path(), &case, "cpu");
}

#[test]
fn a_resume_refuses_a_changed_config() {
    let (out, model, tokens) = (Out::new(), copy_of("hf-qwen3"), fixture("hf-qwen3/tokens.bin"));
    let path = model.path().join("config.json");
    let train =
        || shadelm("train --device cpu --steps 1 --resume", &[path.to_str().unwrap(), "--data", &tokens, "--out", &out.path()]);
    let mut config = read_json(&path);
    config.as_object_mut().unwrap().remove("rope_parameters");
    config["rope_theta"] = 100.into();
    fs::write(&path, config.to_string()).unwrap();
    train().assert().success();
    let before = out.files();
    for (key, value, says) in
        [("rope_theta", 200.0, "`rope_theta` was 100.0, and now is 200.0"), ("rms_norm_eps", 0.5, "`rms_norm_eps`")]
    {
        let mut config = config.clone();
        config[key] = value.into();
        fs::write(&path, config.to_string()).unwrap();
        assert_fails(&mut train(), 1, &["config has changed", says]);
    }
    assert!(out.files() == before);
}

#[test]
fn accumulating_and_splitting_change_only_the_rounding() {
    for device in DEVICES {
        // The second epoch starts within a step, and the last step is short.
        let train = |flags: &str| {
            let (out, flags) = (Out::new(), format!("--device {device} --math exact --seq 60 --epochs 2 --lr 1e-3 {flags}"));
            out.train("hf-llama3", &flags).ok().map(|_| out).map_err(|error| error.to_string())
        };
        let flags = format!("bench --device {device} --math exact --repeat 1 --train 1x60");
        let one = json(&flags, &[&fixture("hf-llama3")])["peak_bytes"].as_u64().unwrap();
        let within = |memory: u64| train(&format!("--batch 8 --memory {memory}"));
        let cases = [
            (train("--batch 2 --accumulate 4").unwrap(), 2, "cheap"),
            (within(one).unwrap(), 1, "cheap"),
            // The smallest budget that will do.
            ((90..=100).find_map(|percent| within(one * percent / 100 - 1).ok()).unwrap(), 1, "layers"),
        ];
        let whole = train("--batch 8").unwrap();
        for (out, batch, recompute) in cases {
            assert_eq!(out.record()["split"], serde_json::json!({"batch": batch, "recompute": recompute}), "on the {device}");
            for key in ["loss", "grad_norm", "val_loss"] {
                assert_ratios(&out.metrics(key), &whole.metrics(key), 1e-4);
            }
        }
    }
}

#[test]
fn a_new_model_learns_a_text_and_samples_it() {
    let (out, line) = (Out::new(), "Now is the winter of our discontent. ");
    for name in ["a.txt", "b.txt"] {
        fs::write(out.beside(name), line.repeat(30)).unwrap();
    }
    let flags = "train --new stories260k --device cpu --seq 48 --batch 2 --steps 120 --lr 3e-3 --data";
    let assert = shadelm(flags, &[&out.beside("*.txt"), "--out", &out.path()]).assert().success();
    let notes = String::from_utf8_lossy(&assert.get_output().stderr);
    assert!(notes.contains("sample after step 120") && notes.contains("our discontent"), "{notes}");
    assert_eq!(json("run --device cpu -t 0 -n 15 -i", &[&line[..21], &out.path()])["text"], line[21..36]);
    assert!(String::from_utf8_lossy(&out.files()["loss.svg"]).contains("validation"));
}

#[test]
fn a_new_model_trained_on_another_tokenizer_s_shard_gets_no_byte_tokenizer() {
    let out = Out::new();
    fs::write(out.beside("ids.bin"), [1u16, 300, 400].repeat(9).into_iter().flat_map(u16::to_le_bytes).collect::<Vec<_>>())
        .unwrap();
    shadelm("train --new stories260k --device cpu --seq 4 --data", &[&out.beside("ids.bin"), "--out", &out.path()])
        .assert()
        .success();
    assert_fails(&mut shadelm("run --device cpu -i Now", &[&out.path()]), 1, &["no tokenizer", "-z"]);
}

#[test]
fn bad_jobs_are_refused_before_anything_is_written() {
    let out = Out::new();
    let [text, shard] = ["text.txt", "shard.bin"].map(|name| out.beside(name));
    fs::write(&text, "smile 🙂".repeat(99)).unwrap();
    shadelm("tokenize shape:stories260k", &["--data", &text, "--out", &shard]).assert().success();
    let cases: [(&[&str], i32, &[&str]); 13] = [
        (&["--batch", "18"], 1, &["tokens.bin", "1116 tokens", "needs 1153"]),
        (&["--seq", "65"], 1, &["--seq", "64"]),
        (&["--data", &shard], 1, &["shard.bin", "another tokenizer"]),
        (&["--val", &shard], 1, &["shard.bin", "another tokenizer"]),
        (&["--data", &text], 1, &["text.txt", "no tokenizer"]),
        (&["--data", &out.beside("*.npy")], 1, &["*.npy", "no such file"]),
        (&["--data", &fixture("lora")], 1, &["lora", "adapter_config.json", "no split"]),
        (&["--warmup", "6"], 1, &["--warmup is 6", "5 steps"]),
        (&["--val", &shard, "--val-every", "0"], 2, &["--val-every 0", "--val "]),
        (&["--lr", "nan"], 2, &["--lr"]),
        (&["--beta2", "1"], 2, &["--beta2"]),
        (&["--batch", "0"], 2, &["--batch"]),
        (&["--steps", "3", "--epochs", "2"], 2, &["--epochs"]),
    ];
    for (args, status, words) in cases {
        assert_fails(out.train("hf-gpt2", "--device cpu").args(args), status, words);
        assert!(!Path::new(&out.path()).exists(), "{args:?}");
    }
    assert_fails(&mut out.train("hf-gpt2", "--device cpu --weights q8"), 1, &["quantized", "--weights f32"]);
    assert_fails(&mut out.train("hf-gpt2", "--device cpu --memory 1KiB"), 1, &["training needs", "--memory", "--lora"]);
    out.train("hf-gpt2", "--device cpu").assert().success();
}

#[test]
fn a_folder_that_is_in_use_is_never_overwritten() {
    let (out, flags) = (Out::new(), "--device cpu --steps 2");
    out.train("hf-gpt2", flags).assert().success();
    let before = out.files();
    assert_fails(&mut out.train("hf-gpt2", flags), 1, &["already holds a run", "--resume"]);
    assert_fails(&mut out.train("hf-llama3", "--device cpu --steps 2 --resume"), 1, &["another model", "hf-gpt2"]);
    let changes =
        [("--lr 0.002", "--lr was 0.0001, and now is 0.002"), ("--no-shuffle", "--no-shuffle"), ("--math exact", "--math")];
    for (change, says) in changes {
        assert_fails(&mut out.train("hf-gpt2", &format!("{flags} --resume {change}")), 1, &[says]);
    }
    let mut tokens = fs::read(fixture("hf-gpt2/tokens.bin")).unwrap();
    let resume = |tokens: &[u8]| {
        fs::write(out.beside("moved.bin"), tokens).unwrap();
        shadelm(
            "train --device cpu --steps 2 --resume",
            &[&fixture("hf-gpt2"), "--out", &out.path(), "--data", &out.beside("moved.bin")],
        )
    };
    resume(&tokens).assert().success().stdout("");
    tokens[2000] = u8::from(tokens[2000] == 0);
    assert_fails(&mut resume(&tokens), 1, &["--data has changed", "moved.bin"]);
    assert!(out.files() == before);

    // What is left is a model, and no run.
    fs::remove_file(out.beside("out/training.json")).unwrap();
    let before = out.files();
    for flags in [flags, "--device cpu --resume"] {
        assert_fails(&mut out.train("hf-gpt2", flags), 1, &["is not empty"]);
    }
    assert!(out.files() == before);
}

#[test]
fn a_step_that_is_not_finite_is_named_and_never_saved() {
    for device in DEVICES {
        let (out, flags) = (Out::new(), format!("--device {device} --steps 5 --lr 1e30 --save-every 1"));
        assert_fails(&mut out.train("hf-gpt2", &flags), 1, &["step 2 is not finite"]);
        assert_eq!((&out.record()["step"], out.metrics("step")), (&1.into(), vec![0, 1].into()));

        // The loss and the gradients are finite here, and the update is not.
        let (out, flags) = (Out::new(), format!("--device {device} --steps 1 --lr 3e38 --weight-decay 1e3 --val-every 0"));
        assert_fails(&mut out.train("hf-gpt2", &flags), 1, &["step 1", "not finite"]);
        assert_eq!(Vec::from_iter(out.files().into_keys()), ["events.out.tfevents.0.shadelm", "metrics.jsonl", "training.json"]);
        // Such a folder has no save to protect.
        out.train("hf-gpt2", "--device cpu --steps 1").args((device == "gpu").then_some("--resume")).assert().success();
    }
}

/// Resumes a copy of `run-v1`, which was stopped within its second epoch.
fn resume_v1(run: &Path, device: &str) -> Command {
    resume_v1_on(run, &fixture("hf-gpt2/tokens.bin"), device)
}

fn resume_v1_on(run: &Path, data: &str, device: &str) -> Command {
    let flags = "train --resume --math exact --batch 2 --accumulate 2 --seq 16 --epochs 3 --lr 0.01 --schedule cosine \
                 --warmup 2 --beta1 0.9 --beta2 0.95 --weight-decay 0.1 --clip 1 -s 1 --val-every 10 --val-batches 10 --new";
    shadelm(flags, &[&fixture("run-v1/config.json"), "--data", data, "--out", run.to_str().unwrap(), "--device", device])
}

/// `unbroken.jsonl` is the metrics of the same run left alone.
#[test]
fn a_run_saved_in_format_1_resumes() {
    let run = copy_of("run-v1");
    let saved = read_json(run.path().join("training.json"));
    let first = stdout(resume_v1(run.path(), "cpu").arg("--json").assert());
    assert_eq!(column(&first, "step")[0], saved["step"].as_u64().unwrap() + 1);
    let [found, expected] = ["metrics.jsonl", "unbroken.jsonl"].map(|name| fs::read_to_string(run.path().join(name)).unwrap());
    for key in ["step", "loss", "grad_norm", "lr", "val_loss"] {
        assert_close(&column(&found, key), &column(&expected, key), 1e-3);
    }

    fs::write(run.path().join("training.json"), r#"{"version": 3}"#).unwrap();
    assert_fails(&mut resume_v1(run.path(), "cpu"), 1, &["training.json", "version 3"]);
}

/// The run's data is swapped for files that 0.2.0 would have read as other tokens, or that are now refused.
#[test]
fn a_run_goes_on_with_changed_data_only_when_allowed() {
    let (run, files) = (copy_of("run-v1"), Out::new());
    let resume = |name: &str, bytes: &[u8], flags: &str| {
        fs::write(files.beside(name), bytes).unwrap();
        let mut command = resume_v1_on(run.path(), &files.beside(name), "cpu");
        command.args(flags.split_whitespace());
        command
    };
    // The last token belongs to the validation data, so the steps must be those of the unbroken run.
    let mut tokens = fs::read(fixture("hf-gpt2/tokens.bin")).unwrap();
    let last = tokens.len() - 2;
    tokens[last] ^= 1;
    let flag = "--allow-data-change";
    assert_fails(&mut resume("a.csv", b"prompt,completion\na,b", ""), 1, &["a.csv", "0.2.0", flag]);
    assert_fails(&mut resume("a.bin", &tokens, ""), 1, &["--data has changed", "0.2.0", flag]);
    assert_fails(&mut resume("a.bin", &tokens, &format!("{flag} --no-shuffle")), 1, &["--no-shuffle was false"]);
    let mut short = tokens[..1024 + 2 * 200].to_vec();
    short[8..12].copy_from_slice(&200u32.to_le_bytes());
    assert_fails(&mut resume("a.bin", &short, flag), 1, &["has taken 21 steps", "--epochs"]);

    let lines = stdout(resume("a.bin", &tokens, &format!("{flag} --json")).assert());
    assert_eq!(column(&lines, "step")[0], 22);
    let [found, expected] = ["metrics.jsonl", "unbroken.jsonl"].map(|name| fs::read_to_string(run.path().join(name)).unwrap());
    assert_close(&column(&found, "loss"), &column(&expected, "loss"), 1e-3);
    // The save now describes the new data.
    resume("a.bin", &tokens, "").assert().success();
    assert_fails(&mut resume_v1(run.path(), "cpu"), 1, &["--data has changed", "Restore the data", flag]);
}

#[test]
fn a_damaged_state_is_refused() {
    let run = copy_of("run-v1");
    let path = run.path().join("training.state");
    let assert_refused = |state: &[u8], says| {
        fs::write(&path, state).unwrap();
        assert_fails(&mut resume_v1(run.path(), "cpu"), 1, &["training.state is", says]);
    };
    // This save has no hash. The zeros fall in its weights, its means and its variances.
    let old = fs::read(&path).unwrap();
    for start in (4096..old.len() - 512).step_by(4096) {
        assert_refused(&[&old[..start], &[0; 512], &old[start + 512..]].concat(), "damaged");
    }
    assert_refused(&old[..9000], "truncated");

    fs::write(&path, old).unwrap();
    resume_v1(run.path(), "cpu").assert().success();
    let mut new = fs::read(&path).unwrap();
    new[20_000] ^= 1;
    assert_refused(&new, "hash");
}

#[test]
fn a_resume_keeps_its_kernel_variants_and_outlives_its_tile_sizes() {
    let run = copy_of("run-v1");
    let [record, metrics] = ["training.json", "metrics.jsonl"].map(|name| run.path().join(name));
    let mut saved = read_json(&record);
    saved["kernels"] = "dot4".into();
    saved["tiling"] = serde_json::json!({"matvec_threads": 7, "gone": "since"});
    fs::write(&record, saved.to_string()).unwrap();
    // An infinite loss has no place on the plot's axis.
    fs::write(&metrics, format!("{{\"step\":0,\"val_loss\":1e308}}\n{}", fs::read_to_string(&metrics).unwrap())).unwrap();
    assert_fails(&mut resume_v1(run.path(), "gpu"), 0, &["kernels: dot4\n", "resuming after"]);
    assert_eq!(read_json(&record)["kernels"], "dot4");
}

#[test]
fn verify_checks_the_backward_pass() {
    for (case, math, limit) in [("hf-gpt2", "exact", 1e-4), ("hf-llama3", "exact", 1e-4), ("hf-llama3", "fast", 5e-2)] {
        let found = json(&format!("verify --backward --math {math}"), &[&fixture(case)]);
        assert!(found["ok"] == true && (1e-9..limit).contains(&found["max_error"].as_f64().unwrap()), "{found}");
    }
}

#[test]
fn bench_times_training_with_no_allocation() {
    for device in DEVICES {
        let found = json(&format!("bench --device {device} --train 2x16 --repeat 1"), &[&fixture("hf-gpt2")]);
        assert_eq!((&found["test"], &found["allocations"]), (&"train".into(), &0.into()));
        assert!(["tok_s", "gb_s", "tflop_s", "peak_bytes"].iter().all(|&key| found[key].as_f64().unwrap() > 0.0), "{found}");
    }
    assert_fails(&mut shadelm("bench shape:stories260k --train 64", &[]), 2, &["4x64"]);
}

fn assert_fine_tunes(math: &str, tolerance: f64) {
    for device in DEVICES.into_iter().filter(|device| in_full(device)) {
        for (_, folder) in MODELS {
            let (expected, out) = (read_json(reference(&format!("{folder}/finetune.json"))), Out::new());
            let command = expected["command"].as_str().unwrap().replace("--math exact", &format!("--math {math}"));
            let (before, after) = command.trim_start_matches("shadelm").split_once("OUT").unwrap();
            let mut command = shadelm(before, &[&out.path(), "--device", device]);
            let lines = stdout(command.args(after.split_whitespace()).current_dir(reference("")).assert());
            assert_close(&column(&lines, "loss"), &expected["losses"], tolerance);
            let validations = [&expected["val_loss"], &expected["final_val_loss"]].into_iter().cloned().collect();
            assert_close(&column(&lines, "val_loss"), &validations, tolerance);
            if math == "exact" {
                assert_ratios(&column(&lines, "grad_norm"), &expected["grad_norms"], 0.01);
            }
        }
    }
}

#[test]
#[ignore = "needs the reference data"]
fn real_models_fine_tune_as_in_pytorch() {
    assert_fine_tunes("exact", 5e-3);
}

#[test]
#[ignore = "needs the reference data"]
fn real_models_fine_tune_nearly_so_with_fast_math() {
    assert_fine_tunes("fast", 0.02);
}
