//! `shadelm serve`

use super::{
    console::{note, say},
    flags::{EngineFlags, ModelFlags, SamplingFlags, announce, positive},
    hints::with_flags,
    interrupt, profile,
    thinking::ThinkFlag,
};
use crate::{
    Model, Options,
    serve::{Logger, Server, ServerSettings, load_engines},
};
use anyhow::{Result, anyhow, bail, ensure};
use serde_json::json;
use std::{
    io,
    path::PathBuf,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

/// The lines of the log that may wait for stderr. More are dropped, so that a pipe which nobody reads stops no request.
const LOG_BACKLOG: usize = 4096;
const ADAPTER_HELP: &str = "A LoRA adapter of the first model. With a name it is served beside that model, and may be repeated";

#[derive(clap::Args)]
#[command(mut_arg("adapter", |flag| flag.action(clap::ArgAction::Append).value_name("[NAME=]DIR").help(ADAPTER_HELP)))]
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
    /// What the API calls the model; repeat it for several [default: MODEL]
    #[arg(long)]
    name: Vec<String>,
    /// Let pages from this origin, such as http://localhost:5173, call the server; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    #[command(flatten)]
    think: ThinkFlag,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    adapters: Adapters,
    #[command(flatten)]
    flags: ModelFlags,
    /// More models, of which a call chooses one by its name
    #[arg(value_name = "MODEL", help_heading = None)]
    more_models: Vec<String>,
    #[command(flatten)]
    sampling: SamplingFlags,
}

/// Every value of `--adapter`. It must come before [`ModelFlags`], which declares the flag and keeps only one.
struct Adapters(Vec<PathBuf>);

impl clap::FromArgMatches for Adapters {
    fn from_arg_matches(matches: &clap::ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(matches.get_many("adapter").into_iter().flatten().cloned().collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &clap::ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|adapters| *self = adapters)
    }
}

impl clap::Args for Adapters {
    fn augment_args(command: clap::Command) -> clap::Command {
        command
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        command
    }
}

impl Serve {
    pub fn run(self) -> Result<()> {
        let Self {
            host,
            port,
            api_key,
            parallel,
            queue,
            name,
            allow_origin,
            think,
            engine,
            adapters,
            mut flags,
            more_models,
            sampling,
        } = self;
        #[cfg(unix)]
        hide_keys(&api_key)?;
        let mut names = Vec::from_iter([&flags.model].into_iter().chain(&more_models).cloned());
        ensure!(
            name.len() <= names.len(),
            "--name is given {} times, for {} of MODEL; give one for each",
            name.len(),
            names.len()
        );
        names.splice(..name.len(), name);
        let (mut folders, mut unnamed) = (Vec::new(), Vec::new());
        for adapter in adapters.0 {
            match adapter.to_str().and_then(|text| text.split_once('=')).filter(|_| !adapter.exists()) {
                Some((name, folder)) => {
                    names.push(name.into());
                    folders.push(folder.into());
                }
                None => unnamed.push(adapter),
            }
        }
        if let Some(name) = names.iter().find(|name| names.iter().filter(|other| other == name).count() > 1) {
            bail!("two models are named `{name}`; give each its own with --name, or with --adapter NAME=DIR");
        }
        flags.adapter = unnamed.pop();
        ensure!(unnamed.is_empty(), "several adapters need names, as in --adapter NAME=DIR");
        let (log, log_written) = logger()?;
        let settings = ServerSettings {
            api_keys: keys(&api_key)?,
            max_concurrent: parallel + usize::from(queue),
            allowed_origins: allow_origin,
            seed: Some(sampling.seed).filter(|&seed| seed != 0),
            thinking: think.wanted(),
            log: Some(log),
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
        let ((first, device), options) = (flags.open()?, Options { batch: parallel, ..engine.over(flags.options()) });
        let others =
            more_models.iter().map(|name| Model::open(name, &Options { tokenizer: None, adapter: None, ..options.clone() }));
        let mut models = [Ok(first)].into_iter().chain(others).collect::<Result<Vec<_>>>()?;
        for model in &mut models {
            model.tokenizer()?;
            model.checkpoint.generation.sampling = sampling.over(model.checkpoint.generation.sampling);
        }
        let mut engines = load_engines(models, &folders, &device, &options)?;
        announce(engines[0].device(), &device);

        let (address, stop) = (server.address()?, server.stopper());
        interrupt::instead(move || {
            stop();
            note("finishing the answers in flight; press Ctrl-C to leave without them");
        });
        match flags.json {
            true => say(json!({"url": format!("http://{address}"), "port": address.port(), "context": engines[0].context()}))?,
            false => say(format_args!("listening on http://{address}"))?,
        }
        let report = |error: &_| note(format_args!("every request will fail, since {}", with_flags(error)));
        server.run_all(names.into_iter().zip(&mut engines).collect(), report)?;
        let _ = log_written.recv_timeout(Duration::from_secs(1));
        profile::report(&flags, &Vec::from_iter(engines.iter_mut().flat_map(|engine| engine.take_timings())))
    }
}

/// A logger that writes to stderr on a thread of its own, and a channel that closes once it is dropped and has written all.
fn logger() -> Result<(Logger, mpsc::Receiver<()>)> {
    let ((sender, lines), (running, written)) = (mpsc::sync_channel::<String>(LOG_BACKLOG), mpsc::channel());
    thread::Builder::new().name("shadelm-log".into()).spawn(move || {
        lines.into_iter().for_each(note);
        drop(running);
    })?;
    Ok((Arc::new(move |line| _ = sender.try_send(line.into())), written))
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
