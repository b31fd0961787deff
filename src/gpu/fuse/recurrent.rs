//! Fuses the delta rule with the norm and the gate that follow it.

use super::{Elementwise, Epilogue, FusedOp, Fuser, Source, Task};
use crate::graph::{Activation, Norm, Op, Recurrent, Value, Weight};

/// `activation(z) · rms_norm(y)`, for each head of the result `y` of a delta rule.
#[derive(Clone, Copy)]
pub struct GatedNorm {
    pub y: Value,
    pub z: Value,
    pub activation: Activation,
    pub gain: Weight,
    pub eps: f32,
}

impl Fuser<'_> {
    pub(super) fn join_gated_norm(&self, earlier: &mut Task, later: &Task) -> bool {
        let FusedOp::Rows { input, output: Epilogue::Store(Elementwise::GatedBy(activation, z)), scale: None } = &later.op else {
            return false;
        };
        let (y, Some(Norm { size, gain: Some(gain), offset: 0.0, bias: None, eps })) = (earlier.value, input.norm) else {
            return false;
        };
        let is_head =
            matches!(self.private(y, 1), Some(Op::Recurrent(Recurrent::DeltaRule { rule, .. })) if rule.heads.value_size == size);
        let joins = is_head && input.source == Source::Plain && input.reads == [y] && *z < y;
        if joins {
            let op = FusedOp::GatedDeltaRule(GatedNorm { y, z: *z, activation: *activation, gain, eps });
            *earlier = Task { value: later.value, op };
        }
        joins
    }
}
