//! JSON Lines, and JSON that is a list of objects or has one object after another.

use super::{Fields, MAX_ROW, Place, Row, Sink, too_large};
use crate::data::input::{BOM, Input};
use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Deserializer, de};
use serde_json::{Map, Value};
use std::{
    cell::Cell,
    fmt,
    io::{self, BufRead, BufReader, Read},
};

const LAYOUT: &str = "a file is one list of objects, or has one whole object on each line with no commas between them";

pub(super) fn read(input: Input, sink: Sink) -> Result<()> {
    let start = input.head.strip_prefix(BOM).unwrap_or(&input.head).trim_ascii_start();
    let line_end = input.line_end();
    let first_line = start.iter().position(|&byte| byte == line_end).map(|end| &start[..end]);
    let goes_on = |line| serde_json::from_slice::<de::IgnoredAny>(line).is_err_and(|error| error.is_eof());
    let is_list = start.starts_with(b"[");
    if is_list || first_line.is_some_and(goes_on) { read_values(input, is_list, sink) } else { read_lines(input, sink) }
}

fn read_lines(input: Input, sink: Sink) -> Result<()> {
    let (name, end, mut stream) = (input.name.clone(), input.line_end(), input.into_stream());
    for place in (1..).map(Place::Line) {
        let mut line = Vec::new();
        match stream
            .by_ref()
            .take(MAX_ROW as u64 + 1)
            .read_until(end, &mut line)
            .with_context(|| format!("cannot read {name}"))?
        {
            0 => break,
            length if length > MAX_ROW => return Err(too_large(&name, place)),
            // Files that were joined may have a byte order mark on any line.
            length => match line.strip_prefix(BOM).unwrap_or(&line).trim_ascii() {
                [] => {}
                text => sink(place, Row::Line(text.to_vec()), length)?,
            },
        }
    }
    Ok(())
}

pub(super) fn parse_line(line: &[u8]) -> Result<Fields> {
    let line = str::from_utf8(line).context("it is not UTF-8 text; save the file as UTF-8")?;
    ensure!(line.starts_with('{'), "it is not a JSON object; {LAYOUT}");
    // The parser saw one line, and calls it line 1.
    let Object(fields) =
        serde_json::from_str(line).map_err(|error| anyhow!(describe(error).replace("line 1 column", "column")))?;
    Ok(fields)
}

fn describe(error: serde_json::Error) -> String {
    if error.is_syntax() || error.is_eof() { format!("it is not valid JSON: {error}; {LAYOUT}") } else { error.to_string() }
}

fn read_values(input: Input, is_list: bool, sink: Sink) -> Result<()> {
    let (name, size, mut count) = (input.name.clone(), Cell::new(0), 0);
    let mut json = serde_json::Deserializer::from_reader(BufReader::new(Limited(input.into_text_stream(), &size)));
    let mut take = |Object(fields)| {
        count += 1;
        sink(Place::Record(count), Row::Fields(fields), size.take()).map_err(de::Error::custom)
    };
    let read = match is_list {
        true => json.deserialize_seq(EachObject(&mut take)).and_then(|()| json.end()),
        false => json.into_iter().try_for_each(|object| take(object?)),
    };
    let place = Place::Record(count + 1);
    read.map_err(
        |error| if size.get() > MAX_ROW { too_large(&name, place) } else { anyhow!("{name}, {place}: {}", describe(error)) },
    )
}

/// Counts the bytes of the current row, and fails once they pass the limit.
struct Limited<'a, R>(R, &'a Cell<usize>);

impl<R: Read> Read for Limited<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.get() > MAX_ROW {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.read(buffer).inspect(|length| self.1.set(self.1.get() + length))
    }
}

struct EachObject<'a>(&'a mut dyn FnMut(Object) -> serde_json::Result<()>);

impl<'de> de::Visitor<'de> for EachObject<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a list of objects")
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while let Some(object) = items.next_element()? {
            self.0(object).map_err(de::Error::custom)?;
        }
        Ok(())
    }
}

struct Object(Fields);

impl<'de> Deserialize<'de> for Object {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        let Unique(Value::Object(fields)) = Unique::deserialize(json)? else {
            return Err(de::Error::custom("it is not a JSON object, such as {\"text\": \"…\"}"));
        };
        Ok(Self(fields))
    }
}

/// Any JSON in which no object has a key twice. A [`Value`] would keep only the last of them.
struct Unique(Value);

impl<'de> Deserialize<'de> for Unique {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_any(UniqueVisitor).map(Self)
    }
}

struct UniqueVisitor;

macro_rules! accept {
    ($($visit:ident($scalar:ty)),*) => {$(
        fn $visit<E>(self, scalar: $scalar) -> Result<Value, E> {
            Ok(scalar.into())
        }
    )*};
}

impl<'de> de::Visitor<'de> for UniqueVisitor {
    type Value = Value;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("JSON")
    }

    accept!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).map(|item| item.map(|Unique(value)| value)).collect()
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some((key, Unique(value))) = entries.next_entry::<String, _>()? {
            if fields.contains_key(&key) {
                return Err(de::Error::custom(format!("`{key}` is given twice in one object")));
            }
            fields.insert(key, value);
        }
        Ok(fields.into())
    }
}
