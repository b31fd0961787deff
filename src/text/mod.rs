//! Text to token ids and back: tokenizers and their files, chat formats and streamed decoding.

mod answers;
mod bytes;
pub(crate) mod chat;
mod embedding;
mod generation;
mod huggingface;
mod message;
mod pieces;
mod probe;
mod read;
mod scored;
mod stream;
#[cfg(test)]
pub(crate) mod tests;
mod tokenizer;
pub(crate) mod tokenizer_files;
mod vocabulary;

pub(crate) use crate::format::file::clean;
pub(crate) use answers::Exchange;
pub use chat::{AnswerFormat, ToolCallDelta};
pub use embedding::Embedding;
pub(crate) use embedding::{EMBEDDING_FILES, normalize};
pub use generation::Generation;
pub use message::{ChatOptions, Message, ToolCall, ToolChoice};
pub(crate) use probe::check_same_ids;
pub use stream::TextStream;
pub use tokenizer::Tokenizer;
pub(crate) use tokenizer::{NO_TOKENIZER, no_tokenizer};
pub use tokenizer_files::TokenizerSource;
use vocabulary::{Vocabulary, continuation};
