//! Runs language models on any GPU, or on the CPU.
//!
//! ```no_run
#![doc = include_str!("../examples/stream.rs")]
//! ```

pub mod checkpoint;
pub mod cpu;
mod device;
mod ffi;
pub mod generate;
pub mod gpu;
pub mod graph;
mod hub;
mod load;
pub mod model;
pub mod serve;
pub mod sweep;
pub mod tensor;
#[cfg(test)]
mod testing;
pub mod text;
pub mod train;
pub mod verify;

pub use anyhow::{Error, Result};
pub use device::{Device, DeviceChoice};
pub use generate::{Engine, Failure, Feed, Finish, Output, Prediction, Request, RequestId, Usage};
pub use graph::{Choice, Math, Sampling};
pub use load::{Model, Options};
pub use tensor::DType;
pub use text::Message;
