//! The element-wise ops and norms by their formulas in f64, which the tests of gradients share.

use super::*;
use crate::graph::{Activation, ColumnMap, Node, Norm, Op};
use std::f64::consts::PI;

pub const ACTIVATIONS: [Activation; 7] = [
    Activation::Gelu,
    Activation::Silu,
    Activation::GeluErf,
    Activation::Sigmoid,
    Activation::Identity,
    Activation::SoftCap(3.0),
    Activation::ClampedSwiglu(0.7),
];

/// By the series `½ + φ(x)(x + x³/3 + x⁵/15 + …)`.
fn normal_cdf(x: f64) -> f64 {
    if x.abs() > 9.0 {
        return f64::from(x > 0.0);
    }
    let terms = (1..300).scan(x, |term, n| Some(std::mem::replace(term, *term * x * x / f64::from(2 * n + 1))));
    0.5 + terms.sum::<f64>() * (-0.5 * x * x).exp() / (2.0 * PI).sqrt()
}

fn activate(x: f64, activation: Activation) -> f64 {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    match activation {
        Activation::Gelu => 0.5 * x * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh()),
        Activation::Silu => x * sigmoid(x),
        Activation::GeluErf => x * normal_cdf(x),
        Activation::Sigmoid => sigmoid(x),
        Activation::Identity => x,
        Activation::SoftCap(cap) => f64::from(cap) * (x / f64::from(cap)).tanh(),
        Activation::ClampedSwiglu(limit) => x.min(limit.into()) * sigmoid(1.702 * x.min(limit.into())),
    }
}

fn gated(gate: f64, up: f64, activation: Activation) -> f64 {
    let up = if let Activation::ClampedSwiglu(limit) = activation { up.clamp((-limit).into(), limit.into()) + 1.0 } else { up };
    activate(gate, activation) * up
}

/// One row of an element-wise op or an RMS norm, from that row of each `input`.
pub fn row_of<'a>(node: &Node, input: impl Fn(Value) -> &'a [f64], weights: &[Vec<f64>]) -> Vec<f64> {
    let channel = |at: usize| match node.op {
        Op::Activate { x, activation } => activate(input(x)[at], activation),
        Op::Gated { gate, up, activation } => gated(input(gate)[at], input(up)[at], activation),
        Op::Add { a, b } => input(a)[at] + input(b)[at],
        Op::Scale { x, factor } => input(x)[at] * f64::from(factor),
        Op::ScaleBy { x, weight } => input(x)[at] * weights[weight.0][at % weights[weight.0].len()],
        Op::Columns { x, map: ColumnMap::Slice(start) } => input(x)[start + at],
        Op::Columns { x, map: ColumnMap::Repeat } => input(x)[at * input(x).len() / node.width],
        Op::Norm { x, norm: Norm { size, gain, offset, bias: None, eps } } => {
            let squares: f64 = input(x)[at / size * size..][..size].iter().map(|x| x * x).sum();
            let gain = gain.map_or(1.0, |gain| f64::from(offset) + weights[gain.0][at % size]);
            input(x)[at] / (squares / size as f64 + f64::from(eps)).sqrt() * gain
        }
        ref op => unreachable!("{} is not element-wise", op.name()),
    };
    (0..node.width).map(channel).collect()
}

#[test]
fn activations() {
    let mut rng = Rng::with_seed(4);
    let mut x = vec![0.0, -0.0, 1e4, -1e4, 1e30, -1e30, 88.8, -88.8, -64.0];
    x.extend([1e-3, 1.0, 6.0, 20.0, 200.0].into_iter().flat_map(|size| random(&mut rng, 200, size)));
    let up = random(&mut rng, x.len(), 2.0);
    for (activation, is_gate) in ACTIVATIONS.into_iter().flat_map(|activation| [(activation, false), (activation, true)]) {
        let mut graph = Graph::default();
        let [gates, ups] = [&x, &up].map(|values| input(&mut graph, x.len(), values));
        let _ = if is_gate { graph.gated(gates, ups, activation) } else { graph.activate(gates, activation) };
        // The error of erf's approximation is absolute.
        let floor = if activation == Activation::GeluErf { 6e-7 } else { 1e-8 };
        let expected = x.iter().zip(&up).map(|(&x, &up)| {
            let y = if is_gate { gated(x.into(), up.into(), activation) } else { activate(x.into(), activation) };
            (y, 1e-6 * y.abs() + floor)
        });
        let expected = Vec::from_iter(expected);
        for mut cpu in cpus(&graph, Math::Fast) {
            assert_close(&run(&mut cpu, &graph, &counting(1, 0)).0, &expected, &format!("{activation:?}"));
        }
    }
}
