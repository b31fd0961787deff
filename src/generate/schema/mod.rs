//! Structured output: llguidance compiles a JSON schema to a grammar, which gives a mask over the vocabulary for each token.

mod guide;
mod keywords;
mod limits;
mod scanner;

pub use guide::Guide;
pub use limits::check_size;

use crate::text::Tokenizer;
use anyhow::{Context, Result, anyhow, bail};
use guide::{Vocabulary, reword};
use llguidance::{
    JsonCompileOptions, Matcher, ParserFactory,
    api::{GrammarInit, TopLevelGrammar},
    toktrie::{ApproximateTokEnv, TokRxInfo, TokTrie},
};
use scanner::Scanner;
use serde_json::{Value, json};
use std::{sync::Arc, thread};

/// llguidance recurses along every `$ref`, so only the schema's size bounds its depth. Untouched stack costs no memory.
const COMPILER_STACK: usize = 4096 * limits::MAX_BYTES;
/// The whitespace that is allowed between JSON tokens. With no bound, a model can write blanks until its token limit.
const WHITESPACE: &str = r" |\n[ \t]{0,32}";
/// llguidance's trie cannot hold a much longer token.
const MAX_TOKEN_BYTES: usize = 1000;

/// Compiles schemas for one vocabulary, on any thread.
pub struct Schemas {
    factory: ParserFactory,
    vocabulary: Arc<Vocabulary>,
}

impl Schemas {
    pub fn new(tokenizer: &Tokenizer, vocab: usize, end_tokens: &[u32]) -> Result<Self> {
        // An empty spelling is never allowed. The extra id after the vocabulary stands for all the end tokens.
        let mut spellings = tokenizer.spellings();
        spellings.truncate(vocab);
        spellings.resize(vocab + 1, Vec::new());
        for (id, bytes) in (0..).zip(&mut spellings) {
            if end_tokens.contains(&id) || bytes.len() > MAX_TOKEN_BYTES || bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) {
                bytes.clear();
            }
        }
        let trie = TokTrie::from(&TokRxInfo::new(vocab as u32 + 1, vocab as u32), &spellings);
        let vocabulary = Vocabulary {
            tokens: Arc::new(ApproximateTokEnv::new(trie)),
            end_tokens: end_tokens.iter().copied().filter(|&id| (id as usize) < vocab).collect(),
            scanned: (0..vocab as u32).filter(|&id| Scanner::is_affected_by(&spellings[id as usize])).collect(),
        };
        let mut factory = ParserFactory::new_simple(&vocabulary.tokens)?;
        // Its errors would otherwise quote the text so far.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, vocabulary: Arc::new(vocabulary) })
    }

    /// Returns a guide at the start of a text. Between the phases of compiling, it gives up if `is_wanted` returns false.
    pub fn compile(&self, mut schema: Value, is_wanted: impl Fn() -> bool + Send) -> Result<Guide> {
        let text = check_size(&schema)?;
        let compile = move || {
            let go_on = || is_wanted().then_some(()).context("it is no longer wanted");
            limits::check_growth(&schema, &text)?;
            keywords::prepare(&mut schema, &text)?;
            go_on()?;
            let (tokens, limits) = (self.vocabulary.tokens.clone(), self.factory.limits().clone());
            let (rules, lexer) = GrammarInit::Serialized(grammar(schema)?).to_internal(Some(tokens), limits).map_err(reword)?;
            go_on()?;
            let parser = self.factory.create_parser_from_init_default(GrammarInit::Internal(rules, lexer)).map_err(reword)?;
            go_on()?;
            let mut guide = Guide::new(Matcher::new(Ok(parser)), self.vocabulary.clone(), text.contains("\"patternProperties\""));
            guide.mask()?.context("it allows no text")?;
            Ok(guide)
        };
        let compiled = thread::scope(|scope| {
            let compiled = thread::Builder::new().stack_size(COMPILER_STACK).spawn_scoped(scope, compile)?.join();
            compiled.unwrap_or_else(|_| Err(anyhow!("the compiler failed on it")))
        });
        compiled.context("the schema cannot be used")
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
