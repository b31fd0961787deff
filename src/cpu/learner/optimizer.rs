//! The trained weights' gradients and moments, and AdamW's update.

use crate::{
    cpu::{
        Workers,
        buffer::Buffer,
        simd::{LANES, sum},
        weights::Weights,
    },
    graph::{AdamW, Graph, State, Weight},
};
use anyhow::{Context, Result};
use fearless_simd::dispatch;
use std::{collections::BTreeMap, ops::Range};

/// Weights that a thread takes at a time.
const TASK: usize = 1 << 16;

pub struct Optimizer {
    /// Each trained weight's part of the three buffers, and whether it decays.
    parts: BTreeMap<Weight, (Range<usize>, bool)>,
    gradients: Buffer,
    means: Buffer,
    variances: Buffer,
    /// A norm was not finite, so nothing changes any more.
    halted: bool,
}

impl Optimizer {
    pub fn bytes(graph: &Graph) -> usize {
        3 * graph.trained().iter().map(|&weight| graph[weight].size()).sum::<usize>()
    }

    pub fn new(graph: &Graph) -> Result<Self> {
        let (mut parts, mut end) = (BTreeMap::new(), 0usize);
        for &weight in graph.trained() {
            let start = end.next_multiple_of(LANES);
            end = start + graph[weight].rows() * graph[weight].cols();
            parts.insert(weight, (start..end, graph.decays(weight)));
        }
        let buffer = || Buffer::new(4 * end).inspect(Buffer::prefer_huge_pages);
        Ok(Self { parts, gradients: buffer()?, means: buffer()?, variances: buffer()?, halted: false })
    }

    /// `None` for a frozen weight.
    pub fn gradient(&mut self, weight: Weight) -> Option<&mut [f32]> {
        self.parts.get(&weight).map(|(part, _)| &mut self.gradients.get_mut()[part.clone()])
    }

    pub fn state<'a>(&'a mut self, weights: &'a mut Weights, weight: Weight, state: State) -> Result<&'a mut [f32]> {
        let (part, _) = self.parts.get(&weight).with_context(|| format!("weight {} is not trained", weight.0))?;
        let buffer = match state {
            State::Weights => return Ok(weights.trained_mut(weight)),
            State::Gradient => &mut self.gradients,
            State::Mean => &mut self.means,
            State::Variance => &mut self.variances,
        };
        Ok(&mut buffer.get_mut()[part.clone()])
    }

    /// Returns the gradients' norm.
    pub fn update(&mut self, workers: &mut Workers, weights: &mut Weights, adamw: AdamW) -> f32 {
        let norm = self.norm(workers);
        self.halted |= !norm.is_finite();
        if self.halted {
            self.gradients.get_mut().fill(0.0f32);
            return norm;
        }
        let AdamW { lr, beta1, beta2, weight_decay, clip, .. } = adamw;
        let (clipping, corrections) = (if clip > 0.0 { (clip / (norm + 1e-6)).min(1.0) } else { 1.0 }, adamw.corrections());
        let Workers { level, pool } = workers;
        for (&weight, (part, decays)) in &self.parts {
            let decay = if *decays { weight_decay } else { 0.0 };
            let [g, m, v] = [&mut self.gradients, &mut self.means, &mut self.variances]
                .map(|buffer| buffer.get_mut::<f32>()[part.clone()].chunks_mut(TASK));
            let mut tasks = Vec::from_iter(weights.trained_mut(weight).chunks_mut(TASK).zip(g).zip(m.zip(v)));
            pool.each(&mut tasks, |_, ((w, g), (m, v)), _| {
                dispatch!(*level, _simd => for ((w, g), (m, v)) in w.iter_mut().zip(&mut **g).zip(m.iter_mut().zip(&mut **v)) {
                    let g = std::mem::take(g) * clipping;
                    *m = beta1 * *m + (1.0 - beta1) * g;
                    *v = beta2 * *v + (1.0 - beta2) * g * g;
                    *w -= lr * (*m * corrections[0] / ((*v * corrections[1]).sqrt() + AdamW::EPS) + decay * *w);
                });
            });
        }
        norm
    }

    fn norm(&self, Workers { level, pool }: &mut Workers) -> f32 {
        let mut tasks = Vec::from_iter(self.gradients.get().chunks(TASK).map(|gradients| (gradients, 0.0)));
        pool.each(&mut tasks, |_, (gradients, squares), _| {
            *squares = dispatch!(*level, simd => sum(simd, gradients, 0.0, #[inline(always)] |g| g * g));
        });
        tasks.iter().map(|(_, squares)| squares).sum::<f64>().sqrt() as f32
    }
}
