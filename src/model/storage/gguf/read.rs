//! Reads a model from GGUF's keys and tensor names.

use super::tensors;
use crate::{
    format::{cursor::Truncated, gguf, gguf_split, json::Json},
    graph::Sampling,
    model::{
        Checkpoint, Config,
        architecture::{GgufReader, Sizes},
        family::Entry,
    },
    tensor::{Bytes, Tensor},
    text::{
        Embedding, Generation, TokenizerSource,
        tokenizer_files::{self, TOKENIZER},
    },
};
use anyhow::{Context, Result, ensure};
use std::{collections::BTreeMap, path::Path};

/// Every end token, in order. llama.cpp has room for only the three of [`END_KEYS`].
pub(super) const ALL_ENDS: &str = "tokenizer.ggml.eos_token_ids";
pub(super) const SUPPRESSED: &str = "tokenizer.ggml.suppress_tokens";
pub(super) const END_KEYS: [&str; 3] = [tokenizer_files::gguf::EOS, "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"];

/// Keys that change what a model computes. They are refused unless the family takes them.
const UNSUPPORTED: [&str; 8] = [
    "expert_count",
    "attention.sliding_window",
    "attention.sliding_window_pattern",
    "attention.scale",
    "attention.clamp_kqv",
    "attention.max_alibi_bias",
    "attn_logit_softcapping",
    "final_logit_softcapping",
];

/// `path` may be any part of a split file.
pub fn read(path: &Path, bytes: &Bytes) -> Result<Checkpoint> {
    let parts = gguf_split::parts(path, bytes)?;
    let (keys, mut stored) = gguf::read(&parts[0].1, false, |keys| {
        let (part, count) = gguf_split::place(keys)?;
        ensure!(
            count == parts.len(),
            "it is part {part} of a split file (`split.count` is {count}), but is not named so; keep all parts in one folder, \
             with names such as NAME-{part:05}-of-{count:05}.gguf"
        );
        check_kind(keys)
    })?;
    for (path, bytes) in &parts[1..] {
        for (name, tensor) in gguf::read(bytes, false, |_| Ok(())).with_context(|| path.display().to_string())?.1 {
            ensure!(stored.insert(name.clone(), tensor).is_none(), "the tensor `{name}` is stored in two parts");
        }
    }
    read_model(&parts[0].0, keys, stored)
}

/// Fails as [`read`] would, from the first bytes of a file. It is false if the header goes on past them.
///
/// A part of a split file lacks tensors that the settings depend on, so only its family and its types are checked.
pub fn check_header(start: &Bytes) -> Result<bool> {
    match gguf::read(start, true, check_kind) {
        Err(error) if error.is::<Truncated>() => Ok(false),
        Err(error) => Err(error),
        Ok((keys, _)) if gguf_split::place(&keys)?.1 > 1 => Ok(true),
        Ok((keys, stored)) => read_model(Path::new(""), keys, stored).map(|_| true),
    }
}

/// Runs before the tensors are read, since another architecture may have tensors that cannot be. Only a first part names one.
fn check_kind(keys: &Json) -> Result<()> {
    if matches!(gguf_split::place(keys)?, (2.., 2..)) { Ok(()) } else { Entry::of_gguf(keys).map(drop) }
}

fn read_model(path: &Path, mut keys: Json, mut stored: BTreeMap<String, Tensor>) -> Result<Checkpoint> {
    let config = read_config(&mut keys, &mut stored)?;
    let tensors = tensors::read(&config, stored)?;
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

fn read_config(keys: &mut Json, tensors: &mut BTreeMap<String, Tensor>) -> Result<Config> {
    let entry = Entry::of_gguf(keys)?;
    let family = (entry.family)();
    let sizes = Sizes {
        width: keys.size(&family.gguf_key("embedding_length"))?,
        context: keys.size(&family.gguf_key("context_length"))?,
        vocab: tensors.get("token_embd.weight").context("the tensor `token_embd.weight` is missing")?.rows(),
        tied: !tensors.contains_key("output.weight"),
    };
    let mut gguf = GgufReader { family, width: sizes.width, keys, tensors };
    remove_draft_layers(&mut gguf)?;
    let mut config = (entry.from_gguf)(sizes, &mut gguf)?;
    UNSUPPORTED.iter().try_for_each(|name| keys.refuse(&[&family.gguf_key(name)]))?;
    keys.allow(&family.gguf_key("attention.causal"), &[true])?;
    config.embedding = Embedding::from_gguf(keys, &family.gguf_key("pooling_type"))?;
    (config.pairing, config.is_in_gguf_order) = (family.gguf_pairing, true);
    Ok(config)
}

/// The last layers of some files draft further tokens. The model is whole without them.
fn remove_draft_layers(gguf: &mut GgufReader) -> Result<()> {
    let Some(drafts @ 1..) = gguf.take::<usize>("nextn_predict_layers")? else { return Ok(()) };
    let (key, own) = (gguf.family.gguf_key("block_count"), gguf.family.gguf_key(""));
    let all = gguf.keys.size(&key)?;
    ensure!(drafts < all, "`{key}` is {all}, but {drafts} layers only draft tokens");
    let is_per_layer = |key: &str| key.starts_with(&own) && !key.contains(".rope.");
    let lists = gguf.keys.0.iter_mut().filter(|(key, _)| is_per_layer(key)).filter_map(|(_, value)| value.as_array_mut());
    lists.filter(|list| list.len() == all).for_each(|list| list.truncate(all - drafts));
    gguf.keys.0.insert(key, (all - drafts).into());
    let layer = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse::<usize>().ok();
    gguf.tensors.retain(|name, _| layer(name).is_none_or(|layer| !(all - drafts..all).contains(&layer)));
    Ok(())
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
    let suppressed = keys.0.get(SUPPRESSED).map(|ids| ("suppress_tokens".into(), ids.clone()));
    let stated = Json(renamed.chain(suppressed).collect());
    let samples = SAMPLING[..4].iter().any(|(_, name)| stated.0.contains_key(*name));
    generation.read_sampling(&stated, if samples { LLAMA_CPP } else { Sampling::default() }).context("`general.sampling`")?;
    Ok(generation)
}
