//! OpenAI's `/v1/embeddings`.

use super::{
    api_request::Prompt,
    error::{ApiError, ApiResult},
    fields::Fields,
    openai::prompts,
    queue::{RequestQueue, Task},
    served_model::{Models, ServedModel},
};
use crate::{generate::EMBEDDING_BATCH, text::normalize};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Serialize;
use serde_json::{Value, json};
use std::sync::Arc;

/// OpenAI's limit.
const MAX_TEXTS: usize = 2048;

pub struct EmbeddingRequest {
    pub served: Arc<ServedModel>,
    texts: Vec<Vec<u32>>,
    dimensions: Option<usize>,
    base64: bool,
}

#[derive(Serialize)]
pub struct EmbeddingReply {
    object: &'static str,
    data: Vec<Item>,
    model: String,
    usage: Value,
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    Base64(String),
}

impl EmbeddingRequest {
    /// This tokenizes the texts, so it may take a while.
    pub fn parse(body: &[u8], models: &Models) -> ApiResult<Self> {
        let mut fields = Fields::of_body(body)?;
        let served = models.choose(fields.value("model"), true)?.clone();
        let (texts, truncate) = (prompts(&mut fields, "input")?, fields.flag("truncate")?);
        let dimensions = fields.within("dimensions", 1..=served.embedding_size)?;
        let base64 = match fields.take::<String>("encoding_format")?.as_deref() {
            None | Some("float") => false,
            Some("base64") => true,
            Some(other) => return Err(fields.invalid("encoding_format", format!("`{other}` is neither float nor base64"))),
        };
        fields.finish(|key, _| matches!(key, "user" | "keep_alive"))?;
        if texts.len() > MAX_TEXTS {
            return Err(ApiError::invalid("input", format!("it has {} texts, and the limit is {MAX_TEXTS}", texts.len())));
        }
        let encode = |(index, text)| {
            let (key, limit) = (format!("input[{index}]"), truncate.then_some(served.context));
            let ids = match (text, &served.embedding) {
                (Prompt::Text(text), Some(embedding)) => embedding.encode(&served.tokenizer, &text, limit),
                (Prompt::Ids(ids), _) => Ok(ids.into_iter().take(limit.unwrap_or(usize::MAX)).collect()),
                _ => Err(anyhow::anyhow!("it cannot be embedded")),
            };
            let ids = ids.map_err(|error| ApiError::invalid(&key, error))?;
            match served.check_prompt(&key, &ids) {
                Err(error) if ids.len() > served.context => Err(error.advising("split it, or set `truncate` to embed its start")),
                checked => checked.map(|()| ids),
            }
        };
        let texts = texts.into_iter().enumerate().map(encode).collect::<ApiResult<_>>()?;
        Ok(Self { served, texts, dimensions, base64 })
    }

    pub fn tokens(&self) -> usize {
        self.texts.iter().map(Vec::len).sum()
    }

    pub async fn run(self, queue: &RequestQueue) -> ApiResult<EmbeddingReply> {
        let mut data = Vec::new();
        // The engine gets one batch at a time, so that other calls have their turn.
        for (batch, texts) in self.texts.chunks(EMBEDDING_BATCH).enumerate() {
            let tasks = (batch * EMBEDDING_BATCH..).zip(texts.iter().cloned().map(Task::Embed)).collect();
            let mut outputs = queue.submit(self.served.index, tasks).await?;
            while let Some((index, output)) = outputs.next().await? {
                let vector = output.embedding.ok_or_else(|| ApiError::internal("the engine gave no embedding"))?;
                data.push(Item { object: "embedding", index, embedding: self.write(vector) });
            }
        }
        data.sort_by_key(|item| item.index);
        let usage = json!({"prompt_tokens": self.tokens(), "total_tokens": self.tokens()});
        Ok(EmbeddingReply { object: "list", data, model: self.served.name.clone(), usage })
    }

    fn write(&self, mut vector: Vec<f32>) -> Vector {
        if let Some(dimensions) = self.dimensions.filter(|&dimensions| dimensions < vector.len()) {
            vector.truncate(dimensions);
            normalize(&mut vector);
        }
        match self.base64 {
            true => Vector::Base64(BASE64_STANDARD.encode(Vec::from_iter(vector.into_iter().flat_map(f32::to_le_bytes)))),
            false => Vector::Floats(vector),
        }
    }
}
