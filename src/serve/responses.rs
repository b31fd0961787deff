//! Reads the calls of OpenAI's `/v1/responses`. The server keeps no state, so each call brings its whole conversation.

mod reply;

pub use reply::ResponseReply;

use super::{
    api_request::{Input, MAX_TOKENS, Prompt, ReplyShape},
    chat_fields::{self, flat_tool, is_label, push_merged, text},
    error::ApiResult,
    fields::Fields,
    openai::include_usage,
};
use crate::Message;
use serde_json::{Value, json};

/// Each function in a namespace gets a copy of its name.
const MAX_NAMESPACE_BYTES: usize = 128;

pub fn input(fields: &mut Fields) -> ApiResult<Input> {
    let mut repeated = json!({
        "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true, "reasoning": null,
        "temperature": null, "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": [], "top_p": null,
    });
    for (key, value) in repeated.as_object_mut().into_iter().flatten() {
        fields.peek(key).into_iter().for_each(|given| value.clone_from(given));
    }
    if let Some(key) = ["previous_response_id", "conversation"].into_iter().find(|key| fields.peek(key).is_some()) {
        return Err(fields.invalid(key, "this server stores nothing; send the whole conversation as `input`"));
    }

    let mut messages = Vec::from_iter(fields.take::<String>("instructions")?.map(Message::system));
    match fields.require("input")? {
        Value::String(text) => messages.push(Message::user(text)),
        items => fields.inner_list("input", items)?.into_iter().try_for_each(|item| add_item(item, &mut messages))?,
    }
    let mut tools = Vec::new();
    fields.objects("tools")?.into_iter().try_for_each(|tool| add_tool(tool, &mut tools))?;
    let hints = ["summary", "generate_summary", "context", "mode"];
    let effort = fields.read_object("reasoning", &hints, |reasoning| reasoning.take("effort"))?;
    let mut options = chat_fields::options(fields, tools, effort)?;
    chat_fields::tool_choice(fields, &mut options)?;
    let schema = fields.read_object("text", &["verbosity"], |text| chat_fields::schema(text.object("format")?))?;
    // All else that can be included is of hosted tools, images or encrypted reasoning, and no answer has those.
    if fields.take::<Vec<String>>("include")?.into_iter().flatten().any(|more| more == "message.output_text.logprobs") {
        return Err(fields.unsupported("include"));
    }
    let prewarms = fields.peek("prompt_cache_options").is_some_and(|options| options["prewarm"] == true);
    let shape = ReplyShape { include_usage: include_usage(fields)?, repeated, prewarms, ..ReplyShape::default() };
    let max_tokens = fields.within("max_output_tokens", 1..=MAX_TOKENS)?;
    Ok(Input { prompts: vec![Prompt::Chat(messages, options)], max_tokens, schema, shape, ..Input::default() })
}

/// To the model, a function in a namespace is `namespace.name`. Some agents offer web search to every model, and do without it.
fn add_tool(mut tool: Fields, tools: &mut Vec<Value>) -> ApiResult<()> {
    match tool.peek("type").and_then(Value::as_str) {
        Some(kind) if kind.starts_with("web_search") => {}
        Some("namespace") => {
            let namespace: String = tool.require("name")?;
            if namespace.len() > MAX_NAMESPACE_BYTES {
                return Err(tool.invalid("name", format!("it has more than {MAX_NAMESPACE_BYTES} bytes")));
            }
            for inner in tool.required_objects("tools")? {
                let mut inner = flat_tool(inner, "function", "parameters")?;
                let name = &mut inner["function"]["name"];
                *name = format!("{namespace}.{}", name.as_str().unwrap_or_default()).into();
                tools.push(inner);
            }
            tool.finish(|key, _| matches!(key, "type" | "description"))?;
        }
        _ => tools.push(flat_tool(tool, "function", "parameters")?),
    }
    Ok(())
}

/// The reasoning, the text and the calls of one answer are items of their own, and become one message.
fn add_item(mut item: Fields, messages: &mut Vec<Message>) -> ApiResult<()> {
    let is_typed = item.peek("type").is_some();
    let known = ["message", "reasoning", "function_call", "function_call_output"];
    let mut message = Message::assistant("");
    match is_typed.then(|| item.require_type(&known)).transpose()?.as_deref() {
        Some("reasoning") => {
            let [content, summary] = [text(&mut item, "content")?, text(&mut item, "summary")?];
            message.reasoning_content = content.filter(|content| !content.is_empty()).or(summary).unwrap_or_default();
        }
        Some("function_call") => {
            let name = Vec::from_iter(item.take::<String>("namespace")?.into_iter().chain([item.require("name")?])).join(".");
            let call = json!({"id": item.value("call_id"), "name": name, "arguments": item.value("arguments")});
            message.tool_calls.push(chat_fields::tool_call(&item, "arguments", call)?);
        }
        Some("function_call_output") => {
            message = Message::tool(item.require::<String>("call_id")?, text(&mut item, "output")?.unwrap_or_default());
        }
        _ => {
            message.role = chat_fields::role(&mut item, &["system", "developer", "user", "assistant"])?;
            message.content = text(&mut item, "content")?.ok_or_else(|| item.invalid("content", "it is required"))?;
        }
    }
    push_merged(messages, message);
    item.finish(is_label)
}
