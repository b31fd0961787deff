//! Runs a `tokenizer.json`.

use super::{
    Tokenizer, Vocabulary,
    tokenizer_files::{Conventions, byte_piece, spelled_byte},
};
use anyhow::{Error, Result, bail, ensure};
use serde_json::Value;
use std::collections::HashSet;
use tokenizers::{EncodeOptions, decoders::Decode, pipeline::Model};

struct Pipeline {
    inner: tokenizers::Tokenizer,
    spelling: Spelling,
    /// Tokens that are matched whole and spelled as plain text.
    added: HashSet<u32>,
}

/// How the vocabulary writes the bytes of a token. The library decodes only to whole strings, which a stream cannot use.
#[derive(Clone, Copy)]
enum Spelling {
    /// GPT-2's spelling: one printable character for each byte.
    ByteLevel,
    /// `▁` for a space and `<0x0A>` for a byte.
    SentencePiece { drops_first_space: bool },
    /// BERT's spelling: a token starts a word unless `##` is before it.
    WordPiece,
}

pub(super) fn tokenizer(json: Value, conventions: Conventions) -> Result<Tokenizer> {
    let pipeline = Pipeline::new(json)?;
    let inner = &pipeline.inner;
    let prefix: Vec<_> = inner.get_post_processor().single().prefix.iter().map(|(token, _)| token.id()).collect();
    let suffix = inner.get_post_processor().single().suffix.iter().map(|(token, _)| token.id()).collect();
    let bos = conventions.named.get("bos_token").and_then(|token| inner.token_to_id(token)).or(prefix.first().copied());
    let eos = conventions.eos_candidates().find_map(|token| inner.token_to_id(token).filter(|id| pipeline.added.contains(id)));
    let added = inner.get_added_vocabulary().get_added_tokens_decoder().map(|(id, token)| (id, token.content)).collect();
    Ok(Tokenizer { bos, eos, prefix: prefix.into(), suffix, ..Tokenizer::of(pipeline, added, conventions) })
}

impl Pipeline {
    fn new(mut json: Value) -> Result<Self> {
        tokenizers::canonicalize_value(&mut json)?;
        let canonical = json.to_string();
        drop(json);
        let inner = tokenizers::from_json(&canonical).map_err(Error::from_boxed)?;
        let spelling = match inner.get_model() {
            Model::BPE(model) if model.is_byte_level() => Spelling::ByteLevel,
            Model::WordPiece(_) => Spelling::WordPiece,
            _ => {
                let sample = inner.get_decoder().map(|decoder| decoder.decode(["▁a", "b", "▁c"].map(String::from).into()));
                match sample.transpose().map_err(Error::from_boxed)?.as_deref() {
                    Some("ab c") => Spelling::SentencePiece { drops_first_space: true },
                    Some(" ab c") => Spelling::SentencePiece { drops_first_space: false },
                    _ => bail!("its `decoder` is not supported; shadelm has the byte-level and the SentencePiece kinds"),
                }
            }
        };
        let added = inner.get_added_vocabulary().get_added_tokens_decoder().map(|(id, _)| id).collect();
        Ok(Self { inner, spelling, added })
    }
}

impl Vocabulary for Pipeline {
    fn encode_whole(&self, text: &str, plain: bool, ids: &mut Vec<u32>) -> Result<()> {
        // A file may ask for its inputs to be cut or padded to the length that it was trained on.
        let options = EncodeOptions::no_specials().without_truncation().without_padding().with_encode_special_tokens(plain);
        let mut tokens = Vec::new();
        self.inner.encode_into(text, &options, &mut tokens).map_err(Error::from_boxed)?;
        ids.extend(tokens.into_iter().map(u32::from));
        Ok(())
    }

    fn decode(&self, previous: Option<u32>, id: u32, bytes: &mut Vec<u8>) {
        let Some(token) = self.inner.id_to_token(id) else { return };
        match self.spelling {
            Spelling::ByteLevel if self.added.contains(&id) => bytes.extend(token.bytes()),
            Spelling::ByteLevel => bytes.extend(token.chars().filter_map(spelled_byte)),
            Spelling::WordPiece => match token.strip_prefix("##") {
                Some(rest) => bytes.extend(rest.bytes()),
                None => bytes.extend(previous.map(|_| b' ').into_iter().chain(token.bytes())),
            },
            Spelling::SentencePiece { drops_first_space } => {
                let piece = byte_piece(&token).map_or_else(|| token.replace('▁', " ").into_bytes(), |byte| vec![byte]);
                bytes.extend(piece.strip_prefix(b" ").filter(|_| drops_first_space && previous.is_none()).unwrap_or(&piece));
            }
        }
    }

    fn size(&self) -> usize {
        self.added.iter().map(|&id| id as usize + 1).fold(self.inner.get_vocab_size(false), usize::max)
    }

    fn specials(&self) -> Vec<u32> {
        self.inner
            .get_added_vocabulary()
            .get_added_tokens_decoder()
            .filter(|(_, token)| token.special)
            .map(|(id, _)| id)
            .collect()
    }

    /// A model may pad its vocabulary, and may lack an added token that it never sees.
    fn check(&self, vocab: usize) -> Result<()> {
        let size = self.inner.get_vocab_size(false);
        ensure!(size <= vocab, "it has {size} tokens, and the model has {vocab}");
        Ok(())
    }
}
