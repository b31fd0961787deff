//! LFM3: LFM2 with sliding layers too, a gate on each head of attention, and a norm after each branch.

use super::{
    lfm2::{GGUF_NAMES, Lfm2},
    llama::qkv,
};
use crate::{
    format::json::Json,
    graph::{Activation, AttentionSpec},
    model::architecture::{
        Architecture, Family, GgufReader, GgufWriter,
        LayerType::{Conv, FullAttention, SlidingAttention},
        Module, Rotary, SLIDING_PATTERN, SLIDING_WINDOW, Sizes,
    },
};
use anyhow::{Context, Result};
use serde_json::json;
use std::num::NonZeroUsize;

const SLIDING_THETA: f32 = 1e4;

#[derive(Debug, PartialEq)]
pub struct Lfm3 {
    /// Its RoPE is that of the full layers.
    lfm2: Lfm2,
    /// `None` if no layer slides.
    sliding: Option<(NonZeroUsize, Rotary)>,
    sandwich_norm: bool,
    attention_gate: bool,
}

impl Architecture for Lfm3 {
    fn family() -> Family {
        // The published files say `gate_proj`, but PEFT knows only the name of the module in transformers.
        let (aliases, gguf_names) = (&[(".gate_proj.", ".g_proj.")], &GGUF_NAMES[1..]);
        Family { is_hybrid: true, aliases, gguf_names, ..Family::new("lfm3", "Lfm3ForCausalLM") }
    }

    fn build(&self, m: &mut Module) {
        let llama = &self.lfm2.llama;
        self.lfm2.build_with(m, self.sandwich_norm, |m, index, x| {
            let (layer, sliding) =
                (llama.layers[index], self.sliding.as_ref().filter(|_| self.lfm2.kinds[index] == SlidingAttention));
            let [q, k, v] = qkv(m, layer, x, Module::linear);
            let q = m.head_norm("self_attn.q_norm", q, layer.heads.size, llama.norm_eps);
            let k = m.head_norm("self_attn.k_norm", k, layer.heads.size, llama.norm_eps);
            let (q, k) = m.rope(q, k, sliding.map_or(&llama.rotary, |(_, rotary)| rotary));
            let window = sliding.map(|&(window, _)| window);
            let mut h = m.attention_with(q, k, v, AttentionSpec { window, ..AttentionSpec::new(layer.heads) });
            if self.attention_gate {
                let gate = m.linear("self_attn.g_proj", x, layer.heads.query);
                h = m.gated(gate, h, Activation::Sigmoid);
            }
            m.linear("self_attn.o_proj", h, m.sizes.width)
        });
    }

    fn from_json(json: &Json) -> Result<(Sizes, Self)> {
        let defaults = json!({
            "num_key_value_heads": 4, "head_dim": 128, "conv_L_cache": 7, "sliding_window": 256,
            "use_sandwich_norm": true, "use_attention_gate": true,
            "rope_parameters": {
                "sliding_attention": {"rope_theta": SLIDING_THETA},
                "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
            },
        });
        // transformers takes `rms_norm_eps` as another name for `norm_eps`.
        let eps = json!({"norm_eps": json.positive("rms_norm_eps")?});
        let json = json.with_defaults(defaults).with(Some(eps.into())).with_defaults(json!({"rope_theta": 1e6}));
        let rotary = |kind: &str, size| {
            Rotary::of_kind(&json, kind, size)?.with_context(|| format!("`rope_parameters` has no settings for `{kind}` layers"))
        };
        let kind = |index: usize| match index % 4 {
            2 => FullAttention,
            0 if index > 0 => SlidingAttention,
            _ => Conv,
        };
        let (sizes, lfm2) =
            Lfm2::read(&json, &[Conv, FullAttention, SlidingAttention], kind, |_, size| rotary("full_attention", size))?;
        let sliding = lfm2.kinds.contains(&SlidingAttention).then(|| {
            anyhow::Ok((json.size("sliding_window")?.try_into()?, rotary("sliding_attention", lfm2.llama.rotary.head_size())?))
        });
        let (sandwich_norm, attention_gate) = (json.require("use_sandwich_norm")?, json.require("use_attention_gate")?);
        Ok((sizes, Self { sliding: sliding.transpose()?, lfm2, sandwich_norm, attention_gate }))
    }

    fn to_json(&self, sizes: Sizes) -> Result<Json> {
        let full = &self.lfm2.llama.rotary;
        let sliding = self.sliding.as_ref().map_or(full, |(_, rotary)| rotary);
        let keys = json!({
            "rope_parameters": {"full_attention": full.parameters()?, "sliding_attention": sliding.parameters()?},
            "sliding_window": self.sliding.as_ref().map(|(window, _)| window),
            "use_sandwich_norm": self.sandwich_norm,
            "use_attention_gate": self.attention_gate,
        });
        Ok(self.lfm2.shared_json(sizes)?.with(Some(keys.into())))
    }

    fn from_gguf(gguf: &mut GgufReader) -> Result<Self> {
        let (mut lfm2, pattern) = (Lfm2::from_gguf(gguf)?, gguf.family.gguf_key(SLIDING_PATTERN));
        if gguf.keys.is_set(&gguf.family.gguf_key(SLIDING_WINDOW)) || gguf.keys.is_set(&pattern) {
            let slides: Vec<bool> = gguf.keys.per_layer(&pattern, lfm2.kinds.len())?;
            for (kind, _) in lfm2.kinds.iter_mut().zip(slides).filter(|(kind, slides)| *slides && **kind != Conv) {
                *kind = SlidingAttention;
            }
        }
        let sliding = lfm2.kinds.contains(&SlidingAttention).then(|| {
            anyhow::Ok((
                gguf.take_size(SLIDING_WINDOW)?.try_into()?,
                gguf.sliding_rotary(lfm2.llama.rotary.head_size(), SLIDING_THETA)?,
            ))
        });
        gguf.take::<usize>(SLIDING_WINDOW)?;
        gguf.keys.0.remove(&pattern);
        // No key states these two.
        let has = |kind: &str| gguf.tensors.keys().any(|name| name.contains(kind));
        Ok(Self {
            sliding: sliding.transpose()?,
            lfm2,
            sandwich_norm: has(".post_ffw_norm."),
            attention_gate: has(".attn_gate."),
        })
    }

    fn to_gguf(&self, gguf: &mut GgufWriter) -> Result<()> {
        if let Some((window, rotary)) = &self.sliding {
            gguf.size(SLIDING_WINDOW, window.get());
            gguf.key(SLIDING_PATTERN, Vec::from_iter(self.lfm2.kinds.iter().map(|&kind| kind == SlidingAttention)));
            gguf.sliding_rotary(rotary)?;
        }
        self.lfm2.to_gguf(gguf)
    }
}
