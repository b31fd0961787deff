//! `shadelm serve`, through its port.

mod agents;
mod api;
pub(super) mod client;
mod embeddings;
mod load;
mod operating;
mod safety;
mod stepped;

use super::{tiny_chat::*, *};
use client::*;
use serde_json::json;
use std::{
    io::{BufRead, BufReader, Read},
    ops::Deref,
    process::{self, Child, ChildStdout, Stdio},
};

/// A server in a process of its own.
pub(super) struct Server {
    child: Child,
    stdout: BufReader<ChildStdout>,
    client: Client,
}

impl Server {
    pub(super) fn start(model: &str, flags: &str) -> Self {
        Self::spawn(&mut Self::command(model, flags))
    }

    fn command(model: &str, flags: &str) -> process::Command {
        let mut command = process::Command::new(env!("CARGO_BIN_EXE_shadelm"));
        command.args(["serve", model, "--port", "0", "--device", "cpu", "--math", "exact"]).args(flags.split_whitespace());
        command.env_remove("SHADELM_API_KEY").env("RAYON_NUM_THREADS", "1");
        command
    }

    fn spawn(command: &mut process::Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (mut stdout, mut line) = (BufReader::new(child.stdout.take().unwrap()), String::new());
        stdout.read_line(&mut line).unwrap();
        let Some(address) = line.trim().strip_prefix("listening on http://") else { panic!("{:?}", child.wait_with_output()) };
        Self { child, stdout, client: Client::new(address.parse().unwrap()) }
    }

    /// The exit status, and all else that it printed.
    fn wait(&mut self) -> (Option<i32>, String) {
        let mut printed = String::new();
        (&mut self.stdout).chain(self.child.stderr.take().unwrap()).read_to_string(&mut printed).unwrap();
        (self.child.wait().unwrap().code(), printed)
    }
}

impl Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// `base` with the keys of `more`.
fn with(base: &Value, more: Value) -> Value {
    Value::from_iter([base.clone(), more].into_iter().flat_map(|object| object.as_object().unwrap().clone()))
}

fn said(content: &str) -> Value {
    json!([{"role": "user", "content": content}])
}
