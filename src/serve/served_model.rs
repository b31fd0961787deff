//! What request handlers need to know of the models, away from the engines' thread.

use super::{
    ServerSettings,
    error::{ApiError, ApiResult},
};
use crate::{
    Engine, Request,
    generate::request::check_prompt,
    text::{Embedding, Tokenizer},
};
use anyhow::{Context, Result, ensure};
use axum::http::StatusCode;
use jiff::Timestamp;
use serde_json::{Value, json};
use std::{hash::RandomState, sync::Arc};

pub struct ServedModel {
    /// Its place among the server's models.
    pub index: usize,
    pub name: String,
    pub created: Timestamp,
    pub tokenizer: Tokenizer,
    /// A request with no prompt, and the model's own settings.
    pub defaults: Request,
    pub end_tokens: Vec<u32>,
    pub context: usize,
    pub vocab: usize,
    /// `None` for a model that writes text.
    pub embedding: Option<Embedding>,
    /// The numbers in an embedding, or 0.
    pub embedding_size: usize,
}

impl ServedModel {
    /// Refuses what the engine would, but before any of the call's work is queued, and with the name of its parameter.
    pub fn check_prompt(&self, key: &str, ids: &[u32]) -> ApiResult<()> {
        if ids.len() > self.context {
            return Err(self.too_long(key, &format!("{} tokens", ids.len())));
        }
        check_prompt(ids, self.context, self.vocab).map_err(|error| ApiError::invalid(key, error))
    }

    pub fn too_long(&self, key: &str, size: &str) -> ApiError {
        ApiError::invalid(key, format!("the prompt has {size}, but the context holds {} tokens", self.context))
            .coded("context_length_exceeded")
    }

    /// Its entry in `/v1/models`, with OpenAI's keys and then Anthropic's.
    pub fn describe(&self) -> Value {
        let Self { name, created, context, embedding, .. } = self;
        json!({
            "id": name, "object": "model", "created": created.as_second(), "owned_by": "shadelm", "context_length": context,
            "type": if embedding.is_some() { "embedding" } else { "model" }, "display_name": name,
            "created_at": format!("{created:.0}"), "lifecycle": "active", "max_input_tokens": context,
        })
    }
}

pub struct Models {
    pub all: Vec<Arc<ServedModel>>,
    /// Hashes a client's identity into its cache salt. The hash's keys are secret, so no client can forge another's salt.
    pub salts: RandomState,
    pub seed: Option<u64>,
    pub thinking: Option<bool>,
}

impl Models {
    pub fn new(engines: &[(String, &mut Engine)], settings: &ServerSettings) -> Result<Self> {
        ensure!(!engines.is_empty(), "a server needs a model");
        let served = |(index, (name, engine)): (usize, &(String, &mut Engine))| {
            ensure!(engines[..index].iter().all(|(earlier, _)| earlier != name), "two models are named `{name}`");
            Ok(Arc::new(ServedModel {
                index,
                name: name.clone(),
                created: Timestamp::now(),
                tokenizer: engine.tokenizer().with_context(|| name.clone())?.clone(),
                defaults: engine.request(Vec::new()),
                end_tokens: engine.end_tokens().to_vec(),
                context: engine.context(),
                vocab: engine.vocab(),
                embedding: engine.embedding().cloned(),
                embedding_size: engine.embedding_size().unwrap_or(0),
            }))
        };
        let all = engines.iter().enumerate().map(served).collect::<Result<_>>()?;
        Ok(Self { all, salts: RandomState::new(), seed: settings.seed, thinking: settings.thinking })
    }

    /// The model for a call's `model`. Clients must name one even where there is no choice, so a lone model has any name.
    pub fn choose(&self, name: Option<Value>, to_embed: bool) -> ApiResult<&Arc<ServedModel>> {
        let fits = |served: &&Arc<ServedModel>| served.embedding.is_some() == to_embed;
        let served = match name.filter(|_| self.all.len() > 1) {
            Some(Value::String(name)) => self.find(&name)?,
            Some(_) => return Err(ApiError::invalid("model", "expected a string")),
            None => self.all.iter().find(fits).unwrap_or(&self.all[0]),
        };
        let why = match to_embed {
            true => "writes text, and gives no embeddings; serve an embedding model beside it",
            false => "gives only embeddings, at /v1/embeddings",
        };
        Some(served).filter(fits).ok_or_else(|| ApiError::invalid("model", format!("`{}` {why}", served.name)))
    }

    pub fn find(&self, name: &str) -> ApiResult<&Arc<ServedModel>> {
        self.all.iter().find(|served| served.name == name).ok_or_else(|| {
            let names = Vec::from_iter(self.all.iter().map(|served| served.name.as_str())).join("`, `");
            let message = format!("there is no model `{name}`; the server has `{names}`");
            ApiError::new(StatusCode::NOT_FOUND, message).about("model").coded("model_not_found")
        })
    }
}
