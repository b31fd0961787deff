//! What a download from the hub is for.

/// Which of a repository's files are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// The weights, their settings and the tokenizer.
    Model,
    Tokenizer,
}
