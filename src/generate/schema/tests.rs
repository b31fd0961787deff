//! Which texts the masks allow, byte by byte.

use super::{Grammar, Guide, Schemas};
use crate::{
    ChatOptions, Message, ToolChoice,
    testing::assert_refused,
    text::{
        chat::parser_tests::{FAMILIES, Family},
        tests::{BYTE_LEVEL, byte_level_json},
    },
};
use anyhow::Result;
use serde_json::{Value, json};

fn of_schema(schema: Value) -> Result<Guide> {
    Schemas::new(&BYTE_LEVEL, 260, &[])?.compile(&Grammar { schema: Some(schema), format: None }, || true)
}

fn of_strict_tool(family: &Family, parameters: Value) -> Result<Guide> {
    let (tokenizer, tools) =
        (family.tokenizer(&byte_level_json()), vec![json!({"name": "f", "parameters": parameters, "strict": true})]);
    let options = ChatOptions { tools, tool_choice: ToolChoice::Required, ..ChatOptions::default() };
    let format = Some(tokenizer.answer_format(&[Message::user("Q")], &options, &[])?);
    Schemas::new(&tokenizer, 260, &[])?.compile(&Grammar { schema: None, format }, || true)
}

/// The start of `text` that the masks allow.
fn allowed(mut guide: Guide, text: &str) -> &str {
    let mut takes = |id: u32| {
        guide.mask().unwrap().is_some_and(|mask| mask[id as usize / 32] >> (id % 32) & 1 == 1) && guide.push(id).is_ok()
    };
    &text[..text.bytes().take_while(|&byte| takes(byte.into())).count()]
}

#[test]
fn a_tool_with_key_patterns_can_be_called_and_repeats_no_key() {
    let parameters = json!({"patternProperties": {"^[ab]$": {"type": "null"}}, "additionalProperties": false});
    let guide = of_strict_tool(&FAMILIES[0], parameters).unwrap();
    let start = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": null, \"b\": null";
    let whole = format!("{start}}}}}\n</tool_call>");
    assert_eq!(allowed(guide.fork(true), &whole), whole);
    assert_eq!(allowed(guide, &format!("{start}, \"a\"")), start);
}

#[test]
fn a_strict_tool_in_another_notation_than_json_gets_no_value_that_its_schema_forbids() {
    let with = |a: Value| of_strict_tool(&FAMILIES[3], json!({"properties": {"a": a}}));
    let guide = with(json!({"type": ["string", "integer"], "enum": ["x", 2, null]})).unwrap();
    for (value, expected) in [("'x')", "'x')"), ("2)", "2)"), ("None)", "")] {
        let start = "<|tool_call_start|>[f(a=";
        assert_eq!(allowed(guide.fork(true), &format!("{start}{value}")), format!("{start}{expected}"));
    }
    assert_refused(with(json!(false)), &["allows no value"]);
}

#[test]
fn a_number_of_fifteen_digits_gets_no_fraction() {
    let number = || of_schema(json!({"type": "number"})).unwrap();
    assert_eq!(allowed(number(), "12345678901234.56"), "12345678901234.5");
    assert_eq!(allowed(number(), "123456789012345.6"), "123456789012345");
}

#[test]
fn an_example_is_no_schema() {
    let example = json!({"title": "Late", "category": "billing"});
    assert_refused(of_schema(example.clone()), &["looks like an example", r#""properties":{"category":"#]);
    assert_refused(of_strict_tool(&FAMILIES[0], example), &["looks like an example"]);
    assert_eq!(allowed(of_schema(json!({"title": "Any value"})).unwrap(), "[1]"), "[1]");
}

#[test]
fn references_that_only_lead_to_each_other_are_refused() {
    let with = |b: Value| {
        let defs = json!({"a": {"allOf": [{"$ref": "#/$defs/b"}]}, "b": b});
        of_schema(json!({"properties": {"x": {"$ref": "#/$defs/a"}}, "$defs": defs}))
    };
    assert_refused(of_schema(json!({"$ref": "#"})), &["\"#\"", "cycle"]);
    assert_refused(with(json!({"anyOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}]})), &["#/$defs/a", "cycle"]);
    let nested = with(json!({"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/a"}}, {"type": "null"}]})).unwrap();
    assert_eq!(allowed(nested, r#"{"x":[[null]]}"#), r#"{"x":[[null]]}"#);
}
