//! An HTTP server with OpenAI's and Anthropic's APIs and a chat page, on one [`Engine`] or several.
//!
//! The engines have the caller's thread to themselves. One more thread carries all the connections, and a few others tokenize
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

mod anthropic;
mod api_request;
mod blocks;
mod chat_fields;
mod compiler;
mod connections;
mod embeddings;
mod engines;
mod error;
mod fields;
mod guard;
mod monitor;
mod openai;
mod page;
mod queue;
mod reply;
mod responses;
mod routes;
mod served_model;
#[cfg(test)]
mod tests;

pub use engines::load_engines;

use crate::Engine;
use anyhow::{Context, Result, ensure};
use served_model::Models;
use std::{
    net::{SocketAddr, TcpListener, ToSocketAddrs},
    sync::Arc,
    thread,
    time::Duration,
};
use tokio::sync::watch;

/// Threads that parse and tokenize. Each may need many times the size of a body.
const TOKENIZER_THREADS: usize = 4;

/// Takes a line of the log. It is called on the thread of all the connections, so it must not block.
pub type Logger = Arc<dyn Fn(&str) + Send + Sync>;

/// Who may call a server, and its limits.
#[derive(Clone)]
pub struct ServerSettings {
    /// What answers and `/v1/models` call the model of [`Server::run`].
    pub name: String,
    /// Clients must send one of these as a bearer token, and share no cached prompt with those of another. Without any,
    /// only a loopback address can be served.
    pub api_keys: Vec<String>,
    /// The concurrency limit: the most answers that may be running, waiting or being sent. One more gets status 429.
    pub max_concurrent: usize,
    /// How long a client may take over its headers, over its body, or to accept more of an answer.
    pub client_timeout: Duration,
    /// The origins, such as `http://localhost:5173`, whose pages may call the server. `*` is any, and needs an API key.
    pub allowed_origins: Vec<String>,
    /// The seed of a request that has none.
    pub seed: Option<u64>,
    /// Whether the model reasons, in a chat that does not say. By default the template decides.
    pub thinking: Option<bool>,
    /// Gets a line for each call of the API, with its status, its time and its counts of tokens, and none of its text.
    pub log: Option<Logger>,
}

impl Default for ServerSettings {
    fn default() -> Self {
        let (api_keys, allowed_origins, seed, thinking, log) = Default::default();
        let (name, client_timeout) = ("shadelm".into(), Duration::from_secs(30));
        Self { name, api_keys, max_concurrent: 256, client_timeout, allowed_origins, seed, thinking, log }
    }
}

/// A server that is bound to its port. Clients that connect before [`Self::run`] wait for it.
pub struct Server {
    listener: TcpListener,
    settings: ServerSettings,
    stopping: watch::Sender<bool>,
}

impl Server {
    /// Binds the address. Port 0 takes any free port.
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
        for origin in &settings.allowed_origins {
            let is_origin = origin.split_once("://").is_some_and(|(_, host)| !host.is_empty() && !host.contains(['/', '*']));
            ensure!(
                is_origin || origin == "*",
                "`{origin}` is not an origin; write one like http://localhost:5173, with no path"
            );
            ensure!(
                is_origin || !settings.api_keys.is_empty(),
                "with `*` any web page could call the server, so it needs `ServerSettings::api_keys`"
            );
        }
        Ok(Self { listener: connections::listen(&addresses)?, settings, stopping: watch::Sender::new(false) })
    }

    /// The bound address, which has the real port if 0 was asked for.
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
    /// If the engine fails, `report` is called at once. Requests and `/health` then fail, and in the end so does this call.
    pub fn run(self, engine: &mut Engine, report: impl FnOnce(&anyhow::Error)) -> Result<()> {
        let name = self.settings.name.clone();
        self.run_all(vec![(name, engine)], report)
    }

    /// As [`Self::run`], for several engines. A call's `model` chooses one by its name, and by default the first.
    pub fn run_all(self, engines: Vec<(String, &mut Engine)>, report: impl FnOnce(&anyhow::Error)) -> Result<()> {
        let Self { listener, settings, stopping } = self;
        let models = Models::new(&engines, &settings)?;
        let mut engines = Vec::from_iter(engines.into_iter().map(|(_, engine)| engine));
        let runtime =
            tokio::runtime::Builder::new_current_thread().max_blocking_threads(TOKENIZER_THREADS).enable_all().build()?;
        let (queue, worker) = queue::pair(engines.iter().map(|engine| engine.usage()).collect(), settings.max_concurrent);
        let router = routes::router(models, queue.clone(), &settings);
        let network = thread::Builder::new().name("shadelm-http".into()).spawn(move || {
            runtime.block_on(connections::serve(listener, router, settings.client_timeout, stopping.subscribe(), &queue))
        })?;
        let worked = worker.run(&mut engines).inspect_err(report);
        network.join().ok().context("the server's network thread panicked")??;
        worked
    }
}
