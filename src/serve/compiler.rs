//! Compiles the schemas of requests, on threads that neither the engine nor the tokenizers wait for.

use super::{
    Served,
    error::{ApiError, ApiResult},
    order::Order,
};
use crate::generate::{Guide, Schemas};
use std::{
    sync::{Arc, OnceLock},
    thread,
    time::Duration,
};
use tokio::{
    sync::{Semaphore, oneshot},
    time::timeout,
};

/// The schemas of one API key that compile at once. Its others wait, and those of other keys do not.
const THREADS_PER_KEY: usize = 2;
/// Far more than a schema within the limits of size is known to take.
const TIME_LIMIT: Duration = Duration::from_secs(10);

pub struct SchemaCompiler {
    served: Arc<Served>,
    /// Indexing the vocabulary takes time and memory, so it waits for the first schema.
    schemas: Arc<OnceLock<ApiResult<Schemas>>>,
    threads: Vec<Arc<Semaphore>>,
}

impl SchemaCompiler {
    pub fn new(served: Arc<Served>, keys: usize) -> Self {
        let threads = (0..keys.max(1)).map(|_| Arc::new(Semaphore::new(THREADS_PER_KEY))).collect();
        Self { served, schemas: Arc::default(), threads }
    }

    /// A guide for each of the order's requests, or none if it has no schema. Dropping the future stops the work.
    pub async fn compile(&self, order: &Order, key: usize) -> ApiResult<Vec<Guide>> {
        let Some(schema) = order.schema.clone() else { return Ok(Vec::new()) };
        let (count, ends_at_eos) = (order.requests.len(), !order.requests[0].ignore_eos);
        let permit = self.threads[key].clone().acquire_owned().await.map_err(ApiError::internal)?;
        let (served, schemas, (sender, guides)) = (self.served.clone(), self.schemas.clone(), oneshot::channel());
        let refusal = |why| ApiError::invalid("response_format", why);
        // The thread is not joined, so that it cannot keep the server from stopping.
        let compile = move || {
            let Served { tokenizer, vocab, end_tokens, .. } = &*served;
            let schemas = schemas.get_or_init(|| Schemas::new(tokenizer, *vocab, end_tokens).map_err(ApiError::internal));
            let start = schemas.as_ref().map_err(Clone::clone);
            let start = start.and_then(|schemas| schemas.compile(schema, || !sender.is_closed()).map_err(refusal));
            let _ = sender.send(start.map(|start| (0..count).map(|_| start.fork(ends_at_eos)).collect()));
            drop(permit);
        };
        thread::Builder::new().name("shadelm-schema".into()).spawn(compile).map_err(ApiError::internal)?;
        match timeout(TIME_LIMIT, guides).await {
            Ok(guides) => guides.map_err(ApiError::internal)?,
            Err(_) => Err(refusal(anyhow::anyhow!("the schema did not compile within {TIME_LIMIT:?}; give it fewer patterns"))),
        }
    }
}
