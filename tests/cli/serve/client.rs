//! A blocking client of the server's API.

use serde_json::Value;
use std::{
    io::{BufRead, BufReader, Write},
    net::{SocketAddr, TcpStream},
    thread,
    time::{Duration, Instant},
};
use ureq::{Agent, AsSendBody, Body, http};

pub const CHAT: &str = "/v1/chat/completions";
pub const TEXT: &str = "/v1/completions";

/// Only a test that would otherwise hang waits this long.
const FOR_EVER: Duration = Duration::from_secs(120);

pub type Response = http::Response<Body>;

pub struct Client {
    pub address: SocketAddr,
    agent: Agent,
}

impl Client {
    pub fn new(address: SocketAddr) -> Self {
        let config = Agent::config_builder().proxy(None).http_status_as_error(false).timeout_global(Some(FOR_EVER));
        Self { address, agent: config.max_idle_connections(0).build().new_agent() }
    }

    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: impl AsSendBody) -> Response {
        let request = http::Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        self.agent.run(request.body(body).unwrap()).unwrap()
    }

    pub fn get(&self, path: &str) -> Response {
        self.send("GET", path, &[], ())
    }

    pub fn post(&self, path: &str, body: &Value) -> Response {
        self.send("POST", path, &[("content-type", "application/json")], body.to_string())
    }

    #[track_caller]
    pub fn ask(&self, path: &str, body: &Value) -> Value {
        body_of(self.post(path, body), 200)
    }

    pub fn health(&self) -> Value {
        body_of(self.get("/health"), 200)
    }

    /// The chunks of a stream that must end well.
    #[track_caller]
    pub fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        let mut body = body.clone();
        body["stream"] = true.into();
        finished(events(self.post(path, &body)))
    }

    /// Sends these bytes as they are. The test decides whether to read, and when to hang up.
    pub fn dial(&self, bytes: &str) -> TcpStream {
        let mut socket = TcpStream::connect(self.address).unwrap();
        socket.set_read_timeout(Some(FOR_EVER)).unwrap();
        socket.write_all(bytes.as_bytes()).unwrap();
        socket
    }

    pub fn dial_post(&self, path: &str, body: &Value) -> TcpStream {
        let body = body.to_string();
        self.dial(&format!("POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}", body.len()))
    }

    pub fn wait_until_idle(&self) {
        wait_until("the engine holds nothing", || {
            let health = self.health();
            ["running", "waiting", "held_pages"].iter().all(|&key| health[key] == 0)
        });
    }
}

#[track_caller]
pub fn body_of(response: Response, status: u16) -> Value {
    let (found, body) = (response.status(), serde_json::from_reader(BufReader::new(response.into_body().into_reader())).unwrap());
    assert_eq!(found, status, "{body}");
    body
}

/// Asserts an error in OpenAI's shape whose message has `words`, and returns it.
#[track_caller]
pub fn error_of(response: Response, status: u16, words: &str) -> Value {
    let error = body_of(response, status)["error"].take();
    assert!(error["message"].as_str().unwrap().contains(words), "{error} should say `{words}`");
    assert!(error["type"].is_string() && error.get("param").and(error.get("code")).is_some(), "{error}");
    error
}

/// The data of each server-sent event.
#[track_caller]
pub fn events(response: Response) -> impl Iterator<Item = String> {
    assert_eq!((response.status().as_u16(), response.body().mime_type()), (200, Some("text/event-stream")));
    BufReader::new(response.into_body().into_reader())
        .lines()
        .filter_map(|line| Some(line.unwrap().strip_prefix("data: ")?.into()))
}

#[track_caller]
pub fn finished(events: impl Iterator<Item = String>) -> Vec<Value> {
    let mut events = Vec::from_iter(events);
    assert_eq!(events.pop().unwrap(), "[DONE]");
    events.iter().map(|event| serde_json::from_str(event).unwrap()).collect()
}

/// One choice's parts, from a stream's chunks or a whole reply.
pub fn parts(replies: &[Value], index: usize) -> impl Iterator<Item = &Value> {
    replies.iter().flat_map(|reply| reply["choices"].as_array().unwrap()).filter(move |choice| choice["index"] == index)
}

pub fn text_of(replies: &[Value], index: usize) -> String {
    let text = |part: &Value| ["/text", "/message/content", "/delta/content"].iter().find_map(|way| part.pointer(way)).cloned();
    parts(replies, index).map(|part| text(part).unwrap().as_str().unwrap().to_owned()).collect()
}

#[track_caller]
pub fn wait_until(what: &str, mut happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !happened() {
        assert!(start.elapsed() < FOR_EVER, "it never happened that {what}");
        thread::sleep(Duration::from_millis(10));
    }
}
