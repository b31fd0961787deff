//! JSON schemas as masks over the vocabulary, through llguidance.

use crate::text::Tokenizer;
use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use llguidance::{
    JsonCompileOptions, Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use serde_json::{Value, json};
use std::{sync::Arc, thread};

/// Of a schema, written without spaces.
const MOST_BYTES: usize = 64 << 10;
/// Objects and arrays within each other, in the schema's own JSON.
const MOST_DEPTH: usize = 64;
/// The compiler recurses along every `$ref`, so only the schema's size bounds its depth. Untouched stack costs no memory.
const COMPILER_STACK: usize = 4096 * MOST_BYTES;
/// What may stand between two parts of the JSON. With no bound, a model can write blanks until its limit.
const WHITESPACE: &str = r" |\n[ \t]{0,32}";
/// The library's trie cannot hold a much longer one.
const LONGEST_TOKEN: usize = 1000;

/// Compiles schemas for one vocabulary.
pub struct Schemas {
    factory: ParserFactory,
    vocab: usize,
}

/// Follows one text through its schema.
pub struct Guide {
    matcher: Matcher,
    vocab: usize,
    /// They may end a text that is complete but could go on, as a bare number can.
    end_tokens: Vec<u32>,
}

impl Schemas {
    pub fn new(tokenizer: &Tokenizer, vocab: usize, end_tokens: &[u32]) -> Result<Self> {
        // An empty spelling is never allowed. The extra id after the vocabulary stands for all the end tokens.
        let mut spellings = tokenizer.spellings();
        spellings.truncate(vocab);
        spellings.resize(vocab + 1, Vec::new());
        for (id, bytes) in (0..).zip(&mut spellings) {
            if end_tokens.contains(&id) || bytes.len() > LONGEST_TOKEN || bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) {
                bytes.clear();
            }
        }
        let trie = TokTrie::from(&TokRxInfo::new(vocab as u32 + 1, vocab as u32), &spellings);
        let mut factory = ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv))?;
        // Its errors would otherwise quote the text so far.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, vocab })
    }

    pub fn guide(&self, schema: Value, end_tokens: &[u32]) -> Result<Guide> {
        let grammar = grammar(schema)?;
        let parser = thread::scope(|scope| {
            let compiler = thread::Builder::new().stack_size(COMPILER_STACK);
            let compiled = compiler.spawn_scoped(scope, || self.factory.create_parser(grammar))?.join();
            compiled.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        let parser = parser.map_err(reword).context("the schema cannot be used")?;
        let end_tokens = end_tokens.iter().copied().filter(|&id| (id as usize) < self.vocab).collect();
        Ok(Guide { matcher: Matcher::new(Ok(parser)), vocab: self.vocab, end_tokens })
    }
}

impl Guide {
    /// A bit for each token that may come next, or `None` if the JSON is complete.
    pub fn mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        let mut allowed = self.matcher.compute_mask_or_eos().map_err(dead_end)?;
        let end = self.vocab as u32;
        let may_end = allowed.is_allowed(end);
        allowed.disallow_token(end);
        if allowed.is_zero() {
            return Ok(None);
        }
        self.end_tokens.iter().for_each(|&id| allowed.set(id as usize, may_end));
        Ok(Some(allowed.as_slice()[..self.vocab.div_ceil(32)].into()))
    }

    /// Takes a token of text that the mask allowed.
    pub fn push(&mut self, token: u32) -> Result<()> {
        self.matcher.consume_token(token).map_err(dead_end)
    }
}

fn grammar(schema: Value) -> Result<TopLevelGrammar> {
    ensure!(is_within(&schema, MOST_DEPTH), "the schema is nested more than {MOST_DEPTH} deep");
    let bytes = schema.to_string().len();
    ensure!(bytes <= MOST_BYTES, "the schema has {bytes} bytes, and the limit is {MOST_BYTES}");
    let mut schema = match schema {
        Value::Object(ref keywords) if keywords.contains_key("x-guidance") => bail!("the schema's `x-guidance` is not supported"),
        Value::Object(_) => schema,
        Value::Bool(true) => json!({}),
        _ => bail!("a schema must be a JSON object"),
    };
    JsonCompileOptions { whitespace_pattern: Some(WHITESPACE.into()), ..Default::default() }.apply_to(&mut schema);
    Ok(TopLevelGrammar::from_json_schema(schema))
}

fn is_within(value: &Value, depth: usize) -> bool {
    match value {
        Value::Array(items) => depth > 0 && items.iter().all(|item| is_within(item, depth - 1)),
        Value::Object(members) => depth > 0 && members.values().all(|member| is_within(member, depth - 1)),
        _ => true,
    }
}

fn dead_end(error: Error) -> Error {
    reword(error).context("no token can continue the text within its schema")
}

/// The library's message, without its traces and its advice on settings that only it has.
fn reword(error: Error) -> Error {
    let message = error.to_string();
    let cause = message.lines().next().unwrap_or_default();
    anyhow!("{}", cause.split(". Enable").next().unwrap_or(cause).replace("Unimplemented keys", "unsupported keywords"))
}
