//! A step is one forward pass over a ragged batch: which tokens go in, where their KV slots are, and which rows are sampled.

use super::{PAGE, Pool, Rows};
use anyhow::{Result, ensure};
use std::{ops::Range, sync::Arc};

/// The largest [`Step::top`].
pub const MAX_TOP: usize = 20;

/// Decoding, chunked prefill, ragged batches and scoring are all steps.
#[derive(Clone, Debug, Default)]
pub struct Step {
    /// The input token of each row.
    pub tokens: Vec<Token>,
    /// The sequences of the batch. They cover the rows in order.
    pub spans: Vec<Span>,
    /// The spans' block tables, one after another. Spans may share a page, if at most one of them writes to it.
    pub pages: Vec<u32>,
    /// The same tables for the layers with a sliding window, in [`Pool::WindowPages`]. Entries before a span's window are
    /// never read. It may be empty if the graph has no such layer.
    pub window_pages: Vec<u32>,
    /// Only these rows get logits. Their choices come back in this order.
    pub picks: Vec<Pick>,
    /// The logits processors, each with the index of its pick, in the order of the picks. A pick may have none.
    pub processors: Vec<(usize, LogitsProcessor)>,
    /// How many of its likeliest tokens each pick also reports.
    pub top: usize,
    /// The length of the longest sequence, if it goes on past its span. LongRoPE chooses its frequencies by that.
    pub longest: usize,
}

/// What a row feeds to the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    /// A token that the host knows. It must be within the vocabulary.
    Id(u32),
    /// Whatever an earlier step picked at the position before this one. The host need not have seen it yet.
    Picked,
}

/// Consecutive tokens of one sequence. All its earlier positions are in the cache, or in an earlier span of the step.
#[derive(Clone, Debug)]
pub struct Span {
    /// The span's part of [`Step::tokens`].
    pub rows: Range<usize>,
    /// The position of the first row.
    pub position: usize,
    /// The span's block table: the part of [`Step::pages`] that holds its sequence, from position 0 to the last row.
    pub pages: Range<usize>,
    /// Where the recurrent layers keep the sequence's state, if the graph has any.
    pub state: StateSlots,
}

/// Two slots of [`Pool::States`], which may be the same. No other span of the step may use `to`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StateSlots {
    /// The state before the span. At position 0 that is zeros, and nothing is read.
    pub from: u32,
    /// Gets the state after the span.
    pub to: u32,
}

/// A row whose logits yield a [`Choice`].
#[derive(Clone, Copy, Debug)]
pub struct Pick {
    /// An index into [`Step::tokens`].
    pub row: usize,
    /// Each pick of a step may have a different rule.
    pub rule: Rule,
}

/// How a pick gets its token.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Rule {
    /// Sample the token on the device, where a later [`Token::Picked`] finds it.
    Sample(Draw),
    /// Take this token, to learn its log-probability.
    Score(u32),
}

impl Rule {
    /// The largest logit, the lowest id on a tie.
    pub const GREEDY: Self = Self::Sample(Draw { sampling: Sampling::GREEDY, uniform: 0.0 });
}

/// All that decides a sampled token, besides the logits and any [`LogitsProcessor`].
#[derive(Clone, Copy, Debug)]
pub struct Draw {
    /// It must pass [`Sampling::check`].
    pub sampling: Sampling,
    /// A uniform random number in `[0, 1)`. The host draws it, so that a seed means the same on every back end.
    pub uniform: f32,
}

/// How logits become a token.
///
/// After the penalty and any [`LogitsProcessor`], `p = softmax(logits / temperature)`. Tokens are ranked by falling p, the
/// lower id first on a tie; each filter keeps a prefix of that ranking, and the shortest prefix counts. The token is the
/// first whose running sum exceeds `uniform` times the prefix's sum. With every filter off, the ranking is by id, as in
/// llama2.c.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// 0 takes the largest logit, the lowest id on a tie.
    pub temperature: f32,
    /// Keep this many tokens. 0 is off.
    pub top_k: u32,
    /// Keep tokens up to the one that takes the running sum past this share of what top-k kept. 0 and 1 are off.
    pub top_p: f32,
    /// Keep tokens at least this many times as likely as the best. 0 is off.
    pub min_p: f32,
    /// Divides the positive logits, and multiplies the negative ones, of tokens already in the sequence. 1 is off.
    pub repeat_penalty: f32,
}

impl Sampling {
    /// Temperature 0, with every filter and the penalty off. The default is temperature 1 and top-p 0.9.
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, repeat_penalty: 1.0 };

    /// Fails on a setting that is out of its range.
    pub fn check(&self) -> Result<()> {
        let Self { temperature, top_p, min_p, repeat_penalty, .. } = *self;
        ensure!((0.0..f32::INFINITY).contains(&temperature), "the temperature must be 0 or more, not {temperature}");
        ensure!((0.0..=1.0).contains(&top_p), "top-p must be between 0 and 1, not {top_p}");
        ensure!((0.0..=1.0).contains(&min_p), "min-p must be between 0 and 1, not {min_p}");
        ensure!(
            (1e-3..=1e3).contains(&repeat_penalty),
            "the repeat penalty must be between 0.001 and 1000, not {repeat_penalty}"
        );
        Ok(())
    }

    /// Higher temperatures are clamped to this. Its distribution is already flat, and a masked token still has no chance.
    pub(crate) const MAX_TEMPERATURE: f32 = 1e20;

    pub(crate) fn uses_top_p(&self) -> bool {
        self.top_p > 0.0 && self.top_p < 1.0
    }

    /// Whether any filter is on.
    pub(crate) fn filters(&self) -> bool {
        self.top_k > 0 || self.uses_top_p() || self.min_p > 0.0
    }
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 1.0, top_p: 0.9, ..Self::GREEDY }
    }
}

/// Changes a pick's logits before sampling, and after the repeat penalty: two more penalties, biases, and a grammar's mask.
#[derive(Clone, Debug, Default)]
pub struct LogitsProcessor {
    /// The position of the first token that the two penalties count.
    pub generated: usize,
    /// Subtracted from the logit of each token that occurs from there on.
    pub presence_penalty: f32,
    /// Subtracted from a token's logit for each time that it occurs from there on.
    pub frequency_penalty: f32,
    /// Added to the logits of these tokens, which are in rising order.
    pub bias: Arc<[(u32, f32)]>,
    /// A bit for each token, the lowest first. Only those whose bit is set can be drawn.
    pub mask: Option<Arc<[u32]>>,
}

impl LogitsProcessor {
    /// The most tokens with a bias.
    pub const MAX_BIASES: usize = 1024;

    /// Fails on a setting that is out of its range, for a model of `vocab` tokens.
    pub fn check(&self, vocab: usize) -> Result<()> {
        for (name, penalty) in [("presence_penalty", self.presence_penalty), ("frequency_penalty", self.frequency_penalty)] {
            ensure!((-2.0..=2.0).contains(&penalty), "`{name}` must be between -2 and 2, not {penalty}");
        }
        let (count, most) = (self.bias.len(), Self::MAX_BIASES);
        ensure!(count <= most, "`logit_bias` has at most {most} tokens, not {count}");
        let mut previous = None;
        for &(id, bias) in &*self.bias {
            ensure!((id as usize) < vocab, "`logit_bias` names token {id}, and the model has {vocab} tokens");
            ensure!(previous.replace(id) < Some(id), "`logit_bias` names token {id} twice, or out of order");
            ensure!((-100.0..=100.0).contains(&bias), "a `logit_bias` must be between -100 and 100, not {bias}");
        }
        ensure!(self.mask.as_ref().is_none_or(|mask| mask.len() == vocab.div_ceil(32)), "a mask has a bit for each token");
        Ok(())
    }

    pub(crate) fn penalizes(&self) -> bool {
        self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }

    /// Whether it can change any logit.
    pub(crate) fn is_on(&self) -> bool {
        self.penalizes() || !self.bias.is_empty() || self.mask.is_some()
    }
}

/// A token, and how likely the model found it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    /// An id within the vocabulary.
    pub token: u32,
    /// The log-probability before any penalty, bias, mask or temperature. It is NaN if any logit of the row is not finite.
    pub logprob: f32,
}

impl Step {
    /// Empties the step, and keeps its memory for the next one.
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.spans.clear();
        self.pages.clear();
        self.window_pages.clear();
        self.picks.clear();
        self.processors.clear();
        (self.top, self.longest) = (0, 0);
    }

    pub(crate) fn processor(&self, pick: usize) -> Option<&LogitsProcessor> {
        self.processors.binary_search_by_key(&pick, |processor| processor.0).ok().map(|index| &self.processors[index].1)
    }

    /// Adds a span whose first token is at `position`, and returns its rows. Its window pages have the numbers of its
    /// `pages`, and its state has the number of the first.
    ///
    /// # Panics
    /// If `pages` are too few for the sequence up to the last of these tokens.
    pub fn push(&mut self, tokens: impl IntoIterator<Item = Token>, position: usize, pages: &[u32]) -> Range<usize> {
        let slot = pages.first().copied().unwrap_or_default();
        self.push_with(tokens, position, pages, pages, StateSlots { from: slot, to: slot })
    }

    /// As [`Self::push`], with any window pages and state.
    pub fn push_with(
        &mut self,
        tokens: impl IntoIterator<Item = Token>,
        position: usize,
        pages: &[u32],
        window_pages: &[u32],
        state: StateSlots,
    ) -> Range<usize> {
        let (first_row, first_page) = (self.tokens.len(), self.pages.len());
        self.tokens.extend(tokens);
        let rows = first_row..self.tokens.len();
        let count = (position + rows.len()).div_ceil(PAGE);
        self.pages.extend(&pages[..count]);
        self.window_pages.extend(window_pages.iter().take(count));
        self.spans.push(Span { rows: rows.clone(), position, pages: first_page..self.pages.len(), state });
        rows
    }

    /// The length of the longest sequence.
    pub(crate) fn length(&self) -> usize {
        self.spans.iter().map(Span::end).fold(self.longest, usize::max)
    }

    pub(crate) fn count(&self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens | Rows::Routed(_) => self.tokens.len() * rows.per_token(),
            Rows::Picks => self.picks.len(),
        }
    }

    /// The span's block table in one of the two pools of pages.
    pub(crate) fn block_table(&self, pool: Pool, span: &Span) -> &[u32] {
        &(if pool == Pool::WindowPages { &self.window_pages } else { &self.pages })[span.pages.clone()]
    }

    /// The KV slot of a position of the span's sequence. A slot holds one token's keys and values.
    pub fn slot(&self, span: &Span, position: usize) -> usize {
        self.slot_in(Pool::Pages, span, position)
    }

    pub(crate) fn slot_in(&self, pool: Pool, span: &Span, position: usize) -> usize {
        self.block_table(pool, span)[position / PAGE] as usize * PAGE + position % PAGE
    }

    /// The number of slots that a pool must have to run this step.
    pub fn slots_needed(&self, pool: Pool) -> usize {
        let last = match pool {
            Pool::Pages => self.pages.iter().copied().max(),
            Pool::WindowPages => self.window_pages.iter().copied().max(),
            Pool::States => self.spans.iter().map(|span| span.state.from.max(span.state.to)).max(),
        };
        last.map_or(0, |last| (last as usize + 1) * pool.slots())
    }

    /// The number of query-key pairs that causal attention computes.
    pub(crate) fn pairs(&self) -> usize {
        self.spans.iter().map(|span| span.rows.len() * (span.position + span.end() + 1) / 2).sum()
    }
}

impl Span {
    /// Each row with its position.
    pub fn positions(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        self.rows.clone().zip(self.position..)
    }

    /// The sequence's length after the step.
    pub fn end(&self) -> usize {
        self.position.saturating_add(self.rows.len())
    }
}
