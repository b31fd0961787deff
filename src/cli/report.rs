//! `shadelm devices --report`: what `devices`, `verify` and `bench` print on this machine, as one Markdown file.
//!
//! Each command runs in a process of its own, so a driver that crashes or hangs takes only that command with it.

use super::console::{note, printable};
use crate::{
    format::file::{check_output, write_atomically},
    gpu::Adapter,
};
use anyhow::{Context, Result, ensure};
use std::{
    env,
    io::{self, Read, Write},
    path::Path,
    process::{Command, ExitStatus, Stdio},
};
use sysinfo::System;

/// What each hardware adapter runs. The small model is bound by its dispatches, and the large one by memory bandwidth.
const GPU_COMMANDS: [&str; 5] = [
    "verify shape:smollm2-135m --weights q8",
    "verify shape:stories15m --backward",
    "bench shape:smollm2-135m --weights q8",
    "bench shape:llama3.2-1b --weights q8",
    "bench shape:gpt2-124m --train 2x256",
];
const CPU_COMMAND: &str = "bench shape:smollm2-135m --weights q8 --repeat 1 --device cpu";
/// With no hardware adapter, these show whether a software one works. It would take an hour over the others.
const SOFTWARE_COMMANDS: [&str; 2] = [
    "verify shape:stories260k --weights q8 --device gpu",
    "bench shape:stories260k --weights q8 --prefill 32 --decode 8 --repeat 1 --device gpu",
];

pub fn write(path: &Path, force: bool, retune: bool) -> Result<()> {
    check_output(path, [], force)?;
    let system = System::long_os_version().unwrap_or_else(|_| env::consts::OS.into());
    let mut report = format!("# shadelm {} on {system}, {}\n", env!("CARGO_PKG_VERSION"), env::consts::ARCH);
    let save = |text: &str| write_atomically(path, |out| Ok(out.write_all(text.as_bytes())?));
    let (commands, private, mut failures) = (commands(retune), private_names(), 0);
    for (index, command) in commands.iter().enumerate() {
        report += &format!("\n## `shadelm {command}`\n\n");
        // Whoever stops a command that hangs still has the report up to there.
        save(&format!("{report}**Did not finish.**\n"))?;
        note(format_args!("[{}/{}] shadelm {command}", index + 1, commands.len()));
        let (status, output) = run(command).with_context(|| format!("cannot run `shadelm {command}`"))?;
        if !status.success() {
            failures += 1;
            report += &format!("**Failed** with {status}.\n\n");
        }
        let output = private.iter().fold(printable(&output), |text, (name, mark)| replace_word(&text, name, mark));
        report.extend(output.lines().map(|line| format!("    {line}\n")));
    }
    save(&report)?;
    ensure!(failures == 0, "{failures} of {} commands failed; {} has their messages", commands.len(), path.display());
    note(format_args!("wrote {}; nothing was sent", path.display()));
    Ok(())
}

fn commands(retune: bool) -> Vec<String> {
    let mut commands = vec![format!("devices --peaks{}", if retune { " --retune" } else { "" })];
    for (index, _) in Adapter::list().iter().enumerate().filter(|(_, adapter)| !adapter.is_software()) {
        commands.extend(GPU_COMMANDS.map(|command| format!("{command} --device {index}")));
    }
    let last = if commands.len() > 1 { &[CPU_COMMAND][..] } else { &SOFTWARE_COMMANDS };
    commands.extend(last.iter().map(|command| command.to_string()));
    commands
}

/// Returns what the command printed on both streams, in order.
fn run(command: &str) -> io::Result<(ExitStatus, String)> {
    let ((mut reader, writer), mut output) = (io::pipe()?, Vec::new());
    let mut child = Command::new(env::current_exe()?)
        .args(command.split(' '))
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .spawn()?;
    reader.read_to_end(&mut output)?;
    Ok((child.wait()?, String::from_utf8_lossy(&output).into()))
}

/// What a driver's message or a panic might give away, each with its replacement.
fn private_names() -> Vec<(String, &'static str)> {
    let home = dirs::home_dir().filter(|home| home.parent().is_some());
    let users = ["USER", "USERNAME", "LOGNAME"].map(|name| env::var(name).ok());
    let names = [(home.map(|home| home.components().as_path().display().to_string()), "~"), (System::host_name().ok(), "HOST")];
    let names = names.into_iter().chain(users.map(|user| (user, "USER")));
    names.filter_map(|(name, mark)| Some((name.filter(|name| !name.is_empty())?, mark))).collect()
}

/// Replaces `word` wherever it is not part of a longer one.
fn replace_word(text: &str, word: &str, mark: &str) -> String {
    let (mut replaced, mut copied) = (String::new(), 0);
    for (start, _) in text.match_indices(word) {
        let end = start + word.len();
        if !text[..start].ends_with(char::is_alphanumeric) && !text[end..].starts_with(char::is_alphanumeric) {
            replaced.extend([&text[copied..start], mark]);
            copied = end;
        }
    }
    replaced + &text[copied..]
}
