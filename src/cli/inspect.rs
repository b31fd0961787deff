//! `shadelm inspect`

use super::{
    console::say,
    flags::{ModelFlags, without_device},
};
use crate::{
    graph::CacheType,
    model::{Checkpoint, Summary, TensorStatistics},
};
use anyhow::{Context, Result};
use bytesize::ByteSize;
use std::collections::BTreeSet;

#[derive(clap::Args)]
#[command(mut_args = without_device)]
pub struct Inspect {
    /// Also list each tensor with its type, minimum, maximum, mean and deviation
    #[arg(long)]
    tensors: bool,
    #[command(flatten)]
    flags: ModelFlags,
}

impl Inspect {
    pub fn run(self) -> Result<()> {
        super::profile::refuse(&self.flags);
        let mut checkpoint = match Checkpoint::open(&self.flags.model) {
            Ok(checkpoint) => checkpoint,
            Err(refusal) => return super::inspect_gguf::list(self.flags.model.as_ref(), refusal, self.tensors, self.flags.json),
        };
        checkpoint.check()?;
        let ModelFlags { adapter, tokenizer, force_adapter, .. } = &self.flags;
        if let Some(adapter) = checkpoint.open_adapter(adapter.as_deref(), tokenizer.as_deref(), *force_adapter)? {
            checkpoint = adapter.merge(&checkpoint, self.flags.weights);
        }
        if let Some(dtype) = self.flags.weights {
            checkpoint.convert_matrices(dtype);
        }
        let summary = checkpoint.summary_with(CacheType::or_default(self.flags.cache, self.flags.math));
        say(if self.flags.json { serde_json::to_string(&summary)? } else { describe(&summary) })?;

        let statistics = checkpoint.statistics()?;
        match (self.tensors, self.flags.json) {
            (true, true) => statistics.0.iter().try_for_each(|tensor| say(serde_json::to_string(tensor)?))?,
            (true, false) => list(&statistics.0)?,
            (false, _) => {}
        }
        statistics.check_finite().context(checkpoint.name)
    }
}

fn describe(summary: &Summary) -> String {
    let range = |sizes: &[usize]| match (sizes.iter().filter(|&&size| size > 0).min(), sizes.iter().max()) {
        (Some(least), Some(most)) if least < most => format!("{least} to {most}"),
        (least, _) => least.unwrap_or(&0).to_string(),
    };
    let count = |kind: &&str| format!("{} {kind}", summary.layer_types.iter().filter(|other| *other == kind).count());
    let kinds = Vec::from_iter(BTreeSet::from_iter(&summary.layer_types).into_iter().map(count));
    let kinds = if kinds.len() > 1 { format!(" ({})", kinds.join(", ")) } else { String::new() };
    let experts = if summary.experts > 0 { format!(", {} experts", summary.experts) } else { String::new() };
    let Summary { format, family, layers, width, head_size, vocab, context, parameters, .. } = summary;
    let (heads, kv_heads, ffn) = (range(&summary.heads), range(&summary.kv_heads), range(&summary.ffn));
    let types: Vec<_> = summary.types.iter().map(|(name, bytes)| format!("{name} {}", ByteSize(*bytes))).collect();
    let [weights, slot, whole] = [summary.weight_bytes, summary.cache_bytes_per_token, summary.memory_bytes].map(ByteSize);
    let lines = [
        ("format", format.clone()),
        ("family", (*family).into()),
        ("shape", format!("{layers} layers{kinds}, width {width}, feed-forward {ffn}{experts}")),
        ("attention", format!("{heads} heads of {head_size}, {kv_heads} for keys and values")),
        ("vocabulary", format!("{vocab}, with {}", if summary.tied { "a tied head" } else { "a head of its own" })),
        ("context", context.to_string()),
        ("tokenizer", summary.tokenizer.clone().unwrap_or("none".into())),
        ("parameters", parameters.to_string()),
        ("weights", format!("{weights} ({})", types.join(", "))),
        ("memory", format!("the weights and {slot} a token: {whole} with a full context")),
    ];
    lines.map(|(label, value)| format!("{label:<12}{value}")).join("\n")
}

fn list(tensors: &[TensorStatistics]) -> Result<()> {
    let wide = tensors.iter().map(|tensor| tensor.name.len()).fold(0, usize::max);
    say(format_args!(
        "\n{:wide$} {:>13} {:7} {:>11} {:>11} {:>11} {:>11}",
        "tensor", "shape", "type", "min", "max", "mean", "deviation"
    ))?;
    tensors.iter().try_for_each(|TensorStatistics { name, shape: [rows, cols], dtype, min, max, mean, deviation }| {
        let shape = format!("{rows}×{cols}");
        say(format_args!("{name:wide$} {shape:>13} {dtype:7} {min:11.5} {max:11.5} {mean:11.5} {deviation:11.5}"))
    })
}
