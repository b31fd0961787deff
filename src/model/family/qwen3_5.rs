//! Qwen3.5, 3.6 and 3.8: most layers have a gated delta net in place of attention, and attention has a gate.

use super::llama::Llama;
use crate::{
    format::json::{Json, MAX_SIZE},
    graph::{Activation, ConvKind, DeltaHeads, DeltaRule, Value},
    model::architecture::{
        Architecture, Axis, Family, GgufReader, GgufValues, GgufWriter, Layer,
        LayerType::{self, FullAttention, LinearAttention},
        Module, Rotary, Sizes, conv_taps,
    },
};
use anyhow::{Result, ensure};
use serde_json::json;

const INTERVAL: &str = "full_attention_interval";
const RECURRENT_LAYERS: &str = "attention.recurrent_layers";

#[derive(Debug, PartialEq)]
pub struct Qwen35 {
    pub llama: Llama,
    kinds: Vec<LayerType>,
    /// In Hugging Face's order.
    delta_heads: DeltaHeads,
    /// The kernel size of a delta net's convolution.
    taps: usize,
}

impl Qwen35 {
    /// Builds the model around `ffn`, which gets a layer's sizes and its normed input.
    pub fn build_with(&self, m: &mut Module, ffn: impl Fn(&mut Module, Layer, Value) -> Value) {
        let (width, eps) = (m.sizes.width, self.llama.norm_eps);
        let x = m.embed_tokens("embed_tokens");
        let x = m.layers("layers", self.kinds.len(), x, |m, index, x| {
            let layer = self.llama.layers[index];
            let h = m.offset_norm("input_layernorm", x, width, eps);
            let h = if self.kinds[index] == LinearAttention { self.delta_net(m, h) } else { self.attention(m, layer, h) };
            let x = m.add(x, h);

            let h = m.offset_norm("post_attention_layernorm", x, width, eps);
            let h = ffn(m, layer, h);
            m.add(x, h)
        });
        let x = m.select_rows(x);
        let x = m.offset_norm("norm", x, width, eps);
        m.lm_head(x);
    }

    fn attention(&self, m: &mut Module, layer @ Layer { heads, .. }: Layer, x: Value) -> Value {
        let [q, gate] = m.interleaved_linear("self_attn.q_proj", x, heads.query, [heads.size; 2]);
        let [k, v] = ["self_attn.k_proj", "self_attn.v_proj"].map(|module| m.linear(module, x, layer.qkv_widths()[1]));
        let q = m.offset_norm("self_attn.q_norm", q, heads.size, self.llama.norm_eps);
        let k = m.offset_norm("self_attn.k_norm", k, heads.size, self.llama.norm_eps);
        let (q, k) = m.rope(q, k, &self.llama.rotary);
        let h = m.attention(q, k, v, heads);
        let h = m.gated(gate, h, Activation::Sigmoid);
        m.linear("self_attn.o_proj", h, m.sizes.width)
    }

    fn delta_net(&self, m: &mut Module, x: Value) -> Value {
        let heads = DeltaHeads { tiled: m.is_in_gguf_order, ..self.delta_heads };
        let qkv = m.linear("linear_attn.in_proj_qkv", x, heads.qkv_width());
        let z = m.linear("linear_attn.in_proj_z", x, heads.value * heads.value_size);
        let b = m.linear("linear_attn.in_proj_b", x, heads.value);
        let a = m.linear("linear_attn.in_proj_a", x, heads.value);
        let [kernel] = m.kernel("linear_attn.conv1d", [heads.qkv_width()], self.taps);
        let qkv = m.causal_conv(qkv, kernel, ConvKind::Silu);
        // As in Mamba 2, a fresh head decays at a rate from 1 to 16, in steps from 0.001 to 0.1.
        let a_log = m.vector("linear_attn.A_log", heads.value, 0.0..2.77);
        let dt_bias = m.vector("linear_attn.dt_bias", heads.value, -6.9..-2.25);
        let h = m.delta_rule(qkv, b, a, DeltaRule { heads, a_log, dt_bias });
        let h = m.head_norm("linear_attn.norm", h, heads.value_size, self.llama.norm_eps);
        let h = m.gated(z, h, Activation::Silu);
        let h = m.linear("linear_attn.out_proj", h, m.sizes.width);
        self.describe_gguf(m);
        h
    }

    /// GGUF takes the first value head of each key head, then the second of each, and so on.
    fn describe_gguf(&self, m: &mut Module) {
        let DeltaHeads { key, value, key_size, value_size, .. } = self.delta_heads;
        for (module, axis, start, size) in [
            ("linear_attn.in_proj_qkv", Axis::Rows, 2 * key * key_size, value_size),
            ("linear_attn.conv1d", Axis::Rows, 2 * key * key_size, value_size),
            ("linear_attn.in_proj_z", Axis::Rows, 0, value_size),
            ("linear_attn.in_proj_b", Axis::Rows, 0, 1),
            ("linear_attn.in_proj_a", Axis::Rows, 0, 1),
            ("linear_attn.A_log", Axis::Columns, 0, 1),
            ("linear_attn.dt_bias", Axis::Columns, 0, 1),
            ("linear_attn.out_proj", Axis::Columns, 0, value_size),
        ] {
            let firsts = (0..value).map(|head| start + (head % key * (value / key) + head / key) * size);
            m.gguf_order(module, axis, (0..start).chain(firsts.flat_map(|first| first..first + size)).collect());
        }
        m.gguf_values("linear_attn.A_log", GgufValues::NegativeExp);
    }

    /// How images would share RoPE's pairs among time, height and width. Text does not use it, but readers want it.
    fn mrope_sections(&self) -> [usize; 3] {
        [2, 1, 0].map(|spare| (self.llama.rotary.frequencies().count() + spare) / 3)
    }
}

impl Architecture for Qwen35 {
    fn family() -> Family {
        Family {
            wrappers: &["qwen3_5"],
            gguf_architecture: "qwen35",
            gguf_names: &[
                ("post_attention_layernorm", "post_attention_norm"),
                ("linear_attn.in_proj_qkv", "attn_qkv"),
                ("linear_attn.in_proj_z", "attn_gate"),
                ("linear_attn.in_proj_b", "ssm_beta"),
                ("linear_attn.in_proj_a", "ssm_alpha"),
                ("linear_attn.conv1d", "ssm_conv1d"),
                ("linear_attn.A_log", "ssm_a"),
                ("linear_attn.dt_bias", "ssm_dt.bias"),
                ("linear_attn.norm", "ssm_norm"),
                ("linear_attn.out_proj", "ssm_out"),
            ],
            ..Family::new("qwen3_5_text", "Qwen3_5ForCausalLM")
        }
    }

    fn build(&self, m: &mut Module) {
        self.build_with(m, |m, layer, x| m.gated_mlp("mlp", x, layer.ffn, Activation::Silu));
    }

    fn from_json(json: &Json) -> Result<(Sizes, Self)> {
        ["hidden_act", "output_gate_type"].iter().try_for_each(|key| json.allow(key, &["silu", "swish"]))?;
        json.allow("attn_output_gate", &[true])?;
        let json = json.with_defaults(json!({
            "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32_768, "partial_rotary_factor": 0.25,
            "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
            "linear_conv_kernel_dim": 4,
        }));
        let (sizes, llama) = Llama::read(&json, Rotary::partial_from_json)?;
        let kinds = LayerType::read(&json, llama.layers.len(), &[FullAttention, LinearAttention])?;
        let kinds = kinds.map_or_else(|| kinds_at_interval(&json, INTERVAL, llama.layers.len()), Ok)?;
        let keys = ["linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim"];
        let delta_heads = delta_heads(&json, keys, json.size("linear_value_head_dim")?)?;
        Ok((sizes, Self { llama, kinds, delta_heads, taps: conv_taps(&json, "linear_conv_kernel_dim")? }))
    }

    fn to_json(&self, sizes: Sizes) -> Result<Json> {
        let rope = json!({"partial_rotary_factor": 1.0, "mrope_interleaved": true, "mrope_section": self.mrope_sections()});
        let keys = json!({
            "hidden_act": "silu",
            "rope_parameters": Json::from(self.llama.rotary.parameters()?).with_defaults(rope),
            "layer_types": self.kinds,
            "linear_num_key_heads": self.delta_heads.key,
            "linear_num_value_heads": self.delta_heads.value,
            "linear_key_head_dim": self.delta_heads.key_size,
            "linear_value_head_dim": self.delta_heads.value_size,
            "linear_conv_kernel_dim": self.taps,
        });
        Ok(self.llama.sizes_json(sizes)?.with(Some(keys.into())))
    }

    fn from_gguf(gguf: &mut GgufReader) -> Result<Self> {
        let (family, llama) = (gguf.family, Llama::read_gguf(gguf, GgufReader::partial_rotary)?);
        let (keys, key, count) = (&*gguf.keys, |name| family.gguf_key(name), llama.layers.len());
        let kinds = match keys.is_set(&key(RECURRENT_LAYERS)) {
            true => keys.per_layer(&key(RECURRENT_LAYERS), count)?.into_iter().map(kind).collect(),
            false => kinds_at_interval(keys, &key(INTERVAL), count)?,
        };
        let [groups, heads, size, inner] = ["ssm.group_count", "ssm.time_step_rank", "ssm.state_size", "ssm.inner_size"].map(key);
        let (channels, value) = (keys.size(&inner)?, keys.size(&heads)?);
        ensure!(channels.is_multiple_of(value), "`{inner}` is {channels}, which does not divide into {value} heads");
        let delta_heads = delta_heads(keys, [&groups, &heads, &size], channels / value)?;
        Ok(Self { llama, kinds, delta_heads, taps: conv_taps(keys, &key("ssm.conv_kernel"))? })
    }

    fn to_gguf(&self, gguf: &mut GgufWriter) -> Result<()> {
        let DeltaHeads { key, value, key_size, value_size, .. } = self.delta_heads;
        gguf.size("ssm.group_count", key);
        gguf.size("ssm.time_step_rank", value);
        gguf.size("ssm.state_size", key_size);
        gguf.size("ssm.inner_size", value * value_size);
        gguf.size("ssm.conv_kernel", self.taps);
        gguf.key(RECURRENT_LAYERS, Vec::from_iter(self.kinds.iter().map(|&kind| kind == LinearAttention)));
        // Older readers know only the interval.
        gguf.size(INTERVAL, 1 + self.kinds.iter().take_while(|&&kind| kind == LinearAttention).count());
        let sections = self.mrope_sections().into_iter().chain([0]).map(|pairs| pairs as i32);
        gguf.key("rope.dimension_sections", Vec::from_iter(sections));
        self.llama.to_gguf(gguf)
    }
}

fn kind(is_recurrent: bool) -> LayerType {
    if is_recurrent { LinearAttention } else { FullAttention }
}

/// Every so many layers, as the setting `key` says, one attends.
fn kinds_at_interval(json: &Json, key: &str, count: usize) -> Result<Vec<LayerType>> {
    let interval = json.optional_size(key)?.unwrap_or(4);
    Ok((1..=count).map(|number| kind(!number.is_multiple_of(interval))).collect())
}

/// `keys` name the key heads, the value heads, and the size of a key head.
fn delta_heads(json: &Json, keys: [&str; 3], value_size: usize) -> Result<DeltaHeads> {
    let (key, value, key_size) = (json.size(keys[0])?, json.size(keys[1])?, json.size(keys[2])?);
    ensure!(value.is_multiple_of(key), "`{}` is {value}, and that many heads cannot share {key} key heads evenly", keys[1]);
    let heads = DeltaHeads { key, value, key_size, value_size, tiled: false };
    ensure!(heads.qkv_width() <= MAX_SIZE, "a delta net is wider than the limit of {MAX_SIZE}");
    Ok(heads)
}
