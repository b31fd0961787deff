//! Gemma 4: Gemma 3 with plain gains, larger heads in the layers with no window, and a norm on the values.
//!
//! The small models give each layer an input of its own, and their last layers reuse earlier keys and values. In the
//! large ones, a layer with no window makes its values with the keys' matrix. One has experts beside its feed-forward network.

use super::{gemma3::Gemma, llama::Llama};
use crate::{
    format::json::{Json, MAX_SIZE},
    graph::{Activation, Graph, Value},
    model::architecture::{
        Architecture, Experts, ExpertsForm, Family, GgufReader, GgufWriter, Layer, Module, Rotary, SLIDING_PATTERN, Sizes,
    },
};
use anyhow::{Context, Result, ensure};
use serde_json::json;
use std::{collections::BTreeMap, f32::consts::FRAC_1_SQRT_2};

/// The 12B model's `model_type`. It differs only in its defaults and in how images enter.
const UNIFIED: &str = "gemma4_unified_text";
const GGUF_SHARED: &str = "attention.shared_kv_layers";
const GGUF_INPUT: &str = "embedding_length_per_layer_input";

#[derive(Debug, PartialEq)]
pub struct Gemma4 {
    gemma: Gemma,
    /// The first layer that takes its keys and values from the last unshared layer of its kind.
    first_shared: usize,
    /// Whether the layers with no window have no matrix for the values.
    k_eq_v: bool,
    /// Channels in each layer's own input, or 0.
    input_width: usize,
    experts: Option<Experts>,
}

impl Architecture for Gemma4 {
    fn family() -> Family {
        Family {
            synonyms: &[UNIFIED],
            wrappers: &["gemma4", "gemma4_unified"],
            adapts_wrapper: true,
            gguf_architecture: "gemma4",
            gguf_names: &[
                ("embed_tokens_per_layer", "per_layer_token_embd"),
                ("per_layer_model_projection", "per_layer_model_proj"),
                ("per_layer_projection_norm", "per_layer_proj_norm"),
                ("post_attention_layernorm", "post_attention_norm"),
                ("pre_feedforward_layernorm", "ffn_norm"),
                ("post_feedforward_layernorm", "post_ffw_norm"),
                ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
                ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
                ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
                ("router.proj", "ffn_gate_inp"),
                ("router.scale", "ffn_gate_inp.scale"),
                ("router.per_expert_scale", "ffn_down_exps.scale"),
                ("per_layer_input_gate", "inp_gate"),
                ("per_layer_projection", "proj"),
                ("post_per_layer_input_norm", "post_norm"),
                ("layer_scalar", "layer_output_scale.weight"),
            ],
            ..Family::new("gemma4_text", "Gemma4ForCausalLM")
        }
    }

    fn build(&self, m: &mut Module) {
        let (&Llama { ref layers, norm_eps: eps, .. }, width) = (&self.gemma.llama, m.sizes.width);
        let x = self.gemma.embed(m);
        let inputs = (self.input_width > 0).then(|| self.layer_inputs(m, x)); // [rows, layers * input_width]
        let mut latest_kv = [None; 2];
        let x = m.layers("layers", layers.len(), x, |m, index, x| {
            let h = m.rms_norm("input_layernorm", x, eps);
            let h = self.attention(m, index, h, &mut latest_kv[usize::from(self.gemma.slides[index])]);
            let h = m.linear("self_attn.o_proj", h, width);
            let h = m.rms_norm("post_attention_layernorm", h, eps);
            let x = m.add(x, h);

            let h = m.rms_norm("pre_feedforward_layernorm", x, eps);
            let h = m.gated_mlp("mlp", h, layers[index].ffn, Activation::Gelu);
            let h = self.experts.map_or(h, |experts| add_experts(m, x, h, experts, eps));
            let h = m.rms_norm("post_feedforward_layernorm", h, eps);
            let mut x = m.add(x, h);

            if let Some(inputs) = inputs {
                let input = m.slice(inputs, index * self.input_width..(index + 1) * self.input_width);
                let gate = m.linear("per_layer_input_gate", x, self.input_width);
                let h = m.gated(gate, input, Activation::Gelu);
                let h = m.linear("per_layer_projection", h, width);
                let h = m.rms_norm("post_per_layer_input_norm", h, eps);
                x = m.add(x, h);
            }
            let scalar = m.vector("layer_scalar", 1, 1.0..1.0);
            m.scale_by(x, scalar)
        });
        let x = m.select_rows(x);
        let x = m.rms_norm("norm", x, eps);
        self.gemma.lm_head(m, x);
    }

    fn from_json(json: &Json) -> Result<(Sizes, Self)> {
        // With `vision`, only an image's tokens see ahead.
        json.allow("use_bidirectional_attention", &["vision"])?;
        let unified = json!({"sliding_window": 1024, "max_position_embeddings": 262_144, "hidden_size_per_layer_input": 0});
        let json = if json.require::<String>("model_type")? == UNIFIED { json.with_defaults(unified) } else { json.clone() };
        let rope = json!({
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        });
        let mut json = json.with_defaults(json!({
            "vocab_size": 262_144, "num_hidden_layers": 30, "sliding_window": 512, "global_head_dim": 512,
            "vocab_size_per_layer_input": 262_144, "hidden_size_per_layer_input": 256,
        }));
        if !json.is_set("rope_parameters") {
            json.0.insert("rope_parameters".into(), rope);
        }
        let (sizes, mut gemma) = Gemma::from_json(&json)?;
        let (count, k_eq_v) = (gemma.slides.len(), json.is_set("attention_k_eq_v"));
        // As in transformers, the last layer never has the window.
        gemma.slides[count - 1] = false;
        let first_shared = count.saturating_sub(json.get("num_kv_shared_layers")?.unwrap_or(0));
        for (index, own) in own_sizes(&json, &gemma.slides, k_eq_v)? {
            let heads = &mut gemma.llama.layers.get_mut(index).context("`per_layer_config` has a layer past the last")?.heads;
            heads.size = own.optional_size("head_dim")?.unwrap_or(heads.size);
            heads.kv = own.optional_size("num_key_value_heads")?.unwrap_or(heads.kv);
        }
        if json.is_set("use_double_wide_mlp") {
            gemma.llama.layers[first_shared..].iter_mut().for_each(|layer| layer.ffn *= 2);
        }
        let rotary = Rotary::of_kind(&json, "full_attention", gemma.llama.layers[count - 1].heads.size)?;
        gemma.llama.rotary = rotary.context("`rope_parameters` has no `full_attention`")?;

        let input_width = json.get("hidden_size_per_layer_input")?.unwrap_or(0);
        if input_width > 0 {
            json.allow("vocab_size_per_layer_input", &[sizes.vocab])?;
        }
        let experts = || Experts::from_json(&json, "top_k_experts", "moe_intermediate_size");
        let experts = json.is_set("enable_moe_block").then(experts).transpose()?;
        Ok((sizes, Self { gemma, first_shared, k_eq_v, input_width, experts }.checked()?))
    }

    fn to_json(&self, sizes: Sizes) -> Result<Json> {
        let (layers, experts) = (&self.gemma.llama.layers, self.experts);
        let (first, last) = (layers[0], layers[layers.len() - 1]);
        let sliding = layers.iter().zip(&self.gemma.slides).find(|(_, slides)| **slides).map_or(last, |(layer, _)| *layer);
        let llama = Llama { layers: vec![Layer { ffn: first.ffn, ..sliding }; layers.len()], ..self.gemma.llama.clone() };
        let json = self.gemma.to_json(sizes, &llama)?.with_defaults(json!({
            "model_type": Self::family().name(),
            "vocab_size": sizes.vocab,
            "global_head_dim": last.heads.size,
            "num_global_key_value_heads": last.heads.kv,
            "attention_k_eq_v": self.k_eq_v,
            "num_kv_shared_layers": layers.len() - self.first_shared,
            "use_double_wide_mlp": last.ffn != first.ffn,
            "hidden_size_per_layer_input": self.input_width,
            "vocab_size_per_layer_input": sizes.vocab,
            "enable_moe_block": experts.is_some(),
            "num_experts": experts.map(|experts| experts.count),
            "top_k_experts": experts.map(|experts| experts.used),
            "moe_intermediate_size": experts.map(|experts| experts.ffn),
        }));
        let held = Self::from_json(&json)?.1.gemma;
        ensure!(
            (&held.llama.layers, &held.slides) == (layers, &self.gemma.slides),
            "a config.json cannot hold this model's layers"
        );
        Ok(json)
    }

    fn from_gguf(gguf: &mut GgufReader) -> Result<Self> {
        let experts = gguf.keys.is_set(&gguf.family.gguf_key("expert_count")).then(|| Experts::from_gguf(gguf)).transpose()?;
        let gemma = Gemma::from_gguf(gguf)?;
        let first_shared = gemma.slides.len().saturating_sub(gguf.take(GGUF_SHARED)?.unwrap_or(0));
        let first_full = gemma.slides.iter().position(|slides| !slides);
        let k_eq_v = first_full.is_some_and(|index| !gguf.tensors.contains_key(&format!("blk.{index}.attn_v.weight")));
        Self { gemma, first_shared, k_eq_v, input_width: gguf.take(GGUF_INPUT)?.unwrap_or(0), experts }.checked()
    }

    fn to_gguf(&self, gguf: &mut GgufWriter) -> Result<()> {
        let mut llama = self.gemma.llama.clone();
        llama.layers.iter_mut().for_each(|layer| layer.heads.size = llama.rotary.head_size());
        gguf.key(SLIDING_PATTERN, self.gemma.slides.clone());
        gguf.size("attention.key_length_swa", self.gemma.sliding_rotary.head_size());
        gguf.size("attention.value_length_swa", self.gemma.sliding_rotary.head_size());
        gguf.size(GGUF_SHARED, llama.layers.len() - self.first_shared);
        gguf.size(GGUF_INPUT, self.input_width);
        self.experts.into_iter().for_each(|experts| experts.to_gguf(gguf));
        self.gemma.to_gguf(gguf, &llama)
    }
}

impl Gemma4 {
    /// Every layer's own input, from a second embedding and from the first one, `x`.
    fn layer_inputs(&self, m: &mut Module, x: Value) -> Value {
        let (all, width) = (self.gemma.slides.len() * self.input_width, m.sizes.width);
        let projected = m.linear("per_layer_model_projection", x, all);
        let projected = m.scale(projected, (width as f32).sqrt().recip());
        let projected = m.head_norm("per_layer_projection_norm", projected, self.input_width, self.gemma.llama.norm_eps);
        let embedded = m.embed_extra("embed_tokens_per_layer", all);
        let embedded = m.scale(embedded, (self.input_width as f32).sqrt());
        let sum = m.add(projected, embedded);
        m.scale(sum, FRAC_1_SQRT_2)
    }

    /// `kv` holds the finished keys and values of the latest layer of this one's kind that has its own.
    fn attention(&self, m: &mut Module, index: usize, x: Value, kv: &mut Option<(Value, Value)>) -> Value {
        let ((spec, rotary), eps) = (self.gemma.attention(index, 1.0), self.gemma.llama.norm_eps);
        let ([q_width, k_width, v_width], size) = (self.gemma.llama.layers[index].qkv_widths(), spec.heads.size);
        let q = m.linear("self_attn.q_proj", x, q_width);
        if let Some((k, v)) = kv.filter(|_| index >= self.first_shared) {
            ["self_attn.k_proj", "self_attn.v_proj", "self_attn.k_norm"].into_iter().for_each(|module| m.unused(module));
            let q = m.head_norm("self_attn.q_norm", q, size, eps);
            let q = m.rope_query(q, rotary);
            return m.attention_with(q, k, v, spec);
        }
        let k = m.linear("self_attn.k_proj", x, k_width);
        let v = if self.k_eq_v && !self.gemma.slides[index] { k } else { m.linear("self_attn.v_proj", x, v_width) };
        let q = m.head_norm("self_attn.q_norm", q, size, eps);
        let k = m.head_norm("self_attn.k_norm", k, size, eps);
        let v = m.rms_norm_without_gain(v, size, eps);
        let (q, k) = m.rope(q, k, rotary);
        *kv = Some((k, v));
        m.attention_with(q, k, v, spec)
    }

    /// Fails unless the layers of a kind agree in their heads, and each shared one has an earlier one to read.
    fn checked(self) -> Result<Self> {
        let Gemma { llama, slides, .. } = &self.gemma;
        for (index, layer) in llama.layers.iter().enumerate() {
            let first = slides.iter().position(|kind| *kind == slides[index]).unwrap_or(index);
            ensure!(first < self.first_shared, "layer {index} shares keys and values, but no layer of its kind has its own");
            let size = layer.checked()?.heads.size;
            let fits = layer.heads == llama.layers[first].heads && size == self.gemma.attention(index, 1.0).1.head_size();
            ensure!(fits, "the heads of layer {index} differ from those of its kind, which is not supported");
        }
        ensure!(self.input_width <= MAX_SIZE / slides.len(), "the layers' inputs are wider than the limit of {MAX_SIZE}");
        Ok(self)
    }
}

/// The sum of the experts' output for `x` and the `dense` network's, each with its own norm.
fn add_experts(m: &mut Module, x: Value, dense: Value, experts: Experts, eps: f32) -> Value {
    let (dense, width) = (m.rms_norm("post_feedforward_layernorm_1", dense, eps), m.sizes.width);
    let gain = m.vector("router.scale", width, 1.0..1.0);
    let h = Graph::rms_norm(m, x, gain, eps);
    let h = m.scale(h, (width as f32).sqrt().recip());
    let scores = m.linear("router.proj", h, experts.count);
    let scale = m.vector("router.per_expert_scale", experts.count, 1.0..1.0);
    let h = m.rms_norm("pre_feedforward_layernorm_2", x, eps);
    let h = m.experts("experts", h, scores, experts, ExpertsForm { scale: Some(scale), ..ExpertsForm::new(Activation::Gelu) });
    let h = m.rms_norm("post_feedforward_layernorm_2", h, eps);
    m.add(dense, h)
}

/// The keys that some layers have in place of the model's, by the layer's index.
fn own_sizes(json: &Json, slides: &[bool], k_eq_v: bool) -> Result<BTreeMap<usize, Json>> {
    if !json.0.contains_key("per_layer_config") {
        let kv = json.optional_size("num_global_key_value_heads")?.filter(|_| k_eq_v);
        let own = Json::from(json!({"head_dim": json.size("global_head_dim")?, "num_key_value_heads": kv}));
        return Ok((0..slides.len()).filter(|&index| !slides[index]).map(|index| (index, own.clone())).collect());
    }
    let read = |(index, own): (String, Json)| {
        let other = own.0.keys().find(|key| !matches!(key.as_str(), "head_dim" | "num_key_value_heads"));
        ensure!(other.is_none(), "`{}` is set for layer {index}, which is not supported", other.map_or("", String::as_str));
        Ok((index.parse().with_context(|| format!("`{index}` is no layer's number"))?, own))
    };
    let all: BTreeMap<String, Json> = json.get("per_layer_config")?.unwrap_or_default();
    all.into_iter().map(read).collect::<Result<_>>().context("`per_layer_config`")
}
