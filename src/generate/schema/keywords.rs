//! Refuses mistyped keywords, and rewrites the bounds and multiples that llguidance's compiler would get wrong.

use crate::text::chat::TYPES;
use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

const CONSTRAINTS: &str = "type const enum anyOf allOf oneOf $ref properties required additionalProperties patternProperties \
    minProperties maxProperties items prefixItems additionalItems minItems maxItems minLength maxLength pattern format \
    minimum maximum exclusiveMinimum exclusiveMaximum multipleOf uniqueItems";
/// The rest of the standard, which the compiler either refuses by name or rightly passes over.
const OTHERS: &str = "not if then else contains minContains maxContains propertyNames dependencies dependentRequired \
    dependentSchemas unevaluatedItems unevaluatedProperties contentSchema default examples example $defs definitions";

const NOTES: &str = "$schema $id $comment title description";
/// From here on, an f64 does not hold every integer.
const INEXACT: f64 = (1u64 << 53) as f64;
/// The compiler holds the whole part of a bound as an i64.
const MAX_BOUND: f64 = (i64::MAX as f64).next_down();
/// The compiler's remainders are u32, so a multiple has at most this many digits, and this many decimals.
const MAX_MULTIPLE_DIGITS: u32 = 8;
pub const MAX_MULTIPLE: u64 = 10u64.pow(MAX_MULTIPLE_DIGITS);
/// The most values that one schema's `multipleOf`s are expanded to, in each direction.
const MAX_LISTED_MULTIPLES: usize = 1000;

/// Checks and rewrites `schema`, whose JSON is `text`.
pub fn prepare(schema: &mut Value, text: &str) -> Result<()> {
    walk(schema, text, true)?;
    let keys = || schema.as_object().into_iter().flat_map(Map::keys);
    let is_among = |words: &str, key: &str| words.split(' ').any(|word| word == key);
    let is_standard = |key: &str| key.starts_with("x-") || is_among(NOTES, key) || is_among(OTHERS, key);
    match keys().find(|key| !is_standard(key)).filter(|_| !keys().any(|key| is_among(CONSTRAINTS, key))) {
        Some(key) => bail!(
            "it has no keyword of JSON Schema that constrains a value, and looks like an example; describe `{key}` instead, as in {}",
            json!({"type": "object", "properties": {key: {"type": "string"}}, "required": [key]})
        ),
        None => Ok(()),
    }
}

/// Keeps only the keywords that give a value its shape.
pub fn loosen(schema: &mut Value) {
    let Value::Object(keywords) = schema else { return };
    keywords.retain(|keyword, value| {
        match (keyword.as_str(), value) {
            ("properties" | "$defs" | "definitions", Value::Object(named)) => named.values_mut().for_each(loosen),
            ("anyOf" | "oneOf" | "allOf", Value::Array(branches)) => branches.iter_mut().for_each(loosen),
            ("items" | "additionalProperties", value @ (Value::Object(_) | Value::Bool(_))) => loosen(value),
            ("type", Value::String(name)) => return TYPES.contains(&name.as_str()),
            ("required" | "enum" | "type", Value::Array(_)) | ("const" | "$ref", _) => {}
            _ => return false,
        }
        true
    });
}

/// `is_schema` is false under an unknown keyword, such as OpenAPI's `components`, where an object need not be a schema.
fn walk(value: &mut Value, text: &str, is_schema: bool) -> Result<()> {
    let keywords = match value {
        Value::Array(items) => return items.iter_mut().try_for_each(|item| walk(item, text, is_schema)),
        Value::Object(keywords) => keywords,
        _ => return Ok(()),
    };
    for (keyword, value) in keywords.iter_mut() {
        match (keyword.as_str(), value) {
            ("const" | "enum" | "default" | "examples" | "example", _) => {}
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                named.values_mut().try_for_each(|schema| walk(schema, text, is_schema))?;
            }
            (keyword, value) if CONSTRAINTS.split(' ').any(|known| known == keyword) => walk(value, text, is_schema)?,
            (keyword, _) if keyword.starts_with("x-") && !is_referred_to(keyword, text) => {}
            (keyword, value) => {
                if is_schema && !OTHERS.split(' ').any(|known| known == keyword) && !is_referred_to(keyword, text) {
                    check_unknown(keyword, value)?;
                }
                walk(value, text, false)?;
            }
        }
    }
    restate_bound(keywords, ["minimum", "exclusiveMinimum"], ["maximum", "exclusiveMaximum"], 1.0)?;
    restate_bound(keywords, ["maximum", "exclusiveMaximum"], ["minimum", "exclusiveMinimum"], -1.0)?;
    if keywords.contains_key("multipleOf") {
        restate_multiple(keywords, (MAX_LISTED_MULTIPLES / text.matches("\"multipleOf\"").count()) as i64)?;
    }
    Ok(())
}

fn is_referred_to(keyword: &str, text: &str) -> bool {
    text.contains(&format!("/{keyword}/")) || text.contains(&format!("/{keyword}\""))
}

/// The standard ignores a word that it lacks, and many programs add their own. But one that looks like a constraint was
/// meant as one.
fn check_unknown(word: &str, value: &Value) -> Result<()> {
    let letters = |word: &str| word.to_lowercase().replace(|letter: char| !letter.is_alphanumeric(), "");
    let written = letters(word);
    let same = |known: &&str| letters(known) == written;
    let is_like = |known: &&str| differ_by_one_edit(letters(known).as_bytes(), written.as_bytes());
    let starts = |known: &&str| written.len() >= 3 && letters(known).starts_with(&written);
    let constraints = || CONSTRAINTS.split(' ');
    let shortest = || constraints().filter(starts).min_by_key(|known| known.len());
    if let Some(known) = constraints().find(same).or_else(|| constraints().find(is_like)).or_else(shortest) {
        bail!("`{word}` is not a keyword of JSON Schema, so it would be ignored; write `{known}`, or `x-{word}` for a note");
    }
    ensure!(
        !["type", "properties", "$ref"].iter().any(|keyword| value.get(keyword).is_some()),
        "`{word}` is not a keyword of JSON Schema, so the schema under it would be ignored; \
         move that to the top, or `{word}` into `properties`"
    );
    Ok(())
}

/// Whether one letter is wrong, missing or extra, or two are swapped.
fn differ_by_one_edit(a: &[u8], b: &[u8]) -> bool {
    match (a, b) {
        ([x, a @ ..], [y, b @ ..]) | ([a @ .., x], [b @ .., y]) if x == y => differ_by_one_edit(a, b),
        ([a, b], [c, d]) => (a, b) == (d, c),
        _ => a.len().max(b.len()) <= 1,
    }
}

/// `sign` is 1 for a lower bound. With -1, an upper bound is treated as the lower bound of the negated number.
fn restate_bound(
    keywords: &mut Map<String, Value>,
    [inclusive, exclusive]: [&str; 2],
    others: [&str; 2],
    sign: f64,
) -> Result<()> {
    let number = |keyword| keywords.get(keyword).and_then(Value::as_f64).map(|bound| sign * bound);
    let (mut from, mut above) = (number(inclusive), number(exclusive));
    // Draft 4 makes a bound exclusive with a flag.
    if keywords.get(exclusive) == Some(&Value::Bool(true)) {
        above = from.take();
    }
    let (bound, is_exclusive) = match (from, above) {
        (from, Some(above)) if from.is_none_or(|from| from <= above) => (above, true),
        (Some(from), _) => (from, false),
        _ => return Ok(()),
    };
    let restated = if bound.abs() >= INEXACT {
        ensure!(bound < 1e18, "`{inclusive}` is {:e}, and a number cannot be made to lie beyond ±1e18", sign * bound);
        // It may have been rounded outwards when it was read.
        bound.next_up().max(-MAX_BOUND)
    } else if is_exclusive && bound == 0.0 {
        // The compiler lets a whole exclusive bound through, if the range ends before the next whole number.
        let end = others.into_iter().filter_map(number).filter(|&end| end > 0.0).fold(1.0, f64::min);
        format!("1e{}", end.log10().floor() - 15.0).parse()?
    } else if is_exclusive && bound > 0.0 {
        // The next number of 15 digits. With more, a text could differ from the bound and yet round to it.
        let rounded = format!("{bound:.14e}");
        let (digits, exponent) = rounded.split_once('e').context("no exponent")?;
        let digits = digits.replace('.', "").parse::<u64>()? + u64::from(rounded.parse::<f64>()? <= bound);
        format!("{digits}e{}", exponent.parse::<i32>()? - 14).parse()?
    } else {
        return Ok(());
    };
    keywords.remove(exclusive);
    keywords.insert(inclusive.into(), json!(sign * restated));
    Ok(())
}

/// The compiler finds a multiple's digits by multiplying by ten until it is whole. For some steps, such as 0.57, rounding
/// always spoils that. Their multiples are then listed in an `enum`, `reach` of them on each side of the one nearest
/// to zero. Further out, only the multiples of a coarser step are allowed.
fn restate_multiple(keywords: &mut Map<String, Value>, reach: i64) -> Result<()> {
    let Some(multiple) = keywords.get("multipleOf").and_then(Value::as_f64) else { return Ok(()) };
    ensure!(multiple > 0.0, "`multipleOf` is {multiple}, and must be above 0");
    let too_long = || format!("`multipleOf` is {multiple}, which has too many digits; the limit is {MAX_MULTIPLE_DIGITS}");
    let Decimal { digits, decimals } = Decimal::parse(multiple).with_context(too_long)?;
    let (step, value) = compiled_step(multiple).with_context(too_long)?;
    if step.digits == digits {
        keywords.insert("multipleOf".into(), json!(value));
        return Ok(());
    }
    let [low, high] = [["minimum", "exclusiveMinimum"], ["maximum", "exclusiveMaximum"]]
        .map(|bounds| bounds.iter().find_map(|&bound| keywords.get(bound)?.as_f64()));
    let middle = (low.unwrap_or(0.0).max(0.0).min(high.unwrap_or(f64::MAX)) / multiple) as i64;
    let listed =
        (-reach..=reach).map(|step| format!("{}e-{decimals}", (i128::from(middle) + i128::from(step)) * i128::from(digits)));
    let listed = listed.filter(|number| number.find('e') <= Some(15)).map(|number| number.parse());
    let options = json!([{"enum": listed.collect::<Result<Vec<f64>, _>>()?}, {"multipleOf": value}]);
    keywords.remove("multipleOf");
    let all = keywords.entry("allOf").or_insert(json!([])).as_array_mut().context("allOf must be an array")?;
    all.push(json!({"anyOf": options}));
    Ok(())
}

/// The finest multiple of `multiple` that the compiler can read, which is mostly `multiple` itself, and the f64 to give it.
pub fn compiled_step(multiple: f64) -> Option<(Decimal, f64)> {
    let Decimal { digits, decimals } = Decimal::parse(multiple)?;
    let mut steps = (0..=decimals).map(|fives| digits * 5u64.pow(fives)).take_while(|&digits| digits <= MAX_MULTIPLE);
    steps.find_map(|digits| Some((Decimal { digits, decimals }, readable(digits, decimals)?)))
}

/// `digits / 10^decimals`, as the compiler holds a `multipleOf`.
#[derive(Clone, Copy)]
pub struct Decimal {
    pub digits: u64,
    pub decimals: u32,
}

impl Decimal {
    fn parse(number: f64) -> Option<Self> {
        let text = number.to_string();
        let decimals = text.split_once('.').map_or(0, |(_, decimals)| decimals.len() as u32);
        let digits = text.replace('.', "").parse().ok()?;
        (digits <= MAX_MULTIPLE && decimals <= MAX_MULTIPLE_DIGITS).then_some(Self { digits, decimals })
    }

    /// Writes both numbers with the same decimals, and combines their digits.
    pub fn combine(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        let decimals = self.decimals.max(other.decimals);
        let [a, b] = [self, other].map(|number| number.digits.saturating_mul(10u64.pow(decimals - number.decimals)));
        Self { digits: combine(a, b), decimals }
    }
}

/// An f64 that the compiler reads as `digits / 10^decimals`: the nearest, or one of its neighbours.
fn readable(digits: u64, decimals: u32) -> Option<f64> {
    if decimals > 0 && digits.is_multiple_of(10) {
        return readable(digits / 10, decimals - 1);
    }
    let nearest = digits as f64 / 10f64.powi(decimals as i32);
    [nearest, nearest.next_up(), nearest.next_down()].into_iter().find(|&value| {
        let mut scaled = std::iter::successors(Some(value), |value| Some(value * 10.0));
        scaled.nth(decimals as usize) == Some(digits as f64)
    })
}
