//! Parquet, a few pages at a time.

use super::{Fields, MAX_ROW, Place, Row, Sink, too_large};
use crate::data::input::Input;
use anyhow::{Context, Result, ensure};
use parquet::{
    file::reader::{FileReader, SerializedFileReader},
    record::{Field, reader::RowIter},
};
use serde_json::Value;

/// Rows that are decoded together. The pages that hold them stay in memory meanwhile.
const BATCH: usize = 64;

pub(super) fn read(input: Input, sink: Sink) -> Result<()> {
    let name = input.name.clone();
    let file = SerializedFileReader::new(input.into_file()?).with_context(|| format!("{name} is not a whole Parquet file"))?;
    check_dictionaries(&file).with_context(|| format!("{name} cannot be read"))?;
    for (row, place) in RowIter::from_file_into(Box::new(file)).with_batch_size(BATCH).zip((1..).map(Place::Record)) {
        let mut size = 0;
        let fields = object(row.with_context(|| format!("{name}, {place}: it cannot be read"))?.into_columns(), &mut size);
        if size > MAX_ROW {
            return Err(too_large(&name, place));
        }
        sink(place, Row::Fields(fields), size)?;
    }
    Ok(())
}

/// The library takes memory for as many values as a dictionary claims, which in a damaged file may be billions.
fn check_dictionaries(file: &dyn FileReader) -> Result<()> {
    for index in 0..file.num_row_groups() {
        let group = file.get_row_group(index)?;
        for column in 0..group.num_columns() {
            let mut pages = group.get_column_page_reader(column)?;
            if pages.peek_next_page()?.is_some_and(|page| page.is_dict)
                && let Some(page) = pages.get_next_page()?
            {
                let (values, bytes) = (page.num_values() as usize, page.buffer().len());
                ensure!(values <= 8 * bytes, "it is damaged: a dictionary of {bytes} bytes claims {values} values");
            }
        }
    }
    Ok(())
}

/// A struct has the fields of all rows, such as the arguments of every tool, so a null stands for a field that is absent.
fn object(fields: impl IntoIterator<Item = (String, Field)>, size: &mut usize) -> Fields {
    fields.into_iter().filter(|(_, field)| *field != Field::Null).map(|(key, field)| (key, value(field, size))).collect()
}

/// Adds the bytes of `field` to `size`.
fn value(field: Field, size: &mut usize) -> Value {
    let text = |field: &Field| if let Field::Str(text) = field { text.clone() } else { field.to_string() };
    let value = match field {
        Field::Null => Value::Null,
        Field::Str(text) => text.into(),
        // Some writers do not mark their strings. Other bytes, such as an image's, are content that no role takes.
        Field::Bytes(bytes) => {
            str::from_utf8(bytes.data()).map_or_else(|_| serde_json::json!({"bytes": bytes.len()}), Value::from)
        }
        Field::Group(row) => object(row.into_columns(), size).into(),
        Field::ListInternal(list) => list.elements().iter().map(|item| value(item.clone(), size)).collect(),
        Field::MapInternal(map) => object(map.entries().iter().map(|(key, item)| (text(key), item.clone())), size).into(),
        Field::Float(number) => crate::format::json::real(number).into(),
        Field::Double(number) => number.into(),
        // Integers and booleans print as JSON, and dates as text.
        other => serde_json::from_str(&text(&other)).unwrap_or_else(|_| text(&other).into()),
    };
    *size += value.as_str().map_or(0, str::len) + 1;
    value
}
