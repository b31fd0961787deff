//! Writes a grammar in the Lark dialect that llguidance reads.

use anyhow::{Result, ensure};
use llguidance::JsonCompileOptions;
use serde_json::Value;
use std::collections::HashMap;

/// The whitespace that is allowed between JSON tokens. With no bound, a model can write blanks until its token limit.
const WHITESPACE: &str = r" |\n[ \t]{0,32}";
const MAX_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Lark {
    text: String,
    /// The name of each definition, by its body.
    names: HashMap<String, String>,
    count: usize,
}

impl Lark {
    /// A name for a rule that is defined later.
    pub fn declare(&mut self) -> String {
        self.count += 1;
        format!("r{}", self.count)
    }

    pub fn define(&mut self, name: &str, body: &str) -> Result<()> {
        self.text.extend([name, ": ", body, "\n"]);
        ensure!(self.text.len() <= MAX_BYTES, "its grammar would have more than {MAX_BYTES} bytes");
        Ok(())
    }

    /// Returns the rule's name.
    pub fn rule(&mut self, body: impl Into<String>) -> Result<String> {
        let (body, name) = (body.into(), self.declare());
        if let Some(name) = self.names.get(&body) {
            return Ok(name.clone());
        }
        self.define(&name, &body)?;
        Ok(self.names.entry(body).or_insert(name).clone())
    }

    /// As [`Self::rule`], for a regular expression that is matched as one lexeme.
    pub fn terminal(&mut self, body: &str) -> Result<String> {
        let name = self.declare().to_uppercase();
        self.define(&name, body).map(|()| name)
    }

    /// A rule for JSON that fits `schema`, an object. With `lenient`, keywords that llguidance lacks are passed over.
    pub fn json(&mut self, mut schema: Value, lenient: bool) -> Result<String> {
        json_options(lenient).apply_to(&mut schema);
        self.rule(format!("%json {schema}"))
    }

    pub fn finish(mut self, start: &str) -> Result<String> {
        self.define("start", start).map(|()| self.text)
    }
}

pub fn json_options(lenient: bool) -> JsonCompileOptions {
    JsonCompileOptions { whitespace_pattern: Some(WHITESPACE.into()), lenient, coerce_one_of: lenient, ..Default::default() }
}

pub fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

/// Any one of `options`.
pub fn either(options: impl IntoIterator<Item = String>) -> String {
    format!("({})", Vec::from_iter(options).join(" | "))
}

/// Any one of these texts.
pub fn literals(texts: &[&str]) -> String {
    either(texts.iter().map(|text| literal(text)))
}
