//! `tokenizer.json`, with the settings and the chat template that lie beside it.

use super::{
    Tokenizer, Vocabulary, byte_piece,
    chat::{Chat, Template},
};
use crate::checkpoint::{
    file,
    json::Json,
    tokenizer::{SETTINGS, TEMPLATE, spelled_byte},
};
use anyhow::{Context, Error, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use std::{
    collections::{BTreeMap, HashSet},
    path::Path,
    sync::Arc,
};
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
    /// GPT-2's: one printable character for each byte.
    ByteLevel,
    /// `▁` for a space and `<0x0A>` for a byte.
    SentencePiece { drops_first_space: bool },
}

pub(super) fn read(path: &Path) -> Result<Tokenizer> {
    let json = file::read_text(path).and_then(|text| Ok(serde_json::from_str(&text)?));
    let json = json.with_context(|| format!("{} is not a whole tokenizer.json or llama2.c tokenizer.bin", path.display()))?;
    let pipeline = Pipeline::new(json).with_context(|| path.display().to_string())?;
    let settings = path.with_file_name(SETTINGS);
    let template = path.with_file_name(TEMPLATE);
    let template = template.exists().then(|| file::read_text(&template)).transpose()?;
    configure(pipeline, &Json::read_optional(&settings)?, template).with_context(|| settings.display().to_string())
}

fn configure(pipeline: Pipeline, settings: &Json, template: Option<String>) -> Result<Tokenizer> {
    // `bos_token` and its like are strings, or objects with a `content`.
    let named = settings.0.iter().filter(|(key, _)| key.ends_with("_token"));
    let variables: BTreeMap<_, _> = named
        .filter_map(|(key, token)| Some((key.clone(), token.get("content").unwrap_or(token).as_str()?.to_owned())))
        .collect();
    let added: Vec<_> = pipeline.inner.get_post_processor().single().prefix.iter().map(|(token, _)| token.id()).collect();
    let bos = variables.get("bos_token").and_then(|token| pipeline.inner.token_to_id(token)).or(added.first().copied());
    let prefix = match settings.get("add_bos_token")? {
        Some(true) => bos.into_iter().collect(),
        Some(false) => [].into(),
        None => added.into(),
    };
    let source =
        if template.is_some() { template } else { settings.get("chat_template")?.map(Templates::default_one).transpose()? };
    let chat = source.map(|source| {
        let specials = pipeline.inner.get_added_vocabulary().get_added_tokens_decoder().filter(|(_, token)| token.special);
        Arc::new(Chat::Template(Template { source, variables, specials: specials.map(|(_, token)| token.content).collect() }))
    });
    Ok(Tokenizer { vocabulary: Arc::new(pipeline), bos, prefix, chat })
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a template, or a list of names and templates")]
enum Templates {
    One(String),
    Many(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

impl Templates {
    fn default_one(self) -> Result<String> {
        match self {
            Self::One(template) => Ok(template),
            Self::Many(all) => {
                Ok(all.into_iter().find(|one| one.name == "default").context("no `chat_template` is named `default`")?.template)
            }
        }
    }
}

impl Pipeline {
    fn new(mut json: Value) -> Result<Self> {
        tokenizers::canonicalize_value(&mut json)?;
        let canonical = json.to_string();
        drop(json);
        let inner = tokenizers::from_json(&canonical).map_err(Error::from_boxed)?;
        let spelling = match inner.get_model() {
            Model::BPE(model) if model.is_byte_level() => Spelling::ByteLevel,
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
    fn encode(&self, text: &str, plain: bool, ids: &mut Vec<u32>) -> Result<()> {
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
            Spelling::SentencePiece { drops_first_space } => {
                let piece = byte_piece(&token).map_or_else(|| token.replace('▁', " ").into_bytes(), |byte| vec![byte]);
                bytes.extend(piece.strip_prefix(b" ").filter(|_| drops_first_space && previous.is_none()).unwrap_or(&piece));
            }
        }
    }

    /// A model may pad its vocabulary, and may lack an added token that it never sees.
    fn check(&self, vocab: usize) -> Result<()> {
        let size = self.inner.get_vocab_size(false);
        ensure!(size <= vocab, "it has {size} tokens, and the model has {vocab}");
        Ok(())
    }
}
