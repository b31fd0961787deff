//! Real models against PyTorch and llama2.c.
//!
//! A software GPU needs about an hour for every case, so by default it gets the first tokens of a few.
//! `SHADELM_TEST_FULL=1` gives it all of them.

use super::*;

pub const MODELS: [(&str, &str); 2] = [(GPT2, "gpt2"), (SMOLLM2, "smollm2")];

pub fn in_full(device: &str) -> bool {
    device == "cpu" || env::var_os("SHADELM_TEST_FULL").is_some()
}

fn cases(name: &str) -> Vec<Value> {
    read_json(reference(name)).as_array().unwrap().clone()
}

fn assert_greedy_runs(device: &str) {
    for (model, folder) in MODELS {
        for case in cases(&format!("{folder}/generate.json")).iter().take(if in_full(device) { usize::MAX } else { 1 }) {
            let count = if in_full(device) { numbers(&case["ids"]).len() } else { 8 };
            let mut rest = vec!["-i", case["prompt"].as_str().unwrap()];
            rest.extend((case["chat"] == true).then_some("--chat"));
            rest.extend(case["system"].as_str().into_iter().flat_map(|system| ["-y", system]));
            let found = json(&format!("run {model} --device {device} --math exact -t 0 --ignore-eos -n {count}"), &rest);

            let expected = |key: &str| Value::from(&case[key].as_array().unwrap()[..count]);
            assert_eq!((&found["prompt_ids"], &found["ids"]), (&case["prompt_ids"], &expected("ids")));
            assert_close(&found["logprobs"], &expected("logprobs"), 2e-3);
            assert!(!in_full(device) || found["text"] == case["text"], "{found}");
        }
    }
}

#[test]
#[ignore = "needs the reference data"]
fn greedy_runs_match_pytorch_on_the_cpu() {
    assert_greedy_runs("cpu");
}

#[test]
#[ignore = "needs the reference data"]
fn greedy_runs_match_pytorch_on_the_gpu() {
    assert_greedy_runs("gpu");
}

fn loss(model: &str, device: &str, case: &Value, flags: &str) -> f64 {
    let flags = format!("eval {model} --device {device} --seq {} --windows {} {flags} --data", case["seq"], case["windows"]);
    json(&flags, &[&reference("data/tiny_shakespeare.txt")])["loss"].as_f64().unwrap()
}

#[test]
#[ignore = "needs the reference data"]
fn perplexity_matches_pytorch_and_survives_fast_math_and_q8() {
    for device in DEVICES.into_iter().filter(|device| in_full(device)) {
        for (model, folder) in MODELS {
            for case in cases(&format!("{folder}/perplexity.json")) {
                let expected = case["loss"].as_f64().unwrap();
                let q8 = if model == GPT2 { 0.02 } else { 0.01 };
                // A difference in loss is a relative difference in perplexity.
                for (flags, limit) in [("--math exact", 1e-4 * expected), ("", 0.002), ("--weights q8", q8)] {
                    let found = loss(model, device, &case, flags);
                    assert!(
                        (found - expected).abs().exp_m1() <= limit,
                        "{model} {flags} on the {device}: {found}, not {expected}"
                    );
                }
            }
        }
    }
}

/// The rounding moves a single window's perplexity by about this limit in either direction, so it takes many to show a loss.
#[test]
#[ignore = "needs the reference data"]
fn an_8_bit_cache_keeps_perplexity_within_half_a_percent() {
    for (model, _) in MODELS {
        for case in [serde_json::json!({"seq": 256, "windows": 8}), serde_json::json!({"seq": 1024, "windows": 12})] {
            let [narrow, usual] = ["--cache q8", ""].map(|flags| loss(model, "cpu", &case, flags));
            assert!((narrow - usual).abs().exp_m1() <= 0.005, "{model} on {case}: {narrow}, not {usual}");
        }
    }
}

#[test]
#[ignore = "needs the reference data"]
fn gpt2_runs_its_whole_context_in_f32_on_the_gpu() {
    let case = cases("gpt2/perplexity.json").into_iter().find(|case| case["seq"] == 1024).unwrap();
    let (found, expected) = (loss(GPT2, "gpu", &case, "--math exact"), case["loss"].as_f64().unwrap());
    assert!((found / expected - 1.0).abs() < 1e-4, "{found}, not {expected}");
}

#[test]
#[ignore = "needs the reference data"]
fn a_seed_gives_llama2c_s_text() {
    let folder = reference("tiny/stories260K");
    for device in DEVICES {
        assert_case(&folder, device);
        for case in cases("tiny/stories260K/generate.json") {
            let [temp, top_p, seed, count] = ["temp", "top_p", "seed", "max_tokens"].map(|key| &case[key]);
            let flags = format!("run --device {device} --math exact -t {temp} -p {top_p} -s {seed} -n {count}");
            let rest = [
                &format!("{folder}/stories260K.bin"),
                "-z",
                &format!("{folder}/tok512.bin"),
                "-i",
                case["prompt"].as_str().unwrap(),
            ];
            assert_eq!(
                stdout(shadelm(&flags, &rest).assert()),
                format!("{}\n", case["text"].as_str().unwrap()),
                "on the {device}"
            );
        }
    }
}
