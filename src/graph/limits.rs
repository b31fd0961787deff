//! Checks a graph before it loads and a step before it runs, since kernels trust their numbers as indices.

use super::{Capacity, Graph, Lookup, MAX_TOP, NamedTensor, Op, PAGE, Pool, Rows, Rule, Settings, Step, Token, TrainSettings};
use crate::tensor::DType;
use anyhow::{Result, ensure};

/// The most rows or picks of a step. It keeps the sizes of buffers far from overflow.
const MAX_ROWS: usize = 1 << 20;

/// The steps that a loaded graph can run.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    capacity: Capacity,
    tokens: usize,
    positions: usize,
    /// The width of a row of logits, or 0 if the graph's last value has no row for each pick.
    logits: usize,
    needs_whole_sequences: bool,
}

impl Limits {
    /// Fails on a graph or settings that the builder methods accept and no back end can run.
    pub fn check_load(graph: &Graph, settings: &Settings) -> Result<()> {
        let Settings { rows, picks, .. } = *settings;
        ensure!((1..=MAX_ROWS).contains(&rows), "a step has 1 to {MAX_ROWS} rows, not {rows}");
        ensure!(picks <= MAX_ROWS, "a step has at most {MAX_ROWS} picks, not {picks}");
        ensure!(!graph.nodes().is_empty(), "the graph has no ops");
        let trains = graph.nodes().iter().any(|node| matches!(node.op, Op::CrossEntropy { .. }));
        ensure!(!trains, "the graph has been differentiated, so it runs only in training");
        for NamedTensor { name, tensor } in graph.weights() {
            let sized = [tensor.rows(), tensor.cols()].iter().all(|size| (1..1 << 30).contains(size));
            ensure!(sized, "{name} is {tensor:?}, which is empty or too large");
            if let DType::Int8 { block } = tensor.dtype() {
                ensure!(matches!(block, 16 | 32 | 64 | 128 | 256), "{name} has int8 blocks of {block}, which no kernel reads");
            }
        }
        Ok(())
    }

    pub fn new(graph: &Graph, capacity: Capacity) -> Self {
        let entries = |lookup| graph.entries(lookup);
        let last = &graph[graph.logits()];
        Self {
            capacity,
            tokens: entries(Lookup::Token),
            positions: entries(Lookup::Position).min(capacity.pages * PAGE),
            logits: if last.rows == Rows::Picks { last.width } else { 0 },
            needs_whole_sequences: graph.needs_whole_sequences(),
        }
    }

    /// The arguments of [`super::Batch::check`]: the settings, limited to the graph's positions, and the vocabulary's size.
    pub fn for_training(graph: &Graph, settings: &TrainSettings) -> Result<(TrainSettings, usize)> {
        let TrainSettings { rows, longest, .. } = *settings;
        ensure!(
            (1..=i32::MAX as usize).contains(&rows) && longest > 0,
            "a batch cannot have {rows} rows in sequences of {longest}"
        );
        let heads = graph
            .nodes()
            .iter()
            .filter_map(|node| if let Op::CrossEntropy { head, .. } = node.op { Some(graph[head].rows()) } else { None });
        let longest = longest.min(graph.entries(Lookup::Position));
        Ok((TrainSettings { longest, ..*settings }, heads.fold(graph.entries(Lookup::Token), usize::min)))
    }

    pub fn check(&self, step: &Step) -> Result<()> {
        let (Capacity { rows, picks, pages, .. }, count) = (self.capacity, step.tokens.len());
        ensure!((1..=rows).contains(&count), "a step has 1 to {rows} rows, not {count}");
        ensure!(step.picks.len() <= picks, "a step has at most {picks} picks, not {}", step.picks.len());
        ensure!(step.slots_needed(Pool::Pages) <= pages * PAGE, "a step names more than the cache's {pages} pages");
        self.check_windows_and_states(step)?;
        let listed = self.capacity.listed_pages();
        ensure!(step.pages.len() <= listed, "a step's spans list at most {listed} pages, not {}", step.pages.len());

        let mut next_row = 0;
        for span in &step.spans {
            ensure!(
                span.rows.start == next_row && !span.rows.is_empty() && span.rows.end <= count,
                "a step's spans cover its rows in order"
            );
            ensure!(span.position == 0 || !self.needs_whole_sequences, "this graph takes each sequence whole, in one span");
            ensure!(span.end() <= self.positions, "a sequence has at most {} positions, not {}", self.positions, span.end());
            ensure!(span.pages.end <= step.pages.len() && span.pages.len() * PAGE >= span.end(), "a span lacks pages");
            ensure!(span.end() <= step.slots_needed(Pool::Pages), "a span names a page twice");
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
            if let Rule::Sample(draw) = pick.rule {
                draw.sampling.check()?;
                ensure!((0.0..=1.0).contains(&draw.uniform), "a uniform random number is between 0 and 1, not {}", draw.uniform);
            }
            ensure!(pick.row < count, "a pick names row {} of {count}", pick.row);
            ensure!(token < self.logits, "token id {token} is past the vocabulary of {}", self.logits);
        }
        let top = MAX_TOP.min(self.logits);
        ensure!(step.top <= top, "a pick reports at most {top} of the likeliest tokens, not {}", step.top);
        let processed = step.processors.iter().map(|&(pick, _)| pick).chain([step.picks.len()]);
        ensure!(processed.is_sorted_by(|a, b| a < b), "a step's processors name its picks in order");
        step.processors.iter().try_for_each(|(_, processor)| processor.check(self.logits))
    }

    fn check_windows_and_states(&self, step: &Step) -> Result<()> {
        let Capacity { window, window_pages, states, .. } = self.capacity;
        if window > 0 {
            ensure!(step.window_pages.len() == step.pages.len(), "a step lists a window page for each page");
            let needed = step.slots_needed(Pool::WindowPages);
            ensure!(needed <= window_pages * PAGE, "a step names more than the cache's {window_pages} window pages");
        }
        if states > 0 {
            ensure!(step.slots_needed(Pool::States) <= states, "a step names more than the {states} slots for recurrent state");
            for slot in step.spans.iter().map(|span| span.state.to) {
                let users = step.spans.iter().filter(|span| [span.state.from, span.state.to].contains(&slot));
                ensure!(users.count() == 1, "two spans of a step use the state slot {slot}, which one of them writes");
            }
        }
        Ok(())
    }
}

impl Graph {
    /// The number of rows in the smallest embedding table that is indexed by `lookup`.
    pub(crate) fn entries(&self, lookup: Lookup) -> usize {
        let tables = self.nodes().iter().filter_map(|node| match node.op {
            Op::Embed { table, by } if by == lookup => Some(self[table].rows()),
            _ => None,
        });
        tables.fold(i32::MAX as usize, usize::min)
    }
}
