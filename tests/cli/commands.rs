//! `eval`, `tokenize`, `verify`, `bench`, `devices` and `completions`.

use super::*;

#[test]
fn eval_gives_pytorch_s_loss_on_the_first_batch() {
    for case in ["hf-gpt2", "hf-llama3"] {
        let train = read_json(fixture(&format!("{case}/train.json")));
        for device in DEVICES {
            let flags = format!("eval --device {device} --math exact --seq {} --windows {}", train["seq"], train["batch"]);
            let found = json(&flags, &[&fixture(case), "--data", &fixture(&format!("{case}/tokens.bin"))]);
            let loss = found["loss"].as_f64().unwrap();
            assert!((loss - train["losses"][0].as_f64().unwrap()).abs() < 1e-4, "{case} on the {device}: {found}");
            assert!((found["perplexity"].as_f64().unwrap().ln() - loss).abs() < 1e-9);
            assert_eq!(found["tokens"], train["seq"].as_u64().unwrap() * train["batch"].as_u64().unwrap());
        }
    }
}

#[test]
fn a_narrower_cache_moves_the_loss_a_little() {
    for device in DEVICES {
        let [exact, q8] = ["f32", "q8"].map(|cache| {
            let flags = format!("eval --device {device} --math exact --seq 24 --windows 2 --cache {cache}");
            json(&flags, &[&fixture("hf-llama3"), "--data", &fixture("hf-llama3/tokens.bin")])["loss"].as_f64().unwrap()
        });
        assert!(exact != q8 && (exact - q8).abs() < 0.02, "{q8} and {exact} on the {device}");
    }
}

#[test]
fn a_shard_from_tokenize_evaluates_as_its_text_does() {
    let folder = tempfile::tempdir().unwrap();
    let [text, shard] = ["text.txt", "shard.bin"].map(|name| folder.path().join(name).to_str().unwrap().to_owned());
    fs::write(&text, "Now is the winter of our discontent.\n".repeat(9)).unwrap();
    assert_eq!(json("tokenize shape:stories260k -i Now", &[])["ids"], serde_json::json!(b"Now"));
    shadelm("tokenize shape:stories260k", &["--data", &text, "--out", &shard]).assert().success();
    let [from_text, from_shard] =
        [&text, &shard].map(|data| json("eval shape:stories260k --device cpu --seq 50 --data", &[data]));
    assert_eq!((&from_text["tokens"], &from_text), (&332.into(), &from_shard));
    assert_fails(&mut shadelm("tokenize shape:stories260k", &["--data", &text, "--out", &text]), 1, &["is an input"]);
}

#[test]
fn commands_that_run_no_model_refuse_to_time_it() {
    let folder = tempfile::tempdir().unwrap();
    for command in ["convert shape:stories260k a.gguf", "inspect shape:stories260k", "tokenize shape:stories260k -i a"] {
        for flags in [&["--profile"][..], &["--trace", "trace.json"]] {
            assert_fails(shadelm(command, flags).current_dir(&folder), 2, &[flags[0], "runs none"]);
        }
    }
}

#[test]
fn verify_passes_on_the_fixtures() {
    for (case, flags, limit) in [("hf-gpt2", "--math exact", 1e-4), ("hf-llama3", "--weights q8 --kernels dot4,dot4-tiled", 5e-2)]
    {
        let found = json(&format!("verify {flags}"), &[&fixture(case)]);
        assert!(found["ok"] == true && (1e-9..limit).contains(&found["max_error"].as_f64().unwrap()), "{found}");
    }
}

#[test]
fn bench_counts_dispatches_and_allocations_and_writes_a_trace() {
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("trace.json");
    let flags = "bench --device gpu --weights q8 --prefill 20 --decode 4 --depth 9 --batch 3 --repeat 1 --profile";
    let tests = json_lines(flags, &[&fixture("hf-llama3"), "--trace", trace.to_str().unwrap()]);
    assert_eq!(tests.iter().map(|test| test["test"].as_str().unwrap()).collect::<Vec<_>>(), ["prefill", "decode"]);
    for key in ["tok_s", "gb_s", "tflop_s", "peak_bytes"] {
        assert!(tests.iter().all(|test| test[key].as_f64().unwrap() > 0.0), "{key}");
    }
    assert_eq!((&tests[1]["layer_dispatches"], &tests[1]["allocations"]), (&5.into(), &0.into()));

    let trace = read_json(trace);
    for name in ["record", "attention", "sample draw"] {
        assert!(
            trace["traceEvents"].as_array().unwrap().iter().any(|event| event["name"] == name && event["dur"].is_f64()),
            "{name}"
        );
    }
}

#[test]
fn devices_are_chosen_by_index_or_name() {
    let devices = json_lines("devices", &[]);
    assert_eq!(devices.last().unwrap()["device"], "cpu");
    let name = devices[0]["name"].as_str().unwrap();
    for choice in ["0", &name[..6].to_uppercase()] {
        assert_eq!(json("run --ids 1 -n 1", &[&fixture("hf-gpt2"), "--device", choice])["device"], name);
    }
}

#[test]
fn a_report_has_the_adapter_and_its_checks_and_speed() {
    let folder = tempfile::tempdir().unwrap();
    shadelm("devices --report", &[]).current_dir(&folder).assert().success();
    let read = || fs::read_to_string(folder.path().join("shadelm-report.md")).unwrap();
    let (report, adapter) = (read(), &json_lines("devices", &[])[0]);
    for words in [adapter["name"].as_str().unwrap(), "kernels: ", "values agree", "\n    prefill ", "\n    decode "] {
        assert!(report.contains(words), "`{words}` is not in {report}");
    }
    assert!(!report.contains("**"), "{report}");
    assert_fails(shadelm("devices --report", &[]).current_dir(&folder), 1, &["shadelm-report.md exists", "--force"]);
    assert_eq!(read(), report);
}

/// The Vulkan loader names the driver that it cannot find, as a real driver's message might name the user's files.
#[cfg(target_os = "linux")]
#[test]
fn a_report_with_no_gpu_has_the_failures_and_no_private_names() {
    let (home, host) = (tempfile::tempdir().unwrap(), sysinfo::System::host_name().unwrap());
    let (path, driver) = (home.path().join("old.md"), home.path().join(format!("ada/{host}/adapter.json")));
    fs::write(&path, "old").unwrap();
    let mut command = shadelm("devices --force --report", &[path.to_str().unwrap()]);
    command.env("HOME", home.path()).env("USER", "ada").env("VK_LOADER_DEBUG", "driver,error");
    command.env("VK_DRIVER_FILES", &driver).env("VK_ICD_FILENAMES", &driver);
    assert_fails(&mut command, 1, &["2 of 3 commands failed", "old.md"]);
    let report = fs::read_to_string(path).unwrap();
    for words in ["cpu: ", "**Failed**", "no GPU adapter found", "~/USER/HOST/adapter.json"] {
        assert!(report.contains(words), "`{words}` is not in {report}");
    }
    assert!(!report.contains(home.path().to_str().unwrap()), "{report}");
}

#[test]
fn completions_name_commands_and_flags_for_each_shell() {
    for shell in ["bash", "zsh", "fish", "PowerShell"] {
        let script = stdout(shadelm("completions", &[shell]).assert());
        assert!(["serve", "lora-targets"].iter().all(|word| script.contains(word)), "{shell}");
    }
}

#[test]
fn the_m_of_other_programs_gets_a_hint() {
    assert_fails(&mut shadelm("run model.bin -m chat", &[]), 2, &["shadelm chat MODEL"]);
    assert_fails(&mut shadelm("run -m model.gguf", &[]), 2, &["the model needs no flag"]);
}
