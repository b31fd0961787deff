//! From the engine's tokens to OpenAI's replies, whole or streamed.

use super::{
    api_request::{ApiRequest, Endpoint},
    error::ApiResult,
    logprobs::{Logprobs, Position},
    queue::OutputStream,
    served_model::ServedModel,
    served_model::unix_time,
};
use crate::{Finish, Output};
use axum::{
    Json,
    response::{
        IntoResponse, Response, Sse,
        sse::{Event, KeepAlive},
    },
};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};
use std::sync::Arc;

/// The state of one call's reply.
pub struct Reply {
    served: Arc<ServedModel>,
    endpoint: Endpoint,
    id: String,
    created: u64,
    streamed: bool,
    logprobs: bool,
    include_usage: bool,
    /// The number of choices for each prompt.
    n: usize,
    positions: Vec<Position>,
    prompt_tokens: usize,
    completion_tokens: usize,
    /// For each prompt, the tokens that its first choice found in the prefix cache.
    cached_tokens: Vec<usize>,
}

/// A choice, or in a stream the next part of one.
struct Part {
    index: usize,
    text: String,
    logprobs: Option<Logprobs>,
    finish: Option<Finish>,
}

#[derive(Serialize)]
struct Envelope<'a> {
    id: &'a str,
    object: &'static str,
    created: u64,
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
    Message {
        role: &'static str,
        content: String,
        refusal: (),
    },
    Delta {
        #[serde(skip_serializing_if = "Option::is_none")]
        role: Option<&'static str>,
        content: String,
    },
}

impl Reply {
    pub fn new(endpoint: Endpoint, api_request: &ApiRequest, served: Arc<ServedModel>) -> Self {
        let ApiRequest { ref requests, n, logprobs, stream, include_usage, .. } = *api_request;
        let kind = if endpoint == Endpoint::Chat { "chatcmpl" } else { "cmpl" };
        Self {
            served,
            endpoint,
            id: format!("{kind}-{:032x}", fastrand::u128(..)),
            created: unix_time(),
            streamed: stream,
            logprobs,
            include_usage,
            n,
            positions: requests.iter().map(|each| Position { previous: each.prompt.last().copied(), characters: 0 }).collect(),
            prompt_tokens: requests.iter().step_by(n).map(|request| request.prompt.len()).sum(),
            completion_tokens: 0,
            cached_tokens: vec![0; requests.len() / n],
        }
    }

    pub async fn whole(mut self, mut outputs: OutputStream) -> ApiResult<Response> {
        let mut parts = Vec::from_iter((0..self.positions.len()).map(|index| self.part(index)));
        while let Some((index, output)) = outputs.next().await? {
            self.add(&mut parts[index], output);
        }
        let choices = parts.into_iter().map(|part| self.choice(part)).collect();
        Ok(Json(self.envelope(choices, Some(self.usage()))).into_response())
    }

    /// Replies with server-sent events. If the request fails half way, the error is the last event.
    pub fn stream(self, outputs: OutputStream) -> Response {
        let opening = (0..self.positions.len()).filter(|_| self.endpoint == Endpoint::Chat).map(|index| {
            let content = Content::Delta { role: Some("assistant"), content: String::new() };
            self.event(Choice { index, content, logprobs: None, finish_reason: None })
        });
        let opening = stream::iter(Vec::from_iter(opening));
        let rest = stream::unfold(Some((self, outputs)), |state| async {
            let (mut reply, mut outputs) = state?;
            Some(match outputs.next().await {
                Ok(Some((index, output))) => (Vec::from_iter(reply.token_event(index, output)), Some((reply, outputs))),
                Ok(None) => (reply.closing_events(), None),
                Err(error) => (vec![Event::default().json_data(error.body())], None),
            })
        });
        let events = Sse::new(opening.chain(rest.flat_map(stream::iter))).keep_alive(KeepAlive::default());
        // A proxy would hold the events back.
        ([("x-accel-buffering", "no")], events).into_response()
    }

    /// `None` if the token gives nothing to show yet.
    fn token_event(&mut self, index: usize, output: Output) -> Option<Result<Event, axum::Error>> {
        let mut part = self.part(index);
        self.add(&mut part, output);
        (!part.text.is_empty() || part.finish.is_some() || self.logprobs).then(|| self.event(self.choice(part)))
    }

    fn closing_events(&self) -> Vec<Result<Event, axum::Error>> {
        let usage = self.include_usage.then(|| Event::default().json_data(self.envelope(Vec::new(), Some(self.usage()))));
        usage.into_iter().chain([Ok(Event::default().data("[DONE]"))]).collect()
    }

    fn event(&self, choice: Choice) -> Result<Event, axum::Error> {
        Event::default().json_data(self.envelope(vec![choice], self.include_usage.then_some(Value::Null)))
    }

    fn part(&self, index: usize) -> Part {
        Part { index, text: String::new(), logprobs: self.logprobs.then(|| Logprobs::new(self.endpoint)), finish: None }
    }

    fn add(&mut self, part: &mut Part, output: Output) {
        self.completion_tokens += 1;
        if part.index.is_multiple_of(self.n) {
            let cached = &mut self.cached_tokens[part.index / self.n];
            *cached = output.cached.max(*cached);
        }
        let is_end_token = output.finish == Some(Finish::Stop) && self.served.end_tokens.contains(&output.token);
        if let Some(logprobs) = part.logprobs.as_mut().filter(|_| !is_end_token) {
            logprobs.push(&output, &mut self.positions[part.index], &self.served.tokenizer);
        }
        part.text += &output.text;
        part.finish = output.finish;
    }

    fn choice(&self, Part { index, text, logprobs, finish }: Part) -> Choice {
        let content = match self.endpoint {
            Endpoint::Completions => Content::Text(text),
            Endpoint::Chat if self.streamed => Content::Delta { role: None, content: text },
            Endpoint::Chat => Content::Message { role: "assistant", content: text, refusal: () },
        };
        Choice { index, content, logprobs, finish_reason: finish }
    }

    fn envelope(&self, choices: Vec<Choice>, usage: Option<Value>) -> Envelope<'_> {
        let object = match self.endpoint {
            Endpoint::Completions => "text_completion",
            Endpoint::Chat if self.streamed => "chat.completion.chunk",
            Endpoint::Chat => "chat.completion",
        };
        Envelope { id: &self.id, object, created: self.created, model: &self.served.name, choices, usage }
    }

    fn usage(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens.iter().sum::<usize>()},
        })
    }
}
