//! Ministral 3 and Devstral 2: Mistral with YaRN, and with queries that grow with their position. [`Rotary`] has both.
//!
//! [`Rotary`]: crate::model::architecture::Rotary

use super::mistral::Mistral;
use crate::{
    format::json::Json,
    model::architecture::{Architecture, Family, GgufReader, GgufWriter, Module, Sizes},
};
use anyhow::Result;
use serde_json::json;

#[derive(Debug, PartialEq)]
pub struct Ministral3(Mistral);

impl Architecture for Ministral3 {
    fn family() -> Family {
        let (model_type, class) = ("ministral3", "Ministral3ForCausalLM");
        Family { model_type, class, gguf_architecture: "mistral3", gguf_marker: None, ..Mistral::family() }
    }

    fn build(&self, m: &mut Module) {
        self.0.build(m);
    }

    fn from_json(json: &Json) -> Result<(Sizes, Self)> {
        let yarn = json!({
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16_384, "mscale": 1,
            "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
        });
        let mut json = json.with_defaults(json!({"head_dim": 128, "rms_norm_eps": 1e-5, "sliding_window": null}));
        if !json.is_set("rope_parameters") && !json.is_set("rope_scaling") {
            json.0.insert("rope_parameters".into(), yarn);
        }
        Mistral::from_json(&json).map(|(sizes, mistral)| (sizes, Self(mistral)))
    }

    fn to_json(&self, sizes: Sizes) -> Result<Json> {
        // transformers reads these two whatever the scaling is.
        let unscaled = json!({"llama_4_scaling_beta": 0, "original_max_position_embeddings": sizes.context});
        let rope = Json::from(self.0.llama.rotary.parameters()?).with_defaults(unscaled);
        let keys = json!({"hidden_act": "silu", "rope_parameters": rope, "sliding_window": self.0.window});
        Ok(self.0.llama.sizes_json(sizes)?.with_defaults(keys))
    }

    fn from_gguf(gguf: &mut GgufReader) -> Result<Self> {
        Mistral::from_gguf(gguf).map(Self)
    }

    fn to_gguf(&self, gguf: &mut GgufWriter) -> Result<()> {
        self.0.to_gguf(gguf)
    }
}
