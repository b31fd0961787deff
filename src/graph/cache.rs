//! Which KV cache an attention op uses.

use super::{Graph, Op, Value};

impl Graph {
    /// The op that writes the KV cache which the attention op `value` reads.
    ///
    /// Ops with the same k, v, head size and window share one cache. The first of them owns it.
    ///
    /// # Panics
    /// If `value` is not attention.
    pub fn cache_owner(&self, value: Value) -> Value {
        let contents = |op: Value| match self[op].op {
            Op::Attention { k, v, spec, .. } => Some((k, v, spec.heads.size, spec.window)),
            _ => None,
        };
        let own @ (k, ..) = contents(value).expect("only attention has a KV cache");
        (k.0..value.0).map(Value).find(|&earlier| contents(earlier) == Some(own)).unwrap_or(value)
    }
}
