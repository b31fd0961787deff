//! Llama: RMS norms, rotary positions, grouped heads and a gated feed-forward network. SmolLM2 and llama2.c's models are Llamas.
//!
//! Several families differ from it only in their attention, and wrap it.

use crate::{
    format::json::{Json, real},
    graph::{Activation, Heads, Pairing, Value},
    model::architecture::{Architecture, Family, GgufReader, GgufWriter, Layer, Module, RMS_NORM_EPS, Rotary, Sizes, head_size},
};
use anyhow::{Result, bail};
use serde_json::json;

#[derive(Clone, Debug, PartialEq)]
pub struct Llama {
    /// Only a GGUF file can give them different sizes.
    pub layers: Vec<Layer>,
    pub norm_eps: f32,
    pub rotary: Rotary,
}

impl Llama {
    /// Builds the model around `attention`, which gets a layer's index, its sizes and its normed input, and mixes the heads.
    pub fn build_with(&self, m: &mut Module, attention: impl Fn(&mut Module, usize, Layer, Value) -> Value) {
        self.build_with_ffn(m, attention, |m, layer, x| m.gated_mlp("mlp", x, layer.ffn, Activation::Silu));
    }

    /// As [`Self::build_with`], with another feed-forward network.
    pub fn build_with_ffn(
        &self,
        m: &mut Module,
        attention: impl Fn(&mut Module, usize, Layer, Value) -> Value,
        ffn: impl Fn(&mut Module, Layer, Value) -> Value,
    ) {
        let width = m.sizes.width;
        let x = m.embed_tokens("embed_tokens");
        let x = m.layers("layers", self.layers.len(), x, |m, index, x| {
            let layer = self.layers[index];
            let h = m.rms_norm("input_layernorm", x, self.norm_eps);
            let h = attention(m, index, layer, h); // [rows, heads.query * heads.size]
            let h = m.linear("self_attn.o_proj", h, width);
            let x = m.add(x, h);

            let h = m.rms_norm("post_attention_layernorm", x, self.norm_eps);
            let h = ffn(m, layer, h);
            m.add(x, h)
        });
        let x = m.select_rows(x);
        let x = m.rms_norm("norm", x, self.norm_eps);
        m.lm_head(x);
    }

    /// Reads the keys that other families spell alike. The caller checks the activation and the types of the layers.
    pub fn read(json: &Json, rotary: impl Fn(&Json, usize) -> Result<Rotary>) -> Result<(Sizes, Self)> {
        json.refuse(&["attention_bias", "mlp_bias", "rope_interleaved"])?;
        let (width, query) = (json.size("hidden_size")?, json.size("num_attention_heads")?);
        let heads = Heads {
            query,
            kv: json.optional_size("num_key_value_heads")?.unwrap_or(query),
            size: json.optional_size("head_dim")?.map_or_else(|| head_size(width, query), Ok)?,
        };
        let (vocab, context) = (json.size("vocab_size")?, json.size("max_position_embeddings")?);
        let llama = Self {
            layers: Layer { heads, ffn: json.size("intermediate_size")? }.repeat(json.size("num_hidden_layers")?)?,
            norm_eps: json.positive("rms_norm_eps")?.unwrap_or(1e-6),
            rotary: rotary(json, heads.size)?,
        };
        Ok((Sizes { vocab, context, width, tied: json.get("tie_word_embeddings")?.unwrap_or(false) }, llama))
    }

    /// As [`Self::read`], for a GGUF file.
    pub fn read_gguf<'a>(gguf: &mut GgufReader<'a>, rotary: fn(&mut GgufReader<'a>, usize) -> Result<Rotary>) -> Result<Self> {
        let layers = gguf.layers()?;
        Ok(Self { rotary: rotary(gguf, layers[0].heads.size)?, norm_eps: gguf.positive(RMS_NORM_EPS)?, layers })
    }

    /// The keys that [`Self::read`] reads, without RoPE's.
    pub fn sizes_json(&self, sizes: Sizes) -> Result<Json> {
        let Layer { heads, ffn } = Layer::uniform(&self.layers)?;
        Ok(Json::from(json!({
            "hidden_size": sizes.width,
            "num_hidden_layers": self.layers.len(),
            "num_attention_heads": heads.query,
            "num_key_value_heads": heads.kv,
            "head_dim": heads.size,
            "intermediate_size": ffn,
            "max_position_embeddings": sizes.context,
            "rms_norm_eps": real(self.norm_eps),
            "tie_word_embeddings": sizes.tied,
        })))
    }
}

/// The queries, keys and values of `x`, each made by `linear`.
pub fn qkv(m: &mut Module, layer: Layer, x: Value, linear: fn(&mut Module, &str, Value, usize) -> Value) -> [Value; 3] {
    let [q, k, v] = layer.qkv_widths();
    [linear(m, "self_attn.q_proj", x, q), linear(m, "self_attn.k_proj", x, k), linear(m, "self_attn.v_proj", x, v)]
}

impl Architecture for Llama {
    fn family() -> Family {
        Family { gguf_pairing: Pairing::Interleaved, ..Family::new("llama", "LlamaForCausalLM") }
    }

    fn build(&self, m: &mut Module) {
        self.build_with(m, |m, _, layer, x| {
            let [q, k, v] = qkv(m, layer, x, Module::linear);
            let (q, k) = m.rope(q, k, &self.rotary);
            m.attention(q, k, v, layer.heads)
        });
    }

    fn from_json(json: &Json) -> Result<(Sizes, Self)> {
        json.allow("hidden_act", &["silu", "swish"])?;
        json.refuse(&["use_sliding_window"])?;
        let kinds: Vec<String> = json.get("layer_types")?.unwrap_or_default();
        if let Some(kind) = kinds.iter().find(|kind| *kind != "full_attention") {
            bail!("`layer_types` has `{kind}`, which is not supported");
        }
        Self::read(json, Rotary::from_json)
    }

    fn to_json(&self, sizes: Sizes) -> Result<Json> {
        Ok(self.sizes_json(sizes)?.with(Some(self.rotary.to_json()?)).with_defaults(json!({"hidden_act": "silu"})))
    }

    fn from_gguf(gguf: &mut GgufReader) -> Result<Self> {
        Self::read_gguf(gguf, GgufReader::rotary)
    }

    fn to_gguf(&self, gguf: &mut GgufWriter) -> Result<()> {
        gguf.layers(&self.layers);
        gguf.key(RMS_NORM_EPS, self.norm_eps);
        gguf.rotary(&self.rotary)
    }
}
