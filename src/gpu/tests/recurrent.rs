//! The causal convolution and the gated delta rule.

use super::{
    training::{assert_gradients_agree, backward, batch},
    *,
};
use crate::{
    cpu::Cpu,
    graph::{ConvKind, DeltaHeads, PAGE, Pick, Rule, StateSlots},
    testing::assert_refused,
    verify::Probe,
    verify::recurrent::{add_conv, add_delta_rule},
};

/// No size is a multiple of a quad.
pub const ODD_HEADS: DeltaHeads = DeltaHeads { key: 2, value: 6, key_size: 9, value_size: 19, tiled: true };
/// The published size of a head.
const LARGE_HEADS: DeltaHeads = DeltaHeads { key: 1, value: 2, key_size: 128, value_size: 128, tiled: false };

/// LFM's convolution and then a delta net.
pub fn hybrid(heads: DeltaHeads) -> Graph {
    let (mut b, width) = (Builder::default(), 21);
    let x = b.embed(VOCAB, width, 1.0);
    b.g.set_layer(Some(0));
    let x = b.linear(x, 3 * width, DType::F32, false);
    let x = add_conv(&mut b.g, x, 7, ConvKind::Gated);
    let x = b.norm(x, false);
    let [qkv, z, beta, a] = [heads.qkv_width(), heads.value * heads.value_size, heads.value, heads.value]
        .map(|width| b.linear(x, width, DType::F32, false));
    let qkv = add_conv(&mut b.g, qkv, 4, ConvKind::Silu);
    let (y, gain) = (add_delta_rule(&mut b.g, [qkv, beta, a], heads), b.weight(1, heads.value_size, 1.5, DType::F32));
    let y = b.g.rms_norm(y, gain, 1e-2);
    let y = b.g.gated_silu(z, y);
    b.g.set_layer(None);
    let y = b.g.select_rows(y);
    b.linear(y, VOCAB, DType::F32, false);
    b.g
}

/// Spans of (first position, rows, state before, state after).
fn step_with_states(spans: &[(usize, usize, u32, u32)]) -> Step {
    let mut step = Step::default();
    for &(position, rows, from, to) in spans {
        let (token, pages) = (|at: usize| Token::Id((at as u32 * 37 + to) % VOCAB as u32), Vec::from_iter(8 * to..8 * to + 8));
        let rows = step.push_with((position..position + rows).map(token), position, &pages, &[], StateSlots { from, to });
        step.picks.push(Pick { row: rows.end - 1, rule: Rule::GREEDY });
    }
    step
}

#[test]
fn ragged_steps_carry_their_states() {
    let steps = [
        step_with_states(&[(0, 3, 0, 0), (0, 41, 1, 1), (0, 1, 2, 2), (0, 9, 3, 3)]),
        // Two spans go on from one snapshot, and a used slot starts again.
        step_with_states(&[(41, 1, 1, 4), (3, 35, 0, 0), (41, 8, 1, 3), (0, 7, 2, 2)]),
        step_with_states(&[(38, 1, 0, 0)]),
        step_with_states(&[(39, 1, 0, 0)]),
        step_with_states(&[(42, 2, 4, 4), (49, 17, 3, 3), (7, 16, 2, 1), (0, 12, 0, 0)]),
    ];
    assert_agrees(&Setup { checked: true, ..Setup::baseline() }, &hybrid(ODD_HEADS), &steps);
    assert_agrees(&Setup { fuse: false, ..Setup::baseline() }, &hybrid(ODD_HEADS), &steps[..1]);
    assert_agrees(&Setup::exact(), &hybrid(LARGE_HEADS), &steps);
}

#[test]
fn gradients_agree_on_packed_sequences() {
    let setups = [(Setup { checked: true, ..Setup::baseline() }, ODD_HEADS), (Setup::exact(), LARGE_HEADS)];
    for (setup, heads) in setups {
        assert_gradients_agree(&setup, &backward(&hybrid(heads)), &batch(&[5, 75, 1, 15, 34], 0.01));
    }
}

#[test]
fn a_nan_stays_in_its_own_sequence() {
    let mut graph = hybrid(ODD_HEADS);
    let mut table = graph[Weight(0)].to_f32();
    table[0] = f32::NAN;
    graph.set_weight(Weight(0), Tensor::from_f32(graph[Weight(0)].cols(), &table).unwrap());
    let mut step = step_with_states(&[(0, 9, 1, 1), (0, 3, 2, 2), (0, 8, 3, 3), (0, 21, 4, 4)]);
    step.tokens = (0..41).map(|row| Token::Id(if row == 10 || row == 13 { 0 } else { row + 1 })).collect();
    let settings = Settings::new(Math::Exact, 41, 4, 40 * PAGE);
    let (mut gpu, mut cpu) = (Setup::baseline().load(&graph, &settings), Cpu::new(&graph, &settings).unwrap());
    for backend in [&mut gpu as &mut dyn Backend, &mut cpu] {
        let failed = Vec::from_iter(run(backend, &step).iter().map(|choice| choice.logprob.is_nan()));
        assert_eq!(failed, [false, true, true, false], "{}", backend.device());
    }
}

#[test]
fn a_delta_net_takes_one_dispatch_to_decode_and_three_for_a_prompt() {
    let settings = Settings::new(Math::Exact, 64, 16, 256 * PAGE);
    let mut gpu = Setup::baseline().load(&hybrid(ODD_HEADS), &Settings { profile: true, ..settings });
    let batch = Vec::from_iter((0..12).map(|slot| (0, 1, slot, slot)));
    for (spans, expected) in [(&batch[..], &["decode"][..]), (&[(0, 40, 0, 0)], &["prepare", "scan", "gate"])] {
        run(&mut gpu, &step_with_states(spans));
        let timings = gpu.take_timings();
        assert_eq!(Vec::from_iter(timings.iter().filter_map(|timing| timing.name.strip_prefix("delta "))), expected);
        assert!(!timings.iter().any(|timing| timing.name.contains("silu")), "the gate has no dispatch of its own");
    }
}

#[test]
fn the_probes_pass_and_find_a_state_that_is_one_percent_off() {
    let fault = ("block = chunk_decay(span, first) * block;", "block = 1.01 * chunk_decay(span, first) * block;");
    for training in [false, true] {
        let graph = if training { backward(&hybrid(ODD_HEADS)) } else { hybrid(ODD_HEADS) };
        let probes = Probe::all_for(&graph, Math::Exact, None);
        let passes = |probe: &Probe, planted| {
            probe.run(&Setup { planted, ..Setup::baseline() }.device(), &Variants::new()).unwrap().first_difference.is_none()
        };
        let [_, gated_conv, _, delta_rule] = &probes[..] else { panic!("{probes:?}") };
        assert!(passes(gated_conv, None) && passes(delta_rule, None) && !passes(delta_rule, Some(fault)), "{delta_rule}");
    }
}

#[test]
fn heads_that_the_kernels_cannot_hold_are_refused() {
    let graph = hybrid(DeltaHeads { key_size: 132, ..ODD_HEADS });
    let program = Program::new(&graph, &Settings::new(Math::Exact, 1, 1, PAGE), Setup::baseline().target(), true);
    assert_refused(program, &["key heads of 132", "limit of 128"]);
}
