//! Rotary positions.

use super::{pool::Workers, simd::dispatch, token_history::locate};
use crate::graph::{Graph, Op, Pairing, Rope, RopeSpec, Step};
use std::sync::Arc;

/// The cosines and sines at each row's position. Ops with the same frequencies share them.
#[derive(Default)]
pub struct RopeTables {
    /// The frequencies that the step has used so far, each with the start of its `[rows, pairs]` in `cos_sin`.
    starts: Vec<(Arc<[f32]>, usize)>,
    cos_sin: Vec<[f32; 2]>,
}

impl RopeTables {
    /// The most that the tables of a graph take, in steps of up to `rows`.
    pub fn bytes(graph: &Graph, rows: usize) -> usize {
        let mut distinct = Vec::new();
        for node in graph.nodes() {
            if let Op::Rope { rope: RopeSpec { frequencies, short, .. }, .. } = &node.op
                && !distinct.contains(&(frequencies, short))
            {
                distinct.push((frequencies, short));
            }
        }
        distinct.iter().map(|(frequencies, _)| rows * frequencies.len() * size_of::<[f32; 2]>()).sum()
    }

    /// Each step has positions of its own.
    pub fn forget(&mut self) {
        self.starts.clear();
        self.cos_sin.clear();
    }

    fn table(&mut self, step: &Step, spec: &RopeSpec) -> &[[f32; 2]] {
        let frequencies = spec.frequencies_for(step.length());
        if let Some(&(_, start)) = self.starts.iter().find(|(known, _)| known == frequencies) {
            return &self.cos_sin[start..];
        }
        let (rope, start) = (Rope { frequencies: frequencies.clone(), pairing: spec.pairing }, self.cos_sin.len());
        self.cos_sin.extend(step.spans.iter().flat_map(|span| span.positions()).flat_map(|(_, at)| rope.cos_sin(at)));
        self.starts.push((rope.frequencies, start));
        &self.cos_sin[start..]
    }

    pub fn rotate(&mut self, Workers { level, pool }: &mut Workers, step: &Step, spec: &RopeSpec, x: &[f32], y: &mut [f32]) {
        let (cos_sin, width, pairs) = (self.table(step, spec), x.len() / step.tokens.len(), spec.frequencies.len());
        pool.rows(y, width, |mut tile, _| {
            dispatch!(*level, _simd => for row in tile.rows() {
                let factor = spec.temperature.map_or(1.0, |temperature| temperature.at(locate(step, row).1));
                for (x, y) in x[row * width..].chunks(spec.head_size).zip(tile.row(row).chunks_mut(spec.head_size)) {
                    rotate_head(x, spec, &cos_sin[row * pairs..][..pairs], factor, y);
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
