//! The messages of a chat.

use serde::{Deserialize, Serialize};

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    /// `system`, `user`, `assistant`, or any other that the model's template knows.
    pub role: String,
    /// In a prompt, it is plain text even where it spells a token that starts or ends a turn.
    pub content: String,
}

impl Message {
    /// Instructions for the whole chat. They come first.
    pub fn system(content: impl Into<String>) -> Self {
        Self { role: "system".into(), content: content.into() }
    }

    /// A turn for the model to answer.
    pub fn user(content: impl Into<String>) -> Self {
        Self { role: "user".into(), content: content.into() }
    }

    /// An earlier answer of the model's.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self { role: "assistant".into(), content: content.into() }
    }
}
