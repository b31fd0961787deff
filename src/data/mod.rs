//! Data files become examples: sequences of token ids, each marked with whether the loss falls on it.
//!
//! A name stands for sources. A source is a run of tokens, or else has rows, which become records and then examples.

mod columns;
mod container;
pub mod corpus;
mod dataset;
mod encoder;
mod example;
mod examples;
#[cfg(feature = "hub")]
mod hub;
mod input;
mod prompts;
mod record;
mod rows;
pub mod shuffle;
mod source;
mod spool;
mod tally;
#[cfg(test)]
mod tests;
mod texts;
mod tokens;
mod turn;

pub use columns::{Column, RecordSettings, TooLong};
pub use container::Container;
pub use dataset::Dataset;
pub use encoder::Reader;
pub use example::Example;
pub use prompts::for_each_prompt;
pub use rows::silence_reader_panics;
pub use source::{HUB_PREFIX, Source, Sources, Split};
pub use texts::{for_each_text, has_shard};
#[cfg(test)]
pub use tokens::read_tokens;
pub use tokens::write_shard;
