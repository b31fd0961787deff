//! The tokens that may come next: those that the grammar allows and that break none of the scanner's rules.

use super::{Grammar, scanner::Scanner};
use anyhow::{Error, Result, anyhow};
use llguidance::{
    Matcher,
    toktrie::{SimpleVob, TokEnv, TokTrie},
};
use std::{collections::HashMap, sync::Arc};

/// The most continuations that the grammar is asked about for one mask. Every other request waits meanwhile.
const MAX_PROBES: usize = 4096;

pub struct Vocabulary {
    pub tokens: TokEnv,
    pub end_tokens: Vec<u32>,
    /// The few tokens that the scanner has to try at every step.
    pub scanned: Vec<u32>,
}

impl Vocabulary {
    fn trie(&self) -> &TokTrie {
        self.tokens.tok_trie()
    }
}

/// Follows one text through its grammar.
#[derive(Clone)]
pub struct Guide {
    matcher: Matcher,
    /// `None` if the text is not JSON.
    scanner: Option<Scanner>,
    vocabulary: Arc<Vocabulary>,
    /// Whether the grammar has a schema for the answer's text.
    has_schema: bool,
    /// Whether the schema has `patternProperties`. Only then can the start of a key have no ending but an earlier key.
    has_key_patterns: bool,
    /// Whether an end token may end a text that is complete but could go on, as a bare number can.
    ends_at_eos: bool,
}

impl Guide {
    pub(super) fn new(matcher: Matcher, vocabulary: Arc<Vocabulary>, grammar: &Grammar, has_key_patterns: bool) -> Self {
        let scanner = grammar.is_json().then(|| Scanner::new(!grammar.tools().is_empty()));
        Self { matcher, scanner, vocabulary, has_schema: grammar.schema.is_some(), has_key_patterns, ends_at_eos: true }
    }

    /// Copies the guide for one request.
    pub fn fork(&self, ends_at_eos: bool) -> Self {
        Self { matcher: self.matcher.deep_clone(), ends_at_eos, ..self.clone() }
    }

    pub fn has_schema(&self) -> bool {
        self.has_schema
    }

    /// A copy that has also taken `text`, if the grammar allows that.
    pub fn after(&self, text: &[u8]) -> Option<Self> {
        let (mut guide, tokens) = (self.clone(), self.vocabulary.trie().greedy_tokenize(text));
        let is_allowed = guide.matcher.try_consume_tokens(&tokens).is_ok_and(|count| count == tokens.len());
        (is_allowed && guide.scanner.as_mut().is_none_or(|scanner| scanner.push(text))).then_some(guide)
    }

    /// A bit for each token that may come next, or `None` if the text is complete.
    pub fn mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        let mut allowed = self.matcher.compute_mask_or_eos().map_err(dead_end)?;
        let end = self.vocabulary.trie().eos_token();
        let may_end = allowed.is_allowed(end);
        allowed.disallow_token(end);
        self.apply_rules(&mut allowed, may_end);
        if allowed.is_zero() {
            return if may_end { Ok(None) } else { Err(dead_end(anyhow!("it could only repeat a key"))) };
        }
        self.vocabulary.end_tokens.iter().for_each(|&id| allowed.set(id as usize, may_end && self.ends_at_eos));
        Ok(Some(allowed.as_slice()[..(end as usize).div_ceil(32)].into()))
    }

    /// Takes a token of text that the mask allowed.
    pub fn push(&mut self, token: u32) -> Result<()> {
        if let Some(scanner) = &mut self.scanner {
            scanner.push(self.vocabulary.trie().token(token));
        }
        self.matcher.consume_token(token).map_err(dead_end)
    }

    fn apply_rules(&mut self, allowed: &mut SimpleVob, may_end: bool) {
        let Self { matcher, scanner: Some(scanner), vocabulary, has_key_patterns, .. } = self else { return };
        let (mut probe, mut verdicts) = (Probe { matcher, vocabulary, path: Vec::new(), left: MAX_PROBES }, HashMap::new());
        let by_grammar = scanner.is_in_number().then(|| allowed.clone());
        let all =
            (scanner.is_in_key_escape() || *has_key_patterns && scanner.may_repeat_key().is_some()).then(|| allowed.to_list());
        for &token in all.as_ref().unwrap_or(&vocabulary.scanned) {
            let mut can_continue = |scanner: &mut Scanner| {
                let Some((object, key)) = scanner.may_repeat_key().filter(|_| *has_key_patterns) else { return true };
                // If the probes run out, the token stays allowed.
                let verdict = verdicts.entry((object, key.to_vec()));
                *verdict.or_insert_with(|| probe.after(token, |probe| probe.finds_new_key(scanner)) || probe.left == 0)
            };
            if allowed.is_allowed(token) && !scanner.trial(vocabulary.trie().token(token), &mut can_continue) {
                allowed.disallow_token(token);
            }
        }
        // A number that has reached its digit limit, but does not fit the schema yet, gets the fewest digits that make it fit.
        if let Some(by_grammar) = by_grammar.filter(|_| allowed.is_zero() && !may_end) {
            match (0..MAX_PROBES.ilog10() + 1).find_map(|more| probe.digit_that_ends_number(more)) {
                Some(digit) => allowed.allow_token(digit),
                None => *allowed = by_grammar,
            }
        }
    }
}

/// Looks ahead in the grammar, byte by byte.
struct Probe<'a> {
    matcher: &'a mut Matcher,
    vocabulary: &'a Vocabulary,
    /// The tokens that are being tried after the text so far.
    path: Vec<u32>,
    left: usize,
}

impl Probe<'_> {
    /// Whether the grammar allows `token` next, and `check` holds after it.
    fn after(&mut self, token: u32, check: impl FnOnce(&mut Self) -> bool) -> bool {
        self.path.push(token);
        self.left = self.left.saturating_sub(1);
        let allowed = self.left > 0 && self.matcher.validate_tokens(&self.path).is_ok_and(|count| count == self.path.len());
        let passed = allowed && check(self);
        self.path.pop();
        passed
    }

    fn finds_new_key(&mut self, scanner: &mut Scanner) -> bool {
        let Some((_, key)) = scanner.may_repeat_key() else { return true };
        let trie = self.vocabulary.trie();
        // Blanks before the key would only lengthen the search, but the marks around a call's arguments have one that must come.
        let mut bytes = match key {
            [_, ..] => b' '..=u8::MAX,
            [] if trie.token_id(b"\"").is_some_and(|quote| self.after(quote, |_| true)) => b'"'..=b'"',
            [] => b' '..=b' ',
        };
        bytes.any(|byte| {
            let leads_on = |token| scanner.trial(&[byte], |scanner| self.after(token, |probe| probe.finds_new_key(scanner)));
            trie.token_id(&[byte]).is_some_and(leads_on)
        })
    }

    /// Finds a digit after which `more` other digits can complete the number.
    fn digit_that_ends_number(&mut self, more: u32) -> Option<u32> {
        let trie = self.vocabulary.trie();
        let ends = [b",", b"]", b"}"].map(|end| trie.token_id(end)).into_iter().flatten().chain([trie.eos_token()]);
        (b'0'..=b'9').filter_map(|digit| trie.token_id(&[digit])).find(|&digit| {
            self.after(digit, |probe| match more.checked_sub(1) {
                Some(more) => probe.digit_that_ends_number(more).is_some(),
                None => ends.clone().any(|end| probe.after(end, |_| true)),
            })
        })
    }
}

fn dead_end(error: Error) -> Error {
    reword(error).context("no token can continue the text within its schema")
}

/// Rewords an error of llguidance, without its traces and its advice on settings that only it has.
pub fn reword(error: Error) -> Error {
    let message = error.to_string();
    // A bad pattern's cause comes last, under a drawing of where it is.
    if let Some(cause) =
        message.strip_prefix("regex parse error:").and_then(|rest| rest.rsplit_once("\nerror: ")?.1.lines().next())
    {
        return anyhow!("in a pattern, {cause}");
    }
    let cause = message.lines().next().unwrap_or_default();
    let cause = cause.split_once("failed to compile JSON schema: ").map_or(cause, |(_, cause)| cause);
    anyhow!("{}", cause.split(". Enable").next().unwrap_or(cause).replace("Unimplemented keys", "unsupported keywords"))
}
