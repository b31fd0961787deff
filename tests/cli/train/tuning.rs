//! DPO, adapters that reach outside the layers, chat templates, and tokenizers that are trained. `scripts/training_fixtures.py`
//! makes the expected values.

use super::*;
use serde_json::json;

const DPO: &str = "--math exact --beta 0.3 --batch 3 --lr 2e-3 --schedule constant --val-every 0 --sample-every 0";

fn tuning(name: &str) -> String {
    fixture(&format!("tuning/{name}"))
}

fn train(model: &str, data: &str, out: &Out, flags: &str) -> Command {
    shadelm(&format!("train {flags}"), &[model, "--data", data, "--out", &out.path()])
}

fn tensors(path: &str) -> BTreeMap<String, Vec<f32>> {
    let bytes = fs::read(path).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.into_iter().map(|(name, tensor)| (name, bytemuck::pod_collect_to_vec(tensor.data()))).collect()
}

#[test]
fn dpo_has_trl_s_losses_and_gradients() {
    // The adapter's pairs take several passes each step.
    for (case, model, split) in [("full", "base", ""), ("lora", "new", "--batch 1 --accumulate 3")] {
        let (expected, means) =
            (read_json(tuning(&format!("dpo-{case}.json"))), tensors(&tuning(&format!("dpo-{case}.safetensors"))));
        for device in DEVICES {
            let flags = if split.is_empty() { DPO.into() } else { DPO.replace("--batch 3", split) };
            let (out, flags) = (Out::new(), format!("{flags} --device {device} --steps 10 --no-shuffle"));
            train(&tuning(model), &tuning("pairs.jsonl"), &out, &flags).assert().success();
            for key in ["loss", "margin", "accuracy"] {
                assert_close(&out.metrics(key), &expected[key], 2e-4);
            }
            assert_ratios(&out.metrics("grad_norm"), &expected["grad_norm"], 1e-3);
            let state = tensors(&out.beside("out/training.state"));
            means.iter().for_each(|(name, mean)| assert_close(&json!(state[name]), &json!(mean), 2e-5));
        }
    }
}

#[cfg(unix)]
#[test]
fn dpo_resumes_to_the_same_bits_from_its_folder_alone() {
    for flags in ["--device cpu --epochs 3", "--device cpu --lora 2 --epochs 1", "--device gpu --epochs 1.5"] {
        let (whole, broken) = (Out::new(), Out::new());
        let flags = format!(
            "train tuning/base --data tuning/pair?.jsonl --val tuning/pairs.jsonl --val-every 3 --batch 2 --lr 1e-3 {flags}"
        );
        let start = |out: &Out| {
            let mut run = std::process::Command::new(env!("CARGO_BIN_EXE_shadelm"));
            run.args(flags.split(' ')).args(["--out", &out.path()]).current_dir(fixture(""));
            run
        };
        Command::from(start(&whole)).assert().success();
        // A run whose results nobody reads saves and stops.
        let (_, unread) = std::io::pipe().unwrap();
        start(&broken).stdout(unread).output().unwrap();
        assert_eq!(broken.record()["step"], 1);
        assert_fails(&mut shadelm("train --beta 0.2 --resume", &[&broken.path()]), 1, &["--beta was 0.1, and now is 0.2"]);
        shadelm("train --resume out", &[]).current_dir(broken.0.path()).assert().success();
        for name in ["training.state", "metrics.jsonl"] {
            assert!(whole.files()[name] == broken.files()[name], "{name} with {flags}");
        }
        let accuracies = numbers(&whole.metrics("val_accuracy"));
        assert!(accuracies[0] == 0.0 && accuracies[accuracies.len() - 1] > 0.5, "{accuracies:?}");
    }
}

fn last_logits(flags: &str, model: &str) -> Value {
    let found = json(&format!("run {flags} -n 1 --logits --ids 3,1,4,1,5,9,2,6"), &[model]);
    let logits = numbers(&found["last_logits"]);
    json!(logits[logits.len() - 16..])
}

#[test]
fn peft_s_adapters_run_by_their_own_names_and_merge() {
    for (name, expected) in read_json(tuning("last_logits.json")).as_object().unwrap() {
        let (adapter, out) = (tuning(name), Out::new());
        shadelm("convert", &[&adapter, &out.path()]).assert().success();
        for model in [&adapter, &out.path()] {
            assert_close(&last_logits("--device cpu --math exact", model), expected, 1e-4);
        }
        if name == "ranks" {
            assert_close(&last_logits("--device gpu --math exact", &adapter), expected, 1e-4);
            assert_close(&last_logits("--device cpu --math fast", &adapter), expected, 0.02);
        }

        let again = Out::new();
        let mut further = train(&adapter, &tuning("pairs.jsonl"), &again, "--device cpu --steps 1 --lr 0 --sample-every 0");
        if ["head", "embedding"].contains(&name.as_str()) {
            assert_fails(&mut further, 1, &["cannot be trained further", "convert"]);
        } else {
            further.assert().success();
            assert_close(&last_logits("--device cpu --math exact", &again.path()), expected, 1e-4);
        }
    }
}

#[test]
fn a_base_model_learns_to_chat_in_a_template_s_new_tokens() {
    let files = Out::new();
    let data = files.beside("a.csv");
    fs::write(&data, "prompt,completion\ncat,tea\n").unwrap();
    for flags in ["--device cpu", "--device cpu --lora 2 --weights q8", "--device gpu --lora 2"] {
        let (out, flags) = (Out::new(), format!("{flags} --chat-template chatml --steps 60 --batch 1 --lr 0.03"));
        // The sample comes from the training device.
        assert_fails(
            &mut train(&tuning("base"), &data, &out, &flags),
            0,
            &["new tokens: <|im_start|> <|im_end|>", "| tea<|im_end|>"],
        );
        let answer = json("run --device cpu --chat -t 0 -n 9 -i cat", &[&out.path()]);
        assert_eq!(answer["text"], "tea", "{flags}");
        assert_eq!(json("tokenize -i <|im_end|>", &[&out.path()])["ids"], json!([301]));
        if flags.contains("--lora") {
            assert_eq!(read_json(out.beside("out/adapter_config.json"))["modules_to_save"], json!(["lm_head", "embed_tokens"]));
        }
    }
    assert_fails(
        &mut train(&tuning("base"), &data, &files, "--device cpu --chat-template chatlm"),
        1,
        &["chatlm", "must be chatml"],
    );
}

#[test]
fn a_new_model_takes_its_sizes_from_flags_and_trains_the_tokenizers_library_s_tokenizer() {
    let (out, flags) =
        (Out::new(), "train --new --vocab 300 --layers 1 --width 16 --heads 4 --context 80 --device cpu --steps 1 --data");
    shadelm(flags, &[&tuning("pairs.jsonl"), "--out", &out.path()]).assert().success();
    let [found, expected] =
        [out.beside("out/tokenizer.json"), tuning("base/tokenizer.json")].map(|path| read_json(path)["model"].take());
    let merges =
        expected["merges"].as_array().unwrap().iter().map(|pair| [0, 1].map(|side| pair[side].as_str().unwrap()).join(" "));
    assert_eq!([&found["vocab"], &found["merges"]], [&expected["vocab"], &merges.collect()]);
    let config = read_json(out.beside("out/config.json"));
    let sizes = [
        "vocab_size",
        "num_hidden_layers",
        "hidden_size",
        "head_dim",
        "intermediate_size",
        "max_position_embeddings",
        "eos_token_id",
    ];
    assert_eq!(sizes.map(|key| config[key].clone()), [300, 1, 16, 4, 64, 80, 0]);
    shadelm("train --resume", &[&out.path()]).assert().success();
    assert_fails(&mut shadelm("train --vocab 301 --resume", &[&out.path()]), 1, &["--vocab was 300"]);

    // A shape takes its tokenizer's size.
    for (flags, vocab) in [(format!("-z {}", tuning("base")), 300), (String::new(), 256)] {
        let out = Out::new();
        let flags = format!("--new --layers 1 --width 8 --heads 2 --device cpu --steps 1 --seq 8 --sample-every 0 {flags}");
        train("gpt2-124m", &format!("{}/LICENSE", env!("CARGO_MANIFEST_DIR")), &out, &flags).assert().success();
        assert_eq!(read_json(out.beside("out/config.json"))["vocab_size"], vocab);
    }
    assert_fails(&mut out.train("hf-gpt2", "--layers 2"), 2, &["--layers", "needs --new"]);
    assert_fails(&mut Out::new().train("hf-gpt2", "--new --heads 7"), 1, &["does not divide into 7 heads"]);
    assert_fails(&mut Out::new().train("hf-gpt2", "--new --vocab 300"), 1, &["tokens.bin is a shard"]);
}
