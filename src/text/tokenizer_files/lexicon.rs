//! A tokenizer apart from any format. It has what GGUF has, which every other format can be made from.

use super::Split;
use anyhow::{Result, ensure};
use std::{
    collections::{BTreeSet, HashMap},
    sync::LazyLock,
};

/// The longest token that merges are worked out for.
const MAX_TOKEN_BYTES: usize = 1024;

pub const BYTE_TEMPLATE: &str = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:";

/// A vocabulary, the way that text is cut into it, and its conventions for prompts and chat.
#[derive(Clone, Debug, PartialEq)]
pub struct Lexicon {
    /// The tokens by id, spelled as `method` spells them.
    pub tokens: Vec<(String, Kind)>,
    pub method: Method,
    pub stripping: Stripping,
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    pub add_bos: bool,
    pub template: Option<String>,
}

/// The values are GGUF's token types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Normal = 1,
    Unknown = 2,
    /// A special token: plain text, matched whole.
    Control = 3,
    /// Matched whole as a special token is, but a chat message may hold it.
    Added = 4,
    /// Pads the vocabulary.
    Unused = 5,
    /// Such as `<0x0A>`.
    Byte = 6,
}

impl Kind {
    /// Whether such a token is matched in a text before the rest is cut up.
    pub fn is_whole(self) -> bool {
        matches!(self, Self::Unknown | Self::Control | Self::Added)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Method {
    /// GPT-2's byte-level BPE: tokens spell each byte as a printable character. Merges are `left right`, best first.
    Merges { merges: Vec<String>, split: Split },
    /// SentencePiece's BPE: tokens spell a space as `▁`, and neighbours join into the token with the best score.
    Scores { scores: Vec<f32>, prefix: SpacePrefix },
    /// Gemma's BPE: SentencePiece's spelling with no space before a text, and merges as `left right`, best first.
    Ranks { merges: Vec<String> },
}

/// Which of the stretches of text between added tokens get a space before them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpacePrefix {
    Never,
    /// Every one, as in SentencePiece and llama.cpp.
    Always,
    /// The stretches that do not start with a space: `Metaspace` with the scheme `always`.
    UnlessPresent,
    /// As `UnlessPresent`, but only for the stretch that starts the text: `Metaspace` with the scheme `first`.
    FirstOnly,
}

impl SpacePrefix {
    /// Each `prepend_scheme` of `Metaspace`, with the rule that it stands for.
    pub const SCHEMES: [(&str, Self); 2] = [("always", Self::UnlessPresent), ("first", Self::FirstOnly)];

    pub fn scheme(self) -> Option<&'static str> {
        Self::SCHEMES.iter().find(|known| known.1 == self).map(|known| known.0)
    }

    pub fn of_scheme(name: &str) -> Option<Self> {
        Self::SCHEMES.iter().find(|known| known.0 == name).map(|known| known.1)
    }
}

/// The ids of the added tokens that take the whitespace before them, and of those that take the whitespace after them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stripping {
    pub left: BTreeSet<u32>,
    pub right: BTreeSet<u32>,
}

impl Lexicon {
    /// Each byte is its own id.
    pub fn bytes() -> Self {
        Self {
            tokens: (0..=u8::MAX).map(|byte| (spell(&[byte]), Kind::Normal)).collect(),
            method: Method::Merges { merges: Vec::new(), split: Split::Gpt2 },
            stripping: Stripping::default(),
            bos: None,
            eos: None,
            add_bos: false,
            template: Some(BYTE_TEMPLATE.into()),
        }
    }

    /// Padded or cut to a model's vocabulary.
    pub fn resized(mut self, vocab: usize) -> Self {
        self.tokens.truncate(vocab);
        self.tokens.extend((self.tokens.len()..vocab).map(padding));
        if let Method::Scores { scores, .. } = &mut self.method {
            scores.resize(vocab, f32::MIN);
        }
        self
    }

    pub fn text(&self, id: Option<u32>) -> Option<&str> {
        Some(&self.tokens.get(id? as usize)?.0)
    }
}

pub fn padding(id: usize) -> (String, Kind) {
    (format!("[PAD{id}]"), Kind::Unused)
}

/// The byte that a piece such as `<0x0A>` stands for.
pub fn byte_piece(piece: &str) -> Option<u8> {
    let digits = piece.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// Every pair of normal tokens that joins into a third, ordered by that one's falling `score`.
pub fn merges_by_score(tokens: &[(String, Kind)], score: impl Fn(usize) -> f32) -> Result<Vec<[&str; 2]>> {
    let normal = || tokens.iter().enumerate().filter(|(_, token)| token.1 == Kind::Normal).map(|(id, token)| (&*token.0, id));
    let ids: HashMap<_, _> = normal().collect();
    let mut merges = Vec::new();
    for (token, id) in normal() {
        ensure!(token.len() <= MAX_TOKEN_BYTES, "token {id} is longer than the limit of {MAX_TOKEN_BYTES} bytes");
        // Tokens grow from the left when their scores tie, so the longer left part comes first.
        for (left, right) in token.char_indices().rev().map(|(at, _)| token.split_at(at)) {
            if !left.is_empty() && ids.contains_key(left) && ids.contains_key(right) {
                merges.push((score(id), [left, right]));
            }
        }
    }
    merges.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1[0].len().cmp(&a.1[0].len())));
    Ok(merges.into_iter().map(|merge| merge.1).collect())
}

/// The reverse of [`merges_by_score`]: a token's score falls with its best merge's place in the list.
pub fn scores_by_merge(tokens: &[(String, Kind)], merges: &[String]) -> Vec<f32> {
    let ids: HashMap<&str, usize> = tokens.iter().zip(0..).map(|(token, id)| (token.0.as_str(), id)).collect();
    let mut scores = vec![0.0; tokens.len()];
    for (rank, merge) in merges.iter().enumerate().rev() {
        ids.get(merge.replacen(' ', "", 1).as_str()).inspect(|&&id| scores[id] = -(rank as f32));
    }
    scores
}

fn unprintable() -> impl Iterator<Item = u8> {
    (0..=b' ').chain(0x7f..=0xa0).chain([0xad])
}

/// Printable bytes stand for themselves, and the other 68 are the characters from U+0100 in order.
pub fn spell(bytes: &[u8]) -> String {
    static CHARACTERS: LazyLock<[char; 256]> = LazyLock::new(|| {
        let mut characters = std::array::from_fn(|byte| char::from(byte as u8));
        unprintable().zip('\u{100}'..).for_each(|(byte, character)| characters[usize::from(byte)] = character);
        characters
    });
    bytes.iter().map(|&byte| CHARACTERS[usize::from(byte)]).collect()
}

/// The reverse of [`spell`].
pub fn spelled_byte(character: char) -> Option<u8> {
    u8::try_from(character).ok().or_else(|| unprintable().nth(character as usize - 0x100))
}
