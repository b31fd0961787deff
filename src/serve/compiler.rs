//! Compiles the schemas and tools of requests, on threads that neither the engine nor the tokenizers wait for.

use super::{
    api_request::ApiRequest,
    error::{ApiError, ApiResult},
    served_model::ServedModel,
};
use crate::generate::{GrammarCache, Guide, Schemas};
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
    /// One for each model. Indexing a vocabulary takes time and memory, so it waits for the first schema.
    schemas: Arc<[OnceLock<ApiResult<Schemas>>]>,
    keys: Vec<Arc<PerKey>>,
    time_limit: Duration,
}

/// The model, the cache salt and the grammar's own key. With the salt, timing tells no client what another has sent.
type CacheKey = (usize, u64, String);

struct PerKey {
    free_threads: Arc<Semaphore>,
    cache: GrammarCache<CacheKey>,
}

impl SchemaCompiler {
    pub fn new(models: usize, keys: usize) -> Self {
        let per_key =
            |_| Arc::new(PerKey { free_threads: Arc::new(Semaphore::new(THREADS_PER_KEY)), cache: GrammarCache::default() });
        let schemas = (0..models).map(|_| OnceLock::new()).collect();
        Self { schemas, keys: (0..keys.max(1)).map(per_key).collect(), time_limit: TIME_LIMIT }
    }

    /// Returns a guide for each choice, or none if there is no grammar. Dropping the future stops the work between phases.
    pub async fn compile(&self, api_request: &ApiRequest, key: usize) -> ApiResult<Vec<Guide>> {
        let ApiRequest { grammar: Some(grammar), requests, served, grammar_key, .. } = api_request else { return Ok(Vec::new()) };
        let (count, ends_at_eos, salt) = (requests.len(), !requests[0].ignore_eos, requests[0].cache_salt);
        let permit = self.keys[key].free_threads.clone().acquire_owned().await.map_err(ApiError::internal)?;
        let (grammar, served, schemas, per_key) = (grammar.clone(), served.clone(), self.schemas.clone(), self.keys[key].clone());
        let (param, (sender, guides)) = (*grammar_key, oneshot::channel());
        let refusal = move |why| ApiError::invalid(param, why);
        // The thread is not joined, so that it cannot keep the server from stopping.
        let compile = move || {
            let ServedModel { index, tokenizer, vocab, end_tokens, .. } = &*served;
            let schemas = schemas[*index].get_or_init(|| Schemas::new(tokenizer, *vocab, end_tokens).map_err(ApiError::internal));
            let start = schemas.as_ref().map_err(Clone::clone).and_then(|schemas| {
                let compile = || schemas.compile(&grammar, || !sender.is_closed());
                grammar.key().and_then(|text| per_key.cache.get_or_compile((*index, salt, text), compile)).map_err(refusal)
            });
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
    use crate::serve::tests::{MODELS, api_request};
    use futures_util::FutureExt;
    use serde_json::json;
    use std::sync::Barrier;

    /// Runs `test` on a compiler whose threads are stuck until `test` calls the function that it is given.
    fn with_stuck_compiler(time_limit: Duration, test: impl AsyncFnOnce(&SchemaCompiler, &ApiRequest, &dyn Fn())) {
        let compiler = SchemaCompiler { time_limit, ..SchemaCompiler::new(1, 2) };
        let barrier = Arc::new(Barrier::new(2));
        let (schemas, stuck) = (compiler.schemas.clone(), barrier.clone());
        thread::spawn(move || {
            schemas[0].get_or_init(|| {
                stuck.wait();
                stuck.wait();
                Ok(Schemas::new(&MODELS.all[0].tokenizer, MODELS.all[0].vocab, &[]).unwrap())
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
    fn a_grammar_is_compiled_once_until_others_push_it_out() {
        let (served, compiler, mut compiled) = (&MODELS.all[0], SchemaCompiler::new(1, 2), Vec::new());
        let grammar = api_request(json!({"response_format": {"type": "json_object"}})).grammar.unwrap();
        let guide = Schemas::new(&served.tokenizer, served.vocab, &[]).unwrap().compile(&grammar, || true).unwrap();
        for (key, salt) in [(0, 1), (0, 1), (1, 1), (0, 2), (0, 3), (0, 1), (0, 4), (0, 5), (0, 1), (0, 2)] {
            let compile = || {
                compiled.push((key, salt));
                Ok(guide.clone())
            };
            compiler.keys[key].cache.get_or_compile((0, salt, String::new()), compile).unwrap();
        }
        assert_eq!(compiled, [(0, 1), (1, 1), (0, 2), (0, 3), (0, 4), (0, 5), (0, 2)]);
    }

    #[test]
    fn clients_that_hang_up_occupy_only_the_threads_of_their_own_key_until_those_stop() {
        with_stuck_compiler(Duration::from_secs(3600), async |compiler, request, release| {
            for _ in 0..3 * THREADS_PER_KEY {
                assert!(compiler.compile(request, 0).now_or_never().is_none());
            }
            assert_eq!([0, 1].map(|key| compiler.keys[key].free_threads.available_permits()), [0, THREADS_PER_KEY]);
            release();
            assert_eq!(compiler.compile(request, 0).await.unwrap().len(), 1);
        });
    }
}
