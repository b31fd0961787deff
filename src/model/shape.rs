//! `shape:NAME`: a published model's sizes with seeded random weights, for timing and checking with no download.

use super::{Checkpoint, Config, Family, Layer, Role, Rotary, Scaling, Slot, family::openelm};
use crate::{
    graph::{Heads, Pairing},
    tensor::{DType, Tensor},
    text::{Generation, TokenizerSource},
};
use anyhow::{Result, bail};

pub(super) fn open(name: &str) -> Result<Checkpoint> {
    let shapes = shapes();
    let Some((_, dtype, config)) = shapes.iter().find(|shape| shape.0.eq_ignore_ascii_case(name)).cloned() else {
        bail!("unknown shape `{name}`; choose from {}", shapes.map(|shape| shape.0).join(", "));
    };
    let tensors = config.layout().into_iter().zip(0..).map(|(slot, seed)| {
        let tensor = random(&slot, seed).convert(dtype);
        (slot.name, tensor)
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

/// Each name, with the type that its weights are published in.
pub(super) fn shapes() -> [(&'static str, DType, Config); 14] {
    let llama3 = Scaling::Llama3 { factor: 32.0, low: 1.0, high: 4.0, original_context: 8192 };
    let huggingface =
        |theta, scaling, config| Config { rotary: Some(Rotary { theta, scaling, pairing: Pairing::HalfSplit }), ..config };
    let qwen = |family, head_size, sizes| {
        let mut config = Config { family, norm_eps: 1e-6, ..huggingface(1e6, Scaling::None, llama(sizes)) };
        config.layers.iter_mut().for_each(|layer| layer.heads.size = head_size);
        config
    };
    [
        ("gpt2-124m", DType::F32, gpt2(768, 12)),
        ("gpt2-355m", DType::F32, gpt2(1024, 24)),
        ("gpt2-774m", DType::F32, gpt2(1280, 36)),
        ("gpt2-1558m", DType::F32, gpt2(1600, 48)),
        ("smollm2-135m", DType::Bf16, huggingface(1e5, Scaling::None, llama([576, 1536, 30, 9, 3, 49_152, 8192]))),
        ("llama3.2-1b", DType::Bf16, huggingface(5e5, llama3, llama([2048, 8192, 16, 32, 8, 128_256, 131_072]))),
        (
            "llama2-7b",
            DType::F16,
            Config { tied: false, ..huggingface(1e4, Scaling::None, llama([4096, 11_008, 32, 32, 32, 32_000, 4096])) },
        ),
        ("openelm-270m", DType::F32, huggingface(1e4, Scaling::None, openelm_270m())),
        ("qwen2.5-0.5b", DType::Bf16, qwen(Family::Qwen2, 64, [896, 4864, 24, 14, 2, 151_936, 32_768])),
        ("qwen3-0.6b", DType::Bf16, qwen(Family::Qwen3, 128, [1024, 3072, 28, 16, 8, 151_936, 40_960])),
        ("stories260k", DType::F32, llama([64, 172, 5, 8, 4, 512, 512])),
        ("stories15m", DType::F32, llama([288, 768, 6, 6, 6, 32_000, 256])),
        ("stories42m", DType::F32, llama([512, 1376, 8, 8, 8, 32_000, 1024])),
        ("stories110m", DType::F32, llama([768, 2048, 12, 12, 12, 32_000, 1024])),
    ]
}

fn gpt2(width: usize, layers: usize) -> Config {
    let heads = width / 64;
    Config { family: Family::Gpt2, rotary: None, ..llama([width, 4 * width, layers, heads, heads, 50_257, 1024]) }
}

fn openelm_270m() -> Config {
    let kv = [3, 3, 3, 3, 3, 4, 4, 4, 4, 4, 4, 4, 5, 5, 5, 5];
    let ffn = [3, 4, 5, 6, 7, 8, 10, 11, 12, 13, 14, 15, 17, 18, 19, 20];
    let layers = kv.into_iter().zip(ffn).map(|(kv, ffn)| Layer { heads: Heads { query: 4 * kv, kv, size: 64 }, ffn: 256 * ffn });
    Config {
        family: Family::OpenElm,
        layers: layers.collect(),
        norm_eps: openelm::NORM_EPS,
        ..llama([1280, 0, 0, 20, 5, 32_000, 2048])
    }
}

/// A tied model as llama2.c has it, from the sizes in the order of its header.
fn llama([width, ffn, layers, query, kv, vocab, context]: [usize; 7]) -> Config {
    Config {
        family: Family::Llama,
        vocab,
        context,
        width,
        layers: vec![Layer { heads: Heads { query, kv, size: width / query }, ffn }; layers],
        norm_eps: 1e-5,
        rotary: Some(Rotary { theta: 1e4, scaling: Scaling::None, pairing: Pairing::Interleaved }),
        tied: true,
    }
}

/// A matrix keeps the variance of its input, so every activation and logit stays near 1 at any width.
fn random(slot: &Slot, seed: u64) -> Tensor {
    let bound = (3.0 / slot.cols as f32).sqrt();
    let range = match slot.role {
        Role::Table | Role::Matrix => -bound..bound,
        Role::Gain => 0.9..1.1,
        Role::Bias => -0.02..0.02,
    };
    Tensor::random(slot.rows, slot.cols, range, seed)
}
