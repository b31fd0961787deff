//! Runs language models on any GPU, or on the CPU.
//!
//! ```no_run
#![doc = include_str!("../examples/stream.rs")]
//! ```
//!
//! The Cargo features `hub`, `serve`, `train` and `cli` are on by default. Without them, only the engine is built.

// Only the default features use every part of the crate, so only that build reports dead code.
#![cfg_attr(not(all(feature = "cli", feature = "hub")), allow(dead_code, unused_imports))]

mod calibrate;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod cpu;
#[cfg(feature = "train")]
mod data;
mod device;
mod ffi;
mod format;
#[cfg(all(test, feature = "train"))]
mod fuzz;
mod generate;
pub mod gpu;
pub mod graph;
mod hub;
mod load;
pub mod model;
#[cfg(feature = "serve")]
pub mod serve;
mod sweep;
pub mod tensor;
#[cfg(test)]
mod testing;
pub mod text;
#[cfg(feature = "train")]
pub mod train;
mod verify;

pub use anyhow::{Error, Result};
pub use device::{Device, DeviceChoice};
pub use generate::{Engine, Failure, Feed, Finish, Generating, Output, Prediction, Request, RequestId, Usage};
pub use graph::{CacheType, Choice, Math, Sampling};
pub use load::{Model, Options};
pub use tensor::DType;
pub use text::{ChatOptions, Message, ToolCall, ToolCallDelta, ToolChoice};
