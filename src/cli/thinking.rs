//! `--think`, and how a model's reasoning is shown.

use super::console::printable;
use crate::ChatOptions;
use std::io::{self, IsTerminal, Write};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Switch {
    On,
    Off,
}

#[derive(clap::Args)]
pub struct ThinkFlag {
    /// Whether a reasoning model thinks before it answers [default: as its chat template says]
    #[arg(long, value_enum, ignore_case = true)]
    think: Option<Switch>,
}

impl ThinkFlag {
    pub fn wanted(&self) -> Option<bool> {
        self.think.map(|switch| switch == Switch::On)
    }

    pub fn options(&self) -> ChatOptions {
        let chat_template_kwargs = self.wanted().map(|on| (ChatOptions::ENABLE_THINKING.into(), on.into())).into_iter().collect();
        ChatOptions { chat_template_kwargs, ..ChatOptions::default() }
    }
}

/// Writes reasoning to stderr, so that stdout has only the answer. On a terminal it is dim.
#[derive(Default)]
pub struct ReasoningPrinter {
    is_open: bool,
}

impl ReasoningPrinter {
    /// `is_over` says that the text has begun, or that the answer has ended.
    pub fn print(&mut self, reasoning: &str, is_over: bool) {
        let mut shown = printable(reasoning);
        self.is_open |= !shown.is_empty();
        if !shown.is_empty() && io::stderr().is_terminal() {
            shown = format!("\x1b[2m{shown}\x1b[0m");
        }
        if is_over && std::mem::take(&mut self.is_open) {
            shown += "\n\n";
        }
        let _ = io::stderr().write_all(shown.as_bytes());
    }
}
