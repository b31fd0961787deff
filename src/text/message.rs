//! The messages of a chat, and what else its template is given.

use anyhow::ensure;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

/// One turn of a conversation. It is read and written in OpenAI's shape.
///
/// In a prompt, all of it is plain text, even where it spells a token that starts or ends a turn.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// `system`, `user`, `assistant`, `tool`, or any other that the model's template knows.
    pub role: String,
    /// The text of the turn.
    #[serde(default, deserialize_with = "or_default")]
    pub content: String,
    /// What the assistant thought before it answered.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "String::is_empty")]
    pub reasoning_content: String,
    /// The functions that the assistant calls.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    /// In a `tool` message, the call that it answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
    /// In a `tool` message, the function that was called. By default it is found from `tool_call_id`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

fn or_default<'de, T: Deserialize<'de> + Default, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

impl Message {
    /// A turn of any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }

    /// Instructions for the whole chat. They come first.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// A turn for the model to answer.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// An earlier answer of the model's.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }

    /// The result of the call that has this id.
    pub fn tool(tool_call_id: impl Into<String>, content: impl Into<String>) -> Self {
        Self { tool_call_id: Some(tool_call_id.into()), ..Self::new("tool", content) }
    }

    /// Visits every text in the message.
    pub(super) fn each_text(&mut self, visit: &mut dyn FnMut(&mut String)) {
        let texts = [&mut self.role, &mut self.content, &mut self.reasoning_content];
        texts.into_iter().chain(&mut self.tool_call_id).chain(&mut self.name).for_each(&mut *visit);
        for call in &mut self.tool_calls {
            call.id.iter_mut().chain([&mut call.name]).for_each(&mut *visit);
            each_text_of_object(&mut call.arguments, visit);
        }
    }
}

/// A call of a function. It is read from `{"id", "function": {"name", "arguments"}}` or from `{"name", "arguments"}`, where
/// `arguments` is an object or its JSON text.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
pub struct ToolCall {
    /// What the result's [`Message::tool_call_id`] repeats.
    pub id: Option<String>,
    /// The function's name.
    pub name: String,
    /// The arguments, by name.
    pub arguments: Map<String, Value>,
}

impl TryFrom<Value> for ToolCall {
    type Error = String;

    fn try_from(call: Value) -> Result<Self, String> {
        let function = call.get("function").unwrap_or(&call);
        let name = function["name"].as_str().ok_or("a tool call needs the `name` of a function")?.to_owned();
        let arguments = match &function["arguments"] {
            Value::Null => Ok(Map::new()),
            Value::String(text) if text.trim().is_empty() => Ok(Map::new()),
            Value::String(text) => serde_json::from_str(text),
            other => serde_json::from_value(other.clone()),
        };
        let arguments = arguments.map_err(|error| format!("the `arguments` of `{name}` are not a JSON object: {error}"))?;
        Ok(Self { id: call["id"].as_str().map(String::from), name, arguments })
    }
}

impl From<ToolCall> for Value {
    fn from(ToolCall { id, name, arguments }: ToolCall) -> Self {
        let function = [("type", json!("function")), ("function", json!({"name": name, "arguments": arguments}))];
        id.map(|id| ("id", id.into())).into_iter().chain(function).collect()
    }
}

/// What a chat's template is given besides the messages, as in `apply_chat_template` of `transformers`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ChatOptions {
    /// The functions that the model may call, each as `{"type": "function", "function": {"name", "description", "parameters"}}`.
    pub tools: Vec<Value>,
    /// Whether the answer may or must call a tool.
    pub tool_choice: ToolChoice,
    /// With `Some(false)`, an answer has at most one call.
    pub parallel_tool_calls: Option<bool>,
    /// More variables for the template, such as `enable_thinking` and `reasoning_effort`.
    pub chat_template_kwargs: Map<String, Value>,
    /// The prompt ends inside the last message, and the model goes on with it.
    pub continue_final_message: bool,
}

/// OpenAI's `tool_choice`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// The model is not shown the tools.
    None,
    /// The answer is one or more calls.
    Required,
    /// The answer is one call of the function with this name.
    Function(String),
}

impl ChatOptions {
    /// The variable by which templates turn reasoning on and off.
    pub(crate) const ENABLE_THINKING: &str = "enable_thinking";

    /// Fails if `tool_choice` asks for a tool that is not there.
    pub(crate) fn check_tool_choice(&self) -> anyhow::Result<()> {
        if let ToolChoice::Function(name) = &self.tool_choice {
            let is_named = |tool: &Value| tool.get("function").unwrap_or(tool)["name"] == **name;
            ensure!(self.tools.iter().any(is_named), "a call of `{name}` is required, and it is not among the tools");
        }
        ensure!(self.tool_choice != ToolChoice::Required || !self.tools.is_empty(), "a call is required, and there are no tools");
        Ok(())
    }

    /// The tools that the model is shown.
    pub(super) fn offered_tools(&self) -> &[Value] {
        if self.tool_choice == ToolChoice::None { &[] } else { &self.tools }
    }

    /// Visits every text in the tools and the variables.
    pub(super) fn each_text(&mut self, visit: &mut dyn FnMut(&mut String)) {
        self.tools.iter_mut().chain(self.chat_template_kwargs.values_mut()).for_each(|value| each_text_of(value, visit));
    }
}

fn each_text_of(value: &mut Value, visit: &mut dyn FnMut(&mut String)) {
    match value {
        Value::String(text) => visit(text),
        Value::Array(items) => items.iter_mut().for_each(|item| each_text_of(item, visit)),
        Value::Object(object) => each_text_of_object(object, visit),
        _ => {}
    }
}

fn each_text_of_object(object: &mut Map<String, Value>, visit: &mut dyn FnMut(&mut String)) {
    for (mut key, mut value) in std::mem::take(object) {
        visit(&mut key);
        each_text_of(&mut value, visit);
        object.insert(key, value);
    }
}
