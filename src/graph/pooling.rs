//! Graphs whose output is an embedding of each sequence, in place of logits.

use super::{Graph, Node, Op, Rows, Value};
use std::ops::Range;

/// Which rows of a sequence make its embedding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// The mean of them all.
    Mean,
    /// The first, which is BERT's `[CLS]`.
    First,
    /// The last, as for a decoder.
    Last,
}

impl Pooling {
    /// The rows to average for a pick at `row`, which has this position in its sequence.
    pub(crate) fn rows(self, row: usize, position: usize) -> Range<usize> {
        match self {
            Self::Mean => row - position..row + 1,
            Self::First => row - position..row - position + 1,
            Self::Last => row..row + 1,
        }
    }
}

impl Graph {
    /// Gives each pick the pooled rows of its sequence up to its own. As the last op, it makes embeddings the graph's output.
    pub fn pool(&mut self, x: Value, pooling: Pooling) -> Value {
        assert_eq!(self[x].rows, Rows::Tokens, "pooling takes a row for each token");
        self.push(Op::Pool { x, pooling }, self[x].width, Rows::Picks)
    }

    /// How the output is pooled, or `None` if the output is logits.
    pub fn pooling(&self) -> Option<Pooling> {
        if let Op::Pool { pooling, .. } = self.nodes.last()?.op { Some(pooling) } else { None }
    }

    /// Whether each sequence must lie whole in one step, since a row reads later rows or pooling reads earlier ones.
    pub(crate) fn needs_whole_sequences(&self) -> bool {
        self.nodes.iter().any(|node| match node.op {
            Op::Attention { spec, .. } => !spec.causal,
            Op::Pool { pooling, .. } => pooling != Pooling::Last,
            _ => false,
        })
    }

    /// A model's graph with `pooling` in place of its head, or of the pooling that it had.
    pub(crate) fn pooled(&self, pooling: Pooling) -> Self {
        let hidden = self.nodes.iter().rev().find_map(|node| match node.op {
            Op::Linear { x, .. } | Op::Pool { x, .. } => Some(x),
            _ => None,
        });
        let (mut graph, mut renamed) = (Self { nodes: Vec::new(), layer: None, ..self.clone() }, Vec::<Value>::new());
        for node in &self.nodes[..=hidden.expect("a model ends in its head").0] {
            renamed.push(match node.op.with_inputs(|input| renamed[input.0]) {
                Op::SelectRows { x } => x,
                op => {
                    graph.nodes.push(Node { op, rows: if node.rows == Rows::Picks { Rows::Tokens } else { node.rows }, ..*node });
                    graph.logits()
                }
            });
        }
        graph.pool(renamed[renamed.len() - 1], pooling);
        graph
    }
}
