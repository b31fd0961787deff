//! LFM2 and LFM2.5: most layers have a short gated convolution in place of attention.

use super::llama::{Llama, qkv};
use crate::{
    format::json::{Json, MAX_SIZE, real},
    graph::{Activation, ConvKind, Heads, Value},
    model::architecture::{Architecture, Family, GgufReader, GgufWriter, Layer, LayerType, Module, Rotary, Sizes, conv_taps},
};
use anyhow::{Result, ensure};
use serde_json::json;

const TAPS: &str = "shortconv.l_cache";

/// GGUF's names. LFM3 shares those from the second on.
pub const GGUF_NAMES: &[(&str, &str)] = &[
    ("embedding_norm", "token_embd_norm"),
    ("embedding_norm", "output_norm"),
    ("operator_norm", "attn_norm"),
    ("post_operator_norm", "post_attention_norm"),
    ("conv.in_proj", "shortconv.in_proj"),
    ("conv.conv", "shortconv.conv"),
    ("conv.out_proj", "shortconv.out_proj"),
    ("self_attn.q_layernorm", "attn_q_norm"),
    ("self_attn.k_layernorm", "attn_k_norm"),
    ("self_attn.g_proj", "attn_gate"),
    ("self_attn.out_proj", "attn_output"),
    ("ffn_norm", "ffn_norm"),
    ("post_ffn_norm", "post_ffw_norm"),
    ("feed_forward.w1", "ffn_gate"),
    ("feed_forward.w3", "ffn_up"),
    ("feed_forward.w2", "ffn_down"),
];

#[derive(Debug, PartialEq)]
pub struct Lfm2 {
    /// A convolution's layer has the heads of the others, and does not use them.
    pub llama: Llama,
    pub kinds: Vec<LayerType>,
    /// The convolutions' kernel size.
    pub taps: usize,
}

impl Lfm2 {
    /// Builds the model around `attention`, which gets a layer's index and its normed input. With `sandwich`, each branch's
    /// output is normed too.
    pub fn build_with(&self, m: &mut Module, sandwich: bool, attention: impl Fn(&mut Module, usize, Value) -> Value) {
        let (width, eps) = (m.sizes.width, self.llama.norm_eps);
        let post_norm = |m: &mut Module, module, h| if sandwich { m.rms_norm(module, h, eps) } else { h };
        let x = m.embed_tokens("embed_tokens");
        let x = m.layers("layers", self.kinds.len(), x, |m, index, x| {
            let h = m.rms_norm("operator_norm", x, eps);
            let h = if self.kinds[index] == LayerType::Conv { self.short_conv(m, h) } else { attention(m, index, h) };
            let h = post_norm(m, "post_operator_norm", h);
            let x = m.add(x, h);

            let h = m.rms_norm("ffn_norm", x, eps);
            let gate = m.linear("feed_forward.w1", h, self.llama.layers[index].ffn);
            let up = m.linear("feed_forward.w3", h, self.llama.layers[index].ffn);
            let h = m.gated(gate, up, Activation::Silu);
            let h = m.linear("feed_forward.w2", h, width);
            let h = post_norm(m, "post_ffn_norm", h);
            m.add(x, h)
        });
        let x = m.select_rows(x);
        let x = m.rms_norm("embedding_norm", x, eps);
        m.lm_head(x);
    }

    fn short_conv(&self, m: &mut Module, x: Value) -> Value {
        let width = m.sizes.width;
        let h = m.linear("conv.in_proj", x, 3 * width);
        let [kernel] = m.kernel("conv.conv", [width], self.taps);
        let h = m.causal_conv(h, kernel, ConvKind::Gated);
        m.linear("conv.out_proj", h, width)
    }

    /// Reads the keys that LFM3 shares. `default_kind` gives a layer's type where `layer_types` is missing.
    pub fn read(
        json: &Json,
        allowed: &[LayerType],
        default_kind: impl Fn(usize) -> LayerType,
        rotary: impl Fn(&Json, usize) -> Result<Rotary>,
    ) -> Result<(Sizes, Self)> {
        json.refuse(&["conv_bias"])?;
        json.allow("block_use_swiglu", &[true])?;
        let json = json.with_defaults(json!({"max_position_embeddings": 128_000, "tie_word_embeddings": true}));
        let (sizes, llama) = Llama::read(&json, rotary)?;
        let kinds = LayerType::read(&json, llama.layers.len(), allowed)?;
        let kinds = kinds.unwrap_or_else(|| (0..llama.layers.len()).map(default_kind).collect());
        let llama = Llama { norm_eps: json.positive("norm_eps")?.unwrap_or(1e-5), ..llama };
        Ok((sizes, Self { llama, kinds, taps: conv_taps(&json, "conv_L_cache")? }))
    }

    /// The keys that [`Self::read`] reads, without RoPE's.
    pub fn shared_json(&self, sizes: Sizes) -> Result<Json> {
        let mut json = self.llama.sizes_json(sizes)?;
        json.0.remove("rms_norm_eps");
        // Without this key, transformers assumes a published model's id, and fails on a smaller vocabulary.
        json.0.insert("pad_token_id".into(), ().into());
        let keys = json!({
            "norm_eps": real(self.llama.norm_eps),
            "layer_types": self.kinds,
            "conv_L_cache": self.taps,
            "conv_bias": false,
        });
        Ok(json.with(Some(keys.into())))
    }
}

impl Architecture for Lfm2 {
    fn family() -> Family {
        Family { is_hybrid: true, gguf_names: GGUF_NAMES, ..Family::new("lfm2", "Lfm2ForCausalLM") }
    }

    fn build(&self, m: &mut Module) {
        self.build_with(m, false, |m, index, x| {
            let (layer, eps) = (self.llama.layers[index], self.llama.norm_eps);
            let [q, k, v] = qkv(m, layer, x, Module::linear);
            let q = m.head_norm("self_attn.q_layernorm", q, layer.heads.size, eps);
            let k = m.head_norm("self_attn.k_layernorm", k, layer.heads.size, eps);
            let (q, k) = m.rope(q, k, &self.llama.rotary);
            let h = m.attention(q, k, v, layer.heads);
            m.linear("self_attn.out_proj", h, m.sizes.width)
        });
    }

    fn from_json(json: &Json) -> Result<(Sizes, Self)> {
        let json = json.with_defaults(json!({
            "num_key_value_heads": 8, "rope_theta": 1e6, "conv_L_cache": 3, "intermediate_size": 12_288,
            "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256,
        }));
        let renamed = json!({"intermediate_size": ffn(&json)?, "tie_word_embeddings": json.get::<bool>("tie_embedding")?});
        let attending: Option<Vec<usize>> = json.get("full_attn_idxs")?;
        let kind = |index| match attending.as_ref().is_none_or(|attending| attending.contains(&index)) {
            true => LayerType::FullAttention,
            false => LayerType::Conv,
        };
        Self::read(&json.with(Some(renamed.into())), &[LayerType::Conv, LayerType::FullAttention], kind, Rotary::from_json)
    }

    fn to_json(&self, sizes: Sizes) -> Result<Json> {
        // The published files have all four keys, so readers may expect them.
        let keys = json!({
            "block_ff_dim": self.llama.layers[0].ffn,
            "block_auto_adjust_ff_dim": false,
            "block_ffn_dim_multiplier": 1.0,
            "block_multiple_of": 1,
        });
        Ok(self.shared_json(sizes)?.with(Some(keys.into())).with(Some(self.llama.rotary.to_json()?)))
    }

    fn from_gguf(gguf: &mut GgufReader) -> Result<Self> {
        let mut llama = Llama::from_gguf(gguf)?;
        let kind = |layer: &Layer| if layer.heads.kv == 0 { LayerType::Conv } else { LayerType::FullAttention };
        let kinds = llama.layers.iter().map(kind).collect();
        let kv = llama.layers.iter().fold(1, |kv, layer| layer.heads.kv.max(kv));
        llama.layers.iter_mut().filter(|layer| layer.heads.kv == 0).for_each(|layer| layer.heads.kv = kv);
        Ok(Self { llama, kinds, taps: conv_taps(gguf.keys, &gguf.family.gguf_key(TAPS))? })
    }

    fn to_gguf(&self, gguf: &mut GgufWriter) -> Result<()> {
        let marked = self.llama.layers.iter().zip(&self.kinds).map(|(&layer, &kind)| match kind {
            LayerType::Conv => Layer { heads: Heads { kv: 0, ..layer.heads }, ..layer },
            _ => layer,
        });
        gguf.size(TAPS, self.taps);
        Llama { layers: marked.collect(), ..self.llama.clone() }.to_gguf(gguf)
    }
}

/// The channels inside the feed-forward network.
fn ffn(json: &Json) -> Result<usize> {
    let stated = json.optional_size("block_ff_dim")?.map_or_else(|| json.size("intermediate_size"), Ok)?;
    if json.get("block_auto_adjust_ff_dim")? == Some(false) {
        return Ok(stated);
    }
    let Some(multiplier) = json.get::<f64>("block_ffn_dim_multiplier")? else { return Ok(2 * stated / 3) };
    let scaled = multiplier * (2 * stated / 3) as f64;
    ensure!(
        (1.0..=MAX_SIZE as f64).contains(&scaled),
        "`block_ffn_dim_multiplier` is {multiplier}, which leaves {scaled} channels in the feed-forward network"
    );
    Ok((scaled as usize).next_multiple_of(json.size("block_multiple_of")?))
}
