//! What every kind of tokenizer implements.

use anyhow::{Context, Result};

/// One way to cut text into ids.
pub(super) trait Vocabulary: Send + Sync {
    /// Appends the ids of `text`. With `plain`, the text of a special token is encoded as any other text is.
    fn encode_whole(&self, text: &str, plain: bool, ids: &mut Vec<u32>) -> Result<()>;

    /// Appends what `id` stands for after `previous`: nothing for an unknown id, and maybe only part of a character.
    fn decode(&self, previous: Option<u32>, id: u32, bytes: &mut Vec<u8>);

    /// One more than the largest id.
    fn size(&self) -> usize;

    /// The ids of the special tokens, such as the end of a turn.
    fn specials(&self) -> Vec<u32> {
        Vec::new()
    }

    /// Fails if this cannot be the tokenizer of a model with `vocab` tokens.
    fn check(&self, vocab: usize) -> Result<()>;
}

/// The ids of `text` where it follows other text, so without the space that SentencePiece puts at a start.
pub(super) fn continuation(
    vocabulary: &dyn Vocabulary,
    text: &str,
    encode: impl Fn(&str, &mut Vec<u32>) -> Result<()>,
) -> Result<Vec<u32>> {
    let (mut newline, mut spelled, mut ids) = (Vec::new(), Vec::new(), Vec::new());
    encode("\n", &mut newline)?;
    newline.iter().for_each(|&id| vocabulary.decode(Some(id), id, &mut spelled));
    if spelled == b"\n" {
        return encode(text, &mut ids).map(|()| ids);
    }
    encode(&format!("\n{text}"), &mut ids)?;
    Ok(ids.strip_prefix(&newline[..]).context("the tokenizer cannot start an answer with this text")?.to_vec())
}
