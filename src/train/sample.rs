//! Text from the weights so far, to show how a run is doing.

use super::{job::Recipe, stepper::Stepper};
use crate::{
    data::{Example, corpus::Corpus},
    device::Device,
    graph::State,
    load::{Model, Options},
    tensor::Tensor,
};
use anyhow::{Context, Result};

/// A sample of plain text continues this many of its tokens. A sample of an example answers its whole prompt.
const TEXT_PROMPT: usize = 8;
const NEW_TOKENS: usize = 64;
/// How many sequences are searched for the shortest prompt.
const CANDIDATES: usize = 32;
/// How many of the prompt's last tokens are shown.
const SHOWN: usize = 32;

/// Generates on the CPU, because the learner may have taken all of the device's memory.
pub fn sample(
    model: &Model,
    stepper: &mut Stepper,
    corpus: &Corpus,
    &Recipe { seq, math, .. }: &Recipe,
    seed: u64,
) -> Result<String> {
    let mut graph = model.graph.clone();
    for weight in stepper.graph().trained().clone() {
        let values = stepper.learner_mut().read_state(weight, State::Weights)?;
        graph.set_weight(weight, Tensor::from_f32(graph[weight].cols(), &values)?);
    }
    let start = |example: &Example| example.trained.iter().position(|&trained| trained).unwrap_or(0);
    let example =
        (0..corpus.len().min(CANDIDATES)).map(|index| corpus.example(index)).min_by_key(start).context("there is no data")?;
    let is_text = start(&example) == 1;
    // A new model knows no position past those that it was trained on.
    let (prompt, longest) =
        if is_text { (TEXT_PROMPT.min(example.ids.len() / 2), seq) } else { (start(&example), model.checkpoint.config.context) };
    let mut ids = example.ids[..prompt].to_vec();

    let options = Options { context: Some(longest.min(ids.len() + NEW_TOKENS)), math, ..Options::default() };
    let mut engine = Model { graph, ..model.clone() }.load(&Device::Cpu { fallback: None }, &options)?;
    let mut request = engine.request(ids.clone());
    (request.seed, request.ignore_eos) = (seed, is_text);
    ids.drain(..ids.len().saturating_sub(SHOWN));
    for output in engine.generate(request)? {
        ids.push(output?.token);
    }
    model.tokenizer()?.decode(&ids)
}
