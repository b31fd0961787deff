//! What a template can write, found by trying it. What it cannot write goes into the messages' text, in a generic form.

use super::{
    answer_format::MAX_NAME_BYTES,
    jinja::dumps,
    syntax::{CALL_SYNTAXES, CallSyntax, HERMES, Notation, PYTHON, PYTHON_WORDS, REASONING_SYNTAXES, ReasoningSyntax, THINK},
};
use crate::text::{ChatOptions, Message, ToolCall};
use anyhow::{Result, ensure};
use serde_json::{Value, json};
use std::collections::HashMap;

/// Models are tuned on this text, so it must never change.
const TOOLS_PROMPT: [&str; 2] = [
    "You can call these functions:\n<tools>\n",
    "</tools>\n\nWrite each call like this:\n<tool_call>\n{\"name\": NAME, \"arguments\": OBJECT}\n</tool_call>",
];
const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

#[derive(Clone, Debug)]
pub struct Capabilities {
    pub calls: &'static CallSyntax,
    pub reasoning: &'static ReasoningSyntax,
    /// Whether the template itself has the marks of reasoning.
    pub reasons: bool,
    /// Whether it writes `tools`, and `tool` messages.
    writes_tools: bool,
    /// Whether it fails on a tool that has only a name.
    needs_whole_tools: bool,
    writes_calls: bool,
    has_system_role: bool,
    /// Whether a system message may come after the first.
    has_later_system: bool,
    /// The key of a message that it takes the reasoning from.
    reasoning_key: Option<&'static str>,
    /// Whether a message with calls may have both text and reasoning.
    has_text_beside_calls: bool,
}

impl Capabilities {
    pub const GENERIC: Self = Self {
        calls: &HERMES,
        reasoning: &THINK,
        reasons: false,
        writes_tools: false,
        needs_whole_tools: false,
        writes_calls: false,
        has_system_role: true,
        has_later_system: false,
        reasoning_key: None,
        has_text_beside_calls: true,
    };

    /// `render` takes messages and tools, and gives an empty text where the template fails.
    pub fn probe(source: &str, specials: &[String], render: impl Fn(&[Value], &[Value]) -> String) -> Self {
        let parameters =
            json!({"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]});
        let tools = [json!({"type": "function", "function": {"name": "probe_f", "description": "a", "parameters": parameters}})];
        let user = json!({"role": "user", "content": "a"});
        let answer = |content: &str, calls: bool, reasoning_key: Option<&str>| {
            let mut answer = json!({"role": "assistant", "content": content});
            if calls {
                answer["tool_calls"] =
                    json!([{"id": "a", "type": "function", "function": {"name": "probe_f", "arguments": {"a": "a"}}}]);
            }
            reasoning_key.into_iter().for_each(|key| answer[key] = "probe_why".into());
            render(&[user.clone(), answer], if calls { &tools } else { &[] })
        };

        let (listed, called) = (render(std::slice::from_ref(&user), &tools), answer("", true, None));
        let written = CALL_SYNTAXES.into_iter().find(|syntax| {
            let headers = syntax.headers(&[syntax.open, syntax.open_at_start].concat(), "probe_f");
            let headers = headers.into_iter().map(|header| header + syntax.arguments.start());
            headers.into_iter().any(|header| called.matches(&header).count() > listed.matches(&header).count())
        });
        // Some templates list the tools, and leave it to the caller to write the calls.
        let has_mark = |open: &str| listed.contains(open) || specials.iter().any(|special| open.starts_with(special));
        let implied = [&PYTHON, &HERMES].into_iter().find(|syntax| has_mark(syntax.open[0]));
        let calls = written.or(implied).filter(|_| listed.contains("probe_f"));
        let writes_calls = calls.is_some() && written.is_some();

        // Where an answer has several parts, the mark that closes the reasoning closes any other part too.
        let reasoning = REASONING_SYNTAXES.into_iter().find(|syntax| {
            source.contains(syntax.open.trim()) || syntax.next_part.is_empty() && source.contains(syntax.close.trim())
        });
        let writes_reasoning =
            |key: &&str| (answer("a", false, Some(key)) + &answer("", writes_calls, Some(key))).contains("probe_why");
        let reasoning_key = REASONING_KEYS.into_iter().find(writes_reasoning);
        Self {
            calls: calls.unwrap_or(&HERMES),
            reasoning: reasoning.unwrap_or(&THINK),
            reasons: reasoning.is_some(),
            writes_tools: calls.is_some(),
            needs_whole_tools: render(std::slice::from_ref(&user), &[json!({"type": "function", "function": {"name": "a"}})])
                .is_empty(),
            writes_calls,
            has_system_role: render(&[json!({"role": "system", "content": "probe_rule"}), user.clone()], &[])
                .contains("probe_rule"),
            has_later_system: render(&[user.clone(), json!({"role": "system", "content": "probe_rule"})], &[])
                .contains("probe_rule"),
            reasoning_key,
            has_text_beside_calls: !writes_calls || !answer("a", true, reasoning_key).is_empty(),
        }
    }

    /// The messages and the tools as the template takes them.
    pub fn adapt(&self, messages: &[Message], options: &ChatOptions) -> Result<(Vec<Message>, Vec<Value>)> {
        let (mut adapted, mut names) = (Vec::<Message>::new(), HashMap::new());
        for (index, message) in messages.iter().enumerate() {
            names.extend(message.tool_calls.iter().map(|call| (&call.id, &call.name)));
            if message.role == "system" && index > 0 && !self.has_later_system {
                match adapted.last_mut().filter(|last| last.role == "user" || last.role == "system") {
                    Some(earlier) => earlier.content += &format!("\n\n{}", message.content),
                    None => adapted.push(Message::user(&message.content)),
                }
            } else if message.role != "tool" {
                adapted.push(self.adapt_answer(message.clone())?);
            } else if self.writes_tools || names.is_empty() && options.tools.is_empty() {
                let name = message.name.as_ref().or(names.get(&message.tool_call_id).copied());
                // Any number of results may each get a copy of one call's name.
                let length = name.map_or(0, String::len);
                ensure!(length <= MAX_NAME_BYTES, "a tool's name has {length} bytes, and the limit is {MAX_NAME_BYTES}");
                adapted.push(Message { name: name.cloned(), ..message.clone() });
            } else {
                let result = format!("<tool_response>\n{}\n</tool_response>", message.content);
                match adapted.last_mut().filter(|_| messages[index - 1].role == "tool") {
                    Some(earlier) => earlier.content += &format!("\n{result}"),
                    None => adapted.push(Message::user(result)),
                }
            }
        }
        let tools = options.offered_tools();
        if self.writes_tools || tools.is_empty() {
            return Ok((adapted, tools.iter().map(|tool| self.adapt_tool(tool.clone())).collect()));
        }
        let list = tools.iter().map(|tool| Ok(dumps(tool)? + "\n")).collect::<Result<String>>()?;
        let prompt = TOOLS_PROMPT.join(&list);
        match adapted.first_mut() {
            Some(first) if first.role == "system" => first.content += &format!("\n\n{prompt}"),
            Some(first) if !self.has_system_role => first.content.insert_str(0, &(prompt + "\n\n")),
            _ => adapted.insert(0, Message::system(prompt)),
        }
        Ok((adapted, Vec::new()))
    }

    fn adapt_tool(&self, mut tool: Value) -> Value {
        if let Some(Value::Object(function)) = tool.get_mut("function").filter(|_| self.needs_whole_tools) {
            function.entry("description").or_insert("".into());
            function.entry("parameters").or_insert(json!({"type": "object", "properties": {}}));
        }
        tool
    }

    fn adapt_answer(&self, mut message: Message) -> Result<Message> {
        let count = message.tool_calls.len();
        ensure!(
            count < 2 || self.calls.between.is_some(),
            "a message has {count} tool calls, and this model makes one at a time"
        );
        if count > 0 && !self.writes_calls {
            let gap = if message.content.is_empty() || *self.calls != HERMES { "" } else { "\n" };
            message.content += &format!("{gap}{}", self.write_calls(&std::mem::take(&mut message.tool_calls))?);
        }
        if !message.reasoning_content.is_empty() {
            if self.reasoning_key.is_none() {
                message.content.insert_str(0, &self.write_reasoning(&std::mem::take(&mut message.reasoning_content)));
            } else if count > 0 && !self.has_text_beside_calls && !message.content.is_empty() {
                message.reasoning_content += &format!("\n\n{}", std::mem::take(&mut message.content));
            }
        }
        Ok(message)
    }

    pub fn write_reasoning(&self, reasoning: &str) -> String {
        let ReasoningSyntax { open, close, next_part, .. } = self.reasoning;
        format!("{open}{}{close}{next_part}", reasoning.trim())
    }

    fn write_calls(&self, calls: &[ToolCall]) -> Result<String> {
        let CallSyntax { open, before_name, after_name, arguments: notation, close, between, end, .. } = self.calls;
        let keyword = |(key, value): (&String, &Value)| {
            let json = dumps(value)?;
            Ok(format!("{key}={}", PYTHON_WORDS.iter().find(|(_, word)| *word == json).map_or(&*json, |(python, _)| python)))
        };
        let write = |ToolCall { name, arguments, .. }: &ToolCall| {
            let arguments = match notation {
                Notation::Python => format!("({})", arguments.iter().map(keyword).collect::<Result<Vec<_>>>()?.join(", ")),
                _ => dumps(&arguments.clone().into())?,
            };
            Ok(format!("{before_name}{name}{}{arguments}{close}", after_name[0]))
        };
        Ok(format!("{}{}{end}", open[0], calls.iter().map(write).collect::<Result<Vec<_>>>()?.join(between.unwrap_or(""))))
    }

    /// An adapted message as the template reads it.
    pub fn to_json(&self, message: &Message) -> Value {
        let mut json = json!(message);
        let reasoning = json.as_object_mut().and_then(|json| json.shift_remove(REASONING_KEYS[0]));
        self.reasoning_key.zip(reasoning).into_iter().for_each(|(key, reasoning)| json[key] = reasoning);
        json
    }

    /// All the marks of calls and of reasoning, joined. A special token among them has a place in an answer.
    pub fn marks(&self) -> String {
        let (ReasoningSyntax { open, close, next_part, text_headers }, calls) = (self.reasoning, self.calls);
        let quote = if let Notation::BareKeys(quote) = calls.arguments { quote } else { "" };
        let single = [*open, *close, *next_part, calls.before_name, calls.close, calls.end, quote];
        [&single[..], text_headers, calls.open, calls.after_name].concat().join(" ")
    }
}
