//! From the engine's tokens to a reply, whole or streamed. Each API gives the reply its own shape.

use super::{
    api_request::{ApiRequest, ReplyShape},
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
use std::{mem, sync::Arc, time::Duration};
use tokio::time::{Instant, timeout_at};

/// The tokens that follow a write within this time share the next one, unless the answer ends first. On a GPU, a write
/// for each token would cost the server and the client more than all else that they do for it.
const WRITE_INTERVAL: Duration = Duration::from_millis(4);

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
pub struct Events(Option<Vec<serde_json::Result<Event>>>);

impl Events {
    pub fn are_wanted(&self) -> bool {
        self.0.is_some()
    }

    fn is_empty(&self) -> bool {
        self.0.as_ref().is_none_or(Vec::is_empty)
    }

    pub fn push(&mut self, event: impl FnOnce(Event) -> serde_json::Result<Event>) {
        if let Some(events) = &mut self.0 {
            events.push(event(Event::default()));
        }
    }

    pub fn data(&mut self, data: impl Serialize) {
        self.push(|event| with_json(event, data));
    }

    /// An event that is named by the `type` in its data.
    pub fn typed(&mut self, data: Value) {
        self.push(|event| with_json(event.event(data["type"].as_str().unwrap_or_default()), &data));
    }
}

/// `Event::json_data` is slower, since it searches every key and value for line breaks by itself.
fn with_json(event: Event, data: impl Serialize) -> serde_json::Result<Event> {
    Ok(event.data(serde_json::to_string(&data)?))
}

#[derive(Clone, Copy, Default)]
pub struct TokenCounts {
    pub prompt: usize,
    /// The part of `prompt` that was found in the prefix cache.
    pub cached: usize,
    pub new: usize,
    /// The part of `new` that is reasoning.
    pub reasoning: usize,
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
    /// For each choice, the tokens since the last that gave reasoning. A token may give its text only with a later one.
    since_reasoning: Vec<usize>,
    prewarms: bool,
    _permits: Permits,
}

impl Delivery {
    pub fn new(reply: Box<dyn Reply>, api_request: &ApiRequest, record: Arc<Record>, permits: Permits) -> Self {
        let (requests, ReplyShape { n, prewarms, .. }) = (&api_request.requests, &api_request.shape);
        let prompt = requests.iter().step_by(*n).map(|request| request.prompt.len()).sum();
        let counts = TokenCounts { prompt, ..TokenCounts::default() };
        record.count(counts);
        let (cached, since_reasoning) = (vec![0; requests.len() / n], vec![0; requests.len()]);
        Self { reply, record, counts, n: *n, cached, since_reasoning, prewarms: *prewarms, _permits: permits }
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
        let rest = stream::unfold(Some((self, outputs, Instant::now())), |state| async {
            let ((mut this, mut outputs, due), mut events) = (state?, Events(Some(Vec::new())));
            let goes_on = this.gather(&mut outputs, due, &mut events).await;
            Some((events, goes_on.then(|| (this, outputs, Instant::now() + WRITE_INTERVAL))))
        });
        let events = stream::iter([opening]).chain(rest).flat_map(|events| stream::iter(events.0.unwrap_or_default()));
        // A proxy would hold the events back.
        ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::default())).into_response()
    }

    /// Gathers the events of one write, which leaves no sooner than `due`. Returns false if it ends the stream.
    async fn gather(&mut self, outputs: &mut OutputStream, due: Instant, events: &mut Events) -> bool {
        while events.is_empty() || Instant::now() < due {
            let next = if events.is_empty() { Ok(outputs.next().await) } else { timeout_at(due, outputs.next()).await };
            match next {
                Err(_elapsed) => break,
                Ok(Ok(Some((index, output)))) => self.add(index, output, events),
                Ok(Ok(None)) => {
                    self.reply.finish(self.counts, events);
                    self.record.end_stream(None);
                    return false;
                }
                Ok(Err(error)) => {
                    self.reply.fail(&error, events);
                    self.record.end_stream(Some(&error));
                    return false;
                }
            }
        }
        true
    }

    fn add(&mut self, index: usize, output: Output, events: &mut Events) {
        if index.is_multiple_of(self.n) {
            let more = output.cached.saturating_sub(self.cached[index / self.n]);
            self.cached[index / self.n] += more;
            self.counts.cached += more;
        }
        if !self.prewarms {
            self.counts.new += 1;
            self.since_reasoning[index] += 1;
            if !output.reasoning.is_empty() {
                self.counts.reasoning += mem::take(&mut self.since_reasoning[index]);
            }
            self.reply.add(index, output, events);
        }
        self.record.count(self.counts);
    }
}
