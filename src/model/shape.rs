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
use std::collections::{BTreeMap, btree_map::Entry};

/// The `config.json` of each shape that is published in bf16 and has more settings than Llama.
const CONFIGS: &str = include_str!("shapes.json");
/// The distinct rows of a shape's experts. It is prime, so no two experts of a layer start at the same one.
const POOL_ROWS: usize = 1021;

pub(super) fn open(name: &str) -> Result<Checkpoint> {
    let shapes = shapes()?;
    let Some((shape, dtype, json)) = shapes.iter().find(|shape| shape.0.eq_ignore_ascii_case(name)).cloned() else {
        bail!("unknown shape `{name}`; choose from {}", Vec::from_iter(shapes.into_iter().map(|shape| shape.0)).join(", "));
    };
    let mut config = Config::from_json(&json)?;
    // These are published as llama2.c's files.
    if shape.starts_with("stories") {
        config.pairing = Pairing::Interleaved;
    }
    // The experts of a model are most of its tens of billions of weights, so all draw their rows from a few that are stored.
    let (mut pools, is_mxfp4) = (BTreeMap::new(), json.is_set("quantization_config"));
    let mut tensors = BTreeMap::new();
    for (param, seed) in config.layout().into_iter().zip(0..) {
        let tensor = if param.experts.is_some() && param.role == Role::Matrix {
            let pool = match pools.entry(param.cols) {
                Entry::Occupied(pool) => pool.into_mut(),
                Entry::Vacant(place) => place.insert(if is_mxfp4 { mxfp4_pool(param.cols)? } else { float_pool(&param, dtype)? }),
            };
            repeat(pool, seed as usize % POOL_ROWS, param.rows)
        } else {
            random(&param, seed).convert(dtype)
        };
        tensors.insert(param.name, tensor);
    }
    Ok(Checkpoint {
        name: format!("shape:{name}"),
        format: "random weights".into(),
        tensors,
        config,
        generation: Generation { start_token: Some(b'\n'.into()), ..Generation::default() },
        tokenizer: Some(TokenizerSource::Bytes),
    })
}

/// Each name, with the type that its weights are published in and its `config.json`.
fn shapes() -> Result<Vec<(&'static str, DType, Json)>> {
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
    let older = [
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
    ];
    let newer = serde_json::from_str::<BTreeMap<&str, Json>>(CONFIGS)?.into_iter().map(|(name, json)| (name, DType::Bf16, json));
    Ok(older.into_iter().chain(newer).collect())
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

fn float_pool(param: &Param, dtype: DType) -> Result<Tensor> {
    let values = random(&Param { rows: POOL_ROWS, ..param.clone() }, param.cols as u64).convert(dtype);
    Tensor::new(POOL_ROWS, param.cols, dtype, values.bytes())
}

/// Random codes, under the power of two that comes nearest to keeping an input's variance.
fn mxfp4_pool(cols: usize) -> Result<Tensor> {
    const MEAN_SQUARE_OF_CODES: f32 = 8.5625;
    let (mut codes, exponent) = (vec![0; POOL_ROWS * cols / 2], 127.0 - (MEAN_SQUARE_OF_CODES * cols as f32).log2() / 2.0);
    fastrand::Rng::with_seed(cols as u64).fill(&mut codes);
    let pool = Tensor::mxfp4(POOL_ROWS, cols, codes.into(), vec![exponent.round() as u8; POOL_ROWS * cols / 32].into())?;
    Tensor::new(POOL_ROWS, cols, pool.dtype(), pool.bytes())
}

/// This many `rows` of the `pool`, from its row `first` on and around again.
fn repeat(pool: &Tensor, first: usize, rows: usize) -> Tensor {
    Tensor::stack(vec![pool.clone(); (first + rows).div_ceil(POOL_ROWS)]).slice(first..first + rows)
}
