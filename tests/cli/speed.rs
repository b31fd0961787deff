//! `tune`, and the roofline of `--profile`.

use super::*;
use shadelm::{
    Device, DeviceChoice, Model, Options,
    gpu::Tiling,
    train::{Event, Job, Trainer},
};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Its folder stands in for the user's cache.
#[cfg(target_os = "linux")]
#[test]
fn a_device_keeps_what_tune_finds() {
    let folder = tempfile::tempdir().unwrap();
    let lines = |flags: &str, rest: &[&str]| -> Vec<Value> {
        let output = stdout(shadelm(flags, rest).arg("--json").env("XDG_CACHE_HOME", folder.path()).assert());
        output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    let model = fixture("hf-gpt2");
    let found = lines("tune --device gpu --only attention_threads", &[&model, "--train", &model]);
    let [attempts @ .., kept] = &found[..] else { panic!("{found:?}") };
    assert!(attempts.len() == 3 && attempts.iter().all(|attempt| attempt["laps"].as_array().unwrap().len() >= 2), "{attempts:?}");
    let winners: Vec<_> = attempts.iter().filter(|attempt| attempt["won"] == true).map(|attempt| &attempt["value"]).collect();
    assert_eq!(winners, [&kept["tiling"]["attention_threads"]]);
    let device = &lines("devices", &[])[0];
    assert_eq!((&device["tuned"], &device["tiling"]), (&true.into(), &kept["tiling"]));

    let cache = fs::read_dir(folder.path().join("shadelm")).unwrap().map(|entry| entry.unwrap().path());
    let cache = cache.into_iter().find(|path| !read_json(path)["tiling"].is_null()).unwrap();
    let mut findings = read_json(&cache);
    findings["tiling"]["attention_threads"] = 7.into();
    fs::write(&cache, findings.to_string()).unwrap();
    assert_eq!(lines("devices", &[])[0]["tuned"], false, "a size that no kernel takes is dropped");
}

#[test]
fn a_run_that_is_resumed_after_tuning_gives_the_same_bits() {
    let (options, folder) = (Options::default(), tempfile::tempdir().unwrap());
    let device = Device::open(&DeviceChoice::Gpu, &options.kernels).unwrap();
    let train = |name: &str, split_terms: usize, stops: bool| {
        let device = device.with_tiling(Tiling { split_terms, ..Tiling::default() }).unwrap();
        let (data, out) = (vec![fixture("hf-gpt2/tokens.bin").into()], folder.path().join(name));
        let job = Job { data, out, resume: true, batch: 8, seq: Some(64), steps: Some(6), lr: Some(0.01), ..Job::default() };
        let mut trainer = Trainer::new(Model::open(&fixture("hf-gpt2"), &options).unwrap(), &device, &options, &job).unwrap();
        let stop = AtomicBool::new(false);
        let watch = |event| stop.store(stops && !matches!(event, Event::Measured { metric, .. } if metric.step() == 0), Relaxed);
        trainer.run(&stop, watch).unwrap();
        assert_eq!(trainer.step() < 6, stops);
        fs::read(job.out.join("model.safetensors")).unwrap()
    };
    let unbroken = train("unbroken", 128, false);
    assert!(train("whole sums", 0, false) != unbroken);
    train("broken", 128, true);
    assert!(train("broken", 0, false) == unbroken);
}

#[test]
fn a_profile_counts_each_kernel_s_work_and_sets_it_beside_the_peaks() {
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("trace.json");
    // One layer of `stories260k` multiplies by q, k, v and the output, and by gate, up and down.
    let (rows, layer, head, pairs) = (64, 64 * (64 + 32 + 32 + 64) + 3 * 64 * 172, 64 * 512, 64 * 65 / 2);
    let flops = 2 * (5 * (rows * layer + 2 * 64 * pairs) + head);
    for device in DEVICES {
        let flags =
            format!("bench shape:stories260k --device {device} --prefill {rows} --decode 0 --repeat 1 --profile --force --trace");
        let assert = shadelm(&flags, &[trace.to_str().unwrap()]).assert().success();
        let table = String::from_utf8_lossy(&assert.get_output().stderr);
        assert!(["peaks: ", "TFLOP/s in f32", "% memory"].iter().all(|word| table.contains(word)), "{table}");

        let trace = read_json(&trace);
        let total =
            |key| trace["traceEvents"].as_array().unwrap().iter().filter_map(|event| event["args"][key].as_u64()).sum::<u64>();
        assert_eq!(total("flops"), flops, "on the {device}");
        let weights = 4 * (5 * layer + head);
        assert!((weights..5 * weights).contains(&total("bytes")), "{} on the {device}", total("bytes"));
    }
}
