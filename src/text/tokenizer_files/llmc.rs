//! llm.c's `gpt2_tokenizer.bin`: the bytes of each token. It has no merges, but a lower id merges first.

use super::{
    Kind, Lexicon, Method, Split,
    lexicon::{merges_by_score, spell},
    spelled_byte,
};
use crate::{format::cursor::Cursor, tensor::Bytes};
use anyhow::{Context, Result, bail, ensure};
use std::collections::HashMap;

pub const NAME: &str = "gpt2_tokenizer.bin";
pub const MAGIC: u32 = 20_240_328;
/// Bytes in the header of each of llm.c's files.
pub const HEADER: usize = 1024;
pub const END_OF_TEXT: u32 = 50_256;

/// The count of tokens, and the id of end-of-text.
pub fn read_header(bytes: &Bytes) -> Result<(u32, u32)> {
    let (count, end) = match Cursor::new(bytes).read::<[u32; 4]>()? {
        [MAGIC, 1, count, _] => (count, END_OF_TEXT),
        [MAGIC, 2, count, end] => (count, end),
        [_, version, ..] => bail!("version {version} of llm.c's tokenizers is not supported; shadelm reads 1 and 2"),
    };
    ensure!(end < count, "end-of-text is token {end}, but there are {count} tokens");
    Ok((count, end))
}

pub(super) fn read(bytes: &Bytes) -> Result<Lexicon> {
    let ((count, end), mut cursor) = (read_header(bytes)?, Cursor::new(bytes));
    cursor.at = HEADER;
    let token = |id| {
        let text = cursor.read::<u8>().and_then(|length| cursor.take(length.into())).with_context(|| format!("token {id}"))?;
        ensure!(!text.is_empty(), "token {id} is empty");
        Ok(if id == end { (String::from_utf8_lossy(text).into(), Kind::Control) } else { (spell(text), Kind::Normal) })
    };
    let tokens = (0..count).map(token).collect::<Result<Vec<_>>>()?;
    cursor.finish()?;
    let merges = merges_by_score(&tokens, |id| -(id as f32))?.iter().map(|pair| pair.join(" ")).collect();
    let method = Method::Merges { merges, split: Split::Gpt2 };
    Ok(Lexicon { tokens, method, stripping: Default::default(), bos: Some(end), eos: Some(end), add_bos: false, template: None })
}

/// Writes version 2 of the file.
pub fn to_bytes(lexicon: &Lexicon) -> Result<Vec<u8>> {
    const LIMITS: &str = "llm.c's file holds only tokenizers like GPT-2's, with end-of-text as their one special token";
    let Lexicon { tokens, method: Method::Merges { merges, split: Split::Gpt2 }, add_bos: false, .. } = lexicon else {
        bail!(LIMITS)
    };
    let mut specials = (0..).zip(tokens).filter(|(_, token)| !matches!(token.1, Kind::Normal | Kind::Unused));
    let (Some((end, _)), None) = (specials.next(), specials.next()) else { bail!(LIMITS) };
    let ids: HashMap<_, _> = tokens.iter().zip(0u32..).map(|(token, id)| (token.0.as_str(), id)).collect();
    let ranks = merges.iter().map(|merge| ids.get(merge.replacen(' ', "", 1).as_str()));
    ensure!(ranks.is_sorted(), "llm.c's file needs ids that are in the order of the merges");

    let mut bytes = bytemuck::cast_slice(&[MAGIC, 2, tokens.len() as u32, end]).to_vec();
    bytes.resize(HEADER, 0);
    for (text, kind) in tokens {
        let text: Vec<u8> =
            if *kind == Kind::Normal { text.chars().filter_map(spelled_byte).collect() } else { text.clone().into() };
        bytes.push(text.len().try_into().context("llm.c's file holds no token of more than 255 bytes")?);
        bytes.extend(text);
    }
    Ok(bytes)
}
