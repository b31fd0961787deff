//! One file a command. Results go to stdout, and everything else to stderr.

mod bench;
mod chat;
mod completions;
mod convert;
mod devices;
mod eval;
mod flags;
mod inspect;
pub mod interrupt;
mod profile;
mod prompts;
mod results;
mod run;
mod serve;
mod tokenize;
mod train;
mod tune;
mod verify;

use anyhow::{Context, Result};
use std::{
    fmt::Display,
    io::{self, Write},
};

/// Run, train and fine-tune language models on any GPU, with no CUDA, Python or SDK
#[derive(clap::Parser)]
#[command(version, max_term_width = 120)]
pub enum Command {
    /// Continue a prompt, or answer it with --chat
    Run(run::Run),
    /// Talk with a model in the terminal
    Chat(chat::Chat),
    /// Serve a model with OpenAI's API and a chat page
    Serve(serve::Serve),
    /// Fine-tune a model, or train a new one
    Train(train::Train),
    /// Measure loss and perplexity on a text, JSON Lines or a token shard
    Eval(eval::Eval),
    /// Write a model in another format or weight type
    Convert(convert::Convert),
    /// Show a model's format, shape and size, and check that its weights are finite
    Inspect(inspect::Inspect),
    /// Turn text into token ids
    Tokenize(tokenize::Tokenize),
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
    pub fn run(self) -> Result<()> {
        match self {
            Self::Run(command) => command.run(),
            Self::Chat(command) => command.run(),
            Self::Serve(command) => command.run(),
            Self::Train(command) => command.run(),
            Self::Eval(command) => command.run(),
            Self::Convert(command) => command.run(),
            Self::Inspect(command) => command.run(),
            Self::Tokenize(command) => command.run(),
            Self::Verify(command) => command.run(),
            Self::Bench(command) => command.run(),
            Self::Devices(command) => command.run(),
            Self::Tune(command) => command.run(),
            Self::Completions(command) => command.run(),
        }
    }
}

/// A line on stdout. Unlike `println!`, a closed pipe is an error and not a panic.
pub fn say(line: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}

/// A line on stderr. If nobody is listening there, the work still goes on.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// A model may write any byte, and a terminal would obey some of them.
fn printable(text: &str) -> String {
    text.replace('\r', "").replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "\u{fffd}")
}

fn read_stdin() -> Result<String> {
    io::read_to_string(io::stdin()).context("cannot read standard input")
}

/// Shows only on a terminal.
fn progress_bar(length: usize, unit: &str) -> Result<indicatif::ProgressBar> {
    let style = indicatif::ProgressStyle::with_template(&format!("{{wide_bar}} {{pos}}/{{len}} {unit}, {{eta}} left {{msg}}"))?;
    Ok(indicatif::ProgressBar::new(length as u64).with_style(style).with_finish(indicatif::ProgressFinish::AndClear))
}
