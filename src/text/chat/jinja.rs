//! Jinja as `transformers` sets it up for chat templates.

use jiff::ZonedDateTime;
use minijinja::{
    Environment, Error, ErrorKind, Value,
    syntax::SyntaxConfig,
    value::{Kwargs, Rest, Serde, ValueKind, ValueOrKwargs, from_args},
};
use std::fmt::Write;

pub const CLOCK: &str = "strftime_now";
/// Steps that a template may take. It comes from a stranger, and must not loop for ever.
const FUEL: u64 = 20_000_000;
/// How deep `tojson` goes. A namespace can hold itself.
const MAX_DEPTH: usize = 128;
const MAX_INDENT: usize = 1024;

/// If there is a `time`, templates see it in place of the clock's.
pub fn environment(time: Option<ZonedDateTime>) -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.set_fuel(Some(FUEL));
    jinja.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    jinja.add_function(CLOCK, move |format: &str| {
        let time = time.clone().unwrap_or_else(ZonedDateTime::now);
        jiff::fmt::strtime::format(format, &time).map_err(|error| invalid(error.to_string()))
    });
    // Templates test whether `tools` is iterable, and in Python `None` is not.
    jinja.add_test("iterable", |value: &Value| !value.is_none() && minijinja::tests::is_iterable(value));
    jinja.add_filter("tojson", tojson);
    Ok(jinja)
}

/// Turns `{% generation %}`, which marks an answer for `transformers`, into a block that only renders its body.
pub fn without_generation_tags(source: &str) -> String {
    let rewrite = |tag: &str| match tag.split_once("%}").map(|(name, _)| name.trim_matches(['-', '+']).trim()) {
        Some("generation") => tag.replacen("generation", "with", 1),
        Some("endgeneration") => tag.replacen("endgeneration", "endwith", 1),
        _ => tag.to_owned(),
    };
    source.split_inclusive("{%").map(rewrite).collect()
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

/// The arguments of Python's `json.dumps`.
struct JsonStyle {
    ensure_ascii: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
    sort_keys: bool,
}

/// Python's `json.dumps`. Jinja's own filter escapes for HTML, and has no space after a comma.
fn tojson(value: &Value, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let arguments = arguments.into_values();
    let (positional, named): (&[Value], Kwargs) = from_args(&arguments)?;
    let argument = |place: usize, name| -> Result<_, Error> {
        Ok(named.get::<Option<Value>>(name)?.or(positional.get(place).cloned()).filter(|value| !value.is_none()))
    };
    let indent = argument(1, "indent")?
        .map(|indent| indent.as_str().map_or_else(|| " ".repeat(indent.as_usize().unwrap_or(0).min(MAX_INDENT)), String::from));
    let (comma, colon) = match argument(2, "separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let [ensure_ascii, sort_keys] =
        [argument(0, "ensure_ascii")?, argument(3, "sort_keys")?].map(|flag| flag.is_some_and(|flag| flag.is_true()));
    named.assert_all_used()?;
    let mut out = String::new();
    JsonStyle { ensure_ascii, indent, comma, colon, sort_keys }.write(value, 0, &mut out).map(|()| out)
}

/// Python's `json.dumps` as `tojson` calls it by default.
pub fn dumps(value: &serde_json::Value) -> Result<String, Error> {
    let style = JsonStyle { ensure_ascii: false, indent: None, comma: ", ".into(), colon: ": ".into(), sort_keys: false };
    let mut out = String::new();
    style.write(&Serde(value).into(), 0, &mut out).map(|()| out)
}

impl JsonStyle {
    fn write(&self, value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
        match value.kind() {
            _ if depth > MAX_DEPTH => return Err(invalid(format!("tojson was given a value nested over {MAX_DEPTH} deep"))),
            ValueKind::None => *out += "null",
            ValueKind::Bool => write!(out, "{}", value.is_true())?,
            ValueKind::Number if value.is_integer() => write!(out, "{value}")?,
            ValueKind::Number => *out += &python_float(f64::try_from(value.clone())?),
            ValueKind::String => self.write_string(&value.to_string(), out)?,
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.write_items(value, depth, out)?,
            kind => return Err(invalid(format!("tojson cannot write a value that is {kind}"))),
        }
        Ok(())
    }

    fn write_items(&self, value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
        let (is_map, mut items) = (value.kind() == ValueKind::Map, Vec::from_iter(value.try_iter()?));
        if is_map && self.sort_keys {
            items.sort();
        }
        let line = |depth: usize| self.indent.as_ref().map_or(String::new(), |indent| format!("\n{}", indent.repeat(depth)));
        out.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            write!(out, "{}{}", if index > 0 { &self.comma } else { "" }, line(depth + 1))?;
            if is_map {
                self.write_string(&item.to_string(), out)?;
                *out += &self.colon;
            }
            self.write(&if is_map { value.get_item(item)? } else { item.clone() }, depth + 1, out)?;
        }
        if !items.is_empty() {
            *out += &line(depth);
        }
        out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn write_string(&self, text: &str, out: &mut String) -> Result<(), Error> {
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' {
                character.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(out, "\\u{unit:04x}"))?;
            } else {
                out.push(character);
            }
        }
        Ok(())
    }
}

/// Rust and Python turn to an exponent at the same sizes, but Python gives it a sign and two digits.
fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text.replace("inf", "Infinity"),
    }
}
