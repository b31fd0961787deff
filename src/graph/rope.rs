//! RoPE with the settings that long contexts and newer families add.

use super::{Graph, Op, Pairing, Rope, Rows, Value};
use std::{num::NonZeroU32, sync::Arc};

/// The parameters of an [`Op::Rope`].
#[derive(Clone, Debug, PartialEq)]
pub struct RopeSpec {
    /// Radians a position, for each pair that is rotated.
    pub frequencies: Arc<[f32]>,
    /// Which of the rotated channels form a pair.
    pub pairing: Pairing,
    /// Channels in a head. The first `2 * frequencies.len()` are rotated as a head of that size, and the rest are kept.
    pub head_size: usize,
    /// The factor of the rotated channels, which transformers calls `attention_factor`.
    pub magnitude: f32,
    /// LongRoPE's other frequencies, for a step or a batch whose sequences have at most this many tokens.
    pub short: Option<(usize, Arc<[f32]>)>,
    /// A factor of the whole head that grows with the position. Models give it to their queries.
    pub temperature: Option<Temperature>,
}

/// The factor `1 + beta · ln(1 + ⌊position / interval⌋)`, as in Llama 4 and Ministral 3.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Temperature {
    /// `llama_4_scaling_beta` in transformers.
    pub beta: f32,
    /// The factor changes once in this many positions.
    pub interval: NonZeroU32,
}

impl Temperature {
    pub(crate) fn at(self, position: usize) -> f32 {
        1.0 + self.beta * ((position / self.interval.get() as usize) as f32).ln_1p()
    }
}

impl RopeSpec {
    /// Rotates whole heads, and keeps their size.
    pub fn new(rope: Rope) -> Self {
        let (head_size, Rope { frequencies, pairing }) = (rope.head_size(), rope);
        Self { frequencies, pairing, head_size, magnitude: 1.0, short: None, temperature: None }
    }

    /// The frequencies for sequences of up to `length` tokens.
    pub(crate) fn frequencies_for(&self, length: usize) -> &Arc<[f32]> {
        self.short.as_ref().filter(|(context, _)| length <= *context).map_or(&self.frequencies, |(_, short)| short)
    }

    /// Each pair i below this number is the channels i and i + this number. Later pairs are neighbours.
    pub(crate) fn split_pairs(&self) -> usize {
        if self.pairing == Pairing::HalfSplit { self.frequencies.len() } else { 0 }
    }

    /// The opposite rotation with the same factors, which gives the op's gradient.
    pub(super) fn transposed(self) -> Self {
        let negated = |frequencies: &[f32]| frequencies.iter().map(|frequency| -frequency).collect();
        let short = self.short.map(|(context, frequencies)| (context, negated(&frequencies)));
        Self { frequencies: negated(&self.frequencies), short, ..self }
    }
}

impl Graph {
    /// [`Self::rope`] on part of each head, or with other factors.
    pub fn rope_with(&mut self, x: Value, rope: RopeSpec) -> Value {
        let (pairs, size) = (rope.frequencies.len(), rope.head_size);
        assert!(self[x].rows == Rows::Tokens && self[x].width.is_multiple_of(size), "RoPE takes whole heads");
        assert!(size.is_multiple_of(2) && (1..=size / 2).contains(&pairs), "a head of {size} cannot rotate {pairs} pairs");
        assert!(rope.short.iter().all(|(_, short)| short.len() == pairs), "RoPE has a short frequency for each pair");
        let beta = rope.temperature.map_or(0.0, |temperature| temperature.beta);
        assert!(rope.magnitude.is_finite() && beta.is_finite(), "RoPE's factors are finite");
        self.push(Op::Rope { x, rope }, self[x].width, Rows::Tokens)
    }

    /// The most tokens of a sequence that gets LongRoPE's short frequencies, or `usize::MAX` if all get the same ones.
    pub(crate) fn short_context(&self) -> usize {
        let shorts =
            self.nodes.iter().filter_map(|node| if let Op::Rope { rope, .. } = &node.op { rope.short.as_ref() } else { None });
        shorts.fold(usize::MAX, |least, (context, _)| least.min(*context))
    }
}
