//! Trains a byte-level BPE tokenizer of GPT-2's kind, with the ids and merges that the `tokenizers` library's trainer gives.

use crate::text::tokenizer_files::{Kind, Lexicon, Method, Split};
use anyhow::{Error, Result};
use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
};
use tokenizers::{
    SplitDelimiterBehavior,
    pipeline::{PreTokenize, PreTokenizerScratch},
    pre_tokenizers::{self, SplitPattern},
};

const END_OF_TEXT: &str = "<|endoftext|>";
const GPT2_WORDS: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
/// Bytes of a word that count. Each merge that touches a word goes through all of it.
const MAX_WORD: usize = 256;
/// Different words that are kept. When there are more, the rarer half goes.
const MAX_WORDS: usize = 1 << 21;

type Pair = [u32; 2];

/// How often each word occurs. No merge crosses from one word to the next.
pub struct WordCounts {
    split: pre_tokenizers::Split,
    scratch: PreTokenizerScratch,
    counts: HashMap<Box<[u8]>, i64>,
}

impl WordCounts {
    pub fn new() -> Result<Self> {
        let split = pre_tokenizers::Split::new(SplitPattern::Regex(GPT2_WORDS.into()), SplitDelimiterBehavior::Isolated, false);
        Ok(Self { split: split.map_err(Error::from_boxed)?, scratch: Default::default(), counts: HashMap::new() })
    }

    pub fn add(&mut self, text: &str) -> Result<()> {
        for text in text.split(END_OF_TEXT).filter(|text| !text.is_empty()) {
            let mut spans = Vec::new();
            self.split.pre_tokenize(text, &mut self.scratch, &mut spans).map_err(Error::from_boxed)?;
            for word in spans.iter().map(|span| &text.as_bytes()[span.start as usize..span.end as usize]) {
                let word = &word[..word.len().min(MAX_WORD)];
                match self.counts.get_mut(word) {
                    Some(count) => *count += 1,
                    None => drop(self.counts.insert(word.into(), 1)),
                }
            }
        }
        if self.counts.len() > MAX_WORDS {
            let median = *Vec::from_iter(self.counts.values().copied()).select_nth_unstable(self.counts.len() / 2).1;
            self.counts.retain(|_, count| *count > median);
        }
        Ok(())
    }

    /// Keeps merging the most frequent pair, the lowest on a tie, until there are `vocab` tokens or each word is one token.
    pub fn train(self, vocab: usize) -> Lexicon {
        let bytes = Lexicon::bytes().tokens;
        let mut tokens = bytes.clone();
        tokens.sort_by(|a, b| a.0.cmp(&b.0));
        tokens.insert(0, (END_OF_TEXT.into(), Kind::Control));
        let mut ids: HashMap<String, u32> = tokens.iter().map(|token| token.0.clone()).zip(0..).collect();
        let spell = |word: &[u8]| Vec::from_iter(word.iter().map(|&byte| ids[&bytes[usize::from(byte)].0]));
        let mut words = Vec::from_iter(self.counts.into_iter().map(|(word, count)| (spell(&word), count)));

        // Each pair's count, and the words that may have it.
        let mut pairs = HashMap::<Pair, (i64, Vec<usize>)>::new();
        for (index, (word, count)) in words.iter().enumerate() {
            for &pair in word.array_windows() {
                let (total, places) = pairs.entry(pair).or_default();
                *total += count;
                places.push(index);
            }
        }
        let mut queue = BinaryHeap::from_iter(pairs.iter().map(|(&pair, &(total, _))| (total, Reverse(pair))));
        let mut merges = Vec::new();
        while tokens.len() < vocab
            && let Some((queued, Reverse(pair))) = queue.pop()
        {
            let total = pairs[&pair].0;
            if total != queued {
                queue.extend((total > 0).then_some((total, Reverse(pair))));
                continue;
            }
            let parts = pair.map(|id| tokens[id as usize].0.clone());
            merges.push(parts.join(" "));
            let merged = *ids.entry(parts.concat()).or_insert_with(|| {
                tokens.push((parts.concat(), Kind::Normal));
                tokens.len() as u32 - 1
            });

            let (mut places, mut made) = (std::mem::take(&mut pairs.entry(pair).or_default().1), Vec::new());
            places.dedup();
            for index in places {
                let (word, count) = &mut words[index];
                word.array_windows().for_each(|&pair| pairs.entry(pair).or_default().0 -= *count);
                merge(word, pair, merged);
                for &pair in word.array_windows() {
                    let (total, places) = pairs.entry(pair).or_default();
                    *total += *count;
                    if pair.contains(&merged) {
                        places.push(index);
                        made.push(pair);
                    }
                }
            }
            made.sort_unstable();
            made.dedup();
            queue.extend(made.into_iter().map(|pair| (pairs[&pair].0, Reverse(pair))));
        }
        Lexicon {
            tokens,
            method: Method::Merges { merges, split: Split::Gpt2 },
            bos: Some(0),
            eos: Some(0),
            template: None,
            ..Lexicon::bytes()
        }
    }
}

/// Replaces each `pair` in a word, from the left.
fn merge(word: &mut Vec<u32>, pair: Pair, merged: u32) {
    let mut at = 0;
    while at < word.len() {
        if word[at..].starts_with(&pair) {
            word.splice(at..at + 2, [merged]);
        }
        at += 1;
    }
}
