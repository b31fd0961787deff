//! Runs language models on any GPU, or on the CPU.

pub mod checkpoint;
pub mod cpu;
pub mod gpu;
pub mod graph;
pub mod model;
pub mod tensor;
#[cfg(test)]
mod testing;
pub mod text;
