//! A model in a Hugging Face folder.

mod read;
mod write;

pub use read::{read, read_settings};
