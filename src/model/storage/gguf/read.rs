//! GGUF, llama.cpp's format: what its keys and tensor names mean for a model.

use crate::{
    format::{cursor::Truncated, gguf, json::Json},
    graph::{Heads, Pairing, Sampling},
    model::{Checkpoint, Config, Family, Layer, Role, Rotary, Scaling, Slot, config::head_size},
    tensor::{Bytes, Tensor},
    text::{
        Generation, TokenizerSource,
        tokenizer_files::{self, TOKENIZER},
    },
};
use anyhow::{Context, Result, bail, ensure};
use std::{collections::BTreeMap, path::Path};

pub(super) const ROPE_DIVISORS: &str = "rope_freqs.weight";
/// Every end token, in order. llama.cpp has room for only the three of [`END_KEYS`].
pub(super) const ALL_ENDS: &str = "tokenizer.ggml.eos_token_ids";
pub(super) const END_KEYS: [&str; 3] = [tokenizer_files::gguf::EOS, "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"];

/// Settings that change what a model computes, after `{architecture}.`
const SETTINGS_WE_LACK: [&str; 7] = [
    "expert_count",
    "attention.sliding_window",
    "attention.scale",
    "attention.clamp_kqv",
    "attention.max_alibi_bias",
    "attn_logit_softcapping",
    "final_logit_softcapping",
];

pub fn read(path: &Path, bytes: &Bytes) -> Result<Checkpoint> {
    read_model(path, bytes, false)
}

/// Fails as [`read`] would, from the first bytes of a file. It is false if the header goes on past them.
pub fn check_header(start: &Bytes) -> Result<bool> {
    match read_model(Path::new(""), start, true) {
        Err(error) if error.is::<Truncated>() => Ok(false),
        result => result.map(|_| true),
    }
}

/// These are the better errors: only the first part of a split file has an architecture, and another architecture may have
/// tensors that cannot be read.
fn check_kind(keys: &Json) -> Result<()> {
    let (part, parts) =
        (keys.get::<u16>("split.no")?.map_or(1, |index| u32::from(index) + 1), keys.get("split.count")?.unwrap_or(1u32));
    ensure!(
        parts <= 1,
        "it is part {part} of a split file (`split.count` is {parts}), which is not supported; join the parts with \
         `llama-gguf-split --merge FIRST_PART WHOLE.gguf`"
    );
    Family::read(keys, "general.architecture").map(drop)
}

fn read_model(path: &Path, bytes: &Bytes, header_only: bool) -> Result<Checkpoint> {
    let (keys, mut stored) = gguf::read(bytes, header_only, check_kind)?;
    let config = read_config(&keys, &mut stored)?;
    let mut tensors = BTreeMap::new();
    for slot in config.layout() {
        let count = names(&slot).count();
        let parts = names(&slot).map(|name| {
            let (tensor, rows) =
                (stored.remove(&name).with_context(|| format!("the tensor `{name}` is missing"))?, slot.rows / count);
            let fits = (tensor.rows(), tensor.cols()) == (rows, slot.cols);
            ensure!(fits, "`{name}` is {tensor:?}, but the keys make it {rows}×{}", slot.cols);
            Ok(tensor)
        });
        let mut parts = parts.collect::<Result<Vec<_>>>()?;
        tensors.insert(slot.name, if count == 1 { parts.remove(0) } else { Tensor::stack(parts) });
    }
    if let Some(name) = stored.keys().next() {
        bail!("the tensor `{name}` has no place in this {} model", config.family.name());
    }
    let tokenizer = match keys.get::<String>(tokenizer_files::gguf::MODEL)?.as_deref() {
        None | Some("none" | "no_vocab") => TokenizerSource::beside(path, &[TOKENIZER]),
        Some(_) => Some(TokenizerSource::File(path.into())),
    };
    Ok(Checkpoint {
        name: path.display().to_string(),
        format: "GGUF".into(),
        config,
        tensors,
        generation: read_generation(&keys)?,
        tokenizer,
    })
}

/// The names that a tensor is stored under: two where the family fuses what GGUF keeps apart.
pub(super) fn names(slot: &Slot) -> impl Iterator<Item = String> {
    let scope = slot.layer.map(|index| format!("blk.{index}.")).unwrap_or_default();
    slot.kind.split('+').map(move |kind| format!("{scope}{kind}.{}", if slot.role == Role::Bias { "bias" } else { "weight" }))
}

pub(super) fn pairing(family: Family) -> Pairing {
    if family == Family::Llama { Pairing::Interleaved } else { Pairing::HalfSplit }
}

pub(super) fn norm_eps_key(family: Family) -> &'static str {
    if family == Family::Gpt2 { "attention.layer_norm_epsilon" } else { "attention.layer_norm_rms_epsilon" }
}

fn read_config(keys: &Json, tensors: &mut BTreeMap<String, Tensor>) -> Result<Config> {
    let family = Family::read(keys, "general.architecture")?;
    let key = |name: &str| format!("{}.{name}", family.name());
    SETTINGS_WE_LACK.iter().try_for_each(|name| keys.refuse(&[&key(name)]))?;
    keys.allow(&key("attention.causal"), &[true])?;

    let (width, count) = (keys.size(&key("embedding_length"))?, keys.size(&key("block_count"))?);
    let (ffn, query) = (keys.sizes(&key("feed_forward_length"), count)?, keys.sizes(&key("attention.head_count"), count)?);
    let kv = key("attention.head_count_kv");
    let kv = if keys.0.contains_key(&kv) { keys.sizes(&kv, count)? } else { query.clone() };
    let size = keys.optional_size(&key("attention.key_length"))?.map_or_else(|| head_size(width, query[0]), Ok)?;
    ["attention.value_length", "rope.dimension_count"].iter().try_for_each(|name| keys.allow(&key(name), &[size]))?;
    let layers =
        (0..count).map(|index| Layer { heads: Heads { query: query[index], kv: kv[index], size }, ffn: ffn[index] }.checked());
    let layers = layers.collect::<Result<Vec<_>>>()?;

    let rotary = if family == Family::Gpt2 {
        let fills = |layer: &Layer| layer.heads.kv == layer.heads.query && layer.heads.query * size == width;
        ensure!(layers.iter().all(fills), "GPT-2's heads must fill its width");
        None
    } else {
        keys.allow(&key("rope.scaling.type"), &["none"])?;
        // With no type, a factor means linear scaling.
        if !keys.0.contains_key(&key("rope.scaling.type")) {
            ["rope.scaling.factor", "rope.scale_linear"].iter().try_for_each(|name| keys.allow(&key(name), &[0.0, 1.0]))?;
        }
        let theta = keys.positive(&key("rope.freq_base"))?.unwrap_or(10_000.0);
        let plain = Rotary { theta, scaling: Scaling::None, pairing: pairing(family) };
        Some(match tensors.remove(ROPE_DIVISORS) {
            Some(divisors) => scaled(plain, &divisors, size)?,
            None => plain,
        })
    };
    let eps = key(norm_eps_key(family));
    Ok(Config {
        family,
        vocab: tensors.get("token_embd.weight").context("the tensor `token_embd.weight` is missing")?.rows(),
        context: keys.size(&key("context_length"))?,
        width,
        layers,
        norm_eps: keys.positive(&eps)?.with_context(|| format!("`{eps}` is missing"))?,
        rotary,
        tied: !tensors.contains_key("output.weight"),
    })
}

/// What each of RoPE's frequencies is divided by.
pub(super) fn divisors(rotary: &Rotary, head_size: usize) -> Result<Vec<f32>> {
    if let Scaling::Divisors(divisors) = &rotary.scaling {
        return Ok(divisors.clone());
    }
    let (plain, scaled) = (Rotary { scaling: Scaling::None, ..*rotary }.rope(head_size)?, rotary.rope(head_size)?);
    Ok(plain.frequencies.iter().zip(&*scaled.frequencies).map(|(plain, scaled)| plain / scaled).collect())
}

/// Finds Llama 3's settings again where they explain the divisors, since a `config.json` can hold only those.
fn scaled(plain: Rotary, stored: &Tensor, head_size: usize) -> Result<Rotary> {
    ensure!(
        (stored.rows(), 2 * stored.cols()) == (1, head_size),
        "`{ROPE_DIVISORS}` is {stored:?}, but a head has {head_size} channels"
    );
    let stored = stored.to_f32();
    ensure!(stored.iter().all(|divisor| divisor.is_normal() && *divisor > 0.0), "`{ROPE_DIVISORS}` must be finite and above 0");
    let factor = stored.iter().copied().fold(1.0, f32::max);
    let explains = |rotary: &Rotary| {
        divisors(rotary, head_size)
            .is_ok_and(|found| found.iter().zip(&stored).all(|(found, stored)| (found / stored - 1.0).abs() < 1e-5))
    };
    let mut candidates = (0..24).map(|power| Scaling::Llama3 { factor, low: 1.0, high: 4.0, original_context: 1 << power });
    let found = candidates.find(|scaling| explains(&Rotary { scaling: scaling.clone(), ..plain }));
    Ok(Rotary { scaling: found.unwrap_or(Scaling::Divisors(stored)), ..plain })
}

/// The keys after `general.sampling.`, with their names in `generation_config.json`.
pub(super) const SAMPLING: [(&str, &str); 8] = [
    ("temp", "temperature"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("top_k", "top_k"),
    ("penalty_repeat", "repetition_penalty"),
    // llama.cpp has no keys for these.
    ("penalty_present", "presence_penalty"),
    ("penalty_freq", "frequency_penalty"),
    ("stop_strings", "stop_strings"),
];

/// What llama.cpp takes for the settings that a file leaves out.
const LLAMA_CPP: Sampling = Sampling { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05, repeat_penalty: 1.0 };

fn read_generation(keys: &Json) -> Result<Generation> {
    let mut end_tokens: Vec<u32> = keys.get(ALL_ENDS)?.unwrap_or_default();
    // Beside a list, EOS is the tokenizer's, which ends a text in any case.
    for key in &END_KEYS[usize::from(!end_tokens.is_empty())..] {
        end_tokens.extend(keys.get::<u32>(key)?.filter(|id| !end_tokens.contains(id)));
    }
    let mut generation = Generation { end_tokens, start_token: keys.get(tokenizer_files::gguf::BOS)?, ..Generation::default() };
    keys.refuse(&["general.sampling.mirostat", "general.sampling.xtc_probability"])?;
    let renamed =
        SAMPLING.iter().filter_map(|&(key, name)| Some((name.into(), keys.0.get(&format!("general.sampling.{key}"))?.clone())));
    let stated = Json(renamed.collect());
    let samples = SAMPLING[..4].iter().any(|(_, name)| stated.0.contains_key(*name));
    generation.read_sampling(&stated, if samples { LLAMA_CPP } else { Sampling::default() }).context("`general.sampling`")?;
    Ok(generation)
}
