//! Encodes a long text a piece at a time, with the ids that it has as a whole.
//!
//! No place is safe to cut in every tokenizer: a merge, a split rule or a special token may span it, and the start of a text
//! may get a space. So each piece is encoded after some of the text before it, whose ids are then dropped. A cut is made only
//! where that gives the very ids that the text after it has without the cut.

use super::Vocabulary;
use anyhow::{Context, Result};

/// Bytes of text in a piece. A tokenizer may need 40 times as much memory.
pub(super) const PIECE: usize = 1 << 20;
/// Bytes on either side of a cut that are compared. They are several times the longest token.
const OVERLAP: usize = 2048;
/// How many places are tried for a cut, and for the start of the text before it. A run of one character has few that fit.
const TRIES: usize = 16;

pub(super) struct PieceEncoder<'a> {
    vocabulary: &'a dyn Vocabulary,
    plain: bool,
    piece: usize,
    /// The text since the last cut, after some from before it.
    text: String,
    /// The ids of the part of `text` that is before the last cut.
    overlap_ids: Vec<u32>,
    /// The length of `text` at which the next cut is tried.
    full: usize,
}

impl<'a> PieceEncoder<'a> {
    pub fn new(vocabulary: &'a dyn Vocabulary, plain: bool, piece: usize) -> Self {
        let piece = piece.max(4 * OVERLAP);
        Self { vocabulary, plain, piece, text: String::new(), overlap_ids: Vec::new(), full: piece }
    }

    /// Takes more text, and gives `sink` the ids that no later text can change.
    pub fn push(&mut self, mut text: &str, sink: &mut impl FnMut(&[u32]) -> Result<()>) -> Result<()> {
        while self.text.len() + text.len() > self.full {
            let (now, later) = text.split_at(text.ceil_char_boundary(self.full.saturating_sub(self.text.len())));
            self.text += now;
            text = later;
            self.full = if self.cut(sink)? { self.piece } else { 2 * self.full };
        }
        self.text += text;
        Ok(())
    }

    pub fn finish(self, sink: &mut impl FnMut(&[u32]) -> Result<()>) -> Result<()> {
        sink(self.after_overlap(&self.encode(&self.text)?)?)
    }

    /// Tries to cut near the end of the text, and returns whether it found a place.
    fn cut(&mut self, sink: &mut impl FnMut(&[u32]) -> Result<()>) -> Result<bool> {
        let places_before = |end: usize| (0..end - OVERLAP).rev().filter(|&at| self.text.is_char_boundary(at)).take(TRIES);
        // What follows a run of spaces decides how all of it is split, so the run at a cut must end within the text.
        let settled = self.text.trim_end().len();
        if settled < self.text.len() / 2 + OVERLAP / 2 {
            return Ok(false);
        }
        let ids = self.encode(&self.text)?;
        let ids = self.after_overlap(&ids)?;
        let places = Vec::from_iter(places_before(settled).flat_map(|cut| places_before(cut).map(move |start| (start, cut))));
        for (start, cut) in places {
            let (before, both) = (self.encode(&self.text[start..cut])?, self.encode(&self.text[start..])?);
            if let Some(done) = both.strip_prefix(&before[..]).and_then(|after| ids.strip_suffix(after)) {
                sink(done)?;
                self.text.drain(..start);
                self.overlap_ids = before;
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn after_overlap<'i>(&self, ids: &'i [u32]) -> Result<&'i [u32]> {
        ids.strip_prefix(&self.overlap_ids[..]).context("the tokenizer's ids depend on text that is far away; use shorter texts")
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.vocabulary.encode_whole(text, self.plain, &mut ids).map(|()| ids)
    }
}

impl dyn Vocabulary + '_ {
    /// As [`Vocabulary::encode_whole`], with working memory that does not grow with the text.
    pub fn encode(&self, text: &str, plain: bool, ids: &mut Vec<u32>) -> Result<()> {
        if text.len() <= PIECE {
            return self.encode_whole(text, plain, ids);
        }
        let mut encoder = PieceEncoder::new(self, plain, PIECE);
        let mut append = |piece: &[u32]| {
            ids.extend(piece);
            Ok(())
        };
        encoder.push(text, &mut append)?;
        encoder.finish(&mut append)
    }
}
