//! Models: their families, their stored forms, adapters and conversion.

mod adapter;
mod checkpoint;
mod config;
mod convert;
mod family;
mod gpt2;
mod initial;
mod llama;
mod open;
mod openelm;
mod shape;
mod statistics;
mod storage;
mod summary;
#[cfg(test)]
mod tests;
mod tokenizer;
mod weights;

pub use adapter::{Adapter, MAX_RANK};
pub use checkpoint::Checkpoint;
pub use config::{Config, Layer, Rotary, Scaling};
pub use convert::{Conversion, Converted, Format};
pub use family::{Family, HEAD, Role, Slot};
pub use statistics::{Statistics, TensorStatistics};
pub use summary::Summary;
pub(crate) use tokenizer::missing_tokenizer;

use crate::graph::Graph;
use anyhow::{Context, Result};
use weights::Weights;

/// The graph from tokens to the logits of the picked rows. Building it reads no matrix.
///
/// Each weight has the name of its tensor in the checkpoint. The parts of a fused tensor share its name: joined in the
/// order of [`Graph::weights`], they give it back.
pub fn build(checkpoint: &Checkpoint) -> Result<Graph> {
    checkpoint.check()?;
    let family = match checkpoint.config.family {
        Family::Gpt2 => gpt2::build,
        Family::Llama | Family::Qwen2 | Family::Qwen3 => llama::build,
        Family::OpenElm => openelm::build,
    };
    let mut graph = Graph::default();
    family(&mut graph, &Weights::new(checkpoint), &checkpoint.config).with_context(|| checkpoint.name.clone())?;
    Ok(graph)
}
