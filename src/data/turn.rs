//! Messages and tools, as OpenAI, `transformers` and ShareGPT write them.

use super::columns::{as_text, is_metadata, is_set};
use crate::text::{Message, ToolCall};
use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

/// Each role, then its other names.
const ROLES: [&[&str]; 4] = [
    &["system", "developer"],
    &["user", "human"],
    &["assistant", "gpt", "chatgpt", "model", "bot", "function_call"],
    &["tool", "observation", "function", "function_response"],
];

#[derive(Clone, PartialEq)]
pub struct Turn {
    pub message: Message,
    /// Whether it is an answer to learn.
    pub trained: bool,
}

impl From<Message> for Turn {
    fn from(message: Message) -> Self {
        Self { trained: message.role == "assistant", message }
    }
}

/// Tables and Parquet often hold nested JSON as its text.
pub fn decoded(value: Value) -> Result<Value> {
    match value {
        Value::String(text) => serde_json::from_str(&text).context("it is text that is not valid JSON"),
        value => Ok(value),
    }
}

/// The items of a list, for which one object may stand alone.
fn items(list: Value) -> Result<Vec<Value>> {
    match decoded(list)? {
        Value::Array(items) => Ok(items),
        one @ Value::Object(_) => Ok(vec![one]),
        _ => bail!("it is not a list"),
    }
}

pub fn turns(list: Value) -> Result<Vec<Turn>> {
    items(list)?
        .into_iter()
        .zip(1..)
        .map(|(message, number)| turn(message).with_context(|| format!("message {number}")))
        .collect()
}

/// Tools in OpenAI's shape. ShareGPT's are bare functions.
pub fn tools(list: Value) -> Result<Vec<Value>> {
    let tool = |tool| {
        let tool = decoded(tool)?;
        let tool = if tool.get("function").is_some() { tool } else { json!({"type": "function", "function": tool}) };
        ensure!(tool["function"]["name"].is_string(), "a tool needs the `name` of a function");
        Ok(tool)
    };
    items(list)?.into_iter().map(tool).collect()
}

/// Llama 3 calls the arguments `parameters`, LangChain `args`, and Anthropic `input`.
fn tool_call(call: Value) -> Result<ToolCall> {
    let Value::Object(mut fields) = decoded(call)? else { bail!("a tool call is not an object") };
    if let Some(Value::Object(function)) = fields.shift_remove("function") {
        fields.extend(function);
    }
    fields.retain(|key, value| is_set(value) && key != "type" && key != "index");
    let arguments = ["arguments", "parameters", "args", "input"].iter().find_map(|key| fields.shift_remove(*key));
    if let Some(key) = fields.keys().find(|key| *key != "id" && *key != "name") {
        bail!("`{key}` is not supported in a tool call, which has `name` and `arguments`");
    }
    fields.insert("arguments".into(), arguments.unwrap_or_default());
    Ok(serde_json::from_value(fields.into())?)
}

/// Whether a value is a message, and not other JSON that an answer may well be.
pub fn is_message(value: &Value) -> bool {
    let speaker = value["role"].as_str().or(value["from"].as_str()).unwrap_or_default().to_lowercase();
    ROLES.iter().any(|names| names.contains(&speaker.as_str()))
        && ["content", "value", "tool_calls"].iter().any(|key| value.get(key).is_some())
}

fn turn(message: Value) -> Result<Turn> {
    let Value::Object(fields) = decoded(message)? else { bail!("it is not an object") };
    let mut unread = Map::new();
    for (key, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
        ensure!(unread.insert(key.trim().to_lowercase(), value).is_none(), "`{key}` is given twice");
    }
    let mut take = |names: &[&str]| names.iter().find_map(|name| unread.shift_remove(*name));
    let text = |value: Option<Value>, key| {
        value.map(|value| as_text(&value).with_context(|| format!("`{key}` is not a string"))).transpose()
    };

    let speaker = text(take(&["role", "from"]), "role")?.context("it has no `role`")?.trim().to_lowercase();
    let role = ROLES.iter().find(|names| names.contains(&speaker.as_str())).map(|names| names[0]);
    let role =
        role.with_context(|| format!("its role is `{speaker}`, and the roles are {}", ROLES.map(|names| names[0]).join(", ")))?;
    let (mut message, mut content) = (Message::new(role, ""), take(&["content", "value"]));
    if role == "assistant" {
        let calls = if speaker == "function_call" { content.take() } else { take(&["tool_calls", "function_call"]) };
        for call in calls.filter(is_set).map_or(Ok(Vec::new()), items).context("`tool_calls`")? {
            message.tool_calls.push(tool_call(call)?);
        }
        message.reasoning_content =
            text(take(&["reasoning_content", "reasoning", "thinking"]), "reasoning_content")?.unwrap_or_default();
    } else if role == "tool" {
        (message.tool_call_id, message.name) = (text(take(&["tool_call_id"]), "tool_call_id")?, text(take(&["name"]), "name")?);
    }
    let content = match content {
        None if !message.tool_calls.is_empty() => Some(String::new()),
        Some(Value::Array(parts)) if parts.iter().all(|part| part["text"].is_string()) => {
            let is_text = |kind: &&str| ["text", "input_text", "output_text"].contains(kind);
            if let Some(kind) = parts.iter().filter_map(|part| part["type"].as_str()).find(|kind| !is_text(kind)) {
                bail!("its `content` has a part of the type `{kind}`, and only `text` is supported");
            }
            // The server joins them in the same way.
            Some(Vec::from_iter(parts.iter().filter_map(|part| part["text"].as_str())).join("\n"))
        }
        Some(result @ (Value::Array(_) | Value::Object(_))) if role == "tool" => Some(result.to_string()),
        content => content.as_ref().and_then(as_text),
    };
    message.content = content.context("its `content` is missing, or is not text")?;

    let weight = take(&["weight"]).map_or(Some(1.0), |weight| weight.as_f64());
    ensure!(weight == Some(0.0) || weight == Some(1.0), "`weight` is 0 or 1");
    if let Some((key, _)) = unread.iter().find(|(key, value)| is_set(value) && !is_metadata(key, value)) {
        bail!("`{key}` is not supported in a message of the role `{role}`");
    }
    Ok(Turn { trained: role == "assistant" && weight == Some(1.0), message })
}
