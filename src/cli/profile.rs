//! `--profile` and `--trace`: the kernels' timings as a table and as a trace.

use super::{console::note, flags::ModelFlags};
use crate::{
    Device,
    format::file::write_atomically,
    graph::{Lane, Peaks, Timing},
};
use anyhow::{Context, Result};
use clap::error::ErrorKind;
use serde_json::json;
use std::{collections::BTreeMap, time::Duration};

/// Ends a command that runs no model with a usage error, if it was asked for timings.
pub fn refuse(flags: &ModelFlags) {
    if flags.profile || flags.trace.is_some() {
        let message = "--profile and --trace time a model's kernels, and this command runs none\n";
        clap::Error::raw(ErrorKind::ArgumentConflict, message).exit();
    }
}

pub fn report(flags: &ModelFlags, timings: &[Timing]) -> Result<()> {
    print_table(flags, timings)?;
    write_trace(flags, timings)
}

/// All the calls of one kernel.
#[derive(Default)]
struct Kernel {
    calls: u32,
    time: Duration,
    bytes: f64,
    flops: f64,
}

/// Each kernel's time, and its speed beside the device's limits.
pub fn print_table(flags: &ModelFlags, timings: &[Timing]) -> Result<()> {
    if !flags.profile {
        return Ok(());
    }
    let mut kernels = BTreeMap::<_, Kernel>::new();
    for timing in timings.iter().filter(|timing| timing.lane == Lane::Device) {
        let kernel = kernels.entry(&timing.name).or_default();
        kernel.calls += 1;
        kernel.time += timing.duration;
        kernel.bytes += timing.cost.bytes as f64;
        kernel.flops += timing.cost.flops as f64;
    }
    let total: Duration = kernels.values().map(|kernel| kernel.time).sum();
    let mut kernels: Vec<_> = kernels.into_iter().collect();
    kernels.sort_by_key(|(_, kernel)| std::cmp::Reverse(kernel.time));

    let peaks = Device::open(&flags.device, &flags.kernels)?.peaks().context("cannot measure the device's peaks")?;
    note(describe(&peaks));
    let line = |[name, calls, ms, each, share, gb_s, tflop_s, limit]: [&str; 8]| {
        note(format!("{name:<34} {calls:>7} {ms:>10} {each:>10} {share:>6} {gb_s:>8} {tflop_s:>8}  {limit}").trim_end());
    };
    line(["kernel", "calls", "total ms", "µs each", "share", "GB/s", "TFLOP/s", "of the peak"]);
    for (name, Kernel { calls, time, bytes, flops }) in kernels {
        let seconds = time.as_secs_f64();
        let (gb_s, tflop_s) = (bytes / seconds / 1e9, flops / seconds / 1e12);
        let compute = match peaks.matrix_tflop_s {
            Some(peak) if name.starts_with("coop") => (tflop_s / peak, "matrices"),
            _ => (tflop_s / peaks.tflop_s, "f32"),
        };
        let (reached, limit) = if compute.0 > gb_s / peaks.gb_s { compute } else { (gb_s / peaks.gb_s, "memory") };
        let counted = |cost: f64, text: String| if cost > 0.0 && seconds > 0.0 { text } else { String::new() };
        line([
            name,
            &calls.to_string(),
            &format!("{:.2}", seconds * 1e3),
            &format!("{:.1}", seconds * 1e6 / f64::from(calls)),
            &format!("{:.1}%", time.div_duration_f64(total) * 100.0),
            &counted(bytes, format!("{gb_s:.1}")),
            &counted(flops, format!("{tflop_s:.3}")),
            &counted(bytes + flops, format!("{:>3.0}% {limit}", reached * 100.0)),
        ]);
    }
    Ok(())
}

pub fn describe(Peaks { gb_s, tflop_s, matrix_tflop_s }: &Peaks) -> String {
    let matrices = matrix_tflop_s.map(|peak| format!(", {peak:.3} TFLOP/s on matrices")).unwrap_or_default();
    format!("peaks: {gb_s:.1} GB/s from memory, {tflop_s:.3} TFLOP/s in f32{matrices}")
}

pub fn write_trace(flags: &ModelFlags, timings: &[Timing]) -> Result<()> {
    let Some(path) = &flags.trace else { return Ok(()) };
    let origin = timings.iter().map(|timing| timing.start).min();
    let micros = |duration: Duration| duration.as_secs_f64() * 1e6;
    let lanes = [(Lane::Host, "host"), (Lane::Device, "device")]
        .map(|(lane, name)| json!({"ph": "M", "name": "thread_name", "pid": 1, "tid": lane as u32, "args": {"name": name}}));
    let events = timings.iter().map(|Timing { name, lane, start, duration, cost }| {
        let since = origin.map_or(Duration::ZERO, |origin| *start - origin);
        let args = json!({"bytes": cost.bytes, "flops": cost.flops});
        json!({"ph": "X", "name": name, "pid": 1, "tid": *lane as u32, "ts": micros(since), "dur": micros(*duration), "args": args})
    });
    let trace = json!({"traceEvents": lanes.into_iter().chain(events).collect::<Vec<_>>()});
    // The run itself may have written a file there since it began.
    flags.check_trace([])?;
    write_atomically(path, |out| Ok(serde_json::to_writer(out, &trace)?))
}
