//! Each family's syntax is recognised from its template, and parsed alike however the answer is cut.

use super::{AnswerParser, Delta, tool_tests::writing};
use crate::text::{AnswerFormat, ChatOptions, Message, Tokenizer};
use serde_json::{Value, json};

pub struct Family {
    /// How its template writes an answer. Only the start of a call matters.
    template: &'static str,
    prompt_end: &'static str,
    /// An answer with reasoning, text and calls, as far as the family has them.
    pub answer: &'static str,
    reasoning: &'static str,
    text: &'static str,
    calls: usize,
}

const FULL: Family = Family { template: "", prompt_end: "", answer: "", reasoning: "Hm <é\n\nso.", text: "Wait <t", calls: 2 };

pub const FAMILIES: [Family; 8] = [
    // Qwen3
    Family {
        template: "{# <think> #}{% for c in calls %}<tool_call>\n{\"name\": \"{{ c.name }}\", \"arguments\": {}}{% endfor %}",
        answer: "<think>\nHm <é\n\nso.\n</think>\n\nWait <t\n<tool_call>\n{\"name\": \"get\", \"arguments\": {\"a\": \"x'\\\"}\\n🦀\", \
            \"b\": true, \"n\": 12, \"o\": {\"k\": [\"v\", 1.5]}, \"s\": \"7\", \"z\": null}}\n</tool_call>\n\
            <tool_call>\n{\"name\": \"get_2e100\", \"arguments\": {}}\n</tool_call>",
        ..FULL
    },
    // Qwen3.5
    Family {
        template: "{% for c in calls %}<tool_call>\n<function={{ c.name }}>\n<parameter=a>{% endfor %}",
        prompt_end: "<think>{{ '\\n' }}",
        answer: "Hm <é\n\nso.\n</think>\n\nWait <t\n\n<tool_call>\n<function=get>\n<parameter=a>\nx'\"}\n🦀\n</parameter>\n\
            <parameter=b>\nTrue\n</parameter>\n<parameter=n>\n12\n</parameter>\n<parameter=o>\n{\"k\": [\"v\", 1.5]}\n</parameter>\n\
            <parameter=s>\n7\n</parameter>\n<parameter=z>\nNone\n</parameter>\n</function>\n</tool_call>\n\n\
            <tool_call>\n<function=get_2e100>\n</function>\n</tool_call>",
        ..FULL
    },
    // Gemma 4
    Family {
        template: "{# <channel|> #}{% for c in calls %}<|tool_call>call:{{ c.name }}{}{% endfor %}",
        answer: "<|channel>thought\nHm <é\n\nso.\n<channel|>Wait <t<|tool_call>call:get{a:<|\"|>x'\"}\n🦀<|\"|>,b:true,n:12,\
            o:{k:[<|\"|>v<|\"|>,1.5]},s:<|\"|>7<|\"|>,z:None}<tool_call|><|tool_call>call:get_2e100{}<tool_call|>",
        ..FULL
    },
    // LFM2
    Family {
        template: "{# </think> #}{% for c in calls %}<|tool_call_start|>[{{ c.name }}(){% endfor %}",
        answer: "<think>Hm <é\n\nso.</think>Wait <t<|tool_call_start|>[get(a='x\\'\"}\n🦀', b=True, n=12, o={\"k\": [\"v\", 1.5]}, \
            s=\"7\", z=None), get_2e100()]<|tool_call_end|>",
        ..FULL
    },
    // Ministral
    Family {
        template: "{# [THINK] #}{% for c in calls %}[TOOL_CALLS]{{ c.name }}[ARGS]{}{% endfor %}",
        answer: "[THINK]Hm <é\n\nso.[/THINK]Wait <t[TOOL_CALLS]get[ARGS]{\"a\": \"x'\\\"}\\n🦀\", \"b\": true, \"n\": 12, \
            \"o\": {\"k\": [\"v\", 1.5]}, \"s\": \"7\", \"z\": null}[TOOL_CALLS]get_2e100[ARGS]{}",
        ..FULL
    },
    // gpt-oss, as the model writes a call
    Family {
        template: HARMONY,
        answer: "<|channel|>analysis<|message|>Hm <é\n\nso.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait <t<|end|>\
            <|start|>assistant<|channel|>commentary to=functions.get <|constrain|>json<|message|>\
            {\"a\":\"x'\\\"}\\n🦀\",\"b\":true,\"n\":12,\"o\":{\"k\":[\"v\",1.5]},\"s\":\"7\",\"z\":null}",
        calls: 1,
        ..FULL
    },
    // gpt-oss, as its template does
    Family {
        template: HARMONY,
        answer: "<|channel|>analysis<|message|>Hm <é\n\nso.<|end|><|start|>assistant to=functions.get<|channel|>commentary json\
            <|message|>{\"a\":\"x'\\\"}\\n🦀\",\"b\":true,\"n\":12,\"o\":{\"k\":[\"v\",1.5]},\"s\":\"7\",\"z\":null}",
        text: "",
        calls: 1,
        ..FULL
    },
    // Llama 3
    Family {
        template: "{% for c in calls %}{\"name\": \"{{ c.name }}\", \"parameters\": {}}{% endfor %}",
        prompt_end: "",
        answer: "{\"name\": \"get\", \"parameters\": {\"a\": \"x'\\\"}\\n🦀\", \"b\": true, \"n\": 12, \"o\": {\"k\": [\"v\", 1.5]}, \
            \"s\": \"7\", \"z\": null}}",
        reasoning: "",
        text: "",
        calls: 1,
    },
];

const HARMONY: &str = "{# <|channel|>analysis<|message|> #}\
    {% for c in calls %} to=functions.{{ c.name }}<|channel|>commentary json<|message|>{}{% endfor %}";

impl Family {
    pub fn tokenizer(&self, file: &[u8]) -> Tokenizer {
        writing(file, &format!("{{{{ m.content }}}}{}", self.template), self.prompt_end)
    }

    /// The reasoning, the text and the calls of `answer`.
    pub fn expected(&self) -> Value {
        let arguments = json!({"a": "x'\"}\n🦀", "b": true, "n": 12, "o": {"k": ["v", 1.5]}, "s": "7", "z": null});
        json!([self.reasoning, self.text, &[json!(["get", arguments]), json!(["get_2e100", {}])][..self.calls]])
    }
}

/// The tools that the families' answers call.
pub fn tools() -> ChatOptions {
    let nullable = json!({"anyOf": [{"type": "string"}, {"type": "null"}]});
    let properties = json!({
        "a": {"type": "string"}, "b": {"type": "boolean"}, "n": {"type": "integer", "minimum": 0}, "o": {"$ref": "#/$defs/o"},
        "s": nullable, "z": nullable,
    });
    let parameters = json!({"type": "object", "properties": properties, "$defs": {"o": {"type": "object"}}});
    let tools = vec![json!({"function": {"name": "get", "parameters": parameters}}), json!({"function": {"name": "get_2e100"}})];
    ChatOptions { tools, ..ChatOptions::default() }
}

/// Joins deltas to `[reasoning, text, [[name, arguments]]]`. Arguments that are not JSON stay a string.
pub fn joined(deltas: impl IntoIterator<Item = Delta>) -> Value {
    let (mut reasoning, mut text, mut calls) = (String::new(), String::new(), Vec::<(String, String)>::new());
    for delta in deltas {
        reasoning += &delta.reasoning;
        text += &delta.text;
        for call in delta.tool_calls {
            calls.extend(call.name.map(|name| (name, String::new())));
            assert_eq!(call.index + 1, calls.len());
            calls[call.index].1 += &call.arguments;
        }
    }
    let calls = calls.into_iter().map(|(name, text)| json!([name, serde_json::from_str(&text).unwrap_or(Value::String(text))]));
    json!([reasoning, text, Vec::from_iter(calls)])
}

pub fn parse<'a>(format: &AnswerFormat, has_schema: bool, pieces: impl IntoIterator<Item = &'a str>) -> Value {
    let (mut parser, mut deltas) = (AnswerParser::new(format.clone(), has_schema), Vec::new());
    for piece in pieces.into_iter().map(Some).chain([None]) {
        let mut delta = Delta::default();
        match piece {
            Some(piece) => drop(parser.push(piece, &mut delta)),
            None => parser.finish(&mut delta),
        }
        deltas.push(delta);
    }
    joined(deltas)
}

fn format_of(family: &Family, messages: &[Message], options: &ChatOptions) -> AnswerFormat {
    let tokenizer = family.tokenizer(&crate::text::tests::byte_level_json());
    tokenizer.answer_format(messages, options, &tokenizer.encode_chat_with(messages, options).unwrap()).unwrap()
}

fn characters(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive(|_| true)
}

#[test]
fn an_answer_parses_alike_wherever_it_is_cut_or_ends() {
    for family in &FAMILIES {
        let (format, answer) = (format_of(family, &[Message::user("Q")], &tools()), family.answer);
        for (at, _) in answer.char_indices() {
            let (start, rest) = answer.split_at(at);
            assert_eq!(parse(&format, false, [start, rest]), family.expected(), "{start:?} {rest:?}");
            assert_eq!(parse(&format, false, characters(start)), parse(&format, false, [start]), "{start:?}");
        }
        assert_eq!(parse(&format, false, characters(answer)), family.expected());
    }
}

#[test]
fn a_value_without_quotes_is_the_member_of_its_enum_that_it_spells() {
    let tools = vec![json!({"name": "f", "parameters": {"properties": {"a": {"enum": ["1", 2]}}}})];
    let format = format_of(&FAMILIES[1], &[Message::user("Q")], &ChatOptions { tools, ..ChatOptions::default() });
    for (text, value) in [("1", json!("1")), ("2", json!(2))] {
        let answer = format!("</think><tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>");
        assert_eq!(parse(&format, false, [&*answer])[2], json!([["f", {"a": value}]]));
    }
}

#[test]
fn spaces_before_a_closing_bracket_start_no_key() {
    let (format, answer) = (format_of(&FAMILIES[3], &[Message::user("Q")], &tools()), "<|tool_call_start|>[get( ), get()]");
    assert_eq!(parse(&format, false, [answer]), json!(["", "", [["get", {}], ["get", {}]]]));
}

#[test]
fn text_that_only_looks_like_a_mark_is_kept_whole() {
    let (hi, none) = ([Message::user("Q")], ChatOptions::default());
    let begun = [Message::user("Q"), Message::assistant("So")];
    let continued = ChatOptions { continue_final_message: true, ..ChatOptions::default() };
    for (format, text) in [
        (format_of(&FAMILIES[0], &hi, &none), " \n a <think>b</think> <tool_call>\n{} \n"),
        (format_of(&FAMILIES[0], &hi, &tools()), " <thin <tool_cal \n"),
        (format_of(&FAMILIES[0], &begun, &continued), " <think>a"),
        (format_of(&FAMILIES[7], &hi, &tools()), r#"{"name": "Bob", "parameters": {"name": "get", "parameters": {}}}"#),
    ] {
        assert_eq!(parse(&format, false, characters(text)), json!(["", text, []]));
    }
    let in_json = r#"{"a": "<tool_call>"}"#;
    assert_eq!(parse(&format_of(&FAMILIES[0], &hi, &tools()), true, characters(in_json)), json!(["", in_json, []]));
    let harmony = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Go to=functions.get";
    assert_eq!(
        parse(&format_of(&FAMILIES[5], &hi, &tools()), false, characters(harmony)),
        json!(["Hm", "Go to=functions.get", []])
    );
}

#[test]
fn reasoning_that_has_no_switch_is_closed_in_the_prompt() {
    let mut options = ChatOptions::default();
    options.chat_template_kwargs.insert("enable_thinking".into(), false.into());
    for (family, end) in [
        (1, "assistant:<think>\n\n</think>\n\n"),
        (5, "assistant:<|channel|>analysis<|message|><|end|><|start|>assistant"),
        (7, "assistant:"),
    ] {
        let tokenizer = FAMILIES[family].tokenizer(&crate::text::tests::byte_level_json());
        let prompt = tokenizer.decode(&tokenizer.encode_chat_with(&[Message::user("Q")], &options).unwrap()).unwrap();
        assert_eq!(prompt, format!("user:Q</s>{end}"));
    }
}
