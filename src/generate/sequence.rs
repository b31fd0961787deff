//! One request as the scheduler sees it: its tokens, how many have been fed, and the rows and picks that come next.

use super::{
    coins::Coins,
    drafts::Drafts,
    pages::{Lease, Pages},
};
use crate::graph::{Draw, Pick, Rule, Sampling, Steer, Step, Token};
use std::{collections::VecDeque, sync::Arc};

/// Names a request to an engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

/// Whose a pick is.
#[derive(Clone, Copy, Debug)]
pub struct Owner {
    pub request: RequestId,
    /// Of the row that picks.
    pub position: usize,
    /// The tokens of the prompt that were found in the cache.
    pub cached: usize,
}

pub struct Sequence {
    pub id: RequestId,
    /// Those that the host knows: the prompt, and then the picks that have come back.
    tokens: Vec<u32>,
    prompt: usize,
    pub goal: Goal,
    pub lease: Lease,
    /// It shares pages only with sequences that have the same one.
    pub cache_salt: u64,
    /// Positions that are in the cache or in a step.
    pub fed: usize,
    cached: usize,
    pub drafts: Option<Drafts>,
    /// The guesses that were fed after `tokens`, until their picks come back.
    draft: VecDeque<u32>,
}

pub enum Goal {
    Generate(Choosing),
    /// Score every token but the first.
    Score,
    /// Put the tokens after the first `position` of the held sequence `name`, and pick the likeliest next one.
    Extend {
        name: usize,
        position: usize,
    },
}

/// How a sequence's new tokens are chosen.
pub struct Choosing {
    pub count: usize,
    pub sampling: Sampling,
    /// From that of the first token that the host does not know. A position's coin does not depend on the steps.
    pub coins: Coins,
    /// Its mask is for that token alone.
    pub steer: Steer,
    pub top: usize,
}

impl Sequence {
    pub fn new(id: RequestId, tokens: Vec<u32>, goal: Goal) -> Self {
        let (prompt, lease, draft) = (tokens.len(), Lease::default(), VecDeque::new());
        Self { id, tokens, prompt, goal, lease, cache_salt: 0, fed: 0, cached: 0, drafts: None, draft }
    }

    pub fn generates(&self) -> bool {
        matches!(self.goal, Goal::Generate(_))
    }

    pub fn is_masked(&self) -> bool {
        matches!(&self.goal, Goal::Generate(choosing) if choosing.steer.mask.is_some())
    }

    /// The position of the first of `tokens`.
    fn start(&self) -> usize {
        if let Goal::Extend { position, .. } = self.goal { position } else { 0 }
    }

    /// All that it will feed. The last token that is picked or scored is never fed.
    pub fn positions(&self) -> usize {
        match &self.goal {
            Goal::Generate(choosing) => self.prompt + choosing.count - 1,
            Goal::Score => self.prompt - 1,
            Goal::Extend { position, .. } => position + self.prompt,
        }
    }

    /// The positions that it could feed without another pick.
    pub fn known(&self) -> usize {
        (self.start() + self.tokens.len()).min(self.positions())
    }

    /// The positions that it must be promised to go on.
    pub fn needed(&self) -> usize {
        self.positions().min(self.fed + 1).max(self.known())
    }

    /// Whether it will feed nothing more.
    pub fn is_fed(&self) -> bool {
        self.fed == self.positions() && self.draft.is_empty()
    }

    pub fn is_decoding(&self) -> bool {
        self.generates() && self.fed + 1 >= self.tokens.len()
    }

    pub fn has_picks_in_flight(&self) -> bool {
        self.fed >= self.tokens.len()
    }

    /// Whether its next row depends on what the host makes of a pick in flight.
    pub fn is_blocked(&self) -> bool {
        self.has_picks_in_flight() && (self.is_masked() || !self.draft.is_empty())
    }

    /// The length of the draft that it would like to have checked, or 0.
    pub fn draft_length(&self) -> usize {
        self.drafts.as_ref().map(Drafts::length).filter(|length| self.fed + length < self.positions()).unwrap_or(0)
    }

    /// Skips the pages that the cache has, and offers those that it has filled.
    pub fn share(&mut self, pages: &mut Pages) {
        // The last token's row must run for its logits, and leaves its pick in its page.
        let shared = pages.share(&mut self.lease, self.cache_salt, &self.tokens[..self.tokens.len() - 1], self.fed);
        if self.tokens.len() == self.prompt {
            self.cached += shared.saturating_sub(self.fed);
        }
        self.fed = self.fed.max(shared);
    }

    /// Gives up its pages, to run its tokens again later.
    pub fn start_over(&mut self, pages: &mut Pages) {
        pages.release(&mut self.lease);
        self.fed = 0;
        if self.tokens.len() == self.prompt {
            self.cached = 0;
        }
    }

    /// Adds its next `rows` to `step`. When it is decoding, all but the first are a draft.
    pub fn feed(&mut self, rows: usize, step: &mut Step, owners: &mut Vec<Owner>) {
        if let Some(drafts) = self.drafts.as_ref().filter(|_| self.is_decoding()) {
            self.draft.extend(drafts.guesses(&self.tokens).take(rows - 1));
        }
        let (start, given, positions) = (self.start(), self.start() + self.tokens.len(), self.fed..self.fed + rows);
        let token = |position: usize| self.tokens.get(position - start).or_else(|| self.draft.get(position - given));
        let tokens = positions.clone().map(|position| token(position).map_or(Token::Picked, |&id| Token::Id(id)));
        for (row, position) in step.push(tokens, self.fed, &self.lease.pages).zip(positions) {
            let rule = match &self.goal {
                Goal::Score => Rule::Score(self.tokens[position + 1]),
                _ if position + 1 < given => continue,
                Goal::Extend { .. } => Rule::GREEDY,
                Goal::Generate(Choosing { sampling, coins, steer, top, .. }) => {
                    step.steers.extend(steer.is_on().then(|| (step.picks.len(), steer.clone())));
                    step.top = step.top.max(*top);
                    Rule::Sample(Draw { sampling: *sampling, coin: coins.peek(position + 1 - given) })
                }
            };
            step.picks.push(Pick { row, rule });
            owners.push(Owner { request: self.id, position, cached: self.cached });
        }
        self.fed += rows;
    }

    /// Takes the token that was picked at `position`. Returns false if that row followed a wrong guess.
    pub fn tell(&mut self, position: usize, token: u32) -> bool {
        let Goal::Generate(choosing) = &mut self.goal else { return true };
        if position >= self.fed {
            return false;
        }
        choosing.coins.toss();
        self.tokens.push(token);
        if self.draft.pop_front().is_some_and(|guess| guess != token) {
            self.draft.clear();
            self.fed = position + 1;
        }
        if let Some(drafts) = &mut self.drafts {
            drafts.observe(&self.tokens);
        }
        true
    }

    pub fn set_mask(&mut self, mask: Arc<[u32]>) {
        if let Goal::Generate(choosing) = &mut self.goal {
            choosing.steer.mask = Some(mask);
        }
    }
}
