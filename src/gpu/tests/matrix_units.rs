//! The products on the matrix units. Debian 12's lavapipe has none, so these run when asked for, and fail without them.

use super::{
    kernels::{normed_linear, random_blocks, steps},
    training::{ADAMW, assert_gradients_agree, backward, batch, feed_forward, learner, pass, train_settings},
    *,
};
use crate::{
    cpu::CpuLearner,
    gpu::train::stages::stages,
    graph::{Learner, Pass, Recompute},
    verify::largest_error,
};

fn splitting() -> Setup {
    Setup { tiling: Tiling { split_terms: 16, ..Tiling::default() }, ..Setup::coop() }
}

#[test]
#[ignore = "needs matrix units"]
fn block_formats_widen_to_f16() {
    let mut b = Builder::default();
    let x = b.embed(VOCAB, 256, 1.0);
    for dtype in [DType::Q2K, DType::Q3K, DType::Q5K, DType::Q6K, DType::Iq4Xs, DType::Mxfp4, DType::Fp8] {
        let weight = b.g.weight("blocks", random_blocks(13, 256, dtype));
        b.g.linear(x, weight, None);
    }
    let setup = Setup { tiling: Tiling { matvec_rows: 4, matvec_work: 0, ..Tiling::default() }, ..Setup::coop() };
    assert_agrees(&setup, &b.g, &steps(&[7]));
    assert_agrees(&setup, &normed_linear(40, 13, DType::Bf16), &steps(&[7]));
}

#[test]
#[ignore = "needs matrix units"]
fn gradients_neither_overflow_nor_underflow_f16_with_run_time_checks_on() {
    let (graph, setup) = (backward(&feed_forward(1e5, 14, DType::F32)), Setup { checked: true, ..splitting() });
    [1e-12, 1e12].into_iter().for_each(|weight| assert_gradients_agree(&setup, &graph, &batch(&[20], weight)));
}

/// Joined matrices with biases, and prologues whose rows are kept.
fn gated_block(dtype: DType) -> Graph {
    let mut b = Builder::default();
    let x = b.embed(VOCAB, 14, 1.0);
    let h = b.norm(x, true);
    let [gate, up] = [(); 2].map(|()| b.linear(h, 8, dtype, true));
    let hidden = b.g.gated_silu(gate, up);
    b.linear(hidden, VOCAB, dtype, false);
    b.g
}

#[test]
#[ignore = "needs matrix units"]
fn gradients_flow_through_frozen_packed_weights() {
    let graph = gated_block(DType::Q4).differentiate(&[Weight(0)].into(), Recompute::Cheap).unwrap();
    assert_gradients_agree(&Setup::coop(), &graph, &batch(&[20], 0.05));
}

#[test]
#[ignore = "needs matrix units"]
fn joined_matrices_train_on_the_f16_copy_that_the_optimizer_writes() {
    let (graph, setup, batch) = (backward(&gated_block(DType::F32)), Setup::coop(), batch(&[20], 0.05));
    let train_settings = train_settings(Math::Fast, 20);
    let (_, stages) = stages(&graph, &train_settings, setup.target(), true).unwrap();
    assert!(stages.iter().flat_map(|stage| &stage.launches).any(|(_, launch)| launch.name == "coop dx f32 16×14"));
    assert_gradients_agree(&setup, &graph, &batch);

    let [found, expected] = [
        &mut learner(&setup, &graph, &train_settings) as &mut dyn Learner,
        &mut CpuLearner::new(&graph, &train_settings).unwrap(),
    ]
    .map(|learner| [(); 4].map(|()| pass(learner, &batch, Pass::Update(ADAMW)).loss));
    assert!(expected[3] < 0.98 * expected[0] && largest_error(&found, &expected, 1) < 1e-3, "{found:?} {expected:?}");
}
