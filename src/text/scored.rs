//! SentencePiece's way, as llama2.c and GGUF have it: neighbours join into the piece with the best score.

use super::{
    Tokenizer, Vocabulary,
    chat::Chat,
    tokenizer_files::{Kind, Lexicon, SpacePrefix, Stripping, byte_piece, llama2c},
};
use aho_corasick::{AhoCorasick, MatchKind};
use anyhow::{Context, Result, ensure};
use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
    ops::Range,
    sync::Arc,
};

/// Distinct words whose ids are remembered while one text is encoded.
const MAX_CACHED_WORDS: usize = 1 << 18;

struct Pieces {
    /// The bytes that each id decodes to.
    bytes: Vec<Box<[u8]>>,
    by_text: HashMap<Box<[u8]>, Piece>,
    /// Whether any piece has this pair of bytes side by side. No merge crosses any other pair.
    joins: Vec<bool>,
    /// The id that spells each byte, or else the unknown token.
    byte_ids: [Option<u32>; 256],
    /// The tokens that are matched whole, which an Aho-Corasick automaton finds. llama2.c has none.
    whole: Vec<(u32, Kind)>,
    finder: AhoCorasick,
    stripping: Stripping,
    specials: Vec<u32>,
    prefix: SpacePrefix,
    bos: Option<u32>,
    is_llama2c: bool,
}

#[derive(Clone, Copy)]
struct Piece {
    id: u32,
    /// An integer that sorts as the score does.
    rank: i32,
}

pub(super) fn tokenizer(lexicon: &Lexicon, scores: &[f32], prefix: SpacePrefix, is_llama2c: bool) -> Result<Tokenizer> {
    let tokens = || (0u32..).zip(&lexicon.tokens);
    let whole = || tokens().filter(|(_, (text, kind))| !is_llama2c && kind.is_whole() && !text.is_empty());
    let mut pieces = Pieces {
        bytes: Vec::new(),
        by_text: HashMap::new(),
        joins: vec![false; 1 << 16],
        byte_ids: [tokens().find(|(_, token)| token.1 == Kind::Unknown).map(|(id, _)| id); 256],
        whole: whole().map(|(id, token)| (id, token.1)).collect(),
        finder: AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(whole().map(|(_, token)| &token.0))?,
        stripping: lexicon.stripping.clone(),
        specials: tokens().filter(|(_, (_, kind))| kind.is_whole() && *kind != Kind::Added).map(|(id, _)| id).collect(),
        prefix,
        bos: lexicon.bos,
        is_llama2c,
    };
    for ((id, (text, kind)), score) in tokens().zip(scores) {
        let bytes: Box<[u8]> = match (kind, byte_piece(text)) {
            (Kind::Byte, Some(byte)) => {
                pieces.byte_ids[usize::from(byte)] = Some(id);
                [byte].into()
            }
            (Kind::Unused, _) => [].into(),
            _ if is_llama2c => llama2c::stored(text, id as usize).into_bytes().into(),
            (Kind::Normal, _) => text.replace('▁', " ").into_bytes().into(),
            _ => text.as_bytes().into(),
        };
        if *kind == Kind::Normal {
            let bits = (score + 0.0).to_bits().cast_signed();
            let rank = if bits < 0 { bits ^ i32::MAX } else { bits };
            pieces.by_text.entry(bytes.clone()).or_insert(Piece { id, rank });
            bytes.windows(2).for_each(|pair| pieces.joins[pair_index(pair)] = true);
        }
        pieces.bytes.push(bytes);
    }
    let tokenizer = Tokenizer::of(pieces, whole().map(|(id, token)| (id, token.0.clone())).collect(), lexicon.conventions());
    Ok(Tokenizer {
        bos: lexicon.bos,
        eos: lexicon.eos,
        prefix: lexicon.bos.filter(|_| lexicon.add_bos).into_iter().collect(),
        chat: if is_llama2c { Some(Arc::new(Chat::Llama2)) } else { tokenizer.chat },
        ..tokenizer
    })
}

fn pair_index(pair: &[u8]) -> usize {
    usize::from(pair[0]) << 8 | usize::from(pair[1])
}

impl Pieces {
    /// Starts from characters, and keeps joining the neighbours that make the best piece, the leftmost on a tie.
    fn merge(&self, word: &str, ids: &mut Vec<u32>) -> Result<()> {
        let find = |part: Range<usize>| self.by_text.get(&word.as_bytes()[part]);
        // The part that starts at byte i ends at `ends[i]`, which is 0 where none starts; `starts` is the reverse.
        let (mut ends, mut starts) = (vec![0; word.len() + 1], vec![0; word.len() + 1]);
        // A character with no piece of its own stays bytes.
        let mut is_piece = vec![false; word.len() + 1];
        for (start, character) in word.char_indices() {
            ends[start] = start + character.len_utf8();
            starts[ends[start]] = start;
            is_piece[start] = find(start..ends[start]).is_some();
        }
        let candidate = |start: usize, middle: usize, end: usize| {
            let joined = (start < middle && is_piece[start] && is_piece[middle]).then(|| find(start..end))??;
            Some((joined.rank, Reverse(start), middle, end))
        };
        let pairs = word.char_indices().filter_map(|(start, _)| candidate(start, ends[start], ends[ends[start]]));
        let mut queue: BinaryHeap<_> = pairs.collect();
        while let Some((_, Reverse(start), middle, end)) = queue.pop() {
            if ends[start] == middle && ends[middle] == end {
                (ends[start], ends[middle], starts[end]) = (end, 0, start);
                queue.extend(candidate(starts[start], start, end));
                queue.extend(candidate(start, end, ends[end]));
            }
        }
        for (start, &end) in ends.iter().enumerate().filter(|&(_, &end)| end > 0) {
            match find(start..end) {
                Some(piece) => ids.push(piece.id),
                None => {
                    for byte in word[start..end].bytes() {
                        ids.push(
                            self.byte_ids[usize::from(byte)]
                                .with_context(|| format!("no token spells {:?}", &word[start..end]))?,
                        );
                    }
                }
            }
        }
        Ok(())
    }

    /// Encodes a text that holds no special token.
    fn encode_plain(&self, text: &str, is_first: bool, ids: &mut Vec<u32>) -> Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        let adds_space = match self.prefix {
            SpacePrefix::Never => false,
            SpacePrefix::Always => true,
            SpacePrefix::UnlessPresent => !text.starts_with([' ', '▁']),
            SpacePrefix::FirstOnly => is_first && !text.starts_with([' ', '▁']),
        };
        let text = format!("{}{text}", if adds_space { " " } else { "" });
        // SentencePiece cannot tell its own mark from a space. llama2.c can.
        let text = if self.is_llama2c { text } else { text.replace('▁', " ") };
        let is_gap = |&at: &usize| text.is_char_boundary(at) && !self.joins[pair_index(&text.as_bytes()[at - 1..])];
        let (mut seen, mut start) = (HashMap::<&str, Range<usize>>::new(), 0);
        for end in (1..text.len()).filter(is_gap).chain([text.len()]) {
            let (word, first) = (&text[start..end], ids.len());
            start = end;
            if let Some(earlier) = seen.get(word) {
                ids.extend_from_within(earlier.clone());
                continue;
            }
            self.merge(word, ids)?;
            if seen.len() < MAX_CACHED_WORDS {
                seen.insert(word, first..ids.len());
            }
        }
        Ok(())
    }
}

impl Vocabulary for Pieces {
    fn encode_whole(&self, text: &str, plain: bool, ids: &mut Vec<u32>) -> Result<()> {
        let mut done = 0;
        for found in self.finder.find_iter(text) {
            let (id, kind) = self.whole[found.pattern()];
            // A token of whitespace may lie in what the one before it has stripped.
            if (!plain || kind == Kind::Added) && found.start() >= done {
                let (before, after) = (&text[done..found.start()], &text[found.end()..]);
                self.encode_plain(if self.stripping.left.contains(&id) { before.trim_end() } else { before }, done == 0, ids)?;
                ids.push(id);
                done = text.len() - if self.stripping.right.contains(&id) { after.trim_start() } else { after }.len();
            }
        }
        self.encode_plain(&text[done..], done == 0, ids)
    }

    fn decode(&self, previous: Option<u32>, id: u32, bytes: &mut Vec<u8>) {
        let piece = self.bytes.get(id as usize).map_or(&[][..], |piece| piece);
        // The space that `encode` put first is no part of the text.
        let had_space = match self.prefix {
            SpacePrefix::Never => false,
            SpacePrefix::Always => previous.is_none() || previous == self.bos,
            SpacePrefix::UnlessPresent | SpacePrefix::FirstOnly => previous.is_none(),
        };
        bytes.extend(piece.strip_prefix(b" ").filter(|_| had_space).unwrap_or(piece));
    }

    fn size(&self) -> usize {
        self.bytes.len()
    }

    fn specials(&self) -> Vec<u32> {
        self.specials.clone()
    }

    fn check(&self, vocab: usize) -> Result<()> {
        ensure!(self.bytes.len() == vocab, "it has {} tokens, and the model has {vocab}", self.bytes.len());
        Ok(())
    }
}
