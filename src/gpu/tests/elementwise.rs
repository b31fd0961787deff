//! The element-wise ops and norms, alone and in each place that the fuser gives them.

use super::{
    training::{assert_gradients_agree, backward, batch},
    *,
};
use crate::{gpu::program::Shape, graph::Recompute};

const ACTIVATIONS: [Activation; 7] = [
    Activation::Gelu,
    Activation::Silu,
    Activation::GeluErf,
    Activation::Sigmoid,
    Activation::Identity,
    Activation::SoftCap(30.0),
    Activation::ClampedSwiglu(0.7),
];

impl Builder {
    fn offset_norm(&mut self, x: Value, size: usize) -> Value {
        let gain = self.weight(1, size, 0.5, DType::F32);
        self.g.rms_norm_with_offset(x, gain, 1.0, 1e-3)
    }

    /// `x + norm(linear(hidden))`, as each of Gemma's branches ends.
    fn add_normed(&mut self, x: Value, hidden: Value) -> Value {
        let width = self.g[x].width;
        let update = self.linear(hidden, width, DType::F32, false);
        let update = self.offset_norm(update, width);
        self.g.add(x, update)
    }
}

/// Layers with the gates, scales and extra norms of the newer families, and none of their token mixers.
pub fn gated_layers() -> Graph {
    let (mut b, width) = (Builder::default(), 45);
    let x = b.embed(VOCAB, width, 1.0);
    let x = b.g.scale(x, 1.5);
    let per_layer = b.embed(VOCAB, 90, 1.0);

    // Gemma 4: a norm after each branch, a per-layer input and a scalar. One feed-forward block has gpt-oss's gate.
    b.g.set_layer(Some(0));
    let h = b.offset_norm(x, width);
    let [gate, up] = [(); 2].map(|()| b.linear(h, 28, DType::F32, true));
    let hidden = b.g.gated(gate, up, Activation::ClampedSwiglu(0.7));
    let x = b.add_normed(x, hidden);
    let (gate, own) = (b.linear(x, 21, DType::F32, false), b.g.slice(per_layer, 68..89));
    let hidden = b.g.gated(gate, own, Activation::GeluErf);
    let x = b.add_normed(x, hidden);
    let scalar = b.g.weight("scalar", Tensor::constant(1, 1, 0.8));
    let x = b.g.scale_by(x, scalar);

    let h = b.offset_norm(x, width);
    let [gate, up] = [(); 2].map(|()| b.linear(h, 28, DType::Q4, false));
    let hidden = b.g.gated(gate, up, Activation::Gelu);
    let update = b.linear(hidden, width, DType::F32, false);
    let x = b.g.add(x, update);

    // Qwen3.5 and LFM3: several products of one norm, a gated norm of each head, and a gate for each head.
    b.g.set_layer(Some(1));
    let h = b.g.rms_norm_without_gain(x, width, 1e-3);
    let [heads, z, head_gate, wide_gate] = [24, 24, 6, 24].map(|width| b.linear(h, width, DType::F32, false));
    let heads = b.g.rms_norm_without_gain(heads, 8, 1e-3);
    let heads = b.g.gated_silu(z, heads);
    let heads = b.g.gated(wide_gate, heads, Activation::Sigmoid);
    let heads = b.g.gated(head_gate, heads, Activation::Sigmoid);
    let update = b.linear(heads, width, DType::F32, false);
    let x = b.g.add(x, update);

    // A shared expert's gate for the whole row, a slice that starts within a quad, a vector of factors, and heads
    // that are no whole quads.
    b.g.set_layer(Some(2));
    let (gate, own) = (b.embed(VOCAB, 1, 1.0), b.g.slice(per_layer, 3..48));
    let update = b.g.mul(gate, own);
    let x = b.g.add(x, update);
    let factors = b.weight(1, width, 1.5, DType::F32);
    let x = b.g.scale_by(x, factors);
    let update = b.offset_norm(x, 9);
    let x = b.g.add(x, update);

    b.g.set_layer(None);
    let x = b.g.select_rows(x);
    let x = b.offset_norm(x, width);
    let logits = b.linear(x, VOCAB, DType::F32, false);
    b.g.soft_cap(logits, 2.0);
    b.g
}

fn picking(rows: usize) -> Step {
    let mut step = step_of(&[(0, rows, &kernels::pages(5))], VOCAB);
    step.picks.push(crate::graph::Pick { row: rows - 1, rule: crate::graph::Rule::Score(1) });
    step
}

#[test]
fn gates_scales_and_norms_agree_fused_and_alone() {
    for setup in Setup::all() {
        assert_agrees(&setup, &gated_layers(), &[picking(1), picking(7), picking(70)]);
    }
    assert_agrees(&Setup { fuse: false, ..Setup::exact() }, &gated_layers(), &[picking(3)]);
}

#[test]
fn their_gradients_agree_and_a_scalar_is_not_trained() {
    let graph = backward(&gated_layers());
    let frozen = Vec::from_iter(graph.all_weights().difference(graph.trained()).map(|weight| &graph.weights()[weight.0].name));
    assert_eq!(frozen, ["scalar"]);
    for setup in training::setups() {
        assert_gradients_agree(&setup, &graph, &batch(&[20], 0.05));
    }
}

#[test]
fn joined_products_of_a_layer_s_own_input_are_computed_again() {
    let mut b = Builder::default();
    let x = b.embed(VOCAB, 20, 1.0);
    b.g.set_layer(Some(0));
    let [gate, up] = [(); 2].map(|()| b.linear(x, 12, DType::F32, false));
    let hidden = b.g.gated_silu(gate, up);
    b.g.set_layer(None);
    b.linear(hidden, VOCAB, DType::F32, false);
    let graph = b.g.differentiate(&b.g.all_weights(), Recompute::Layers).unwrap();
    assert_gradients_agree(&Setup::exact(), &graph, &batch(&[9], 0.05));
}

#[test]
fn they_take_few_dispatches() {
    let target = translation::target(&[], None, Math::Exact, Tiling::default());
    let program = Program::new(&gated_layers(), &Settings::new(Math::Exact, 1, 1, 16), target, true).unwrap();
    let launches = program.launches(Shape::DECODE);
    let count = |layer| launches.iter().filter(|(of, _)| *of == Some(layer)).count();
    assert_eq!([0, 1].map(count), [6, 4], "{:#?}", Vec::from_iter(launches.iter().map(|(_, launch)| &launch.name)));
}

#[test]
fn activations_are_right_from_a_hundredth_to_ten_thousand() {
    let mut b = Builder::default();
    let up = b.embed(VOCAB, 50, 1.0);
    for spread in [0.01, 2.0, 12.0, 100.0, 1e4] {
        let x = b.embed(VOCAB, 50, spread);
        for activation in ACTIVATIONS {
            b.g.activate(x, activation);
            b.g.gated(x, up, activation);
        }
    }
    assert_agrees(&Setup::baseline(), &b.g, &[step_of(&[(0, 5, &[0])], VOCAB)]);
}

#[test]
fn activations_have_gradients_up_to_ten_thousand() {
    let mut b = Builder::default();
    let mut sum = b.embed(VOCAB, 50, 1.0);
    let up = b.embed(VOCAB, 50, 1.0);
    // Fifth powers reach 10,000 and still have many values near zero, so no gradient is all but zero.
    let powers = Vec::from_iter(Tensor::random(VOCAB, 50, -6.4..6.4, 1).to_f32().iter().map(|x| x.powi(5)));
    let powers = b.g.weight("powers", Tensor::from_f32(50, &powers).unwrap());
    for x in [b.embed(VOCAB, 50, 3.0), b.g.embed(powers, Lookup::Token)] {
        for activation in ACTIVATIONS {
            for term in [b.g.activate(x, activation), b.g.gated(x, up, activation)] {
                sum = b.g.add(sum, term);
            }
        }
    }
    let normed = b.norm(sum, false);
    b.linear(normed, VOCAB, DType::F32, false);
    assert_gradients_agree(&Setup::baseline(), &backward(&b.g), &batch(&[20], 0.05));
}

#[test]
fn no_activation_drops_a_nan() {
    let mut g = Graph::default();
    let [nan, one] = [f32::NAN, 1.0].map(|value| {
        let table = g.weight("table", Tensor::constant(VOCAB, 50, value));
        g.embed(table, Lookup::Token)
    });
    let results = ACTIVATIONS.map(|activation| [g.gated(nan, one, activation), g.gated(one, nan, activation)]);
    let settings = Settings { keep_values: true, ..Settings::new(Math::Exact, 1, 0, 16) };
    for backend in
        [&mut Setup::baseline().load(&g, &settings) as &mut dyn Backend, &mut crate::cpu::Cpu::new(&g, &settings).unwrap()]
    {
        run(backend, &step_of(&[(0, 1, &[0])], VOCAB));
        for &value in results.as_flattened() {
            assert!(backend.read(value).unwrap().unwrap().iter().all(|y| y.is_nan()), "{:?}", g[value].op);
        }
    }
}
