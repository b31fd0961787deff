//! Text to token ids and back: tokenizers, chat formats and streamed decoding.

mod bytes;
pub(crate) mod chat;
mod huggingface;
mod pieces;
mod probe;
mod scored;
mod stream;
#[cfg(test)]
pub(crate) mod tests;

pub use crate::checkpoint::file::clean;
pub use chat::{Exchange, Message};
pub(crate) use probe::check_same_ids;
pub use stream::TextStream;

use crate::checkpoint::{
    Checkpoint, Generation, TokenizerSource,
    location::{self, Part},
    tokenizer::{self, Contents, Conventions, Method, end_tokens},
};
use anyhow::{Context, Result, ensure};
use chat::{Chat, Template};
use pieces::{PIECE, PieceEncoder};
use std::{
    fmt,
    path::Path,
    sync::{Arc, OnceLock},
};

/// The error for text that meets a model with no tokenizer.
pub(crate) const NO_TOKENIZER: &str = "the model has no tokenizer; name one with -z, or work on token ids";

/// As [`NO_TOKENIZER`], with the `-z` that a model of `vocab` tokens most likely needs.
pub(crate) fn no_tokenizer(vocab: usize) -> String {
    let likely = match vocab {
        32_000 => "-z tokenizer.bin, with Llama 2's file from the llama2.c repository,",
        49_152 => "-z HuggingFaceTB/SmolLM2-135M-Instruct",
        50_257..=50_304 => "-z openai-community/gpt2",
        128_256 => "-z meta-llama/Llama-3.2-1B-Instruct",
        151_936 | 152_064 => "-z Qwen/Qwen2.5-0.5B-Instruct or -z Qwen/Qwen3-0.6B",
        _ => return format!("{NO_TOKENIZER}; it needs one of {vocab} tokens, as in -z tokenizer.json or -z tok{vocab}.bin"),
    };
    format!("{NO_TOKENIZER}; {likely} fits its {vocab} tokens")
}

/// The error for text that meets a `model` in which no tokenizer was found.
pub(crate) fn missing_tokenizer(model: &Checkpoint) -> anyhow::Error {
    tokenizer::check_unread(Path::new(&model.name)).err().unwrap_or_else(|| anyhow::Error::msg(no_tokenizer(model.config.vocab)))
}

/// One way to cut text into ids.
trait Vocabulary: Send + Sync {
    /// Appends the ids of `text`. With `plain`, the text of a special token is encoded as any other text is.
    fn encode_whole(&self, text: &str, plain: bool, ids: &mut Vec<u32>) -> Result<()>;

    /// Appends what `id` stands for after `previous`: nothing for an unknown id, and maybe only part of a character.
    fn decode(&self, previous: Option<u32>, id: u32, bytes: &mut Vec<u8>);

    /// One more than the largest id.
    fn size(&self) -> usize;

    /// The ids that are marks, such as the end of a turn, and no text.
    fn specials(&self) -> Vec<u32> {
        Vec::new()
    }

    /// Fails if this cannot be the tokenizer of a model with `vocab` tokens.
    fn check(&self, vocab: usize) -> Result<()>;
}

impl dyn Vocabulary + '_ {
    /// As [`Vocabulary::encode_whole`], with working memory that does not grow with the text.
    fn encode(&self, text: &str, plain: bool, ids: &mut Vec<u32>) -> Result<()> {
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

/// The ids of `text` where it follows other text, so without the space that SentencePiece puts at a start.
fn continuation(vocabulary: &dyn Vocabulary, text: &str, encode: impl Fn(&str, &mut Vec<u32>) -> Result<()>) -> Result<Vec<u32>> {
    let (mut newline, mut spelled, mut ids) = (Vec::new(), Vec::new(), Vec::new());
    encode("\n", &mut newline)?;
    newline.iter().for_each(|&id| vocabulary.decode(Some(id), id, &mut spelled));
    if spelled == b"\n" {
        return encode(text, &mut ids).map(|()| ids);
    }
    encode(&format!("\n{text}"), &mut ids)?;
    Ok(ids.strip_prefix(&newline[..]).context("the tokenizer cannot start an answer with this text")?.to_vec())
}

/// A vocabulary with its conventions for prompts and chat. Clones share it.
#[derive(Clone)]
pub struct Tokenizer {
    vocabulary: Arc<dyn Vocabulary>,
    bos: Option<u32>,
    eos: Option<u32>,
    /// What every prompt starts with.
    prefix: Arc<[u32]>,
    /// The tokens that are found whole in a text, by rising id.
    added: Arc<[(u32, String)]>,
    chat: Option<Arc<Chat>>,
    max_token_bytes: Arc<OnceLock<usize>>,
}

impl Tokenizer {
    /// The tokenizer at `path_or_hub_id`, or else the model's own, or `None` if it has none.
    pub fn open(checkpoint: &Checkpoint, path_or_hub_id: Option<&str>) -> Result<Option<Self>> {
        let named = path_or_hub_id.map(TokenizerSource::find).transpose()?;
        let Some(source) = named.as_ref().or(checkpoint.tokenizer.as_ref()) else { return Ok(None) };
        let (name, mut tokenizer) = (path_or_hub_id.map_or_else(|| source.to_string(), String::from), Self::read(source)?);
        let fits = tokenizer.vocabulary.check(checkpoint.config.vocab);
        fits.with_context(|| format!("{name} is not the tokenizer of {}; name the right one with -z", checkpoint.name))?;
        tokenizer.bos = tokenizer.bos.or(checkpoint.generation.start_token);
        Ok(Some(tokenizer))
    }

    /// A model's tokenizer, or the one at `path_or_hub_id`, with the size of the vocabulary. It downloads no repository's weights.
    pub fn of_model(model: &str, path_or_hub_id: Option<&str>) -> Result<(Self, usize)> {
        Self::of_adapted(model, None, path_or_hub_id).map(|(tokenizer, vocab, _)| (tokenizer, vocab))
    }

    /// As [`Self::of_model`], with an adapter's own tokenizer before the model's, and with the end tokens that the model names.
    pub fn of_adapted(model: &str, adapter: Option<&Path>, path_or_hub_id: Option<&str>) -> Result<(Self, usize, Vec<u32>)> {
        if location::is_repository(model) {
            let (mut source, mut end_tokens) = (TokenizerSource::find(path_or_hub_id.unwrap_or(model))?, Vec::new());
            if path_or_hub_id.is_none() {
                end_tokens = Generation::read_end_tokens(&location::resolve(model, Part::Tokenizer)?)?;
                source = adapter.map_or(Ok(None), |folder| TokenizerSource::of_adapter(folder, Some(&source)))?.unwrap_or(source);
            }
            let tokenizer = Self::read(&source)?;
            let vocab = tokenizer.vocabulary.size();
            return Ok((tokenizer, vocab, end_tokens));
        }
        let mut checkpoint = Checkpoint::open(model)?;
        // Which weights the adapter was trained on has no bearing on the ids.
        checkpoint.open_adapter(adapter, path_or_hub_id, true)?;
        let tokenizer = Self::open(&checkpoint, None)?.ok_or_else(|| missing_tokenizer(&checkpoint))?;
        Ok((tokenizer, checkpoint.config.vocab, checkpoint.generation.end_tokens))
    }

    /// A tokenizer with no model: a `tokenizer.json`, its folder or hub id, a GGUF file, or the file of llama2.c or llm.c.
    pub fn load(path_or_hub_id: &str) -> Result<Self> {
        Self::read(&TokenizerSource::find(path_or_hub_id)?)
    }

    fn read(source: &TokenizerSource) -> Result<Self> {
        match source {
            TokenizerSource::Bytes => Ok(bytes::tokenizer()),
            _ => Self::new(source.read()?).with_context(|| source.to_string()),
        }
    }

    fn new(contents: Contents) -> Result<Self> {
        let is_llama2c = matches!(contents, Contents::Llama2c(_));
        match contents {
            Contents::Json(json, conventions) => huggingface::tokenizer(json.0.into(), conventions),
            Contents::Llama2c(lexicon) | Contents::Lexicon(lexicon) => match &lexicon.method {
                Method::Scores { scores, prefix } => scored::tokenizer(&lexicon, scores, *prefix, is_llama2c),
                Method::Merges { .. } => huggingface::tokenizer(lexicon.to_json()?, lexicon.conventions()),
            },
        }
    }

    /// One with no BOS or EOS yet.
    fn of(vocabulary: impl Vocabulary + 'static, mut added: Vec<(u32, String)>, conventions: Conventions) -> Self {
        let mut specials = vocabulary.specials();
        specials.sort_unstable();
        added.sort_unstable();
        let specials = added.iter().filter(|(id, _)| specials.binary_search(id).is_ok()).map(|(_, text)| text.clone());
        let chat = Template::new(conventions, specials.collect()).map(|template| Arc::new(Chat::Template(template)));
        let (bos, eos, prefix, max_token_bytes) = Default::default();
        Self { vocabulary: Arc::new(vocabulary), bos, eos, prefix, added: added.into(), chat, max_token_bytes }
    }

    fn is_llama2c(&self) -> bool {
        matches!(self.chat.as_deref(), Some(Chat::Llama2))
    }

    /// The ids of `text` alone, with no special token added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.vocabulary.encode(text, false, &mut ids)?;
        Ok(ids)
    }

    /// As [`Self::encode`], for the text that `pieces` make together. They may be cut at any character.
    ///
    /// `sink` gets the ids in order, and only about a megabyte of the text is held at a time.
    pub fn encode_pieces(
        &self,
        pieces: impl IntoIterator<Item = Result<impl AsRef<str>>>,
        mut sink: impl FnMut(&[u32]) -> Result<()>,
    ) -> Result<()> {
        let mut encoder = PieceEncoder::new(&*self.vocabulary, false, PIECE);
        pieces.into_iter().try_for_each(|piece| encoder.push(piece?.as_ref(), &mut sink))?;
        encoder.finish(&mut sink)
    }

    /// The length of the longest token. A text that is more than `n` times as long does not fit in `n` tokens.
    pub fn max_token_bytes(&self) -> usize {
        let lengths = (0..self.vocabulary.size() as u32).map(|id| self.spell(Some(u32::MAX), id).len());
        *self.max_token_bytes.get_or_init(|| lengths.chain(self.added.iter().map(|(_, text)| text.len())).fold(1, usize::max))
    }

    /// The ids of the start of a text: after one BOS where the model expects it. An empty text gives BOS alone.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.encode(text)?;
        if !ids.starts_with(&self.prefix) {
            ids.splice(..0, self.prefix.iter().copied());
        }
        if ids.is_empty() {
            ids.extend(self.bos);
        }
        Ok(ids)
    }

    /// The ids of a conversation, up to where the assistant's next answer starts.
    ///
    /// Inside a message, the text of a token that starts or ends a turn stays plain text, so a message cannot forge another.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let chat = self.chat.as_ref().context("this is a base model, with no chat template; give it plain text to continue")?;
        ensure!(!messages.is_empty(), "a chat needs at least one message");
        chat.encode(&*self.vocabulary, messages)
    }

    /// If the chat template writes the date, holds it at `time` or else at now, and returns it.
    ///
    /// A run's examples must give the same tokens on the day that it resumes.
    pub(crate) fn hold_clock(&mut self, time: Option<&str>) -> Result<Option<String>> {
        let Some(Chat::Template(template)) = self.chat.as_deref() else { return Ok(None) };
        let time = time.map_or_else(|| Ok(jiff::ZonedDateTime::now()), str::parse)?;
        let Some(template) = template.at(time.clone()) else { return Ok(None) };
        self.chat = Some(Arc::new(Chat::Template(template)));
        Ok(Some(time.to_string()))
    }

    /// `generation` with every other token that `transformers` or llama.cpp would stop at: EOS, and those known by their text.
    pub(crate) fn with_end_tokens(&self, mut generation: Generation, vocab: usize) -> Generation {
        for id in self.eos.into_iter().chain(end_tokens::by_text(&self.added)) {
            if (id as usize) < vocab && !generation.end_tokens.contains(&id) {
                generation.end_tokens.push(id);
            }
        }
        generation
    }

    /// Gives a model of `vocab` tokens the start token and the end tokens that it lacks.
    pub(crate) fn complete(&self, generation: &mut Generation, vocab: usize) {
        let fits = |id: &u32| (*id as usize) < vocab;
        generation.start_token = generation.start_token.or(self.bos.or(self.eos).filter(fits));
        if generation.end_tokens.is_empty() {
            // Where every text starts with BOS, shards part their documents with it alone.
            let bos = self.bos.filter(|bos| self.prefix.contains(bos) && self.bos != self.eos);
            generation.end_tokens = bos.into_iter().chain(self.eos).filter(fits).collect();
        }
    }

    /// A hash of what each id stands for, and of how prompts and chats are made. Saved runs hold it, so it must never change.
    pub(crate) fn fingerprint(&self) -> u64 {
        let mut bytes = Vec::new();
        for id in 0..self.vocabulary.size() as u32 {
            bytes.extend(id.to_le_bytes());
            self.vocabulary.decode(None, id, &mut bytes);
        }
        bytes.extend(self.prefix.iter().flat_map(|id| id.to_le_bytes()));
        if let Some(Chat::Template(template)) = self.chat.as_deref() {
            bytes.extend(template.source.bytes());
        }
        xxhash_rust::xxh3::xxh3_64(&bytes)
    }

    /// The bytes that each id adds in the middle of a text. A special token has none.
    pub(crate) fn spellings(&self) -> Vec<Vec<u8>> {
        let mut spellings = vec![Vec::new(); self.vocabulary.size()];
        (0..).zip(&mut spellings).for_each(|(id, bytes)| self.vocabulary.decode(Some(u32::MAX), id, bytes));
        self.vocabulary.specials().into_iter().for_each(|id| spellings[id as usize].clear());
        spellings
    }

    /// Decodes the ids that follow `prompt`, one at a time.
    pub fn stream(&self, prompt: &[u32]) -> TextStream {
        TextStream::new(self.vocabulary.clone(), prompt)
    }

    /// What `id` stands for after `previous`. It may be only part of a character.
    pub fn spell(&self, previous: Option<u32>, id: u32) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.vocabulary.decode(previous, id, &mut bytes);
        bytes
    }

    /// Whether [`Self::encode_chat`] can work. A base model has no template.
    pub fn has_chat_template(&self) -> bool {
        self.chat.is_some()
    }

    /// Whether the chat format is a template that came with the model, and not the Llama 2 default.
    pub(crate) fn has_own_template(&self) -> bool {
        matches!(self.chat.as_deref(), Some(Chat::Template(_)))
    }

    pub(crate) fn eos(&self) -> Option<u32> {
        self.eos
    }

    /// The ids of `text` where it follows other text.
    pub(crate) fn encode_continuation(&self, text: &str) -> Result<Vec<u32>> {
        continuation(&*self.vocabulary, text, |text, ids| self.vocabulary.encode(text, false, ids))
    }

    /// The text of `ids`, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let (mut stream, mut text) = (self.stream(&[]), String::new());
        ids.iter().try_for_each(|&id| stream.push(id, &mut text))?;
        stream.finish(&mut text);
        Ok(text)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("bos", &self.bos).field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
