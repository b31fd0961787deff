//! A layer's mixture of experts: its sizes, how the formats spell them, and its ops.

use super::{GgufReader, GgufWriter, Module};
use crate::{
    format::json::{Json, MAX_SIZE},
    graph::{Activation, MAX_EXPERTS, Value, Weight},
};
use anyhow::{Result, ensure};

const GGUF_KEYS: [&str; 3] = ["expert_count", "expert_used_count", "expert_feed_forward_length"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Experts {
    pub count: usize,
    /// How many each token takes.
    pub used: usize,
    /// Channels inside each one.
    pub ffn: usize,
}

/// What the experts of one family have in common.
#[derive(Clone, Copy)]
pub struct ExpertsForm {
    pub activation: Activation,
    pub has_bias: bool,
    /// One row, which multiplies each expert's weight after the softmax.
    pub scale: Option<Weight>,
}

impl ExpertsForm {
    /// With no bias and no scale.
    pub fn new(activation: Activation) -> Self {
        Self { activation, has_bias: false, scale: None }
    }
}

impl Experts {
    /// Reads `used` and `ffn` from the keys of these names. `transformers` has two names for the count.
    pub fn from_json(json: &Json, used: &str, ffn: &str) -> Result<Self> {
        let count = if json.is_set("num_local_experts") { "num_local_experts" } else { "num_experts" };
        let experts = Self { count: json.size(count)?, used: json.size(used)?, ffn: json.size(ffn)? };
        json.allow("num_experts", &[experts.count])?;
        experts.checked([count, used, ffn])
    }

    pub fn from_gguf(gguf: &mut GgufReader) -> Result<Self> {
        let key = |name| gguf.family.gguf_key(name);
        // These are llama.cpp's keys for other ways to route. Its gating function 1 is the softmax.
        ["expert_weights_scale", "expert_group_count"]
            .into_iter()
            .try_for_each(|name| gguf.keys.allow(&key(name), &[0.0, 1.0]))?;
        gguf.keys.allow(&key("expert_gating_func"), &[1])?;
        gguf.keys.allow(&key("expert_weights_norm"), &[true])?;
        let [used, ffn] = [GGUF_KEYS[1], GGUF_KEYS[2]].map(|name| gguf.keys.size(&key(name)));
        Self { count: gguf.take_size(GGUF_KEYS[0])?, used: used?, ffn: ffn? }.checked(GGUF_KEYS)
    }

    pub fn to_gguf(self, gguf: &mut GgufWriter) {
        GGUF_KEYS.into_iter().zip([self.count, self.used, self.ffn]).for_each(|(name, size)| gguf.size(name, size));
    }

    fn checked(self, [count_key, used_key, ffn_key]: [&str; 3]) -> Result<Self> {
        let Self { count, used, ffn } = self;
        ensure!(count <= MAX_EXPERTS, "`{count_key}` is {count}, which is more than the limit of {MAX_EXPERTS}");
        ensure!(used <= count, "`{used_key}` is {used}, but a layer has only {count} experts");
        ensure!(count * ffn <= MAX_SIZE, "`{ffn_key}` is {ffn}, so {count} experts are wider than the limit of {MAX_SIZE}");
        Ok(self)
    }
}

impl Module {
    /// Sends each row of `x` through the gated feed-forward networks that have its best `scores`, and mixes their results.
    pub fn experts(&mut self, module: &str, x: Value, scores: Value, experts: Experts, form: ExpertsForm) -> Value {
        let [gate, up, (down, down_bias)] = self.expert_weights(module, experts.count, experts.ffn, form.has_bias);
        let routing = self.route(scores, experts.used, form.scale);
        let [gate, up] = [gate, up].map(|(weight, bias)| self.expert_linear(x, routing, weight, bias)); // [rows * used, ffn]
        let h = self.gated(gate, up, form.activation);
        let h = self.expert_linear(h, routing, down, down_bias);
        self.combine(h, routing)
    }
}
