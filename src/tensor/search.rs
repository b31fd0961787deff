//! Quantizes by searching for the scales that leave the least error.
//!
//! It takes [`LANES`] rows at once, a row in each lane. No sum crosses lanes and no product is fused, so a row gets the same
//! bytes among any others, and on any processor.

use super::{Block, DType, Feedback, Quant};
use fearless_simd::{Level, dispatch, f32x16, prelude::*};
use half::f16;
use std::array::from_fn;

pub const LANES: usize = 16;
pub type Lanes = [f32; LANES];

/// How many integers further than the end of their range the furthest weight may be put. Below 0, the range is not used up.
const STRETCHES: [f32; 8] = [-1.0, -0.75, -0.5, -0.25, 0.0, 0.25, 0.5, 0.75];

/// What a type lets the search choose.
#[derive(Clone, Copy)]
struct Choices {
    quant: Quant,
    /// Weights that share a scale.
    group: usize,
    /// The least and the greatest integer, and factor.
    integers: [f32; 2],
    factors: [f32; 2],
}

/// A weight is `scale · integer + offset`.
#[derive(Clone, Copy)]
struct Line<S: Simd> {
    scale: f32x16<S>,
    offset: f32x16<S>,
}

/// The weights of a group, and how much an error in each counts.
#[derive(Clone, Copy)]
struct Group<'a, S: Simd> {
    x: &'a [f32x16<S>],
    importance: &'a [f32x16<S>],
}

/// Narrows up to [`LANES`] rows of `cols` weights.
pub fn encode(dtype: DType, rows: &[f32], cols: usize, feedback: Option<&Feedback>, out: &mut [u8]) {
    let quant = dtype.quant().expect("only blocks are searched for");
    let (top, zero) = (((1 << quant.bits) - 1) as f32, f32::from(quant.zero));
    let choices = Choices {
        quant,
        group: if dtype == DType::Q6K { 16 } else { 32 },
        integers: [(-zero).max(-127.0), top - zero],
        factors: if quant.offset { [0.0, 63.0] } else { [-128.0, 127.0] },
    };
    dispatch!(Level::new(), simd => encode_rows(simd, dtype, choices, rows, cols, feedback, out));
}

#[inline(always)]
fn encode_rows<S: Simd>(
    simd: S,
    dtype: DType,
    choices: Choices,
    rows: &[f32],
    cols: usize,
    feedback: Option<&Feedback>,
    out: &mut [u8],
) {
    let (Choices { quant, group, .. }, zeros) = (choices, f32x16::splat(simd, 0.0));
    let mut x = vec![zeros; cols.next_multiple_of(quant.block)];
    for (lane, row) in rows.chunks(cols).enumerate() {
        x.iter_mut().zip(row).for_each(|(x, &weight)| x[lane] = weight);
    }

    let (mut blocks, mut factors, mut importance) = (Vec::new(), Vec::new(), vec![zeros; quant.block]);
    for (first, x) in (0..).step_by(quant.block).zip(x.chunks(quant.block)) {
        let mut squares = zeros;
        for &x in x {
            squares += x * x;
        }
        let inverse = reciprocal((squares * (1.0 / quant.block as f32)).sqrt());
        for (col, (importance, &x)) in (first..).zip(importance.iter_mut().zip(x)) {
            *importance = match feedback {
                Some(feedback) => zeros + feedback.importance.get(col).copied().unwrap_or(0.0),
                // With a plain sum of squares, the largest weights are cut short, and models suffer more from that.
                None => x.abs() * inverse + 1.0,
            };
        }
        let block = choices.fit_block(Group { x, importance: &importance }, &mut factors);
        // A weight that is not finite, or is far beyond any scale, makes the scale NaN. Rounding would hide it.
        blocks.push(Line { scale: block.scale + squares * squares * 0.0, ..block });
    }

    let line = {
        #[inline(always)]
        |col: usize| blocks[col / quant.block].times(factors[col / group])
    };
    let mut integers = vec![zeros; x.len()];
    for (first, (integers, x)) in (0..).step_by(group).zip(integers.chunks_mut(group).zip(x.chunks(group))) {
        let (offset, inverse) = (line(first).offset, reciprocal(line(first).scale));
        for (integer, &x) in integers.iter_mut().zip(x) {
            *integer = nearest((x - offset) * inverse, choices.integers);
        }
    }
    for span in feedback.iter().flat_map(|feedback| &feedback.spans) {
        let mut errors = Vec::with_capacity(span.len());
        for &(col, ref shares) in span {
            let Line { scale, offset } = line(col);
            integers[col] = nearest((x[col] + dot(zeros, &errors, shares) - offset) * reciprocal(scale), choices.integers);
            errors.push(x[col] - (integers[col] * scale + offset));
        }
    }

    let mut block = Block::default();
    for (index, (integers, factors)) in integers.chunks(quant.block).zip(factors.chunks(quant.block / group)).enumerate() {
        for (lane, row) in out.chunks_mut(dtype.row_bytes(cols)).enumerate() {
            // The low byte of this sum's bits is the integer, in two's complement.
            let byte = |value: f32x16<S>| (value[lane] + ROUNDER).to_bits() as i8;
            (block.scale, block.offset) = (blocks[index].scale[lane], blocks[index].offset[lane]);
            for (pairs, factor) in block.factors.chunks_mut(group / 16).zip(factors) {
                pairs.fill([byte(factor.scale), byte(factor.offset)]);
            }
            block.integers.iter_mut().zip(integers).for_each(|(byte_of, &integer)| *byte_of = byte(integer));
            block.pack(dtype, &mut row[index * quant.bytes..][..quant.bytes]);
        }
    }
}

impl Choices {
    /// Returns the block's scale and offset, and appends each group's factors.
    #[inline(always)]
    fn fit_block<S: Simd>(self, block: Group<S>, factors: &mut Vec<Line<S>>) -> Line<S> {
        let ones = f32x16::splat(block.x[0].simd, 1.0);
        if !self.quant.factors {
            factors.push(Line { scale: ones, offset: ones });
            let Line { scale, offset } = self.fit_group(block);
            return Line { scale: to_half(scale), offset: to_half(offset) };
        }
        let groups = block.x.chunks(self.group).zip(block.importance.chunks(self.group));
        let (first, mut extremes) = (factors.len(), [ones * 0.0; 2]);
        for (x, importance) in groups.clone() {
            let line = self.fit_group(Group { x, importance });
            extremes = [further(extremes[0], line.scale), further(extremes[1], line.offset)];
            factors.push(line);
        }
        let reach = self.factors[usize::from(self.quant.offset)];
        let unit = Line { scale: to_half(extremes[0] / reach), offset: to_half(extremes[1] / reach) };
        // The nearest factors are often not the best, since the integers move too.
        let steps = [0.0, -1.0, 1.0];
        for (factor, (x, importance)) in factors[first..].iter_mut().zip(groups) {
            let (scale, offset) = (factor.scale * reciprocal(unit.scale), factor.offset * reciprocal(unit.offset));
            let mut best = Best::new(Line { scale: ones, offset: ones });
            for up in steps {
                for &across in if self.quant.offset { &steps[..] } else { &steps[..1] } {
                    let tried = Line { scale: nearest(scale + up, self.factors), offset: nearest(offset + across, self.factors) };
                    best.offer(tried, self.error(Group { x, importance }, unit.times(tried)));
                }
            }
            *factor = best.line;
        }
        unit
    }

    /// Tries some ways to spread the integers over the weights, and then the best once more.
    #[inline(always)]
    fn fit_group<S: Simd>(self, group: Group<S>) -> Line<S> {
        let ([lowest, highest], zeros) = (self.integers, f32x16::splat(group.x[0].simd, 0.0));
        // The factors of offsets have no sign, so those offsets are never positive.
        let (mut least, mut most) = (if self.quant.factors { zeros } else { group.x[0] }, group.x[0]);
        let (mut total, mut sum) = (zeros, zeros);
        for (&x, &importance) in group.x.iter().zip(group.importance) {
            (least, most, total, sum) = (least.min(x), most.max(x), total + importance, sum + importance * x);
        }
        let mut best = Best::new(Line { scale: zeros, offset: zeros });
        for step in 0..=STRETCHES.len() {
            let tried = match STRETCHES.get(step) {
                Some(&stretch) if self.quant.offset => {
                    // The stretch is shared between both ends, a little unevenly, and by turns.
                    let scale = (most - least) / (highest + stretch);
                    Line { scale, offset: least + scale * (stretch / 2.0 + [0.15, -0.15][step % 2]) }
                }
                Some(&stretch) => Line { scale: further(least, most) / (lowest - stretch), offset: zeros },
                None => best.line,
            };
            // The least squares line through the integers that `tried` gives.
            let (inverse, [mut q, mut qq, mut qx]) = (reciprocal(tried.scale), [zeros; 3]);
            for (&x, &importance) in group.x.iter().zip(group.importance) {
                let integer = nearest((x - tried.offset) * inverse, self.integers);
                let weighted = importance * integer;
                (q, qq, qx) = (q + weighted, qq + weighted * integer, qx + weighted * x);
            }
            let mut offset = zeros;
            if self.quant.offset {
                // Where one weight or one integer is all that counts, every line through it fits.
                let determinant = total * qq - q * q;
                offset = determinant.simd_gt(total * qq * 1e-4).select((qq * sum - q * qx) / determinant, tried.offset);
                offset = if self.quant.factors { offset.min(zeros) } else { offset };
                offset = qq.simd_eq(0.0).select(tried.offset, offset);
            }
            let line = Line { scale: (qx - offset * q) * reciprocal(qq), offset };
            best.offer(line, self.error(group, line));
        }
        best.line
    }

    #[inline(always)]
    fn error<S: Simd>(self, group: Group<S>, Line { scale, offset }: Line<S>) -> f32x16<S> {
        let (inverse, mut sum) = (reciprocal(scale), f32x16::splat(scale.simd, 0.0));
        for (&x, &importance) in group.x.iter().zip(group.importance) {
            let error = x - offset - nearest((x - offset) * inverse, self.integers) * scale;
            sum += importance * error * error;
        }
        sum
    }
}

impl<S: Simd> Line<S> {
    #[inline(always)]
    fn times(self, factors: Self) -> Self {
        Self { scale: self.scale * factors.scale, offset: self.offset * factors.offset }
    }
}

/// The line with the least error so far, in each lane.
struct Best<S: Simd> {
    line: Line<S>,
    error: f32x16<S>,
}

impl<S: Simd> Best<S> {
    #[inline(always)]
    fn new(line: Line<S>) -> Self {
        Self { line, error: f32x16::splat(line.scale.simd, f32::INFINITY) }
    }

    #[inline(always)]
    fn offer(&mut self, line: Line<S>, error: f32x16<S>) {
        let wins = error.simd_lt(self.error);
        self.line = Line { scale: wins.select(line.scale, self.line.scale), offset: wins.select(line.offset, self.line.offset) };
        self.error = wins.select(error, self.error);
    }
}

/// Adding this rounds to a whole number, with no instruction that SSE2 lacks.
const ROUNDER: f32 = (3 << 22) as f32;

#[inline(always)]
fn nearest<S: Simd>(x: f32x16<S>, [lowest, highest]: [f32; 2]) -> f32x16<S> {
    x.max(lowest).min(highest) + ROUNDER - ROUNDER
}

/// The one that is further from zero.
#[inline(always)]
fn further<S: Simd>(a: f32x16<S>, b: f32x16<S>) -> f32x16<S> {
    b.abs().simd_gt(a.abs()).select(b, a)
}

/// 0 for what is too small to have one.
#[inline(always)]
fn reciprocal<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    x.abs().simd_lt(1e-30).select(f32x16::splat(x.simd, 0.0), f32x16::splat(x.simd, 1.0) / x)
}

#[inline(always)]
fn to_half<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    from_fn::<_, LANES, _>(|lane| f16::from_f32(x[lane]).to_f32()).simd_into(x.simd)
}

/// Four sums, so that none waits for the one before it.
#[inline(always)]
fn dot<S: Simd>(zeros: f32x16<S>, errors: &[f32x16<S>], shares: &[f32]) -> f32x16<S> {
    let ((fours, rest), (four_shares, rest_shares)) = (errors.as_chunks::<4>(), shares.as_chunks::<4>());
    let mut sums = [zeros; 4];
    for (errors, shares) in fours.iter().zip(four_shares) {
        for at in 0..4 {
            sums[at] += errors[at] * shares[at];
        }
    }
    for (&error, &share) in rest.iter().zip(rest_shares) {
        sums[0] += error * share;
    }
    sums[0] + sums[1] + sums[2] + sums[3]
}
