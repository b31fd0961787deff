//! Decoding as the ids arrive.

use super::Vocabulary;
use anyhow::Result;
use std::sync::Arc;

/// Turns ids into text one at a time. It holds back the first bytes of a character until the rest arrive.
#[derive(Clone)]
pub struct TextStream {
    vocabulary: Arc<dyn Vocabulary>,
    previous: Option<u32>,
    pending: Vec<u8>,
}

impl TextStream {
    pub(super) fn new(vocabulary: Arc<dyn Vocabulary>, prompt: &[u32]) -> Self {
        let mut stream = Self { vocabulary, previous: None, pending: Vec::new() };
        // The prompt may end inside a character.
        let mut known = String::new();
        for &id in &prompt[prompt.len().saturating_sub(char::MAX_LEN_UTF8)..] {
            stream.advance(id, &mut known);
        }
        stream
    }

    /// Appends the characters that `id` completes. Bytes that can never form one give U+FFFD.
    pub fn push(&mut self, id: u32, out: &mut String) -> Result<()> {
        self.advance(id, out);
        Ok(())
    }

    /// Appends U+FFFD if the ids ended inside a character.
    pub fn finish(&mut self, out: &mut String) {
        out.push_str(&String::from_utf8_lossy(&self.pending));
        self.pending.clear();
    }

    /// The first bytes of a character that is not complete yet.
    pub(crate) fn pending(&self) -> &[u8] {
        &self.pending
    }

    fn advance(&mut self, id: u32, out: &mut String) {
        self.vocabulary.decode(self.previous.replace(id), id, &mut self.pending);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let done = self.pending.len() - if unfinished { tail.len() } else { 0 };
        out.push_str(&String::from_utf8_lossy(&self.pending[..done]));
        self.pending.drain(..done);
    }
}
