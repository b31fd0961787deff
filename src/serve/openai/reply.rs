//! The replies of `/v1/chat/completions` and `/v1/completions`.

use super::logprobs::{Logprobs, Position};
use crate::{
    Finish, Output,
    serve::{
        api_request::{ApiRequest, Endpoint, ReplyShape},
        error::{ApiError, ApiResult},
        reply::{Events, Reply, TokenCounts, new_id},
        served_model::ServedModel,
    },
    text::ToolCallDelta,
};
use axum::{
    Json,
    response::{IntoResponse, Response},
};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};
use std::{mem, sync::Arc};

pub struct CompletionReply {
    served: Arc<ServedModel>,
    endpoint: Endpoint,
    id: String,
    created: i64,
    streamed: bool,
    include_usage: bool,
    echoes: bool,
    positions: Vec<Position>,
    /// For each choice, what has not been sent yet.
    parts: Vec<Part>,
}

/// A choice, or in a stream the next part of one.
#[derive(Default)]
struct Part {
    reasoning: String,
    text: String,
    calls: Vec<ToolCallDelta>,
    logprobs: Option<Logprobs>,
    finish: Option<Finish>,
}

#[derive(Serialize)]
struct Envelope<'a> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    choices: Vec<Choice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

#[derive(Serialize)]
struct Choice {
    index: usize,
    #[serde(flatten)]
    content: Content,
    logprobs: Option<Logprobs>,
    finish_reason: Option<Finish>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Content {
    Text(String),
    Message(Message),
    Delta(Message),
}

/// An answer, or in a stream the next part of one.
#[derive(Default, Serialize)]
struct Message {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: Option<String>,
    /// It is null in a whole answer, and absent from a part.
    #[serde(skip_serializing_if = "Option::is_none")]
    refusal: Option<()>,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning_content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Value>,
}

impl CompletionReply {
    /// With `echo` and `logprobs`, `scores` has for each prompt an output for every token but its first.
    pub fn new(endpoint: Endpoint, api_request: &ApiRequest, scores: &[Vec<Output>]) -> ApiResult<Self> {
        let ApiRequest { served, requests, shape: ReplyShape { n, logprobs, include_usage, echo, .. }, stream, .. } = api_request;
        let (mut parts, mut positions) = (Vec::new(), Vec::new());
        for (index, request) in requests.iter().enumerate() {
            let mut part = Part { logprobs: logprobs.then(|| Logprobs::new(endpoint)), ..Part::default() };
            let mut position = Position { previous: request.prompt.last().copied(), characters: 0 };
            if let Some(texts) = echo {
                let decoded = || served.tokenizer.decode(&request.prompt).map_err(ApiError::internal);
                part.text = texts[index / n].clone().map_or_else(decoded, Ok)?;
                part.finish = (request.max_tokens == Some(0)).then_some(Finish::Length);
                if let (Some(logprobs), Some(&first)) = (&mut part.logprobs, request.prompt.first()) {
                    position = logprobs.push_first(first, &part.text, &served.tokenizer);
                    scores[index / n].iter().for_each(|output| logprobs.push(output, &mut position, &served.tokenizer));
                }
            }
            parts.push(part);
            positions.push(position);
        }
        Ok(Self {
            served: served.clone(),
            endpoint,
            id: new_id(if endpoint == Endpoint::Chat { "chatcmpl-" } else { "cmpl-" }),
            created: Timestamp::now().as_second(),
            streamed: *stream,
            include_usage: *include_usage,
            echoes: echo.is_some(),
            positions,
            parts,
        })
    }

    /// Takes what has not been sent of a choice.
    fn take_choice(&mut self, index: usize) -> Choice {
        let empty =
            Part { logprobs: self.parts[index].logprobs.as_ref().map(|_| Logprobs::new(self.endpoint)), ..Part::default() };
        let Part { reasoning, text, calls, logprobs, finish } = mem::replace(&mut self.parts[index], empty);
        if self.endpoint == Endpoint::Completions {
            return Choice { index, content: Content::Text(text), logprobs, finish_reason: finish };
        }
        let message = Message {
            content: (self.streamed || calls.is_empty() || !text.is_empty()).then_some(text),
            reasoning_content: reasoning,
            tool_calls: calls.into_iter().map(|call| call_json(call, self.streamed)).collect(),
            ..Message::default()
        };
        let content = match self.streamed {
            true => Content::Delta(message),
            false => Content::Message(Message { role: Some("assistant"), refusal: Some(()), ..message }),
        };
        Choice { index, content, logprobs, finish_reason: finish }
    }

    fn send(&self, choice: Choice, events: &mut Events) {
        events.data(self.envelope(vec![choice], self.include_usage.then_some(Value::Null)));
    }

    fn envelope(&self, choices: Vec<Choice>, usage: Option<Value>) -> Envelope<'_> {
        let object = match self.endpoint {
            Endpoint::Chat if self.streamed => "chat.completion.chunk",
            Endpoint::Chat => "chat.completion",
            _ => "text_completion",
        };
        Envelope { id: &self.id, object, created: self.created, model: &self.served.name, choices, usage }
    }
}

fn call_json(ToolCallDelta { index, name, arguments }: ToolCallDelta, streamed: bool) -> Value {
    let mut call = match name {
        Some(name) => json!({"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": arguments}}),
        None => json!({"function": {"arguments": arguments}}),
    };
    if streamed {
        call["index"] = index.into();
    }
    call
}

impl Reply for CompletionReply {
    fn start(&mut self, _: TokenCounts, events: &mut Events) {
        for index in 0..if events.are_wanted() { self.parts.len() } else { 0 } {
            if self.endpoint == Endpoint::Chat {
                let content =
                    Content::Delta(Message { role: Some("assistant"), content: Some(String::new()), ..Message::default() });
                self.send(Choice { index, content, logprobs: None, finish_reason: None }, events);
            } else if self.echoes {
                let choice = self.take_choice(index);
                self.send(choice, events);
            }
        }
    }

    fn add(&mut self, index: usize, output: Output, events: &mut Events) {
        let part = &mut self.parts[index];
        // A program that scores a prompt counts on one entry after it, whatever the token.
        let is_end_token =
            output.finish.is_some_and(|why| why != Finish::Length) && self.served.end_tokens.contains(&output.token);
        if let Some(logprobs) = part.logprobs.as_mut().filter(|_| !is_end_token || self.echoes) {
            logprobs.push(&output, &mut self.positions[index], &self.served.tokenizer);
        }
        part.reasoning += &output.reasoning;
        part.text += &output.text;
        for call in output.tool_calls {
            match part.calls.last_mut().filter(|last| last.index == call.index) {
                Some(last) => last.arguments += &call.arguments,
                None => part.calls.push(call),
            }
        }
        part.finish = output.finish;
        let is_empty = part.reasoning.is_empty() && part.text.is_empty() && part.calls.is_empty();
        if events.are_wanted() && (!is_empty || part.finish.is_some() || part.logprobs.is_some()) {
            let choice = self.take_choice(index);
            self.send(choice, events);
        }
    }

    fn finish(&mut self, TokenCounts { prompt, cached, new, reasoning }: TokenCounts, events: &mut Events) -> Response {
        let usage = json!({
            "prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": cached}, "completion_tokens_details": {"reasoning_tokens": reasoning},
        });
        if self.include_usage {
            events.data(self.envelope(Vec::new(), Some(usage.clone())));
        }
        events.push(|event| Ok(event.data("[DONE]")));
        let choices = (0..self.parts.len()).map(|index| self.take_choice(index)).collect();
        Json(self.envelope(choices, Some(usage))).into_response()
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.data(error.body());
    }
}
