//! File containers: bytes to and from metadata and named tensors. Nothing here knows a model family.

pub mod cursor;
pub mod file;
pub mod gguf;
pub mod gguf_split;
pub mod huggingface;
pub mod int8;
pub mod json;
pub mod safetensors;
pub mod temp_path;
