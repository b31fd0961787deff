//! One sequence of training data, with its loss mask.

use crate::text::Tokenizer;
use anyhow::Result;

/// Tokens that the model sees as one sequence.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Example {
    /// The token ids, with any BOS and end token.
    pub ids: Vec<u32>,
    /// The loss mask: for each id, whether the loss falls on predicting it. The first id is always masked.
    pub trained: Vec<bool>,
}

impl Example {
    /// An example of plain text, in which every id but the first is trained.
    pub fn of_text(ids: &[u32]) -> Self {
        let mut example = Self::default();
        example.extend(ids, true);
        example
    }

    /// How many tokens it feeds to the model: all but the last.
    pub fn rows(&self) -> usize {
        self.ids.len().saturating_sub(1)
    }

    /// The example's text, cut where the loss mask changes. Each run comes with whether it is trained.
    pub fn runs(&self, tokenizer: &Tokenizer) -> Result<Vec<(String, bool)>> {
        let (mut stream, mut ids) = (tokenizer.stream(&[]), self.ids.iter());
        let run = |marks: &[bool]| {
            let mut text = String::new();
            ids.by_ref().take(marks.len()).try_for_each(|&id| stream.push(id, &mut text))?;
            Ok((text, marks[0]))
        };
        self.trained.chunk_by(bool::eq).map(run).collect()
    }

    pub(super) fn extend(&mut self, ids: &[u32], trained: bool) {
        self.trained.extend((self.ids.len()..).take(ids.len()).map(|index| trained && index > 0));
        self.ids.extend(ids);
    }
}
