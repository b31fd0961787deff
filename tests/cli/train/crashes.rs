//! Runs that are killed, interrupted or out of disk.

use super::*;
use std::{
    io::{BufRead, BufReader},
    process::{self, Child, ChildStdout, Stdio},
    sync::{Arc, atomic::AtomicBool},
    thread,
    time::Duration,
};

const CASE: &str = "hf-gpt2";
/// Shuffled and accumulated, over several epochs.
const RUN: &str = "--batch 2 --accumulate 2 --seq 32 --lr 1e-3 --val-every 4 --resume --json";

/// Starts a run, and waits until it has printed `lines` or ended.
fn start(out: &Out, flags: &str, lines: usize) -> (Child, BufReader<ChildStdout>) {
    spawn(process::Command::new(env!("CARGO_BIN_EXE_shadelm")).args(out.args(CASE, flags)).stderr(Stdio::null()), lines)
}

fn spawn(command: &mut process::Command, lines: usize) -> (Child, BufReader<ChildStdout>) {
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut output = BufReader::new(child.stdout.take().unwrap());
    (&mut output).lines().take(lines).for_each(drop);
    (child, output)
}

fn assert_resumes_as_if_unbroken(out: &Out, flags: &str) {
    let unbroken = Out::new();
    [out, &unbroken].into_iter().for_each(|out| drop(out.train(CASE, flags).assert().success()));
    assert!(out.files() == unbroken.files(), "{flags}");
}

#[test]
fn a_run_killed_at_random_resumes_to_the_same_bits() {
    // A software GPU takes seconds to start.
    for (device, kills, epochs) in [("cpu", 12, 6), ("gpu", 2, 1)] {
        let (out, flags) = (Out::new(), format!("{RUN} --device {device} --epochs {epochs} --save-every 1"));
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..kills {
            // A save follows each step's line, and takes longer than the step.
            let (mut child, _output) = start(&out, &flags, random.usize(1..5));
            thread::sleep(Duration::from_micros(random.u64(..8000)));
            child.kill().unwrap();
            child.wait().unwrap();
            if Path::new(&out.beside("out/model.safetensors")).exists() {
                shadelm("run --device cpu --ids 1 -n 1", &[&out.path()]).assert().success();
            }
        }
        assert_resumes_as_if_unbroken(&out, &flags);
    }
}

#[test]
fn a_signal_or_a_closed_pipe_saves_and_stops() {
    let (out, flags) = (Out::new(), format!("{RUN} --device cpu --steps 1000000"));
    let saved = || out.record()["step"].as_u64().unwrap();

    // Tests that run under `nohup` would pass an ignored SIGHUP on to the run. A signal that has a handler is reset instead.
    signal_hook::flag::register(signal_hook::consts::SIGHUP, Arc::new(AtomicBool::new(false))).unwrap();
    for name in ["INT", "TERM", "HUP"] {
        let (mut child, output) = start(&out, &flags, 3);
        signal(&child, name);
        // The signal may come before the run has printed anything more.
        let printed = output.lines().last().map(|line| column(&line.unwrap(), "step")[0].clone());
        assert_eq!(child.wait().unwrap().code(), Some(130));
        assert!(printed.is_none_or(|step| step == saved()));
        assert_eq!(numbers(&out.metrics("step")).last(), Some(&(saved() as f64)));
    }

    let before = saved();
    let (mut child, _) = start(&out, &flags, 3);
    assert!(child.wait().unwrap().success() && saved() > before);
    shadelm("run --device cpu --ids 1 -n 1", &[&out.path()]).assert().success();
}

#[test]
fn a_full_disk_keeps_the_last_good_save() {
    let (out, flags) = (Out::new(), format!("{RUN} --device cpu --epochs 20"));
    // Nobody reads this run, so it saves at once.
    let (mut child, _) = start(&out, &flags, 0);
    child.wait().unwrap();
    let saves =
        || Vec::from_iter(out.files().into_iter().filter(|(name, _)| name != "metrics.jsonl" && !name.contains("tfevents")));
    let before = saves();

    // A limit on the size of files fails a write as a full disk does.
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"trap '' XFSZ; ulimit -f 100; exec "$@""#, "sh", env!("CARGO_BIN_EXE_shadelm")]);
    assert_fails(limited.args(out.args(CASE, &flags)).args(["--save-every", "1"]), 1, &["cannot save step", "training.state"]);
    assert!(saves() == before && before.iter().any(|(name, _)| name == "model.safetensors"));
    assert_resumes_as_if_unbroken(&out, &flags);
}

#[test]
fn under_nohup_a_run_outlives_its_terminal() {
    let (out, mut command) = (Out::new(), process::Command::new("nohup"));
    let args = out.args(CASE, "--device cpu --batch 1 --seq 2 --steps 1200 --val-every 0");
    // The run prints more than a pipe holds, so it is still going when the signal comes.
    let (mut child, output) = spawn(command.arg(env!("CARGO_BIN_EXE_shadelm")).args(args).arg("--json").stderr(Stdio::null()), 1);
    signal(&child, "HUP");
    assert_eq!(output.lines().count(), 1199);
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_shard_that_changes_ends_the_run_with_its_name() {
    let (out, tokens) = (Out::new(), fs::read(fixture("hf-gpt2/tokens.bin")).unwrap());
    // Reading past a new end is SIGBUS, which comes long before any save.
    for (length, flags) in [(0, "--save-every 0"), (tokens.len() + 2, "--save-every 2 --resume")] {
        let (shard, mut command) = (out.beside("shard.bin"), process::Command::new(env!("CARGO_BIN_EXE_shadelm")));
        fs::write(&shard, &tokens).unwrap();
        command.args(["train", &fixture(CASE), "--data", &shard, "--out", &out.path()]).stderr(Stdio::piped());
        let (child, output) = spawn(command.args(format!("--device cpu --steps 1000000 --val-every 0 {flags}").split(' ')), 1);
        fs::File::options().write(true).open(&shard).unwrap().set_len(length as u64).unwrap();
        let ended = thread::scope(|scope| {
            scope.spawn(|| output.lines().count());
            child.wait_with_output().unwrap()
        });
        let said = String::from_utf8_lossy(&ended.stderr);
        assert!(ended.status.code() == Some(1) && said.contains("shard.bin changed on disk"), "{}: {said}", ended.status);
    }
}
