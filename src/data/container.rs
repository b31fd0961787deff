//! Tells plain text from tables, JSON and packed files, so that their syntax is never taken for language.

#[cfg(test)]
mod tests;

use serde::de::IgnoredAny;
use std::path::Path;

/// The magic bytes of the binary formats that are read. A Zstandard file may start with a frame that is skipped.
const MAGIC: [(&[u8], Container); 4] = [
    (b"\x1f\x8b\x08", Container::Gzip),
    (b"\x28\xb5\x2f\xfd", Container::Zstd),
    (b"\x50\x2a\x4d\x18", Container::Zstd),
    (b"PAR1\x15", Container::Parquet),
];
/// The magic bytes of each other binary format, and its description.
const PACKED: [(&[u8], &str); 7] = [
    (b"\xfd7zXZ\0", "compressed with xz"),
    (b"BZh91AY&SY", "compressed with bzip2"),
    (b"PK\x03\x04", "a zip archive or an Office document"),
    (b"\xd0\xcf\x11\xe0", "an Office document"),
    (b"ARROW1\0", "an Arrow table"),
    (b"SQLite format 3\0", "an SQLite database"),
    (b"%PDF-", "a PDF document"),
];
/// A first row with one of these column names is a header.
const COLUMNS: &str = "prompt completion text input output instruction response question answer messages content context label \
    source target chosen rejected system user assistant";
/// Lines that may stand above a table's header, or above the first JSON record.
pub(super) const MAX_TITLE_LINES: usize = 4;
/// What may stand between the cells of a table.
pub(super) const SEPARATORS: [u8; 4] = *b",;\t|";

/// What a file holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Container {
    /// Plain text, which is any file of no other kind.
    Text,
    /// JSON, JSON Lines, or something that was meant to be.
    Json,
    /// Rows of columns, such as CSV.
    Table,
    /// A Parquet table.
    Parquet,
    /// Anything, compressed with gzip.
    Gzip,
    /// Anything, compressed with Zstandard.
    Zstd,
    /// Another binary format, with its description.
    Packed(&'static str),
}

impl Container {
    /// How many of a file's first bytes [`Self::of`] needs.
    pub const HEAD: usize = 1 << 16;

    /// Tells a file's kind by its name, or else by its first bytes.
    pub fn of(path: &Path, bytes: &[u8]) -> Self {
        if let Some(&(_, container)) = MAGIC.iter().find(|(magic, _)| bytes.starts_with(magic)) {
            return container;
        }
        if let Some((_, what)) = PACKED.iter().find(|(magic, _)| bytes.starts_with(magic)) {
            return Self::Packed(what);
        }
        let head = String::from_utf8_lossy(&bytes[..bytes.len().min(Self::HEAD)]).replace('\r', "\n");
        let head = head.trim_start_matches('\u{feff}');
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("json" | "jsonl" | "ndjson" | "jsonc" | "json5") => Self::Json,
            Some("csv" | "tsv" | "psv") => Self::Table,
            Some("parquet") => Self::Parquet,
            _ if is_json(head) => Self::Json,
            _ if is_table(head, bytes.len() >= Self::HEAD) => Self::Table,
            _ => Self::Text,
        }
    }

    /// A description that completes "the file is …" in an error.
    pub fn description(self) -> &'static str {
        match self {
            Self::Text => "plain text",
            Self::Json => "JSON",
            Self::Table => "a table (CSV or the like)",
            Self::Parquet => "a Parquet table",
            Self::Gzip => "compressed with gzip",
            Self::Zstd => "compressed with Zstandard",
            Self::Packed(what) => what,
        }
    }
}

/// The suffixes of `text` that start at each of its first lines that are not blank.
fn starts(text: &str) -> impl Iterator<Item = &str> {
    let from_each_line = std::iter::successors(Some(text), |rest| Some(rest.split_once('\n')?.1));
    from_each_line.filter(|rest| rest.lines().next().is_some_and(|line| !line.trim().is_empty())).take(1 + MAX_TITLE_LINES)
}

fn is_json(head: &str) -> bool {
    // Records that were copied from a chat come as one Markdown code block.
    let block =
        head.trim().strip_prefix("```").and_then(|block| block.split_once('\n')).map(|(_, code)| code.trim_end_matches('`'));
    let head = block.filter(|code| !code.contains("\n```")).unwrap_or(head);
    let is_comment = |rest: &&str| ["//", "#", "/*"].iter().any(|mark| rest.trim_start().starts_with(mark));
    let first = starts(head).find(|rest| !is_comment(rest)).unwrap_or_default().trim_start();
    // A line such as `[1] See above` is text. The head may end within a value.
    let is_valid = |text| {
        let error = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>().find_map(Result::err);
        error.is_none_or(|error| error.is_eof())
    };
    let is_list = first
        .strip_prefix('[')
        .is_some_and(|items| is_valid(first) || items.trim_start().starts_with('\'') && items.contains("',"));
    // Below a title, every line must be a record: a text may well quote one.
    let is_titled = |rest: &str| rest.lines().filter(|line| !line.trim().is_empty()).all(starts_with_object);
    is_list || starts_with_object(first) || starts(head).any(|rest| rest.trim().contains('\n') && is_titled(rest))
}

/// Whether the text starts as `{"key":` or a list of such objects does, with JSON's quotes or Python's.
fn starts_with_object(text: &str) -> bool {
    let after_key = || {
        let inside = text.trim_start_matches(|c: char| c == '[' || c.is_whitespace()).strip_prefix('{')?.trim_start();
        let quote = inside.chars().next().filter(|c| ['"', '\''].contains(c))?;
        Some(inside[1..].split_once(quote)?.1)
    };
    after_key().is_some_and(|rest| rest.trim_start().starts_with(':'))
}

/// Whether all rows have the same number of columns, and either a header or tabs show that this is no chance.
fn is_table(head: &str, is_cut: bool) -> bool {
    let is_table_with = |text: &str, separator: u8| {
        let mut reader = csv::ReaderBuilder::new();
        reader.delimiter(separator).has_headers(false).flexible(true).trim(csv::Trim::None);
        let rows = reader.from_reader(text.as_bytes()).into_records().map_while(Result::ok);
        let rows = Vec::from_iter(rows.filter(|row| row.iter().any(|field| !field.trim().is_empty())));
        let Some((header, rows)) = rows.split_first().filter(|(header, _)| header.len() >= 2) else {
            return false;
        };
        let rows = &rows[..rows.len().saturating_sub(is_cut.into())];

        let is_name = |field: &str| !field.is_empty() && field.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c));
        let is_known = |field: &&str| COLUMNS.split(' ').any(|name| field.trim().eq_ignore_ascii_case(name));
        let known = header.iter().filter(is_known).count();
        // An indented line starts with a tab, and has no first column.
        let are_even = rows.len() >= 2 && rows.iter().all(|row| row.len() == header.len() && !row[0].trim().is_empty());
        let is_header = header.iter().all(|field| field.is_empty() || is_name(field));
        known >= 2 && header.iter().all(|field| field.split_whitespace().count() <= 3)
            || known == 1 && is_header
            || are_even && (separator == b'\t' || header.iter().all(is_name))
    };
    starts(head).any(|text| SEPARATORS.iter().any(|&separator| is_table_with(text, separator)))
}
