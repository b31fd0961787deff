//! What request handlers need to know of the model, away from the engine's thread.

use crate::{Engine, Request, text::Tokenizer};
use anyhow::Result;
use std::{hash::RandomState, time::SystemTime};

pub struct ServedModel {
    pub name: String,
    pub created: u64,
    pub tokenizer: Tokenizer,
    /// A request with no prompt, and the model's own settings.
    pub defaults: Request,
    pub end_tokens: Vec<u32>,
    pub context: usize,
    pub vocab: usize,
    /// Hashes a client's identity into its cache salt. The hash's keys are secret, so no client can forge another's salt.
    pub salts: RandomState,
}

impl ServedModel {
    pub fn new(name: String, engine: &Engine) -> Result<Self> {
        Ok(Self {
            name,
            created: unix_time(),
            tokenizer: engine.tokenizer()?.clone(),
            defaults: engine.request(Vec::new()),
            end_tokens: engine.end_tokens().to_vec(),
            context: engine.context(),
            vocab: engine.vocab(),
            salts: RandomState::new(),
        })
    }
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
