//! A model in a Hugging Face folder.

mod entries;
mod experts;
mod names;
mod read;
mod write;

pub use names::text_name;
pub use read::{read, read_settings, text_weight_files};
