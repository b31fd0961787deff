//! Where a model is stored, and what each format's metadata and tensor names mean for it.

mod fused;
pub mod gguf;
#[cfg(feature = "hub")]
mod hub;
pub mod huggingface;
pub mod legacy;
pub mod location;
pub mod part;
