//! Log-probabilities, in the shapes of the two endpoints.

use crate::{Output, graph::Choice, serve::api_request::Endpoint, text::Tokenizer};
use serde::Serialize;
use std::{collections::BTreeMap, iter};

/// OpenAI's stand-in for the logarithm of zero, which JSON cannot hold.
const IMPOSSIBLE: f32 = -9999.0;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Logprobs {
    Chat {
        content: Vec<Picked>,
        refusal: (),
    },
    Completions {
        tokens: Vec<String>,
        /// The first token of a prompt has none.
        token_logprobs: Vec<Option<f32>>,
        top_logprobs: Vec<Option<BTreeMap<String, f32>>>,
        text_offset: Vec<usize>,
    },
}

#[derive(Serialize)]
pub struct Picked {
    #[serde(flatten)]
    chosen: Token,
    top_logprobs: Vec<Token>,
}

#[derive(Serialize)]
struct Token {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
}

/// The end of a choice's text so far: its last token, and its length in characters.
#[derive(Clone, Copy)]
pub struct Position {
    pub previous: Option<u32>,
    pub characters: usize,
}

impl Logprobs {
    pub fn new(endpoint: Endpoint) -> Self {
        match endpoint {
            Endpoint::Chat => Self::Chat { content: Vec::new(), refusal: () },
            _ => Self::Completions {
                tokens: Vec::new(),
                token_logprobs: Vec::new(),
                top_logprobs: Vec::new(),
                text_offset: Vec::new(),
            },
        }
    }

    /// Adds the first token of a prompt whose text is `text`, and returns the position after it.
    pub fn push_first(&mut self, token: u32, text: &str, tokenizer: &Tokenizer) -> Position {
        let bytes = tokenizer.spell(None, token);
        if let Self::Completions { tokens, token_logprobs, top_logprobs, text_offset } = self {
            tokens.push(token_text(&bytes));
            token_logprobs.push(None);
            top_logprobs.push(None);
            text_offset.push(0);
        }
        // A BOS that the tokenizer added is not in the text.
        Position { previous: Some(token), characters: if text.as_bytes().starts_with(&bytes) { begun(&bytes) } else { 0 } }
    }

    /// Adds the token that follows `position`, and advances `position` past it.
    pub fn push(&mut self, output: &Output, position: &mut Position, tokenizer: &Tokenizer) {
        let Position { previous, characters } = *position;
        let spell = |&Choice { token, logprob }: &Choice| {
            let bytes = tokenizer.spell(previous, token);
            Token { token: token_text(&bytes), logprob: logprob.max(IMPOSSIBLE), bytes }
        };
        let (chosen, top) = (spell(&Choice { token: output.token, logprob: output.logprob }), output.top.iter().map(spell));
        *position = Position { previous: Some(output.token), characters: characters + begun(&chosen.bytes) };
        match self {
            Self::Chat { content, .. } => content.push(Picked { chosen, top_logprobs: top.collect() }),
            Self::Completions { tokens, token_logprobs, top_logprobs, text_offset } => {
                tokens.push(chosen.token.clone());
                token_logprobs.push(Some(chosen.logprob));
                // Of tokens that are spelled alike, the chosen one wins, and then the likeliest.
                top_logprobs.push(Some(top.rev().chain(iter::once(chosen)).map(|each| (each.token, each.logprob)).collect()));
                text_offset.push(characters);
            }
        }
    }
}

/// Part of a character is written as OpenAI does.
fn token_text(bytes: &[u8]) -> String {
    str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), str::to_owned)
}

/// The number of characters that begin in `bytes`.
fn begun(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte & 0xc0 != 0x80).count()
}
