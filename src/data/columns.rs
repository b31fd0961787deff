//! Which of a row's fields play which role, and the check that none with content goes unread.

use super::rows::Fields;
use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::str::FromStr;

/// Each role, then the other names that its field has in Alpaca's, ShareGPT's and OpenAI's records.
const ROLES: [&[&str]; 9] = [
    &["messages", "conversations", "conversation"],
    &["prompt", "instruction"],
    &["completion", "output", "response"],
    &["chosen"],
    &["rejected"],
    &["text"],
    &["system", "system_prompt"],
    &["tools", "functions"],
    &["chat_template_kwargs"],
];
/// The fields that go on from an `instruction`.
const INPUTS: [&str; 2] = ["input", "context"];
/// The sets of roles that make a record.
const SHAPES: [&[&str]; 4] = [&["messages"], &["prompt", "completion"], &["chosen", "rejected"], &["text"]];
/// Keys that say where a record came from, and nothing that a model should learn. A key may also end in `_` and one of these.
const METADATA: &str = "id idx index uuid hash url path dataset split dump license language lang language_score category \
    date timestamp created_at updated_at token_count meta metadata parallel_tool_calls __index_level_0__";

/// How the rows of a file become examples. Each field is also the flag of the same name.
#[derive(Clone, Debug, Default, PartialEq, clap::Args, Serialize, Deserialize)]
#[command(about = None, long_about = None)]
#[serde(default, rename_all = "kebab-case")]
pub struct RecordSettings {
    /// The fields to read, as in prompt=question,completion=answer; the other roles are messages, text, chosen, rejected, system and tools
    #[arg(long, value_name = "ROLE=NAME", value_delimiter = ',')]
    pub columns: Vec<Column>,
    /// What to do with an example that is longer than --seq or the context [default: refuse it]
    #[arg(long, value_enum, ignore_case = true)]
    pub too_long: Option<TooLong>,
}

/// What becomes of an example that does not fit in a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum TooLong {
    /// Leave it out
    Skip,
    /// Cut off its end, and leave it out if no trained token remains
    Truncate,
}

/// A field that plays a role. It is parsed from `ROLE=NAME`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub(super) role: String,
    pub(super) name: String,
}

impl FromStr for Column {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts = text.split_once('=').filter(|(_, name)| !name.trim().is_empty());
        let (role, name) = parts.context("expected ROLE=NAME, as in prompt=question")?;
        let (role, roles) = (role.trim().to_lowercase(), ROLES.map(|names| names[0]));
        if !roles.contains(&role.as_str()) {
            bail!("`{role}` is no role; the roles are {}, and a role comes before its field's name", roles.join(", "));
        }
        Ok(Self { role, name: name.trim().into() })
    }
}

impl RecordSettings {
    pub(crate) const DEFAULT: &Self = &Self { columns: Vec::new(), too_long: None };

    /// For each of the columns, whether a row has its field.
    pub(super) fn found_in(&self, fields: &Fields) -> Vec<bool> {
        self.columns.iter().map(|column| fields.keys().any(|key| is_named(key, &column.name))).collect()
    }

    /// Fails on a column that was not `found` in any row.
    pub(super) fn check_found(&self, found: &[bool]) -> Result<()> {
        match self.columns.iter().enumerate().find(|&(index, _)| found.get(index) != Some(&true)) {
            Some((_, Column { name, .. })) => {
                bail!("no record has a value for `{name}`; correct it in `RecordSettings::columns`")
            }
            None => Ok(()),
        }
    }

    /// Whether a column of this name would be read.
    pub(super) fn knows(&self, name: &str) -> bool {
        let named = self.columns.iter().map(|column| column.name.as_str());
        ROLES.into_iter().flatten().chain(&INPUTS).copied().chain(named).any(|known| is_named(name, known))
    }
}

fn is_named(key: &str, name: &str) -> bool {
    key.trim().chars().flat_map(char::to_lowercase).eq(name.chars().flat_map(char::to_lowercase))
}

/// A row, which remembers the fields that have been read.
pub struct Roles<'a> {
    fields: &'a Fields,
    columns: &'a [Column],
    /// The columns make a whole record, so the user has chosen against every other field.
    is_settled: bool,
    /// Each role that was read, with a key that plays it.
    read: Vec<(&'a str, &'a str)>,
}

impl<'a> Roles<'a> {
    pub fn new(fields: &'a Fields, settings: &'a RecordSettings) -> Self {
        let mut roles = Self { fields, columns: &settings.columns, is_settled: false, read: Vec::new() };
        // A row that has none of the named fields is from a file of another kind.
        if !roles.columns.iter().any(|column| roles.key(&column.name).is_some()) {
            roles.columns = &[];
        }
        roles.is_settled =
            SHAPES.iter().any(|shape| shape.iter().all(|role| roles.columns.iter().any(|column| column.role == *role)));
        roles
    }

    fn key(&self, name: &str) -> Option<&'a str> {
        let mut keys = self.fields.iter().filter(|(_, value)| !value.is_null()).map(|(key, _)| key.as_str());
        keys.clone().find(|key| *key == name).or_else(|| keys.find(|key| is_named(key, name)))
    }

    /// The keys that play a role. A role that has several joins their texts.
    fn keys(&self, role: &str) -> Vec<&'a str> {
        let mut named = self.columns.iter().filter(|column| column.role == role).peekable();
        if self.is_settled || named.peek().is_some() {
            return named.filter_map(|column| self.key(&column.name)).collect();
        }
        let free = |name: &&str| self.key(name).filter(|key| !self.columns.iter().any(|column| is_named(key, &column.name)));
        let own = ROLES.iter().filter(|names| names[0] == role).flat_map(|names| names.iter()).find_map(free);
        let takes_input = own.is_some_and(|key| is_named(key, "instruction"));
        own.into_iter().chain(INPUTS.iter().filter(|_| takes_input).filter_map(free)).collect()
    }

    pub fn has(&self, role: &str) -> bool {
        !self.keys(role).is_empty()
    }

    /// Whether a role is played by a field that has its name or that the user named, and not by one of Alpaca's.
    pub fn has_by_name(&self, role: &str) -> bool {
        self.has(role) && (self.key(role).is_some() || self.columns.iter().any(|column| column.role == role))
    }

    /// A role's value, without counting it as read.
    pub fn peek(&self, role: &str) -> Result<Option<Value>> {
        let keys = self.keys(role);
        let filled = Vec::from_iter(keys.iter().copied().filter(|key| is_set(&self.fields[*key])));
        if filled.len() < 2 {
            return Ok(filled.first().or(keys.first()).map(|key| self.fields[*key].clone()));
        }
        let texts = filled.iter().map(|key| as_text(&self.fields[*key]).with_context(|| format!("`{key}` is not a string")));
        Ok(Some(texts.collect::<Result<Vec<_>>>()?.join("\n\n").into()))
    }

    pub fn read(&mut self, role: &'a str) -> Result<Option<Value>> {
        self.read.extend(self.keys(role).into_iter().map(|key| (role, key)));
        self.peek(role)
    }

    /// The error for a row whose fields make no record.
    pub fn no_record(&self) -> anyhow::Error {
        let keys = Vec::from_iter(self.fields.iter().filter(|(_, value)| !value.is_null()).map(|(key, _)| key));
        match self.columns.iter().find(|column| self.key(&column.name).is_none()) {
            Some(Column { name, .. }) => {
                anyhow::anyhow!(
                    "it has no value for `{name}`, which `RecordSettings::columns` names, and has values for {keys:?}"
                )
            }
            None => anyhow::anyhow!(
                "it has values for {keys:?}, and a record needs `messages`, `prompt` and `completion`, `chosen` and `rejected`, or \
                 `text`; fill in what is missing, or say which field is which, as in \
                 `RecordSettings::columns = prompt=question,completion=answer`"
            ),
        }
    }

    /// The keys with content that were not read. Unless the user's columns have settled that, fails on any but metadata.
    ///
    /// `is_repeated` tells whether what was read also holds a value.
    pub fn left_out(&self, is_repeated: impl Fn(&Value) -> bool) -> Result<Vec<String>> {
        let is_lost = |(key, value): &(&String, &Value)| {
            let counts = is_set(value) && (self.is_settled || !is_metadata(key, value));
            counts && !self.read.iter().any(|(_, read)| read == key) && !is_repeated(value)
        };
        let lost = Vec::from_iter(self.fields.iter().filter(is_lost).map(|(key, _)| key.clone()));
        if !lost.is_empty() && !self.is_settled {
            let now = Vec::from_iter(self.read.iter().map(|(role, key)| format!("{role}={key}"))).join(",");
            bail!(
                "`{}` would be left out, since this record is read as {now}; give each a role with `RecordSettings::columns`, where a \
                 role may be repeated, or read no more than that with `RecordSettings::columns = {now}`",
                lost.join("` and `"),
            );
        }
        Ok(lost)
    }
}

/// A table cannot tell a number from its text, so no other container does.
pub fn as_text(value: &Value) -> Option<String> {
    value.as_str().map(String::from).or_else(|| value.as_number().map(ToString::to_string))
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

pub fn is_metadata(key: &str, value: &Value) -> bool {
    let key = key.trim().to_lowercase();
    let ends_key = |name: &str| key.strip_suffix(name).is_some_and(|start| start.is_empty() || start.ends_with(['_', ' ']));
    // In translation data, `source` is a sentence.
    let is_origin = key == "source" && value.as_str().is_some_and(|text| text.bytes().all(|byte| byte.is_ascii_graphic()));
    let is_number = value.is_number() || value.as_str().is_some_and(|text| text.trim().parse::<f64>().is_ok());
    let is_score = key.split(['_', '-', ' ']).any(|word| word == "chosen" || word == "rejected");
    is_origin || is_number && (is_score || key == "unnamed: 0") || METADATA.split(' ').any(ends_key)
}
