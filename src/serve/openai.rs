//! Reads the calls of OpenAI's `/v1/chat/completions` and `/v1/completions`.

mod logprobs;
mod reply;

pub use reply::CompletionReply;

use super::{
    api_request::{Input, MAX_ANSWERS, MAX_TOKENS, Prompt, ReplyShape, stops},
    chat_fields::{self, is_label, text},
    error::ApiResult,
    fields::Fields,
};
use crate::{Message, graph::MAX_TOP};
use serde_json::Value;

/// OpenAI's default for `/v1/completions`.
const DEFAULT_COMPLETION_TOKENS: i64 = 16;

pub fn chat(fields: &mut Fields) -> ApiResult<Input> {
    let messages = fields.required_objects("messages")?.into_iter().map(message).collect::<ApiResult<Vec<_>>>()?;
    let tools = fields.objects("tools")?.into_iter().map(tool).collect::<ApiResult<_>>()?;
    let effort = fields.take("reasoning_effort")?;
    let mut options = chat_fields::options(fields, tools, effort)?;
    chat_fields::tool_choice(fields, &mut options)?;
    // vLLM's two switches say what other local servers take from the last message.
    let starts_turn: Option<bool> = fields.take("add_generation_prompt")?;
    let continues = fields.take("continue_final_message")?.or(starts_turn.map(|starts| !starts));
    if continues.is_some() && continues == starts_turn {
        return Err(fields.invalid("add_generation_prompt", "it must be the opposite of `continue_final_message`"));
    }
    options.continue_final_message = continues.unwrap_or(chat_fields::ends_in_answer(&messages));

    let logprobs = match (fields.flag("logprobs")?, fields.within("top_logprobs", 0..=MAX_TOP)?.unwrap_or(0)) {
        (false, 1..) => return Err(fields.invalid("top_logprobs", "it needs `logprobs` to be true")),
        (wanted, count) => wanted.then_some(count),
    };
    input(fields, vec![Prompt::Chat(messages, options)], logprobs, false)
}

pub fn completion(fields: &mut Fields) -> ApiResult<Input> {
    let (prompts, logprobs, echo) = (prompts(fields, "prompt")?, fields.within("logprobs", 0..=MAX_TOP)?, fields.flag("echo")?);
    input(fields, prompts, logprobs, echo)
}

/// `logprobs` is how many of the likeliest tokens go with each log-probability, if those are wanted.
fn input(fields: &mut Fields, prompts: Vec<Prompt>, logprobs: Option<usize>, echo: bool) -> ApiResult<Input> {
    // llama.cpp's clients write -1 for no limit. With `echo`, a call may ask for no new token.
    let limit = |fields: &mut Fields, key| match fields.take::<i64>(key)? {
        Some(limit)
            if !(i64::from(!echo)..=MAX_TOKENS as i64).contains(&limit) && (limit != -1 || key == "max_completion_tokens") =>
        {
            Err(fields.invalid(key, format!("it must be between 1 and {MAX_TOKENS}, not {limit}")))
        }
        limit => Ok(limit),
    };
    let limits = [limit(fields, "max_completion_tokens")?, limit(fields, "max_tokens")?, limit(fields, "n_predict")?];
    let default = (limits == [None; 3] && !matches!(prompts[0], Prompt::Chat(..))).then_some(DEFAULT_COMPLETION_TOKENS);
    let max_tokens = limits.into_iter().chain([default]).filter_map(|limit| limit?.try_into().ok()).min();

    let n = fields.within("n", 1..=MAX_ANSWERS)?.unwrap_or(1);
    if fields.take("best_of")?.is_some_and(|best_of: usize| best_of != n && best_of != 1) {
        return Err(fields.unsupported("best_of"));
    }
    let text = |prompt: &Prompt| if let Prompt::Text(text) = prompt { Some(text.clone()) } else { None };
    let echo = echo.then(|| prompts.iter().map(text).collect());
    let shape = ReplyShape { n, logprobs: logprobs.is_some(), include_usage: include_usage(fields)?, echo, ..Default::default() };
    let (stop, schema) = (stops(fields, "stop")?, chat_fields::schema(fields.object("response_format")?)?);
    Ok(Input { prompts, max_tokens, stop, schema, top_logprobs: logprobs.unwrap_or(0), user: None, shape })
}

fn message(mut fields: Fields) -> ApiResult<Message> {
    let role = chat_fields::role(&mut fields, &["system", "developer", "user", "assistant", "tool"])?;
    let content = match text(&mut fields, "content")? {
        None if role != "assistant" && role != "tool" => {
            return Err(fields.invalid("content", "expected a string or a list of text parts"));
        }
        content => content.unwrap_or_default(),
    };
    let mut message = Message::new(role, content);
    if message.role == "assistant" {
        message.reasoning_content = fields.take("reasoning_content")?.or(fields.take("reasoning")?).unwrap_or_default();
        let calls = fields.take::<Vec<Value>>("tool_calls")?.into_iter().flatten();
        message.tool_calls = calls.map(|call| chat_fields::tool_call(&fields, "tool_calls", call)).collect::<ApiResult<_>>()?;
    } else if message.role == "tool" {
        (message.tool_call_id, message.name) = (fields.take("tool_call_id")?, fields.take("name")?);
    }
    fields.finish(is_label)?;
    Ok(message)
}

/// The template gets a tool as it was written, as it would in training.
fn tool(mut fields: Fields) -> ApiResult<Value> {
    fields.require_type(&["function"])?;
    let mut function: serde_json::Map<_, _> = fields.require("function")?;
    function.retain(|_, value| !value.is_null());
    // Some tools also describe their result: `transformers` writes `return`, and some data sets `response`.
    let is_known = |key: &str| matches!(key, "name" | "description" | "parameters" | "strict" | "return" | "response");
    if let Some((key, _)) = function.iter().find(|(key, value)| !is_known(key) && !is_label(key, value)) {
        let refusal = fields.unsupported(&format!("function.{key}"));
        return Err(refusal.advising("a function has `name`, `description`, `parameters` and `strict`"));
    }
    fields.finish(is_label)?;
    Ok(serde_json::json!({"type": "function", "function": function}))
}

/// Reads a text, a list of ids, or a list of those.
pub fn prompts(fields: &mut Fields, key: &str) -> ApiResult<Vec<Prompt>> {
    let list = match fields.require(key)? {
        Value::Array(list) if list.first().is_some_and(|first| !first.is_number()) => list,
        one => vec![one],
    };
    let prompt = |value| match value {
        Value::String(text) => Ok(Prompt::Text(text)),
        ids => fields.parse(key, ids).map(Prompt::Ids),
    };
    list.into_iter().map(prompt).collect()
}

pub fn include_usage(fields: &mut Fields) -> ApiResult<bool> {
    let Some(mut options) = fields.object("stream_options")? else { return Ok(false) };
    let wanted = options.flag("include_usage")?;
    options.finish(|key, value| key == "include_obfuscation" || value == false)?;
    Ok(wanted)
}
