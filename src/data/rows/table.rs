//! CSV and its like, as spreadsheets and scripts save them.

use super::{Fields, MAX_ROW, Place, Row, Sink, too_large};
use crate::data::{
    columns::RecordSettings,
    container::{MAX_TITLE_LINES, SEPARATORS},
    input::Input,
    turn::is_message,
};
use anyhow::{Context, Result, bail, ensure};
use csv::ByteRecord;
use serde_json::Value;
use std::{
    cmp::Reverse,
    io::{self, Read},
};

/// Rows that are looked at to find the separator.
const SAMPLE: usize = 200;

pub(super) fn read(input: Input, settings: &RecordSettings, sink: Sink) -> Result<()> {
    let (name, line_end) = (input.name.clone(), input.line_end());
    let (separator, title_rows) = find_header(&input.head, settings);
    let mut reader = reader(Recorded { stream: input.into_text_stream(), bytes: Vec::new() }, separator);
    let (mut cells, mut header, mut rows, mut line, mut offset) = (ByteRecord::new(), None::<Header>, 0, 1, 0);
    let count_lines = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte == line_end).count();
    loop {
        match reader.read_byte_record(&mut cells) {
            Ok(true) => {}
            Ok(false) => return Ok(()),
            Err(_) if reader.get_ref().bytes.len() > MAX_ROW => return Err(too_large(&name, Place::Line(line))),
            Err(error) => return Err(error).with_context(|| format!("cannot read {name}")),
        }
        let length = (reader.position().byte() - offset) as usize;
        let raw = Vec::from_iter(reader.get_mut().bytes.drain(..length));
        let (blank, text) = raw.split_at(raw.iter().take_while(|byte| b"\r\n".contains(byte)).count());
        let place = Place::Line(line + count_lines(blank));
        (line, offset) = (line + count_lines(&raw), offset + length as u64);
        if is_blank(&cells) {
            continue;
        }
        rows += 1;
        let in_row = || format!("{name}, {place}");
        match &header {
            None if rows <= title_rows => {}
            None => header = Some(Header::new(&cells).with_context(in_row)?),
            // Files that were joined repeat their header.
            Some(header) if header.cells == cells => {}
            Some(header) => {
                let fields = check_quotes(text, &cells).and_then(|()| header.fields(&cells, line_end)).with_context(in_row)?;
                sink(place, Row::Fields(fields), length)?;
            }
        }
    }
}

fn reader<R: Read>(stream: R, separator: u8) -> csv::Reader<R> {
    csv::ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(stream)
}

fn is_filled(cell: &[u8]) -> bool {
    !cell.trim_ascii().is_empty()
}

/// Whether a row is empty, or is a rule such as the one under a Markdown table's header.
fn is_blank(cells: &ByteRecord) -> bool {
    let is_rule = |cell: &[u8]| cell.iter().all(|byte| b"-: ".contains(byte)) && cell.windows(3).any(|three| three == b"---");
    cells.iter().filter(|cell| is_filled(cell)).all(|cell| cells.len() > 1 && is_rule(cell))
}

/// The separator, and how many rows that are not blank stand above the header.
///
/// The header is the row with the most known names. Among equals, it leaves the fewest rows with more cells than it has.
fn find_header(head: &[u8], settings: &RecordSettings) -> (u8, usize) {
    let candidates = SEPARATORS.into_iter().flat_map(|separator| {
        let rows = reader(head, separator).into_byte_records().map_while(Result::ok).filter(|cells| !is_blank(cells));
        let rows = Vec::from_iter(rows.take(SAMPLE));
        (0..rows.len().min(1 + MAX_TITLE_LINES)).map(move |index| {
            let known = rows[index].iter().filter(|cell| settings.knows(&String::from_utf8_lossy(cell))).count();
            let longer = rows[index..].iter().filter(|cells| cells.len() > rows[index].len()).count();
            let filled = rows[index].iter().filter(|cell| is_filled(cell)).count();
            ((Reverse(known), longer, Reverse(filled), index), separator)
        })
    });
    candidates.min_by_key(|&(rank, _)| rank).map_or((b',', 0), |((.., index), separator)| (separator, index))
}

struct Header {
    cells: ByteRecord,
    names: Vec<String>,
    /// The names have spaces around them, so those around a cell are no part of it either.
    is_padded: bool,
}

impl Header {
    fn new(cells: &ByteRecord) -> Result<Self> {
        let mut names = Vec::new();
        for (cell, number) in cells.iter().zip(1..) {
            names.push(match text(cell)?.trim() {
                // pandas writes its index in a first column with no name.
                "" if number == 1 => "Unnamed: 0".into(),
                "" => format!("column {number}"),
                name => name.to_owned(),
            });
        }
        let mut seen = std::collections::HashSet::new();
        if let Some(name) = names.iter().find(|name| !seen.insert(*name)) {
            bail!("the header has two columns named `{name}`; rename one");
        }
        let is_padded = cells.iter().skip(1).filter(|cell| is_filled(cell)).any(|cell| cell.starts_with(b" "));
        Ok(Self { cells: cells.clone(), names, is_padded })
    }

    fn fields(&self, cells: &ByteRecord, line_end: u8) -> Result<Fields> {
        ensure!(
            !cells.iter().skip(self.names.len()).any(is_filled),
            "it has {} cells, and the header has {}; put double quotes around a cell that holds the separator",
            cells.len(),
            self.names.len(),
        );
        let field = |(name, cell): (&String, &[u8])| {
            ensure!(
                !(self.is_padded && cell.starts_with(b" ") && cell.trim_ascii().starts_with(b"\"")),
                "`{name}` has a space before its opening quote; remove the spaces after the separators"
            );
            let cell = text(if self.is_padded { cell.trim_ascii() } else { cell })?;
            let cell = cell.replace(if line_end == b'\n' { "\r\n" } else { "\r" }, "\n");
            Ok((name.clone(), value(cell).with_context(|| format!("`{name}`"))?))
        };
        self.names.iter().zip(cells).filter(|(_, cell)| !cell.is_empty()).map(field).collect()
    }
}

fn text(cell: &[u8]) -> Result<&str> {
    str::from_utf8(cell).context("it is not UTF-8 text; save the file as UTF-8")
}

/// A cell is text, unless it holds a message or a list of them.
fn value(cell: String) -> Result<Value> {
    if let Ok(json) = serde_json::from_str::<Value>(&cell) {
        let has_messages = json.as_array().map_or(is_message(&json), |items| items.iter().any(is_message));
        return Ok(if has_messages { json } else { cell.into() });
    }
    let first_key = cell.strip_prefix('[').and_then(|rest| rest.trim_start().strip_prefix('{')?.split(['"', '\'']).nth(1));
    ensure!(
        !first_key.is_some_and(|key| ["role", "content", "from"].contains(&key)),
        "the messages in it are not valid JSON; write them with json.dumps, or save JSON Lines"
    );
    Ok(cell.into())
}

/// Fails unless each cell that opens with a quote in `raw` also closes with one. The parser would drop such quotes, or read
/// on into later rows.
fn check_quotes(mut raw: &[u8], cells: &ByteRecord) -> Result<()> {
    for cell in cells {
        let length =
            if raw.starts_with(b"\"") { 2 + cell.len() + cell.iter().filter(|&&byte| byte == b'"').count() } else { cell.len() };
        let (written, rest) = raw.split_at_checked(length).unwrap_or((b"\"", b""));
        let inner = written.strip_prefix(b"\"").map(|written| written.strip_suffix(b"\""));
        ensure!(
            inner.is_none_or(|inner| inner.is_some_and(|inner| inner.split(|&byte| byte != b'"').all(|run| run.len() % 2 == 0))),
            "a cell starts with a double quote and does not end with one; put quotes around the whole cell, and double those inside it"
        );
        raw = rest.get(1..).unwrap_or_default();
    }
    Ok(())
}

/// Keeps the bytes that the parser has taken, until their row is done.
struct Recorded<R> {
    stream: R,
    bytes: Vec<u8>,
}

impl<R: Read> Read for Recorded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.bytes.len() > MAX_ROW {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.stream.read(buffer).inspect(|&length| self.bytes.extend(&buffer[..length]))
    }
}
