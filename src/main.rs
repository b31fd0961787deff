//! The `shadelm` command: a thin shell on the library.

mod cli;

use clap::Parser;
use std::{io, process::ExitCode};

fn main() -> ExitCode {
    let command = cli::Command::parse();
    // Without the handler Ctrl-C still ends the process, so failing to set it is no error.
    let _ = ctrlc::set_handler(|| {
        let _paused = shadelm::gpu::Tuning::pause();
        std::process::exit(130);
    });
    match command.run() {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has seen enough, as with `| head`.
        Err(error) if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            cli::note(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
