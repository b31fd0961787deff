//! Streams the rows of JSON, tables and Parquet, each as the fields of a JSON object.

mod json;
mod parquet;
mod table;

use super::{columns::RecordSettings, container::Container, input::Input};
use anyhow::{Context, Result, anyhow};
use rayon::prelude::*;
use serde_json::{Map, Value};
use std::{fmt, panic, sync::mpsc, thread};

/// The most bytes in one row.
pub const MAX_ROW: usize = 16 << 20;
/// Bytes of rows that are shared among the cores at once.
pub const CHUNK: usize = 4 << 20;
/// What a row takes in memory besides its text, roughly.
const ROW_OVERHEAD: usize = 256;

/// The name of the thread that reads a container.
const READER: &str = "container reader";

pub type Fields = Map<String, Value>;

/// Where a row is in its file, counted from 1.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    Line(usize),
    Record(usize),
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Line(number) => write!(out, "line {number}"),
            Self::Record(number) => write!(out, "record {number}"),
        }
    }
}

enum Row {
    /// A line of JSON Lines, which any core may parse.
    Line(Vec<u8>),
    Fields(Fields),
}

/// Takes a row, and the bytes that it had in its file.
type Sink<'a> = &'a mut dyn FnMut(Place, Row, usize) -> Result<()>;

/// Passes each row through `work` on all cores, and gives `take` the results in order. An error names the first bad row.
pub fn for_each<T: Send>(
    input: Input,
    settings: &RecordSettings,
    work: impl Fn(Fields) -> Result<T> + Sync,
    mut take: impl FnMut(Place, T) -> Result<()>,
) -> Result<()> {
    let (name, container) = (input.name.clone(), input.container);
    thread::scope(|scope| {
        let (sender, chunks) = mpsc::sync_channel(1);
        let reader = thread::Builder::new().name(READER.into()).spawn_scoped(scope, move || {
            let (mut chunk, mut size) = (Vec::new(), 0);
            let mut sink = |place, row, bytes: usize| {
                chunk.push((place, row));
                size += bytes + ROW_OVERHEAD;
                if size >= CHUNK {
                    size = 0;
                    sender.send(std::mem::take(&mut chunk)).ok().context("the rows are no longer wanted")?;
                }
                Ok(())
            };
            let read = match container {
                Container::Table => table::read(input, settings, &mut sink),
                Container::Parquet => parquet::read(input, &mut sink),
                _ => json::read(input, &mut sink),
            };
            // The rows before a fault in the file may have an earlier one.
            let _ = sender.send(chunk);
            read
        })?;
        for chunk in chunks {
            let work = |row| match row {
                Row::Line(line) => work(json::parse_line(&line)?),
                Row::Fields(fields) => work(fields),
            };
            for (place, result) in chunk.into_par_iter().map(|(place, row)| (place, work(row))).collect::<Vec<_>>() {
                result.and_then(|result| take(place, result)).with_context(|| format!("{name}, {place}"))?;
            }
        }
        reader.join().unwrap_or_else(|_| Err(anyhow!("{name} is damaged, or is not {}", container.description())))
    })
}

/// The Parquet library panics on some damaged files, which [`for_each`] turns into an error. This keeps the panic off stderr.
pub fn silence_reader_panics() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if thread::current().name() != Some(READER) {
            report(panic);
        }
    }));
}

fn too_large(name: &str, place: Place) -> anyhow::Error {
    anyhow!("{name}, {place}: it is longer than the limit of {} MiB", MAX_ROW >> 20)
}
