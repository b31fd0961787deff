//! The `shadelm` command: a thin shell on the library.

mod cli;

use clap::Parser;
use std::{io, process::ExitCode};

fn main() -> ExitCode {
    quiet_mesa();
    let command = cli::Command::parse();
    cli::interrupt::listen();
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

/// With no desktop session, Mesa's layer that ranks GPUs by display prints errors. We rank them ourselves.
#[expect(unsafe_code)]
fn quiet_mesa() {
    if cfg!(target_os = "linux") && std::env::var_os("XDG_RUNTIME_DIR").is_none() {
        // SAFETY: no other thread exists yet.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
}
