//! Refuses a schema that would take llguidance long to compile, or much memory, or whose numbers it would get wrong.
//!
//! The compiler merges keywords such as `allOf` and `$ref` with their neighbours by copying, so a few kilobytes of
//! schema can grow to gigabytes. The estimate of that growth looks at every object, since a `$ref` can point anywhere.

use super::{
    cycles,
    keywords::{Decimal, MAX_MULTIPLE, compiled_step},
};
use crate::generate::Request;
use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};
use std::collections::HashMap;

pub const MAX_BYTES: usize = Request::MAX_SCHEMA_BYTES;
/// The deepest nesting of objects and arrays in the schema's own JSON.
const MAX_DEPTH: usize = 64;
const MAX_PROPERTIES: usize = 256;
pub const MAX_MERGED_VALUES: usize = 500_000;
/// The most patterns that one string must match. The cost of their intersection is exponential in their number.
const MAX_PATTERNS: usize = 4;

/// The most patterns in one `patternProperties`. The compiler proves each pair disjoint, in time cubic in their number.
const MAX_KEY_PATTERNS: usize = 32;
/// How many copied values take as long as one such proof.
const PROOF_COST: usize = 200;

/// The compiler holds numbers as f64, so it could write a neighbour of any larger integer.
const MAX_CONSTANT: f64 = ((1u64 << 53) - 1) as f64;

const MERGING: [&str; 6] = ["$ref", "allOf", "anyOf", "oneOf", "enum", "const"];
const INERT: [&str; 7] = ["$schema", "$id", "$comment", "title", "description", "default", "examples"];

/// Checks the depth and the length, and returns the schema's text.
pub fn check_size(schema: &Value) -> Result<String> {
    ensure!(is_within(schema, MAX_DEPTH), "the schema is nested more than {MAX_DEPTH} deep");
    let text = schema.to_string();
    ensure!(text.len() <= MAX_BYTES, "the schema has {} bytes, and the limit is {MAX_BYTES}", text.len());
    Ok(text)
}

/// Estimates the schema's size after merging. It recurses along references, as the compiler does, so it needs a large stack.
pub fn check_growth(root: &Value, text: &str) -> Result<usize> {
    // An inner `$id`, or `id` in draft 4, changes what a pointer starts from.
    let rebased = text.matches("\"$id\":").count() > usize::from(root.get("$id").is_some())
        || text.contains("draft-04") && text.contains("\"id\":\"");
    if !rebased {
        cycles::check(root)?;
    }
    Estimate { root: (!rebased).then_some(root), targets: HashMap::new() }.cost(root, false).map(|cost| cost.values)
}

fn is_within(value: &Value, depth: usize) -> bool {
    match value {
        Value::Array(items) => depth > 0 && items.iter().all(|item| is_within(item, depth - 1)),
        Value::Object(members) => depth > 0 && members.values().all(|member| is_within(member, depth - 1)),
        _ => true,
    }
}

fn is_exact(constant: &Value) -> bool {
    match constant {
        Value::Array(items) => items.iter().all(is_exact),
        Value::Object(members) => members.values().all(is_exact),
        _ => constant.as_f64().is_none_or(|number| number.abs() <= MAX_CONSTANT),
    }
}

#[derive(Clone, Copy)]
struct Cost {
    values: usize,
    patterns: usize,
    /// The largest `multipleOf` within, written with the most decimals that any has. Its digits are 0 if there is none.
    step: Decimal,
}

impl Cost {
    const ONE: Self = Self { values: 1, patterns: 0, step: Decimal { digits: 0, decimals: 0 } };

    fn beside(self, other: Self) -> Self {
        Self {
            values: self.values.saturating_add(other.values),
            patterns: self.patterns.max(other.patterns),
            step: self.step.combine(other.step, u64::max),
        }
    }

    /// The cost of an intersection: at worst, each part of one schema gets a copy of the other.
    fn merged(self, other: Self) -> Self {
        Self { values: self.values.saturating_mul(other.values), patterns: self.patterns + other.patterns, ..self.beside(other) }
    }
}

struct Estimate<'a> {
    root: Option<&'a Value>,
    targets: HashMap<&'a str, Cost>,
}

impl<'a> Estimate<'a> {
    /// `merged` says whether `value` is intersected with another schema. Only then does the compiler copy its references.
    fn cost(&mut self, value: &'a Value, merged: bool) -> Result<Cost> {
        let cost = match value {
            Value::Object(keywords) => self.object(keywords, merged)?,
            Value::Array(items) => self.sum(items.iter(), merged)?,
            Value::String(text) => Cost { values: 1 + text.len() / 256, ..Cost::ONE },
            _ => Cost::ONE,
        };
        ensure!(cost.patterns <= MAX_PATTERNS, "it may hold one string to more than {MAX_PATTERNS} of `pattern` and `format`");
        ensure!(
            cost.values <= MAX_MERGED_VALUES,
            "merging its `allOf`, `anyOf`, `$ref` and `patternProperties` could give over {MAX_MERGED_VALUES} values"
        );
        Ok(cost)
    }

    fn sum(&mut self, mut values: impl Iterator<Item = &'a Value>, merged: bool) -> Result<Cost> {
        values.try_fold(Cost::ONE, |sum, value| Ok(sum.beside(self.cost(value, merged)?)))
    }

    fn object(&mut self, keywords: &'a Map<String, Value>, merged: bool) -> Result<Cost> {
        let properties = keywords.get("properties").and_then(Value::as_object).map_or(0, Map::len);
        let required = keywords.get("required").and_then(Value::as_array).map_or(0, Vec::len);
        ensure!(properties.max(required) <= MAX_PROPERTIES, "an object has at most {MAX_PROPERTIES} properties");
        let exact = ["const", "enum"].iter().filter_map(|&keyword| keywords.get(keyword)).all(is_exact);
        ensure!(exact, "a number in `const` or `enum` is at most {MAX_CONSTANT} in size; make a larger one a string");

        let mut parts = Vec::new();
        for (keyword, value) in keywords {
            match (keyword.as_str(), value) {
                ("$defs" | "definitions", Value::Object(named)) => drop(self.sum(named.values(), false)?),
                (keyword, _) if INERT.contains(&keyword) => drop(self.cost(value, false)?),
                ("allOf", Value::Array(items)) => parts.extend(items.iter().map(|item| ("allOf", item))),
                part => parts.push(part),
            }
        }
        let merges = parts.len() > 1 && parts.iter().any(|(keyword, _)| MERGING.contains(keyword));
        // A property is also intersected with each pattern that its name matches.
        let intersects = merges || properties > 0 && keywords.contains_key("patternProperties");
        let (merged, unnamed) = (merged || intersects, Cost { values: 1 + required, ..Cost::ONE });
        parts.into_iter().try_fold(Cost::ONE, |total, part| {
            let cost = match part {
                ("$ref", Value::String(reference)) if merged => self.target(reference)?,
                ("pattern" | "format", Value::String(_)) => Cost { patterns: 1, ..self.cost(part.1, false)? },
                // This schema is compiled again for each required name that has no schema of its own.
                ("additionalProperties", value) => self.cost(value, merged)?.merged(unnamed),
                ("patternProperties", Value::Object(named)) => {
                    let count = named.len();
                    ensure!(
                        count <= MAX_KEY_PATTERNS,
                        "`patternProperties` has {count} patterns, and the limit is {MAX_KEY_PATTERNS}"
                    );
                    let proofs = Cost { values: PROOF_COST * count * count.saturating_sub(1) / 2, ..Cost::ONE };
                    self.sum(named.values(), merged)?.merged(unnamed).beside(proofs)
                }
                ("multipleOf", Value::Number(number)) => {
                    number.as_f64().and_then(compiled_step).map_or(Cost::ONE, |(step, _)| Cost { step, ..Cost::ONE })
                }
                ("properties", Value::Object(named)) => self.sum(named.values(), merged)?,
                (_, value) => self.cost(value, merged)?,
            };
            let mut sum = if merges { total.merged(cost) } else { total.beside(cost) };
            // The compiler finds the common multiple of two steps from their product, in a u32 that wraps around.
            if intersects && total.step.digits > 0 && cost.step.digits > 0 {
                sum.step = total.step.combine(cost.step, u64::saturating_mul);
                ensure!(
                    sum.step.digits <= MAX_MULTIPLE,
                    "several `multipleOf`s may apply to one number, and together have too many digits; \
                     write their least common multiple once"
                );
            }
            Ok(sum)
        })
    }

    fn target(&mut self, reference: &'a str) -> Result<Cost> {
        if let Some(&cost) = self.targets.get(reference) {
            return Ok(cost);
        }
        let pointer = reference.strip_prefix('#').filter(|pointer| !pointer.contains('%'));
        let target = pointer.and_then(|pointer| self.root?.pointer(pointer)).with_context(|| {
            format!("`$ref` {reference:?} is merged with other keywords, so it must be a plain pointer, with no inner `$id`")
        })?;
        // A cycle is not copied.
        self.targets.insert(reference, Cost::ONE);
        let cost = self.cost(target, true)?;
        self.targets.insert(reference, cost);
        Ok(cost)
    }
}
