//! Parses and checks the body of an OpenAI API call, and turns it into the engine's requests.

use super::{
    error::{ApiError, ApiResult},
    fields::Fields,
    served_model::ServedModel,
};
use crate::{
    Message, Request, Sampling,
    graph::{LogitsProcessor, MAX_TOP},
};
use serde_json::{Number, Value, json};
use std::{collections::BTreeMap, hash::BuildHasher};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The most choices in one call: `n` times the number of prompts.
const MAX_ANSWERS: usize = 128;
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 256;
const MAX_TOKENS: usize = u32::MAX as usize;
/// OpenAI's default for `/v1/completions`.
const DEFAULT_COMPLETION_TOKENS: usize = 16;
/// Requests share cached prompts only if they agree in all of these, and in their API key.
const CACHE_SCOPE_KEYS: [&str; 4] = ["user", "safety_identifier", "prompt_cache_key", "cache_salt"];

#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    Chat,
    Completions,
}

/// What one call asks for.
pub struct ApiRequest {
    /// One for each choice: `n` of the first prompt, then `n` of the second.
    pub requests: Vec<Request>,
    /// The JSON schema of all the choices. It is not in `requests`, since it is compiled before they reach the engine.
    pub schema: Option<Value>,
    pub n: usize,
    pub logprobs: bool,
    pub stream: bool,
    /// End the stream with the counts of tokens.
    pub include_usage: bool,
}

enum Prompt {
    Text(String),
    Ids(Vec<u32>),
    Chat(Vec<Message>),
}

impl ApiRequest {
    /// This tokenizes the prompts, so it may take a while. `api_key` is the index of the client's key.
    pub fn parse(endpoint: Endpoint, body: &[u8], api_key: usize, served: &ServedModel) -> ApiResult<Self> {
        let (mut fields, mut request) = (Fields::of_body(body)?, served.defaults.clone());
        let limits = [fields.within("max_completion_tokens", 1..=MAX_TOKENS)?, fields.within("max_tokens", 1..=MAX_TOKENS)?];
        request.max_tokens = limits.into_iter().flatten().min();
        let (key, prompts, alternatives) = match endpoint {
            Endpoint::Chat => ("messages", vec![Prompt::Chat(messages(&mut fields)?)], chat_alternatives(&mut fields)?),
            Endpoint::Completions => {
                request.max_tokens.get_or_insert(DEFAULT_COMPLETION_TOKENS);
                ("prompt", prompts(&mut fields)?, fields.within("logprobs", 0..=MAX_TOP)?)
            }
        };
        request.top_logprobs = alternatives.unwrap_or(0);
        request.sampling = sampling(&mut fields, request.sampling)?;
        request.presence_penalty = fields.within("presence_penalty", -2.0..=2.0)?.unwrap_or(request.presence_penalty);
        request.frequency_penalty = fields.within("frequency_penalty", -2.0..=2.0)?.unwrap_or(request.frequency_penalty);
        request.logit_bias = biases(&mut fields, served.vocab)?;
        request.stop = stops(&mut fields)?.unwrap_or(request.stop);
        let schema = schema(&mut fields)?;
        let names = CACHE_SCOPE_KEYS.map(|key| fields.value(key).map(|name| name.to_string()));
        request.cache_salt = served.salts.hash_one((api_key, names));
        request.ignore_eos = fields.flag("ignore_eos")?;
        let (seed, n) = (seed(&mut fields)?, fields.within("n", 1..=MAX_ANSWERS)?.unwrap_or(1));
        let (stream, include_usage) = (fields.flag("stream")?, include_usage(&mut fields)?);
        fields.finish(|key, value| changes_nothing(key, value) || key == "best_of" && value == n)?;
        if prompts.len() * n > MAX_ANSWERS {
            let why = format!("{} prompts with n = {n} make more than {MAX_ANSWERS} answers", prompts.len());
            return Err(ApiError::invalid(key, why));
        }

        let mut requests = Vec::new();
        for prompt in prompts {
            request.prompt = prompt.encode(key, served)?;
            requests.extend((0..n as u64).map(|choice| {
                let mut request = request.clone();
                request.seed = seed.map_or(0, |seed| seed_of_choice(seed, choice));
                request
            }));
        }
        Ok(Self { requests, schema, n, logprobs: alternatives.is_some(), stream, include_usage })
    }
}

impl Prompt {
    fn encode(self, key: &str, ServedModel { tokenizer, context, .. }: &ServedModel) -> ApiResult<Vec<u32>> {
        let too_long = |size: String| {
            let why = format!("the prompt has {size}, but the context holds {context} tokens");
            Err(ApiError::invalid(key, why).coded("context_length_exceeded"))
        };
        // Tokenizing takes many times the memory of its text, so what cannot fit is refused first.
        let (bytes, turns) = match &self {
            Self::Text(text) => (text.len(), 0),
            Self::Ids(_) => (0, 0),
            Self::Chat(messages) => (messages.iter().map(|message| message.content.len()).sum(), messages.len()),
        };
        if bytes > context.saturating_mul(tokenizer.max_token_bytes()) {
            return too_long(format!("{bytes} bytes, in tokens of at most {}", tokenizer.max_token_bytes()));
        }
        if turns > *context {
            return too_long(format!("{turns} messages"));
        }
        let ids = match self {
            Self::Text(text) => tokenizer.encode_prompt(&text),
            Self::Ids(ids) => Ok(ids),
            Self::Chat(messages) => tokenizer.encode_chat(&messages),
        };
        let ids = ids.map_err(|error| ApiError::invalid(key, error))?;
        if ids.len() > *context {
            return too_long(format!("{} tokens", ids.len()));
        }
        Ok(ids)
    }
}

/// Whether a parameter that we do not apply leaves the answer as it would be if we did.
fn changes_nothing(key: &str, value: &Value) -> bool {
    match key {
        "model" | "metadata" | "store" | "service_tier" | "parallel_tool_calls" => true,
        "prediction" | "prompt_cache_options" | "prompt_cache_retention" => true,
        "cache_prompt" => value == true,
        "tools" | "functions" => *value == json!([]),
        "tool_choice" | "function_call" => value == "none" || value == "auto",
        "modalities" => *value == json!(["text"]),
        "verbosity" => value == "medium",
        "best_of" => value == 1,
        "echo" => value == false,
        "suffix" => value == "",
        _ => false,
    }
}

fn messages(fields: &mut Fields) -> ApiResult<Vec<Message>> {
    let list: Vec<Value> = fields.require("messages")?;
    list.into_iter().enumerate().map(|(index, value)| message(fields.inner(&format!("messages[{index}]"), value)?)).collect()
}

fn message(mut fields: Fields) -> ApiResult<Message> {
    let role = match fields.require::<String>("role")?.as_str() {
        "developer" => "system".to_owned(),
        role @ ("system" | "user" | "assistant") => role.to_owned(),
        role => return Err(fields.invalid("role", format!("`{role}` is none of system, developer, user and assistant"))),
    };
    let content = match fields.value("content") {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => {
            let texts = (0..).zip(parts).map(|(index, part)| text_part(fields.inner(&format!("content[{index}]"), part)?));
            texts.collect::<ApiResult<Vec<_>>>()?.join("\n")
        }
        None if role == "assistant" => String::new(),
        _ => return Err(fields.invalid("content", "expected a string or a list of text parts")),
    };
    // Clients send an earlier answer back with all its empty fields, and with what they have parsed of its content.
    fields.finish(|key, value| matches!(key, "name" | "annotations" | "parsed") || key == "tool_calls" && *value == json!([]))?;
    Ok(Message::new(role, content))
}

fn text_part(mut fields: Fields) -> ApiResult<String> {
    let kind: String = fields.require("type")?;
    if kind != "text" {
        return Err(fields.invalid("type", format!("this server reads `text`, not `{kind}`")));
    }
    let text = fields.require("text")?;
    fields.finish(|key, _| matches!(key, "cache_control" | "prompt_cache_breakpoint"))?;
    Ok(text)
}

/// Reads `prompt`: a text, a list of ids, or a list of those.
fn prompts(fields: &mut Fields) -> ApiResult<Vec<Prompt>> {
    let list = match fields.require("prompt")? {
        Value::Array(list) if list.first().is_some_and(|first| !first.is_number()) => list,
        one => vec![one],
    };
    let prompt = |value| match value {
        Value::String(text) => Ok(Prompt::Text(text)),
        ids => fields.parse("prompt", ids).map(Prompt::Ids),
    };
    list.into_iter().map(prompt).collect()
}

/// How many of the likeliest tokens go with each log-probability, if those are wanted.
fn chat_alternatives(fields: &mut Fields) -> ApiResult<Option<usize>> {
    match (fields.flag("logprobs")?, fields.within("top_logprobs", 0..=MAX_TOP)?.unwrap_or(0)) {
        (false, 1..) => Err(fields.invalid("top_logprobs", "it needs `logprobs` to be true")),
        (wanted, count) => Ok(wanted.then_some(count)),
    }
}

fn sampling(fields: &mut Fields, defaults: Sampling) -> ApiResult<Sampling> {
    let mut sampling = defaults;
    let mut set = |key, field: fn(&mut Sampling) -> &mut f32, sampling: &mut Sampling| {
        let Some(value) = fields.take(key)? else { return Ok(None) };
        *field(sampling) = value;
        sampling.check().map(|()| Some(value)).map_err(|error| fields.invalid(key, error))
    };
    set("temperature", |sampling| &mut sampling.temperature, &mut sampling)?;
    set("min_p", |sampling| &mut sampling.min_p, &mut sampling)?;
    set("repetition_penalty", |sampling| &mut sampling.repeat_penalty, &mut sampling)?;
    set("repeat_penalty", |sampling| &mut sampling.repeat_penalty, &mut sampling)?;
    let top_p = set("top_p", |sampling| &mut sampling.top_p, &mut sampling)?;
    // Some programs write -1 for off.
    if let Some(top_k) = fields.within("top_k", -1..=i32::MAX)? {
        sampling.top_k = top_k.max(0).cast_unsigned();
    }
    // To the engine 0 is off, and to OpenAI it keeps the likeliest token alone.
    if top_p == Some(0.0) {
        sampling.top_k = 1;
    }
    Ok(sampling)
}

fn seed(fields: &mut Fields) -> ApiResult<Option<u64>> {
    let Some(seed) = fields.take::<Number>("seed")? else { return Ok(None) };
    let bits = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
    bits.map(Some).ok_or_else(|| fields.invalid("seed", "expected an integer of 64 bits"))
}

/// The first choice gets the text of `run -s SEED`. Zero would ask the engine for a fresh seed.
fn seed_of_choice(seed: u64, choice: u64) -> u64 {
    if choice == 0 && seed != 0 { seed } else { xxh3_64_with_seed(&choice.to_le_bytes(), seed).max(1) }
}

fn biases(fields: &mut Fields, vocab: usize) -> ApiResult<Vec<(u32, f32)>> {
    let biases: BTreeMap<u32, f32> = fields.take("logit_bias")?.unwrap_or_default();
    let processor = LogitsProcessor { bias: biases.into_iter().collect(), ..LogitsProcessor::default() };
    processor.check(vocab).map_err(|error| ApiError::bad_request(error).about("logit_bias"))?;
    Ok(processor.bias.to_vec())
}

fn stops(fields: &mut Fields) -> ApiResult<Option<Vec<String>>> {
    let stops = match fields.value("stop") {
        None => return Ok(None),
        Some(Value::String(stop)) => vec![stop],
        Some(list) => fields.parse("stop", list)?,
    };
    if stops.len() > MAX_STOPS || stops.iter().any(|stop| !(1..=MAX_STOP_BYTES).contains(&stop.len())) {
        return Err(fields.invalid("stop", format!("it takes up to {MAX_STOPS} strings, each of 1 to {MAX_STOP_BYTES} bytes")));
    }
    Ok(Some(stops))
}

fn schema(fields: &mut Fields) -> ApiResult<Option<Value>> {
    let any_object = || json!({"type": "object"});
    let Some(mut format) = fields.object("response_format")? else { return Ok(None) };
    let schema = match format.require::<String>("type")?.as_str() {
        "text" => None,
        "json_object" => Some(any_object()),
        "json_schema" => {
            let wrapper = format.require("json_schema")?;
            let mut wrapper = format.inner("json_schema", wrapper)?;
            let schema = wrapper.value("schema").unwrap_or_else(any_object);
            // The compiler checks this too, but a call would hold a larger one while it waited its turn.
            if schema.to_string().len() > Request::MAX_SCHEMA_BYTES {
                return Err(wrapper.invalid("schema", format!("it has more than {} bytes", Request::MAX_SCHEMA_BYTES)));
            }
            wrapper.finish(|key, _| matches!(key, "name" | "description" | "strict"))?;
            Some(schema)
        }
        kind => return Err(format.invalid("type", format!("`{kind}` is none of text, json_object and json_schema"))),
    };
    format.finish(|_, _| false)?;
    Ok(schema)
}

fn include_usage(fields: &mut Fields) -> ApiResult<bool> {
    let Some(mut options) = fields.object("stream_options")? else { return Ok(false) };
    let wanted = options.flag("include_usage")?;
    options.finish(|key, _| key == "include_obfuscation")?;
    Ok(wanted)
}
