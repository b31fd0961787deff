//! Structured output: llguidance compiles schemas and tools to a grammar, which gives a mask over the vocabulary for each token.

mod arguments;
mod cycles;
mod grammar;
mod guide;
mod keywords;
mod lark;
mod limits;
mod scanner;
#[cfg(test)]
mod tests;

pub use grammar::Grammar;
pub use guide::Guide;

use crate::text::Tokenizer;
use anyhow::{Context, Result, anyhow};
use guide::{Vocabulary, reword};
use llguidance::{
    Matcher, ParserFactory,
    api::GrammarInit,
    toktrie::{ApproximateTokEnv, TokRxInfo, TokTrie},
};
use scanner::Scanner;
use serde_json::{Value, json};
use std::{sync::Arc, thread};

/// llguidance recurses along every `$ref`, so only the schema's size bounds its depth. Untouched stack costs no memory.
const COMPILER_STACK: usize = 4096 * limits::MAX_BYTES;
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
    pub fn compile(&self, grammar: &Grammar, is_wanted: impl Fn() -> bool + Sync) -> Result<Guide> {
        let has_key_patterns = grammar.key()?.contains("\"patternProperties\"");
        let build = |grammar: &Grammar| self.build(grammar, has_key_patterns, &is_wanted);
        let compile = || {
            let whole = build(grammar);
            if whole.is_ok() || grammar.tools().is_empty() {
                return whole.context("the schema cannot be used");
            }
            // Agents bring tools from many hands, so a tool that is not strict loses what does not compile: at worst, all.
            let mut tools = grammar.tools().to_vec();
            for tool in tools.chunks_mut(1) {
                let mut built = build(&grammar.of_tools(tool));
                for loosen in [keywords::loosen, |schema: &mut Value| *schema = json!({"type": "object"})] {
                    if built.is_err() && !tool[0].strict {
                        loosen(&mut tool[0].parameters);
                        built = build(&grammar.of_tools(tool));
                    }
                }
                built.with_context(|| format!("the tool `{}` cannot be used", tool[0].name))?;
            }
            build(&Grammar { schema: grammar.schema.clone(), ..grammar.of_tools(&tools) }).context("the schemas cannot be used")
        };
        thread::scope(|scope| {
            let compiled = thread::Builder::new().stack_size(COMPILER_STACK).spawn_scoped(scope, compile)?.join();
            compiled.unwrap_or_else(|_| Err(anyhow!("the schema cannot be used: the compiler failed on it")))
        })
    }

    fn build(&self, grammar: &Grammar, has_key_patterns: bool, is_wanted: impl Fn() -> bool) -> Result<Guide> {
        let go_on = || is_wanted().then_some(()).context("it is no longer wanted");
        go_on()?;
        let written = grammar.write()?;
        go_on()?;
        let (tokens, limits) = (self.vocabulary.tokens.clone(), self.factory.limits().clone());
        let (rules, lexer) = GrammarInit::Serialized(written).to_internal(Some(tokens), limits).map_err(reword)?;
        go_on()?;
        let parser = self.factory.create_parser_from_init_default(GrammarInit::Internal(rules, lexer)).map_err(reword)?;
        go_on()?;
        let mut guide = Guide::new(Matcher::new(Ok(parser)), self.vocabulary.clone(), grammar, has_key_patterns);
        guide.mask()?.context("it allows no text")?;
        Ok(guide)
    }
}
