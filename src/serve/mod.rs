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

mod api_request;
mod compiler;
mod connections;
mod error;
mod fields;
mod guard;
mod logprobs;
mod queue;
mod reply;
mod routes;
mod served_model;
#[cfg(test)]
mod tests;

use crate::Engine;
use anyhow::{Context, Result, ensure};
use served_model::ServedModel;
use std::{
    net::{SocketAddr, TcpListener, ToSocketAddrs},
    sync::Arc,
    thread,
    time::Duration,
};
use tokio::sync::watch;

/// Threads that parse and tokenize. Each may need many times the size of a body.
const TOKENIZER_THREADS: usize = 4;

/// Who may call a server, and its limits.
#[derive(Clone)]
pub struct ServerSettings {
    /// What answers and `/v1/models` call the model.
    pub name: String,
    /// Clients must send one of these as a bearer token, and share no cached prompt with those of another. Without any,
    /// only a loopback address can be served.
    pub api_keys: Vec<String>,
    /// The concurrency limit: the most answers that may be running, waiting or being sent. One more gets status 429.
    pub max_concurrent: usize,
    /// How long a client may take over its headers, over its body, or to accept more of an answer.
    pub client_timeout: Duration,
}

impl Default for ServerSettings {
    fn default() -> Self {
        Self { name: "shadelm".into(), api_keys: Vec::new(), max_concurrent: 256, client_timeout: Duration::from_secs(30) }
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
        Ok(Self { listener: TcpListener::bind(&addresses[..])?, settings, stopping: watch::Sender::new(false) })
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
        let Self { listener, settings, stopping } = self;
        let served = ServedModel::new(settings.name.clone(), engine)?;
        let runtime =
            tokio::runtime::Builder::new_current_thread().max_blocking_threads(TOKENIZER_THREADS).enable_all().build()?;
        let (queue, worker) = queue::pair(engine.usage(), settings.max_concurrent);
        let router = routes::router(Arc::new(served), queue.clone(), &settings);
        let network = thread::Builder::new().name("shadelm-http".into()).spawn(move || {
            runtime.block_on(connections::serve(listener, router, settings.client_timeout, stopping.subscribe(), &queue))
        })?;
        let worked = worker.run(engine).inspect_err(report);
        network.join().ok().context("the server's network thread panicked")??;
        worked
    }
}
