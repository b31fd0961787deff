//! Chooses each step's work. It sees no tensor and no text: its caller removes a sequence that is done.

use super::{
    drafts::{Drafts, LONGEST_DRAFT},
    pages::{Lease, Pages},
    policy::{MOST_DRAFTING, Policy},
    sequence::{Goal, Owner, RequestId, Sequence},
};
use crate::graph::{Capacity, PAGE, Step};
use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

/// The most query-key pairs in one span. Deep in a context, chunks shrink to stay under the driver's watchdog.
const MOST_PAIRS: usize = 512 * 8192;

/// How busy an engine is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    /// Requests that have their part of the cache.
    pub running: usize,
    /// Requests that wait for the cache, or for a place in the batch.
    pub waiting: usize,
    /// Pages of 16 tokens that requests, and the sequences of `forward`, hold.
    pub held_pages: usize,
    /// Pages that are kept only in case a later prompt starts the same way.
    pub cached_pages: usize,
    /// All the pages that the cache can have.
    pub pages: usize,
}

/// A sequence that keeps its pages while it has no work.
#[derive(Default)]
struct Held {
    lease: Lease,
    length: usize,
}

/// What is left of a step for those who want more than one row.
struct Spare {
    prompt_rows: usize,
    draft_rows: usize,
}

pub struct Scheduler {
    capacity: Capacity,
    policy: Policy,
    pages: Pages,
    waiting: VecDeque<Sequence>,
    /// Oldest first.
    running: Vec<Sequence>,
    held: HashMap<usize, Held>,
    /// Steps take turns between the oldest prompt and the shortest, so that neither can keep the other waiting.
    shortest_first: bool,
    /// The sequences that were dropped because the cache could not grow to hold them.
    pub dropped: Vec<RequestId>,
}

impl Scheduler {
    pub fn new(capacity: Capacity, policy: Policy) -> Self {
        let (pages, policy) = (Pages::new(capacity.pages), Policy { batch: policy.batch.min(capacity.picks), ..policy });
        Self {
            capacity,
            policy,
            pages,
            waiting: VecDeque::new(),
            running: Vec::new(),
            held: HashMap::new(),
            shortest_first: false,
            dropped: Vec::new(),
        }
    }

    /// It must have at least one position, and fit in [`Self::room`].
    pub fn add(&mut self, mut sequence: Sequence) {
        self.lift_limit();
        if self.policy.speculate && sequence.generates() && !sequence.is_masked() {
            sequence.drafts = Some(Drafts::new(self.capacity.steps > 1));
        }
        let Goal::Extend { name, position } = sequence.goal else { return self.waiting.push_back(sequence) };
        let Held { mut lease, .. } = self.held.remove(&name).unwrap_or_default();
        assert!(self.pages.grow(&mut lease, sequence.positions()), "a feed is checked against the room");
        (sequence.lease, sequence.fed) = (lease, position);
        self.running.push(sequence);
    }

    /// The positions that the held sequences leave for others, in whole pages.
    pub fn room(&self) -> usize {
        (self.capacity.pages - self.held.values().map(|held| held.lease.pages.len()).sum::<usize>()) * PAGE
    }

    /// The most pages that the next step can need memory for.
    pub fn pages_wanted(&mut self) -> usize {
        self.lift_limit();
        let sequences = self.running.iter().chain(self.waiting.iter().take(self.policy.batch));
        let rows = |sequence: &Sequence| (sequence.needed() - sequence.fed + LONGEST_DRAFT).div_ceil(PAGE);
        let (count, pages) = sequences.fold((0, 0), |(count, pages), sequence| (count + 1, pages + rows(sequence)));
        self.pages.used_after(pages.min(self.capacity.rows / PAGE + count))
    }

    /// For when the device has no memory for more than `pages`: the sequences take turns in those.
    pub fn limit_pages(&mut self, pages: usize) {
        self.running.iter_mut().for_each(|sequence| self.pages.withdraw(&mut sequence.lease));
        self.pages.set_limit(pages);
    }

    /// Memory may have come free since it was refused, so it is asked for again once nothing runs.
    fn lift_limit(&mut self) {
        if self.running.is_empty() {
            self.pages.set_limit(self.capacity.pages);
        }
    }

    /// Whether the cache could never hold the token that was generated at this pick.
    pub fn is_out_of_room(&self, owner: Owner) -> bool {
        owner.position + 1 >= self.pages.limit() * PAGE
            && self.running.iter().any(|sequence| sequence.id == owner.request && sequence.generates())
    }

    pub fn usage(&self) -> Usage {
        let (running, waiting, pages) = (self.running.len(), self.waiting.len(), self.pages.limit());
        Usage { running, waiting, held_pages: self.pages.held(), cached_pages: self.pages.idle(), pages }
    }

    /// The length of a held sequence.
    pub fn held(&self, name: usize) -> usize {
        self.held.get(&name).map_or(0, |held| held.length)
    }

    /// Cuts a held sequence down to `length`, if it is longer.
    pub fn rewind(&mut self, name: usize, length: usize) {
        let Some(mut held) = self.held.remove(&name) else { return };
        held.length = held.length.min(length);
        self.pages.shrink(&mut held.lease, held.length);
        if held.length > 0 {
            self.held.insert(name, held);
        }
    }

    /// Takes a pick that has come back. Returns false if it followed a wrong guess, and so means nothing.
    /// All of a step's picks must be told before the next step is planned.
    pub fn tell(&mut self, owner: Owner, token: u32) -> bool {
        let Some(sequence) = self.running.iter_mut().find(|sequence| sequence.id == owner.request) else { return true };
        let counts = sequence.tell(owner.position, token);
        share(self.policy, sequence, &mut self.pages);
        counts
    }

    /// Gives a masked sequence the mask for the token after the one that it was just told.
    pub fn set_mask(&mut self, id: RequestId, mask: Arc<[u32]>) {
        if let Some(sequence) = self.running.iter_mut().find(|sequence| sequence.id == id) {
            sequence.set_mask(mask);
        }
    }

    pub fn remove(&mut self, id: RequestId) {
        match self.running.iter().position(|sequence| sequence.id == id) {
            Some(index) => self.pages.release(&mut self.running.remove(index).lease),
            None => self.waiting.retain(|sequence| sequence.id != id),
        }
    }

    /// For when a step has gone wrong: no later request reuses what the cache holds now.
    pub fn distrust_cache(&mut self) {
        self.pages.forget_tokens();
    }

    /// Fills `step`, and `owners` for its picks. Returns false if there is no work until more picks come back.
    pub fn next_step(&mut self, step: &mut Step, owners: &mut Vec<Owner>) -> bool {
        self.admit();
        step.clear();
        owners.clear();
        let order = self.order();
        let mut spare = self.spare(&order);
        for index in order {
            let rows = self.rows_for(index, step, &mut spare);
            let sequence = &mut self.running[index];
            let end = sequence.fed + rows;
            if rows > 0 && step.pages.len() + end.div_ceil(PAGE) <= self.capacity.listed_pages() {
                self.pages.extend(&mut sequence.lease, end);
                sequence.feed(rows, step, owners);
                share(self.policy, sequence, &mut self.pages);
            }
        }
        // One that generates stays until its last tokens are known, so that their pages can be kept.
        for mut done in self.running.extract_if(.., |sequence| sequence.is_fed() && !sequence.generates()) {
            match done.goal {
                Goal::Extend { name, .. } => drop(self.held.insert(name, Held { lease: done.lease, length: done.fed })),
                _ => self.pages.release(&mut done.lease),
            }
        }
        !step.tokens.is_empty()
    }

    /// The running sequences that have rows to come: first those that are decoding, then the prompts.
    fn order(&mut self) -> Vec<usize> {
        let shortest_first = self.policy.responsive && self.shortest_first;
        self.shortest_first = !shortest_first;
        let mut order: Vec<_> = (0..self.running.len()).filter(|&index| !self.running[index].is_fed()).collect();
        order.sort_by_key(|&index| match &self.running[index] {
            sequence if sequence.is_decoding() => 0,
            sequence if shortest_first && sequence.generates() => sequence.known() - sequence.fed,
            _ => 1,
        });
        order
    }

    fn spare(&self, order: &[usize]) -> Spare {
        let Capacity { rows, picks, steps, joining_rows, .. } = self.capacity;
        let anyone_decodes = order.first().is_some_and(|&first| self.running[first].is_decoding());
        // While others keep steps in flight, a sequence that waits for its draft would sit out most of them.
        let most_drafting = if steps > 1 { 1 } else { MOST_DRAFTING };
        Spare {
            prompt_rows: if self.policy.responsive && anyone_decodes { joining_rows } else { rows },
            draft_rows: if order.len() <= most_drafting { picks.min(rows).saturating_sub(order.len()) } else { 0 },
        }
    }

    /// The rows that a running sequence gets in `step`. Its lease is promised their positions.
    fn rows_for(&mut self, index: usize, step: &Step, spare: &mut Spare) -> usize {
        let (rows, picks) = (self.capacity.rows - step.tokens.len(), self.capacity.picks - step.picks.len());
        let sequence = &mut self.running[index];
        if rows == 0 || picks == 0 || sequence.is_blocked() {
            return 0;
        }
        share(self.policy, sequence, &mut self.pages);
        let (fed, known) = (sequence.fed, sequence.known());
        if !sequence.is_decoding() {
            if !self.pages.grow(&mut sequence.lease, known) {
                return 0;
            }
            let rows = if matches!(sequence.goal, Goal::Score) { rows.min(picks) } else { rows };
            let rows = (known - fed).min(rows).min(spare.prompt_rows).min((MOST_PAIRS / (fed + 1)).max(1));
            spare.prompt_rows -= rows;
            return rows;
        }
        let draft = sequence.draft_length();
        if (1..=spare.draft_rows).contains(&draft) && draft < rows.min(picks) {
            // A draft starts from a token that the host has seen.
            if sequence.has_picks_in_flight() {
                return 0;
            }
            if self.pages.grow(&mut sequence.lease, fed + 1 + draft) {
                spare.draft_rows -= draft;
                return 1 + draft;
            }
        }
        usize::from(self.pages.grow(&mut sequence.lease, fed + 1))
    }

    /// First come, first served: a long request is not passed by shorter ones. A request is promised only the pages of
    /// its prompt, since most answers are far shorter than their limit.
    fn admit(&mut self) {
        let mut stalled = self.grow_running();
        // When nobody can go on, the youngest gives up its pages, and later runs again the tokens that the cache has lost.
        while stalled > 0
            && stalled == self.running.len()
            && let Some(mut youngest) = self.running.pop_if(|youngest| !(youngest.generates() && youngest.has_picks_in_flight()))
        {
            youngest.start_over(&mut self.pages);
            // Nobody can make room for the last one, and only a sequence that generates can run its tokens again.
            if self.running.is_empty() || !youngest.generates() {
                self.dropped.push(youngest.id);
            } else {
                self.waiting.push_front(youngest);
            }
            stalled = self.grow_running();
        }
        let active = self.running.iter().filter(|sequence| !sequence.is_fed()).count();
        for _ in (active..self.policy.batch).take_while(|_| stalled == 0) {
            let Some(next) = self.waiting.front_mut() else { break };
            share(self.policy, next, &mut self.pages);
            let known = next.known();
            if !self.pages.grow(&mut next.lease, known) {
                next.start_over(&mut self.pages);
                if self.running.is_empty() {
                    self.dropped.extend(self.waiting.pop_front().map(|next| next.id));
                }
                return;
            }
            self.running.extend(self.waiting.pop_front());
        }
    }

    /// Promises each sequence its next position, the oldest first. Returns how many must wait.
    fn grow_running(&mut self) -> usize {
        let mut grow = |sequence: &mut Sequence| {
            let needed = sequence.needed();
            self.pages.grow(&mut sequence.lease, needed)
        };
        self.running.iter_mut().map(|sequence| usize::from(!grow(sequence))).sum()
    }
}

/// Scoring needs the logits of every row, and a held sequence can be overwritten, so neither shares its pages.
fn share(policy: Policy, sequence: &mut Sequence, pages: &mut Pages) {
    if policy.reuse_prefixes && sequence.generates() {
        sequence.share(pages);
    }
}
