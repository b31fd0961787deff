//! An HTTP server with OpenAI's API and a chat page, on one [`Engine`].
//!
//! The engine has the caller's thread to itself. One more thread carries all the connections, and a few others tokenize
//! and compile schemas.
//!
//! ```no_run
//! use shadelm::{Engine, Options, serve::{Server, ServerSettings}};
//!
//! let server = Server::bind("127.0.0.1:8080", ServerSettings::default())?;
//! let mut engine = Engine::load("HuggingFaceTB/SmolLM2-135M-Instruct", &Options { batch: 16, ..Options::default() })?;
//! server.run(&mut engine, |error| eprintln!("{error:#}"))?;
//! # anyhow::Ok(())
//! ```

mod compiler;
mod connections;
mod error;
mod fields;
mod guard;
mod logprobs;
mod order;
mod reply;
mod routes;
#[cfg(test)]
mod tests;
mod worker;

use crate::{Engine, Request, text::Tokenizer};
use anyhow::{Context, Result, ensure};
use std::{
    hash::RandomState,
    net::{SocketAddr, TcpListener, ToSocketAddrs},
    sync::Arc,
    thread,
    time::{Duration, SystemTime},
};
use tokio::sync::watch;

/// Threads that parse and tokenize. Each may need many times the size of a body.
const READERS: usize = 4;

/// Whom a server answers, and how many at once.
#[derive(Clone)]
pub struct ServerSettings {
    /// What answers and `/v1/models` call the model.
    pub name: String,
    /// Clients must send one of these as a bearer token, and share no cached prompt with those of another. Without any,
    /// only a loopback address can be served.
    pub api_keys: Vec<String>,
    /// The most answers that may be running, waiting or on their way out. One more gets 429.
    pub places: usize,
    /// How long a client may take over its headers, over its body, or to accept more of an answer.
    pub patience: Duration,
}

impl Default for ServerSettings {
    fn default() -> Self {
        Self { name: "shadelm".into(), api_keys: Vec::new(), places: 256, patience: Duration::from_secs(30) }
    }
}

/// A port that is taken. Clients that come before [`Self::run`] wait for it.
pub struct Server {
    listener: TcpListener,
    settings: ServerSettings,
    stopping: watch::Sender<bool>,
}

/// What requests need to know of the model, away from the engine's thread.
struct Served {
    name: String,
    created: u64,
    tokenizer: Tokenizer,
    /// A request with no prompt, and the model's own settings.
    defaults: Request,
    end_tokens: Vec<u32>,
    context: usize,
    vocab: usize,
    /// Makes cache salts. Its keys are secret, so no client can choose a name whose salt is another's.
    salts: RandomState,
}

impl Served {
    fn new(name: String, engine: &Engine) -> Result<Self> {
        Ok(Self {
            name,
            created: unix_time(),
            tokenizer: engine.tokenizer()?.clone(),
            defaults: engine.request(Vec::new()),
            end_tokens: engine.end_tokens().to_vec(),
            context: engine.context(),
            vocab: engine.vocab(),
            salts: RandomState::new(),
        })
    }
}

impl Server {
    /// Port 0 takes a free one.
    pub fn bind(address: impl ToSocketAddrs, settings: ServerSettings) -> Result<Self> {
        let addresses = Vec::from_iter(address.to_socket_addrs()?);
        ensure!(
            settings.api_keys.iter().all(|key| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic())),
            "an API key is one or more ASCII letters, digits or signs, with no space"
        );
        ensure!(
            !settings.api_keys.is_empty() || addresses.iter().all(|address| address.ip().is_loopback()),
            "other machines can reach this address, so it needs `ServerSettings::api_keys` or SHADELM_API_KEY"
        );
        Ok(Self { listener: TcpListener::bind(&addresses[..])?, settings, stopping: watch::Sender::new(false) })
    }

    /// It has the port that was taken, if 0 was asked for.
    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.listener.local_addr()?)
    }

    /// A function that closes the port, and makes [`Self::run`] return once the answers in flight are finished.
    pub fn stopper(&self) -> impl Fn() + Send + Sync + use<> {
        let stopping = self.stopping.clone();
        move || _ = stopping.send_replace(true)
    }

    /// Serves until it is stopped.
    ///
    /// If the engine dies, `report` hears of it at once. Requests and `/health` then fail, and in the end so does this call.
    pub fn run(self, engine: &mut Engine, report: impl FnOnce(&anyhow::Error)) -> Result<()> {
        let Self { listener, settings, stopping } = self;
        let served = Served::new(settings.name.clone(), engine)?;
        let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(READERS).enable_all().build()?;
        let (desk, worker) = worker::pair(engine.usage(), settings.places);
        let router = routes::router(Arc::new(served), desk.clone(), &settings);
        let network = thread::Builder::new().name("shadelm-http".into()).spawn(move || {
            runtime.block_on(connections::serve(listener, router, settings.patience, stopping.subscribe(), &desk))
        })?;
        let worked = worker.run(engine).inspect_err(report);
        network.join().ok().context("the server's network thread panicked")??;
        worked
    }
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
