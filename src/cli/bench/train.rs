//! `bench --train`: times steps as `train` takes them, on random tokens.

use super::{Bench, Lap, profile};
use crate::cli::flags::announce;
use anyhow::{Context, Result, ensure};
use shadelm::{
    Device, Model,
    graph::{AdamW, Batch, Pass},
    tensor::DType,
    train::{Split, Stepper},
};
use std::time::{Duration, Instant};

/// Short steps overlap, so a timed run has as many as start within this time.
const LAP: Duration = Duration::from_millis(250);
const MAX_TOKENS: usize = 1 << 24;

/// Parses `BxT`.
pub fn shape(text: &str) -> Result<[usize; 2]> {
    let sizes = text.split_once(['x', 'X', '×']).and_then(|(batch, seq)| Some([batch.parse().ok()?, seq.parse().ok()?]));
    let [batch, seq]: [usize; 2] = sizes.context("expected sequences and tokens, such as 4x64")?;
    ensure!((1..=MAX_TOKENS).contains(&batch.saturating_mul(seq)), "a step has 1 to {MAX_TOKENS} tokens");
    Ok([batch, seq])
}

impl Bench {
    pub(super) fn train(&self, model: &Model, device: &Device, [batch, seq]: [usize; 2]) -> Result<()> {
        let config = &model.checkpoint.config;
        ensure!(seq <= config.context, "a sequence of {seq} tokens does not fit in a context of {}", config.context);
        let mut stepper = Stepper::new(&model.graph, device, &self.flags.options(), seq, Split::choices(batch))?;
        announce(stepper.learner().device(), device);
        crate::cli::train::announce_split(stepper.split(), batch, seq);

        let mut random = fastrand::Rng::with_seed(1);
        let mut sequence = || Batch::predicting(&Vec::from_iter((0..=seq).map(|_| random.u32(..config.vocab as u32))));
        let mut update = AdamW { step: 0, lr: 1e-4, beta1: 0.9, beta2: 0.95, weight_decay: 0.1, clip: 1.0 };
        let mut lap = |stepper: &mut Stepper| {
            let start = Instant::now();
            while start.elapsed() < LAP {
                update.step += 1;
                stepper.submit(Vec::from_iter((0..batch).map(|_| sequence())).into_iter(), Pass::Update(update))?;
            }
            stepper.wait()?;
            let (time, finished) = (start.elapsed(), stepper.take_finished());
            // Such a step skips its update, and would seem fast.
            ensure!(finished.iter().all(|(outcome, _)| outcome.grad_norm.is_finite()), "a step's gradients are not finite");
            let tokens = finished.len() * batch * seq;
            Ok(Lap { time, tokens, picks: tokens, steps: finished.len() })
        };
        lap(&mut stepper)?;
        stepper.learner_mut().take_timings();
        let before = stepper.learner().stats();
        let mut laps = (0..self.repeat).map(|_| lap(&mut stepper)).collect::<Result<Vec<_>>>()?;
        laps.sort_by_key(|lap| lap.time.div_f64(lap.steps as f64));

        let (mut trained, learner) = (model.graph.clone(), stepper.learner_mut());
        if model.adapter.is_none() {
            trained.convert_matrices(DType::F32);
        }
        self.report("train", laps[laps.len() / 2], &trained, learner.device(), [before, learner.stats()])?;
        profile::report(&self.flags, &learner.take_timings())
    }
}
