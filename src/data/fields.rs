//! A line's JSON object, and the check that training reads all of it.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Deserializer, de};
use serde_json::{Map, Value};
use std::{collections::HashSet, fmt};

const LAYOUT: &str = "JSON Lines has one whole object on each line, with no commas between them and no list around them";
/// Keys that say where a record came from, and nothing that a model should learn. A key may also end in `_` and one of these.
const METADATA: &str = "id idx index uuid hash url path dataset split dump license language lang language_score category \
    date timestamp created_at updated_at token_count meta metadata";

pub type Record = Map<String, Value>;

/// Parses a line as an object, and drops its null values.
pub fn parse(line: &[u8]) -> Result<Record> {
    let line = str::from_utf8(line).context("it is not UTF-8 text; save the file as UTF-8")?;
    ensure!(line.starts_with('{'), "it is not a JSON object; {LAYOUT}");
    // The parser saw one line, and calls it line 1.
    let reword = |error: serde_json::Error| error.to_string().replace("line 1 column", "column");
    let mut record: Record =
        serde_json::from_str(line).map_err(|error| anyhow!("it is not valid JSON: {}; {LAYOUT}", reword(error)))?;
    serde_json::from_str::<UniqueKeys>(line).map_err(|error| anyhow!(reword(error)))?;
    record.retain(|_, value| !value.is_null());
    Ok(record)
}

/// Whether the value has content that ignoring it would lose.
pub fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::String(text) => !text.trim().is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        Value::Bool(_) | Value::Number(_) => true,
    }
}

/// Fails if `record` has content outside the keys that are `read`. `is_repeated` tells whether those keys also hold a text.
pub fn check_all_read(record: &Record, read: &[&str], is_repeated: impl Fn(&str) -> bool) -> Result<()> {
    let is_lost = |(key, value): &(&String, &Value)| {
        !read.contains(&key.as_str())
            && is_set(value)
            && !is_metadata(&key.to_lowercase(), value)
            && !value.as_str().is_some_and(|text| is_repeated(text.trim()))
    };
    let quoted = |keys: Vec<&str>| format!("`{}`", keys.join("` and `"));
    let lost = Vec::from_iter(record.iter().filter(is_lost).map(|(key, _)| key.as_str()));
    if !lost.is_empty() {
        bail!(
            "{} would be left out, since this record is read by {}; move what the model should see there, and the rest into `metadata`",
            quoted(lost),
            quoted(read.into())
        );
    }
    Ok(())
}

fn is_metadata(key: &str, value: &Value) -> bool {
    let ends_key = |name: &str| key.strip_suffix(name).is_some_and(|start| start.is_empty() || start.ends_with('_'));
    // In translation data, `source` is a sentence.
    let is_origin = key == "source" && value.as_str().is_some_and(|text| text.bytes().all(|byte| byte.is_ascii_graphic()));
    is_origin || METADATA.split(' ').any(ends_key)
}

/// Any JSON in which no object has a key twice. A [`Map`] would keep only the last value.
struct UniqueKeys;

impl<'de> Deserialize<'de> for UniqueKeys {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_any(Self)
    }
}

macro_rules! accept {
    ($($visit:ident($scalar:ty)),*) => {$(
        fn $visit<E>(self, _: $scalar) -> Result<Self, E> {
            Ok(self)
        }
    )*};
}

impl<'de> de::Visitor<'de> for UniqueKeys {
    type Value = Self;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("JSON")
    }

    accept!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while let Some(Self) = items.next_element()? {}
        Ok(self)
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut fields: A) -> Result<Self, A::Error> {
        let mut keys = HashSet::new();
        while let Some((key, Self)) = fields.next_entry::<String, _>()? {
            if let Some(key) = keys.replace(key) {
                return Err(de::Error::custom(format!("`{key}` is given twice in one object")));
            }
        }
        Ok(self)
    }
}
