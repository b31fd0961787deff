//! Continuous batching with chunked prefill: [`Scheduler::schedule`] fills a step, and [`Scheduler::postprocess`] takes
//! its tokens back. A row is one token of a step, and a pick is a row that gets logits.
//!
//! The scheduler sees no tensor and no text, so the engine decides when a sequence has ended, and removes it.

use super::{
    RequestId, Usage,
    block_manager::BlockManager,
    policy::{MAX_DRAFTING_SEQUENCES, Policy},
    prompt_lookup::{MAX_DRAFT_TOKENS, PromptLookup},
    sequence::{PickOwner, Sequence, Task},
};
use crate::graph::{Capacity, PAGE, Pool, Step, pages_for_window};
use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

/// The most query-key pairs in one prefill chunk. Deep in a context, chunks shrink to stay under the GPU driver's watchdog.
const MAX_ATTENTION_PAIRS: usize = 512 * 8192;

pub struct Scheduler {
    capacity: Capacity,
    policy: Policy,
    blocks: BlockManager,
    /// In the order of their ids, since only the youngest of the running sequences ever comes back.
    waiting: VecDeque<Sequence>,
    /// The oldest sequence comes first.
    running: Vec<Sequence>,
    /// The sequences of `Engine::forward`, which keep their pages between calls.
    parked: HashMap<usize, Sequence>,
    /// Counts the steps. They take turns at who comes first, so that nobody starves.
    turn: usize,
    /// The sequences that the cache could not grow to hold. The engine reports them as failed.
    pub aborted: Vec<RequestId>,
}

/// The rows that a step can still give to prefill and to drafts.
struct TokenBudget {
    prefill: usize,
    draft: usize,
}

impl Scheduler {
    pub fn new(capacity: Capacity, policy: Policy) -> Self {
        Self {
            capacity,
            policy: Policy { batch: policy.batch.min(capacity.picks), ..policy },
            blocks: BlockManager::new(capacity),
            waiting: VecDeque::new(),
            running: Vec::new(),
            parked: HashMap::new(),
            turn: 0,
            aborted: Vec::new(),
        }
    }

    /// The sequence's id must be above all earlier ones, and its final length from 1 to [`Self::free_slots`].
    pub fn add(&mut self, mut sequence: Sequence) {
        Pool::ALL.into_iter().for_each(|pool| self.lift_limit(pool));
        if self.policy.speculate && sequence.generates() && !sequence.is_masked() {
            sequence.lookup = Some(PromptLookup::new(self.capacity.steps > 1));
        }
        let Task::Extend { name } = sequence.task else { return self.waiting.push_back(sequence) };
        if let Some(parked) = self.parked.remove(&name) {
            sequence = parked.followed_by(sequence);
        }
        self.running.push(sequence);
    }

    pub fn remove(&mut self, id: RequestId) {
        if let Some(index) = self.running.iter().position(|sequence| sequence.id == id) {
            self.blocks.deallocate(&mut self.running.remove(index).block_table);
        } else if let Ok(index) = self.waiting.binary_search_by_key(&id, |sequence| sequence.id) {
            self.waiting.remove(index);
        }
        self.blocks.release_retired();
    }

    /// Fills `step`, and `owners` with an entry for each pick. Returns false if there is no work until more picks come back.
    pub fn schedule(&mut self, step: &mut Step, owners: &mut Vec<PickOwner>) -> bool {
        step.clear();
        owners.clear();
        for sequence in &mut self.running {
            sequence.match_length(self.capacity.short_context, &mut self.blocks);
        }
        if self.blocks.needs_checkpoints() {
            self.running.iter_mut().for_each(|sequence| self.blocks.cancel_short_reservation(&mut sequence.block_table));
            self.running.iter_mut().for_each(|sequence| skip_cached(self.policy, sequence, &mut self.blocks));
            self.blocks.release_retired();
        }
        if self.reserve_or_preempt() {
            self.admit_waiting();
        }
        let order = self.priority_order();
        let mut budget = self.token_budget(&order);
        for index in order {
            let rows = self.rows_for(index, step, &mut budget);
            let sequence = &mut self.running[index];
            let length = sequence.computed + rows;
            if rows > 0 && step.pages.len() + length.div_ceil(PAGE) <= self.capacity.listed_pages() {
                let share = shares(self.policy, sequence);
                sequence.add_to_step(rows, &mut self.blocks, share, step, owners);
                sequence.commit(&mut self.blocks, share);
            }
        }
        // A generating sequence stays until its last tokens come back, so that their pages can enter the prefix cache.
        for mut done in self.running.extract_if(.., |sequence| sequence.is_fully_scheduled() && !sequence.generates()) {
            if let Task::Extend { name } = done.task {
                self.parked.insert(name, done);
            } else {
                self.blocks.deallocate(&mut done.block_table);
            }
        }
        self.blocks.release_retired();
        !step.tokens.is_empty()
    }

    /// Takes the token of a pick. Returns false if its row followed a rejected draft token, so that it means nothing.
    /// All the picks of a step must be given before the next call of [`Self::schedule`].
    pub fn postprocess(&mut self, owner: PickOwner, token: u32) -> bool {
        let Some(sequence) = self.running.iter_mut().find(|sequence| sequence.id == owner.request) else { return true };
        let accepted = sequence.append_token(owner.position, token, &mut self.blocks);
        sequence.commit(&mut self.blocks, shares(self.policy, sequence));
        self.blocks.release_retired();
        accepted
    }

    /// Gives a sequence its grammar's mask for the next token. With `resample`, that token takes the place of its last one.
    ///
    /// A sequence that had no mask may have run ahead without this one. It then goes back to the tokens that the host knows,
    /// and this returns true: its picks in flight mean nothing.
    pub fn set_mask(&mut self, id: RequestId, mask: Option<Arc<[u32]>>, resample: bool) -> bool {
        let Some(sequence) = self.running.iter_mut().find(|sequence| sequence.id == id) else { return false };
        let goes_back = resample || mask.is_some() && sequence.has_picks_in_flight();
        sequence.set_mask(mask);
        if goes_back {
            sequence.discard_picks(resample, &mut self.blocks);
        }
        goes_back
    }

    /// Reserves the next KV slots of each running sequence, the oldest first. While none can get them, the youngest is
    /// preempted. Returns whether all that still run have their slots.
    fn reserve_or_preempt(&mut self) -> bool {
        loop {
            let mut stalled = 0;
            for sequence in &mut self.running {
                let length = sequence.needed_length();
                stalled += usize::from(!self.blocks.reserve(&mut sequence.block_table, length));
            }
            if stalled == 0 || stalled < self.running.len() {
                return stalled == 0;
            }
            // A sequence is recomputed from its tokens, so they must all have come back first.
            let can_preempt = |sequence: &mut Sequence| !(sequence.generates() && sequence.has_picks_in_flight());
            let Some(mut youngest) = self.running.pop_if(can_preempt) else { return false };
            youngest.preempt(&mut self.blocks);
            // Nothing can make room for the last sequence, and only a generating sequence can be recomputed.
            if self.running.is_empty() || !youngest.generates() {
                self.aborted.push(youngest.id);
            } else {
                self.waiting.push_front(youngest);
            }
        }
    }

    /// First come, first served: short requests do not overtake a long one. A request reserves only the pages of its
    /// prompt, since most answers are far shorter than their limit.
    fn admit_waiting(&mut self) {
        let active = self.running.iter().filter(|sequence| !sequence.is_fully_scheduled()).count();
        for _ in active..self.policy.batch {
            let Some(next) = self.waiting.front_mut() else { return };
            next.match_length(self.capacity.short_context, &mut self.blocks);
            skip_cached(self.policy, next, &mut self.blocks);
            let length = next.known_length();
            if !self.blocks.reserve(&mut next.block_table, length) {
                // A sequence must not hold cached pages while it waits.
                next.preempt(&mut self.blocks);
                if self.running.is_empty() {
                    self.aborted.extend(self.waiting.pop_front().map(|next| next.id));
                }
                return;
            }
            self.running.extend(self.waiting.pop_front());
        }
    }

    /// The indices of the running sequences that have rows left: decoding first, then prefill, which starts with the oldest
    /// prompt or the shortest. With LongRoPE, long and short sequences cannot share a step, so they take turns at coming first.
    fn priority_order(&mut self) -> Vec<usize> {
        let shortest_first = self.policy.responsive && self.turn % 2 == 1;
        let long_first = self.turn / 2 % 2 == 1;
        self.turn += 1;
        let mut order: Vec<_> = (0..self.running.len()).filter(|&index| !self.running[index].is_fully_scheduled()).collect();
        let priority = |sequence: &Sequence| match sequence {
            _ if sequence.is_decoding() => 0,
            _ if shortest_first && sequence.generates() => sequence.known_length() - sequence.computed,
            _ => 1,
        };
        order.sort_by_key(|&index| (self.running[index].salt.is_long != long_first, priority(&self.running[index])));
        order
    }

    fn token_budget(&self, order: &[usize]) -> TokenBudget {
        let Capacity { rows, picks, steps, mixed_prefill_rows, .. } = self.capacity;
        let any_decoding = order.first().is_some_and(|&first| self.running[first].is_decoding());
        // With several steps in flight, a sequence that waits for its draft would miss most of the others' steps.
        let max_drafting = if steps > 1 { 1 } else { MAX_DRAFTING_SEQUENCES };
        TokenBudget {
            prefill: if self.policy.responsive && any_decoding { mixed_prefill_rows } else { rows },
            draft: if order.len() <= max_drafting { picks.min(rows).saturating_sub(order.len()) } else { 0 },
        }
    }

    /// Decides how many rows a running sequence gets in `step`, and reserves their KV slots.
    fn rows_for(&mut self, index: usize, step: &Step, budget: &mut TokenBudget) -> usize {
        let (rows_left, picks_left) = (self.capacity.rows - step.tokens.len(), self.capacity.picks - step.picks.len());
        let sequence = &mut self.running[index];
        if rows_left == 0 || picks_left == 0 || sequence.is_blocked() {
            return 0;
        }
        // All the rows of a step get the same RoPE frequencies.
        let Capacity { short_context, .. } = self.capacity;
        let limit = if sequence.salt.is_long { usize::MAX } else { short_context };
        if sequence.needed_length() > limit || !step.spans.is_empty() && (step.longest > short_context) != sequence.salt.is_long {
            return 0;
        }
        // An earlier sequence of this very step may have computed the same prefix.
        if !self.blocks.needs_checkpoints() {
            skip_cached(self.policy, sequence, &mut self.blocks);
        }
        let (computed, known) = (sequence.computed, sequence.known_length());
        if !self.blocks.reserve(&mut sequence.block_table, known.max(computed + 1)) {
            return 0;
        }
        let span_rows = self.blocks.span_limit(&sequence.block_table, computed).min(limit) - computed;
        // In scoring, every row is a pick.
        let all_picks = sequence.is_decoding() || matches!(sequence.task, Task::Score { .. });
        let room = span_rows.min(if all_picks { rows_left.min(picks_left) } else { rows_left });
        if !sequence.is_decoding() {
            let chunk = (known - computed).min(room).min(budget.prefill).min((MAX_ATTENTION_PAIRS / (computed + 1)).max(1));
            if matches!(sequence.task, Task::Embed { whole: true }) && chunk < known {
                return 0;
            }
            budget.prefill -= chunk;
            return chunk;
        }
        let draft = sequence.draft_length();
        if (1..=budget.draft).contains(&draft) && draft < room && self.blocks.can_snapshot(&sequence.block_table) {
            // A draft must start from a token that the host has seen.
            if sequence.has_picks_in_flight() {
                return 0;
            }
            if self.blocks.reserve(&mut sequence.block_table, computed + 1 + draft) {
                budget.draft -= draft;
                return 1 + draft;
            }
        }
        room.min(1)
    }
}

/// The size of the cache, and the parked sequences.
impl Scheduler {
    pub fn usage(&self) -> Usage {
        let [held_pages, cached_pages, pages] = self.blocks.page_counts();
        Usage { running: self.running.len(), waiting: self.waiting.len(), held_pages, cached_pages, pages }
    }

    /// The number of KV slots outside the parked sequences' pages.
    pub fn free_slots(&self) -> usize {
        (self.capacity.pages - self.parked.values().map(|parked| parked.tokens.len().div_ceil(PAGE)).sum::<usize>()) * PAGE
    }

    /// How many sequences besides the parked ones are sure to find a state and a window's pages.
    pub fn free_sequences(&self) -> usize {
        let Capacity { pages, window, window_pages, states, .. } = self.capacity;
        let windows = (window > 0 && window_pages < pages).then(|| (window_pages / pages_for_window(window)).max(1));
        windows.into_iter().chain((states > 0).then_some(states)).fold(usize::MAX, usize::min) - self.parked.len()
    }

    /// An upper bound on the pages or states of a pool that must have device memory before the next step.
    pub fn wanted(&mut self, pool: Pool) -> usize {
        self.lift_limit(pool);
        let sequences = self.running.iter().chain(self.waiting.iter().take(self.policy.batch));
        let new_pages = |sequence: &Sequence| (sequence.needed_length() - sequence.computed + MAX_DRAFT_TOKENS).div_ceil(PAGE);
        let count = sequences.clone().count();
        let more = if pool == Pool::States {
            count
        } else {
            sequences.map(new_pages).sum::<usize>().min(self.capacity.rows / PAGE + count)
        };
        self.blocks.used_after(pool, more)
    }

    /// Treats a pool as full at `count`, because the device has refused more memory.
    pub fn limit(&mut self, pool: Pool, count: usize) {
        self.running.iter_mut().for_each(|sequence| self.blocks.cancel_reservation(&mut sequence.block_table));
        self.blocks.set_limit(pool, count);
    }

    /// Device memory may have come free since it was refused, so the limit ends once nothing runs.
    fn lift_limit(&mut self, pool: Pool) {
        if self.running.is_empty() {
            self.blocks.set_limit(pool, self.capacity.of(pool));
        }
    }

    /// Whether the token that this pick generated would not fit, even if its sequence had the whole cache.
    pub fn is_out_of_room(&self, owner: PickOwner) -> bool {
        owner.position + 1 >= self.usage().pages * PAGE
            && self.running.iter().any(|sequence| sequence.id == owner.request && sequence.generates())
    }

    /// After a step has gone wrong, this keeps later requests from reusing any page that exists now.
    pub fn reset_prefix_cache(&mut self) {
        self.blocks.reset_prefix_cache();
    }

    pub fn parked_length(&self, name: usize) -> usize {
        self.parked.get(&name).map_or(0, |parked| parked.tokens.len())
    }

    /// Cuts a parked sequence down to `length`, if it is longer.
    pub fn rewind(&mut self, name: usize, length: usize) {
        let Some(mut parked) = self.parked.remove(&name) else { return };
        parked.tokens.truncate(length);
        parked.computed = self.blocks.rewind(&mut parked.block_table, parked.computed.min(length));
        self.blocks.release_retired();
        if length > 0 {
            self.parked.insert(name, parked);
        }
    }
}

/// Only generating sequences share pages: scoring needs the logits of every row, and a parked sequence can be overwritten.
fn shares(policy: Policy, sequence: &Sequence) -> bool {
    policy.reuse_prefixes && sequence.generates()
}

fn skip_cached(policy: Policy, sequence: &mut Sequence, blocks: &mut BlockManager) {
    if shares(policy, sequence) {
        sequence.skip_cached(blocks);
    }
}
