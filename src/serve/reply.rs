//! From the engine's tokens to a reply, whole or streamed. Each API gives the reply its own shape.

use super::{
    api_request::ApiRequest,
    error::{ApiError, ApiResult},
    monitor::Record,
    queue::{OutputStream, Permits},
};
use crate::Output;
use axum::response::{
    IntoResponse, Response, Sse,
    sse::{Event, KeepAlive},
};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::Value;
use std::sync::Arc;

pub trait Reply: Send {
    fn start(&mut self, counts: TokenCounts, events: &mut Events);

    /// Takes the next token of the choice `index`.
    fn add(&mut self, index: usize, output: Output, events: &mut Events);

    /// Returns the whole reply, which a stream has no use for.
    fn finish(&mut self, counts: TokenCounts, events: &mut Events) -> Response;

    /// The last event of a stream that fails half way.
    fn fail(&mut self, error: &ApiError, events: &mut Events);
}

/// The events that are ready to be sent. A reply that is not streamed has none.
pub struct Events(Option<Vec<Result<Event, axum::Error>>>);

impl Events {
    pub fn are_wanted(&self) -> bool {
        self.0.is_some()
    }

    pub fn push(&mut self, event: impl FnOnce(Event) -> Result<Event, axum::Error>) {
        if let Some(events) = &mut self.0 {
            events.push(event(Event::default()));
        }
    }

    pub fn data(&mut self, data: impl Serialize) {
        self.push(|event| event.json_data(data));
    }

    /// An event that is named by the `type` in its data.
    pub fn typed(&mut self, data: Value) {
        self.push(|event| event.event(data["type"].as_str().unwrap_or_default()).json_data(&data));
    }
}

#[derive(Clone, Copy, Default)]
pub struct TokenCounts {
    pub prompt: usize,
    /// The part of `prompt` that was found in the prefix cache.
    pub cached: usize,
    pub new: usize,
}

/// A name for a reply or a part of one, which no other has.
pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{:032x}", fastrand::u128(..))
}

/// Carries one call's tokens to its client.
pub struct Delivery {
    reply: Box<dyn Reply>,
    record: Arc<Record>,
    counts: TokenCounts,
    /// The number of choices for each prompt.
    n: usize,
    /// For each prompt, the tokens that its first choice found in the prefix cache.
    cached: Vec<usize>,
    _permits: Permits,
}

impl Delivery {
    pub fn new(reply: Box<dyn Reply>, api_request: &ApiRequest, record: Arc<Record>, permits: Permits) -> Self {
        let (requests, n) = (&api_request.requests, api_request.shape.n);
        let counts =
            TokenCounts { prompt: requests.iter().step_by(n).map(|request| request.prompt.len()).sum(), cached: 0, new: 0 };
        record.count(counts);
        Self { reply, record, counts, n, cached: vec![0; requests.len() / n], _permits: permits }
    }

    pub async fn whole(mut self, mut outputs: OutputStream) -> ApiResult<Response> {
        let events = &mut Events(None);
        self.reply.start(self.counts, events);
        while let Some((index, output)) = outputs.next().await? {
            self.add(index, output, events);
        }
        Ok(self.reply.finish(self.counts, events))
    }

    /// Replies with server-sent events. If the request fails half way, the error is the last event.
    pub fn stream(mut self, outputs: OutputStream) -> Response {
        let mut opening = Events(Some(Vec::new()));
        self.reply.start(self.counts, &mut opening);
        self.record.start_stream();
        let rest = stream::unfold(Some((self, outputs)), |state| async {
            let ((mut this, mut outputs), mut events) = (state?, Events(Some(Vec::new())));
            match outputs.next().await {
                Ok(Some((index, output))) => {
                    this.add(index, output, &mut events);
                    return Some((events, Some((this, outputs))));
                }
                Ok(None) => {
                    this.reply.finish(this.counts, &mut events);
                    this.record.end_stream(None);
                }
                Err(error) => {
                    this.reply.fail(&error, &mut events);
                    this.record.end_stream(Some(&error));
                }
            }
            Some((events, None))
        });
        let events = stream::iter([opening]).chain(rest).flat_map(|events| stream::iter(events.0.unwrap_or_default()));
        // A proxy would hold the events back.
        ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::default())).into_response()
    }

    fn add(&mut self, index: usize, output: Output, events: &mut Events) {
        self.counts.new += 1;
        if index.is_multiple_of(self.n) {
            let more = output.cached.saturating_sub(self.cached[index / self.n]);
            self.cached[index / self.n] += more;
            self.counts.cached += more;
        }
        self.record.count(self.counts);
        self.reply.add(index, output, events);
    }
}
