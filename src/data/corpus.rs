//! Files of tokens or of examples, seen as one numbered list of sequences.

use super::{example::Example, examples::Examples, tokens::Tokens};
use std::{ops::Range, sync::Arc};

/// The part of one file that belongs to a corpus.
pub enum Part {
    /// A run of tokens, cut into windows of one sequence each. Only the last window may be short.
    Windows { tokens: Arc<Tokens>, targets: Range<usize> },
    /// Each of the `pieces` is a sequence, or a preference pair.
    Examples { examples: Arc<Examples>, pieces: Vec<Range<usize>> },
}

impl Part {
    pub fn sequences(&self, seq: usize) -> usize {
        match self {
            Self::Windows { targets, .. } => targets.len().div_ceil(seq),
            Self::Examples { pieces, .. } => pieces.len(),
        }
    }

    /// How many tokens the part feeds to the model.
    pub fn rows(&self) -> usize {
        match self {
            Self::Windows { targets, .. } => targets.len(),
            Self::Examples { pieces, .. } => pieces.iter().map(|piece| piece.len() - 1 - usize::from(self.has_pairs())).sum(),
        }
    }

    fn has_pairs(&self) -> bool {
        matches!(self, Self::Examples { examples, .. } if examples.are_pairs())
    }

    /// How many of the part's tokens the loss falls on.
    fn trained(&self) -> usize {
        match self {
            Self::Windows { targets, .. } => targets.len(),
            Self::Examples { examples, pieces } => examples.count_trained(pieces),
        }
    }
}

/// How much data there is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counts {
    /// Examples, preference pairs, and windows of text.
    pub sequences: usize,
    /// Tokens that go through the model.
    pub tokens: usize,
    /// Tokens that the loss falls on.
    pub trained: usize,
}

pub struct Corpus {
    parts: Vec<Part>,
    /// The index of each part's first sequence, followed by the total number of sequences.
    starts: Vec<usize>,
    seq: usize,
}

impl Corpus {
    pub fn new(parts: Vec<Part>, seq: usize) -> Self {
        let mut starts = vec![0];
        parts.iter().for_each(|part| starts.push(starts[starts.len() - 1] + part.sequences(seq)));
        Self { parts, starts, seq }
    }

    pub fn len(&self) -> usize {
        self.starts[self.parts.len()]
    }

    pub fn counts(&self) -> Counts {
        Counts { sequences: self.len(), tokens: self.tokens(), trained: self.parts.iter().map(Part::trained).sum() }
    }

    pub fn tokens(&self) -> usize {
        self.parts.iter().map(Part::rows).sum()
    }

    /// Whether its sequences are preference pairs.
    pub fn has_pairs(&self) -> bool {
        self.parts.iter().any(Part::has_pairs)
    }

    /// The index of the first sequence that comes from a record.
    pub fn first_example(&self) -> Option<usize> {
        let part = self.parts.iter().position(|part| matches!(part, Part::Examples { pieces, .. } if !pieces.is_empty()))?;
        Some(self.starts[part])
    }

    /// The rejected example of a preference pair.
    pub fn rejected(&self, index: usize) -> Option<Example> {
        let (Part::Examples { examples, pieces }, index) = self.locate(index) else { return None };
        examples.rejected(pieces[index].clone())
    }

    /// A sequence, or the chosen example of a preference pair.
    pub fn example(&self, index: usize) -> Example {
        let (part, index) = self.locate(index);
        match part {
            Part::Windows { tokens, targets } => {
                let start = targets.start + index * self.seq;
                Example::of_text(&Vec::from_iter(tokens.get(start - 1..targets.end.min(start + self.seq))))
            }
            Part::Examples { examples, pieces } => examples.get(pieces[index].clone()),
        }
    }

    /// The part that holds a sequence, and the sequence's index in it.
    fn locate(&self, index: usize) -> (&Part, usize) {
        let part = self.starts.partition_point(|&start| start <= index) - 1;
        (&self.parts[part], index - self.starts[part])
    }
}
