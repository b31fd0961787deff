//! Text from the weights so far, to show how a run is doing.

use super::{Recipe, Stepper};
use crate::{
    Device, Model, Options,
    data::{Example, corpus::Corpus},
    graph::State,
    tensor::Tensor,
};
use anyhow::{Context, Result};

/// A sample goes on from this many tokens of a text, or answers a whole prompt.
const TEXT_PROMPT: usize = 8;
const NEW_TOKENS: usize = 64;
/// The sequences among which the shortest prompt is looked for.
const CANDIDATES: usize = 32;
/// Of a prompt's end.
const SHOWN: usize = 32;

/// It runs on the CPU, because the learner may have taken all of the device's memory.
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
