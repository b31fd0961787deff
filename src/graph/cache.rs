//! Which KV cache an attention op uses, and what that cache holds.

use super::{AttentionSpec, Graph, Math, Op, Pool, Value};

/// Keys with a larger bias, such as some of Qwen2.5's, would use up 8 bits on it and keep little of what tells them apart.
const MAX_Q8_KEY_BIAS: f32 = 32.0;

/// The numbers in a KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum CacheType {
    /// 4 bytes a number
    F32,
    /// 2 bytes a number, in a form that cannot overflow
    F16,
    /// 1 byte a number, and a scale for each head
    Q8,
}

impl CacheType {
    /// The type to use if none is `chosen`.
    pub(crate) fn or_default(chosen: Option<Self>, math: Math) -> Self {
        chosen.unwrap_or(if math == Math::Exact { Self::F32 } else { Self::F16 })
    }
}

impl AttentionSpec {
    /// The pool that its cache's pages come from.
    pub(crate) fn pool(self) -> Pool {
        if self.window.is_some() { Pool::WindowPages } else { Pool::Pages }
    }
}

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

    /// The type of the cache of the attention op `value`, if `asked` is the model's.
    pub(crate) fn cache_type(&self, value: Value, asked: CacheType) -> CacheType {
        if asked == CacheType::Q8 && self.has_large_key_bias(value) { CacheType::F16 } else { asked }
    }

    fn has_large_key_bias(&self, value: Value) -> bool {
        match self[value].op {
            Op::Attention { k: x, .. } | Op::Rope { x, .. } => self.has_large_key_bias(x),
            Op::Linear { bias: Some(bias), .. } => self[bias].to_f32().iter().any(|bias| bias.abs() > MAX_Q8_KEY_BIAS),
            _ => false,
        }
    }
}
