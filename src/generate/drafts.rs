//! Guesses that a text goes on as it did the last time that its latest tokens occurred.
//!
//! Every new token is guessed, which costs the device nothing. Guesses become drafts only after a run of right ones.

use std::collections::HashMap;

/// The most tokens in a draft. With the token before them, they are few enough rows for the decoding kernels.
pub const LONGEST_DRAFT: usize = 6;

/// Fills the first place of a key that is a pair.
const ANY: u32 = u32::MAX;

pub struct Drafts {
    /// For each pair and triple of tokens, the position after its latest occurrence.
    after: HashMap<[u32; 3], usize>,
    /// The positions that `after` has seen.
    indexed: usize,
    /// The position of the guess for the next token.
    source: Option<usize>,
    /// How many guesses in a row were right.
    run: usize,
    /// The run after which drafts start. It rises whenever they do not pay.
    needed: usize,
    /// The least that `needed` can be, and the right guesses past it that repay a draft that fails.
    price: usize,
}

impl Drafts {
    /// On a `pipelined` device a draft must wait for the steps in flight, so it takes more evidence.
    pub fn new(pipelined: bool) -> Self {
        let price = if pipelined { LONGEST_DRAFT } else { LONGEST_DRAFT / 2 };
        Self { after: HashMap::new(), indexed: 0, source: None, run: 0, needed: price, price }
    }

    /// `tokens` has grown by one generated token.
    pub fn observe(&mut self, tokens: &[u32]) {
        let keys = |end: usize| {
            let [a, b, c] = [3, 2, 1].map(|back| end.checked_sub(back).map_or(ANY, |at| tokens[at]));
            [[a, b, c], [ANY, b, c]]
        };
        self.after.extend((self.indexed..tokens.len()).flat_map(|end| keys(end).map(|key| (key, end))));
        self.indexed = tokens.len();

        if let Some(source) = self.source.filter(|&source| tokens.get(source) == tokens.last()) {
            (self.source, self.run) = (Some(source + 1), self.run + 1);
            return;
        }
        self.needed = match self.run.checked_sub(self.needed) {
            None => self.needed,
            Some(gain) if gain < self.price => self.needed + self.price,
            Some(gain) => self.needed.saturating_sub(gain).max(self.price),
        };
        (self.source, self.run) = (keys(tokens.len()).iter().find_map(|key| self.after.get(key).copied()), 0);
    }

    /// The length of the draft that is worth checking now, or 0. There are few lengths, since a GPU compiles kernels for each.
    pub fn length(&self) -> usize {
        match self.run {
            run if run < self.needed => 0,
            ..LONGEST_DRAFT => LONGEST_DRAFT / 2,
            _ => LONGEST_DRAFT,
        }
    }

    /// The guesses for what follows `tokens`.
    pub fn guesses(&self, tokens: &[u32]) -> impl Iterator<Item = u32> {
        // A copy that reaches the end of the text goes on with what it has copied.
        tokens[self.source.unwrap_or(tokens.len())..].iter().copied().cycle()
    }
}
