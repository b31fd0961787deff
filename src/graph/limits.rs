//! Checks a step before it runs, since kernels trust its numbers as indices.

use super::{Capacity, Graph, Lookup, Op, PAGE, Rows, Rule, Step, Token};
use anyhow::{Result, ensure};

/// The steps that a loaded graph can run.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    capacity: Capacity,
    tokens: usize,
    positions: usize,
    /// Zero if the graph's last value has no row for each pick.
    logits: usize,
}

impl Limits {
    pub fn new(graph: &Graph, capacity: Capacity) -> Self {
        let entries = |lookup| {
            let tables = graph.nodes().iter().filter_map(|node| match node.op {
                Op::Embed { table, by } if by == lookup => Some(graph[table].rows()),
                _ => None,
            });
            tables.fold(i32::MAX as usize, usize::min)
        };
        let last = &graph[graph.logits()];
        Self {
            capacity,
            tokens: entries(Lookup::Token),
            positions: entries(Lookup::Position).min(capacity.pages * PAGE),
            logits: if last.rows == Rows::Picks { last.width } else { 0 },
        }
    }

    pub fn check(&self, step: &Step) -> Result<()> {
        let (Capacity { rows, picks, pages, .. }, count) = (self.capacity, step.tokens.len());
        ensure!((1..=rows).contains(&count), "a step has 1 to {rows} rows, not {count}");
        ensure!(step.picks.len() <= picks, "a step has at most {picks} picks, not {}", step.picks.len());
        ensure!(
            step.pages.len() <= count * pages && step.cells_needed() <= pages * PAGE,
            "a step names more than the cache's {pages} pages"
        );

        let mut next_row = 0;
        for span in &step.spans {
            ensure!(
                span.rows.start == next_row && !span.rows.is_empty() && span.rows.end <= count,
                "a step's spans cover its rows in order"
            );
            ensure!(span.end() <= self.positions, "a sequence has at most {} positions, not {}", self.positions, span.end());
            ensure!(span.pages.end <= step.pages.len() && span.pages.len() * PAGE >= span.end(), "a span lacks pages");
            ensure!(span.end() <= step.cells_needed(), "a span names a page twice");
            for (row, position) in span.positions() {
                match step.tokens[row] {
                    Token::Id(id) => {
                        ensure!((id as usize) < self.tokens, "token id {id} is past the vocabulary of {}", self.tokens)
                    }
                    Token::Picked => {
                        ensure!(position > 0 && self.logits <= self.tokens, "no token was picked for position {position}")
                    }
                }
            }
            next_row = span.rows.end;
        }
        ensure!(next_row == count, "a step's spans cover its rows in order");

        for pick in &step.picks {
            let token = if let Rule::Score(token) = pick.rule { token as usize } else { 0 };
            ensure!(pick.row < count, "a pick names row {} of {count}", pick.row);
            ensure!(token < self.logits, "token id {token} is past the vocabulary of {}", self.logits);
        }
        Ok(())
    }
}
