//! Rotary positions.

use super::{pool::Workers, simd::dispatch, token_history::locate};
use crate::graph::{Pairing, Rope, RopeSpec, Step};
use std::sync::Arc;

/// The fewest elements that are worth handing to another thread.
const TASK: usize = 8192;

/// The cosines and sines at each row's position. Ops with the same frequencies share them.
pub struct RopeTable {
    /// `[rows, pairs]`
    cos_sin: Vec<[f32; 2]>,
    frequencies: Option<Arc<[f32]>>,
}

impl RopeTable {
    pub fn new(bytes: usize) -> Self {
        Self { cos_sin: Vec::with_capacity(bytes / size_of::<[f32; 2]>()), frequencies: None }
    }

    /// Each step has positions of its own.
    pub fn forget(&mut self) {
        self.frequencies = None;
    }

    pub fn rotate(&mut self, Workers { level, pool }: &mut Workers, step: &Step, spec: &RopeSpec, x: &[f32], y: &mut [f32]) {
        let frequencies = spec.frequencies_for(step.length());
        if self.frequencies.as_ref() != Some(frequencies) {
            let rope = Rope { frequencies: frequencies.clone(), pairing: spec.pairing };
            self.cos_sin.clear();
            self.cos_sin.extend(step.spans.iter().flat_map(|span| span.positions()).flat_map(|(_, at)| rope.cos_sin(at)));
            self.frequencies = Some(rope.frequencies);
        }
        let (width, pairs) = (x.len() / step.tokens.len(), spec.frequencies.len());
        pool.tiles(y, width, [TASK.div_ceil(width), width], |mut tile, _| {
            dispatch!(*level, _simd => for row in tile.rows() {
                let factor = spec.temperature.map_or(1.0, |temperature| temperature.at(locate(step, row).1));
                for (x, y) in x[row * width..].chunks(spec.head_size).zip(tile.row(row).chunks_mut(spec.head_size)) {
                    rotate_head(x, spec, &self.cos_sin[row * pairs..][..pairs], factor, y);
                }
            });
        });
    }
}

#[inline(always)]
fn rotate_head(x: &[f32], spec: &RopeSpec, cos_sin: &[[f32; 2]], factor: f32, y: &mut [f32]) {
    let (pairs, magnitude) = (cos_sin.len(), spec.magnitude * factor);
    let rotate = |[u, v]: [f32; 2], [cos, sin]: [f32; 2]| [(u * cos - v * sin) * magnitude, (u * sin + v * cos) * magnitude];
    match spec.pairing {
        Pairing::Interleaved => {
            for ((y, &x), &cos_sin) in y.as_chunks_mut().0.iter_mut().zip(x.as_chunks().0).zip(cos_sin) {
                *y = rotate(x, cos_sin);
            }
        }
        Pairing::HalfSplit => {
            let ((u, v), (new_u, new_v)) = (x.split_at(pairs), y.split_at_mut(pairs));
            for (((new_u, new_v), (&u, &v)), &cos_sin) in new_u.iter_mut().zip(new_v).zip(u.iter().zip(v)).zip(cos_sin) {
                [*new_u, *new_v] = rotate([u, v], cos_sin);
            }
        }
    }
    y[2 * pairs..].iter_mut().zip(&x[2 * pairs..]).for_each(|(y, x)| *y = x * factor);
}
