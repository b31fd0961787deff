//! The grammar of one tool's arguments, in the model's notation. Whatever part of them is JSON is left to llguidance.

use super::lark::{Lark, either, literal, literals};
use crate::text::chat::{
    TYPES, Tool, constants,
    syntax::{Notation, PYTHON_WORDS},
    type_of, types,
};
use anyhow::{Context, Result, bail, ensure};
use llguidance::regex_to_lark;
use serde_json::{Value, json};
use std::collections::HashMap;

const COMBINATORS: &str = "anyOf oneOf allOf not if";
const NUMBER_KEYWORDS: &str = "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf allOf anyOf oneOf enum const";
const STRING_KEYWORDS: &str = "pattern format minLength maxLength";
const ANY_TEXT: &str = "/(?s:.*)/";
/// The digits are limited, so that a number ends and is read back exactly.
const INTEGER: &str = "-?(0|[1-9][0-9]{0,18})";
const DATE: &str = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)\
    |[0-9]{2}(0[48]|[2468][048]|[13579][26])-02-29";
const TIME: &str = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";

/// Returns an expression for the arguments of `tool`.
pub fn write(lark: &mut Lark, tool: &Tool, notation: Notation) -> Result<String> {
    if notation != Notation::Json {
        return Writer { lark, tool, notation, references: HashMap::new() }.object(tool.object());
    }
    let mut schema = tool.parameters.clone();
    schema["type"] = "object".into();
    let is_declared = |name: &Value| name.as_str().is_some_and(|name| schema["properties"].get(name).is_some());
    let declares_all = schema["required"].as_array().is_none_or(|names| names.iter().all(is_declared));
    if !has_more_keys(&schema) && declares_all && first_of(&schema, "anyOf oneOf allOf $ref patternProperties").is_none() {
        schema["additionalProperties"] = false.into();
    }
    lark.json(schema, !tool.strict)
}

/// A function fails on an argument that it does not declare, so an object with `properties` has others only if it says so.
fn has_more_keys(object: &Value) -> bool {
    object.get("additionalProperties").map_or(object.get("properties").is_none(), |schema| schema != false)
}

fn first_of(schema: &Value, keywords: &'static str) -> Option<&'static str> {
    keywords.split_whitespace().find(|keyword| schema.get(keyword).is_some())
}

struct Writer<'a> {
    lark: &'a mut Lark,
    tool: &'a Tool,
    notation: Notation,
    /// The rule of each `$ref`. The empty one stands for any value.
    references: HashMap<String, String>,
}

impl Writer<'_> {
    fn cannot_enforce(&self, schema: &Value, keywords: &'static str) -> Result<()> {
        match first_of(schema, keywords).filter(|_| self.tool.strict) {
            Some(keyword) => bail!("this `{keyword}` cannot be enforced in the model's notation; leave it out, or `strict`"),
            None => Ok(()),
        }
    }

    /// What follows every value. A string without quotes has no other end.
    fn after_value(&self) -> &'static str {
        if let Notation::Tags { after_value, .. } = self.notation { after_value } else { "" }
    }

    fn value(&mut self, schema: &Value) -> Result<String> {
        let kinds = types(schema);
        if let Some(reference) = schema["$ref"].as_str() {
            [NUMBER_KEYWORDS, STRING_KEYWORDS, "properties required items"]
                .iter()
                .try_for_each(|all| self.cannot_enforce(schema, all))?;
            return self.reference(reference);
        }
        if matches!(kinds.as_deref(), Some(["integer" | "number"])) && first_of(schema, NUMBER_KEYWORDS).is_some() {
            return self.json(schema);
        }
        let is_choice = |keyword: &str, count: usize| match keyword {
            "allOf" => count == 1,
            _ => schema.get("properties").is_none() && (keyword == "anyOf" || !self.tool.strict),
        };
        let branches = ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|keyword| Some((keyword, schema[keyword].as_array()?)));
        let options =
            if let Some((keyword, branches)) = branches.into_iter().find(|(keyword, list)| is_choice(keyword, list.len())) {
                let merged = |branch: &Value| {
                    let mut merged = schema.as_object().cloned().unwrap_or_default();
                    merged.shift_remove(keyword);
                    merged.extend(branch.as_object().cloned().unwrap_or_default());
                    Value::Object(merged)
                };
                branches.iter().map(|branch| self.value(&merged(branch))).collect::<Result<Vec<_>>>()?
            } else if let Some(values) = constants(schema) {
                let is_of = |value: &Value, kind: &str| kind == type_of(value) || kind == "integer" && value.is_i64();
                let kinds = kinds.filter(|_| self.tool.strict).unwrap_or(TYPES.into());
                let values = values.iter().filter(|value| kinds.iter().any(|kind| is_of(value, kind)));
                values.map(|value| self.constant(value)).collect::<Result<_>>()?
            } else {
                self.cannot_enforce(schema, COMBINATORS)?;
                kinds.unwrap_or(TYPES.into()).into_iter().map(|kind| self.of_type(schema, kind)).collect::<Result<_>>()?
            };
        ensure!(schema != false && !options.is_empty(), "a part of it allows no value");
        self.lark.rule(either(options))
    }

    fn reference(&mut self, reference: &str) -> Result<String> {
        if let Some(rule) = self.references.get(reference) {
            return Ok(rule.clone());
        }
        let target = if reference.is_empty() { Some(&Value::Bool(true)) } else { self.tool.target(reference) };
        let (target, rule) =
            (target.with_context(|| format!("`$ref` {reference:?} points to no part of it"))?, self.lark.declare());
        self.references.insert(reference.into(), rule.clone());
        let body = self.value(target)?;
        ensure!(body != rule, "`$ref` {reference:?} points to itself");
        self.lark.define(&rule, &body).map(|()| rule)
    }

    /// The value of a schema that may be absent.
    fn value_or_any(&mut self, schema: &Value) -> Result<String> {
        if schema.is_object() || self.tool.strict && schema == false { self.value(schema) } else { self.reference("") }
    }

    fn of_type(&mut self, schema: &Value, kind: &str) -> Result<String> {
        let as_json =
            || Value::from_iter(schema.as_object().cloned().into_iter().flatten().chain([("type".into(), kind.into())]));
        let (is_nested, end) = (matches!(self.notation, Notation::BareKeys(_)), literal(self.after_value()));
        match kind {
            "string" if self.notation == Notation::Python => {
                let quoted = first_of(schema, STRING_KEYWORDS).is_none().then(|| r#"/'([^'\\]|\\['"\\nrt])*'/"#.to_owned());
                Ok(either(quoted.into_iter().chain([self.json(&as_json())?])))
            }
            "string" => self.raw_string(schema),
            "integer" | "number" if first_of(schema, NUMBER_KEYWORDS).is_some() => self.json(&as_json()),
            "integer" => Ok(format!("/{INTEGER}/ {end}")),
            "number" => Ok(format!(r"/{INTEGER}(\.[0-9]{{1,17}})?([eE][+-]?[0-9]{{1,2}})?/ {end}")),
            "boolean" => Ok(either([self.constant(&true.into())?, self.constant(&false.into())?])),
            "null" => self.constant(&Value::Null),
            "array" if is_nested => self.array(schema),
            "object" if is_nested => self.object(schema),
            "array" | "object" => self.json(&as_json()),
            _ => bail!("`{kind}` is not a type"),
        }
    }

    /// A value that is written as JSON. A `$ref` in it must still reach the rest of the tool's schema.
    fn json(&mut self, schema: &Value) -> Result<String> {
        let mut whole = json!({"allOf": [schema]});
        if whole.to_string().contains("\"$ref\"") {
            let mut root = self.tool.parameters.clone();
            root.as_object_mut().into_iter().for_each(|root| root.retain(|key, _| key != "$id" && key != "$schema"));
            whole["$defs"] = json!({"root": root});
            whole = serde_json::from_str(&whole.to_string().replace("\"$ref\":\"#", "\"$ref\":\"#/$defs/root"))?;
        }
        Ok(format!("{} {}", self.lark.json(whole, !self.tool.strict)?, literal(self.after_value())))
    }

    fn constant(&mut self, value: &Value) -> Result<String> {
        let json = value.to_string();
        let python = PYTHON_WORDS.iter().find(|(_, word)| *word == json).map(|(python, _)| python.to_string());
        let spellings = match (value, self.notation) {
            (Value::String(text), Notation::Tags { after_value, .. }) if !text.contains(after_value.trim()) => vec![text.clone()],
            (Value::String(text), Notation::BareKeys(quote)) if !text.contains(quote) => vec![[quote, text, quote].concat()],
            (Value::String(text), Notation::Python) => {
                vec![format!("'{}'", text.replace('\\', r"\\").replace('\'', r"\'")), json]
            }
            (Value::String(_), _) | (Value::Array(_) | Value::Object(_), Notation::BareKeys(_)) => {
                bail!("the constant {json} cannot be written in the model's notation")
            }
            _ => python.into_iter().chain([json]).collect(),
        };
        Ok(either(spellings.into_iter().map(|text| literal(&(text + self.after_value())))))
    }

    fn raw_string(&mut self, schema: &Value) -> Result<String> {
        let (open, close) = if let Notation::BareKeys(quote) = self.notation { (quote, quote) } else { ("", self.after_value()) };
        let mut conditions = vec![ANY_TEXT.to_owned(), format!("~({ANY_TEXT} {} {ANY_TEXT})", literal(close.trim()))];
        if first_of(schema, "minLength maxLength").is_some() {
            let most = schema["maxLength"].as_u64().map_or(String::new(), |most| most.to_string());
            conditions.push(format!("/(?s:.){{{},{most}}}/", schema["minLength"].as_u64().unwrap_or(0)));
        }
        if let Some(pattern) = schema["pattern"].as_str() {
            let (before, pattern) = pattern.strip_prefix('^').map_or((ANY_TEXT, pattern), |rest| ("", rest));
            let unanchored = pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
            let (pattern, after) = unanchored.map_or((pattern, ANY_TEXT), |rest| (rest, ""));
            conditions.push(format!("({before} /(?:{})/ {after})", regex_to_lark(pattern, "dw")));
        }
        match schema["format"].as_str() {
            Some("date") => conditions.push(format!("/{DATE}/")),
            Some("time") => conditions.push(format!("/{TIME}/")),
            Some("date-time") => conditions.push(format!("/({DATE})T{TIME}/")),
            Some("uuid") => conditions.push("/[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}/".into()),
            _ => self.cannot_enforce(schema, "format")?,
        }
        self.lark.terminal(&format!("{} ({}) {}", literal(open), conditions.join(" & "), literal(close)))
    }

    fn array(&mut self, schema: &Value) -> Result<String> {
        self.cannot_enforce(schema, "prefixItems contains uniqueItems unevaluatedItems")?;
        let (least, most) = (schema["minItems"].as_u64().unwrap_or(0), schema["maxItems"].as_u64());
        let (item, most_more) =
            (self.value_or_any(&schema["items"])?, most.map_or(String::new(), |most| (most.max(1) - 1).to_string()));
        let items = format!(r#"({item} ("," {item}){{{},{most_more}}})"#, least.max(1) - 1);
        Ok(format!(r#""[" {}{} "]""#, if most == Some(0) { "\"\"" } else { &items }, if least == 0 { "?" } else { "" }))
    }

    fn object(&mut self, schema: &Value) -> Result<String> {
        self.cannot_enforce(schema, COMBINATORS)?;
        self.cannot_enforce(
            schema,
            "patternProperties minProperties maxProperties propertyNames dependencies dependentRequired dependentSchemas \
             enum const",
        )?;
        let lists_names = |list: &Value| list.as_array().is_some_and(|names| names.iter().all(Value::is_string));
        ensure!(!self.tool.strict || schema.get("required").is_none_or(lists_names), "`required` is not a list of names");
        let ([open, comma, close], before_key, after_key) = match self.notation {
            Notation::Tags { before_key, after_key, end, .. } => (["", "", end].map(literal), before_key, after_key),
            Notation::Python => ([literal("("), "/, ?/".into(), literal(")")], "", "="),
            _ => (["{", ",", "}"].map(literal), "", ":"),
        };
        let required = Vec::from_iter(schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str));
        let mut keys = Vec::from_iter(schema["properties"].as_object().into_iter().flatten().map(|(key, _)| key.as_str()));
        keys.extend(required.iter().filter(|key| schema["properties"].get(key).is_none()));
        if matches!(self.notation, Notation::BareKeys(_)) {
            keys.sort_by_key(|key| key.to_lowercase());
        }

        // These are the members from some key on: as the first in the object, and after others.
        let (mut first, mut later) = (literal(""), literal(""));
        if has_more_keys(schema) {
            let others = if keys.is_empty() { String::new() } else { format!(" & ~{}", literals(&keys)) };
            let key = format!(r#"{} (/[^\s:=,<>(){{}}]{{1,64}}/{others}) {}"#, literal(before_key), literal(after_key));
            let member = format!("{} {}", self.lark.terminal(&key)?, self.value_or_any(&schema["additionalProperties"])?);
            later = self.lark.rule(format!("({comma} {member})*"))?;
            first = self.lark.rule(format!("({member} {later})?"))?;
        }
        for key in keys.into_iter().rev() {
            let is_plain = key == key.trim() && !key.contains(after_key) && !key.contains(['}', ')']);
            ensure!(is_plain, "the key {key:?} cannot be written in the model's notation");
            let value = self.value_or_any(schema["properties"].get(key).unwrap_or(&schema["additionalProperties"]))?;
            let member = format!("{} {value}", literal(&[before_key, key, after_key].concat()));
            let (or_skipped, optional) = if required.contains(&key) { (String::new(), "") } else { (format!(" | {first}"), "?") };
            first = self.lark.rule(format!("{member} {later}{or_skipped}"))?;
            later = self.lark.rule(format!("({comma} {member}){optional} {later}"))?;
        }
        Ok(format!("{open} {first} {close}"))
    }
}
