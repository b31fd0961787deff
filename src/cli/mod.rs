//! The `shadelm` command, with one file for each subcommand.

mod bench;
#[cfg(feature = "hub")]
mod cache;
mod chat;
mod completions;
mod console;
mod convert;
mod devices;
mod divergence;
mod embed;
mod eval;
mod flags;
mod hints;
mod inspect;
mod inspect_gguf;
mod interrupt;
mod profile;
mod prompts;
mod report;
mod results;
mod run;
mod serve;
mod thinking;
mod tokenize;
mod train;
mod tune;
mod verify;

use anyhow::Result;
use clap::{ArgMatches, CommandFactory, FromArgMatches};
use std::{io, process::ExitCode};

/// Run, train and fine-tune language models on any GPU, with no CUDA, Python or SDK
#[derive(clap::Parser)]
#[command(version, max_term_width = 120)]
enum Command {
    /// Continue a prompt, or answer it with --chat
    Run(run::Run),
    /// Talk with a model in the terminal
    Chat(chat::Chat),
    /// Serve a model with OpenAI's and Anthropic's APIs, and a chat page
    Serve(serve::Serve),
    /// Turn texts into vectors, for search and clustering
    Embed(embed::Embed),
    /// Fine-tune a model, or train a new one
    Train(train::Train),
    /// Measure loss and perplexity on a text, records or a token shard
    Eval(eval::Eval),
    /// Write a model in another format or weight type
    Convert(convert::Convert),
    /// Show a model's format, shape and size, and check that its weights are finite
    Inspect(inspect::Inspect),
    /// Turn text into token ids
    Tokenize(tokenize::Tokenize),
    /// Download a model from the Hugging Face hub
    #[cfg(feature = "hub")]
    Pull(cache::Pull),
    /// List the downloaded models and data sets
    #[cfg(feature = "hub")]
    List(cache::List),
    /// Delete a download
    #[cfg(feature = "hub")]
    Rm(cache::Remove),
    /// Check the GPU's kernels against the CPU, op by op
    Verify(verify::Verify),
    /// Time prefill, decoding or training
    Bench(bench::Bench),
    /// List the devices and the kernel variants that each gets
    Devices(devices::Devices),
    /// Find the fastest kernel variants and tile sizes for a GPU, and make them its defaults
    Tune(tune::Tune),
    /// Print a script that lets a shell complete these commands and their flags
    Completions(completions::Completions),
}

impl Command {
    fn run(self, matches: &ArgMatches) -> Result<()> {
        match self {
            Self::Run(command) => command.run(),
            Self::Chat(command) => command.run(),
            Self::Serve(command) => command.run(),
            Self::Train(command) => command.run(matches.subcommand_matches("train").unwrap_or(matches)),
            Self::Eval(command) => command.run(),
            Self::Convert(command) => command.run(),
            Self::Inspect(command) => command.run(),
            Self::Tokenize(command) => command.run(),
            Self::Embed(command) => command.run(),
            #[cfg(feature = "hub")]
            Self::Pull(command) => command.run(),
            #[cfg(feature = "hub")]
            Self::List(command) => command.run(),
            #[cfg(feature = "hub")]
            Self::Rm(command) => command.run(),
            Self::Verify(command) => command.run(),
            Self::Bench(command) => command.run(),
            Self::Devices(command) => command.run(),
            Self::Tune(command) => command.run(),
            Self::Completions(command) => command.run(Self::command()),
        }
    }
}

/// Runs the command that the process's arguments name. It sets signal handlers, and may exit the process.
pub fn main() -> ExitCode {
    let matches = Command::command().get_matches();
    let command = Command::from_arg_matches(&matches).unwrap_or_else(|error| error.format(&mut Command::command()).exit());
    interrupt::listen();
    crate::data::silence_reader_panics();
    match command.run(&matches) {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has seen enough, as with `| head`.
        Err(error) if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            console::note(format_args!("error: {}", hints::with_flags(error)));
            ExitCode::FAILURE
        }
    }
}
