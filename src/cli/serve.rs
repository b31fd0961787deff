//! `shadelm serve`

use super::{
    console::{note, say},
    flags::{EngineFlags, ModelFlags, load, positive},
    hints::with_flags,
    interrupt, profile,
};
use crate::{
    Options,
    serve::{Server, ServerSettings},
};
use anyhow::{Result, anyhow, ensure};
use serde_json::json;
use std::io;

#[derive(clap::Args)]
pub struct Serve {
    /// The address to listen on; any but loopback needs --api-key
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// A bearer token that clients may send; repeat it, or give one a line, for several
    ///
    /// Clients with different keys share nothing in the cache.
    #[arg(long, value_name = "KEY", env = "SHADELM_API_KEY", hide_env_values = true, allow_hyphen_values = true)]
    api_key: Vec<String>,
    /// How many answers are decoded together
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = positive())]
    parallel: usize,
    /// How many more may wait; past that, requests get 429
    #[arg(long, value_name = "N", default_value_t = 256)]
    queue: u16,
    /// What the API calls the model [default: MODEL]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    flags: ModelFlags,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        let Self { host, port, api_key, parallel, queue, name, engine, flags } = self;
        let name = name.unwrap_or_else(|| flags.model.clone());
        #[cfg(unix)]
        hide_keys(&api_key)?;
        let settings = ServerSettings {
            name,
            api_keys: keys(&api_key)?,
            max_concurrent: parallel + usize::from(queue),
            ..ServerSettings::default()
        };
        // The port comes first, so that a taken one does not wait for a download.
        let server = Server::bind((host.trim_matches(['[', ']']), port), settings);
        let server = server.map_err(|error| {
            let hint = match error.downcast_ref().map(io::Error::kind) {
                Some(io::ErrorKind::AddrInUse | io::ErrorKind::PermissionDenied) => {
                    "; --port takes another, and --port 0 a free one"
                }
                _ => "",
            };
            anyhow!("cannot listen on {host}, port {port}: {error:#}{hint}")
        })?;
        let (model, device) = flags.open()?;
        model.tokenizer()?;
        let mut engine = load(&model, &device, &Options { batch: parallel, ..engine.over(flags.options()) })?;

        let (address, stop) = (server.address()?, server.stopper());
        interrupt::instead(move || {
            stop();
            note("finishing the answers in flight; press Ctrl-C to leave without them");
        });
        match flags.json {
            true => say(json!({"url": format!("http://{address}"), "port": address.port(), "context": engine.context()}))?,
            false => say(format_args!("listening on http://{address}"))?,
        }
        server.run(&mut engine, |error| note(format_args!("every request will fail, since {}", with_flags(error))))?;
        profile::report(&flags, &engine.take_timings())
    }
}

/// A value has a key on each line, as a file of them has.
fn keys(values: &[String]) -> Result<Vec<String>> {
    let lines = values.iter().flat_map(|value| value.trim_start_matches('\u{feff}').lines());
    let keys = Vec::from_iter(lines.map(str::trim).filter(|line| !line.is_empty()).map(String::from));
    ensure!(values.is_empty() || !keys.is_empty(), "an API key is empty; give one, or leave out --api-key and SHADELM_API_KEY");
    Ok(keys)
}

/// Every user of a Unix machine can read a command line. So if it has keys, the process starts over with them in its
/// environment, which only its own user can read.
#[cfg(unix)]
fn hide_keys(keys: &[String]) -> Result<()> {
    use std::{env, os::unix::process::CommandExt, process::Command};

    let (mut given, mut kept) = (env::args_os(), Vec::new());
    while let Some(argument) = given.next() {
        match argument.as_encoded_bytes() {
            b"--api-key" => drop(given.next()),
            bytes if bytes.starts_with(b"--api-key=") => {}
            b"--" => kept.extend([argument].into_iter().chain(&mut given)),
            _ => kept.push(argument),
        }
    }
    if kept.len() == env::args_os().len() {
        return Ok(());
    }
    let error = Command::new(env::current_exe()?).arg0(&kept[0]).args(&kept[1..]).env("SHADELM_API_KEY", keys.join("\n")).exec();
    Err(anyhow!("cannot take --api-key off the command line: {error}; set SHADELM_API_KEY instead"))
}
