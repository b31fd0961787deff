//! Embeddings, for a graph that pools its rows.

use super::{Engine, RequestId, RequestState, Task};
use crate::text::Embedding;
use anyhow::{Context, Result, ensure};

impl Engine {
    /// The model's settings if it gives embeddings, or `None` if it gives text.
    pub fn embedding(&self) -> Option<&Embedding> {
        self.embedding.as_ref()
    }

    /// The numbers in an embedding, or `None` if the model gives text.
    pub fn embedding_size(&self) -> Option<usize> {
        self.embedding.is_some().then_some(self.output_width)
    }

    pub(crate) fn with_embedding(self, embedding: Option<Embedding>) -> Self {
        Self { embedding: embedding.or(self.embedding), ..self }
    }

    /// The vector of each text, as sentence-transformers' `encode` gives it. A text past [`Self::context`] is refused.
    pub fn embed(&mut self, texts: &[impl AsRef<str>]) -> Result<Vec<Vec<f32>>> {
        self.embed_with(texts, false)
    }

    /// As [`Self::embed`]. With `truncate`, a text past [`Self::context`] loses its end.
    pub fn embed_with(&mut self, texts: &[impl AsRef<str>], truncate: bool) -> Result<Vec<Vec<f32>>> {
        ensure!(self.is_idle(), "requests are in progress; finish or cancel them first");
        let (first, mut vectors) = (self.next_id, vec![Vec::new(); texts.len()]);
        for (text, number) in texts.iter().zip(1usize..) {
            let added = self.embedding_ids(text.as_ref(), truncate).and_then(|ids| self.add_embedding(ids));
            added.with_context(|| format!("text {number}")).inspect_err(|_| self.abort_all())?;
        }
        while let Some(output) = self.next_output()? {
            vectors[(output.request.0 - first) as usize] = output.embedding.context("the back end kept no embedding")?;
        }
        Ok(vectors)
    }

    /// The ids that the model embeds for a text. With `truncate`, a text past [`Self::context`] loses its end.
    pub fn embedding_ids(&self, text: &str, truncate: bool) -> Result<Vec<u32>> {
        let ids =
            self.embedding.as_ref().context(NO_EMBEDDINGS)?.encode(self.tokenizer()?, text, truncate.then_some(self.context))?;
        ensure!(
            ids.len() <= self.context,
            "the text has {} tokens, and the model takes {}; split it, or pass `truncate = true` to embed its start",
            ids.len(),
            self.context
        );
        Ok(ids)
    }

    /// Queues a text to be embedded. It gives one output, which has [`crate::Output::embedding`].
    pub fn add_embedding(&mut self, ids: Vec<u32>) -> Result<RequestId> {
        self.check_prompt(&ids)?;
        self.enqueue(
            ids,
            Task::Embed { whole: self.needs_whole_sequences },
            0,
            RequestState { outputs_with_logits: 1, ..RequestState::ids(1) },
        )
    }

    /// Fails unless the graph's output is the one that `task` needs.
    pub(super) fn check_output(&self, task: &Task) -> Result<()> {
        let embeds = matches!(task, Task::Embed { .. });
        ensure!(embeds || self.embedding.is_none(), "this model gives embeddings, and no text or logits");
        ensure!(!embeds || self.embedding.is_some(), NO_EMBEDDINGS);
        Ok(())
    }
}

const NO_EMBEDDINGS: &str = "this model was loaded to give text, and no embeddings";
