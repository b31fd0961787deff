//! `shape:NAME`: a published model's sizes with seeded random weights, for timing and checking with no download.

use super::{Checkpoint, Config, Param, Role};
use crate::{
    format::json::Json,
    graph::Pairing,
    tensor::{DType, Tensor},
    text::{Generation, TokenizerSource},
};
use anyhow::{Result, bail};
use serde_json::{Value, json};

pub(super) fn open(name: &str) -> Result<Checkpoint> {
    let shapes = shapes();
    let Some((shape, dtype, json)) = shapes.iter().find(|shape| shape.0.eq_ignore_ascii_case(name)).cloned() else {
        bail!("unknown shape `{name}`; choose from {}", shapes.map(|shape| shape.0).join(", "));
    };
    let mut config = Config::from_json(&json)?;
    // These are published as llama2.c's files.
    if shape.starts_with("stories") {
        config.pairing = Pairing::Interleaved;
    }
    let tensors = config.layout().into_iter().zip(0..).map(|(param, seed)| {
        let tensor = random(&param, seed).convert(dtype);
        (param.name, tensor)
    });
    Ok(Checkpoint {
        name: format!("shape:{name}"),
        format: "random weights".into(),
        tensors: tensors.collect(),
        config,
        generation: Generation { start_token: Some(b'\n'.into()), ..Generation::default() },
        tokenizer: Some(TokenizerSource::Bytes),
    })
}

/// Each name, with the type that its weights are published in and its `config.json`.
fn shapes() -> [(&'static str, DType, Json); 14] {
    let llama3 = json!({"rope_theta": 5e5, "rope_scaling": {
        "rope_type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192,
    }});
    let qwen = |model_type| json!({"model_type": model_type, "rope_theta": 1e6, "rms_norm_eps": 1e-6});
    let kv = [3, 3, 3, 3, 3, 4, 4, 4, 4, 4, 4, 4, 5, 5, 5, 5];
    let openelm = json!({
        "model_type": "openelm", "vocab_size": 32_000, "max_context_length": 2048, "model_dim": 1280, "num_transformer_layers": 16,
        "num_query_heads": kv.map(|kv| 4 * kv), "num_kv_heads": kv, "head_dim": 64, "ffn_multipliers": [0.5, 4.0],
        "normalize_qk_projections": true, "share_input_output_layers": true,
    });
    [
        ("gpt2-124m", DType::F32, gpt2(768, 12)),
        ("gpt2-355m", DType::F32, gpt2(1024, 24)),
        ("gpt2-774m", DType::F32, gpt2(1280, 36)),
        ("gpt2-1558m", DType::F32, gpt2(1600, 48)),
        ("smollm2-135m", DType::Bf16, llama([576, 1536, 30, 9, 3, 49_152, 8192], json!({"rope_theta": 1e5}))),
        ("llama3.2-1b", DType::Bf16, llama([2048, 8192, 16, 32, 8, 128_256, 131_072], llama3)),
        ("llama2-7b", DType::F16, llama([4096, 11_008, 32, 32, 32, 32_000, 4096], json!({"tie_word_embeddings": false}))),
        ("openelm-270m", DType::F32, openelm.into()),
        ("qwen2.5-0.5b", DType::Bf16, llama([896, 4864, 24, 14, 2, 151_936, 32_768], qwen("qwen2"))),
        ("qwen3-0.6b", DType::Bf16, llama([1024, 3072, 28, 16, 8, 151_936, 40_960], qwen("qwen3"))),
        ("stories260k", DType::F32, llama([64, 172, 5, 8, 4, 512, 512], json!({}))),
        ("stories15m", DType::F32, llama([288, 768, 6, 6, 6, 32_000, 256], json!({}))),
        ("stories42m", DType::F32, llama([512, 1376, 8, 8, 8, 32_000, 1024], json!({}))),
        ("stories110m", DType::F32, llama([768, 2048, 12, 12, 12, 32_000, 1024], json!({}))),
    ]
}

fn gpt2(width: usize, layers: usize) -> Json {
    Json::from(json!({
        "model_type": "gpt2", "vocab_size": 50_257, "n_positions": 1024, "n_embd": width, "n_head": width / 64, "n_layer": layers,
    }))
}

/// A tied Llama with the sizes in the order of llama2.c's header, and with other `keys` laid over those.
fn llama([width, ffn, layers, query, kv, vocab, context]: [usize; 7], keys: Value) -> Json {
    Json::from(keys).with_defaults(json!({
        "model_type": "llama", "hidden_size": width, "intermediate_size": ffn, "num_hidden_layers": layers,
        "num_attention_heads": query, "num_key_value_heads": kv, "vocab_size": vocab, "max_position_embeddings": context,
        "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
    }))
}

/// A matrix keeps the variance of its input, so every activation and logit stays near 1 at any width.
fn random(param: &Param, seed: u64) -> Tensor {
    let bound = (3.0 / param.cols as f32).sqrt();
    let range = match param.role {
        Role::Table | Role::Matrix | Role::Kernel => -bound..bound,
        Role::Gain => param.unit_gain() - 0.1..param.unit_gain() + 0.1,
        Role::Bias => -0.02..0.02,
        Role::Vector => param.initial.clone(),
    };
    Tensor::random(param.rows, param.cols, range, seed)
}
