//! One request as the scheduler sees it: its tokens, its block table, and how far it has been computed.
//!
//! A *pick* is a row of a step that gets logits and yields a token. Tokens are sampled on the device, and several steps
//! may be in flight, so a sequence can be scheduled past the last token that the host has seen.

use super::{
    RequestId,
    block_manager::{BlockManager, BlockTable, Salt},
    prompt_lookup::PromptLookup,
    rng::Xorshift,
};
use crate::graph::{Draw, LogitsProcessor, PAGE, Pick, Rule, Sampling, Step, Token};
use std::{collections::VecDeque, sync::Arc};

/// A chat template may write the last few tokens of a prompt differently once the answer follows, such as an open `<think>`.
const UNSTABLE_TOKENS: usize = 8;

/// The request that a pick belongs to.
#[derive(Clone, Copy, Debug)]
pub struct PickOwner {
    pub request: RequestId,
    /// The position of the pick's row. The token that it yields has the next position.
    pub position: usize,
    /// The number of prompt tokens that were found in the prefix cache.
    pub cached: usize,
}

pub struct Sequence {
    pub id: RequestId,
    pub task: Task,
    /// The tokens that the host knows: the prompt, then the sampled tokens that have come back.
    pub tokens: Vec<u32>,
    prompt_length: usize,
    /// The number of positions that are in the KV cache, or in a step that is in flight.
    pub computed: usize,
    pub block_table: BlockTable,
    pub salt: Salt,
    /// The number of prompt tokens that were found in the prefix cache.
    cached: usize,
    /// Proposes drafts, if speculation is on.
    pub lookup: Option<PromptLookup>,
    /// The draft tokens that were scheduled after `tokens`, and are not verified yet.
    draft: VecDeque<u32>,
    /// The position of the row before the draft.
    draft_start: usize,
}

pub enum Task {
    Generate(SamplingParams),
    /// Gives the log-probability of every token but the first, each with the `top` likeliest.
    Score {
        top: usize,
    },
    /// For `Engine::forward`: computes the rest of the parked sequence `name`, and picks the likeliest next token.
    Extend {
        name: usize,
    },
    /// Picks its last row, for the pooled output. A `whole` sequence is not cut into chunks.
    Embed {
        whole: bool,
    },
}

pub struct SamplingParams {
    /// The most tokens to generate.
    pub count: usize,
    pub sampling: Sampling,
    /// The generator's next number samples the first token that the host does not know. Each position has its own number,
    /// so the text does not depend on how rows are batched into steps.
    pub rng: Xorshift,
    /// The processor's mask, if any, is valid only for the first token that the host does not know.
    pub processor: LogitsProcessor,
    /// How many of the likeliest tokens each pick reports.
    pub top: usize,
}

impl Sequence {
    pub fn new(id: RequestId, tokens: Vec<u32>, task: Task) -> Self {
        let (prompt_length, block_table, draft) = (tokens.len(), BlockTable::default(), VecDeque::new());
        Self {
            id,
            task,
            tokens,
            prompt_length,
            computed: 0,
            block_table,
            salt: Salt::default(),
            cached: 0,
            lookup: None,
            draft,
            draft_start: 0,
        }
    }

    /// Goes on under the id of `next`, with its tokens as more of the prompt.
    pub fn followed_by(mut self, next: Self) -> Self {
        self.tokens.extend(next.tokens);
        Self { id: next.id, prompt_length: self.tokens.len(), ..self }
    }

    pub fn generates(&self) -> bool {
        matches!(self.task, Task::Generate(_))
    }

    /// Whether a grammar masks its logits.
    pub fn is_masked(&self) -> bool {
        matches!(&self.task, Task::Generate(params) if params.processor.mask.is_some())
    }

    /// The value of `computed` at the end. The last token that is generated or scored never enters the model.
    pub fn final_length(&self) -> usize {
        match &self.task {
            Task::Generate(params) => self.prompt_length + params.count - 1,
            Task::Score { .. } => self.prompt_length - 1,
            Task::Extend { .. } | Task::Embed { .. } => self.prompt_length,
        }
    }

    /// How far it can be computed from the tokens that the host knows.
    pub fn known_length(&self) -> usize {
        self.tokens.len().min(self.final_length())
    }

    /// The length that it must reserve to make progress: its whole prompt in prefill, and one more token in decoding.
    pub fn needed_length(&self) -> usize {
        self.final_length().min(self.computed + 1).max(self.known_length())
    }

    /// Whether all its rows have been scheduled, and no rejected draft can undo that.
    pub fn is_fully_scheduled(&self) -> bool {
        self.computed == self.final_length() && self.draft.is_empty()
    }

    pub fn is_decoding(&self) -> bool {
        self.generates() && self.computed + 1 >= self.tokens.len()
    }

    pub fn has_picks_in_flight(&self) -> bool {
        self.computed >= self.tokens.len()
    }

    /// Whether the host must see a pick first, to compute the next mask or to verify a draft.
    pub fn is_blocked(&self) -> bool {
        self.has_picks_in_flight() && (self.is_masked() || !self.draft.is_empty())
    }

    /// The length of the draft that it proposes now, or 0.
    pub fn draft_length(&self) -> usize {
        let length = self.lookup.as_ref().filter(|_| !self.is_masked()).map(PromptLookup::length);
        length.filter(|length| self.computed + length < self.final_length()).unwrap_or(0)
    }

    /// Starts again if its length has crossed `short_context`, as `transformers` does. Its picks must come back first.
    pub fn match_length(&mut self, short_context: usize, blocks: &mut BlockManager) {
        let is_long = self.needed_length() > short_context;
        if is_long != self.salt.is_long && !self.has_picks_in_flight() {
            self.preempt(blocks);
            self.salt.is_long = is_long;
        }
    }

    /// Skips the tokens that the prefix cache has.
    pub fn skip_cached(&mut self, blocks: &mut BlockManager) {
        self.block_table.set_prompt_checkpoint(self.prompt_length.saturating_sub(UNSTABLE_TOKENS));
        // The last token must run for its logits, and its pick is stored in its page, so that page is never shared.
        let shareable = &self.tokens[..self.tokens.len() - 1];
        if shareable.len() / PAGE > self.computed / PAGE {
            let computed = blocks.skip_cached(&mut self.block_table, self.salt, shareable, self.computed);
            if self.tokens.len() == self.prompt_length {
                self.cached += computed - self.computed;
            }
            self.computed = computed;
        }
    }

    /// Gives up the memory that no rewind can need any more. With `share`, its full pages enter the prefix cache first.
    pub fn commit(&mut self, blocks: &mut BlockManager, share: bool) {
        let settled = if self.draft.is_empty() { self.computed.min(self.tokens.len() - 1) } else { self.draft_start };
        if share {
            blocks.cache(&mut self.block_table, self.salt, &self.tokens[..settled]);
        }
        blocks.release_before(&mut self.block_table, settled);
    }

    /// Frees its pages. Its tokens stay, to be computed again later.
    pub fn preempt(&mut self, blocks: &mut BlockManager) {
        blocks.deallocate(&mut self.block_table);
        blocks.release_retired();
        self.computed = 0;
        if self.tokens.len() == self.prompt_length {
            self.cached = 0;
        }
    }

    /// Adds its next `rows` to `step`, and an owner for each pick. In decoding, every row after the first is a draft token.
    /// With `share`, the state at the end of each page of the answer is kept for a while, as that may be the last.
    pub fn add_to_step(
        &mut self,
        rows: usize,
        blocks: &mut BlockManager,
        share: bool,
        step: &mut Step,
        owners: &mut Vec<PickOwner>,
    ) {
        if let Some(lookup) = self.lookup.as_ref().filter(|_| self.is_decoding()) {
            self.draft.extend(lookup.guesses(&self.tokens).take(rows - 1));
            self.draft_start = self.computed;
        }
        let (known_end, positions) = (self.tokens.len(), self.computed..self.computed + rows);
        let snapshot = !self.draft.is_empty() || share && self.is_decoding() && self.computed.is_multiple_of(PAGE);
        let state = blocks.allocate(&mut self.block_table, positions.start, positions.end, snapshot);
        let token = |position: usize| self.tokens.get(position).or_else(|| self.draft.get(position - known_end));
        let tokens = positions.clone().map(|position| token(position).map_or(Token::Picked, |&id| Token::Id(id)));
        let rows_of_step = step.push_with(tokens, self.computed, &self.block_table.pages, self.block_table.window_pages(), state);
        for (row, position) in rows_of_step.zip(positions) {
            let rule = match &self.task {
                Task::Score { top } => {
                    step.top = step.top.max(*top);
                    Rule::Score(self.tokens[position + 1])
                }
                // The next token is known already, so this row needs no logits.
                _ if position + 1 < known_end => continue,
                Task::Extend { .. } | Task::Embed { .. } => Rule::GREEDY,
                Task::Generate(SamplingParams { sampling, rng, processor, top, .. }) => {
                    step.processors.extend(processor.is_on().then(|| (step.picks.len(), processor.clone())));
                    step.top = step.top.max(*top);
                    Rule::Sample(Draw { sampling: *sampling, uniform: rng.peek(position + 1 - known_end) })
                }
            };
            step.picks.push(Pick { row, rule });
            owners.push(PickOwner { request: self.id, position, cached: self.cached });
        }
        step.longest = step.longest.max(self.needed_length());
        self.computed += rows;
    }

    /// Appends the token that was sampled at `position`, unless that row followed a rejected draft token: that returns false.
    pub fn append_token(&mut self, position: usize, token: u32, blocks: &mut BlockManager) -> bool {
        let Task::Generate(params) = &mut self.task else { return true };
        if position >= self.computed {
            return false;
        }
        params.rng.next_uniform();
        self.tokens.push(token);
        if self.draft.pop_front().is_some_and(|guess| guess != token) {
            self.draft.clear();
            // A recurrent state goes back to before the draft, and the next step feeds the accepted tokens again.
            self.computed = blocks.rewind(&mut self.block_table, position + 1);
        }
        if let Some(lookup) = &mut self.lookup {
            lookup.observe(&self.tokens);
        }
        true
    }

    /// Gives up the picks in flight, and with `drop_last` also the last token.
    pub fn discard_picks(&mut self, drop_last: bool, blocks: &mut BlockManager) {
        self.draft.clear();
        if drop_last {
            self.tokens.pop();
            self.lookup = None;
        }
        self.computed = blocks.rewind(&mut self.block_table, self.computed.min(self.tokens.len() - 1));
        if self.computed == 0 {
            self.preempt(blocks);
        }
        blocks.release_retired();
    }

    pub fn set_mask(&mut self, mask: Option<Arc<[u32]>>) {
        if let Task::Generate(params) = &mut self.task {
            params.processor.mask = mask;
        }
    }
}
