//! LoRA through `train`, `run` and `convert`.

use super::*;

fn logits(flags: &str, rest: &[&str]) -> Value {
    json(&format!("run --device cpu --math exact -n 1 --logits --ids 3,1,4,1,5,9,2,6 {flags}"), rest)["last_logits"].clone()
}

#[test]
fn a_peft_adapter_runs_and_trains_as_in_peft() {
    let (adapter, model) = (fixture("lora"), fixture("hf-llama3"));
    let (outputs, steps) = (read_json(fixture("lora/expected.json")), read_json(fixture("lora/train.json")));
    for device in DEVICES {
        let flags = format!("--device {device} --math exact");
        let run = format!("run {flags} -t 0 -n 16 --ignore-eos --logits --ids {}", ids(&outputs["prompt_ids"]));
        let found = json(&run, &[&model, "--adapter", &adapter]);
        assert_eq!(found["ids"], outputs["ids"]);
        assert_close(&found["last_logits"], &outputs["last_logits"], 1e-3);

        let out = Out::new();
        let paths = [&model, "--adapter", &adapter, "--data", &fixture("lora/tokens.bin"), "--out", &out.path()];
        shadelm(&format!("train {flags} {}", recipe(&steps)), &paths).assert().success();
        assert_close(&out.metrics("loss"), &steps["losses"], 5e-4);
        assert_ratios(&out.metrics("grad_norm"), &steps["grad_norms"], 1e-3);
    }
}

#[test]
fn a_merged_model_has_peft_s_outputs() {
    let out = Out::new();
    for merged in [out.beside("merged"), out.beside("merged.gguf")] {
        shadelm("convert", &[&fixture("hf-llama3"), &merged, "--adapter", &fixture("lora")]).assert().success();
        assert_runs_as(&merged, &fixture("lora"), "cpu");
    }
}

#[test]
fn a_merge_is_rounded_once() {
    let (out, model, adapter) = (Out::new(), fixture("hf-llama3"), fixture("lora"));
    let [merged, in_two_steps, at_once] = ["merged", "two.gguf", "one.gguf"].map(|name| out.beside(name));
    shadelm("convert", &[&model, &merged, "--adapter", &adapter]).assert().success();
    shadelm("convert --weights q4", &[&merged, &in_two_steps]).assert().success();
    shadelm("convert --weights q4", &[&model, &at_once, "--adapter", &adapter]).assert().success();
    assert_eq!(logits("", &[&at_once]), logits("", &[&in_two_steps]));
}

#[test]
fn a_quantized_model_trains_an_adapter_that_is_saved_whole_and_survives_merging() {
    let (model, data) = (fixture("gguf-kquants/model.gguf"), Out::new());
    // A llama2.c shard within the model's 101 tokens.
    let tokens = data.beside("tokens.bin");
    fs::write(&tokens, Vec::from_iter((0..200u16).flat_map(|index| (1 + index * index % 100).to_le_bytes()))).unwrap();
    let losses = DEVICES.map(|device| {
        let (out, flags) = (Out::new(), "--math exact --seq 16 --batch 2 --val-batches 1 --steps 4 --lr 0.003 --lora 5");
        shadelm(
            &format!("train --device {device} {flags}"),
            &[&model, "--data", &tokens, "--val", &tokens, "--out", &out.path()],
        )
        .assert()
        .success();
        let eval = |rest: &[&str]| {
            json("eval --device cpu --math exact --seq 16 --windows 2 --data", &[&[&*tokens], rest].concat())["loss"].clone()
        };
        assert_close(&out.metrics("val_loss"), &vec![eval(&[&model]), eval(&[&model, "--adapter", &out.path()])].into(), 1e-4);

        let merged = out.beside("merged.gguf");
        shadelm("convert", &[&model, &merged, "--adapter", &out.path()]).assert().success();
        let adapted = logits("--adapter", &[&out.path(), &model]);
        assert_close(&logits("", &[&merged]), &adapted, 0.02);
        assert!(
            numbers(&logits("", &[&model])).iter().zip(numbers(&adapted)).any(|(base, adapted)| (base - adapted).abs() > 0.1)
        );
        out.metrics("loss")
    });
    assert_close(&losses[0], &losses[1], 5e-4);
}

#[cfg(unix)]
#[test]
fn an_adapter_s_run_resumes_to_the_same_bits_and_refuses_changes() {
    let flags =
        "--device cpu --seq 16 --steps 400 --val-every 0 --resume --weights q4_0 --lora 2 --lora-targets c_attn,MLP.c_proj";
    let (whole, broken) = (Out::new(), Out::new());
    whole.train("hf-gpt2", flags).assert().success();
    // A run whose results nobody reads saves and stops.
    let mut run = std::process::Command::new(env!("CARGO_BIN_EXE_shadelm"));
    let (_, unread) = std::io::pipe().unwrap();
    run.args(broken.args("hf-gpt2", flags)).stdout(unread).output().unwrap();
    assert!((1..400).contains(&broken.record()["step"].as_u64().unwrap()));

    // Before the K-quants were written, a record said `q4` for Q4_0.
    let record = fs::read_to_string(broken.beside("out/training.json")).unwrap();
    assert!(record.contains("\"q4_0\""));
    fs::write(broken.beside("out/training.json"), record.replace("\"q4_0\"", "\"q4\"")).unwrap();

    let changes = [
        ("--lora 2", "--lora 3", "--lora was 2"),
        ("q4_0", "q4", "--weights was \"q4_0\""),
        ("q4_0", "q8", "give it --weights q4_0"),
        (",MLP.c_proj", "", "--lora-targets"),
    ];
    for (from, to, says) in changes {
        assert_fails(&mut broken.train("hf-gpt2", &flags.replace(from, to)), 1, &["cannot resume", says, "give it as --adapter"]);
    }
    broken.train("hf-gpt2", flags).assert().success();
    assert!(whole.files() == broken.files());
    let config = read_json(whole.beside("out/adapter_config.json"));
    assert_eq!([&config["r"], &config["lora_alpha"]], [2, 4]);
    assert_eq!(config["fan_in_fan_out"], true);
}

#[test]
fn another_fine_tune_takes_an_adapter_only_by_force() {
    let [adapter, sibling] = [" --lora 2", ""].map(|flags| {
        let out = Out::new();
        out.train("hf-gpt2", &format!("--device cpu --steps 1 --val-every 0{flags}")).assert().success();
        out
    });
    let run = || shadelm("run --device cpu --ids 1 -n 1", &[&sibling.path(), "--adapter", &adapter.path()]);
    assert_fails(&mut run(), 1, &["another fine-tune", "--force-adapter"]);
    run().arg("--force-adapter").assert().success();
}

#[test]
fn slips_with_adapters_get_a_hint() {
    let (out, adapter) = (Out::new(), fixture("lora"));
    assert_fails(shadelm("run --ids 1", &[]).arg(copy_of("lora").path()), 1, &["is an adapter", "--adapter", "../hf-llama3"]);
    assert_fails(&mut shadelm("run --ids 1", &[&fixture("hf-gpt2"), "--adapter", &adapter]), 1, &["does not fit"]);
    assert_fails(&mut shadelm("run --ids 1", &[&fixture("hf-gpt2"), "--adapter", &fixture("hf-gpt2")]), 1, &["no adapter"]);
    assert_fails(
        &mut out.train("hf-gpt2", "--device cpu --lora 4 --lora-targets q_proj"),
        1,
        &["`q_proj`", "c_attn, c_fc, c_proj"],
    );
    assert_fails(&mut out.train("hf-gpt2", "--device cpu --weights q8 --seq 8"), 1, &["--lora"]);
    assert_fails(out.train("hf-llama3", "--device cpu --lora 8").args(["--adapter", &adapter]), 1, &["its own rank (4)"]);
    let gguf = ["--data", &fixture("lora/tokens.bin"), "--out", &out.beside("tuned.gguf")];
    assert_fails(&mut shadelm("train shape:stories260k --lora 4", &gguf), 2, &["--out names a folder", "shadelm convert"]);
    assert_fails(
        &mut out.train("hf-gpt2", "--device cpu --lora 4 --lora-targets c_fc, c_proj --memory 1KiB"),
        1,
        &["--weights q4"],
    );
    for flags in ["--lora 0", "--lora-alpha 2", "--lora 4 --new"] {
        assert_fails(&mut out.train("hf-gpt2", flags), 2, &["--lora"]);
    }
}

#[test]
fn verify_and_bench_take_an_adapter() {
    let verified = json("verify --backward --seq 9 --weights q4", &[&fixture("hf-llama3"), "--adapter", &fixture("lora")]);
    assert_eq!(verified["ok"], true);
    let bytes = |flags| {
        json(&format!("bench shape:stories260k --device cpu --train 1x8 --repeat 1 {flags}"), &[])["peak_bytes"].as_u64().unwrap()
    };
    assert!(bytes("--lora 2 --weights q4") < bytes(""));
}

/// The fixture was stopped after its first step. `unbroken.jsonl` is the metrics of the same run left alone.
#[test]
fn an_adapter_saved_in_format_1_runs_and_resumes() {
    let (run, model) = (copy_of("adapter-v1"), fixture("hf-gpt2"));
    assert_ne!(logits("--adapter", &[&fixture("adapter-v1"), &model]), logits("", &[&model]));
    let flags = "train --resume --json --device cpu --math exact --seq 16 --steps 6 --val-every 0 --lr 0.01 --lora 2";
    let paths = [&model, "--data", &fixture("hf-gpt2/tokens.bin"), "--out", run.path().to_str().unwrap()];
    assert_eq!(column(&stdout(shadelm(flags, &paths).assert()), "step")[0], 2);
    let [found, expected] = ["metrics.jsonl", "unbroken.jsonl"].map(|name| fs::read_to_string(run.path().join(name)).unwrap());
    assert_close(&column(&found, "loss"), &column(&expected, "loss"), 1e-4);
}
