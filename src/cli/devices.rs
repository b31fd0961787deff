//! `shadelm devices`

use super::{console::say, hints::with_flags, profile::describe, report};
use crate::{
    Device, DeviceChoice,
    cpu::Cpu,
    gpu::{Adapter, Kernels, Tuning, Verdict},
    graph::Footprint,
    sweep::first_use,
};
use anyhow::Result;
use bytesize::ByteSize;
use serde_json::{Map, json};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Devices {
    /// Check and time the kernel variants again, and forget what `tune` found
    #[arg(long)]
    retune: bool,
    /// Measure each device's memory bandwidth and arithmetic
    #[arg(long)]
    peaks: bool,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Check and time every GPU, and write the results to a Markdown file that you can share; nothing is sent
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "shadelm-report.md", conflicts_with = "json")]
    report: Option<PathBuf>,
    /// Replace the file of --report if it exists
    #[arg(long, requires = "report")]
    force: bool,
}

impl Devices {
    pub fn run(self) -> Result<()> {
        if let Some(path) = &self.report {
            return report::write(path, self.force, self.retune);
        }
        for (index, adapter) in Adapter::list().iter().enumerate() {
            self.adapter(index, adapter)?;
        }
        let (name, memory) = (Cpu::name(), Footprint::shared_budget());
        let peaks = self.peaks.then(Cpu::peaks).transpose()?;
        if self.json {
            return say(json!({"device": "cpu", "name": name, "memory": memory, "peaks": peaks}));
        }
        say(format_args!("cpu: {name}\n  memory budget {}", ByteSize(memory)))?;
        peaks.iter().try_for_each(|peaks| say(format_args!("  {}", describe(peaks))))
    }

    fn adapter(&self, index: usize, adapter: &Adapter) -> Result<()> {
        let mut tuning = Tuning::open(adapter);
        if self.retune {
            tuning.forget();
        }
        let verdicts = first_use(&mut tuning).map(|()| tuning.verdicts());
        let (tiling, tuned) = (tuning.tiling(), tuning.swept().is_some());
        // Opening the device takes the same lock.
        drop(tuning);
        let measure = || Device::open(&DeviceChoice::Adapter(index.to_string()), &Kernels::Auto)?.peaks();
        // One broken driver must not hide the other devices.
        let (verdicts, peaks, failure) = match verdicts.and_then(|verdicts| Ok((verdicts, self.peaks.then(measure).transpose()?)))
        {
            Ok((verdicts, peaks)) => (verdicts, peaks, None),
            Err(error) => (Vec::new(), None, Some(with_flags(error))),
        };
        let (used, unused): (Vec<_>, Vec<_>) = verdicts.iter().partition(|(_, verdict)| *verdict == Verdict::Faster);
        let kernels = Kernels::Only(used.into_iter().map(|(variant, _)| variant).collect()).to_string();
        let (name, driver, software) = (adapter.name(), adapter.driver(), adapter.is_software());
        let (memory, binding, (narrowest, widest)) = (adapter.memory(), adapter.binding_limit(), adapter.subgroup_widths());

        if self.json {
            let variants: Map<_, _> =
                verdicts.iter().map(|(variant, verdict)| (variant.name().to_owned(), json!(verdict))).collect();
            return say(json!({
                "device": index.to_string(), "name": name, "driver": driver, "software": software, "memory": memory,
                "binding_limit": binding, "subgroup_widths": [narrowest, widest], "kernels": kernels, "variants": variants, "error": failure,
                "tiling": tiling, "tuned": tuned, "peaks": peaks,
            }));
        }
        say(format_args!("{index}: {name}, {driver}{}", if software { " (software: `auto` does not take it)" } else { "" }))?;
        let memory = if memory == u64::MAX { "unknown".to_owned() } else { ByteSize(memory).to_string() };
        say(format_args!("  memory budget {memory}, bindings of {}, subgroups of {narrowest} to {widest}", ByteSize(binding)))?;
        if let Some(failure) = failure {
            return say(format_args!("  unusable: {failure}"));
        }
        say(format_args!("  kernels: {kernels}{}", if tuned { ", tuned" } else { "" }))?;
        peaks.iter().try_for_each(|peaks| say(format_args!("  {}", describe(peaks))))?;
        unused
            .into_iter()
            .try_for_each(|(variant, verdict)| say(format!("  not used: {} ({verdict:?})", variant.name()).to_lowercase()))
    }
}
