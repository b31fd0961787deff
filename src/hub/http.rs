//! Requests to the hub: the token, redirects, timeouts and retries.

use super::settings::Hub;
use anyhow::{Result, anyhow};
use std::{
    cell::Cell,
    fmt,
    io::{self, ErrorKind, Write},
    ops::Range,
    sync::Arc,
    time::Duration,
};
use ureq::{
    Agent, Body,
    http::{self, Method},
    tls::{RootCerts, TlsConfig},
};

const MAX_RETRIES: u32 = 5;
const MAX_REDIRECTS: usize = 10;
const MAX_BACKOFF: Duration = Duration::from_secs(8);
/// Twice the window of the hub's rate limits. If the hub asks for a longer wait, the download fails instead.
const MAX_WAIT: Duration = Duration::from_secs(600);
/// How long a cached model waits to hear whether its branch has moved.
const BRIEF_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_LISTING_BYTES: u64 = 64 << 20;

pub type Response = http::Response<Body>;

/// A request that the network or the server failed.
#[derive(Debug)]
pub enum Failure {
    Status { code: u16, retry_after: Option<Duration> },
    Network(ureq::Error),
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Status { code, retry_after: None } => write!(out, "HTTP status {code}"),
            Self::Status { code, retry_after: Some(wait) } => write!(out, "HTTP status {code} for the next {} s", wait.as_secs()),
            Self::Network(ureq::Error::Timeout(_)) => write!(out, "the server did not answer in time"),
            Self::Network(ureq::Error::Io(error)) => error.fmt(out),
            Self::Network(error) => error.fmt(out),
        }
    }
}

impl std::error::Error for Failure {}

pub struct Client<'a> {
    hub: &'a Hub,
    agent: Agent,
    /// Whether the hub has ever answered. Only then is every network error worth a retry.
    reached: Cell<bool>,
    /// How many tries have failed since the last one that made progress.
    failures: Cell<u32>,
}

impl<'a> Client<'a> {
    pub fn new(hub: &'a Hub) -> Self {
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds in a fraction of aws-lc's time")]
        let crypto = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(crypto);
        let config = Agent::config_builder().tls_config(tls.build()).proxy(hub.proxy.clone());
        let config = config.user_agent(concat!("shadelm/", env!("CARGO_PKG_VERSION"))).accept_encoding("identity");
        let agent = config.http_status_as_error(false).max_redirects(0).build().new_agent();
        Self { hub, agent, reached: Cell::new(false), failures: Cell::new(0) }
    }

    pub fn url(&self, path: &str) -> String {
        format!("{}/{path}", self.hub.endpoint)
    }

    /// Downloads a whole response body, with retries.
    pub fn read(&self, url: &str) -> Result<Vec<u8>> {
        self.retry(|| read_body(self.send(Method::GET, url, None, self.hub.metadata_timeout)?))
    }

    /// As [`Self::read`], with one short try.
    pub fn read_briefly(&self, url: &str) -> Result<Vec<u8>> {
        read_body(self.send(Method::GET, url, None, BRIEF_TIMEOUT.min(self.hub.metadata_timeout))?)
    }

    /// The headers that describe a file.
    pub fn head(&self, url: &str) -> Result<Response> {
        self.retry(|| self.send(Method::HEAD, url, None, self.hub.metadata_timeout))
    }

    /// One try at a file, or at a part of it. A server may send the whole file all the same.
    pub fn get(&self, url: &str, range: Option<Range<u64>>) -> Result<Response> {
        self.send(Method::GET, url, range, self.hub.download_timeout)
    }

    /// Resets the count of failures, so that the current [`Self::retry`] has all its tries again.
    pub fn made_progress(&self) {
        self.failures.set(0);
    }

    /// Repeats `attempt` while it ends in a [`Failure`] that may pass.
    pub fn retry<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        self.made_progress();
        loop {
            let error = match attempt() {
                Ok(result) => return Ok(result),
                Err(error) => error,
            };
            let failures = self.failures.replace(self.failures.get() + 1);
            let backoff = MAX_BACKOFF.min(Duration::from_secs(1 << failures));
            let wait = match error.downcast_ref() {
                Some(Failure::Status { code: 408 | 429 | 500..=599, retry_after }) => {
                    retry_after.unwrap_or_default().max(backoff)
                }
                Some(Failure::Network(cause)) if self.reached.get() || is_interruption(cause) => backoff,
                _ => return Err(error),
            };
            if failures == MAX_RETRIES || wait > MAX_WAIT {
                return Err(error);
            }
            note(format_args!("{}: {error}; trying again in {} s", self.hub.endpoint, wait.as_secs()));
            (self.hub.sleep)(wait);
        }
    }

    fn send(&self, method: Method, url: &str, range: Option<Range<u64>>, timeout: Duration) -> Result<Response> {
        let (mut url, timeout) = (url.to_owned(), Some(timeout));
        for _ in 0..MAX_REDIRECTS {
            let mut request = http::Request::builder().method(&method).uri(&url);
            // Large files are redirected to other hosts, which must not see the token.
            if let Some(token) = self.hub.token.as_ref().filter(|_| url.starts_with(&self.url(""))) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if let Some(range) = &range {
                request = request.header("range", format!("bytes={}-{}", range.start, range.end - 1));
            }
            let config = self.agent.configure_request(request.body(())?).timeout_resolve(timeout).timeout_connect(timeout);
            let request = config.timeout_per_read(timeout).timeout_per_write(timeout).build();
            let response = self.agent.run(request).map_err(Failure::Network)?;
            self.reached.set(true);

            let status = response.status();
            // The redirect to a large file carries its hash and size, and the host behind it knows neither.
            if status.is_success()
                || method == Method::HEAD && status.is_redirection() && header(&response, LINKED_SIZE).is_some()
            {
                return Ok(response);
            }
            url = match header(&response, "location").filter(|_| status.is_redirection()) {
                Some(path) if path.starts_with('/') => Vec::from_iter(url.split('/').take(3)).join("/") + path,
                Some(url) => url.into(),
                None => return Err(Failure::Status { code: status.as_u16(), retry_after: retry_after(&response) }.into()),
            };
        }
        Err(anyhow!("the server redirects more than {MAX_REDIRECTS} times"))
    }
}

pub const LINKED_SIZE: &str = "x-linked-size";

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn read_body(mut response: Response) -> Result<Vec<u8>> {
    Ok(response.body_mut().with_config().limit(MAX_LISTING_BYTES).read_to_vec().map_err(Failure::Network)?)
}

/// Whether a server was there and the exchange broke off. With no network at all, an error at once is more use than a wait.
fn is_interruption(error: &ureq::Error) -> bool {
    match error {
        ureq::Error::Io(error) => matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof),
        error => matches!(error, ureq::Error::Timeout(_)),
    }
}

/// The wait that the server asks for: `Retry-After` in seconds or as a date, or else the hub's `RateLimit: "api";r=0;t=55`.
fn retry_after(response: &Response) -> Option<Duration> {
    let limit = header(response, "ratelimit").filter(|_| response.status() == 429);
    let reset = || limit?.split([';', ',']).find_map(|part| part.trim().strip_prefix("t="));
    let text = header(response, "retry-after").or_else(reset)?;
    let until_date = || jiff::fmt::rfc2822::parse(text).ok()?.timestamp().duration_since(jiff::Timestamp::now()).try_into().ok();
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}

/// Tells the user on stderr why a download waits or falls back. A closed stderr is no reason to stop.
pub fn note(message: fmt::Arguments) {
    let _ = writeln!(io::stderr(), "{message}");
}
