//! JSON schemas as masks over the vocabulary, through llguidance.

mod limits;

use crate::text::Tokenizer;
use anyhow::{Context, Error, Result, anyhow, bail};
use llguidance::{
    JsonCompileOptions, Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use serde_json::{Value, json};
use std::{sync::Arc, thread};

/// The compiler recurses along every `$ref`, so only the schema's size bounds its depth. Untouched stack costs no memory.
const COMPILER_STACK: usize = 4096 * limits::MOST_BYTES;
/// What may stand between two parts of the JSON. With no bound, a model can write blanks until its limit.
const WHITESPACE: &str = r" |\n[ \t]{0,32}";
/// The library's trie cannot hold a much longer one.
const LONGEST_TOKEN: usize = 1000;

/// Compiles schemas for one vocabulary.
pub struct Schemas {
    factory: ParserFactory,
    vocab: usize,
    /// The text of the latest schema, and its start. Requests that come together mostly have the same one.
    latest: Option<(String, Matcher)>,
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
        Ok(Self { factory, vocab, latest: None })
    }

    pub fn guide(&mut self, schema: Value, end_tokens: &[u32]) -> Result<Guide> {
        let text = limits::check_size(&schema)?;
        let start = match self.latest.take() {
            Some((latest, start)) if latest == text => start,
            _ => self.compile(schema, &text).context("the schema cannot be used")?,
        };
        let end_tokens = end_tokens.iter().copied().filter(|&id| (id as usize) < self.vocab).collect();
        Ok(Guide { matcher: self.latest.insert((text, start)).1.deep_clone(), vocab: self.vocab, end_tokens })
    }

    fn compile(&self, schema: Value, text: &str) -> Result<Matcher> {
        let compile = || {
            limits::check_growth(&schema, text)?;
            Ok(Matcher::new(Ok(self.factory.create_parser(grammar(schema)?).map_err(reword)?)))
        };
        thread::scope(|scope| {
            let compiled = thread::Builder::new().stack_size(COMPILER_STACK).spawn_scoped(scope, compile)?.join();
            compiled.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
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
    let mut schema = match schema {
        Value::Object(ref keywords) if keywords.contains_key("x-guidance") => bail!("`x-guidance` is not supported"),
        Value::Object(_) => schema,
        Value::Bool(true) => json!({}),
        _ => bail!("it must be a JSON object"),
    };
    JsonCompileOptions { whitespace_pattern: Some(WHITESPACE.into()), ..Default::default() }.apply_to(&mut schema);
    Ok(TopLevelGrammar::from_json_schema(schema))
}

fn dead_end(error: Error) -> Error {
    reword(error).context("no token can continue the text within its schema")
}

/// The library's message, without its traces and its advice on settings that only it has.
fn reword(error: Error) -> Error {
    let message = error.to_string();
    // A bad pattern's cause comes last, under a drawing of where it is.
    if let Some(cause) =
        message.strip_prefix("regex parse error:").and_then(|rest| rest.rsplit_once("\nerror: ")?.1.lines().next())
    {
        return anyhow!("in a pattern, {cause}");
    }
    let cause = message.lines().next().unwrap_or_default();
    anyhow!("{}", cause.split(". Enable").next().unwrap_or(cause).replace("Unimplemented keys", "unsupported keywords"))
}
