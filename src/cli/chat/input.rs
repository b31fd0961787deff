//! The user's messages: edited on a terminal, or else one a line. None is written to disk.

use crate::cli::console::note;
use anyhow::{Context, Result};
use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers, error::ReadlineError};
use std::io::{self, IsTerminal};

pub struct Input {
    first: Option<String>,
    editor: Option<DefaultEditor>,
}

impl Input {
    /// `first` comes before anything that is read.
    pub fn new(first: Option<String>) -> Result<Self> {
        if !io::stdin().is_terminal() {
            return Ok(Self { first, editor: None });
        }
        // The editor draws on the terminal itself, so stdout has only the answers.
        let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).build();
        let mut editor = DefaultEditor::with_config(config)?;
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        if let Some(first) = &first {
            editor.add_history_entry(first)?;
        }
        Ok(Self { first, editor: Some(editor) })
    }

    pub fn is_terminal(&self) -> bool {
        self.editor.is_some()
    }

    /// `None` at the end of the input.
    pub fn next(&mut self) -> Result<Option<String>> {
        if self.first.is_some() {
            return Ok(self.first.take());
        }
        let Some(editor) = &mut self.editor else {
            let line = io::stdin().lines().next().transpose().context("cannot read standard input")?;
            return Ok(line.as_deref().map(crate::text::clean));
        };
        loop {
            match editor.readline("> ") {
                Err(ReadlineError::Interrupted) => note("/exit or Ctrl-D leaves"),
                Err(ReadlineError::Eof) => return Ok(None),
                line => return Ok(Some(line.context("cannot read the terminal")?)),
            }
        }
    }
}
