//! llama2.c's `tokenizer.bin`: SentencePiece's pieces with their scores.

use super::{Tokenizer, Vocabulary, byte_piece, chat::Chat};
use anyhow::{Context, Result, ensure};
use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
    ops::Range,
    sync::Arc,
};

pub(super) const BOS: u32 = 1;
pub(super) const EOS: u32 = 2;
/// The id of byte 0. The pieces that text can merge into follow the bytes.
const FIRST_BYTE: u32 = 3;
const FIRST_PIECE: usize = FIRST_BYTE as usize + 256;
/// Distinct words whose ids are remembered while one text is encoded.
const REMEMBERED_WORDS: usize = 1 << 18;

struct Pieces {
    /// What each id decodes to.
    bytes: Vec<Box<[u8]>>,
    by_text: HashMap<Box<[u8]>, Piece>,
    /// Whether any piece has this pair of bytes side by side. No merge crosses any other pair.
    joins: Vec<bool>,
}

#[derive(Clone, Copy)]
struct Piece {
    id: u32,
    /// Orders as the score does.
    rank: i32,
}

pub(super) fn read(file: &[u8]) -> Result<Tokenizer> {
    let mut pieces = Pieces { bytes: Vec::new(), by_text: HashMap::new(), joins: vec![false; 1 << 16] };
    let mut rest = &file[size_of::<u32>()..];
    while !rest.is_empty() {
        let id = pieces.bytes.len();
        let (score, text) = take_piece(&mut rest).with_context(|| format!("not a tokenizer, or truncated at token {id}"))?;
        if (FIRST_BYTE as usize..FIRST_PIECE).contains(&id) {
            let byte = (id - FIRST_BYTE as usize) as u8;
            let named = str::from_utf8(text).ok().and_then(byte_piece);
            ensure!(named == Some(byte), "not a llama2.c tokenizer: token {id} should be <0x{byte:02X}>");
            pieces.bytes.push([byte].into());
            continue;
        }
        if id >= FIRST_PIECE {
            let bits = (score + 0.0).to_bits().cast_signed();
            let rank = if bits < 0 { bits ^ i32::MAX } else { bits };
            pieces.by_text.entry(text.into()).or_insert(Piece { id: id as u32, rank });
            text.windows(2).for_each(|pair| pieces.joins[pair_index(pair)] = true);
        }
        pieces.bytes.push(text.into());
    }
    ensure!(pieces.bytes.len() >= FIRST_PIECE, "not a tokenizer, or truncated at token {}", pieces.bytes.len());
    Ok(Tokenizer { vocabulary: Arc::new(pieces), bos: Some(BOS), prefix: [BOS].into(), chat: Some(Arc::new(Chat::Llama2)) })
}

fn take_piece<'a>(rest: &mut &'a [u8]) -> Option<(f32, &'a [u8])> {
    let score = f32::from_le_bytes(*rest.split_off(..4)?.first_chunk()?);
    let length = u32::from_le_bytes(*rest.split_off(..4)?.first_chunk()?);
    Some((score, rest.split_off(..length as usize)?))
}

fn pair_index(pair: &[u8]) -> usize {
    usize::from(pair[0]) << 8 | usize::from(pair[1])
}

impl Pieces {
    /// Starts from characters, and keeps joining the neighbours that make the best piece, the leftmost on a tie.
    fn merge(&self, word: &str, ids: &mut Vec<u32>) {
        let find = |part: Range<usize>| self.by_text.get(&word.as_bytes()[part]);
        // The part that starts at byte i ends at `ends[i]`, which is 0 where none starts; `starts` is the reverse.
        let (mut ends, mut starts) = (vec![0; word.len() + 1], vec![0; word.len() + 1]);
        for (start, character) in word.char_indices() {
            ends[start] = start + character.len_utf8();
            starts[ends[start]] = start;
        }
        let candidate = |start: usize, middle: usize, end: usize| {
            // A character with no piece of its own stays bytes.
            let joined = (start < middle && middle < end).then(|| find(start..end))??;
            find(start..middle).and(find(middle..end)).map(|_| (joined.rank, Reverse(start), middle, end))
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
                None => ids.extend(word[start..end].bytes().map(|byte| FIRST_BYTE + u32::from(byte))),
            }
        }
    }
}

impl Vocabulary for Pieces {
    fn encode(&self, text: &str, _: bool, ids: &mut Vec<u32>) -> Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        let text = format!(" {text}");
        let is_gap = |&at: &usize| text.is_char_boundary(at) && !self.joins[pair_index(&text.as_bytes()[at - 1..])];
        let (mut seen, mut start) = (HashMap::<&str, Range<usize>>::new(), 0);
        for end in (1..text.len()).filter(is_gap).chain([text.len()]) {
            let (word, first) = (&text[start..end], ids.len());
            start = end;
            if let Some(earlier) = seen.get(word) {
                ids.extend_from_within(earlier.clone());
                continue;
            }
            self.merge(word, ids);
            if seen.len() < REMEMBERED_WORDS {
                seen.insert(word, first..ids.len());
            }
        }
        Ok(())
    }

    fn decode(&self, previous: Option<u32>, id: u32, bytes: &mut Vec<u8>) {
        let piece = self.bytes.get(id as usize).map_or(&[][..], |piece| piece);
        // The space that `encode` put first is no part of the text.
        bytes.extend(piece.strip_prefix(b" ").filter(|_| previous.is_none_or(|id| id == BOS)).unwrap_or(piece));
    }

    fn check(&self, vocab: usize) -> Result<()> {
        ensure!(self.bytes.len() == vocab, "it has {} tokens, and the model has {vocab}", self.bytes.len());
        Ok(())
    }
}
