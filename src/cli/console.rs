//! The standard streams. Results go to stdout, and everything else to stderr.

use anyhow::{Context, Result};
use std::{
    fmt::Display,
    io::{self, Write},
};

/// A line on stdout. Unlike `println!`, a closed pipe is an error and not a panic.
pub fn say(line: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}

/// A line on stderr. If nobody is listening there, the work still goes on.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Replaces control characters. A model may write any byte, and a terminal would obey some of them.
pub fn printable(text: &str) -> String {
    text.replace('\r', "").replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "\u{fffd}")
}

/// A number with a noun whose plural ends in s.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn read_stdin() -> Result<String> {
    io::read_to_string(io::stdin()).context("cannot read standard input")
}

/// A progress bar on stderr, which shows only on a terminal.
pub fn progress_bar(length: usize, unit: &str) -> Result<indicatif::ProgressBar> {
    let style = indicatif::ProgressStyle::with_template(&format!("{{wide_bar}} {{pos}}/{{len}} {unit}, {{eta}} left {{msg}}"))?;
    Ok(indicatif::ProgressBar::new(length as u64).with_style(style).with_finish(indicatif::ProgressFinish::AndClear))
}
