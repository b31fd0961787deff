//! Speculative decoding by prompt lookup: guesses that the text goes on as it did after its latest n-gram last occurred.
//!
//! Every new token is guessed on the host, which costs the device nothing. Only after a streak of right guesses are
//! the next guesses sent to the device as a draft.

use std::collections::HashMap;

/// The most tokens in a draft. With the token before them, they are few enough rows for the decoding kernels.
pub const MAX_DRAFT_TOKENS: usize = 6;

/// Pads a 2-gram to the length of a key.
const ANY: u32 = u32::MAX;

pub struct PromptLookup {
    /// For each 2-gram and 3-gram, the position after its latest occurrence.
    ngrams: HashMap<[u32; 3], usize>,
    /// The number of positions that are in `ngrams`.
    indexed: usize,
    /// The position of the earlier token that is the guess for the next one.
    source: Option<usize>,
    /// How many guesses in a row were right.
    streak: usize,
    /// The streak at which drafts start. It rises whenever drafts do not pay.
    threshold: usize,
    /// How many accepted draft tokens repay one rejected draft. It is also the lowest `threshold`.
    miss_cost: usize,
}

impl PromptLookup {
    /// On a `pipelined` device a draft must wait for the steps in flight, so it takes more evidence.
    pub fn new(pipelined: bool) -> Self {
        let miss_cost = if pipelined { MAX_DRAFT_TOKENS } else { MAX_DRAFT_TOKENS / 2 };
        Self { ngrams: HashMap::new(), indexed: 0, source: None, streak: 0, threshold: miss_cost, miss_cost }
    }

    /// Checks the guess against the last of `tokens`, which was just generated, and prepares the next guess.
    pub fn observe(&mut self, tokens: &[u32]) {
        let keys = |end: usize| {
            let [a, b, c] = [3, 2, 1].map(|back| end.checked_sub(back).map_or(ANY, |at| tokens[at]));
            [[a, b, c], [ANY, b, c]]
        };
        self.ngrams.extend((self.indexed..tokens.len()).flat_map(|end| keys(end).map(|key| (key, end))));
        self.indexed = tokens.len();

        if let Some(source) = self.source.filter(|&source| tokens.get(source) == tokens.last()) {
            (self.source, self.streak) = (Some(source + 1), self.streak + 1);
            return;
        }
        self.threshold = match self.streak.checked_sub(self.threshold) {
            None => self.threshold,
            Some(gain) if gain < self.miss_cost => self.threshold + self.miss_cost,
            Some(gain) => self.threshold.saturating_sub(gain).max(self.miss_cost),
        };
        (self.source, self.streak) = (keys(tokens.len()).iter().find_map(|key| self.ngrams.get(key).copied()), 0);
    }

    /// The length of the draft that is worth checking now, or 0. There are few lengths, since a GPU compiles kernels for each.
    pub fn length(&self) -> usize {
        match self.streak {
            streak if streak < self.threshold => 0,
            ..MAX_DRAFT_TOKENS => MAX_DRAFT_TOKENS / 2,
            _ => MAX_DRAFT_TOKENS,
        }
    }

    /// The guesses for what follows `tokens`.
    pub fn guesses(&self, tokens: &[u32]) -> impl Iterator<Item = u32> {
        // A copy that reaches the end of the text goes on with what it has copied.
        tokens[self.source.unwrap_or(tokens.len())..].iter().copied().cycle()
    }
}
