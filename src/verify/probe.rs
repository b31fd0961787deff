//! Small models with seeded weights, each of which reaches the kernels for one weight type or one kind of head.

use super::{Report, recurrent, sequence, verify_backward, verify_steps};
use crate::{
    gpu::{Device, Gpu, GpuLearner, Variants},
    graph::{
        Batch, CacheType, ConvKind, DeltaHeads, Draw, ExpertOp, Graph, Heads, Lookup, Math, Op, Pairing, Recompute, Recurrent,
        Rope, Rule, Sampling, Settings, TrainSettings, Value, Weight,
    },
    tensor::{DType, Tensor},
};
use anyhow::Result;
use std::fmt;

/// No multiple of a tile.
pub(super) const VOCAB: usize = 203;
/// A whole number of blocks, in every type.
const RUN: usize = 256;

/// What a model needs to be right on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Probe {
    pub subject: Subject,
    pub math: Math,
    pub training: bool,
    /// The KV cache's type, if it is not the one that `math` implies.
    pub cache: Option<CacheType>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Subject {
    Matrices(DType),
    Experts(DType),
    /// A convolution with this many taps.
    Conv(usize, ConvKind),
    DeltaRule(DeltaHeads),
    /// Heads of `size`, with `group` queries for each key.
    Attention {
        size: usize,
        group: usize,
    },
}

impl Probe {
    /// One for each weight type and each kind of head in `graph`.
    pub fn all_for(graph: &Graph, math: Math, cache: Option<CacheType>) -> Vec<Self> {
        let training = graph.nodes().iter().any(|node| matches!(node.op, Op::CrossEntropy { .. }));
        let mut probes = Vec::new();
        for (value, node) in graph.values() {
            let subject = match node.op {
                Op::Linear { weight, .. }
                | Op::Embed { table: weight, by: Lookup::Token }
                | Op::CrossEntropy { head: weight, .. } => Subject::Matrices(graph[weight].dtype()),
                Op::Experts(ExpertOp::Linear { weight, .. }) => Subject::Experts(graph[weight].dtype()),
                Op::Attention { spec, .. } => Subject::Attention { size: spec.heads.size, group: spec.heads.group() },
                Op::Recurrent(Recurrent::Conv { conv, .. }) => Subject::Conv(conv.taps, conv.kind),
                Op::Recurrent(Recurrent::DeltaRule { rule, .. }) => {
                    Subject::DeltaRule(DeltaHeads { key: 2, value: 4, ..rule.heads })
                }
                _ => continue,
            };
            let cache =
                cache.filter(|_| matches!(subject, Subject::Attention { .. })).map(|asked| graph.cache_type(value, asked));
            let probe =
                Self { subject, math, training, cache: cache.filter(|&cache| cache != CacheType::or_default(None, math)) };
            if !probes.contains(&probe) {
                probes.push(probe);
            }
        }
        probes
    }

    /// Compares every op with the CPU's.
    pub fn run(self, device: &Device, variants: &Variants) -> Result<Report> {
        // The rows of each step: tiles of three heights, a batch, and a lone row whose keys are split. A software adapter
        // takes too long over compiling all those.
        let steps: &[usize] = if device.adapter().is_software() { &[37, 1] } else { &[277, 50, 19, 3, 1] };
        let (device, mut random) = (&device.for_probes(), fastrand::Rng::with_seed(1));
        let ids = Vec::from_iter(steps.iter().map(|&rows| Vec::from_iter((0..rows).map(|_| random.u32(..VOCAB as u32)))));
        let (math, rows) = (self.math, steps.iter().sum());
        let model = match self.subject {
            Subject::Matrices(dtype @ DType::Int8 { .. }) => dtype.check_writable().map(|()| feed_forward(dtype))?,
            Subject::Matrices(dtype) => feed_forward(dtype),
            Subject::Experts(dtype @ DType::Int8 { .. }) => dtype.check_writable().map(|()| mixture(dtype))?,
            Subject::Experts(dtype) => mixture(dtype),
            Subject::Conv(taps, kind) => recurrent::conv(taps, kind),
            Subject::DeltaRule(heads) => recurrent::delta_rule(heads),
            Subject::Attention { size, group } => attention(Heads { query: 2 * group, kv: 2, size }),
        };
        // A budget that another program has made small must not refuse the probe in the model's name.
        let memory = Some(u64::MAX);
        if !self.training {
            let settings = Settings { keep_values: true, memory, cache: self.cache, ..Settings::new(math, steps[0], 1, rows) };
            let draw = Rule::Sample(Draw { sampling: Sampling::default(), uniform: 0.4 });
            let steps = sequence(ids.iter().map(Vec::as_slice), draw);
            let mut gpu = Gpu::new(device, variants, &model, &settings)?;
            gpu.precompile(&steps)?;
            return verify_steps(&mut gpu, &model, &settings, &steps);
        }
        // Only a frozen matrix keeps a type other than f32.
        let trained = model.all_weights().into_iter().filter(|&weight| model[weight].dtype() == DType::F32).collect();
        let graph = model.differentiate(&trained, Recompute::Cheap)?;
        let train_settings = TrainSettings { math, rows, longest: steps[0], memory, keep_values: true, profile: false };
        let batch = Batch { lengths: steps.to_vec(), ..Batch::predicting(&[ids.concat(), vec![0]].concat()) };
        verify_backward(&mut GpuLearner::new(device, variants, &graph, &train_settings)?, &graph, &train_settings, &batch)
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.training { "training" } else { "inference" })?;
        match self.subject {
            Subject::Matrices(DType::Int8 { block }) => write!(f, " on int8 weights in blocks of {block}")?,
            Subject::Matrices(dtype) => write!(f, " on {dtype} weights")?,
            Subject::Experts(dtype) => write!(f, " on {dtype} experts")?,
            Subject::Conv(taps, ConvKind::Gated) => write!(f, " on gated convolutions of {taps} taps")?,
            Subject::Conv(taps, _) => write!(f, " on convolutions of {taps} taps")?,
            Subject::DeltaRule(DeltaHeads { key_size, value_size, tiled, .. }) => {
                write!(f, " on {}delta net heads of {key_size}×{value_size}", if tiled { "tiled " } else { "" })?;
            }
            Subject::Attention { size, group } => write!(f, " on heads of {size} in groups of {group}")?,
        }
        self.cache.iter().try_for_each(|cache| write!(f, " with the {cache:?} cache"))?;
        f.write_str(if self.math == Math::Exact { " in exact math" } else { "" })
    }
}

/// Llama's feed-forward block. Its gate and up matrices have just over a million weights together, and the others fewer.
fn feed_forward(dtype: DType) -> Graph {
    let (mut g, width, ffn) = (Graph::default(), RUN, 8 * RUN);
    let [table, gate, up, down] =
        [(VOCAB, width), (ffn, width), (ffn, width), (width, ffn)].map(|shape| matrix(&mut g, shape, dtype));
    let x = g.embed(table, Lookup::Token);
    let normed = rms_norm(&mut g, x);
    let [gate, up] = [gate, up].map(|weight| g.linear(normed, weight, None));
    let gated = g.gated_silu(gate, up);
    let update = g.linear(gated, down, None);
    let x = g.add(x, update);
    let x = g.select_rows(x);
    let x = rms_norm(&mut g, x);
    g.linear(x, table, None);
    g
}

/// Six experts with biases and scales, of which a token takes two.
fn mixture(dtype: DType) -> Graph {
    let (mut g, experts) = (Graph::default(), 6);
    let [table, router] = [VOCAB, experts].map(|rows| matrix(&mut g, (rows, RUN), DType::F32));
    let x = g.embed(table, Lookup::Token);
    let normed = rms_norm(&mut g, x);
    let (scores, scale) = (g.linear(normed, router, None), g.weight("scale", Tensor::random(1, experts, 0.5..1.5, 0)));
    let routing = g.route(scores, 2, Some(scale));
    let linear = |g: &mut Graph, x: Value| {
        let weight = matrix(g, (experts * RUN, RUN), dtype);
        let bias = g.weight("bias", Tensor::random(1, experts * RUN, -0.1..0.1, weight.0 as u64));
        g.expert_linear(x, routing, weight, Some(bias))
    };
    let [gate, up] = [(); 2].map(|()| linear(&mut g, normed));
    let gated = g.gated_silu(gate, up);
    let results = linear(&mut g, gated);
    let update = g.combine(results, routing);
    let x = g.add(x, update);
    let x = g.select_rows(x);
    g.linear(x, table, None);
    g
}

/// Attention with RoPE, between the ops that only GPT-2 has: layer norm, biases and GELU.
fn attention(heads: Heads) -> Graph {
    let (mut g, width) = (Graph::default(), 64);
    let random = |g: &mut Graph, rows, cols, spread: f32| {
        g.weight("random", Tensor::random(rows, cols, -spread..spread, g.weights().len() as u64))
    };
    let linear = |g: &mut Graph, x: Value, rows| {
        let cols = g[x].width;
        let (weight, bias) = (random(g, rows, cols, (3.0 / cols as f32).sqrt()), random(g, 1, rows, 0.1));
        g.linear(x, weight, Some(bias))
    };
    let [table, gain, bias] = [(VOCAB, 1.0), (1, 1.5), (1, 0.1)].map(|(rows, spread)| random(&mut g, rows, width, spread));
    let x = g.embed(table, Lookup::Token);
    let normed = g.layer_norm(x, gain, bias, 1e-5);
    let [mut q, mut k, v] = [heads.query, heads.kv, heads.kv].map(|count| linear(&mut g, normed, count * heads.size));
    if heads.size.is_multiple_of(2) {
        let frequencies = (0..heads.size / 2).map(|pair| 0.8f32.powi(pair as i32)).collect();
        let rope = Rope { frequencies, pairing: Pairing::HalfSplit };
        [q, k] = [q, k].map(|x| g.rope(x, &rope));
    }
    let mixed = g.attention(q, k, v, heads);
    let x = linear(&mut g, mixed, width);
    let x = g.gelu(x);
    let x = g.select_rows(x);
    g.linear(x, table, None);
    g
}

/// Adds an RMS norm with seeded gains.
pub(crate) fn rms_norm(g: &mut Graph, x: Value) -> Value {
    let gain = g.weight("gain", Tensor::random(1, g[x].width, 0.5..1.5, g.weights().len() as u64));
    g.rms_norm(x, gain, 1e-5)
}

/// Adds a seeded matrix that keeps the size of its inputs. Its rows are whole runs of 256 weights.
///
/// The runs are drawn from a small pool, since encoding every weight of a large matrix would take seconds.
pub(crate) fn matrix(g: &mut Graph, (rows, cols): (usize, usize), dtype: DType) -> Weight {
    let (mut random, spread) = (fastrand::Rng::with_seed(g.weights().len() as u64), (3.0 / cols as f32).sqrt());
    let pool = Vec::from_iter((0..251).map(|_| random_run(dtype, spread, &mut random)));
    let runs = Vec::from_iter((0..rows * cols / RUN).map(|_| &pool[random.usize(..pool.len())][..]));
    g.weight("matrix", Tensor::new(rows, cols, dtype, runs.concat().into()).expect("a row is whole runs"))
}

/// The bytes of weights up to about `spread`.
fn random_run(dtype: DType, spread: f32, random: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = vec![0; dtype.row_bytes(RUN)];
    if !DType::READ_ONLY.contains(&dtype) {
        dtype.encode(&Vec::from_iter((0..RUN).map(|_| spread * (2.0 * random.f32() - 1.0))), &mut bytes);
        return bytes;
    }
    // These types have no encoder, so a block is random bytes that happen to mean weights of that size and of both signs.
    let mut weights = vec![0.0; dtype.block()];
    for block in bytes.chunks_mut(dtype.row_bytes(1)) {
        loop {
            random.fill(block);
            dtype.decode(block, &mut weights);
            let reaches = |sign: f32| weights.iter().any(|weight| sign * weight > spread / 4.0);
            if weights.iter().all(|weight| weight.abs() < 4.0 * spread) && reaches(1.0) && reaches(-1.0) {
                break;
            }
        }
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Weights that vanished or overflowed would pass a broken kernel, or fail a sound one.
    #[test]
    fn a_seeded_matrix_of_any_type_keeps_the_size_of_its_inputs() {
        for dtype in DType::every().chain([DType::Int8 { block: 16 }]) {
            let mut g = Graph::default();
            let weight = matrix(&mut g, (8, RUN), dtype);
            let gain = (g[weight].to_f32().iter().map(|weight| weight * weight).sum::<f32>() / 8.0).sqrt();
            assert!((0.5..3.0).contains(&gain), "{dtype}: {gain}");
        }
    }
}
