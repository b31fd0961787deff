//! The causal convolution and the gated delta rule.

use super::{
    training::{assert_gradients_agree, backward, batch},
    *,
};
use crate::{
    graph::{ConvKind, DeltaHeads, Pick, Rule, StateSlots},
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
