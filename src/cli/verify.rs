//! `shadelm verify`

use super::{
    console::say,
    flags::{Ids, ModelFlags, announce, positive},
    profile,
};
use crate::{
    Device, DeviceChoice, Options,
    graph::{Batch, Recompute, Settings, TrainSettings},
    train::Lora,
    verify,
};
use anyhow::{Result, bail, ensure};
use serde_json::json;

/// The default number of tokens: enough for the large tiles and for split-KV attention, and no multiple of any tile.
const DEFAULT_SEQ: usize = 293;
/// The default on a software adapter, which would take minutes over more tokens.
const SOFTWARE_SEQ: usize = 37;

#[derive(clap::Args)]
pub struct Verify {
    /// The tokens to run, such as 1,2,3 [default: seeded random ones]
    #[arg(long, conflicts_with = "seq")]
    ids: Option<Ids>,
    /// How many random tokens to run; the last two are decoded one at a time [default: 293; 37 in software]
    #[arg(long, value_name = "T", value_parser = positive())]
    seq: Option<usize>,
    /// Check the backward pass too: each of its values, the loss and each weight's gradient
    #[arg(long)]
    backward: bool,
    #[command(flatten)]
    flags: ModelFlags,
}

impl Verify {
    pub fn run(mut self) -> Result<()> {
        match self.flags.device {
            DeviceChoice::Auto => self.flags.device = DeviceChoice::Gpu,
            DeviceChoice::Cpu => bail!("verify compares a GPU with the CPU; use --device gpu"),
            _ => {}
        }
        let (model, device) = self.flags.open()?;
        let (config, options) = (&model.checkpoint.config, self.flags.options());
        let software = matches!(&device, Device::Gpu { device, .. } if device.adapter().is_software());
        let default = if software { SOFTWARE_SEQ } else { DEFAULT_SEQ };
        let count = self.ids.as_ref().map(|Ids(ids)| ids.len()).or(self.seq).unwrap_or(default.min(config.context));
        ensure!((1..=config.context).contains(&count), "the model takes 1 to {} tokens, not {count}", config.context);
        // With one token, the gradients of attention are nothing but rounding.
        ensure!(!self.backward || count >= 2, "--backward needs at least 2 tokens");
        let mut random = fastrand::Rng::with_seed(1);
        let ids: Vec<_> =
            self.ids.map_or_else(|| (0..count).map(|_| random.u32(..config.vocab as u32)).collect(), |Ids(ids)| ids);

        let Options { math, cache, memory, profile, .. } = options;
        let settings = Settings { cache, memory, profile, ..verify::settings(math, count) };
        let mut gpu = device.load(&model.graph, &settings)?;
        announce(gpu.device(), &device);
        let mut report = verify::verify(&mut *gpu, &model.graph, &settings, &ids)?;
        let (name, mut timings) = (gpu.device().to_owned(), gpu.take_timings());
        drop(gpu);
        if self.backward && report.first_difference.is_none() {
            let model = Lora::default().prepare(model, &options, 0)?;
            let graph = model.graph.differentiate(&model.graph.trainable(), Recompute::Cheap)?;
            let train_settings = TrainSettings { math, rows: count, longest: count, memory, keep_values: true, profile };
            // The last token predicts the first.
            let batch = Batch { weights: vec![1.0 / count as f32; count], ..Batch::predicting(&[&ids, &ids[..1]].concat()) };
            let mut gpu = device.learner(&graph, &train_settings)?;
            report = report.and(verify::verify_backward(&mut *gpu, &graph, &train_settings, &batch)?);
            timings.extend(gpu.take_timings());
        }
        let verify::Report { compared, max_error, tolerance, first_difference } = report;

        if self.flags.json {
            let difference = first_difference.as_ref().map(ToString::to_string);
            say(json!({"ok": difference.is_none(), "max_error": max_error, "first_difference": difference, "device": name}))?;
        } else if first_difference.is_none() {
            let more = if max_error > tolerance { ", and more for attention with large scores" } else { "" };
            say(format_args!(
                "ok: {compared} values agree, with a largest error of {max_error:.1e} (limit {tolerance:.0e}{more})"
            ))?;
        }
        profile::report(&self.flags, &timings)?;
        match first_difference {
            Some(difference) => bail!("the GPU disagrees with the CPU: {difference}; try --kernels baseline or --math exact"),
            None => Ok(()),
        }
    }
}
