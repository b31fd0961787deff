//! Models: their families, their stored forms, adapters and conversion.

mod adapter;
mod architecture;
mod checkpoint;
mod convert;
mod family;
#[cfg(feature = "hub")]
pub(crate) mod gguf_name;
mod initial;
mod mix;
mod open;
mod shape;
mod statistics;
mod storage;
mod summary;
#[cfg(test)]
mod tests;
mod tokenizer;

pub use adapter::Adapter;
pub(crate) use adapter::MAX_RANK;
pub use architecture::{Config, Family};
use architecture::{HEAD, Param, Role};
pub use checkpoint::{Checkpoint, build};
pub(crate) use convert::Calibration;
pub use convert::{Conversion, Converted, Format};
pub use statistics::{Statistics, TensorStatistics};
pub use summary::Summary;
pub(crate) use tokenizer::missing_tokenizer;
