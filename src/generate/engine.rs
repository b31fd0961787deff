//! Drives a back end with the scheduler's steps, keeping several in flight.

mod embed;
mod forward;
mod requests;

pub use forward::{Feed, Prediction};

use super::{
    Failure, GrammarCache, Output, Policy, Request, RequestId, Usage,
    request_state::RequestState,
    scheduler::Scheduler,
    schema::Schemas,
    sequence::{PickOwner, Sequence, Task},
};
use crate::{
    graph::{Backend, Choice, Graph, Lookup, PAGE, PerPool, Pool, Stats, Step, Timing, Value},
    text::{Embedding, Generation, Tokenizer, normalize},
};
use anyhow::{Context, Result, anyhow, ensure};
use std::collections::{BTreeSet, HashMap, VecDeque};

/// The owner of a pick that no request wants any more.
const NO_REQUEST: RequestId = RequestId(u64::MAX);

/// A model on a device, ready for requests.
pub struct Engine {
    backend: Box<dyn Backend>,
    tokenizer: Option<Tokenizer>,
    generation: Generation,
    /// Set if the graph's output is embeddings.
    embedding: Option<Embedding>,
    needs_whole_sequences: bool,
    /// The schema compiler, which is made for the first request that has a schema.
    schemas: Option<Schemas>,
    grammars: GrammarCache<String>,
    logits: Value,
    /// The numbers in a row of logits, or in an embedding.
    output_width: usize,
    vocab: usize,
    context: usize,

    scheduler: Scheduler,
    /// The pages and states that the back end has taken memory for.
    reserved: PerPool<usize>,
    states: HashMap<RequestId, RequestState>,
    next_id: u64,
    step: Step,
    steps: u64,
    /// For each step in flight, the owner of each pick (a row that gets logits).
    in_flight: VecDeque<Vec<PickOwner>>,
    /// Emptied lists for `in_flight`, so that a step allocates nothing.
    spare_owners: Vec<Vec<PickOwner>>,
    choices: Vec<Choice>,
    outputs: VecDeque<Result<Output, Failure>>,
}

impl Engine {
    /// `backend` has `graph` loaded, and pages for at least `context` tokens. [`Self::from_graph`] sees to both.
    ///
    /// # Panics
    /// Here or in a later call, if `graph` is not the one that `backend` has, or does not end in a row for each pick.
    pub fn new(
        backend: Box<dyn Backend>,
        graph: &Graph,
        context: usize,
        tokenizer: Option<Tokenizer>,
        generation: Generation,
    ) -> Self {
        let policy = Policy { batch: backend.capacity().picks, reuse_prefixes: true, speculate: true, responsive: true };
        Self {
            scheduler: Scheduler::new(backend.capacity(), policy),
            schemas: None,
            grammars: GrammarCache::default(),
            reserved: PerPool::default(),
            steps: 0,
            backend,
            tokenizer,
            generation,
            embedding: graph.pooling().map(Embedding::new),
            needs_whole_sequences: graph.needs_whole_sequences(),
            logits: graph.logits(),
            output_width: graph[graph.logits()].width,
            vocab: if graph.pooling().is_some() { graph.entries(Lookup::Token) } else { graph[graph.logits()].width },
            context,
            states: HashMap::new(),
            next_id: 0,
            step: Step::default(),
            in_flight: VecDeque::new(),
            spare_owners: Vec::new(),
            choices: Vec::new(),
            outputs: VecDeque::new(),
        }
    }

    /// Replaces the scheduler, so it must be called before the first request.
    pub(crate) fn with_policy(self, policy: Policy) -> Self {
        Self { scheduler: Scheduler::new(self.backend.capacity(), policy), ..self }
    }

    /// The device's name.
    pub fn device(&self) -> &str {
        self.backend.device()
    }

    /// The most tokens in one sequence.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The number of token ids, and of logits in a row.
    pub fn vocab(&self) -> usize {
        self.vocab
    }

    /// The end-of-sequence tokens. Any of them ends an answer.
    pub fn end_tokens(&self) -> &[u32] {
        &self.generation.end_tokens
    }

    /// The most tokens in one step.
    pub fn chunk(&self) -> usize {
        self.backend.capacity().rows
    }

    /// Fails if the model has no tokenizer, and so works only on ids.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_ref().context(crate::text::NO_TOKENIZER)
    }

    /// Gives a model from [`Self::from_graph`] its tokenizer, and its end tokens and sampling defaults.
    pub fn with_text(self, tokenizer: Option<Tokenizer>, generation: Generation) -> Self {
        Self { tokenizer, generation, schemas: None, grammars: GrammarCache::default(), ..self }
    }

    /// The device's memory so far, and the dispatches of the latest step.
    pub fn stats(&self) -> Stats {
        self.backend.stats()
    }

    /// How many steps the device has been given.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// The requests in progress, and the cache's pages.
    pub fn usage(&self) -> Usage {
        let usage = self.scheduler.usage();
        // The scheduler is done with a text to be scored while its last picks are still in flight.
        Usage { running: self.states.len() - usage.waiting, ..usage }
    }

    /// What profiling has gathered since the last call.
    pub fn take_timings(&mut self) -> Vec<Timing> {
        self.backend.take_timings()
    }

    /// Streams the tokens of one request. Dropping the stream cancels it. Fails while other requests have outputs to come.
    pub fn generate(&mut self, request: Request) -> Result<Generating<'_>> {
        ensure!(self.is_idle(), "other requests are in progress; use `add` and `next_output`");
        Ok(Generating { id: self.add(request)?, engine: self })
    }

    /// Frees a request's pages at once. It gives no more outputs.
    pub fn cancel(&mut self, id: RequestId) {
        self.remove_request(id);
        self.outputs.retain(|output| output.as_ref().map_or_else(|failure| failure.request, |output| output.request) != id);
    }

    /// The next token of any request, or `None` when all are finished.
    ///
    /// An error ends every request in progress. [`Self::step`] lets the others go on.
    pub fn next_output(&mut self) -> Result<Option<Output>> {
        while self.outputs.is_empty() && !self.states.is_empty() {
            self.advance()?;
        }
        self.outputs.pop_front().transpose().map_err(|failure| failure.error).inspect_err(|_| self.abort_all())
    }

    /// Waits for at most one step of the device, and returns what came of it, which may be nothing. Requests may be
    /// added and cancelled between calls.
    ///
    /// A [`Failure`] ends its own request. An error means that the device has failed, and ends them all.
    pub fn step(&mut self) -> Result<Vec<Result<Output, Failure>>> {
        if self.outputs.is_empty() && !self.states.is_empty() {
            self.advance()?;
        }
        Ok(self.outputs.drain(..).collect())
    }

    /// Whether every request has ended, and all their outputs were taken.
    fn is_idle(&self) -> bool {
        self.states.is_empty() && self.outputs.is_empty()
    }

    fn advance(&mut self) -> Result<()> {
        self.submit_steps().and_then(|()| self.collect_step()).inspect_err(|_| {
            self.abort_all();
            self.scheduler.reset_prefix_cache();
        })
    }

    /// Queues a sequence, whose id must be `next_id`.
    fn start(&mut self, sequence: Sequence, state: RequestState) -> RequestId {
        let id = sequence.id;
        self.next_id += 1;
        self.scheduler.add(sequence);
        self.states.insert(id, state);
        id
    }

    fn remove_request(&mut self, id: RequestId) {
        self.scheduler.remove(id);
        self.states.remove(&id);
    }

    fn abort_all(&mut self) {
        // In order, each leaves from the front of the queue.
        let ids = BTreeSet::from_iter(self.states.drain().map(|(id, _)| id));
        ids.into_iter().for_each(|id| self.scheduler.remove(id));
        self.outputs.clear();
    }

    fn wants_logits(&self, owners: &[PickOwner]) -> bool {
        owners.iter().any(|owner| self.states.get(&owner.request).is_some_and(|state| state.outputs_with_logits > 0))
    }

    fn submit_steps(&mut self) -> Result<()> {
        let capacity = self.backend.capacity();
        // A later step would overwrite logits that are still to be read.
        while self.in_flight.len() < capacity.steps && !self.in_flight.back().is_some_and(|owners| self.wants_logits(owners)) {
            Pool::ALL.into_iter().filter(|&pool| capacity.of(pool) > 0).try_for_each(|pool| self.reserve(pool))?;
            let mut owners = self.spare_owners.pop().unwrap_or_default();
            if !self.scheduler.schedule(&mut self.step, &mut owners) {
                self.spare_owners.push(owners);
                break;
            }
            self.backend.submit(&self.step)?;
            self.in_flight.push_back(owners);
            self.steps += 1;
        }
        Ok(())
    }

    /// Takes device memory for the next step. If the device refuses, the scheduler treats the pool as full.
    fn reserve(&mut self, pool: Pool) -> Result<()> {
        let wanted = self.scheduler.wanted(pool);
        if wanted > self.reserved[pool] {
            self.reserved[pool] = self.backend.reserve(pool, wanted)?;
            if self.reserved[pool] < wanted {
                self.scheduler.limit(pool, self.reserved[pool]);
            }
        }
        Ok(())
    }

    fn collect_step(&mut self) -> Result<()> {
        if !self.scheduler.aborted.is_empty() {
            for request in std::mem::take(&mut self.scheduler.aborted) {
                let error = anyhow!(
                    "the device is out of memory: its cache holds {} tokens, too few for this prompt; \
                     shorten it, or close other programs that use the device",
                    self.reserved[Pool::Pages] * PAGE
                );
                self.remove_request(request);
                self.outputs.push_back(Err(Failure { request, error }));
            }
            return Ok(());
        }
        let mut owners = self.in_flight.pop_front().context("an earlier step failed")?;
        self.backend.collect(&mut self.choices)?;
        let logits = if self.wants_logits(&owners) { self.backend.read(self.logits)? } else { None };
        for pick in 0..owners.len() {
            let (owner, request, choice) = (owners[pick], owners[pick].request, self.choices[pick]);
            // A request that has ended may still have picks in the steps that were in flight.
            let Some(state) = self.states.get_mut(&request) else { continue };
            if !self.scheduler.postprocess(owner, choice.token) {
                continue;
            }
            if self.scheduler.is_out_of_room(owner) {
                state.remaining = 1;
            }
            let top = self.choices.len() / owners.len() - 1;
            let mut output =
                state.process_token(owner, choice, &self.choices[owners.len() + pick * top..], &self.generation.end_tokens);
            if let Ok(Some(output)) = &mut output
                && state.outputs_with_logits > 0
            {
                state.outputs_with_logits -= 1;
                output.logits = logits.as_ref().map(|logits| logits[pick * self.output_width..][..self.output_width].to_vec());
                if let Some(embedding) = &self.embedding {
                    output.embedding = output.logits.take();
                    output.embedding.iter_mut().filter(|_| embedding.normalize).for_each(|vector| normalize(vector));
                }
            }
            if state.grammar.is_some() && self.scheduler.set_mask(request, state.mask.take(), matches!(output, Ok(None))) {
                let in_flight = self.in_flight.iter_mut().chain([&mut owners]).flatten();
                in_flight.filter(|owner| owner.request == request).for_each(|owner| owner.request = NO_REQUEST);
            }
            let Some(output) = output.transpose() else { continue };
            if !output.as_ref().is_ok_and(|output| output.finish.is_none()) {
                self.remove_request(request);
            }
            // A GPU's tiles can carry a NaN to earlier positions, whose pages other prompts could match.
            if !choice.logprob.is_finite() {
                self.scheduler.reset_prefix_cache();
            }
            self.outputs.push_back(output.map_err(|error| Failure { request, error }));
        }
        self.spare_owners.push(owners);
        Ok(())
    }
}

/// The tokens of one request, as they come. It ends after an error.
pub struct Generating<'a> {
    engine: &'a mut Engine,
    id: RequestId,
}

impl Iterator for Generating<'_> {
    type Item = Result<Output>;

    fn next(&mut self) -> Option<Self::Item> {
        self.engine.next_output().transpose()
    }
}

impl Drop for Generating<'_> {
    fn drop(&mut self) {
        self.engine.cancel(self.id);
    }
}
