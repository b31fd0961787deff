//! Text from the weights so far, to show how a run is doing.

use super::{recipe::Recipe, stepper::Stepper};
use crate::{
    cpu::CpuLearner,
    data::{Example, corpus::Corpus},
    device::Device,
    graph::{Draw, Predictor},
    load::{Model, Options},
};
use anyhow::{Context, Result};

/// A sample of plain text continues this many of its tokens. A sample of an example answers its whole prompt.
const TEXT_PROMPT: usize = 8;
const NEW_TOKENS: usize = 64;
/// How many sequences are searched for the shortest prompt.
const CANDIDATES: usize = 32;
/// How many of the prompt's last tokens are shown.
const SHOWN: usize = 32;

/// Generates on the learner's device, from the weights where they are.
pub fn sample(
    model: &Model,
    stepper: &mut Stepper,
    corpus: &Corpus,
    &Recipe { seq, math, .. }: &Recipe,
    seed: u64,
) -> Result<String> {
    let start = |example: &Example| example.trained.iter().position(|&trained| trained).unwrap_or(0);
    let example =
        (0..corpus.len().min(CANDIDATES)).map(|index| corpus.example(index)).min_by_key(start).context("there is no data")?;
    let is_text = start(&example) == 1;
    let prompt = if is_text { TEXT_PROMPT.min(example.ids.len() / 2) } else { start(&example) };
    let (mut ids, tokenizer, config) = (example.ids[..prompt].to_vec(), model.tokenizer()?, &model.checkpoint.config);

    match stepper.learner_mut().predictor()? {
        Predictor::Weights(tensors) => {
            let mut graph = model.graph.clone();
            graph.all_weights().into_iter().zip(tensors).for_each(|(weight, tensor)| graph.set_weight(weight, tensor));
            // A new model knows no position past those that it was trained on.
            let context = (prompt + NEW_TOKENS).min(if is_text { seq } else { config.context });
            let options = Options { context: Some(context), math, ..Options::default() };
            let mut engine = Model { graph, ..model.clone() }.load(&Device::Cpu { fallback: None }, &options)?;
            let mut request = engine.request(ids.clone());
            (request.seed, request.ignore_eos) = (seed, is_text);
            for output in engine.generate(request)? {
                ids.push(output?.token);
            }
        }
        Predictor::Logits(mut logits_after) => {
            let generation = tokenizer.with_end_tokens(model.checkpoint.generation.clone(), config.vocab);
            let mut random = fastrand::Rng::with_seed(seed);
            while ids.len() < (prompt + NEW_TOKENS).min(seq + 1) {
                let token =
                    CpuLearner::draw(&logits_after(&ids)?, Draw { sampling: generation.sampling, uniform: random.f32() }, &ids)?;
                ids.push(token);
                if !is_text && generation.end_tokens.contains(&token) {
                    break;
                }
            }
        }
    }
    tokenizer.decode(&ids[prompt.saturating_sub(SHOWN)..])
}
