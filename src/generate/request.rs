//! What is asked of an engine, and what comes back.

use super::{RequestId, stops::Stops};
use crate::{
    graph::{Choice, Sampling},
    text::TextStream,
};
use anyhow::Result;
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
        Ok(Output { request, token, logprob, text, finish, logits: None })
    }
}
