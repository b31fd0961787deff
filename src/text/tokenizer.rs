//! A tokenizer: text, prompts and chats to ids, and ids back to text.

use super::{
    ChatOptions, Generation, Message, TextStream, Vocabulary,
    chat::{AnswerFormat, Chat, Template},
    continuation,
    pieces::{PIECE, PieceEncoder},
    tokenizer_files::{Conventions, end_tokens},
};
use anyhow::{Context, Result, ensure};
use std::{
    fmt,
    sync::{Arc, OnceLock},
};

/// The error for text that meets a model with no tokenizer.
pub(crate) const NO_TOKENIZER: &str = "the model has no tokenizer; name one with `Options::tokenizer`, or work on token ids";

/// As [`NO_TOKENIZER`], with the tokenizer that a model of `vocab` tokens most likely needs.
pub(crate) fn no_tokenizer(vocab: usize) -> String {
    let hint = |name: &str| format!("`Options::tokenizer = {name}`");
    let likely = match vocab {
        32_000 => hint("tokenizer.bin") + ", with Llama 2's file from the llama2.c repository,",
        49_152 => hint("HuggingFaceTB/SmolLM2-135M-Instruct"),
        50_257..=50_304 => hint("openai-community/gpt2"),
        128_256 => hint("meta-llama/Llama-3.2-1B-Instruct"),
        151_936 | 152_064 => ["Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen3-0.6B"].map(hint).join(" or "),
        _ => {
            let examples = ["tokenizer.json", &format!("tok{vocab}.bin")].map(hint).join(" or ");
            return format!("{NO_TOKENIZER}; it needs one of {vocab} tokens, as in {examples}");
        }
    };
    format!("{NO_TOKENIZER}; {likely} fits its {vocab} tokens")
}

/// A vocabulary with its conventions for prompts and chat. Clones share it.
#[derive(Clone)]
pub struct Tokenizer {
    pub(super) vocabulary: Arc<dyn Vocabulary>,
    pub(super) bos: Option<u32>,
    pub(super) eos: Option<u32>,
    /// The ids that every prompt starts with, such as BOS.
    pub(super) prefix: Arc<[u32]>,
    /// The ids that end a text that is embedded, such as `[SEP]`.
    pub(super) suffix: Arc<[u32]>,
    /// The tokens that are found whole in a text, by rising id.
    pub(super) added: Arc<[(u32, String)]>,
    pub(super) chat: Option<Arc<Chat>>,
    pub(super) max_token_bytes: Arc<OnceLock<usize>>,
}

impl Tokenizer {
    /// A tokenizer with no BOS or EOS yet.
    pub(super) fn of(vocabulary: impl Vocabulary + 'static, mut added: Vec<(u32, String)>, conventions: Conventions) -> Self {
        let mut specials = vocabulary.specials();
        specials.sort_unstable();
        added.sort_unstable();
        let specials = added.iter().filter(|(id, _)| specials.binary_search(id).is_ok()).map(|(_, text)| text.clone());
        let chat = Template::new(conventions, specials.collect()).map(|template| Arc::new(Chat::Template(template)));
        let (bos, eos, prefix, suffix, max_token_bytes) = Default::default();
        Self { vocabulary: Arc::new(vocabulary), bos, eos, prefix, suffix, added: added.into(), chat, max_token_bytes }
    }

    pub(super) fn is_llama2c(&self) -> bool {
        matches!(self.chat.as_deref(), Some(Chat::Llama2))
    }

    /// Checks that it can be the tokenizer of a model with `vocab` tokens, whose start token stands in for a missing BOS.
    pub(crate) fn for_model(self, vocab: usize, start_token: Option<u32>) -> Result<Self> {
        self.vocabulary.check(vocab)?;
        Ok(Self { bos: self.bos.or(start_token), ..self })
    }

    /// One more than the largest id.
    pub(crate) fn size(&self) -> usize {
        self.vocabulary.size()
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
        self.encode_chat_with(messages, &ChatOptions::default())
    }

    /// As [`Self::encode_chat`], with tools and other inputs for the template.
    pub fn encode_chat_with(&self, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        let chat = self.chat.as_ref().context("this is a base model, with no chat template; give it plain text to continue")?;
        ensure!(!messages.is_empty(), "a chat needs at least one message");
        chat.encode(&*self.vocabulary, messages, options)
    }

    /// The format of the answer to `prompt`, which [`Self::encode_chat_with`] gave for these messages and options.
    pub fn answer_format(&self, messages: &[Message], options: &ChatOptions, prompt: &[u32]) -> Result<AnswerFormat> {
        let capabilities = self.chat.as_ref().context("the model has no chat template")?.capabilities();
        let tail = self.decode(&prompt[prompt.len().saturating_sub(AnswerFormat::PROMPT_TAIL)..])?;
        AnswerFormat::new(capabilities, &self.added, messages, options, &tail)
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

    /// The bytes that each id adds in the middle of a text. A special token has none, unless an answer needs it as a mark.
    pub(crate) fn spellings(&self) -> Vec<Vec<u8>> {
        let mut spellings = vec![Vec::new(); self.vocabulary.size()];
        (0..).zip(&mut spellings).for_each(|(id, bytes)| self.vocabulary.decode(Some(u32::MAX), id, bytes));
        let marks = self.chat.as_ref().map_or(String::new(), |chat| chat.capabilities().marks());
        for id in self.vocabulary.specials() {
            if !marks.contains(&*String::from_utf8_lossy(&spellings[id as usize])) {
                spellings[id as usize].clear();
            }
        }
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
