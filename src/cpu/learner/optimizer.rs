//! The trained weights' gradients and moments, and their update.

use super::muon::orthogonalize;
use crate::{
    cpu::{
        buffer::Buffer,
        interpreter::Interpreter,
        pool::Workers,
        simd::{LANES, dispatch, sum},
        weights::Weights,
    },
    graph::{Cost, Graph, Method, Muon, State, UpdateSettings, Weight},
};
use anyhow::{Context, Result};
use std::{collections::BTreeMap, ops::Range};

/// Weights that a thread takes at a time.
const TASK: usize = 1 << 16;

pub struct Optimizer {
    /// Each trained weight's range in the three buffers. Muon's weights have no variance, so they come last.
    parts: BTreeMap<Weight, (Range<usize>, Method)>,
    gradients: Buffer,
    means: Buffer,
    variances: Buffer,
    /// Set once a gradient norm is not finite. No weight changes after that.
    halted: bool,
}

impl Optimizer {
    pub fn bytes(graph: &Graph) -> usize {
        graph.trained().iter().map(|&weight| (graph.method(weight).states().len() - 1) * graph[weight].size()).sum()
    }

    pub fn new(graph: &Graph) -> Result<Self> {
        let mut methods = Vec::from_iter(graph.trained().iter().map(|&weight| (weight, graph.method(weight))));
        methods.sort_by_key(|&(_, method)| method == Method::Muon);
        let (mut parts, mut end, mut variances) = (BTreeMap::new(), 0usize, 0);
        for (weight, method) in methods {
            let start = end.next_multiple_of(LANES);
            end = start + graph[weight].rows() * graph[weight].cols();
            parts.insert(weight, (start..end, method));
            if method != Method::Muon {
                variances = end;
            }
        }
        let buffer = |floats: usize| Buffer::new(4 * floats).inspect(Buffer::prefer_huge_pages);
        Ok(Self { parts, gradients: buffer(end)?, means: buffer(end)?, variances: buffer(variances)?, halted: false })
    }

    /// `None` for a frozen weight.
    pub fn gradient(&mut self, weight: Weight) -> Option<&mut [f32]> {
        self.parts.get(&weight).map(|(part, _)| &mut self.gradients.get_mut()[part.clone()])
    }

    pub fn state<'a>(&'a mut self, weights: &'a mut Weights, weight: Weight, state: State) -> Result<&'a mut [f32]> {
        let (part, method) = self.parts.get(&weight).with_context(|| format!("weight {} is not trained", weight.0))?;
        method.check_has(state)?;
        let buffer = match state {
            State::Weights => return Ok(weights.trained_mut(weight)),
            State::Gradient => &mut self.gradients,
            State::Mean => &mut self.means,
            State::Variance => &mut self.variances,
        };
        Ok(&mut buffer.get_mut()[part.clone()])
    }

    /// Returns the gradients' norm.
    pub fn update(&mut self, interpreter: &mut Interpreter, adamw: UpdateSettings) -> f32 {
        let norm = interpreter.timed("squares", |interpreter| norm(&mut interpreter.workers, self.gradients.get()));
        self.halted |= !norm.is_finite();
        if self.halted {
            self.gradients.get_mut().fill(0.0f32);
            return norm;
        }
        let clipping = if adamw.clip > 0.0 { (adamw.clip / (norm + 1e-6)).min(1.0) } else { 1.0 };
        for (&weight, (part, method)) in &self.parts {
            let [g, m] = [&mut self.gradients, &mut self.means].map(|buffer| &mut buffer.get_mut()[part.clone()]);
            let settings =
                UpdateSettings { weight_decay: if *method == Method::Adam { 0.0 } else { adamw.weight_decay }, ..adamw };
            let update = Update { weight, g, m, settings, clipping };
            match method {
                Method::Muon => interpreter.timed("muon", |interpreter| update.muon(interpreter)),
                _ => {
                    interpreter
                        .timed("adamw", |interpreter| update.adamw(interpreter, &mut self.variances.get_mut()[part.clone()]));
                    // It reads and writes four tensors.
                    interpreter.count(|_| Cost { bytes: 32 * part.len() as u64, flops: 0 });
                }
            }
        }
        norm
    }
}

/// The update of one weight, from its gradient `g` and first moment `m`. It leaves the gradient zero.
struct Update<'a> {
    weight: Weight,
    g: &'a mut [f32],
    m: &'a mut [f32],
    settings: UpdateSettings,
    clipping: f32,
}

impl Update<'_> {
    fn adamw(self, Interpreter { workers: Workers { level, pool }, weights, .. }: &mut Interpreter, v: &mut [f32]) {
        let Self { weight, g, m, settings: UpdateSettings { lr, beta1, beta2, weight_decay, .. }, clipping } = self;
        let corrections = self.settings.corrections();
        let [w, g, m, v] = [weights.trained_mut(weight), g, m, v].map(|values| values.chunks_mut(TASK));
        pool.each(&mut Vec::from_iter(w.zip(g).zip(m.zip(v))), |_, ((w, g), (m, v)), _| {
            dispatch!(*level, _simd => for ((w, g), (m, v)) in w.iter_mut().zip(&mut **g).zip(m.iter_mut().zip(&mut **v)) {
                let g = std::mem::take(g) * clipping;
                *m = beta1 * *m + (1.0 - beta1) * g;
                *v = beta2 * *v + (1.0 - beta2) * g * g;
                *w -= lr * (*m * corrections[0] / ((*v * corrections[1]).sqrt() + UpdateSettings::EPS) + weight_decay * *w);
            });
        });
    }

    /// The gradient becomes the direction in place. Beside the products, these loops cost too little to share out.
    fn muon(self, Interpreter { workers, weights, staging, .. }: &mut Interpreter) {
        let Self { weight, g: x, m, settings: UpdateSettings { lr, beta1, weight_decay, .. }, clipping } = self;
        for (x, m) in x.iter_mut().zip(m) {
            let fresh = (1.0 - beta1) * *x * clipping;
            *m = beta1 * *m + fresh;
            *x = beta1 * *m + fresh;
        }
        let shrink = norm(workers, x).max(Muon::EPS).recip();
        x.iter_mut().for_each(|x| *x *= shrink);
        let cols = weights.matrix(weight).cols;
        orthogonalize(workers, staging, x, cols);
        let scale = Muon::scale(x.len() / cols, cols);
        for (w, x) in weights.trained_mut(weight).iter_mut().zip(x) {
            *w -= lr * (scale * std::mem::take(x) + weight_decay * *w);
        }
    }
}

fn norm(Workers { level, pool }: &mut Workers, values: &[f32]) -> f32 {
    let mut tasks = Vec::from_iter(values.chunks(TASK).map(|values| (values, 0.0)));
    pool.each(&mut tasks, |_, (values, squares), _| {
        *squares = dispatch!(*level, simd => sum(simd, values, 0.0, #[inline(always)] |value| value * value));
    });
    tasks.iter().map(|(_, squares)| squares).sum::<f64>().sqrt() as f32
}
