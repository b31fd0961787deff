//! What is asked of an engine, and what comes back.

use super::{RequestId, stops::Stops};
use crate::{
    graph::{Choice, Sampling},
    text::TextStream,
};
use anyhow::{Error, Result};
use serde::Serialize;

/// A prompt to continue. [`super::Engine::request`] makes one with the model's own defaults.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    pub prompt: Vec<u32>,
    /// The most new tokens. With `None`, only the context limits them.
    pub max_tokens: Option<usize>,
    pub sampling: Sampling,
    /// 0 takes a fresh seed.
    pub seed: u64,
    /// The text ends just before the first of these.
    pub stop: Vec<String>,
    /// Go on past an end token, and keep its text.
    pub ignore_eos: bool,
    /// Return the logits that follow the prompt, with the first token.
    pub logits: bool,
    /// A JSON schema that the text must fit. The request ends when the JSON is complete.
    pub schema: Option<serde_json::Value>,
    /// How many of the likeliest tokens come with each output, at most 20.
    pub top_logprobs: usize,
    /// Subtracted from the logit of each token that this request has generated. From -2 to 2.
    pub presence_penalty: f32,
    /// As `presence_penalty`, once for each time that the token was generated.
    pub frequency_penalty: f32,
    /// Added to the logits of these tokens. From -100 to 100.
    pub logit_bias: Vec<(u32, f32)>,
}

/// One new token.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    pub request: RequestId,
    pub token: u32,
    /// Before the penalty and the temperature.
    pub logprob: f32,
    /// The text that this token completes. It is empty for an end token, for part of a character or of a stop string,
    /// and without a tokenizer.
    pub text: String,
    /// Set on a request's last output.
    pub finish: Option<Finish>,
    pub logits: Option<Vec<f32>>,
    /// The [`Request::top_logprobs`] likeliest tokens, best first, before any penalty and the temperature.
    pub top: Vec<Choice>,
    /// The tokens of the prompt that were found in the cache, and not run again.
    pub cached: usize,
}

/// Why one request ended early. The others go on.
#[derive(Debug)]
pub struct Failure {
    pub request: RequestId,
    pub error: Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    /// An end token or a stop string.
    Stop,
    /// The token limit or a full context.
    Length,
}

/// A request's progress as the host has seen it.
pub(super) struct Answer {
    pub remaining: usize,
    pub ends_at_eos: bool,
    pub wants_logits: bool,
    pub stream: Option<TextStream>,
    pub stops: Stops,
}

impl Answer {
    /// Exactly `count` tokens, with no text.
    pub fn ids(count: usize) -> Self {
        Self { remaining: count, ends_at_eos: false, wants_logits: false, stream: None, stops: Stops::new(Vec::new()) }
    }

    pub fn take(&mut self, request: RequestId, Choice { token, logprob }: Choice, end_tokens: &[u32]) -> Result<Output> {
        self.remaining -= 1;
        let ended = self.ends_at_eos && end_tokens.contains(&token);
        let last = ended || self.remaining == 0;
        let mut text = String::new();
        if let Some(stream) = &mut self.stream {
            if !ended {
                stream.push(token, &mut text)?;
            }
            if last {
                stream.finish(&mut text);
            }
        }
        let stopped = self.stops.filter(&mut text, last) || ended;
        let finish = if stopped { Some(Finish::Stop) } else { last.then_some(Finish::Length) };
        Ok(Output { request, token, logprob, text, finish, logits: None, top: Vec::new(), cached: 0 })
    }
}
