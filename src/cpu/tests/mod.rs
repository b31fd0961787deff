//! Each op against plain f64 loops, at every SIMD level of this machine.

mod attention;
mod backend;
mod elementwise;
mod experts;
mod gradients;
mod learner;
mod muon;
mod ops;
mod recurrent;
mod rope;
mod sample;

use super::Cpu;
use crate::{
    graph::{Backend, Choice, Graph, Lookup, Math, PAGE, Settings, Step, Token, Value, Weight},
    tensor::{DType, Tensor},
};
use fastrand::Rng;
use fearless_simd::{Level, Simd};

const MATHS: [Math; 2] = [Math::Exact, Math::Fast];

fn levels() -> Vec<Level> {
    let best = Level::new();
    #[cfg(target_arch = "x86_64")]
    let levels = [best.as_avx512().map(Simd::level), best.as_avx2().map(Simd::level), best.as_sse2().map(Simd::level)];
    #[cfg(not(target_arch = "x86_64"))]
    let levels = [Some(fearless_simd::dispatch!(best, simd => simd.level()))];
    levels.into_iter().flatten().collect()
}

fn settings(math: Math) -> Settings {
    Settings { memory: Some(1 << 30), ..Settings::new(math, 128, 128, 64 * PAGE) }
}

/// A back end for each level.
fn cpus(graph: &Graph, math: Math) -> impl Iterator<Item = Cpu> {
    levels().into_iter().map(move |level| Cpu::on(graph, &settings(math), level, 2).unwrap())
}

fn random(rng: &mut Rng, count: usize, size: f32) -> Vec<f32> {
    (0..count).map(|_| (2.0 * rng.f32() - 1.0) * size).collect()
}

fn dtypes() -> impl Iterator<Item = DType> + Clone {
    DType::every().chain([16, 32, 64, 128, 256].map(|block| DType::Int8 { block }))
}

/// Weights between −1 and 1. Packed ones are made of random bits, in their rows' padding too.
fn matrix(rng: &mut Rng, rows: usize, cols: usize, dtype: DType) -> Tensor {
    if dtype.is_float() {
        return Tensor::random(rows, cols, -1.0..1.0, rng.u64(..)).convert(dtype);
    }
    let (mut blocks, mut weights) = (Vec::new(), vec![0.0; dtype.block()]);
    while blocks.len() < 23 {
        let mut block = vec![0; dtype.row_bytes(1)];
        rng.fill(&mut block);
        dtype.decode(&block, &mut weights);
        if weights.iter().all(|weight| weight.abs() <= 1.0) && weights.iter().any(|weight| (weight - weights[0]).abs() > 0.2) {
            blocks.push(block);
        }
    }
    let blocks = Vec::from_iter((0..rows * cols.div_ceil(dtype.block())).map(|_| rng.choice(&blocks).unwrap().as_slice()));
    Tensor::new(rows, cols, dtype, blocks.concat().into()).unwrap()
}

fn weight(graph: &mut Graph, cols: usize, values: &[f32]) -> Weight {
    graph.weight("weight", Tensor::from_f32(cols, values).unwrap())
}

/// Every weight, in f64.
fn widened(graph: &Graph) -> Vec<Vec<f64>> {
    graph.weights().iter().map(|weight| weight.tensor.to_f32().into_iter().map(f64::from).collect()).collect()
}

/// A value whose row for token t is row t of `values`.
fn input(graph: &mut Graph, width: usize, values: &[f32]) -> Value {
    let table = weight(graph, width, values);
    graph.embed(table, Lookup::Token)
}

/// The tokens `0..rows` as one sequence from `position` on.
fn counting(rows: usize, position: usize) -> Step {
    let mut step = Step::default();
    step.push((0..rows as u32).map(Token::Id), position, &Vec::from_iter(0..64));
    step
}

/// The last op's result, and the choices.
fn run(cpu: &mut Cpu, graph: &Graph, step: &Step) -> (Vec<f32>, Vec<Choice>) {
    let mut choices = Vec::new();
    cpu.submit(step).unwrap();
    cpu.collect(&mut choices).unwrap();
    (cpu.read(graph.logits()).unwrap().unwrap(), choices)
}

/// Each expected value comes with the error that it allows. NaN fails.
#[track_caller]
fn assert_close(actual: &[f32], expected: &[(f64, f64)], case: &str) {
    assert_eq!(actual.len(), expected.len(), "{case}");
    for (at, (&actual, &(expected, error))) in actual.iter().zip(expected).enumerate() {
        assert!((f64::from(actual) - expected).abs() <= error, "{case}: element {at} is {actual}, not {expected} ± {error:e}");
    }
}
