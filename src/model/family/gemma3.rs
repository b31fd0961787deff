//! Gemma 3: Llama with a norm after each branch too, gains of `1 + w`, GELU, and a sliding window in most layers.

use super::llama::{Llama, qkv};
use crate::{
    format::json::{Json, real},
    graph::{Activation, AttentionSpec, Value},
    model::architecture::{
        Architecture, Family, GgufReader, GgufValues, GgufWriter, LayerType, Module, Rotary, SLIDING_PATTERN, SLIDING_WINDOW,
        Sizes,
    },
};
use anyhow::{Result, ensure};
use serde_json::json;
use std::num::NonZeroUsize;

/// Every sixth layer has no window, unless a file says otherwise.
const PERIOD: usize = 6;
const SLIDING_THETA: f32 = 10_000.0;
const SOFT_CAP: &str = "final_logit_softcapping";

#[derive(Debug, PartialEq)]
pub struct Gemma3 {
    gemma: Gemma,
    /// Attention's scores are divided by its square root.
    query_scalar: usize,
}

/// The settings that Gemma 3 and Gemma 4 share.
#[derive(Debug, PartialEq)]
pub(super) struct Gemma {
    /// Its RoPE is that of the layers with no window.
    pub llama: Llama,
    /// For each layer, whether it has the window.
    pub slides: Vec<bool>,
    window: usize,
    pub sliding_rotary: Rotary,
    soft_cap: Option<f32>,
}

impl Architecture for Gemma3 {
    fn family() -> Family {
        Family {
            wrappers: &["gemma3"],
            adapts_wrapper: true,
            gguf_architecture: "gemma3",
            gguf_names: &[
                ("post_attention_layernorm", "post_attention_norm"),
                ("pre_feedforward_layernorm", "ffn_norm"),
                ("post_feedforward_layernorm", "post_ffw_norm"),
            ],
            ..Family::new("gemma3_text", "Gemma3ForCausalLM")
        }
    }

    fn build(&self, m: &mut Module) {
        let (gemma, Llama { layers, norm_eps, .. }, width) = (&self.gemma, &self.gemma.llama, m.sizes.width);
        let norm = |m: &mut Module, module, x| m.offset_norm(module, x, width, *norm_eps);
        let x = gemma.embed(m);
        let x = m.layers("layers", layers.len(), x, |m, index, x| {
            let (layer, (spec, rotary)) = (layers[index], gemma.attention(index, (self.query_scalar as f32).sqrt().recip()));
            let h = norm(m, "input_layernorm", x);
            let [q, k, v] = qkv(m, layer, h, Module::linear);
            let q = m.offset_norm("self_attn.q_norm", q, layer.heads.size, *norm_eps);
            // GGUF has no key for the scalar, so the queries make up for one that differs from the one that it implies.
            let times = (gemma.implied_scalar(width) as f32 / self.query_scalar as f32).sqrt();
            m.gguf_values("self_attn.q_norm", GgufValues::PlusOne { times });
            let k = m.offset_norm("self_attn.k_norm", k, layer.heads.size, *norm_eps);
            let (q, k) = m.rope(q, k, rotary);
            let h = m.attention_with(q, k, v, spec);
            let h = m.linear("self_attn.o_proj", h, width);
            let h = norm(m, "post_attention_layernorm", h);
            let x = m.add(x, h);

            let h = norm(m, "pre_feedforward_layernorm", x);
            let h = m.gated_mlp("mlp", h, layer.ffn, Activation::Gelu);
            let h = norm(m, "post_feedforward_layernorm", h);
            m.add(x, h)
        });
        let x = m.select_rows(x);
        let x = norm(m, "norm", x);
        gemma.lm_head(m, x);
    }

    fn from_json(json: &Json) -> Result<(Sizes, Self)> {
        json.refuse(&["use_bidirectional_attention", "attn_logit_softcapping"])?;
        let defaults =
            json!({"vocab_size": 262_208, "num_hidden_layers": 26, "sliding_window": 4096, "query_pre_attn_scalar": 256});
        let json = json.with_defaults(defaults);
        let (sizes, gemma) = Gemma::from_json(&json)?;
        Ok((sizes, Self { gemma, query_scalar: json.size("query_pre_attn_scalar")? }))
    }

    fn to_json(&self, sizes: Sizes) -> Result<Json> {
        // Version 4 of transformers reads only the older keys of RoPE.
        let keys =
            json!({"query_pre_attn_scalar": self.query_scalar, "rope_local_base_freq": real(self.gemma.sliding_rotary.theta)});
        Ok(self.gemma.to_json(sizes, &self.gemma.llama)?.with(Some(self.gemma.llama.rotary.to_json()?)).with_defaults(keys))
    }

    fn from_gguf(gguf: &mut GgufReader) -> Result<Self> {
        let gemma = Gemma::from_gguf(gguf)?;
        Ok(Self { query_scalar: gemma.implied_scalar(gguf.width), gemma })
    }

    fn to_gguf(&self, gguf: &mut GgufWriter) -> Result<()> {
        let slides = &self.gemma.slides;
        // llama.cpp takes this family's pattern as a period.
        match (1..=slides.len() + 1).find(|&period| periodic(slides.len(), period) == *slides) {
            Some(period) => gguf.size(SLIDING_PATTERN, period),
            None => gguf.key(SLIDING_PATTERN, slides.clone()),
        }
        self.gemma.to_gguf(gguf, &self.gemma.llama)
    }
}

/// For each of `count` layers, whether it slides, if the last of every `period` does not.
fn periodic(count: usize, period: usize) -> Vec<bool> {
    (1..=count).map(|number| !number.is_multiple_of(period)).collect()
}

impl Gemma {
    pub fn embed(&self, m: &mut Module) -> Value {
        let (x, width) = (m.embed_tokens("embed_tokens"), m.sizes.width);
        m.scale(x, (width as f32).sqrt())
    }

    /// A layer's attention and its RoPE.
    pub fn attention(&self, index: usize, scale: f32) -> (AttentionSpec, &Rotary) {
        let window = NonZeroUsize::new(self.window).filter(|_| self.slides[index]);
        let spec = AttentionSpec { window, scale, ..AttentionSpec::new(self.llama.layers[index].heads) };
        (spec, if self.slides[index] { &self.sliding_rotary } else { &self.llama.rotary })
    }

    pub fn lm_head(&self, m: &mut Module, x: Value) {
        m.lm_head(x);
        if let Some(cap) = self.soft_cap {
            let logits = m.logits();
            m.soft_cap(logits, cap);
        }
    }

    /// The `query_pre_attn_scalar` that llama.cpp takes for Gemma 3. It knows the 27B by its layers.
    fn implied_scalar(&self, width: usize) -> usize {
        let heads = self.llama.layers[0].heads;
        if self.llama.layers.len() == 62 { (width / heads.query).max(1) } else { heads.size }
    }

    pub fn from_json(json: &Json) -> Result<(Sizes, Self)> {
        json.allow("hidden_activation", &["gelu_pytorch_tanh"])?;
        let json = json.with_defaults(json!({
            "hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
            "max_position_embeddings": 131_072, "rope_theta": 1e6, "tie_word_embeddings": true,
        }));
        let (sizes, llama) = Llama::read(&json, |json, size| match Rotary::of_kind(json, "full_attention", size)? {
            Some(rotary) => Ok(rotary),
            None => Rotary::from_json(json, size),
        })?;
        let (count, size) = (llama.layers.len(), llama.rotary.head_size());
        let slides = match LayerType::read(&json, count, &[LayerType::SlidingAttention, LayerType::FullAttention])? {
            Some(types) => types.into_iter().map(|kind| kind == LayerType::SlidingAttention).collect(),
            None => periodic(count, json.optional_size("sliding_window_pattern")?.unwrap_or(PERIOD)),
        };
        let theta = json.positive("rope_local_base_freq")?.unwrap_or(SLIDING_THETA);
        let local = json.clone().with(Some(json!({"rope_theta": theta}).into()));
        let sliding_rotary = Rotary::of_kind(&local, "sliding_attention", size)?.map_or_else(|| Rotary::new(size, theta), Ok)?;
        let window = if slides.contains(&true) { json.size("sliding_window")? } else { sizes.context };
        Ok((sizes, Self { llama, slides, window, sliding_rotary, soft_cap: json.positive(SOFT_CAP)? }))
    }

    /// `llama` has the sizes that the keys for all layers are to state.
    pub fn to_json(&self, sizes: Sizes, llama: &Llama) -> Result<Json> {
        let kind = |&slides: &bool| if slides { LayerType::SlidingAttention } else { LayerType::FullAttention };
        let (full, sliding) = (self.llama.rotary.parameters()?, self.sliding_rotary.parameters()?);
        Ok(llama.sizes_json(sizes)?.with_defaults(json!({
            "hidden_activation": "gelu_pytorch_tanh",
            "layer_types": Vec::from_iter(self.slides.iter().map(kind)),
            "sliding_window": self.window,
            "rope_parameters": {"full_attention": full, "sliding_attention": sliding},
            SOFT_CAP: self.soft_cap.map(real),
        })))
    }

    pub fn from_gguf(gguf: &mut GgufReader) -> Result<Self> {
        let (mut llama, key) = (Llama::from_gguf(gguf)?, |name| gguf.family.gguf_key(name));
        let (keys, count, pattern) = (&*gguf.keys, llama.layers.len(), key(SLIDING_PATTERN));
        let slides = match keys.0.get(&pattern) {
            _ if !keys.is_set(&key(SLIDING_WINDOW)) => vec![false; count],
            Some(list) if list.is_array() => keys.per_layer(&pattern, count)?,
            _ => periodic(count, keys.optional_size(&pattern)?.unwrap_or(PERIOD)),
        };
        let size = keys.optional_size(&key("attention.key_length_swa"))?.unwrap_or(llama.rotary.head_size());
        keys.allow(&key("attention.value_length_swa"), &[size])?;
        let context = keys.size(&key("context_length"))?;
        for (layer, _) in llama.layers.iter_mut().zip(&slides).filter(|(_, slides)| **slides) {
            layer.heads.size = size;
            layer.checked()?;
        }
        let window = if slides.contains(&true) { gguf.take_size(SLIDING_WINDOW)? } else { context };
        let soft_cap = gguf.take::<f32>(SOFT_CAP)?.filter(|&cap| cap != 0.0);
        ensure!(soft_cap.is_none_or(|cap| cap > 0.0), "`{SOFT_CAP}` must be above 0");
        for name in [SLIDING_PATTERN, SLIDING_WINDOW] {
            gguf.take::<serde_json::Value>(name)?;
        }
        Ok(Self { llama, slides, window, sliding_rotary: gguf.sliding_rotary(size, SLIDING_THETA)?, soft_cap })
    }

    /// All keys but the pattern. `llama` has the head size of the layers with no window.
    pub fn to_gguf(&self, gguf: &mut GgufWriter, llama: &Llama) -> Result<()> {
        gguf.size(SLIDING_WINDOW, self.window);
        self.soft_cap.into_iter().for_each(|cap| gguf.key(SOFT_CAP, cap));
        gguf.sliding_rotary(&self.sliding_rotary)?;
        llama.to_gguf(gguf)
    }
}
