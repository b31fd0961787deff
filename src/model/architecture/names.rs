//! What Hugging Face folders and GGUF files call a family and its tensors.

use crate::graph::Pairing;

/// GGUF's name for each module that most families call as Llama does.
const GGUF_NAMES: &[(&str, &str)] = &[
    ("embed_tokens", "token_embd"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.o_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.router", "ffn_gate_inp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
];

/// How a Hugging Face folder stores a layer's experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpertLayout {
    /// Each expert is a module with three matrices.
    Separate,
    /// `gate_up_proj` is `[experts, 2 · ffn, width]` with the gate's rows first, and `down_proj` is `[experts, width, ffn]`.
    Stacked,
    /// Stacked as `[experts, in, out]`, with the outputs of gate and up alternating.
    Interleaved,
}

/// The names and conventions of a family's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Family {
    pub(crate) model_type: &'static str,
    /// The model's class in `transformers`.
    pub(crate) class: &'static str,
    /// Other values of `model_type` that mean the same model.
    pub(crate) synonyms: &'static [&'static str],
    /// The `model_type` of each multimodal model that holds this one as its `text_config`.
    pub(crate) wrappers: &'static [&'static str],
    /// Whether `transformers` runs text through the whole multimodal model, so that PEFT has its names for the modules.
    pub(crate) adapts_wrapper: bool,
    /// Whether some layers may have no attention, which GGUF marks with no key/value heads.
    pub(crate) is_hybrid: bool,
    /// Whether it has no head, and gives only embeddings.
    pub(crate) is_encoder: bool,
    /// Starts the Hugging Face name of every tensor but the head. Some files leave it out.
    pub(crate) prefix: &'static str,
    /// Whether a Hugging Face folder stores the layers' matrices as `[in, out]`.
    pub(crate) transposed: bool,
    pub(crate) experts: ExpertLayout,
    /// Other spellings of parts of a stored name, each with the family's own.
    pub(crate) aliases: &'static [(&'static str, &'static str)],
    /// The endings of the names of stored tensors that are not weights.
    pub(crate) buffers: &'static [&'static str],
    /// The value of `general.architecture`, which also starts the family's keys.
    pub(crate) gguf_architecture: &'static str,
    /// If another family has the same GGUF architecture, the key that only this family's files set.
    pub(crate) gguf_marker: Option<&'static str>,
    /// It is `Interleaved` where llama.cpp's converter reorders the rows of q and k.
    pub(crate) gguf_pairing: Pairing,
    /// GGUF's names for the modules that [`GGUF_NAMES`] lacks or has otherwise. A `+` joins two that the family fuses.
    /// That of a [vector](super::Module::vector) is its whole name.
    pub(crate) gguf_names: &'static [(&'static str, &'static str)],
}

impl Family {
    /// A family with the usual conventions, whose GGUF architecture is its `model_type`.
    pub(crate) fn new(model_type: &'static str, class: &'static str) -> Self {
        Self {
            model_type,
            class,
            synonyms: &[],
            wrappers: &[],
            adapts_wrapper: false,
            is_hybrid: false,
            is_encoder: false,
            prefix: "model.",
            transposed: false,
            experts: ExpertLayout::Stacked,
            aliases: &[],
            buffers: &[".rotary_emb.inv_freq"],
            gguf_architecture: model_type,
            gguf_marker: None,
            gguf_pairing: Pairing::HalfSplit,
            gguf_names: &[],
        }
    }

    /// The `model_type` in `config.json`.
    pub fn name(self) -> &'static str {
        self.model_type
    }

    /// The whole name of one of the family's GGUF keys.
    pub(crate) fn gguf_key(self, name: &str) -> String {
        format!("{}.{name}", self.gguf_architecture)
    }

    pub(super) fn gguf_name(self, module: &str) -> &'static str {
        let found = self.gguf_names.iter().chain(GGUF_NAMES).find(|names| names.0 == module);
        found.unwrap_or_else(|| panic!("`{module}` needs an entry in the `gguf_names` of {}", self.model_type)).1
    }
}
