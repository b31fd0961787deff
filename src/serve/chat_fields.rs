//! The parts of a chat that several endpoints spell alike.

use super::{error::ApiResult, fields::Fields};
use crate::{ChatOptions, Message, Request, ToolCall, ToolChoice};
use serde_json::{Value, json};
use std::collections::HashSet;

/// Whether a key of a message, a part or a tool says nothing to the model. Clients send an earlier answer back with all its
/// empty fields, and with what they have parsed of it.
pub fn is_label(key: &str, value: &Value) -> bool {
    const LABELS: &str = "id name status phase annotations citations logprobs parsed parsed_arguments parsed_output signature \
        encrypted_content reasoning_details thinking_blocks provider_specific_fields caller cache_control prompt_cache_breakpoint \
        eager_input_streaming output_schema";
    LABELS.split(' ').any(|label| label == key) || [json!(""), json!([]), json!({}), json!(false)].contains(value)
}

/// A message's role, of those in `known`. To a template, `developer` is `system`.
pub fn role(fields: &mut Fields, known: &[&str]) -> ApiResult<String> {
    let role: String = fields.require("role")?;
    if !known.contains(&&*role) {
        return Err(fields.invalid("role", format!("`{role}` is none of {}", known.join(", "))));
    }
    Ok(if role == "developer" { "system".into() } else { role })
}

/// A string, or a list of text parts, which are joined with newlines.
pub fn text(fields: &mut Fields, key: &str) -> ApiResult<Option<String>> {
    match fields.value(key) {
        None => Ok(None),
        Some(Value::String(text)) => Ok(Some(text)),
        Some(parts @ Value::Array(_)) => {
            let parts = fields.inner_list(key, parts)?.into_iter().map(|mut part| {
                part.require_type(&["text", "input_text", "output_text", "reasoning_text", "summary_text"])?;
                let text: String = part.require("text")?;
                part.finish(is_label).map(|()| text)
            });
            Ok(Some(parts.collect::<ApiResult<Vec<_>>>()?.join("\n")))
        }
        Some(_) => Err(fields.invalid(key, "expected a string or a list of text parts")),
    }
}

/// An earlier call. One that the token limit cut short comes back with arguments that are not JSON, and then has none.
pub fn tool_call(fields: &Fields, key: &str, mut call: Value) -> ApiResult<ToolCall> {
    let arguments = if call.get("function").is_some() { "/function/arguments" } else { "/arguments" };
    let is_cut = |text: &&mut Value| text.as_str().is_some_and(|text| serde_json::from_str::<Value>(text).is_err());
    call.pointer_mut(arguments).filter(is_cut).map(Value::take);
    fields.parse(key, call)
}

/// Appends a paragraph to a text that may be empty.
pub fn append(text: &mut String, more: &str) {
    text.extend([if text.is_empty() || more.is_empty() { "" } else { "\n\n" }, more]);
}

/// Adds a message to the one before it if they have the same role, since many templates need the roles to take turns.
pub fn push_merged(messages: &mut Vec<Message>, message: Message) {
    match messages.last_mut().filter(|last| last.role == message.role && last.role != "tool") {
        Some(last) => {
            append(&mut last.reasoning_content, &message.reasoning_content);
            append(&mut last.content, &message.content);
            last.tool_calls.extend(message.tool_calls);
        }
        None => messages.push(message),
    }
}

/// Whether the last message is an answer that the model is to go on with.
pub fn ends_in_answer(messages: &[Message]) -> bool {
    messages.last().is_some_and(|last| last.role == "assistant" && !last.content.is_empty() || !last.tool_calls.is_empty())
}

/// A tool whose name and schema stand beside its type, in the nested shape that templates take.
pub fn flat_tool(mut fields: Fields, kind: &str, schema_key: &str) -> ApiResult<Value> {
    if let Some(other) = fields.take::<String>("type")?.filter(|other| other != kind) {
        return Err(fields.invalid("type", format!("this server has only `{kind}` tools, not `{other}`")));
    }
    let function = [
        ("name", Some(fields.require::<String>("name")?.into())),
        ("description", fields.take::<String>("description")?.map(Value::from)),
        ("parameters", fields.value(schema_key)),
        ("strict", fields.flag("strict")?.then_some(true.into())),
    ];
    fields.finish(|key, value| is_label(key, value) || key == "allowed_callers" && *value == json!(["direct"]))?;
    let function = Value::from_iter(function.into_iter().filter_map(|(key, value)| Some((key, value?))));
    Ok(json!({"type": "function", "function": function}))
}

/// The template's inputs. An effort turns reasoning on, or with `none` off, unless `chat_template_kwargs` says otherwise.
pub fn options(fields: &mut Fields, tools: Vec<Value>, effort: Option<String>) -> ApiResult<ChatOptions> {
    let mut options = ChatOptions { tools, ..ChatOptions::default() };
    options.chat_template_kwargs = fields.take("chat_template_kwargs")?.unwrap_or_default();
    if let Some(effort) = effort {
        options.chat_template_kwargs.entry(ChatOptions::ENABLE_THINKING).or_insert((effort != "none").into());
        options.chat_template_kwargs.entry("reasoning_effort").or_insert(effort.into());
    }
    Ok(options)
}

/// Reads OpenAI's `tool_choice` and `parallel_tool_calls`, in the shape of either of its APIs.
pub fn tool_choice(fields: &mut Fields, options: &mut ChatOptions) -> ApiResult<()> {
    options.parallel_tool_calls = fields.take("parallel_tool_calls")?;
    let Some(choice) = fields.value("tool_choice") else { return Ok(()) };
    let name_of = |tool: &Value| tool.get("function").unwrap_or(tool)["name"].as_str().map(String::from);
    let allowed = choice.get("allowed_tools").unwrap_or(&choice);
    if let Some(tools) = allowed["tools"].as_array() {
        let names: HashSet<_> = HashSet::from_iter(tools.iter().map(name_of));
        options.tools.retain(|tool| names.contains(&name_of(tool)));
    }
    options.tool_choice = match (choice.as_str().or(allowed["mode"].as_str()), name_of(&choice)) {
        (Some("auto"), _) => ToolChoice::Auto,
        (Some("none"), _) => ToolChoice::None,
        (Some("required"), _) => ToolChoice::Required,
        (None, Some(name)) => ToolChoice::Function(name),
        _ => return Err(fields.invalid("tool_choice", "it is none of auto, none, required, a function and allowed_tools")),
    };
    options.check_tool_choice().map_err(|error| fields.invalid("tool_choice", error))
}

/// The schema of a format. One that has no `json_schema` around it is in the shape of the newer APIs.
pub fn schema(format: Option<Fields>) -> ApiResult<Option<Value>> {
    let any_object = || json!({"type": "object"});
    let Some(mut format) = format else { return Ok(None) };
    let kind = format.require_type(&["text", "json_object", "json_schema"])?;
    let schema = match &*kind {
        "text" => None,
        "json_object" => Some(any_object()),
        _ => {
            if let Some(inner) = format.object("json_schema")? {
                std::mem::replace(&mut format, inner).finish(|_, _| false)?;
            }
            Some(format.value("schema").unwrap_or_else(any_object))
        }
    };
    // The compiler checks this too, but a call would hold a larger one while it waited its turn.
    if schema.as_ref().is_some_and(|schema| schema.to_string().len() > Request::MAX_SCHEMA_BYTES) {
        return Err(format.invalid("schema", format!("it has more than {} bytes", Request::MAX_SCHEMA_BYTES)));
    }
    match format.finish(|key, _| matches!(key, "name" | "description" | "strict")) {
        Err(error) if kind == "json_schema" => Err(error.advising("put the whole schema under the key `schema`")),
        finished => finished.map(|()| schema),
    }
}
