//! A model in GGUF, llama.cpp's format.

mod read;
mod tensors;
mod write;

pub use read::{check_header, read};
pub use write::write;
