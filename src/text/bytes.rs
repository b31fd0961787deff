//! The tokenizer of `shape:` models: each byte is its own id.

use super::{
    Tokenizer, Vocabulary,
    chat::{Chat, Template},
};
use crate::checkpoint::tokenizer::BYTE_TEMPLATE;
use anyhow::{Result, ensure};
use std::sync::Arc;

struct Bytes;

pub(super) fn tokenizer() -> Tokenizer {
    let chat = Chat::Template(Template::new(BYTE_TEMPLATE.into(), [].into(), Vec::new()));
    Tokenizer { vocabulary: Arc::new(Bytes), bos: None, eos: None, prefix: [].into(), chat: Some(Arc::new(chat)) }
}

impl Vocabulary for Bytes {
    fn encode(&self, text: &str, _: bool, ids: &mut Vec<u32>) -> Result<()> {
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
