//! Tokenizers as files: finding them, and turning one format into another.

pub mod end_tokens;
pub mod gguf;
mod huggingface;
mod in_memory;
mod lexicon;
pub mod llama2c;
pub mod llmc;
mod names;
mod settings;
mod source;
mod split;
mod to_json;

pub use lexicon::{BYTE_TEMPLATE, Kind, Lexicon, Method, SpacePrefix, Stripping, byte_piece, spelled_byte};
pub use names::*;
pub use settings::Conventions;
pub use source::TokenizerSource;
pub(crate) use source::{Contents, check_replaced, check_unread};
pub use split::Split;
