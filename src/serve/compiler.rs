//! Compiles the schemas of requests, on threads that neither the engine nor the tokenizers wait for.

use super::{
    api_request::ApiRequest,
    error::{ApiError, ApiResult},
    served_model::ServedModel,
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

/// How many schemas of one API key compile at once. More wait, without delaying the schemas of other keys.
const THREADS_PER_KEY: usize = 2;
/// Far more than a schema within the limits of size is known to take.
const TIME_LIMIT: Duration = Duration::from_secs(10);

pub struct SchemaCompiler {
    served: Arc<ServedModel>,
    /// Indexing the vocabulary takes time and memory, so it waits for the first schema.
    schemas: Arc<OnceLock<ApiResult<Schemas>>>,
    /// The free threads of each API key.
    threads: Vec<Arc<Semaphore>>,
    time_limit: Duration,
}

impl SchemaCompiler {
    pub fn new(served: Arc<ServedModel>, keys: usize) -> Self {
        let threads = (0..keys.max(1)).map(|_| Arc::new(Semaphore::new(THREADS_PER_KEY))).collect();
        Self { served, schemas: Arc::default(), threads, time_limit: TIME_LIMIT }
    }

    /// Returns a guide for each choice, or none if there is no schema. Dropping the future stops the work between phases.
    pub async fn compile(&self, api_request: &ApiRequest, key: usize) -> ApiResult<Vec<Guide>> {
        let Some(schema) = api_request.schema.clone() else { return Ok(Vec::new()) };
        let (count, ends_at_eos) = (api_request.requests.len(), !api_request.requests[0].ignore_eos);
        let permit = self.threads[key].clone().acquire_owned().await.map_err(ApiError::internal)?;
        let (served, schemas, (sender, guides)) = (self.served.clone(), self.schemas.clone(), oneshot::channel());
        let refusal = |why| ApiError::invalid("response_format", why);
        // The thread is not joined, so that it cannot keep the server from stopping.
        let compile = move || {
            let ServedModel { tokenizer, vocab, end_tokens, .. } = &*served;
            let schemas = schemas.get_or_init(|| Schemas::new(tokenizer, *vocab, end_tokens).map_err(ApiError::internal));
            let start = schemas.as_ref().map_err(Clone::clone);
            let start = start.and_then(|schemas| schemas.compile(schema, || !sender.is_closed()).map_err(refusal));
            let _ = sender.send(start.map(|start| (0..count).map(|_| start.fork(ends_at_eos)).collect()));
            drop(permit);
        };
        thread::Builder::new().name("shadelm-schema".into()).spawn(compile).map_err(ApiError::internal)?;
        match timeout(self.time_limit, guides).await {
            Ok(guides) => guides.map_err(ApiError::internal)?,
            Err(_) => {
                Err(refusal(anyhow::anyhow!("the schema did not compile within {:?}; give it fewer patterns", self.time_limit)))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::serve::tests::{SERVED, api_request};
    use futures_util::FutureExt;
    use serde_json::json;
    use std::sync::Barrier;

    /// Runs `test` on a compiler whose threads are stuck until `test` calls the function that it is given.
    fn with_stuck_compiler(time_limit: Duration, test: impl AsyncFnOnce(&SchemaCompiler, &ApiRequest, &dyn Fn())) {
        let compiler = SchemaCompiler { time_limit, ..SchemaCompiler::new(SERVED.clone(), 2) };
        let barrier = Arc::new(Barrier::new(2));
        let (schemas, stuck) = (compiler.schemas.clone(), barrier.clone());
        thread::spawn(move || {
            schemas.get_or_init(|| {
                stuck.wait();
                stuck.wait();
                Ok(Schemas::new(&SERVED.tokenizer, SERVED.vocab, &[]).unwrap())
            });
        });
        barrier.wait();
        let request = api_request(json!({"response_format": {"type": "json_object"}}));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        runtime.block_on(test(&compiler, &request, &|| _ = barrier.wait()));
    }

    #[test]
    fn a_schema_that_outlasts_the_time_limit_is_refused() {
        with_stuck_compiler(Duration::ZERO, async |compiler, request, release| {
            let error = compiler.compile(request, 0).await.err().unwrap().body()["error"].take();
            assert!(error["param"] == "response_format" && error.to_string().contains("did not compile within"), "{error}");
            release();
        });
    }

    #[test]
    fn clients_that_hang_up_occupy_only_the_threads_of_their_own_key_until_those_stop() {
        with_stuck_compiler(Duration::from_secs(3600), async |compiler, request, release| {
            for _ in 0..3 * THREADS_PER_KEY {
                assert!(compiler.compile(request, 0).now_or_never().is_none());
            }
            assert_eq!([0, 1].map(|key| compiler.threads[key].available_permits()), [0, THREADS_PER_KEY]);
            release();
            assert_eq!(compiler.compile(request, 0).await.unwrap().len(), 1);
        });
    }
}
