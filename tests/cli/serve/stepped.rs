//! A server in this process, whose device takes a step only when the test allows it.

use super::*;
use shadelm::{
    Device, Engine, Math, Model, Options, Result,
    graph::{self, Backend, Capacity, Choice, Stats, Step, Timing},
    serve::{self, ServerSettings},
};
use std::{
    io,
    net::TcpStream,
    sync::mpsc::{Receiver, SyncSender, sync_channel},
    thread::{self, JoinHandle},
    time::Duration,
};

enum Cue {
    Step,
    /// A step whose logits are not finite.
    Spoil,
    Fail,
    Panic,
}

/// It runs freely once the test has dropped its end of `cues`.
struct Gated {
    device: Box<dyn Backend>,
    cues: Receiver<Cue>,
    spoiled: bool,
}

impl Backend for Gated {
    fn submit(&mut self, step: &Step) -> Result<()> {
        match self.cues.recv() {
            Ok(Cue::Fail) => Err(io::Error::other("the device is lost").into()),
            Ok(Cue::Panic) => panic!("as the test asked"),
            cue => {
                self.spoiled = matches!(cue, Ok(Cue::Spoil));
                self.device.submit(step)
            }
        }
    }

    fn device(&self) -> &str {
        self.device.device()
    }

    fn capacity(&self) -> Capacity {
        self.device.capacity()
    }

    fn collect(&mut self, choices: &mut Vec<Choice>) -> Result<()> {
        self.device.collect(choices)?;
        if self.spoiled {
            choices[0].logprob = f32::NAN;
        }
        Ok(())
    }

    fn read(&mut self, value: graph::Value) -> Result<Option<Vec<f32>>> {
        self.device.read(value)
    }

    fn stats(&self) -> Stats {
        self.device.stats()
    }

    fn take_timings(&mut self) -> Vec<Timing> {
        self.device.take_timings()
    }
}

struct Stepped {
    client: Client,
    stop: Box<dyn Fn() + Send + Sync>,
    thread: JoinHandle<Result<()>>,
}

impl Stepped {
    /// Steps have 8 rows, and the cache holds one context.
    fn start(parallel: usize, settings: ServerSettings) -> (Self, SyncSender<Cue>) {
        let server = serve::Server::bind("127.0.0.1:0", settings).unwrap();
        let (client, stop) = (Client::new(server.address().unwrap()), Box::new(server.stopper()));
        let (cue, cues) = sync_channel(0);
        let thread = thread::spawn(move || {
            let tiny = TinyChat::new();
            let Model { graph, tokenizer, checkpoint, .. } = Model::open(&tiny.path(), &Options::default())?;
            let device = Device::Cpu { fallback: None }.load(&graph, &graph::Settings::new(Math::Exact, 8, parallel, CONTEXT))?;
            let mut engine =
                Engine::new(Box::new(Gated { device, cues, spoiled: false }), &graph, CONTEXT, tokenizer, checkpoint.generation);
            server.run(&mut engine, |_| ())
        });
        (Self { client, stop, thread }, cue)
    }

    /// Takes steps until the engine has this many requests.
    fn admit(&self, requests: u64, cue: &SyncSender<Cue>) {
        wait_until("the requests are admitted", || {
            let health = self.client.health();
            let admitted = health["running"].as_u64().unwrap() + health["waiting"].as_u64().unwrap() == requests;
            if !admitted && requests > 1 {
                let _ = cue.try_send(Cue::Step);
            }
            admitted
        });
    }

    /// A bad request takes a place for a moment, and never reaches the engine.
    fn is_full(&self) -> bool {
        self.client.post(TEXT, &json!({})).status() == 429
    }

    fn finish(self) -> Result<()> {
        (self.stop)();
        self.thread.join().unwrap()
    }
}

fn limited_to(max_concurrent: usize) -> ServerSettings {
    ServerSettings { max_concurrent, ..ServerSettings::default() }
}

/// A request that goes on until the context is full.
fn long(prompt_tokens: usize, stream: bool) -> Value {
    json!({"prompt": "a".repeat(prompt_tokens), "max_tokens": CONTEXT, "ignore_eos": true, "seed": 1, "stream": stream})
}

#[test]
fn a_client_that_leaves_frees_its_work_within_a_step() {
    // In its prompt, decoding, and queued behind another.
    for (prompt_tokens, ahead) in [(400, 0), (1, 0), (1, 1)] {
        for stream in [false, true] {
            let (server, cue) = Stepped::start(1, limited_to(ahead + 1));
            let mut clients = Vec::new();
            while clients.len() <= ahead {
                clients.push(server.client.dial_post(TEXT, &long(prompt_tokens, stream)));
                server.admit(clients.len() as u64, &cue);
            }
            (0..3).for_each(|_| cue.send(Cue::Step).unwrap());
            wait_until("it holds pages", || server.client.health()["held_pages"] != 0);

            assert!(server.is_full());
            clients.pop();
            wait_until("the server sees it leave", || !server.is_full());
            let mut stepped = false;
            wait_until("its work is gone", || {
                stepped = stepped || cue.try_send(Cue::Step).is_ok();
                let health = server.client.health();
                health["running"] == ahead && health["waiting"] == 0 && (ahead > 0 || health["held_pages"] == 0)
            });
            drop((clients, cue));
            server.finish().unwrap();
        }
    }
}

/// Tokens that come close together share a write, which must not wait for a later token.
#[test]
fn a_token_is_sent_before_the_next_step() {
    let (server, cue) = Stepped::start(1, limited_to(1));
    let mut stream = events(server.client.post(TEXT, &with(&long(1, true), json!({"logprobs": 0}))));
    for _ in 0..3 {
        (0..2).for_each(|_| cue.send(Cue::Step).unwrap());
        assert_eq!(stream.by_ref().take(2).filter(|event| event.contains("token_logprobs")).count(), 2);
    }
    drop((stream, cue));
    server.finish().unwrap();
}

#[test]
fn a_schema_is_compiled_while_the_engine_is_in_a_step() {
    let (server, cue) = Stepped::start(1, limited_to(8));
    let running = server.client.dial_post(TEXT, &long(1, true));
    server.admit(1, &cue);
    let under = |schema| json!({"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}});
    let refusal = error_of(server.client.post(TEXT, &under(json!({"type": "string", "format": "colour"}))), 400, "colour");
    assert_eq!(refusal["param"], "response_format");
    drop((running, cue));
    assert_eq!(text_of(&[server.client.ask(TEXT, &under(json!({"const": 12})))], 0), "12");
    server.finish().unwrap();
}

#[test]
fn a_full_cache_makes_requests_wait_and_a_full_queue_refuses_them() {
    let (server, cue) = Stepped::start(2, limited_to(2));
    let body =
        |letter: &str| json!({"prompt": letter.repeat(300), "max_tokens": 200, "temperature": 1, "seed": 1, "ignore_eos": true});
    let client = &server.client;
    error_of(client.post(TEXT, &json!({"prompt": "a", "n": 3})), 400, "`n`");
    let texts = thread::scope(|scope| {
        let first = scope.spawn(|| client.ask(TEXT, &body("a")));
        server.admit(1, &cue);
        let second = scope.spawn(|| client.ask(TEXT, &body("b")));
        server.admit(2, &cue);
        (0..3).for_each(|_| cue.send(Cue::Step).unwrap());
        assert_eq!(["running", "waiting"].map(|key| client.health()[key].clone()), [1, 1]);
        let refusal = client.post(TEXT, &body("c"));
        assert_eq!(refusal.headers()["retry-after"], "1");
        error_of(refusal, 429, "queue is full");
        drop(cue);
        [first, second].map(|reply| text_of(&[reply.join().unwrap()], 0))
    });
    assert_eq!(texts, ["a", "b"].map(|letter| text_of(&[client.ask(TEXT, &body(letter))], 0)));
    server.finish().unwrap();
}

#[test]
fn a_dead_engine_fails_its_requests_and_the_health_check() {
    for (death, cause) in [(Cue::Fail, "the device is lost"), (Cue::Panic, "panicked")] {
        let (server, cue) = Stepped::start(1, limited_to(8));
        let stream = events(server.client.post(TEXT, &long(1, true)));
        thread::scope(|scope| {
            scope.spawn(|| error_of(server.client.post(TEXT, &long(1, false)), 503, cause));
            server.admit(2, &cue);
            cue.send(death).unwrap();
        });
        let last: Value = serde_json::from_str(&stream.last().unwrap()).unwrap();
        assert!(last["error"]["message"].as_str().unwrap().contains(cause));
        error_of(server.client.get("/health"), 503, cause);
        error_of(server.client.post(TEXT, &long(1, true)), 503, cause);
        assert!(format!("{:#}", server.finish().unwrap_err()).contains(cause));
    }
}

#[test]
fn logits_that_are_not_finite_fail_one_call_and_the_server_goes_on() {
    let (server, cue) = Stepped::start(1, limited_to(8));
    thread::scope(|scope| {
        scope.spawn(|| error_of(server.client.post(TEXT, &long(1, false)), 500, "not finite"));
        cue.send(Cue::Spoil).unwrap();
    });
    let stream = events(server.client.post(TEXT, &long(1, true)));
    cue.send(Cue::Spoil).unwrap();
    drop(cue);
    let [only] = &Vec::from_iter(stream)[..] else { panic!("the error should be the only event") };
    assert!(only.starts_with(r#"{"error":"#) && only.contains("not finite"), "{only}");
    server.client.ask(TEXT, &json!({"prompt": "a"}));
    server.client.wait_until_idle();
    server.finish().unwrap();
}

#[test]
fn stopping_closes_the_port_and_finishes_what_is_running_or_queued() {
    let (server, cue) = Stepped::start(1, limited_to(8));
    let body = with(&long(1, true), json!({"max_tokens": CONTEXT - 1, "logprobs": 0}));
    let streams = thread::scope(|scope| {
        let running = server.client.post(TEXT, &body);
        let queued = scope.spawn(|| server.client.post(TEXT, &body));
        server.admit(2, &cue);
        [running, queued.join().unwrap()]
    });
    (server.stop)();
    wait_until("the port is closed", || TcpStream::connect(server.client.address).is_err());
    drop(cue);
    assert_eq!(streams.map(|stream| finished(events(stream)).len()), [CONTEXT - 1; 2]);
    server.finish().unwrap();
}

#[test]
fn clients_that_stall_are_dropped() {
    // Every chunk has the name, so a short answer fills the socket's buffers.
    let settings = ServerSettings { name: "a".repeat(1 << 18), client_timeout: Duration::from_secs(1), ..limited_to(1) };
    let (server, cue) = Stepped::start(1, settings);
    let mut in_headers = server.client.dial("POST /v1/completions HTTP/1.1\r\nHost: local");
    let mut in_body = server.client.dial("POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{");
    let _not_reading = server.client.dial_post(TEXT, &with(&long(1, true), json!({"max_tokens": 100, "logprobs": 0})));
    server.admit(1, &cue);
    assert!(server.is_full());
    drop(cue);
    wait_until("its place is free", || !server.is_full());
    assert_eq!(io::read_to_string(&mut in_headers).unwrap(), "");
    assert!(io::read_to_string(&mut in_body).unwrap().starts_with("HTTP/1.1 408"));
    server.finish().unwrap();
}
