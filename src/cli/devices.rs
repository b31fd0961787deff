//! `shadelm devices`

use super::say;
use anyhow::Result;
use bytesize::ByteSize;
use serde_json::{Map, json};
use shadelm::{
    cpu::Cpu,
    gpu::{Adapter, Kernels, Tuning, Verdict},
    graph::Footprint,
};

#[derive(clap::Args)]
pub struct Devices {
    /// Check and time the kernel variants again
    #[arg(long)]
    retune: bool,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

impl Devices {
    pub fn run(self) -> Result<()> {
        for (index, adapter) in Adapter::list().iter().enumerate() {
            self.adapter(index, adapter)?;
        }
        let (name, memory) = (Cpu::name(), Footprint::shared_budget());
        if self.json {
            return say(json!({"device": "cpu", "name": name, "memory": memory}));
        }
        say(format_args!("cpu: {name}\n  memory budget {}", ByteSize(memory)))
    }

    fn adapter(&self, index: usize, adapter: &Adapter) -> Result<()> {
        let mut tuning = Tuning::open(adapter);
        if self.retune {
            tuning.forget();
        }
        // One broken driver must not hide the other devices.
        let (verdicts, failure) =
            tuning.verdicts().map_or_else(|error| (Vec::new(), Some(format!("{error:#}"))), |verdicts| (verdicts, None));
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
            }));
        }
        say(format_args!("{index}: {name}, {driver}{}", if software { " (software: `auto` does not take it)" } else { "" }))?;
        let memory = if memory == u64::MAX { "unknown".to_owned() } else { ByteSize(memory).to_string() };
        say(format_args!("  memory budget {memory}, bindings of {}, subgroups of {narrowest} to {widest}", ByteSize(binding)))?;
        if let Some(failure) = failure {
            return say(format_args!("  unusable: {failure}"));
        }
        say(format_args!("  kernels: {kernels}"))?;
        unused
            .into_iter()
            .try_for_each(|(variant, verdict)| say(format!("  not used: {} ({verdict:?})", variant.name()).to_lowercase()))
    }
}
