//! Direct preference optimization. A pair's loss is `−log σ(margin)`, where its margin is β times how much more the model prefers
//! the chosen answer than the reference does, in log-probability.
//!
//! The reference is the weights that the run starts from: for a new adapter, the model with the adapter off. Its
//! log-probabilities are computed once, so it takes no memory. A step scores its pairs first. That gives each answer the weight
//! with which its cross-entropy has the gradient of the pair's loss.

use super::{group::ProcessGroup, metrics::Preference, stepper::Stepper};
use crate::graph::Batch;
use anyhow::Result;

/// The chosen sequence and the rejected one, with a loss weight of 1 on their answers.
pub type Pair = [Batch; 2];

/// For each pair of a corpus, the reference's log-probability of the chosen answer less that of the rejected one.
pub struct Reference(Vec<f64>);

/// The means over the pairs of all ranks.
#[derive(Clone, Copy)]
pub struct Scores {
    pub loss: f32,
    pub preference: Preference,
}

fn log_ratios(stepper: &mut Stepper, pairs: &[(usize, Pair)]) -> Result<Vec<f64>> {
    let logprobs = stepper.logprobs(pairs.iter().flat_map(|(_, pair)| pair.clone()))?;
    Ok(logprobs.chunks(2).map(|pair| pair[0] - pair[1]).collect())
}

impl Reference {
    pub fn new(pairs: usize) -> Self {
        Self(vec![f64::NAN; pairs])
    }

    /// Scores numbered pairs with the learner's present weights, and shares them with all ranks. A pair keeps its first score.
    pub fn add(&mut self, group: &ProcessGroup, stepper: &mut Stepper, pairs: &[(usize, Pair)]) -> Result<()> {
        let own =
            Vec::from_iter(pairs.iter().zip(log_ratios(stepper, pairs)?).map(|((index, _), ratio)| (*index, ratio.to_bits())));
        for (index, bits) in group.all_gather(own)?.into_iter().flatten() {
            if self.0[index].is_nan() {
                self.0[index] = f64::from_bits(bits);
            }
        }
        Ok(())
    }

    /// Scores this rank's pairs, and gives their answers the loss weights of a step.
    pub fn set_loss_weights(
        &self,
        group: &ProcessGroup,
        stepper: &mut Stepper,
        beta: f32,
        pairs: &mut [(usize, Pair)],
    ) -> Result<Scores> {
        let (beta, count) = (f64::from(beta), group.sum(pairs.len() as f64)?);
        let (mut losses, mut margins, mut right) = (0.0, 0.0, 0.0);
        for (ratio, (index, pair)) in log_ratios(stepper, pairs)?.into_iter().zip(pairs) {
            let margin = beta * (ratio - self.0[*index]);
            losses += (-margin).max(0.0) + (-margin.abs()).exp().ln_1p();
            margins += margin;
            right += f64::from(margin > 0.0);
            let slope = (beta / (1.0 + margin.exp()) / count) as f32;
            for (sequence, factor) in pair.iter_mut().zip([slope, -slope]) {
                sequence.weights.iter_mut().for_each(|weight| *weight *= factor);
            }
        }
        let mean = |sum| group.sum(sum).map(|sum| (sum / count) as f32);
        Ok(Scores { loss: mean(losses)?, preference: Preference { margin: mean(margins)?, accuracy: mean(right)? } })
    }
}
