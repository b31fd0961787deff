//! Fuses attention with what leads to it, which is the q, k and v matrices, their norms and RoPE, and with RoPE's gradient.

use super::{Epilogue, FusedOp, Fuser, Fusion};
use crate::{
    gpu::matrix::Order,
    graph::{AttentionSpec, Heads, Op, Pairing, Qkv, Rope, Value},
};

pub enum Attention {
    /// Applies `rope` to q and k and stores all three for the attention op, where no matmul's epilogue does.
    Prepare {
        qkv: [Value; 3],
        heads: Heads,
        rope: Option<Rope>,
    },
    Forward {
        heads: Heads,
    },
    /// It is the task of the `HeadDots` op, which comes before all that it makes.
    Backward(Backward),
}

/// The gradients of the attention op `y`.
pub struct Backward {
    pub y: Value,
    pub dy: Value,
    pub heads: Heads,
    /// That of the RoPE that was fused in the forward pass, which decides the order of the stored channels.
    pub pairing: Pairing,
    /// Those of q, k and v that are wanted.
    pub gradients: [Option<Gradient>; 3],
}

/// An `AttentionGrad` op, or the `rope` of one.
pub struct Gradient {
    pub value: Value,
    pub rope: Option<Rope>,
}

/// With no RoPE, the channels keep their order.
pub fn pairing_of(rope: Option<&Rope>) -> Pairing {
    rope.map_or(Pairing::Interleaved, |rope| rope.pairing)
}

impl Fuser<'_> {
    /// The work that ends in `value`, in order, if that is attention's.
    pub(super) fn attention(&mut self, value: Value) -> Option<Vec<FusedOp>> {
        Some(match self.graph[value].op {
            Op::Attention { q, k, v, spec: AttentionSpec { heads, .. } } => {
                let prepare = self.qkv(value, [q, k, v], heads).unwrap_or_else(|| self.prepare(value, [q, k, v], heads));
                vec![prepare, FusedOp::Attention(Attention::Forward { heads })]
            }
            Op::HeadDots { a: dy, b: y } => vec![FusedOp::Attention(Attention::Backward(self.backward(value, dy, y)))],
            Op::AttentionGrad { .. } => Vec::new(),
            Op::Rope { x, .. } if self.rope_of_gradient(x).is_some() => Vec::new(),
            _ => return None,
        })
    }

    /// The q and k of the attention op `y` before their RoPE, if they share one that can be fused.
    fn before_rope(&self, y: Value) -> ([Value; 2], Option<Rope>) {
        let Op::Attention { q, k, spec, .. } = self.graph[y].op else { unreachable!("only attention has a q and a k") };
        match (&self.graph[q].op, &self.graph[k].op) {
            (Op::Rope { x: q, rope }, Op::Rope { x: k, rope: same })
                if self.fusion != Fusion::None && rope == same && rope.head_size() == spec.heads.size =>
            {
                ([*q, *k], Some(rope.clone()))
            }
            _ => ([q, k], None),
        }
    }

    fn prepare(&mut self, y: Value, [q, k, v]: [Value; 3], heads: Heads) -> FusedOp {
        let (inputs, rope) = self.before_rope(y);
        // The gradients name q and k too, but they read what is stored here.
        let readers = 1 + self.gradients_of(y).count();
        for value in [q, k].into_iter().filter(|_| rope.is_some()) {
            self.absorbed[value.0] = self.private(value, readers).is_some();
        }
        FusedOp::Attention(Attention::Prepare { qkv: [inputs[0], inputs[1], v], heads, rope })
    }

    fn gradients_of(&self, of: Value) -> impl Iterator<Item = (Value, &Op)> {
        let ops = self.graph.values().map(|(value, node)| (value, &node.op));
        ops.filter(move |(_, op)| matches!(op, Op::AttentionGrad { y, .. } if *y == of))
    }

    fn backward(&self, delta: Value, dy: Value, y: Value) -> Backward {
        let Op::Attention { spec, .. } = self.graph[y].op else { unreachable!("delta is that of an attention op") };
        let mut gradients = [None, None, None];
        for (value, op) in self.gradients_of(y) {
            if let Op::AttentionGrad { of, dots, .. } = *op
                && dots == delta
            {
                gradients[of as usize] = Some(self.rope_of_gradient(value).unwrap_or(Gradient { value, rope: None }));
            }
        }
        Backward { y, dy, heads: spec.heads, pairing: pairing_of(self.before_rope(y).1.as_ref()), gradients }
    }

    /// The `Rope` op that alone reads `gradient`, if that is the dq or dk of an attention op whose RoPE is fused.
    fn rope_of_gradient(&self, gradient: Value) -> Option<Gradient> {
        let &Op::AttentionGrad { of: Qkv::Query | Qkv::Key, y, .. } = self.private(gradient, 1)? else { return None };
        self.before_rope(y).1?;
        self.graph.values().find_map(|(value, node)| match &node.op {
            Op::Rope { x, rope } if *x == gradient => Some(Gradient { value, rope: Some(rope.clone()) }),
            _ => None,
        })
    }

    /// One matmul for q, k and v, whose epilogue stores them for the attention op `y`.
    fn qkv(&mut self, y: Value, [q, k, v]: [Value; 3], heads: Heads) -> Option<FusedOp> {
        // In training the gradients of the matrices and norms read these values.
        if self.fusion != Fusion::Inference {
            return None;
        }
        self.private(q, 1).and(self.private(k, 1))?;
        let (turned, rope) = self.before_rope(y);
        let head_norm = |value| match *self.private(value, 1)? {
            Op::Norm { x, norm }
                if norm.bias.is_none() && self.graph[norm.gain].cols() == heads.size && heads.size.is_multiple_of(4) =>
            {
                Some((x, norm))
            }
            _ => None,
        };
        let (linears, norms) = match turned.map(head_norm) {
            [Some((q, query)), Some((k, key))] => ([q, k, v], Some([query, key])),
            _ => ([turned[0], turned[1], v], None),
        };
        let pairing = pairing_of(rope.as_ref());
        let (input, matrix) = self.linears(&linears, Order::Heads { size: heads.size, pairing })?;
        [q, k, turned[0], turned[1]].into_iter().for_each(|value| self.absorbed[value.0] = true);
        Some(FusedOp::Project { input, matrix, lora: None, output: Epilogue::Heads { heads, norms, rope } })
    }
}
