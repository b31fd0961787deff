//! Makes requests, checks them and queues them.

use super::Engine;
use crate::{
    generate::{
        Request, RequestId,
        request::{check_prompt, check_tokens},
        request_state::RequestState,
        rng::Xorshift,
        schema::{Grammar, Guide, Schemas},
        sequence::{SamplingParams, Sequence, Task},
        stops::StopStrings,
    },
    graph::{LogitsProcessor, MAX_TOP},
    text::{ChatOptions, Generation, Message, NO_TOKENIZER, chat::AnswerParser},
};
use anyhow::{Context, Result, ensure};

impl Engine {
    /// Continues these ids with the model's own sampling settings, until an end token.
    pub fn request(&self, prompt: Vec<u32>) -> Request {
        let Generation { sampling, presence_penalty, frequency_penalty, ref stop, .. } = self.generation;
        Request {
            prompt,
            max_tokens: None,
            sampling,
            seed: 0,
            stop: if self.tokenizer.is_some() { stop.clone() } else { Vec::new() },
            ignore_eos: false,
            logits: false,
            schema: None,
            answer_format: None,
            top_logprobs: 0,
            presence_penalty,
            frequency_penalty,
            logit_bias: Vec::new(),
            cache_salt: 0,
        }
    }

    /// As [`Self::request`], for a text.
    pub fn text_request(&self, text: &str) -> Result<Request> {
        Ok(self.request(self.tokenizer()?.encode_prompt(text)?))
    }

    /// As [`Self::request`], for the assistant's next turn. Any reasoning comes apart from the text.
    pub fn chat_request(&self, messages: &[Message]) -> Result<Request> {
        self.chat_request_with(messages, &ChatOptions::default())
    }

    /// As [`Self::chat_request`], with tools and other inputs for the template.
    pub fn chat_request_with(&self, messages: &[Message], options: &ChatOptions) -> Result<Request> {
        let prompt = self.tokenizer()?.encode_chat_with(messages, options)?;
        Ok(Request { answer_format: Some(self.tokenizer()?.answer_format(messages, options, &prompt)?), ..self.request(prompt) })
    }

    /// Queues a request, to run in a batch with the others. Its schema and its tools are compiled here.
    pub fn add(&mut self, mut request: Request) -> Result<RequestId> {
        let guide = Grammar::take(&mut request).map(|grammar| self.guide(&grammar, !request.ignore_eos)).transpose()?;
        self.add_guided(request, guide)
    }

    /// As [`Self::add`], but `guide` is a grammar that is compiled already, and the request's own schema is ignored.
    pub(crate) fn add_guided(&mut self, request: Request, guide: Option<Guide>) -> Result<RequestId> {
        let Request {
            prompt,
            max_tokens,
            sampling,
            seed,
            stop,
            ignore_eos,
            logits,
            schema: _,
            answer_format,
            top_logprobs,
            presence_penalty,
            frequency_penalty,
            mut logit_bias,
            cache_salt,
        } = request;
        self.check_prompt(&prompt)?;
        sampling.check()?;
        ensure!(max_tokens != Some(0), "the token limit must be at least 1");
        ensure!(stop.iter().all(|stop| !stop.is_empty()), "a stop string cannot be empty");
        if !stop.is_empty() {
            self.tokenizer().context("stop strings need a tokenizer")?;
        }
        ensure!(top_logprobs <= MAX_TOP, "`top_logprobs` is at most {MAX_TOP}, not {top_logprobs}");
        if let Some(banned) = answer_format.as_ref().and_then(|format| format.banned_token) {
            logit_bias.retain(|&(id, _)| id != banned);
            logit_bias.push((banned, -100.0));
        }
        for &id in self.generation.suppress_tokens.iter().filter(|&&id| (id as usize) < self.vocab) {
            if logit_bias.iter().all(|&(biased, _)| biased != id) {
                logit_bias.push((id, -100.0));
            }
        }
        logit_bias.sort_unstable_by_key(|&(id, _)| id);
        let mut processor =
            LogitsProcessor { generated: prompt.len(), presence_penalty, frequency_penalty, bias: logit_bias.into(), mask: None };
        processor.check(self.vocab)?;

        let count = (self.context - prompt.len()).max(1).min(max_tokens.unwrap_or(usize::MAX));
        let (top, stream) = (top_logprobs.min(self.vocab), self.tokenizer.as_ref().map(|tokenizer| tokenizer.stream(&prompt)));
        // The model's own stop strings would cut the JSON short.
        let has_schema = guide.as_ref().is_some_and(Guide::has_schema);
        let stops = StopStrings::new(if has_schema && stop == self.generation.stop { Vec::new() } else { stop });
        let mut state = RequestState {
            ends_at_eos: !ignore_eos,
            outputs_with_logits: usize::from(logits),
            top,
            stream,
            stops,
            parser: answer_format.map(|format| AnswerParser::new(format, has_schema)),
            ..RequestState::ids(count)
        };
        guide.map(|grammar| state.set_grammar(grammar)).transpose()?;
        processor.mask = state.mask.take();
        let task = Task::Generate(SamplingParams { count, sampling, rng: Xorshift::new(seed), processor, top });
        self.enqueue(prompt, task, cache_salt, state)
    }

    /// Queues a text to be scored. Each token but the first comes back as an output, with its log-probability.
    pub fn add_scoring(&mut self, tokens: Vec<u32>) -> Result<RequestId> {
        self.add_scoring_with(tokens, 0)
    }

    /// As [`Self::add_scoring`], with the `top` likeliest tokens in each place.
    pub(crate) fn add_scoring_with(&mut self, tokens: Vec<u32>, top: usize) -> Result<RequestId> {
        let top = top.min(self.vocab);
        ensure!(tokens.len() >= 2, "scoring needs at least two tokens");
        let remaining = tokens.len() - 1;
        check_tokens(&tokens, remaining, self.context, self.vocab)?;
        self.enqueue(tokens, Task::Score { top }, 0, RequestState { top, ..RequestState::ids(remaining) })
    }

    /// As [`Self::add_scoring`], and each output has the logits that its token was scored by.
    pub(crate) fn add_scoring_with_logits(&mut self, tokens: Vec<u32>) -> Result<RequestId> {
        let id = self.add_scoring(tokens)?;
        self.states.entry(id).and_modify(|state| state.outputs_with_logits = state.remaining);
        Ok(id)
    }

    /// Fails on a prompt that is empty, is longer than the context or has an id past the vocabulary.
    pub fn check_prompt(&self, prompt: &[u32]) -> Result<()> {
        check_prompt(prompt, self.context, self.vocab)
    }

    /// Fails on a schema that [`Self::add`] would refuse. The first schema also indexes the vocabulary, so a call with
    /// `true` spares a later request that wait.
    pub fn check_schema(&mut self, schema: serde_json::Value) -> Result<()> {
        self.guide(&Grammar { schema: Some(schema), format: None }, true).map(drop)
    }

    fn guide(&mut self, grammar: &Grammar, ends_at_eos: bool) -> Result<Guide> {
        let compile = || {
            let schemas = match self.schemas.take() {
                Some(schemas) => schemas,
                None => {
                    let tokenizer = self.tokenizer.as_ref().context(NO_TOKENIZER).context("a schema needs a tokenizer")?;
                    Schemas::new(tokenizer, self.vocab, &self.generation.end_tokens)?
                }
            };
            self.schemas.insert(schemas).compile(grammar, || true)
        };
        Ok(self.grammars.get_or_compile(grammar.key()?, compile)?.fork(ends_at_eos))
    }

    pub(super) fn enqueue(&mut self, tokens: Vec<u32>, task: Task, cache_salt: u64, state: RequestState) -> Result<RequestId> {
        self.check_output(&task)?;
        let mut sequence = Sequence::new(RequestId(self.next_id), tokens, task);
        sequence.salt.user = cache_salt;
        ensure!(
            self.scheduler.free_sequences() > 0,
            "the cache has no room for another sequence beside those that `forward` holds; forget some"
        );
        let (needed, room) = (sequence.final_length(), self.scheduler.free_slots());
        ensure!(
            needed <= room,
            "the request needs {needed} tokens of the cache, and the sequences that `forward` holds leave {room}; forget some"
        );
        Ok(self.start(sequence, state))
    }
}
