//! The one inner request that every endpoint's body becomes, and the parameters that all of them share.

use super::{
    anthropic,
    error::{ApiError, ApiResult},
    fields::Fields,
    openai, responses,
    served_model::{Models, ServedModel},
};
use crate::{ChatOptions, Message, Request, Sampling, generate::Grammar, graph::LogitsProcessor};
use serde_json::{Number, Value, json};
use std::{collections::BTreeMap, hash::BuildHasher, sync::Arc};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The most choices in one call: `n` times the number of prompts.
pub const MAX_ANSWERS: usize = 128;
pub const MAX_TOKENS: usize = u32::MAX as usize;
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 256;
/// Requests share cached prompts only if they agree in all of these, and in their API key.
const CACHE_SCOPE_KEYS: [&str; 4] = ["user", "safety_identifier", "prompt_cache_key", "cache_salt"];

#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    Chat,
    Completions,
    Responses,
    Messages,
    /// As `Messages`, but the prompt is only counted.
    CountTokens,
}

/// What one call asks for.
pub struct ApiRequest {
    pub served: Arc<ServedModel>,
    /// One for each choice: `n` of the first prompt, then `n` of the second.
    pub requests: Vec<Request>,
    /// What all the choices are held to. It is compiled before they reach the engine.
    pub grammar: Option<Grammar>,
    /// The parameter that an error in the grammar is about.
    pub grammar_key: &'static str,
    pub stream: bool,
    pub shape: ReplyShape,
}

/// What a call asks of its reply, beyond the answers.
#[derive(Default)]
pub struct ReplyShape {
    /// The number of choices for each prompt.
    pub n: usize,
    pub logprobs: bool,
    /// End the stream with the counts of tokens.
    pub include_usage: bool,
    /// With `echo`, the text of each prompt. It is `None` for one that was given as ids.
    pub echo: Option<Vec<Option<String>>>,
    /// The parameters that the reply repeats.
    pub repeated: Value,
    /// The call only puts its prompt in the cache. The engine picks one token, which the reply leaves out.
    pub prewarms: bool,
}

/// The part of a call that each endpoint spells in its own way.
#[derive(Default)]
pub struct Input {
    pub prompts: Vec<Prompt>,
    pub max_tokens: Option<usize>,
    pub stop: Option<Vec<String>>,
    pub schema: Option<Value>,
    pub top_logprobs: usize,
    /// Another name that requests must agree in to share cached prompts.
    pub user: Option<Value>,
    pub shape: ReplyShape,
}

pub enum Prompt {
    Text(String),
    Ids(Vec<u32>),
    Chat(Vec<Message>, ChatOptions),
}

impl ApiRequest {
    /// This tokenizes the prompts, so it may take a while. `api_key` is the index of the client's key.
    pub fn parse(endpoint: Endpoint, body: &[u8], api_key: usize, models: &Models) -> ApiResult<Self> {
        let mut fields = Fields::of_body(body)?;
        let served = models.choose(fields.value("model"), false)?.clone();
        let (input, key, schema_key) = match endpoint {
            Endpoint::Chat => (openai::chat(&mut fields)?, "messages", "response_format"),
            Endpoint::Completions => (openai::completion(&mut fields)?, "prompt", "response_format"),
            Endpoint::Responses => (responses::input(&mut fields)?, "input", "text.format"),
            Endpoint::Messages | Endpoint::CountTokens => (anthropic::input(&mut fields)?, "messages", "output_config.format"),
        };
        let Input { prompts, max_tokens, stop, schema, top_logprobs, user, mut shape } = input;
        let (mut request, max_tokens) = (served.defaults.clone(), if shape.prewarms { Some(1) } else { max_tokens });
        (request.max_tokens, request.schema, request.top_logprobs) = (max_tokens, schema, top_logprobs);
        request.sampling = sampling(&mut fields, request.sampling)?;
        request.presence_penalty = fields.within("presence_penalty", -2.0..=2.0)?.unwrap_or(request.presence_penalty);
        request.frequency_penalty = fields.within("frequency_penalty", -2.0..=2.0)?.unwrap_or(request.frequency_penalty);
        request.logit_bias = biases(&mut fields, served.vocab)?;
        request.stop = stop.unwrap_or(request.stop);
        let names = CACHE_SCOPE_KEYS.map(|key| fields.value(key).map(|name| name.to_string()));
        request.cache_salt = models.salts.hash_one((api_key, names, user.map(|name| name.to_string())));
        request.ignore_eos = fields.flag("ignore_eos")?;
        let (seed, stream) = (seed(&mut fields)?.or(models.seed), fields.flag("stream")?);
        fields.finish(changes_nothing)?;
        shape.n = shape.n.max(1);
        if prompts.len() * shape.n > MAX_ANSWERS {
            let why = format!("{} prompts with n = {} make more than {MAX_ANSWERS} answers", prompts.len(), shape.n);
            return Err(ApiError::invalid(key, why));
        }

        let (mut requests, mut grammar) = (Vec::new(), None);
        for mut prompt in prompts {
            let mut request = request.clone();
            if let (Prompt::Chat(_, options), Some(thinking)) = (&mut prompt, models.thinking) {
                options.chat_template_kwargs.entry(ChatOptions::ENABLE_THINKING).or_insert(thinking.into());
            }
            request.prompt = prompt.encode(key, &served, endpoint != Endpoint::CountTokens)?;
            if let Prompt::Chat(messages, options) = &prompt {
                let format = served.tokenizer.answer_format(messages, options, &request.prompt);
                request.answer_format = Some(format.map_err(|error| ApiError::invalid("tools", error))?);
            }
            grammar = Grammar::take(&mut request);
            requests.extend((0..shape.n as u64).map(|choice| {
                let mut request = request.clone();
                request.seed = seed.map_or(0, |seed| seed_of_choice(seed, choice));
                request
            }));
        }
        let grammar_key = if request.schema.is_some() { schema_key } else { "tools" };
        Ok(Self { served, requests, grammar, grammar_key, stream, shape })
    }
}

impl Prompt {
    fn encode(&self, key: &str, served: &ServedModel, must_fit: bool) -> ApiResult<Vec<u32>> {
        let (ServedModel { tokenizer, context, .. }, too_long) = (served, |size: String| Err(served.too_long(key, &size)));
        // Tokenizing takes many times the memory of its text, so what cannot fit is refused first.
        let (bytes, turns) = match self {
            Self::Text(text) => (text.len(), 0),
            Self::Ids(_) => (0, 0),
            Self::Chat(messages, _) => (messages.iter().map(|message| message.content.len()).sum(), messages.len()),
        };
        if must_fit && bytes > context.saturating_mul(tokenizer.max_token_bytes()) {
            return too_long(format!("{bytes} bytes, in tokens of at most {}", tokenizer.max_token_bytes()));
        }
        if must_fit && turns > *context {
            return too_long(format!("{turns} messages"));
        }
        let ids = match self {
            Self::Text(text) => tokenizer.encode_prompt(text),
            Self::Ids(ids) => Ok(ids.clone()),
            Self::Chat(messages, options) => tokenizer.encode_chat_with(messages, options),
        };
        let ids = ids.map_err(|error| ApiError::invalid(key, error))?;
        if must_fit {
            served.check_prompt(key, &ids)?;
        }
        Ok(ids)
    }
}

/// Whether a parameter that we do not apply leaves the answer as it would be if we did.
fn changes_nothing(key: &str, value: &Value) -> bool {
    match key {
        "metadata" | "client_metadata" | "store" | "storage_routing" | "diagnostics" | "keep_alive" => true,
        "service_tier" | "speed" | "inference_geo" | "parallel_tool_calls" => true,
        "prediction" | "prompt_cache_options" | "prompt_cache_retention" | "cache_control" | "context_management" => true,
        // It limits only hosted tools.
        "max_tool_calls" => true,
        "timings_per_token" | "return_progress" => true,
        "typical_p" => value.as_f64() == Some(1.0),
        "cache_prompt" => value == true,
        "tools" | "functions" | "mcp_servers" => *value == json!([]),
        "tool_choice" | "function_call" => value == "none" || value == "auto",
        "reasoning_format" => value == "auto" || value == "deepseek",
        "modalities" => *value == json!(["text"]),
        "verbosity" => value == "medium",
        "truncation" => value == "disabled",
        "top_logprobs" => value == 0,
        "echo" | "background" => value == false,
        "suffix" => value == "",
        _ => false,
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

pub fn stops(fields: &mut Fields, key: &str) -> ApiResult<Option<Vec<String>>> {
    let stops = match fields.value(key) {
        None => return Ok(None),
        Some(Value::String(stop)) => vec![stop],
        Some(list) => fields.parse(key, list)?,
    };
    if stops.len() > MAX_STOPS || stops.iter().any(|stop| !(1..=MAX_STOP_BYTES).contains(&stop.len())) {
        return Err(fields.invalid(key, format!("it takes up to {MAX_STOPS} strings, each of 1 to {MAX_STOP_BYTES} bytes")));
    }
    Ok(Some(stops))
}
