//! The tokenizer of `shape:` models: each byte is its own id.

use super::{
    Tokenizer, Vocabulary,
    tokenizer_files::{BYTE_TEMPLATE, Conventions},
};
use anyhow::{Result, ensure};

struct Bytes;

pub(super) fn tokenizer() -> Tokenizer {
    Tokenizer::of(Bytes, Vec::new(), Conventions { template: Some(BYTE_TEMPLATE.into()), ..Conventions::default() })
}

impl Vocabulary for Bytes {
    fn encode_whole(&self, text: &str, _: bool, ids: &mut Vec<u32>) -> Result<()> {
        ids.extend(text.bytes().map(u32::from));
        Ok(())
    }

    /// Random weights pick any id, so those past the bytes read as letters.
    fn decode(&self, _: Option<u32>, id: u32, bytes: &mut Vec<u8>) {
        bytes.push(u8::try_from(id).unwrap_or(b'a' + (id % 26) as u8));
    }

    fn size(&self) -> usize {
        256
    }

    fn check(&self, vocab: usize) -> Result<()> {
        ensure!(vocab >= 256, "it has 256 tokens, and the model has {vocab}");
        Ok(())
    }
}
