//! A name on the Hugging Face hub becomes local files, in the cache that `huggingface_hub` uses.
//!
//! This module knows no model format. Its caller says which files it wants, and checks them as they come.
//! Without the Cargo feature `hub`, it only recognises the names.

#[cfg(feature = "hub")]
mod cache;
#[cfg(feature = "hub")]
mod contents;
#[cfg(feature = "hub")]
mod download;
#[cfg(feature = "hub")]
mod http;
mod id;
#[cfg(all(test, feature = "hub"))]
pub mod mock;
#[cfg(feature = "hub")]
mod settings;
#[cfg(feature = "hub")]
mod snapshot;
#[cfg(all(test, feature = "hub"))]
mod tests;

pub use id::Id;
#[cfg(feature = "hub")]
pub use {contents::Cached, settings::Hub, snapshot::Snapshot};
