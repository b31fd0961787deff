//! Adapters: fused at inference, and the memory that QLoRA plans for.

use super::{models::prefill_and_decode, training::train_settings, *};
use crate::{
    Model, Options,
    gpu::GpuLearner,
    graph::{LowRank, Op, Recompute, TooLarge, TrainSettings},
    train::Lora,
};

/// With a change of `rank` to each of the layers' matrices whose number `is_target`.
pub fn adapted(graph: &Graph, rank: usize, is_target: fn(&usize) -> bool) -> Graph {
    let matrices = graph.nodes().iter().filter(|node| node.layer.is_some() && matches!(node.op, Op::Linear { .. }));
    let changes = matrices.enumerate().filter(|(number, _)| is_target(number)).map(|(number, node)| {
        let matrix = &graph.weights()[node.op.weights()[0].0];
        let random = |rows, cols| Tensor::random(rows, cols, -0.5..0.5, 1000 + number as u64);
        (matrix.name.clone(), LowRank { a: random(rank, matrix.tensor.cols()), b: random(matrix.tensor.rows(), rank) })
    });
    graph.with_low_rank(&changes.collect(), 0.7)
}

#[test]
fn an_adapter_takes_two_more_dispatches_for_each_joined_matrix() {
    let graph = adapted(&transformer(DType::Q8, HEADS, Some(Pairing::HalfSplit)), 3, |_| true);
    let mut gpu = Setup::exact().load(&graph, &Settings::new(Math::Exact, 1, 1, 16));
    run(&mut gpu, &step_of(&[(0, 1, &[0])], VOCAB));
    assert_eq!(gpu.stats().layer_dispatches, 5 + 2 * 4);
}

#[test]
fn fused_adapters_agree_on_all_matrices_or_on_some() {
    let normed = transformer(DType::Q4, NORMED_HEADS, Some(Pairing::HalfSplit));
    assert_agrees(&Setup::exact(), &adapted(&normed, 3, |number| number % 2 == 0), &prefill_and_decode());
    let biased = transformer(DType::Q8, HEADS, None);
    assert_agrees(&Setup::all().pop().unwrap(), &adapted(&biased, 3, |_| true), &prefill_and_decode());
}

#[test]
fn the_parts_of_a_fused_matrix_share_their_a() {
    let (mut b, fused) = (Builder::default(), Tensor::random(60, 40, -0.3..0.3, 1).convert(DType::Q8));
    let x = b.embed(VOCAB, 40, 1.0);
    let [q, k, v] = [0..36, 36..48, 48..60].map(|rows| {
        let part = b.g.weight("qkv", fused.slice(rows));
        b.g.linear(x, part, None)
    });
    b.g.attention(q, k, v, HEADS);
    let change = LowRank { a: Tensor::random(5, 40, -0.3..0.3, 2), b: Tensor::random(60, 5, -0.3..0.3, 3) };
    let graph = b.g.with_low_rank(&[("qkv".into(), change)].into(), 2.0);
    assert_agrees(&Setup::exact(), &graph, &[step_of(&[(0, 3, &[0])], VOCAB)]);
}

#[test]
fn four_bit_models_train_on_1024_tokens_in_little_memory() {
    let options = Options { weights: Some(DType::Q4), ..Options::default() };
    for (shape, limit) in [("shape:llama3.2-1b", 5 << 29), ("shape:llama2-7b", 7 << 30)] {
        let lora = Lora { rank: Some(16), ..Lora::default() };
        let model = lora.prepare(Model::open(shape, &options).unwrap(), &options, 1).unwrap().graph;
        let (graph, setup) = (model.differentiate(&model.trainable(), Recompute::Layers).unwrap(), Setup::exact());
        let train_settings = TrainSettings { longest: 1024, memory: Some(0), ..train_settings(Math::Fast, 1024) };
        let refused = GpuLearner::new(&setup.device(), &setup.variants, &graph, &train_settings).err().unwrap();
        let needed = refused.downcast::<TooLarge>().unwrap().needed;
        assert!(needed < limit, "{shape} needs {needed}");
    }
}
