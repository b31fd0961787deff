//! The progress of a run.

use super::{metrics::Metric, record::Best};

/// What [`super::Trainer::run`] reports as it goes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A step or a validation has finished.
    Measured {
        /// The line that was written to `metrics.jsonl`.
        metric: Metric,
        /// Tokens a second over all ranks, masked tokens included.
        tok_s: f64,
    },
    /// Text from the weights so far. Only rank 0 reports it.
    Sampled {
        /// The latest step that the weights have taken.
        step: usize,
        /// The prompt's end and what follows it, with special tokens.
        text: String,
    },
    /// DPO has scored more of its pairs with the reference, which comes before any step. Only rank 0 reports it.
    Scored {
        /// Steps' worth of pairs so far.
        done: usize,
        /// Steps' worth in all.
        total: usize,
    },
    /// The latest validation is the best so far, and its weights are in [`super::Trainer::best_folder`]. Only rank 0 reports it.
    SavedBest(Best),
    /// A save is complete, so the folder can be run or resumed.
    Saved {
        /// The saved step. A resumed run starts with the next.
        step: usize,
    },
}
