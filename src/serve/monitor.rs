//! A line of log for each call, and Prometheus metrics. Neither holds anything that a client wrote.

use super::{Logger, error::ApiError, reply::TokenCounts, served_model::Models};
use crate::generate::Usage;
use axum::http::{Method, StatusCode};
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use std::{
    fmt::{self, Write},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

/// nginx's status for a client that hung up before its answer was complete.
const CLIENT_LEFT: u16 = 499;
const MAX_PARAM_BYTES: usize = 64;

type Labels = Vec<(&'static str, String)>;
type Histograms = Family<Labels, Histogram, fn() -> Histogram>;

pub struct Monitor {
    log: Option<Logger>,
    registry: Registry,
    requests: Family<Labels, Counter>,
    tokens: [Family<Labels, Counter>; 3],
    seconds: [Histograms; 2],
    load: [Family<Labels, Gauge>; 5],
}

impl Monitor {
    pub fn new(log: Option<Logger>) -> Self {
        fn register<M: prometheus_client::registry::Metric + Clone>(
            registry: &mut Registry,
            (name, help): (&str, &str),
            metric: M,
        ) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("shadelm");
        let requests = register(&mut registry, ("requests", "Calls that have ended"), Family::default());
        let tokens = [
            ("prompt_tokens", "Tokens in prompts"),
            ("cached_tokens", "Tokens of prompts that were found in the cache"),
            ("generation_tokens", "New tokens"),
        ];
        let tokens = tokens.map(|name| register(&mut registry, name, Family::default()));
        let seconds =
            [("time_to_first_token_seconds", "From a call to its first token"), ("request_seconds", "From a call to its end")];
        let histogram: fn() -> Histogram = || Histogram::new(exponential_buckets(1.0 / 128.0, 2.0, 17));
        let seconds = seconds.map(|name| register(&mut registry, name, Family::new_with_constructor(histogram)));
        let load = [
            ("requests_running", "Answers in the batch"),
            ("requests_waiting", "Answers that wait for room"),
            ("held_pages", "Pages of the KV cache that requests hold"),
            ("cached_pages", "Pages that only the prefix cache keeps"),
            ("pages", "Pages that the KV cache can have"),
        ];
        let load = load.map(|name| register(&mut registry, name, Family::default()));
        Self { log, registry, requests, tokens, seconds, load }
    }

    /// The metrics in the OpenMetrics text format.
    pub fn encode(&self, models: &Models, usages: &[Usage]) -> Result<String, fmt::Error> {
        for (served, &Usage { running, waiting, held_pages, cached_pages, pages }) in models.all.iter().zip(usages) {
            let label = model_label(&served.name);
            for (gauge, value) in self.load.iter().zip([running, waiting, held_pages, cached_pages, pages]) {
                gauge.get_or_create(&label).set(value as i64);
            }
            // Prometheus sees no increase in a series that first appears above zero.
            self.tokens.iter().for_each(|counter| drop(counter.get_or_create(&label)));
            self.seconds.iter().for_each(|histogram| drop(histogram.get_or_create(&label)));
        }
        let mut text = String::new();
        encode(&mut text, &self.registry).map(|()| text)
    }
}

fn model_label(name: &str) -> Labels {
    vec![("model", name.into())]
}

/// What is known of one call. It is logged and counted when its last owner drops it.
pub struct Record {
    monitor: Arc<Monitor>,
    start: Instant,
    method: Method,
    /// The route's pattern, which unlike the path is none of the client's text.
    route: String,
    facts: Mutex<Facts>,
}

#[derive(Default)]
struct Facts {
    status: Option<StatusCode>,
    is_streaming: bool,
    model: Option<String>,
    key: Option<usize>,
    param: Option<String>,
    counts: TokenCounts,
    first_token: Option<Duration>,
}

impl Record {
    pub fn new(monitor: Arc<Monitor>, method: Method, route: &str) -> Self {
        Self { monitor, start: Instant::now(), method, route: route.into(), facts: Mutex::default() }
    }

    fn facts(&self) -> MutexGuard<'_, Facts> {
        self.facts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_key(&self, key: usize) {
        self.facts().key = Some(key);
    }

    pub fn set_model(&self, name: &str) {
        self.facts().model = Some(name.into());
    }

    pub fn set_status(&self, status: StatusCode, error: Option<&ApiError>) {
        // An unknown parameter is named by the client, so only one that looks like a name is kept.
        let is_name = |param: &String| {
            param.len() <= MAX_PARAM_BYTES && param.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.[]".contains(&byte))
        };
        let mut facts = self.facts();
        (facts.status, facts.param) = (Some(status), error.and_then(|error| error.param.clone()).filter(is_name));
    }

    pub fn count(&self, counts: TokenCounts) {
        let mut facts = self.facts();
        facts.counts = counts;
        if counts.new > 0 {
            facts.first_token.get_or_insert_with(|| self.start.elapsed());
        }
    }

    pub fn start_stream(&self) {
        self.facts().is_streaming = true;
    }

    pub fn end_stream(&self, error: Option<&ApiError>) {
        self.set_status(error.map_or(StatusCode::OK, |error| error.status), error);
        self.facts().is_streaming = false;
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let (monitor, elapsed, facts) = (&self.monitor, self.start.elapsed(), self.facts());
        let status = facts.status.filter(|_| !facts.is_streaming).map_or(CLIENT_LEFT, |status| status.as_u16());
        // Health checks, scrapes and the page's files would drown the rest.
        if status < 400 && !self.route.starts_with("/v1/") {
            return;
        }
        monitor.requests.get_or_create(&vec![("route", self.route.clone()), ("status", status.to_string())]).inc();
        let known = [Method::GET, Method::HEAD, Method::POST, Method::OPTIONS].contains(&self.method);
        let (time, method) = (jiff::Timestamp::now(), if known { self.method.as_str() } else { "-" });
        let mut line = format!("{time:.0} {method} {} status={status} ms={}", self.route, elapsed.as_millis());
        facts.key.iter().for_each(|key| _ = write!(line, " key={}", key + 1));
        facts.param.iter().for_each(|param| _ = write!(line, " param={param}"));
        if let Some(model) = &facts.model {
            let (TokenCounts { prompt, cached, new, .. }, label) = (facts.counts, model_label(model));
            _ = write!(line, " model={model:?} prompt={prompt} cached={cached} new={new}");
            for (counter, count) in monitor.tokens.iter().zip([prompt, cached, new]) {
                counter.get_or_create(&label).inc_by(count as u64);
            }
            for (histogram, time) in monitor.seconds.iter().zip([facts.first_token, Some(elapsed)]) {
                time.iter().for_each(|time| histogram.get_or_create(&label).observe(time.as_secs_f64()));
            }
        }
        monitor.log.iter().for_each(|log| log(&line));
    }
}
