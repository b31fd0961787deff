//! The structs of the C interface, and what they mean in Rust.
//!
//! Compiled programs rely on their layouts, so a new option becomes a name in [`read_params`].

use super::boundary::{optional_text, text};
use crate::{CacheType, Finish, Options, Sampling};
use anyhow::{Result, anyhow, bail};
use std::ffi::{c_char, c_void};

/// How to load a model. Zero or NULL in a field takes its default. The strings are those of the command line's flags.
#[repr(C)]
pub struct ShadelmOptions {
    /// A tokenizer file or hub id, in place of the model's own.
    pub tokenizer: *const c_char,
    /// "auto", "gpu", "cpu", or an index or part of a name.
    pub device: *const c_char,
    /// A type to convert the matrices to, such as "q8".
    pub weights: *const c_char,
    /// "fast" or "exact".
    pub math: *const c_char,
    /// "auto", "baseline", or a list of variants.
    pub kernels: *const c_char,
    /// The most tokens in a sequence.
    pub context: usize,
    /// The most sequences in one call; by default 1. `shadelm_embed` takes any number.
    pub batch: usize,
    /// Bytes to plan against.
    pub memory: u64,
}

impl ShadelmOptions {
    /// # Safety
    /// Each string is null or ends in a zero byte.
    pub(super) unsafe fn read(&self) -> Result<Options> {
        // SAFETY: the caller's promise.
        let text = |pointer, name| unsafe { optional_text(pointer, name) };
        let math = |text: &str| {
            serde_json::from_value(text.to_lowercase().into()).map_err(|_| anyhow!("`math` is fast or exact, not `{text}`"))
        };
        Ok(Options {
            tokenizer: text(self.tokenizer, "tokenizer")?.map(str::to_owned),
            device: text(self.device, "device")?.map(str::parse).transpose()?.unwrap_or_default(),
            weights: text(self.weights, "weights")?.map(str::parse).transpose()?,
            math: text(self.math, "math")?.map(math).transpose()?.unwrap_or_default(),
            kernels: text(self.kernels, "kernels")?.map(str::parse).transpose()?.unwrap_or_default(),
            context: Some(self.context).filter(|&tokens| tokens > 0),
            batch: self.batch.max(1),
            memory: Some(self.memory).filter(|&bytes| bytes > 0),
            ..Options::default()
        })
    }
}

/// Applies the `params` of `shadelm_open_with` to `options`, and returns whether they ask for embeddings.
///
/// # Safety
/// `params` is null, or a list of strings that ends in null.
pub(super) unsafe fn read_params(mut params: *const *const c_char, options: &mut Options) -> Result<bool> {
    let mut embeddings = false;
    // SAFETY: the caller's promise. Nothing is read past the first null, be it a name or a value.
    while let Some(name) = unsafe { optional_text(params.as_ref().copied().unwrap_or_default(), "params") }? {
        let value = unsafe { text(params.add(1).read(), name) }?;
        match (name, value.to_lowercase().as_str()) {
            ("adapter", _) => options.adapter = Some(value.into()),
            ("cache", "f32") => options.cache = Some(CacheType::F32),
            ("cache", "f16") => options.cache = Some(CacheType::F16),
            ("cache", "q8") => options.cache = Some(CacheType::Q8),
            ("cache", _) => bail!("`cache` is f32, f16 or q8, not `{value}`"),
            ("embeddings", flag @ ("true" | "false")) => embeddings = flag == "true",
            ("embeddings", _) => bail!("`embeddings` is true or false, not `{value}`"),
            _ => bail!("unknown parameter `{name}`; choose from adapter, cache, embeddings"),
        }
        params = unsafe { params.add(2) };
    }
    Ok(embeddings)
}

/// How to generate. All zeros is greedy, up to an end token or a full context.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ShadelmSettings {
    /// The most new tokens for each prompt; 0 is no limit.
    pub max_tokens: usize,
    /// 0 takes a fresh seed.
    pub seed: u64,
    /// 0 is greedy.
    pub temperature: f32,
    /// 0 turns off this filter, and each of the next three.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub repeat_penalty: f32,
    /// Go on past an end token.
    pub ignore_eos: bool,
}

impl ShadelmSettings {
    pub(super) fn new(Sampling { temperature, top_k, top_p, min_p, repeat_penalty }: Sampling) -> Self {
        Self { temperature, top_k, top_p, min_p, repeat_penalty, ..Self::default() }
    }

    pub(super) fn sampling(&self) -> Sampling {
        let Self { temperature, top_k, top_p, min_p, repeat_penalty, .. } = *self;
        Sampling { temperature, top_k, top_p, min_p, repeat_penalty: if repeat_penalty == 0.0 { 1.0 } else { repeat_penalty } }
    }
}

/// What a loaded model has.
#[repr(C)]
pub struct ShadelmInfo {
    /// The number of token ids, and of logits in a row.
    pub vocab: usize,
    pub context: usize,
    pub batch: usize,
    /// The device, in words.
    pub device: *const c_char,
    /// The model's own sampling settings.
    pub settings: ShadelmSettings,
}

#[repr(C)]
pub struct ShadelmTokens {
    pub ids: *const u32,
    pub count: usize,
}

/// Tokens for one sequence of `shadelm_forward`.
#[repr(C)]
pub struct ShadelmFeed {
    /// From 0 to the batch size less one.
    pub sequence: usize,
    /// Where the first token goes: at the sequence's length to continue it, or earlier to drop what follows.
    pub position: usize,
    pub tokens: ShadelmTokens,
}

#[repr(C)]
pub enum ShadelmFinish {
    /// More tokens follow.
    None,
    /// An end token.
    Stop,
    /// The token limit or a full context.
    Length,
}

impl From<Option<Finish>> for ShadelmFinish {
    fn from(finish: Option<Finish>) -> Self {
        match finish {
            None => Self::None,
            Some(Finish::Stop | Finish::ToolCalls) => Self::Stop,
            Some(Finish::Length) => Self::Length,
        }
    }
}

/// One new token. It and its text last until the callback returns.
#[repr(C)]
pub struct ShadelmOutput {
    /// The index of the prompt that it continues.
    pub prompt: usize,
    pub token: u32,
    /// Before the penalty and the temperature.
    pub logprob: f32,
    /// The whole characters that this token completes; empty without a tokenizer.
    pub text: *const c_char,
    /// Bytes in `text`, which may have zero bytes before the one that ends it.
    pub text_length: usize,
    pub finish: ShadelmFinish,
}

/// Returns true to go on, and false to stop every prompt.
pub type ShadelmCallback = Option<unsafe extern "C" fn(output: *const ShadelmOutput, user: *mut c_void) -> bool>;
