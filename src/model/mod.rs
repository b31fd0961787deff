//! One file a family: a checkpoint's config and tensors become a graph.

mod gpt2;
mod llama;
mod openelm;
#[cfg(test)]
mod tests;
mod weights;

use crate::{
    checkpoint::{Checkpoint, Family},
    graph::Graph,
};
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
