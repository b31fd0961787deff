//! `--profile` and `--trace`: the kernels' timings as a table and as a trace.

use super::{flags::ModelFlags, note};
use anyhow::{Context, Result};
use clap::error::ErrorKind;
use serde_json::json;
use shadelm::graph::{Lane, Timing};
use std::{collections::BTreeMap, time::Duration};

/// Ends a command that runs no model with a usage error, if it was asked for timings.
pub fn refuse(flags: &ModelFlags) {
    if flags.profile || flags.trace.is_some() {
        let message = "--profile and --trace time a model's kernels, and this command runs none\n";
        clap::Error::raw(ErrorKind::ArgumentConflict, message).exit();
    }
}

pub fn report(flags: &ModelFlags, timings: &[Timing]) -> Result<()> {
    print_table(flags, timings);
    write_trace(flags, timings)
}

pub fn print_table(flags: &ModelFlags, timings: &[Timing]) {
    if !flags.profile {
        return;
    }
    let mut kernels = BTreeMap::<_, (u32, Duration)>::new();
    for timing in timings.iter().filter(|timing| timing.lane == Lane::Device) {
        let (calls, time) = kernels.entry(&timing.name).or_default();
        (*calls, *time) = (*calls + 1, *time + timing.duration);
    }
    let total: Duration = kernels.values().map(|(_, time)| time).sum();
    let mut kernels: Vec<_> = kernels.into_iter().collect();
    kernels.sort_by_key(|&(_, (_, time))| std::cmp::Reverse(time));
    note(format_args!("{:<32} {:>8} {:>11} {:>11} {:>7}", "kernel", "calls", "total ms", "µs each", "share"));
    for (name, (calls, time)) in kernels {
        let (ms, share) = (time.as_secs_f64() * 1e3, time.div_duration_f64(total) * 100.0);
        note(format_args!("{name:<32} {calls:>8} {ms:>11.2} {:>11.1} {share:>6.1}%", ms * 1e3 / f64::from(calls)));
    }
}

pub fn write_trace(flags: &ModelFlags, timings: &[Timing]) -> Result<()> {
    let Some(path) = &flags.trace else { return Ok(()) };
    let origin = timings.iter().map(|timing| timing.start).min();
    let micros = |duration: Duration| duration.as_secs_f64() * 1e6;
    let lanes = [(Lane::Host, "host"), (Lane::Device, "device")]
        .map(|(lane, name)| json!({"ph": "M", "name": "thread_name", "pid": 1, "tid": lane as u32, "args": {"name": name}}));
    let events = timings.iter().map(|Timing { name, lane, start, duration }| {
        let since = origin.map_or(Duration::ZERO, |origin| *start - origin);
        json!({"ph": "X", "name": name, "pid": 1, "tid": *lane as u32, "ts": micros(since), "dur": micros(*duration)})
    });
    let trace = json!({"traceEvents": lanes.into_iter().chain(events).collect::<Vec<_>>()});
    std::fs::write(path, trace.to_string()).with_context(|| format!("cannot write {}", path.display()))
}
