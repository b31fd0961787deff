//! Drives a back end with the scheduler's steps, keeping several in flight.

mod forward;

pub use forward::{Feed, Prediction};

use super::{
    Failure, Output, Request, RequestId, Usage,
    coins::Coins,
    request::Answer,
    scheduler::{Goal, Scheduler, Sequence},
    stops::Stops,
};
use crate::{
    checkpoint::Generation,
    graph::{Backend, Choice, Graph, Stats, Step, Timing, Value},
    text::{Message, Tokenizer},
};
use anyhow::{Context, Result, anyhow, bail, ensure};
use std::collections::{HashMap, VecDeque};

/// A model on a device, ready for requests.
pub struct Engine {
    backend: Box<dyn Backend>,
    tokenizer: Option<Tokenizer>,
    generation: Generation,
    logits: Value,
    vocab: usize,
    context: usize,

    scheduler: Scheduler,
    answers: HashMap<RequestId, Answer>,
    next_id: u64,
    step: Step,
    /// For each step in flight, the request behind each pick.
    flying: VecDeque<Vec<RequestId>>,
    spare_owners: Vec<Vec<RequestId>>,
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
        Self {
            scheduler: Scheduler::new(backend.capacity()),
            backend,
            tokenizer,
            generation,
            logits: graph.logits(),
            vocab: graph[graph.logits()].width,
            context,
            answers: HashMap::new(),
            next_id: 0,
            step: Step::default(),
            flying: VecDeque::new(),
            spare_owners: Vec::new(),
            choices: Vec::new(),
            outputs: VecDeque::new(),
        }
    }

    /// The device, in words.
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

    /// Any of these ends an answer.
    pub fn end_tokens(&self) -> &[u32] {
        &self.generation.end_tokens
    }

    /// The most tokens in one step.
    pub fn chunk(&self) -> usize {
        self.backend.capacity().rows
    }

    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_ref().context(crate::text::NO_TOKENIZER)
    }

    /// Gives a model from [`Self::from_graph`] its tokenizer, and its end tokens and sampling defaults.
    pub fn with_text(self, tokenizer: Option<Tokenizer>, generation: Generation) -> Self {
        Self { tokenizer, generation, ..self }
    }

    pub fn stats(&self) -> Stats {
        self.backend.stats()
    }

    pub fn usage(&self) -> Usage {
        self.scheduler.usage()
    }

    /// What profiling has gathered since the last call.
    pub fn take_timings(&mut self) -> Vec<Timing> {
        self.backend.take_timings()
    }

    /// Continues these ids with the model's own sampling settings, until an end token.
    pub fn request(&self, prompt: Vec<u32>) -> Request {
        let sampling = self.generation.sampling;
        Request {
            prompt,
            max_tokens: None,
            sampling,
            seed: 0,
            stop: Vec::new(),
            ignore_eos: false,
            logits: false,
            schema: None,
            top_logprobs: 0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
        }
    }

    /// As [`Self::request`], for a text.
    pub fn text_request(&self, text: &str) -> Result<Request> {
        Ok(self.request(self.tokenizer()?.encode_prompt(text)?))
    }

    /// As [`Self::request`], for the assistant's next turn.
    pub fn chat_request(&self, messages: &[Message]) -> Result<Request> {
        Ok(self.request(self.tokenizer()?.encode_chat(messages)?))
    }

    /// Streams the tokens of one request. Dropping the stream cancels it.
    pub fn generate(&mut self, request: Request) -> Result<Generating<'_>> {
        ensure!(self.answers.is_empty(), "other requests are in progress; use `add` and `next_output`");
        Ok(Generating { id: self.add(request)?, engine: self })
    }

    /// Queues a request, to run in a batch with the others.
    pub fn add(&mut self, request: Request) -> Result<RequestId> {
        let Request { prompt, max_tokens, sampling, seed, stop, ignore_eos, logits, .. } = request;
        ensure!(request.schema.is_none(), "`schema` is not supported");
        ensure!(request.top_logprobs == 0, "`top_logprobs` is not supported");
        ensure!(request.presence_penalty == 0.0, "`presence_penalty` is not supported");
        ensure!(request.frequency_penalty == 0.0, "`frequency_penalty` is not supported");
        ensure!(request.logit_bias.is_empty(), "`logit_bias` is not supported");
        self.check_prompt(&prompt)?;
        sampling.check()?;
        ensure!(max_tokens != Some(0), "the token limit must be at least 1");
        ensure!(stop.iter().all(|stop| !stop.is_empty()), "a stop string cannot be empty");
        if !stop.is_empty() {
            self.tokenizer().context("stop strings need a tokenizer")?;
        }
        let count = (self.context - prompt.len()).max(1).min(max_tokens.unwrap_or(usize::MAX));
        let stream = self.tokenizer.as_ref().map(|tokenizer| tokenizer.stream(&prompt));
        let answer = Answer { remaining: count, ends_at_eos: !ignore_eos, wants_logits: logits, stream, stops: Stops::new(stop) };
        self.enqueue(prompt, Goal::Generate { sampling, coins: Coins::new(seed), count }, answer)
    }

    /// Queues a text to be scored. Each token but the first comes back as an output, with its log-probability.
    pub fn add_scoring(&mut self, tokens: Vec<u32>) -> Result<RequestId> {
        ensure!(tokens.len() >= 2, "scoring needs at least two tokens");
        let remaining = tokens.len() - 1;
        self.check_tokens(&tokens, remaining)?;
        self.enqueue(tokens, Goal::Score, Answer::ids(remaining))
    }

    /// Fails on a prompt that is empty, is longer than the context or has an id past the vocabulary.
    pub fn check_prompt(&self, prompt: &[u32]) -> Result<()> {
        ensure!(!prompt.is_empty(), "the prompt is empty");
        self.check_tokens(prompt, prompt.len())
    }

    /// Frees a request's pages at once. It gives no more outputs.
    pub fn cancel(&mut self, id: RequestId) {
        self.retire(id);
        self.outputs.retain(|output| output.as_ref().map_or_else(|failure| failure.request, |output| output.request) != id);
    }

    /// The next token of any request, or `None` when all are finished.
    ///
    /// An error ends every request in progress. [`Self::step`] lets the others go on.
    pub fn next_output(&mut self) -> Result<Option<Output>> {
        while self.outputs.is_empty() && !self.answers.is_empty() {
            self.advance()?;
        }
        self.outputs.pop_front().transpose().map_err(|failure| failure.error).inspect_err(|_| self.abandon())
    }

    /// Waits for at most one step of the device, and returns what came of it, which may be nothing. Requests may be
    /// added and cancelled between calls.
    ///
    /// A [`Failure`] ends its own request. An error means that the device has failed, and ends them all.
    pub fn step(&mut self) -> Result<Vec<Result<Output, Failure>>> {
        if self.outputs.is_empty() && !self.answers.is_empty() {
            self.advance()?;
        }
        Ok(self.outputs.drain(..).collect())
    }

    fn advance(&mut self) -> Result<()> {
        self.submit_steps().and_then(|()| self.collect_step()).inspect_err(|_| self.abandon())
    }

    fn check_tokens(&self, tokens: &[u32], positions: usize) -> Result<()> {
        ensure!(positions <= self.context, "the prompt has {positions} tokens, but the context holds {}", self.context);
        match tokens.iter().find(|&&id| id as usize >= self.vocab) {
            Some(id) => bail!("token id {id} is out of range: the model has {} tokens", self.vocab),
            None => Ok(()),
        }
    }

    fn enqueue(&mut self, tokens: Vec<u32>, goal: Goal, answer: Answer) -> Result<RequestId> {
        let sequence = Sequence { id: RequestId(self.next_id), tokens, goal };
        let (needed, room) = (sequence.positions(), self.scheduler.room());
        ensure!(
            needed <= room,
            "the request needs {needed} tokens of the cache, and the sequences that `forward` holds leave {room}; forget some"
        );
        Ok(self.start(sequence, answer))
    }

    /// `sequence` has the id `next_id`.
    fn start(&mut self, sequence: Sequence, answer: Answer) -> RequestId {
        let id = sequence.id;
        self.next_id += 1;
        self.scheduler.add(sequence);
        self.answers.insert(id, answer);
        id
    }

    fn retire(&mut self, id: RequestId) {
        self.scheduler.cancel(id);
        self.answers.remove(&id);
    }

    fn abandon(&mut self) {
        self.answers.drain().for_each(|(id, _)| self.scheduler.cancel(id));
        self.outputs.clear();
    }

    fn wants_logits(&self, owners: &[RequestId]) -> bool {
        owners.iter().any(|id| self.answers.get(id).is_some_and(|answer| answer.wants_logits))
    }

    fn submit_steps(&mut self) -> Result<()> {
        // A later step would overwrite logits that are still to be read.
        while self.flying.len() < self.backend.capacity().steps
            && !self.flying.back().is_some_and(|owners| self.wants_logits(owners))
        {
            let mut owners = self.spare_owners.pop().unwrap_or_default();
            if !self.scheduler.next_step(&mut self.step, &mut owners) {
                self.spare_owners.push(owners);
                break;
            }
            self.backend.submit(&self.step)?;
            self.flying.push_back(owners);
        }
        Ok(())
    }

    fn collect_step(&mut self) -> Result<()> {
        let owners = self.flying.pop_front().context("an earlier step failed")?;
        self.backend.collect(&mut self.choices)?;
        let logits = if self.wants_logits(&owners) { self.backend.read(self.logits)? } else { None };
        for (pick, &id) in owners.iter().enumerate() {
            // The steps that were in flight when a request ended have picks that nobody wants.
            let Some(answer) = self.answers.get_mut(&id) else { continue };
            let choice = self.choices[pick];
            if !choice.logprob.is_finite() {
                let error = anyhow!("the model's logits are not finite; its weights may be damaged");
                self.retire(id);
                self.outputs.push_back(Err(Failure { request: id, error }));
                continue;
            }
            self.scheduler.tell(id, choice.token);
            let mut output = answer.take(id, choice, &self.generation.end_tokens)?;
            if std::mem::take(&mut answer.wants_logits) {
                output.logits = logits.as_ref().map(|logits| logits[pick * self.vocab..][..self.vocab].to_vec());
            }
            if output.finish.is_some() {
                self.retire(id);
            }
            self.outputs.push_back(Ok(output));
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
