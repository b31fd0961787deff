//! `shadelm completions`

use anyhow::Result;
use clap_complete::{Generator, Shell};
use std::io;

#[derive(clap::Args)]
#[command(after_help = "For bash: shadelm completions bash > ~/.local/share/bash-completion/completions/shadelm")]
pub struct Completions {
    /// The shell that will read the script
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub fn run(self, command: clap::Command) -> Result<()> {
        let mut command = command.bin_name("shadelm");
        command.build();
        Ok(self.shell.try_generate(&command, &mut io::stdout())?)
    }
}
