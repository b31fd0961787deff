//! Log-probabilities, in the shapes of the two endpoints.

use super::api_request::Endpoint;
use crate::{Output, graph::Choice, text::Tokenizer};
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
        token_logprobs: Vec<f32>,
        top_logprobs: Vec<BTreeMap<String, f32>>,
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
            Endpoint::Completions => Self::Completions {
                tokens: Vec::new(),
                token_logprobs: Vec::new(),
                top_logprobs: Vec::new(),
                text_offset: Vec::new(),
            },
        }
    }

    /// Adds the token that follows `position`, and advances `position` past it.
    pub fn push(&mut self, output: &Output, position: &mut Position, tokenizer: &Tokenizer) {
        let Position { previous, characters } = *position;
        let spell = |&Choice { token, logprob }: &Choice| {
            let bytes = tokenizer.spell(previous, token);
            // Part of a character is written as OpenAI does.
            let token = str::from_utf8(&bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), str::to_owned);
            Token { token, logprob: logprob.max(IMPOSSIBLE), bytes }
        };
        let (chosen, top) = (spell(&Choice { token: output.token, logprob: output.logprob }), output.top.iter().map(spell));
        let begun = chosen.bytes.iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
        *position = Position { previous: Some(output.token), characters: characters + begun };
        match self {
            Self::Chat { content, .. } => content.push(Picked { chosen, top_logprobs: top.collect() }),
            Self::Completions { tokens, token_logprobs, top_logprobs, text_offset } => {
                tokens.push(chosen.token.clone());
                token_logprobs.push(chosen.logprob);
                // Of tokens that are spelled alike, the chosen one wins, and then the likeliest.
                top_logprobs.push(top.rev().chain(iter::once(chosen)).map(|each| (each.token, each.logprob)).collect());
                text_offset.push(characters);
            }
        }
    }
}
