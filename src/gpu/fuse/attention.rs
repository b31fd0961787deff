//! Fuses attention with what leads to it, which is the q, k and v matrices, their norms and RoPE, and with RoPE's gradient.

use super::{Epilogue, FusedOp, Fuser, Fusion};
use crate::{
    gpu::matrix::Order,
    graph::{AttentionSpec, Heads, Norm, Op, Qkv, RopeSpec, Value},
};

pub enum Attention {
    /// Applies `rope` to q and k and stores all three for the attention op, where no matmul's epilogue does.
    /// An op that reads another's cache stores only q.
    Prepare {
        qkv: [Value; 3],
        heads: Heads,
        rope: Option<RopeSpec>,
    },
    Forward {
        heads: Heads,
    },
    /// It is the task of the `HeadDots` op, which comes before all that it makes.
    Backward(Box<Backward>),
}

/// The gradients of the attention op `y`.
pub struct Backward {
    pub y: Value,
    pub dy: Value,
    pub heads: Heads,
    /// Those of the RoPE that was fused in the forward pass, which decides the order of the stored channels.
    pub split_pairs: usize,
    /// Those of q, k, v and the sinks that are wanted.
    pub gradients: [Option<Gradient>; 4],
}

/// An `AttentionGrad` op, or the `rope` of one.
pub struct Gradient {
    pub value: Value,
    pub rope: Option<RopeSpec>,
}

/// The norms of the heads that a matmul makes.
#[derive(Clone, Copy)]
pub struct HeadNorms {
    pub query: Norm,
    /// An op that reads another's cache has no keys.
    pub key: Option<Norm>,
    /// The norm of the values has no gain.
    pub value_eps: Option<f32>,
}

/// With no RoPE, the channels keep their order.
pub fn split_pairs(rope: Option<&RopeSpec>) -> usize {
    rope.map_or(0, RopeSpec::split_pairs)
}

impl Fuser<'_> {
    /// The work that ends in `value`, in order, if that is attention's.
    pub(super) fn attention(&mut self, value: Value) -> Option<Vec<FusedOp>> {
        Some(match self.graph[value].op {
            Op::Attention { q, k, v, spec: AttentionSpec { heads, .. } } => {
                let qkv = [q, k, v];
                let stored = if self.fusion == Fusion::Inference && self.graph.cache_owner(value) != value {
                    // The op reads k and v only through the cache.
                    [k, v].into_iter().for_each(|unread| self.uses[unread.0] -= 1);
                    &qkv[..1]
                } else {
                    &qkv[..]
                };
                let prepare = self.project_heads(value, stored, heads).unwrap_or_else(|| self.prepare(value, stored, heads));
                vec![prepare, FusedOp::Attention(Attention::Forward { heads })]
            }
            Op::HeadDots { a: dy, b: y } => vec![FusedOp::Attention(Attention::Backward(self.backward(value, dy, y).into()))],
            Op::AttentionGrad { .. } => Vec::new(),
            Op::Rope { x, .. } if self.rope_of_gradient(x).is_some() => Vec::new(),
            _ => return None,
        })
    }

    /// The q, k and v of the attention op `y` before RoPE, and q's RoPE, if that can be fused.
    ///
    /// Fusing it reorders the channels of the keys, so all the ops that share those keys must fuse it.
    fn before_rope(&self, y: Value) -> ([Value; 3], Option<RopeSpec>) {
        let Op::Attention { q, k, v, spec } = self.graph[y].op else { unreachable!("only attention has a q and a k") };
        let fuses = |of_keys: &RopeSpec| {
            let rotates_alike = |q: Value| matches!(&self.graph[q].op, Op::Rope { rope, .. } if RopeSpec { temperature: None, ..rope.clone() } == *of_keys);
            let mut ops = self.graph.nodes()[k.0..].iter();
            of_keys.head_size == spec.heads.size
                && ops.all(|node| !matches!(node.op, Op::Attention { q, k: same, .. } if same == k && !rotates_alike(q)))
        };
        match (&self.graph[q].op, &self.graph[k].op) {
            (Op::Rope { x: q, rope }, Op::Rope { x: k, rope: of_keys }) if self.fusion != Fusion::None && fuses(of_keys) => {
                ([*q, *k, v], Some(rope.clone()))
            }
            _ => ([q, k, v], None),
        }
    }

    /// `stored` is the q, k and v of the attention op `y`, or only its q.
    fn prepare(&mut self, y: Value, stored: &[Value], heads: Heads) -> FusedOp {
        let (qkv, rope) = self.before_rope(y);
        // The gradients name q and k too, but they read what is stored here.
        let readers = 1 + self.gradients_of(y).count();
        for &value in stored.iter().take(2).filter(|_| rope.is_some()) {
            self.absorbed[value.0] = self.private(value, readers).is_some();
        }
        FusedOp::Attention(Attention::Prepare { qkv, heads, rope })
    }

    fn gradients_of(&self, of: Value) -> impl Iterator<Item = (Value, &Op)> {
        let ops = self.graph.values().map(|(value, node)| (value, &node.op));
        ops.filter(move |(_, op)| matches!(op, Op::AttentionGrad { y, .. } if *y == of))
    }

    fn backward(&self, delta: Value, dy: Value, y: Value) -> Backward {
        let Op::Attention { spec, .. } = self.graph[y].op else { unreachable!("delta is that of an attention op") };
        let mut gradients = [None, None, None, None];
        for (value, op) in self.gradients_of(y) {
            if let Op::AttentionGrad { of, dots, .. } = *op
                && dots == delta
            {
                gradients[of as usize] = Some(self.rope_of_gradient(value).unwrap_or(Gradient { value, rope: None }));
            }
        }
        Backward { y, dy, heads: spec.heads, split_pairs: split_pairs(self.before_rope(y).1.as_ref()), gradients }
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

    /// One matmul for all that is `stored` for the attention op `y`, whose epilogue stores it.
    fn project_heads(&mut self, y: Value, stored: &[Value], heads: Heads) -> Option<FusedOp> {
        // In training the gradients of the matrices and norms read these values.
        if self.fusion != Fusion::Inference || stored.iter().any(|&value| self.private(value, 1).is_none()) {
            return None;
        }
        let (unrotated, rope) = self.before_rope(y);
        let unrotated = &unrotated[..stored.len()];
        let (mut linears, norms) =
            self.head_norms(unrotated, heads).map_or((unrotated.to_vec(), None), |(linears, norms)| (linears, Some(norms)));
        // Where k and v come from one linear op, the norms' kernel reads that op's heads twice.
        let read_twice = if norms.is_some() && linears.len() == 3 && linears[1] == linears[2] { linears.pop() } else { None };
        // The norms' kernel reorders the channels by itself.
        let split_pairs = if norms.is_some() { 0 } else { split_pairs(rope.as_ref()) };
        read_twice.iter().for_each(|k| self.uses[k.0] -= 1);
        let joined = self.linears(&linears, Order::Heads { size: heads.size, split_pairs });
        read_twice.iter().for_each(|k| self.uses[k.0] += 1);
        let (input, matrix) = joined?;
        stored.iter().chain(unrotated).for_each(|value| self.absorbed[value.0] = true);
        Some(FusedOp::Project { input, matrix, lora: None, output: Epilogue::Heads { heads, norms, rope } })
    }

    /// If q and k are the norms of their heads: what q, k and v are before any norm, and the norms.
    fn head_norms(&self, qkv: &[Value], heads: Heads) -> Option<(Vec<Value>, HeadNorms)> {
        let head_norm = |value, with_gain| match *self.private(value, 1)? {
            Op::Norm { x, norm } if norm.bias.is_none() && norm.gain.is_some() == with_gain && norm.size == heads.size => {
                Some((x, norm))
            }
            _ => None,
        };
        let (q, query) = head_norm(qkv[0], true).filter(|_| heads.size.is_multiple_of(4))?;
        let [_, k, v] = *qkv else { return Some((vec![q], HeadNorms { query, key: None, value_eps: None })) };
        let (k, key) = head_norm(k, true).filter(|(_, key)| key.offset == query.offset)?;
        let (unnormed, value) = head_norm(v, false).unzip();
        Some((vec![q, k, unnormed.unwrap_or(v)], HeadNorms { query, key: Some(key), value_eps: value.map(|norm| norm.eps) }))
    }
}
