//! Text generation: requests become steps for a `Backend`, and the sampled tokens become text.

mod allocator;
mod block_manager;
mod engine;
mod grammar_cache;
mod policy;
mod prompt_lookup;
pub(crate) mod request;
mod request_state;
mod rng;
mod scheduler;
mod schema;
mod sequence;
mod stops;
#[cfg(test)]
mod tests;

pub use engine::{Engine, Feed, Generating, Prediction};
pub(crate) use grammar_cache::GrammarCache;
pub(crate) use policy::{EMBEDDING_BATCH, Policy};
pub use request::{Failure, Finish, Output, Request, RequestId, Usage};
pub(crate) use schema::{Grammar, Guide, Schemas};
