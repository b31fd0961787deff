//! What is asked of an engine, and what comes back.

use crate::{
    graph::{Choice, Sampling},
    text::{AnswerFormat, ToolCallDelta},
};
use anyhow::{Error, Result, bail, ensure};
use serde::Serialize;

/// Names a request to an engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

/// A prompt to continue. [`super::Engine::request`] makes one with the model's own defaults.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// Token ids, fed as they are: no BOS is added.
    pub prompt: Vec<u32>,
    /// The most new tokens. With `None`, only the context limits them.
    pub max_tokens: Option<usize>,
    /// The default comes from the model's `generation_config.json`.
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
    /// For a chat: sets the reasoning and the tool calls apart from the text, and holds each call to its tool's schema.
    pub answer_format: Option<AnswerFormat>,
    /// How many of the likeliest tokens come with each output, at most 20.
    pub top_logprobs: usize,
    /// Subtracted from the logit of each token that this request has generated. From -2 to 2.
    pub presence_penalty: f32,
    /// As `presence_penalty`, once for each time that the token was generated.
    pub frequency_penalty: f32,
    /// Added to the logits of these tokens, at most 1,024 of them. From -100 to 100.
    pub logit_bias: Vec<(u32, f32)>,
    /// Only requests with the same salt find each other's prompts in the cache. Give each user a different one.
    pub cache_salt: u64,
}

impl Request {
    /// The longest [`Self::schema`], written without spaces.
    pub const MAX_SCHEMA_BYTES: usize = 64 << 10;
}

/// Fails on a prompt that is empty, is longer than the `context` or has an id past the vocabulary.
pub fn check_prompt(prompt: &[u32], context: usize, vocab: usize) -> Result<()> {
    ensure!(!prompt.is_empty(), "the prompt is empty");
    check_tokens(prompt, prompt.len(), context, vocab)
}

/// The `tokens` belong to a sequence that takes this many `positions`.
pub fn check_tokens(tokens: &[u32], positions: usize, context: usize, vocab: usize) -> Result<()> {
    ensure!(positions <= context, "the prompt has {positions} tokens, but the context holds {context}");
    match tokens.iter().find(|&&id| id as usize >= vocab) {
        Some(id) => bail!("token id {id} is out of range: the model has {vocab} tokens"),
        None => Ok(()),
    }
}

/// One new token.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// The id that [`super::Engine::add`] returned.
    pub request: RequestId,
    /// An end token is an output too.
    pub token: u32,
    /// The token's log-probability, before any penalty, bias, schema or temperature.
    pub logprob: f32,
    /// The text that this token completes. It is empty for an end token, for part of a character or of a stop string,
    /// and without a tokenizer.
    pub text: String,
    /// As `text`, for the reasoning that comes before it. Only a request with an [`AnswerFormat`] has any.
    pub reasoning: String,
    /// The parts of tool calls that this token completes. They come after the text.
    pub tool_calls: Vec<ToolCallDelta>,
    /// The stop string that ended the text, if one did.
    pub stop_string: Option<String>,
    /// Set on a request's last output.
    pub finish: Option<Finish>,
    /// `[vocab]`, on the first output of a request that set [`Request::logits`].
    pub logits: Option<Vec<f32>>,
    /// On the one output of [`super::Engine::add_embedding`], whose token and text mean nothing.
    pub embedding: Option<Vec<f32>>,
    /// The [`Request::top_logprobs`] likeliest tokens, best first, with the same kind of log-probability.
    pub top: Vec<Choice>,
    /// The tokens of the prompt that were found in the cache, and not run again.
    pub cached: usize,
}

/// Why one request ended early. The others go on.
#[derive(Debug)]
pub struct Failure {
    /// The request gives no more outputs, and its pages are free.
    pub request: RequestId,
    /// Logits that are not finite, a schema that no token can continue, or a prompt that the device has no memory for.
    pub error: Error,
}

/// Why an answer ended. It serializes as OpenAI's `finish_reason`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Finish {
    /// An end token, a stop string, or the end of the JSON that a schema asks for.
    Stop,
    /// The token limit or a full context.
    Length,
    /// The answer is complete, and calls tools.
    ToolCalls,
}

/// How busy an engine is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    /// Requests that have been admitted to the batch.
    pub running: usize,
    /// Requests that wait for room in the KV cache or in the batch.
    pub waiting: usize,
    /// Pages of 16 tokens that requests, and the sequences of `forward`, hold.
    pub held_pages: usize,
    /// Pages that only the prefix cache keeps, in case a later prompt starts the same way.
    pub cached_pages: usize,
    /// All the pages that the cache can have.
    pub pages: usize,
}
