//! Data files become examples: sequences of token ids, each marked with whether the loss falls on it.

mod container;
pub mod corpus;
mod dataset;
mod example;
mod fields;
mod jsonl;
mod record;
pub mod shuffle;
mod tokens;

pub use container::Container;
pub use dataset::Dataset;
pub use example::Example;
pub use record::Reader;
#[cfg(test)]
pub use tokens::read_tokens;
pub use tokens::write_shard;
