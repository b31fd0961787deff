//! Logits from a learner, for the samples during a run.

use super::{GpuLearner, submit};
use crate::{
    gpu::{
        kernels::Phase,
        program::{Dispatch, bind},
    },
    graph::{Batch, Op, Pass},
};
use anyhow::{Context, Result};
use std::collections::{HashMap, hash_map::Entry};

impl GpuLearner {
    /// Runs the forward pass up to the loss kernel of the last row's slice, which would overwrite the logits.
    ///
    /// `plans` keeps the dispatches for each slice.
    pub(super) fn logits_after(&mut self, ids: &[u32], plans: &mut HashMap<usize, Vec<Dispatch>>) -> Result<Vec<f32>> {
        let batch = Batch::predicting(&[ids, &[0]].concat());
        batch.check(&self.train_settings, self.vocab)?;
        let slice_rows = self.selector.training().layout.slice_rows;
        let (slice, row) = ((ids.len() - 1) / slice_rows, (ids.len() - 1) % slice_rows);

        let (report, stages) = self.stages.split_last().context("every pass has a report")?;
        let forward = stages.iter().flat_map(|stage| &stage.launches).filter(|(_, launch)| launch.phase == Phase::Forward);
        let mut losses = forward.clone().enumerate().filter_map(|(index, (_, launch))| {
            let bound = |name| launch.buffers.iter().find(|(own, _)| *own == name).map(|(_, buffer)| buffer);
            bound("losses").and(bound("logits")).map(|logits| (index, logits))
        });
        let (end, logits) = losses.nth(slice).context("a slice has no loss")?;
        if let Entry::Vacant(entry) = plans.entry(slice) {
            entry.insert(bind(&self.runner.device, &self.runner.memory, forward.take(end).chain(&report.launches).cloned())?);
        }
        self.tables.write(&batch, Pass::Evaluate);
        submit(&mut self.runner, &self.tables, &batch, &[&plans[&slice]], &mut |_, _| Ok(()))?;
        self.runner.collect(|_| ())?;

        let pitch = self.vocab.next_multiple_of(4);
        let last = logits.clone().view((4 * pitch * row) as u64..(4 * pitch * (row + 1)) as u64);
        let mut logits = self.runner.memory.read(&last, 1, self.vocab, pitch)?.context("the logits are missing")?;
        for node in self.selector.graph.nodes() {
            if let Op::CrossEntropy { soft_cap: Some(cap), .. } = node.op {
                logits.iter_mut().for_each(|logit| *logit = cap * (*logit / cap).tanh());
            }
        }
        Ok(logits)
    }
}
