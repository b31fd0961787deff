//! GPT-2: learned positions, layer norms, GELU, and a bias on every linear layer but the head.

use crate::{
    format::json::{Json, real},
    graph::{Activation, Heads},
    model::architecture::{Architecture, Family, GgufReader, GgufWriter, LAYER_NORM_EPS, Layer, Module, Param, Sizes, head_size},
};
use anyhow::{Result, ensure};
use serde_json::json;

#[derive(Debug, PartialEq)]
pub struct Gpt2 {
    pub layers: Vec<Layer>,
    norm_eps: f32,
}

impl Gpt2 {
    /// A model with these sizes, and otherwise as OpenAI's are. By default `ffn` is four times the width.
    pub fn new(width: usize, heads: usize, ffn: Option<usize>, layers: usize) -> Result<Self> {
        let heads = Heads { query: heads, kv: heads, size: head_size(width, heads)? };
        Ok(Self { layers: Layer { heads, ffn: ffn.unwrap_or(4 * width) }.repeat(layers)?, norm_eps: 1e-5 })
    }
}

impl Architecture for Gpt2 {
    fn family() -> Family {
        Family {
            prefix: "transformer.",
            transposed: true,
            buffers: &[".attn.bias", ".attn.masked_bias"],
            gguf_names: &[
                ("wte", "token_embd"),
                ("wpe", "position_embd"),
                ("ln_1", "attn_norm"),
                ("attn.c_attn", "attn_qkv"),
                ("attn.c_proj", "attn_output"),
                ("ln_2", "ffn_norm"),
                ("mlp.c_fc", "ffn_up"),
                ("mlp.c_proj", "ffn_down"),
                ("ln_f", "output_norm"),
            ],
            ..Family::new("gpt2", "GPT2LMHeadModel")
        }
    }

    fn build(&self, m: &mut Module) {
        let width = m.sizes.width;
        let (token, position) = (m.embed_tokens("wte"), m.embed_positions("wpe"));
        let x = m.add(token, position);
        let x = m.layers("h", self.layers.len(), x, |m, index, x| {
            let Layer { heads, ffn } = self.layers[index];
            let h = m.layer_norm("ln_1", x, self.norm_eps);
            let [q, k, v] = m.fused_linear("attn.c_attn", h, [width; 3], true);
            let h = m.attention(q, k, v, heads);
            let h = m.linear_with_bias("attn.c_proj", h, width);
            let x = m.add(x, h);

            let h = m.layer_norm("ln_2", x, self.norm_eps);
            let h = m.linear_with_bias("mlp.c_fc", h, ffn);
            let h = m.activate(h, Activation::Gelu);
            let h = m.linear_with_bias("mlp.c_proj", h, width);
            m.add(x, h)
        });
        let x = m.select_rows(x);
        let x = m.layer_norm("ln_f", x, self.norm_eps);
        m.lm_head(x);
    }

    fn sort(&self, layout: &mut [Param]) {
        layout.chunk_by_mut(|a, b| a.layer == b.layer).for_each(|layer| layer.sort_by_key(|param| !param.kind.ends_with("norm")));
    }

    fn from_json(json: &Json) -> Result<(Sizes, Self)> {
        json.allow("activation_function", &["gelu_new", "gelu_pytorch_tanh", "gelu_fast"])?;
        json.allow("scale_attn_weights", &[true])?;
        json.refuse(&["scale_attn_by_inverse_layer_idx", "add_cross_attention"])?;
        let (vocab, context, width) = (json.size("vocab_size")?, json.size("n_positions")?, json.size("n_embd")?);
        let mut gpt2 = Self::new(width, json.size("n_head")?, json.optional_size("n_inner")?, json.size("n_layer")?)?;
        gpt2.norm_eps = json.positive("layer_norm_epsilon")?.unwrap_or(gpt2.norm_eps);
        Ok((Sizes { vocab, context, width, tied: json.get("tie_word_embeddings")?.unwrap_or(true) }, gpt2))
    }

    fn to_json(&self, sizes: Sizes) -> Result<Json> {
        let Layer { heads, ffn } = Layer::uniform(&self.layers)?;
        Ok(Json::from(json!({
            "n_embd": sizes.width,
            "n_layer": self.layers.len(),
            "n_head": heads.query,
            "n_inner": ffn,
            "n_positions": sizes.context,
            "activation_function": "gelu_new",
            "layer_norm_epsilon": real(self.norm_eps),
            "tie_word_embeddings": sizes.tied,
        })))
    }

    fn from_gguf(gguf: &mut GgufReader) -> Result<Self> {
        let layers = gguf.layers()?;
        ensure!(layers.iter().all(|layer| layer.qkv_widths() == [gguf.width; 3]), "GPT-2's heads must fill its width");
        Ok(Self { layers, norm_eps: gguf.positive(LAYER_NORM_EPS)? })
    }

    fn to_gguf(&self, gguf: &mut GgufWriter) -> Result<()> {
        gguf.layers(&self.layers);
        gguf.key(LAYER_NORM_EPS, self.norm_eps);
        Ok(())
    }
}
