//! What is known of an answer before it starts: its syntax, the tools that it may call, and where the prompt leaves off.

use super::{
    capabilities::Capabilities,
    syntax::{CallSyntax, ReasoningSyntax},
};
use crate::text::{ChatOptions, Message, ToolChoice};
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use std::{collections::HashSet, sync::Arc};

const MAX_TOOLS: usize = 128;
pub const MAX_NAME_BYTES: usize = 128;
pub const TYPES: [&str; 7] = ["string", "number", "boolean", "null", "array", "object", "integer"];

/// How the answer to a chat is told apart into reasoning, text and tool calls. [`crate::text::Tokenizer::answer_format`] makes one.
#[derive(Clone, Debug)]
pub struct AnswerFormat {
    pub(crate) calls: &'static CallSyntax,
    pub(crate) reasoning: &'static ReasoningSyntax,
    pub(crate) start: Start,
    /// Whether the model is expected to reason first. Only then does a grammar leave room for that.
    pub(crate) reasons: bool,
    /// The tools that may be called.
    pub(crate) tools: Arc<[Tool]>,
    pub(crate) requires_call: bool,
    pub(crate) parallel_calls: bool,
    /// The token that would open a call, where calls are forbidden.
    pub(crate) banned_token: Option<u32>,
}

/// Where the prompt leaves off.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Start {
    BeforeAnswer,
    InReasoning,
    /// The answer continues a message.
    InText,
}

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// The JSON schema of its arguments.
    pub parameters: Value,
    /// A keyword of the schema that cannot be enforced is then an error, and is otherwise passed over.
    pub strict: bool,
}

impl AnswerFormat {
    /// Enough tokens of a prompt for any mark of reasoning and the whitespace after it.
    pub(crate) const PROMPT_TAIL: usize = 64;

    /// `tail` is the text at the end of the prompt, and `added` has the tokens that the tokenizer matches whole.
    pub(crate) fn new(
        capabilities: &Capabilities,
        added: &[(u32, String)],
        messages: &[Message],
        options: &ChatOptions,
        tail: &str,
    ) -> Result<Self> {
        let (calls, reasoning) = (capabilities.calls, capabilities.reasoning);
        let (open, close) = (reasoning.open.trim(), reasoning.close.trim());
        let start = match messages.last().filter(|last| options.continue_final_message && !last.content.is_empty()) {
            Some(last) if last.content.trim_start().starts_with(open) && !last.content.contains(close) => Start::InReasoning,
            Some(_) => Start::InText,
            None if tail.trim_end().ends_with(open) => Start::InReasoning,
            None => Start::BeforeAnswer,
        };
        let asked = options.chat_template_kwargs.get(ChatOptions::ENABLE_THINKING).and_then(Value::as_bool);
        let may_start = start == Start::BeforeAnswer && !tail.trim_end().ends_with(close);

        options.check_tool_choice()?;
        let mut tools = tools(options.offered_tools())?;
        if let ToolChoice::Function(name) = &options.tool_choice {
            tools.retain(|tool| tool.name == *name);
        }
        let requires_call = matches!(options.tool_choice, ToolChoice::Required | ToolChoice::Function(_));
        let opening = added.iter().find(|(_, text)| text == calls.open[0].trim_end_matches('['));
        let forbids_calls = options.tool_choice == ToolChoice::None && !options.tools.is_empty();
        let wants_one = options.parallel_tool_calls == Some(false) || matches!(options.tool_choice, ToolChoice::Function(_));
        Ok(Self {
            calls,
            reasoning,
            start,
            reasons: start == Start::InReasoning || may_start && asked.unwrap_or(capabilities.reasons),
            tools: tools.into(),
            requires_call,
            parallel_calls: !wants_one,
            banned_token: opening.filter(|_| forbids_calls).map(|&(id, _)| id),
        })
    }
}

fn tools(list: &[Value]) -> Result<Vec<Tool>> {
    ensure!(list.len() <= MAX_TOOLS, "there are {} tools, and the limit is {MAX_TOOLS}", list.len());
    let mut names = HashSet::new();
    let tool = |tool: &Value| {
        let function = tool.get("function").unwrap_or(tool);
        let name = function["name"].as_str().context("a tool needs the `name` of a function")?.to_owned();
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:/".contains(&byte));
        ensure!(
            is_plain && (1..=MAX_NAME_BYTES).contains(&name.len()),
            "a tool is named {name:?}; a name is 1 to {MAX_NAME_BYTES} ASCII letters, digits or signs of _-.:/"
        );
        ensure!(names.insert(name.clone()), "two tools are named `{name}`");
        let parameters = match &function["parameters"] {
            Value::Null => json!({"properties": {}}),
            schema => schema.clone(),
        };
        let is_other_type = |kind: &str| kind != "object" && TYPES.contains(&kind);
        let is_object = parameters.is_object() && !parameters["type"].as_str().is_some_and(is_other_type);
        ensure!(is_object, "the `parameters` of `{name}` are not the JSON schema of an object");
        Ok(Tool { name, parameters, strict: function["strict"] == true })
    };
    list.iter().map(tool).collect()
}

impl Tool {
    /// The schema that a `$ref` within the parameters points to.
    pub fn target(&self, reference: &str) -> Option<&Value> {
        self.parameters.pointer(reference.strip_prefix('#')?)
    }

    /// The schema that has the arguments as its properties.
    pub fn object(&self) -> &Value {
        self.parameters["$ref"].as_str().and_then(|reference| self.target(reference)).unwrap_or(&self.parameters)
    }

    /// Whether the argument `key` may be of this type, where `number` includes `integer`. Any `const` or `enum` must also have
    /// the `value`, if there is one.
    pub(super) fn argument_may_be(&self, key: &str, kind: &str, value: Option<&Value>) -> bool {
        let object = self.object();
        let mut schemas = vec![object["properties"].get(key).unwrap_or(&object["additionalProperties"])];
        let mut followed = HashSet::new();
        while let Some(schema) = schemas.pop() {
            let branches = ["anyOf", "oneOf", "allOf"].iter().find_map(|keyword| schema[keyword].as_array());
            let found = if let Some(values) = constants(schema) {
                values.iter().any(|constant| value.map_or(type_of(constant) == kind, |value| value == constant))
            } else if let Some(types) = types(schema) {
                types.iter().any(|&name| name == kind || name == "integer" && kind == "number" || !TYPES.contains(&name))
            } else if let Some(reference) = schema["$ref"].as_str() {
                schemas.extend(self.target(reference).filter(|_| followed.insert(reference)));
                false
            } else {
                schemas.extend(branches.into_iter().flatten());
                branches.is_none()
            };
            if found {
                return true;
            }
        }
        false
    }
}

/// The values of a schema's `const` or `enum`.
pub fn constants(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
}

/// The types that a schema names, or that its `properties` or `items` imply.
pub fn types(schema: &Value) -> Option<Vec<&str>> {
    match &schema["type"] {
        Value::String(name) => Some(vec![name]),
        Value::Array(names) => Some(names.iter().filter_map(Value::as_str).collect()),
        _ => schema.get("properties").map(|_| vec!["object"]).or(schema.get("items").map(|_| vec!["array"])),
    }
}

pub fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
