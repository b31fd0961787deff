//! Reads the calls of Anthropic's `/v1/messages`.

mod reply;

pub use reply::{MessageReply, error_body};

use super::{
    api_request::{Input, MAX_TOKENS, Prompt, ReplyShape, stops},
    chat_fields::{self, append, flat_tool, is_label, push_merged, text},
    error::ApiResult,
    fields::Fields,
};
use crate::{ChatOptions, Message, ToolCall, ToolChoice};
use axum::http::HeaderMap;
use serde_json::Value;

/// Whether a call comes from one of Anthropic's clients, which share `/v1/models` with OpenAI's.
pub fn is_client(headers: &HeaderMap) -> bool {
    headers.contains_key("anthropic-version")
}

pub fn input(fields: &mut Fields) -> ApiResult<Input> {
    // Claude Code starts with a line for Anthropic's accounts. It differs in every call, so nothing after it would be cached.
    let system = text(fields, "system")?.map(|system| match system.starts_with("x-anthropic-billing-header:") {
        true => system.split_once('\n').map_or("", |(_, rest)| rest).to_owned(),
        false => system,
    });
    let mut messages = Vec::from_iter(system.map(Message::system));
    fields.required_objects("messages")?.into_iter().try_for_each(|message| add_message(message, &mut messages))?;
    let tools =
        fields.objects("tools")?.into_iter().map(|tool| flat_tool(tool, "custom", "input_schema")).collect::<ApiResult<_>>()?;
    let (effort, schema) = fields.read_object("output_config", &[], |config| {
        Ok((config.take::<String>("effort")?, chat_fields::schema(config.object("format")?)?))
    })?;
    let schema = schema.or(chat_fields::schema(fields.object("output_format")?)?);

    let mut options = chat_fields::options(fields, tools, None)?;
    options.continue_final_message = chat_fields::ends_in_answer(&messages);
    options.chat_template_kwargs.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));
    let kinds = ["enabled", "adaptive", "disabled"];
    let thinking =
        fields.read_object("thinking", &["budget_tokens", "display"], |thinking| thinking.require_type(&kinds).map(Some))?;
    options.chat_template_kwargs.extend(thinking.map(|kind| (ChatOptions::ENABLE_THINKING.into(), (kind != "disabled").into())));
    (options.tool_choice, options.parallel_tool_calls) = fields.read_object("tool_choice", &[], |choice| {
        let kind = match &*choice.require_type(&["auto", "none", "any", "tool"])? {
            "auto" => ToolChoice::Auto,
            "none" => ToolChoice::None,
            "any" => ToolChoice::Required,
            _ => ToolChoice::Function(choice.require("name")?),
        };
        Ok((kind, Some(!choice.flag("disable_parallel_tool_use")?)))
    })?;
    options.check_tool_choice().map_err(|error| fields.invalid("tool_choice", error))?;

    let (max_tokens, stop) = (fields.within("max_tokens", 0..=MAX_TOKENS)?, stops(fields, "stop_sequences")?);
    let user = fields.peek("metadata").and_then(|metadata| metadata.get("user_id")).cloned();
    let shape = ReplyShape { prewarms: max_tokens == Some(0), ..ReplyShape::default() };
    Ok(Input { prompts: vec![Prompt::Chat(messages, options)], max_tokens, stop, schema, user, shape, ..Input::default() })
}

/// Each tool result in a user's message becomes a message of its own, ahead of the user's text.
fn add_message(mut fields: Fields, messages: &mut Vec<Message>) -> ApiResult<()> {
    let (mut message, before) =
        (Message::new(chat_fields::role(&mut fields, &["system", "user", "assistant"])?, ""), messages.len());
    let blocks = match fields.require("content")? {
        Value::String(text) => {
            message.content = text;
            Vec::new()
        }
        blocks => fields.inner_list("content", blocks)?,
    };
    let known: &[&str] = if message.role == "assistant" {
        &["text", "thinking", "redacted_thinking", "tool_use"]
    } else {
        &["text", "tool_result"]
    };
    for mut block in blocks {
        match &*block.require_type(known)? {
            "text" => append(&mut message.content, &block.require::<String>("text")?),
            "thinking" => append(&mut message.reasoning_content, &block.require::<String>("thinking")?),
            "redacted_thinking" => drop(block.value("data")),
            "tool_use" => {
                let (id, name, arguments) = (block.take("id")?, block.require("name")?, block.require("input")?);
                message.tool_calls.push(ToolCall { id, name, arguments });
            }
            _ => {
                let label = if block.flag("is_error")? { "Error: " } else { "" };
                let result = [label, &text(&mut block, "content")?.unwrap_or_default()].concat();
                messages.push(Message::tool(block.require::<String>("tool_use_id")?, result));
            }
        }
        block.finish(is_label)?;
    }
    if messages.len() == before || !message.content.is_empty() {
        push_merged(messages, message);
    }
    fields.finish(is_label)
}
