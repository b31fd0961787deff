//! A model's generation config: its default sampling, and its start and end tokens.

use super::{TokenizerSource, tokenizer_files::llmc};
use crate::{
    format::{
        file,
        huggingface::{CONFIG, GENERATION},
        json::{Json, real},
    },
    graph::{LogitsProcessor, Sampling},
};
use anyhow::{Context, Result, anyhow, ensure};
use serde_json::json;
use std::path::Path;

/// Keys of `generation_config.json` that change the output unless they are 1.
const UNSUPPORTED_FACTORS: [&str; 4] = ["num_beams", "typical_p", "encoder_repetition_penalty", "guidance_scale"];

/// Keys that change the output if they are set.
const UNSUPPORTED_SWITCHES: [&str; 19] = [
    "bad_words_ids",
    "begin_suppress_tokens",
    "constraints",
    "dola_layers",
    "encoder_no_repeat_ngram_size",
    "epsilon_cutoff",
    "eta_cutoff",
    "exponential_decay_length_penalty",
    "force_words_ids",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "penalty_alpha",
    "sequence_bias",
    "token_healing",
    "top_h",
    "watermarking_config",
];

/// What `transformers` takes for the settings that a model with `do_sample` leaves out.
const TRANSFORMERS: Sampling = Sampling { temperature: 1.0, top_k: 50, ..Sampling::GREEDY };

/// How a model's makers meant it to generate.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Generation {
    /// A request's default sampling. The penalties and stop strings are its defaults too.
    pub sampling: Sampling,
    /// Subtracted from the logit of each token that was generated.
    pub presence_penalty: f32,
    /// Subtracted from a token's logit once for each time that the token was generated.
    pub frequency_penalty: f32,
    /// The text ends before any of these strings.
    pub stop: Vec<String>,
    /// These tokens are never sampled, unless a request has a bias of its own for one.
    pub suppress_tokens: Vec<u32>,
    /// Any of these tokens ends the text.
    pub end_tokens: Vec<u32>,
    /// The token that a text with no prompt starts from, if the tokenizer names no BOS.
    pub start_token: Option<u32>,
}

impl Generation {
    /// For a GPT-2 whose files name no tokens: end-of-text starts and ends a text. llm.c's tokenizer file says which it is.
    pub(crate) fn gpt2(vocab: usize, tokenizer: Option<&TokenizerSource>) -> Self {
        let stated = match tokenizer {
            Some(TokenizerSource::File(path)) => file::map(path).and_then(|bytes| llmc::read_header(&bytes)).ok(),
            _ => None,
        };
        let end = Some(stated.map_or(llmc::END_OF_TEXT, |(_, end)| end)).filter(|&end| (end as usize) < vocab);
        Self { end_tokens: end.into_iter().collect(), start_token: end, ..Self::default() }
    }

    /// Reads a Hugging Face folder. As in `transformers`, `config.json` gives the sampling only without a `generation_config.json`.
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let mut generation = Self::read_all_tokens(folder)?;
        let path = Some(folder.join(GENERATION)).filter(|path| path.exists()).unwrap_or(folder.join(CONFIG));
        let json = Json::read(&path)?;
        let defaults = if json.0.get("do_sample").is_some_and(|flag| *flag == true) { TRANSFORMERS } else { Sampling::default() };
        generation.read_sampling(&json, defaults).with_context(|| path.display().to_string())?;
        Ok(generation)
    }

    /// The end tokens that a Hugging Face folder names.
    pub(crate) fn read_end_tokens(folder: &Path) -> Result<Vec<u32>> {
        Ok(Self::read_all_tokens(folder)?.end_tokens)
    }

    fn read_all_tokens(folder: &Path) -> Result<Self> {
        let mut generation = Self::default();
        for path in [CONFIG, GENERATION].map(|name| folder.join(name)) {
            generation.read_tokens(&Json::read_optional(&path)?).with_context(|| path.display().to_string())?;
        }
        Ok(generation)
    }

    /// Takes the token ids that `config.json` or `generation_config.json` names.
    pub(crate) fn read_tokens(&mut self, json: &Json) -> Result<()> {
        json.get("text_config")?.map_or(Ok(()), |text| self.read_tokens(&text))?;
        if let Some(ends) = json.one_or_list("eos_token_id")? {
            self.end_tokens = ends;
        }
        self.start_token = json.get("bos_token_id")?.or(self.start_token);
        Ok(())
    }

    /// The keys that [`Self::read_tokens`] reads. Null stands for none, where a missing key would mean the family's default.
    pub(crate) fn tokens_json(&self) -> Json {
        let ends = if self.end_tokens.len() > 1 { json!(self.end_tokens) } else { json!(self.end_tokens.first()) };
        json!({"bos_token_id": self.start_token, "eos_token_id": ends}).into()
    }

    /// A `generation_config.json`. Our default sampling is left out, so that other programs keep theirs.
    pub(crate) fn to_json(&self) -> Json {
        let Sampling { temperature, top_k, top_p, min_p, repeat_penalty } = self.sampling;
        let sampling = json!({
            "do_sample": temperature > 0.0,
            "temperature": (temperature > 0.0).then(|| real(temperature)),
            "top_k": top_k,
            "top_p": real(top_p),
            "min_p": (min_p > 0.0).then(|| real(min_p)),
            "repetition_penalty": real(repeat_penalty),
        });
        let others = json!({
            "presence_penalty": (self.presence_penalty != 0.0).then(|| real(self.presence_penalty)),
            "frequency_penalty": (self.frequency_penalty != 0.0).then(|| real(self.frequency_penalty)),
            "suppress_tokens": (!self.suppress_tokens.is_empty()).then_some(&self.suppress_tokens),
            "stop_strings": (!self.stop.is_empty()).then_some(&self.stop),
        });
        self.tokens_json().with((self.sampling != Sampling::default()).then(|| sampling.into())).with(Some(others.into()))
    }

    /// Takes the sampling settings under the keys of `generation_config.json`, and the rest from `default`.
    pub(crate) fn read_sampling(&mut self, json: &Json, default: Sampling) -> Result<()> {
        let supported = UNSUPPORTED_FACTORS.iter().try_for_each(|key| json.allow(key, &[1.0]));
        supported
            .and_then(|()| json.refuse(&UNSUPPORTED_SWITCHES))
            .map_err(|error| anyhow!("{error}; remove it to run without it"))?;
        let real = |key, default, min: f32, max: f32| {
            let value = json.get(key)?.unwrap_or(default);
            ensure!((min..=max).contains(&value), "`{key}` is {value}, which is out of range");
            Ok(value)
        };
        let greedy = json.get("do_sample")? == Some(false);
        self.sampling = Sampling {
            temperature: if greedy { 0.0 } else { real("temperature", default.temperature, 0.0, f32::MAX)? },
            // Some programs write -1 for off.
            top_k: json.get("top_k")?.map_or(default.top_k, |top_k: i32| top_k.max(0).cast_unsigned()),
            top_p: real("top_p", default.top_p, 0.0, 1.0)?,
            min_p: real("min_p", default.min_p, 0.0, 1.0)?,
            repeat_penalty: json.positive("repetition_penalty")?.unwrap_or(default.repeat_penalty),
        };
        self.presence_penalty = real("presence_penalty", 0.0, -2.0, 2.0)?;
        self.frequency_penalty = real("frequency_penalty", 0.0, -2.0, 2.0)?;
        self.stop = json.one_or_list("stop_strings")?.unwrap_or_default();
        self.stop.retain(|text| !text.is_empty());
        self.suppress_tokens = json.get("suppress_tokens")?.unwrap_or_default();
        let (count, limit) = (self.suppress_tokens.len(), LogitsProcessor::MAX_BIASES);
        ensure!(count <= limit, "`suppress_tokens` has {count} ids, and the limit is {limit}");
        Ok(())
    }
}
