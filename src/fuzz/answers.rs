//! What passes between a request and a model: templates, messages, schemas and answers.

use super::{mutate::Mutator, pick, run};
use crate::{
    ChatOptions, Message, ToolChoice,
    generate::{Grammar, Guide, Schemas},
    text::{
        AnswerFormat, Tokenizer,
        chat::{
            Start,
            parser_tests::{FAMILIES, parse, tools},
            tests::with_template,
            tool_tests::PLAIN,
        },
        tests::byte_level_json,
    },
};
use anyhow::{Context, Result};
use fastrand::Rng;
use serde_json::{Value, json};

const END: u32 = 258;

fn families() -> [Tokenizer; 8] {
    FAMILIES.map(|family| family.tokenizer(&byte_level_json()))
}

fn format(tokenizer: &Tokenizer, options: &ChatOptions) -> Result<AnswerFormat> {
    tokenizer.answer_format(&[Message::user("Q")], options, &[])
}

fn characters(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive(|_| true)
}

#[test]
fn chats() {
    const REASONING: &str = "{% for m in messages %}{{ m.role + ':' }}{% if m.reasoning_content and loop.last %}<think>\n\
        {{ m.reasoning_content | trim }}\n</think>\n\n{% endif %}{{ m.content.split('</think>')[-1] }}\
        {{ m.tool_calls | tojson(indent=2) if m.tool_calls }}</s>{% endfor %}{{ 'assistant:<think>\n' if add_generation_prompt }}";
    let chat = json!([
        {"role": "system", "content": "S"}, {"role": "user", "content": "Q</s>"},
        {"role": "assistant", "content": "é", "reasoning_content": "R", "tool_calls": [{"id": "1", "name": "get", "arguments": {"a": "x"}}]},
        {"role": "tool", "tool_call_id": "1", "content": "T"}, {"role": "assistant", "content": "A", "reasoning_content": "é"},
    ]);
    let (mutator, families, file) = (Mutator::new("text/chat/*.rs text/message.rs"), families(), byte_level_json());
    run(200, |rng| {
        let template = *pick(rng, &[PLAIN, REASONING]);
        let (tokenizer, chat) = match rng.u8(..4) {
            0 => (with_template(&file, mutator.text(rng, template).into(), None), chat.clone()),
            1 => (with_template(&file, template.into(), None), mutator.json(rng, &chat)),
            _ => (pick(rng, &families).clone(), mutator.json(rng, &chat)),
        };
        let messages: Vec<Message> = serde_json::from_value(chat)?;
        let tools = serde_json::from_value(mutator.json(rng, &tools().tools.into())).unwrap_or_default();
        let options = ChatOptions { tools, continue_final_message: rng.bool(), ..ChatOptions::default() };
        let prompt = tokenizer.encode_chat_with(&messages, &options);
        let format = prompt.and_then(|prompt| tokenizer.answer_format(&messages, &options, &prompt));
        let answers = Vec::from_iter((0..messages.len()).filter(|&index| messages[index].role == "assistant"));
        tokenizer.encode_answers_with(&messages, options, &answers, Some(END))?.try_for_each(|exchange| exchange.map(drop))?;
        format.map(|_| String::new())
    });
}

#[test]
fn answers() {
    let (mutator, formats) = (Mutator::new("text/chat/syntax.rs"), families().map(|family| format(&family, &tools()).unwrap()));
    run(500, |rng| {
        let (family, format) = rng.choice(FAMILIES.iter().zip(&formats)).unwrap();
        let (answer, has_schema) = (mutator.text(rng, family.answer), rng.bool());
        assert_eq!(parse(format, has_schema, [&*answer]), parse(format, has_schema, characters(&answer)), "{answer:?}");
        Ok(String::new())
    });
}

fn schema_seeds() -> Vec<Value> {
    let number = json!({"type": "number", "exclusiveMinimum": 0, "maximum": 9.5, "multipleOf": 0.25});
    let text = json!({"type": "string", "minLength": 1, "maxLength": 4, "pattern": "^a[0-9]*$"});
    let list = json!({"type": "array", "items": {"type": "integer", "minimum": -3, "maximum": 40}, "minItems": 1, "maxItems": 3});
    let node = json!({"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}});
    let parts = [
        json!({"a": number, "b": text, "c": list}),
        json!({"a": {"enum": ["x", 1, null, true]}, "b": {"const": "y"}, "c": {"type": ["string", "number", "boolean"]}}),
        json!({"a": {"$ref": "#/$defs/node"}, "b": {"allOf": [number, {"minimum": 1}]}, "c": {"oneOf": [text, list]}}),
        json!({"a": {"type": "object", "patternProperties": {"^[ab]$": number}, "additionalProperties": false}, "b": {}}),
        json!({"a": {"type": "object", "additionalProperties": text}, "b": {"type": "string", "format": "date"}}),
        json!({"a": {"type": "array", "prefixItems": [text, {"type": "boolean"}], "items": node, "maxItems": 3}, "b": {"type": "null"}}),
        json!({"a": {"type": "number", "minimum": -7.25, "exclusiveMaximum": -0.5}, "b": {"type": "number", "multipleOf": 0.57}}),
        json!({"a": {"type": ["string", "integer"], "enum": ["1", 2, "a'\n"]}, "b": {"anyOf": [{"type": "string"}, list, {"const": 1.5}]}}),
    ];
    parts
        .map(|properties| json!({"type": "object", "properties": properties, "required": ["a", "b"], "$defs": {"node": node}}))
        .into()
}

/// Picks tokens at random until the text is complete, and favours those that close something.
fn write(rng: &mut Rng, mut guide: Guide) -> Result<String> {
    const CLOSERS: [&str; 9] = ["\"", "'", "}", "]", ")", ",", "<|\"|>", "\n</parameter>\n", "</function>"];
    let mut text = Vec::new();
    while text.len() < 600 {
        let allowed = guide.mask().unwrap_or_else(|error| panic!("after {}: {error:#}", text.escape_ascii())).unwrap_or_default();
        let allows = |id: u32| allowed.get(id as usize / 32).is_some_and(|word| word >> (id % 32) & 1 == 1);
        if allowed.is_empty() || allows(END) {
            return Ok(String::from_utf8(text).unwrap());
        }
        let closer = pick(rng, &CLOSERS).as_bytes();
        if let Some(after) =
            allows(closer[0].into()).then(|| guide.after(closer)).flatten().filter(|after| after.clone().mask().is_ok())
        {
            guide = after;
            text.extend(closer);
            continue;
        }
        let last = *pick(rng, &[b'9', b'~', b'~', u8::MAX]);
        let choose = |last| rng.choice(Vec::from_iter((0..=last).filter(|&byte: &u8| allows(byte.into()))));
        let byte = [last, u8::MAX].into_iter().find_map(choose).context("no byte is allowed")?;
        guide.push(byte.into())?;
        text.push(byte);
    }
    anyhow::bail!("the text goes on")
}

/// A grammar has no dead end, and what it allows is JSON once it has been parsed. The outcomes are printed for a validator.
#[test]
fn schemas() {
    let (mutator, seeds, families) =
        (Mutator::new("generate/schema/*.rs text/chat/answer_format.rs"), schema_seeds(), families());
    let compilers = families.each_ref().map(|tokenizer| Schemas::new(tokenizer, tokenizer.size(), &[END]).unwrap());
    run(60, |rng| {
        let ((tokenizer, compiler), seed) = (rng.choice(families.iter().zip(&compilers)).unwrap(), pick(rng, &seeds));
        let schema = mutator.json(rng, seed);
        eprintln!("schema {schema}");
        if rng.u8(..4) == 0 {
            let text = write(rng, compiler.compile(&Grammar { schema: Some(schema.clone()), format: None }, || true)?)?;
            return Ok(json!({"schema": schema, "strict": true, "value": serde_json::from_str::<Value>(&text).expect(&text), "text": text}).to_string());
        }
        let strict = rng.bool();
        let tools = vec![json!({"name": "f", "parameters": schema, "strict": strict})];
        let options = ChatOptions { tools, tool_choice: ToolChoice::Function("f".into()), ..ChatOptions::default() };
        let format = AnswerFormat { start: Start::BeforeAnswer, reasons: false, ..format(tokenizer, &options)? };
        let text = write(rng, compiler.compile(&Grammar { schema: None, format: Some(format.clone()) }, || true)?)?;
        let calls = parse(&format, false, characters(&text))[2].take();
        // A number may be too large for a `Value`.
        let is_json = calls[0][1].as_str().is_none_or(|json| serde_json::from_str::<serde::de::IgnoredAny>(json).is_ok());
        assert!(calls[0][0] == "f" && is_json, "{text:?} is read as {calls}");
        Ok(json!({"schema": schema, "strict": strict, "value": calls[0][1], "text": text}).to_string())
    });
}
