//! Chooses each step's work. It sees no tensor and no text: a sequence that is done early is cancelled.

use super::{
    coins::Coins,
    pages::{Lease, Pages},
};
use crate::graph::{Capacity, Draw, PAGE, Pick, Rule, Sampling, Step, Token};
use std::collections::{HashMap, VecDeque};

/// The most query-key pairs in one span. Deep in a context, chunks shrink to stay under the driver's watchdog.
const MOST_PAIRS: usize = 512 * 8192;

/// Names a request to an engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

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

pub struct Sequence {
    pub id: RequestId,
    /// Those that the host knows: the prompt, and then the picks that have come back.
    pub tokens: Vec<u32>,
    pub goal: Goal,
}

pub enum Goal {
    /// Pick `count` more tokens.
    Generate { sampling: Sampling, coins: Coins, count: usize },
    /// Score every token but the first.
    Score,
    /// Put the tokens after the first `position` of the held sequence `name`, and pick the likeliest next one.
    Extend { name: usize, position: usize },
}

impl Sequence {
    /// The position of the first of `tokens`.
    fn start(&self) -> usize {
        if let Goal::Extend { position, .. } = self.goal { position } else { 0 }
    }

    /// The last token that is picked or scored is never fed.
    pub fn positions(&self) -> usize {
        match self.goal {
            Goal::Generate { count, .. } => self.tokens.len() + count - 1,
            Goal::Score => self.tokens.len() - 1,
            Goal::Extend { position, .. } => position + self.tokens.len(),
        }
    }
}

struct Running {
    sequence: Sequence,
    lease: Lease,
    /// Positions that are in a step already.
    fed: usize,
}

/// A sequence that keeps its pages while it has no work.
#[derive(Default)]
struct Held {
    lease: Lease,
    length: usize,
}

pub struct Scheduler {
    capacity: Capacity,
    pages: Pages,
    waiting: VecDeque<Sequence>,
    /// Oldest first, so that a new prompt fills only the rows that decoding leaves.
    running: Vec<Running>,
    held: HashMap<usize, Held>,
}

impl Scheduler {
    pub fn new(capacity: Capacity) -> Self {
        let pages = Pages::new(capacity.pages);
        Self { capacity, pages, waiting: VecDeque::new(), running: Vec::new(), held: HashMap::new() }
    }

    /// It must have at least one position, and fit in [`Self::room`].
    pub fn add(&mut self, sequence: Sequence) {
        let Goal::Extend { name, position } = sequence.goal else { return self.waiting.push_back(sequence) };
        let Held { mut lease, .. } = self.held.remove(&name).unwrap_or_default();
        self.pages.resize(&mut lease, sequence.positions());
        self.running.push(Running { sequence, lease, fed: position });
    }

    /// The positions that the held sequences leave for others, in whole pages.
    pub fn room(&self) -> usize {
        (self.capacity.pages - self.held.values().map(|held| held.lease.pages.len()).sum::<usize>()) * PAGE
    }

    pub fn usage(&self) -> Usage {
        let (running, waiting, pages) = (self.running.len(), self.waiting.len(), self.capacity.pages);
        Usage { running, waiting, held_pages: pages - self.pages.free(), cached_pages: 0, pages }
    }

    /// The length of a held sequence.
    pub fn held(&self, name: usize) -> usize {
        self.held.get(&name).map_or(0, |held| held.length)
    }

    /// Cuts a held sequence down to `length`, if it is longer.
    pub fn rewind(&mut self, name: usize, length: usize) {
        let Some(mut held) = self.held.remove(&name) else { return };
        held.length = held.length.min(length);
        self.pages.resize(&mut held.lease, held.length);
        if held.length > 0 {
            self.held.insert(name, held);
        }
    }

    /// Notes a token that was picked, in case its sequence has to start over.
    pub fn tell(&mut self, id: RequestId, token: u32) {
        let running = self.running.iter_mut().find(|running| running.sequence.id == id);
        if let Some(Running { sequence: Sequence { tokens, goal: Goal::Generate { count, .. }, .. }, .. }) = running {
            tokens.push(token);
            *count -= 1;
        }
    }

    pub fn cancel(&mut self, id: RequestId) {
        match self.running.iter().position(|running| running.sequence.id == id) {
            Some(index) => self.pages.release(self.running.remove(index).lease),
            None => self.waiting.retain(|sequence| sequence.id != id),
        }
    }

    /// Fills `step`, and `owners` with the request behind each pick. Returns false if there is no work
    /// until more picks come back.
    pub fn next_step(&mut self, step: &mut Step, owners: &mut Vec<RequestId>) -> bool {
        self.admit();
        step.clear();
        owners.clear();
        for Running { sequence, lease, fed } in &mut self.running {
            let (rows, picks) = (self.capacity.rows - step.tokens.len(), self.capacity.picks - step.picks.len());
            if rows == 0 || picks == 0 {
                break;
            }
            if !self.pages.grow(lease, *fed + 1) {
                continue;
            }
            let start = sequence.start();
            let given = start + sequence.tokens.len();
            let wanted = match sequence.goal {
                Goal::Generate { .. } | Goal::Extend { .. } => given.saturating_sub(*fed).max(1),
                Goal::Score => (sequence.positions() - *fed).min(picks),
            };
            let positions = *fed..*fed + wanted.min(rows).min((MOST_PAIRS / (*fed + 1)).max(1));
            self.pages.extend(lease, positions.end);
            let tokens = positions
                .clone()
                .map(|position| sequence.tokens.get(position - start).map_or(Token::Picked, |&id| Token::Id(id)));
            for (row, position) in step.push(tokens, *fed, &lease.pages).zip(positions.clone()) {
                let rule = match &mut sequence.goal {
                    Goal::Generate { .. } | Goal::Extend { .. } if position + 1 < given => continue,
                    Goal::Extend { .. } => Rule::GREEDY,
                    Goal::Generate { sampling, coins, .. } => Rule::Sample(Draw { sampling: *sampling, coin: coins.toss() }),
                    Goal::Score => Rule::Score(sequence.tokens[position + 1]),
                };
                step.picks.push(Pick { row, rule });
                owners.push(sequence.id);
            }
            *fed = positions.end;
        }
        for done in self.running.extract_if(.., |running| running.fed == running.sequence.positions()) {
            match done.sequence.goal {
                Goal::Extend { name, .. } => drop(self.held.insert(name, Held { lease: done.lease, length: done.fed })),
                _ => self.pages.release(done.lease),
            }
        }
        !step.tokens.is_empty()
    }

    /// First come, first served: a long request is not passed by shorter ones. A request is promised only the pages of
    /// its prompt, since most answers are far shorter than their limit.
    fn admit(&mut self) {
        let mut stalled = self.grow_running();
        // When nobody can go on, the youngest gives up its pages, and later runs its tokens again as a prompt.
        while stalled > 0
            && stalled == self.running.len()
            && let Some(youngest) = self.running.pop_if(|youngest| youngest.sequence.tokens.len() > youngest.fed)
        {
            self.pages.release(youngest.lease);
            self.waiting.push_front(youngest.sequence);
            stalled = self.grow_running();
        }
        let mut lease = Lease::default();
        while stalled == 0
            && self.running.len() < self.capacity.picks
            && let Some(sequence) =
                self.waiting.pop_front_if(|sequence| self.pages.grow(&mut lease, sequence.tokens.len().min(sequence.positions())))
        {
            self.running.push(Running { sequence, lease: std::mem::take(&mut lease), fed: 0 });
        }
    }

    /// Promises each sequence its next position, the oldest first. Returns how many must wait.
    fn grow_running(&mut self) -> usize {
        self.running.iter_mut().map(|running| usize::from(!self.pages.grow(&mut running.lease, running.fed + 1))).sum()
    }
}
