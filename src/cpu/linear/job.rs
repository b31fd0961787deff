//! Shares out the products of several matrices in one job, such as those of q, k and v.
//!
//! Decoding is bound by memory. So each thread streams through one run of the weights, and goes straight on to prefetch its
//! run of the next job.

use super::{BAND, Linear, MAX_ROWS, Output, Product, Staged};
use crate::{
    cpu::{
        pool::{Addresses, Tiling, Workers, shares},
        simd::{LANES, STRIP},
        weights::Matrix,
    },
    graph::Math,
};

/// The caller does a job by itself if the bytes of its weights, times its rows, are fewer than this.
const MIN_WORK: usize = 64 << 10;
/// The tiles that each thread should have, so that the others can steal what it is late with.
const TILES: usize = 4;
/// The bytes of weights in a tile of a few rows: enough to pay for claiming it, and too few to keep the others waiting.
const MIN_TILE: usize = 4 << 10;
const MAX_TILE: usize = 128 << 10;
/// The most bytes that a waiting thread prefetches. More would not stay in its L2 cache.
const MAX_PREFETCH: usize = 256 << 10;

/// The sizes of a job that decide its tiles.
#[derive(Clone, Copy)]
struct Sizes {
    rows: usize,
    threads: usize,
    /// The rows and the bytes of all its matrices.
    width: usize,
    bytes: usize,
}

/// One matrix of a job, with its staged input.
struct Part<'a> {
    linear: Linear<'a>,
    product: Product,
    x: Staged<'a>,
}

impl Sizes {
    fn new<'a>(rows: usize, threads: usize, matrices: impl Iterator<Item = Matrix<'a>>) -> Self {
        let (width, bytes) = matrices.fold((0, 0), |(width, bytes), matrix| (width + matrix.rows, bytes + matrix.bytes.len()));
        Self { rows, threads, width, bytes }
    }

    fn is_small(self) -> bool {
        self.rows * self.bytes < MIN_WORK
    }

    /// The shape of a tile of the product with `weight`. Up to `few` rows need no panels.
    fn tile(self, weight: Matrix, few: usize) -> [usize; 2] {
        let Self { rows, threads, width, bytes } = self;
        if rows <= 3 * STRIP {
            let (wanted, unit) = (bytes / (TILES * threads), if rows <= few { LANES } else { 2 * LANES });
            let cols = (wanted.clamp(MIN_TILE, MAX_TILE) / weight.pitch() / unit).max(1) * unit;
            return [rows, if self.is_small() { weight.rows } else { cols }];
        }
        // Each tile decodes its own weights, so rows are split only as far as they must be.
        let (tasks, bands) = (TILES * threads, width.div_ceil(BAND * LANES));
        let rows = rows.div_ceil(rows.div_ceil(MAX_ROWS).max(tasks.div_ceil(bands))).next_multiple_of(STRIP);
        [rows, BAND * LANES * (bands / tasks).min(512 / rows).max(1)]
    }
}

/// Fills the result of each linear op. All have the same number of rows, and `staging` has room for all their inputs.
/// `next` is the [`first_weights`] of the job that follows, or empty.
pub fn run_together(
    workers: &mut Workers,
    math: Math,
    mut staging: &mut [f32],
    ops: &mut [(Linear, &mut [f32])],
    next: &[Addresses],
) {
    let rows = ops[0].0.x.len() / ops[0].0.weight.cols;
    let sizes = Sizes::new(rows, workers.pool.threads(), ops.iter().map(|(linear, _)| linear.weight));
    if sizes.is_small() && ops.len() > 1 {
        return ops.chunks_mut(1).for_each(|op| run_together(workers, math, staging, op, &[]));
    }

    let (Workers { level, pool }, mut parts, mut tilings) = (workers, Vec::<Part>::with_capacity(ops.len()), Vec::new());
    for (linear, y) in ops {
        let (linear @ Linear { x, weight, .. }, product) = (*linear, Product::new(*level, math, linear.weight));
        let alike = parts.iter().find(|part| std::ptr::eq(part.linear.x, x) && part.product.stages_as(product));
        let x = alike.map(|part| part.x).unwrap_or_else(|| {
            let staged = staging.split_off_mut(..rows * product.pitch).expect("the plan has room for every input");
            pool.rows(staged, product.pitch, |tile, scratch| {
                product.stage(rows, &|row| &x[row * weight.cols..][..weight.cols], tile, scratch);
            });
            product.staged(staged)
        });
        parts.push(Part { linear, product, x });
        tilings.push(Tiling::new(y, weight.rows, sizes.tile(weight, product.few)));
    }

    let parts = &parts[..];
    pool.tiles_of(&mut tilings, next, move |index, tile, then, scratch| {
        let (Part { linear: Linear { weight, bias, .. }, product, x }, cols) = (&parts[index], tile.cols());
        let following = parts.get(index + 1).filter(|_| cols.end == weight.rows).map(|part| addresses(part.linear.weight).start);
        let (weights, bias) = (weight.slice(cols.clone()), bias.map(|bias| &bias[cols]));
        product.multiply(rows, weights, &mut Output { tile, x: *x, bias, then: then.or(following) }, scratch);
    });
}

/// The weights that each thread begins with when one row is multiplied by these `matrices` together.
pub fn first_weights(matrices: &[Matrix], threads: usize) -> Vec<Addresses> {
    let sizes = Sizes::new(1, threads, matrices.iter().copied());
    let tiles = Vec::from_iter(matrices.iter().flat_map(|&matrix| {
        let [_, cols] = sizes.tile(matrix, 1);
        (0..matrix.rows).step_by(cols).map(move |first| addresses(matrix.slice(first..matrix.rows.min(first + cols))))
    }));
    let run = |share: &[Addresses]| {
        let run = share.chunk_by(|tile, next| tile.end == next.start).next()?;
        Some(run[0].start..run[run.len() - 1].end.min(run[0].start + MAX_PREFETCH))
    };
    (0..threads).map(shares(tiles.len(), threads)).map(|share| run(&tiles[share]).unwrap_or_default()).collect()
}

fn addresses(matrix: Matrix) -> Addresses {
    let start = matrix.bytes.as_ptr().addr();
    start..start + matrix.bytes.len()
}
