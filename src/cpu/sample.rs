//! Turns a row of logits into a [`Choice`], as [`Sampling`] describes.

use super::{
    buffer::{carve, carved_bytes},
    pool::Workers,
    simd::{bounds, dispatch, exp, sum, sum_exp, update},
};
use crate::graph::{Choice, Draw, LogitsProcessor, Rule, Sampling};
use fearless_simd::prelude::*;
use std::cmp::Reverse;

const BUCKETS: usize = 2048;
/// The logits in a [`Piece`].
const PIECE: usize = 2048;

pub fn scratch_bytes(vocabulary: usize) -> usize {
    2 * carved_bytes::<f32>(vocabulary)
}

/// The greatest of some logits, and `Σ exp(logit − max)`. Both are NaN if any logit is not finite.
#[derive(Clone, Copy, Default)]
pub struct Piece {
    max: f32,
    total: f64,
}

/// Sums up each piece of each row of `logits`. Even one row is shared among the threads.
pub fn pieces(Workers { level, pool }: &mut Workers, logits: &[f32], width: usize) -> Vec<Piece> {
    let across = width.div_ceil(PIECE);
    let mut pieces = vec![Piece::default(); logits.len() / width * across];
    let cols = pieces.len().div_ceil(2 * pool.threads()).max(2);
    pool.tiles(&mut pieces, across, [1, cols], |mut tile, _| {
        let (row, first) = (tile.rows().start, tile.cols().start);
        for (piece, logits) in tile.row(row).iter_mut().zip(logits[row * width..][..width].chunks(PIECE).skip(first)) {
            (piece.max, piece.total) = dispatch!(*level, simd => sum_exp(simd, logits));
        }
    });
    pieces
}

/// One row of logits, with its [`pieces`].
pub struct Logits<'a> {
    logits: &'a [f32],
    pieces: &'a [Piece],
    /// As in [`Piece`], for the whole row.
    max: f32,
    total: f64,
}

impl<'a> Logits<'a> {
    pub fn new(logits: &'a [f32], pieces: &'a [Piece], width: usize, row: usize) -> Self {
        let pieces = &pieces[row * width.div_ceil(PIECE)..][..width.div_ceil(PIECE)];
        let max = pieces.iter().fold(f32::MIN, |max, piece| max.max(piece.max));
        let total = pieces.iter().map(|piece| piece.total * (f64::from(piece.max) - f64::from(max)).exp()).sum();
        Self { logits: &logits[row * width..][..width], pieces, max, total }
    }

    fn logprob(&self, logit: f32) -> f32 {
        (f64::from(logit) - f64::from(self.max) - self.total.ln()) as f32
    }

    /// `history` is the tokens of the sequence so far.
    #[inline(always)]
    pub fn choose<S: Simd>(
        &self,
        simd: S,
        rule: Rule,
        processor: Option<&LogitsProcessor>,
        history: impl Iterator<Item = u32> + Clone,
        scratch: &mut [u8],
    ) -> Choice {
        let token = match rule {
            Rule::Score(token) => token,
            _ if self.total.is_nan() => 0,
            Rule::Sample(Draw { sampling: Sampling { temperature: 0.0, repeat_penalty: 1.0, .. }, .. })
                if processor.is_none() =>
            {
                let first = PIECE * self.pieces.iter().take_while(|piece| piece.max < self.max).count();
                (first + self.logits[first..].iter().take_while(|&&logit| logit < self.max).count()) as u32
            }
            Rule::Sample(draw) => sample(simd, self.logits, draw, processor, history, scratch),
        };
        Choice { token, logprob: self.logprob(self.logits[token as usize]) }
    }

    /// Fills `top` with the likeliest tokens, the best first.
    pub fn likeliest(&self, top: &mut [Choice]) {
        // The `logprob` fields hold logits until the last line.
        top.fill(Choice { token: 0, logprob: f32::NEG_INFINITY });
        let last = top.len() - 1;
        for (token, &logit) in (0..).zip(self.logits) {
            if logit > top[last].logprob {
                let rank = top.partition_point(|choice| choice.logprob >= logit);
                top.copy_within(rank..last, rank + 1);
                top[rank] = Choice { token, logprob: logit };
            }
        }
        top.iter_mut().for_each(|choice| choice.logprob = self.logprob(choice.logprob));
    }
}

/// `counts` is scratch memory, with a number for each token.
fn apply(processor: &LogitsProcessor, history: impl Iterator<Item = u32> + Clone, counts: &mut [u32], logits: &mut [f32]) {
    if processor.penalizes() {
        let vocabulary = logits.len();
        let generated = history.skip(processor.generated).map(|token| token as usize).filter(|&token| token < vocabulary);
        counts.fill(0);
        generated.clone().for_each(|token| counts[token] += 1);
        for token in generated {
            if let count @ 1.. = std::mem::take(&mut counts[token]) {
                logits[token] -= processor.presence_penalty + processor.frequency_penalty * count as f32;
            }
        }
    }
    processor.bias.iter().for_each(|&(token, bias)| logits[token as usize] += bias);
    for (logits, &bits) in logits.chunks_mut(32).zip(processor.mask.as_deref().unwrap_or_default()) {
        for (bit, logit) in logits.iter_mut().enumerate() {
            *logit = if bits >> bit & 1 == 1 { *logit } else { f32::MIN };
        }
    }
}

/// Draws a token, or gives 0 if a logit is not finite.
#[inline(always)]
pub fn sample<S: Simd>(
    simd: S,
    logits: &[f32],
    draw: Draw,
    processor: Option<&LogitsProcessor>,
    history: impl Iterator<Item = u32> + Clone,
    mut scratch: &mut [u8],
) -> u32 {
    let Draw { sampling: Sampling { temperature, repeat_penalty, .. }, uniform } = draw;
    let temperature = temperature.min(Sampling::MAX_TEMPERATURE);
    let (weights, spare) = (carve::<f32>(&mut scratch, logits.len()), carve::<u32>(&mut scratch, logits.len()));
    weights.copy_from_slice(logits);
    if repeat_penalty != 1.0 {
        for token in history.clone().filter(|&token| (token as usize) < logits.len()) {
            let logit = logits[token as usize];
            let penalized = if logit > 0.0 { logit / repeat_penalty } else { logit * repeat_penalty };
            weights[token as usize] = penalized.clamp(f32::MIN, f32::MAX);
        }
    }
    if let Some(processor) = processor {
        apply(processor, history, spare, weights);
    }
    let Some((least, row_max)) = bounds(simd, weights) else { return 0 };
    if temperature == 0.0 {
        return weights.iter().position(|&logit| logit == row_max).unwrap_or(0) as u32;
    }
    // A weight is an unnormalized probability, and the best token's is 1.
    update(
        simd,
        weights,
        [],
        #[inline(always)]
        |logit, []| exp((logit - row_max) / temperature),
    );
    if draw.sampling.filters() {
        let min_weight = ((least - row_max) / temperature).max(-64.0).exp();
        return Ranking::new(weights, min_weight, spare).draw(draw);
    }
    let mut left = f64::from(uniform) * sum(simd, weights, 0.0, |weight| weight);
    let winner = weights.iter().position(|&weight| {
        left -= f64::from(weight);
        left < 0.0
    });
    winner.or_else(|| weights.iter().rposition(|&weight| weight > 0.0)).unwrap_or(0) as u32
}

/// The number and the total weight of some tokens, such as a prefix of the ranking.
#[derive(Clone, Copy, Default)]
struct Tally {
    count: u32,
    weight: f64,
}

impl Tally {
    fn plus(self, count: u32, weight: impl Into<f64>) -> Self {
        Self { count: self.count + count, weight: self.weight + weight.into() }
    }
}

/// Tokens by falling weight. They are tallied in buckets, and only a bucket in which a prefix ends is sorted.
struct Ranking<'a> {
    weights: &'a [f32],
    /// How many low bits of a weight do not affect its bucket.
    shift: u32,
    buckets: [Tally; BUCKETS],
    members: &'a mut [u32],
}

impl<'a> Ranking<'a> {
    /// The buckets spread from 1 down to about `min_weight`.
    #[inline(always)]
    fn new(weights: &'a [f32], min_weight: f32, members: &'a mut [u32]) -> Self {
        let shift = (depth(min_weight) / BUCKETS as u32 + 1).next_power_of_two().ilog2();
        let mut ranking = Self { weights, shift, buckets: [Tally::default(); BUCKETS], members };
        for &weight in weights {
            let bucket = &mut ranking.buckets[bucket(weight, shift) as usize];
            *bucket = bucket.plus(1, weight);
        }
        ranking
    }

    #[inline(always)]
    fn draw(&mut self, Draw { sampling, uniform }: Draw) -> u32 {
        let mut kept = self.buckets.iter().fold(Tally::default(), |all, bucket| all.plus(bucket.count, bucket.weight));
        if (1..kept.count).contains(&sampling.top_k) {
            kept = self.shortest(|prefix| prefix.count >= sampling.top_k).0;
        }
        if sampling.uses_top_p() {
            kept = self.cumulative(kept, sampling.top_p).0;
        }
        if sampling.min_p > 0.0 {
            let likely = self.weights.iter().filter(|&&weight| weight >= sampling.min_p.min(1.0));
            let likely = likely.fold(Tally::default(), |likely, &weight| likely.plus(1, weight));
            kept = if likely.count < kept.count { likely } else { kept };
        }
        self.cumulative(kept, uniform).1
    }

    /// Returns the shortest prefix of `kept` that has more than `fraction` of its weight, and that prefix's last token.
    #[inline(always)]
    fn cumulative(&mut self, kept: Tally, fraction: f32) -> (Tally, u32) {
        self.shortest(|prefix| prefix.weight > f64::from(fraction) * kept.weight || prefix.count >= kept.count)
    }

    /// The shortest prefix that is `enough`, and its last token.
    #[inline(always)]
    fn shortest(&mut self, enough: impl Fn(Tally) -> bool) -> (Tally, u32) {
        let (mut prefix, mut last) = (Tally::default(), 0);
        let ending = self.buckets.iter().position(|bucket| {
            let longer = prefix.plus(bucket.count, bucket.weight);
            let ends = bucket.count > 0 && enough(longer);
            prefix = if ends { prefix } else { longer };
            ends
        });
        let (weights, shift, ending) = (self.weights, self.shift, ending.unwrap_or(0) as u32);
        let mut count = 0;
        for (first, piece) in (0..).step_by(32).zip(weights.chunks(32)) {
            // This test has no branches, so it is vectorised, and most pieces fail it.
            if piece.iter().fold(false, |any, &weight| any | (bucket(weight, shift) == ending)) {
                for (token, &weight) in (first..).zip(piece) {
                    if bucket(weight, shift) == ending {
                        self.members[count] = token;
                        count += 1;
                    }
                }
            }
        }
        self.members[..count].sort_unstable_by_key(|&token| (Reverse(weights[token as usize].to_bits()), token));
        for &token in &self.members[..count] {
            (prefix, last) = (prefix.plus(1, weights[token as usize]), token);
            if enough(prefix) {
                break;
            }
        }
        (prefix, last)
    }
}

/// How many floats lie between a weight and 1.
#[inline(always)]
fn depth(weight: f32) -> u32 {
    1f32.to_bits().saturating_sub(weight.to_bits())
}

#[inline(always)]
fn bucket(weight: f32, shift: u32) -> u32 {
    (depth(weight) >> shift).min(BUCKETS as u32 - 1)
}
