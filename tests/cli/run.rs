//! `run` on the fixtures.

use super::*;
use serde_json::json;
use shadelm::{model::Checkpoint, tensor::Tensor};
use std::{io::Read, process::Stdio};

const SHAPE: &str = "shape:stories260k";

#[test]
fn every_fixture_gives_its_expected_ids_and_logits() {
    for case in cases() {
        DEVICES.into_iter().for_each(|device| assert_case(&fixture(&case), device));
    }
}

/// A bias on the keys moves all the scores of a row alike, which changes nothing unless the softmax takes a maximum of at
/// least 0 or the mask is finite, as in the original programs.
#[test]
fn attention_is_right_when_every_score_is_very_negative() {
    for shift in [-200.0, 200.0] {
        let (folder, mut model) = (tempfile::tempdir().unwrap(), Checkpoint::open(&fixture("hf-gpt2")).unwrap());
        let (width, bias) = (model.config.width, model.tensors.get_mut("transformer.h.1.attn.c_attn.bias").unwrap());
        let mut values = bias.to_f32();
        values[width..2 * width].fill(shift);
        *bias = Tensor::from_f32(3 * width, &values).unwrap();
        model.write_huggingface(folder.path()).unwrap();
        DEVICES.into_iter().for_each(|device| assert_runs_as(folder.path().to_str().unwrap(), &fixture("hf-gpt2"), device));
    }
}

#[test]
fn a_seed_means_the_same_on_both_back_ends() {
    for filters in ["-t 1.5 -p 0.95", "-t 2 -p 1", "-t 2 --top-k 9 --min-p 0.1 --repeat-penalty 1.4"] {
        let run = |device, seed| {
            json(
                &format!("run --device {device} --math exact --ids 5,6 -n 40 --ignore-eos -s {seed} {filters}"),
                &[&fixture("hf-llama3")],
            )["ids"]
                .clone()
        };
        assert_eq!(run("cpu", 3), run("gpu", 3), "{filters}");
        assert_ne!(run("cpu", 3), run("cpu", 4), "{filters}");
    }
}

#[test]
fn any_listed_end_token_stops_but_only_when_it_is_sampled() {
    let (folder, expected) = (copy_of("hf-llama3"), read_json(fixture("hf-llama3/expected.json")));
    let ends = json!({"eos_token_id": [expected["prompt_ids"][36], expected["ids"][2]]});
    fs::write(folder.path().join("generation_config.json"), ends.to_string()).unwrap();
    for device in DEVICES {
        let flags = format!("run --device {device} --math exact -t 0 --ids {}", ids(&expected["prompt_ids"]));
        let found = json(&flags, &[folder.path().to_str().unwrap()]);
        assert_eq!((numbers(&found["ids"]), &found["finish"]), (numbers(&expected["ids"])[..3].to_vec(), &json!("stop")));
    }
}

#[test]
fn a_full_context_finishes_with_length() {
    for (flags, count) in [("-n 0", 61), ("", 61), ("--context 10", 7), ("--context 3", 1), ("-n 5", 5)] {
        let found = json(&format!("run --device cpu --ids 1,2,3 --ignore-eos {flags}"), &[&fixture("hf-gpt2")]);
        assert_eq!((numbers(&found["ids"]).len(), &found["finish"]), (count, &json!("length")), "{flags}");
    }
}

#[test]
fn the_default_context_shrinks_to_fit_the_memory() {
    let found = json("run --device cpu --memory 300MiB --weights q8 -n 1 -i hello shape:smollm2-135m", &[]);
    assert_eq!(found["finish"], "length");
    let flags = "run --device cpu --memory 250MiB --weights q8 -n 1 -i hello --context 8192 shape:smollm2-135m";
    assert_fails(&mut shadelm(flags, &[]), 1, &["a context of 8192 tokens does not fit"]);
}

#[test]
fn streamed_text_is_the_prompt_and_the_json_s_text_up_to_a_stop() {
    let flags = format!("run {SHAPE} --device cpu -s 5 -t 3 -n 60");
    let text = json(&flags, &["-i", "a\nb"])["text"].as_str().unwrap().to_owned();
    assert_eq!(stdout(shadelm(&flags, &[]).write_stdin("\u{feff}a\r\nb").assert()), format!("a\nb{text}\n"));

    let characters: Vec<_> = text.chars().collect();
    let stop: String = characters[10..].windows(2).find(|pair| !pair.contains(&'\0')).unwrap().iter().collect();
    let stopped = json(&flags, &["-i", "a\nb", "--stop", &stop]);
    assert_eq!((stopped["text"].as_str(), &stopped["finish"]), (text.split(&stop).next(), &json!("stop")));
}

#[test]
fn a_schema_leaves_only_json_on_stdout_and_a_bad_one_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("pair.json");
    let run = |schema: &str, flags: &str| {
        fs::write(&path, schema).unwrap();
        shadelm(&format!("run {SHAPE} --device cpu -s 1 -i hello {flags} --schema"), &[path.to_str().unwrap()])
    };
    let schema = "\u{feff}{\"type\": \"array\",\r\n\"items\": {\"type\": \"boolean\"}, \"minItems\": 2, \"maxItems\": 2}\r\n";
    serde_json::from_str::<[bool; 2]>(&stdout(run(schema, "").assert())).unwrap();
    assert_fails(&mut run(schema, "-n 3"), 0, &["may be incomplete"]);
    assert_fails(&mut run("{\"type\":", ""), 1, &["pair.json is not JSON", "line 1"]);
    assert_fails(&mut run("{\"contains\": {}}", ""), 1, &["pair.json", "contains"]);
}

#[test]
fn speculation_is_on_by_default_and_changes_only_the_steps() {
    let [(text, steps), (plain_text, plain_steps)] = ["", "--no-speculate"].map(|flag| {
        let flags = format!("run {SHAPE} --device cpu --math exact -t 0 -n 80 -i hello {flag}");
        let output = shadelm(&flags, &[]).output().unwrap();
        (output.stdout, String::from_utf8(output.stderr).unwrap().rsplit(' ').nth(1).unwrap().parse::<usize>().unwrap())
    });
    assert!(text == plain_text && plain_steps == 80 && steps < 80, "{steps} and {plain_steps} steps");
}

#[test]
fn with_no_vulkan_driver_one_line_says_that_the_cpu_runs() {
    let mut command = shadelm("run --ids 1 -n 2", &[&fixture("hf-gpt2")]);
    command.env("WGPU_BACKEND", "vulkan").env("VK_DRIVER_FILES", "none").env("VK_ICD_FILENAMES", "none");
    let log = String::from_utf8(command.assert().success().get_output().stderr.clone()).unwrap();
    assert!(log.starts_with("device: CPU") && log.lines().next().unwrap().ends_with("no GPU found"), "{log}");
    assert_fails(command.args(["--device", "gpu"]), 1, &["no GPU adapter"]);
}

#[test]
fn auto_never_takes_a_software_adapter() {
    let hardware = json_lines("devices", &[]).iter().any(|device| device["software"] == false);
    let device = json("run --ids 1 -n 1", &[&fixture("hf-gpt2")])["device"].as_str().unwrap().to_owned();
    assert_eq!(device.starts_with("CPU"), !hardware, "{device}");
}

fn start_streaming() -> std::process::Child {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_shadelm"));
    command
        .args("run shape:stories110m --device cpu -i hello -n 0 -t 5".split(' '))
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0; 6]).unwrap();
    child
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let mut child = start_streaming();
    drop(child.stdout.take());
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), String::from_utf8_lossy(&output.stderr).lines().count()), (Some(0), 1));
}

#[cfg(unix)]
#[test]
fn an_interrupt_exits_with_130() {
    for name in ["INT", "TERM"] {
        let mut child = start_streaming();
        signal(&child, name);
        assert_eq!(child.wait().unwrap().code(), Some(130));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn the_default_context_shrinks_to_fit_a_ulimit() {
    let model = copy_of("hf-llama3");
    let mut config = read_json(model.path().join("config.json"));
    config["max_position_embeddings"] = (1 << 24).into();
    fs::write(model.path().join("config.json"), config.to_string()).unwrap();
    let script = r#"ulimit -d 1000000 && exec "$0" run "$1" --device cpu --ids 1 -n 2"#;
    let mut shell = Command::new("sh");
    shell.args(["-c", script, env!("CARGO_BIN_EXE_shadelm")]).arg(model.path()).env("RAYON_NUM_THREADS", "1").assert().success();
}
