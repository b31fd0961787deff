//! How a model's makers meant it to generate.

use super::{
    TokenizerSource, file,
    json::{Json, real},
    tokenizer::llmc,
};
use crate::graph::Sampling;
use anyhow::{Result, ensure};
use serde_json::json;

/// Keys of `generation_config.json` that change the output unless they are 1.
const FACTORS_WE_LACK: [&str; 4] = ["num_beams", "typical_p", "encoder_repetition_penalty", "guidance_scale"];

/// Keys that change the output if they are set.
const SWITCHES_WE_LACK: [&str; 23] = [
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
    "frequency_penalty",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "penalty_alpha",
    "presence_penalty",
    "sequence_bias",
    "stop_strings",
    "suppress_tokens",
    "token_healing",
    "top_h",
    "watermarking_config",
];

/// How a model's makers meant it to generate.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Generation {
    /// What a request starts with. Settings that the files leave out have our defaults.
    pub sampling: Sampling,
    /// Any of these ends the text.
    pub end_tokens: Vec<u32>,
    /// What a text with no prompt starts from, if the tokenizer names no BOS.
    pub start_token: Option<u32>,
}

impl Generation {
    /// For a GPT-2 whose files name no tokens: end-of-text starts and ends a text. llm.c's tokenizer file says which it is.
    pub(super) fn gpt2(vocab: usize, tokenizer: Option<&TokenizerSource>) -> Self {
        let stated = match tokenizer {
            Some(TokenizerSource::File(path)) => file::map(path).and_then(|bytes| llmc::read_header(&bytes)).ok(),
            _ => None,
        };
        let end = Some(stated.map_or(llmc::END_OF_TEXT, |(_, end)| end)).filter(|&end| (end as usize) < vocab);
        Self { end_tokens: end.into_iter().collect(), start_token: end, ..Self::default() }
    }

    /// Takes the token ids that `config.json` or `generation_config.json` names.
    pub(super) fn read_tokens(&mut self, json: &Json) -> Result<()> {
        let ends = json.get::<u32>("eos_token_id").map(|id| id.map(|id| vec![id])).or_else(|_| json.get("eos_token_id"));
        if let Some(ends) = ends? {
            self.end_tokens = ends;
        }
        self.start_token = json.get("bos_token_id")?.or(self.start_token);
        Ok(())
    }

    /// The keys that [`Self::read_tokens`] reads. Null stands for none, where a missing key would mean the family's default.
    pub(super) fn tokens_json(&self) -> Json {
        let ends = if self.end_tokens.len() > 1 { json!(self.end_tokens) } else { json!(self.end_tokens.first()) };
        json!({"bos_token_id": self.start_token, "eos_token_id": ends}).into()
    }

    /// A `generation_config.json`. Our default sampling is left out, so that other programs keep theirs.
    pub(super) fn to_json(&self) -> Json {
        let Sampling { temperature, top_k, top_p, min_p, repeat_penalty } = self.sampling;
        let sampling = json!({
            "do_sample": temperature > 0.0,
            "temperature": (temperature > 0.0).then(|| real(temperature)),
            "top_k": top_k,
            "top_p": real(top_p),
            "min_p": (min_p > 0.0).then(|| real(min_p)),
            "repetition_penalty": real(repeat_penalty),
        });
        self.tokens_json().with((self.sampling != Sampling::default()).then(|| sampling.into()))
    }

    /// Takes the sampling settings that `generation_config.json` names.
    pub(super) fn read_sampling(&mut self, json: &Json) -> Result<()> {
        FACTORS_WE_LACK.iter().try_for_each(|key| json.allow(key, &[1.0]))?;
        json.refuse(&SWITCHES_WE_LACK)?;
        let real = |key, default, most: f32| {
            let value = json.get(key)?.unwrap_or(default);
            ensure!((0.0..=most).contains(&value), "`{key}` is {value}, which is out of range");
            Ok(value)
        };
        let (default, greedy) = (self.sampling, json.get("do_sample")? == Some(false));
        self.sampling = Sampling {
            temperature: if greedy { 0.0 } else { real("temperature", default.temperature, f32::MAX)? },
            // Some programs write -1 for off.
            top_k: json.get("top_k")?.map_or(default.top_k, |top_k: i32| top_k.max(0).cast_unsigned()),
            top_p: real("top_p", default.top_p, 1.0)?,
            min_p: real("min_p", default.min_p, 1.0)?,
            repeat_penalty: json.positive("repetition_penalty")?.unwrap_or(default.repeat_penalty),
        };
        Ok(())
    }
}
