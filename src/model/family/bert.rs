//! BERT, for embeddings: an encoder with learned positions, whose layer norms follow each sum.

use crate::{
    format::json::{Json, real},
    graph::{Activation, AttentionSpec, Heads, Pooling},
    model::architecture::{Architecture, Family, GgufReader, GgufWriter, Layer, Module, Sizes, head_size},
};
use anyhow::{Result, bail};
use serde_json::json;

const NO_GGUF: &str = "a BERT model in GGUF is not supported; use its Hugging Face folder";

#[derive(Debug, PartialEq)]
pub struct Bert {
    layers: Vec<Layer>,
    token_types: usize,
    norm_eps: f32,
}

impl Architecture for Bert {
    fn family() -> Family {
        Family {
            is_encoder: true,
            prefix: "bert.",
            aliases: &[("LayerNorm.gamma", "LayerNorm.weight"), ("LayerNorm.beta", "LayerNorm.bias")],
            // The pooler and the heads of pretraining play no part in an embedding.
            buffers: &[
                ".position_ids",
                "pooler.dense.weight",
                "pooler.dense.bias",
                "cls.predictions.bias",
                "cls.predictions.decoder.weight",
                "cls.predictions.decoder.bias",
                "cls.predictions.transform.dense.weight",
                "cls.predictions.transform.dense.bias",
                "cls.predictions.transform.LayerNorm.weight",
                "cls.predictions.transform.LayerNorm.bias",
                "cls.predictions.transform.LayerNorm.gamma",
                "cls.predictions.transform.LayerNorm.beta",
                "cls.seq_relationship.weight",
                "cls.seq_relationship.bias",
            ],
            gguf_names: &[
                ("embeddings.word_embeddings", "token_embd"),
                ("embeddings.token_type_embeddings", "token_types"),
                ("embeddings.position_embeddings", "position_embd"),
                ("embeddings.LayerNorm", "token_embd_norm"),
                ("attention.self.query", "attn_q"),
                ("attention.self.key", "attn_k"),
                ("attention.self.value", "attn_v"),
                ("attention.output.dense", "attn_output"),
                ("attention.output.LayerNorm", "attn_output_norm"),
                ("intermediate.dense", "ffn_up"),
                ("output.dense", "ffn_down"),
                ("output.LayerNorm", "layer_output_norm"),
            ],
            ..Family::new("bert", "BertModel")
        }
    }

    fn build(&self, m: &mut Module) {
        let width = m.sizes.width;
        let token = m.embed_tokens("embeddings.word_embeddings");
        let kind = m.embed_token_types("embeddings.token_type_embeddings", self.token_types);
        let x = m.add(token, kind);
        let position = m.embed_positions("embeddings.position_embeddings");
        let x = m.add(x, position);
        let x = m.layer_norm("embeddings.LayerNorm", x, self.norm_eps);
        let x = m.layers("encoder.layer", self.layers.len(), x, |m, index, x| {
            let Layer { heads, ffn } = self.layers[index];
            let [q, k, v] = ["query", "key", "value"].map(|name| m.linear_with_bias(&format!("attention.self.{name}"), x, width));
            let h = m.attention_with(q, k, v, AttentionSpec { causal: false, ..AttentionSpec::new(heads) });
            let h = m.linear_with_bias("attention.output.dense", h, width);
            let x = m.add(x, h);
            let x = m.layer_norm("attention.output.LayerNorm", x, self.norm_eps);

            let h = m.linear_with_bias("intermediate.dense", x, ffn);
            let h = m.activate(h, Activation::GeluErf);
            let h = m.linear_with_bias("output.dense", h, width);
            let x = m.add(x, h);
            m.layer_norm("output.LayerNorm", x, self.norm_eps)
        });
        m.pool(x, Pooling::Mean);
    }

    fn from_json(json: &Json) -> Result<(Sizes, Self)> {
        json.allow("hidden_act", &["gelu"])?;
        json.allow("position_embedding_type", &["absolute"])?;
        json.refuse(&["is_decoder", "add_cross_attention"])?;
        let (vocab, context, width) =
            (json.size("vocab_size")?, json.size("max_position_embeddings")?, json.size("hidden_size")?);
        let count = json.size("num_attention_heads")?;
        let heads = Heads { query: count, kv: count, size: head_size(width, count)? };
        let bert = Self {
            layers: Layer { heads, ffn: json.size("intermediate_size")? }.repeat(json.size("num_hidden_layers")?)?,
            token_types: json.optional_size("type_vocab_size")?.unwrap_or(2),
            norm_eps: json.positive("layer_norm_eps")?.unwrap_or(1e-12),
        };
        Ok((Sizes { vocab, context, width, tied: true }, bert))
    }

    fn to_json(&self, sizes: Sizes) -> Result<Json> {
        let Layer { heads, ffn } = Layer::uniform(&self.layers)?;
        Ok(Json::from(json!({
            "hidden_size": sizes.width,
            "num_hidden_layers": self.layers.len(),
            "num_attention_heads": heads.query,
            "intermediate_size": ffn,
            "max_position_embeddings": sizes.context,
            "type_vocab_size": self.token_types,
            "hidden_act": "gelu",
            "layer_norm_eps": real(self.norm_eps),
        })))
    }

    fn from_gguf(_: &mut GgufReader) -> Result<Self> {
        bail!(NO_GGUF)
    }

    fn to_gguf(&self, _: &mut GgufWriter) -> Result<()> {
        bail!(NO_GGUF)
    }
}
