//! The kernels that end a training pass: the gradients' norm, clipping, AdamW, and the report to the host.

use super::{KernelSelector, Launch, Per, Phase};
use crate::{
    gpu::{arenas::role, buffer::Buffer, shader::part, table::Count},
    graph::{Method, Op, State},
};
use anyhow::{Result, bail};
use bytesize::ByteSize;
use std::collections::BTreeMap;

pub const THREADS: usize = 256;
/// Workgroups that share one sum of squares.
pub const PARTIALS: usize = 256;
/// Quads that each thread of AdamW updates.
const ITERATIONS: usize = 8;

impl KernelSelector {
    /// In stages, so that each of Muon's matrices uses the memory of the one before.
    pub fn update(&self) -> Result<Vec<Vec<Launch>>> {
        let arenas = &self.training().arenas;
        let squares = (0..arenas.arenas.len()).map(|arena| {
            self.updating("squares", PARTIALS)
                .with(part!("update/squares"))
                .set("ARENA", arena)
                .moves(Per::Dispatch, arenas.arenas[arena].bytes as usize)
                .bind("gradient", arenas.buffer(arena, State::Gradient))
        });
        let adamw = arenas.arenas.iter().enumerate().filter(|(_, arena)| arena.method != Method::Muon).map(|(index, arena)| {
            let (bytes, copy) = (arena.bytes as usize, arenas.f16_copy(index));
            let launch = self
                .updating("adamw", (bytes / 16).div_ceil(ITERATIONS * THREADS))
                .with(part!("update/adamw"))
                .moves(Per::Dispatch, 8 * bytes + if copy.is_some() { bytes / 2 } else { 0 })
                .set("ITERATIONS", ITERATIONS)
                .set("DECAYS", arena.method == Method::AdamW);
            let launch = with_weights_out(launch, arenas.buffer(index, State::Weights), copy);
            let states = [State::Gradient, State::Mean, State::Variance];
            states.into_iter().fold(launch, |launch, state| launch.bind(role(state), arenas.buffer(index, state)))
        });
        let mut stages = vec![Vec::from_iter(squares.chain([self.updating("clip", 1).with(part!("update/clip"))]).chain(adamw))];

        let matrices = self.graph.values().filter_map(|(value, node)| match node.op {
            Op::Linear { weight, .. } if self.graph.trained().contains(&weight) => Some((weight, value)),
            _ => None,
        });
        for (weight, owner) in BTreeMap::from_iter(matrices) {
            match (self.graph.method(weight), arenas.places(weight)) {
                (Method::Muon, [place]) => stages.push(self.muon(owner, weight, place)),
                (Method::Muon, _) => bail!(
                    "Muon needs `{}` in one buffer, and this GPU binds at most {}; use `Job::optimizer = adamw`",
                    self.graph.weights()[weight.0].name,
                    ByteSize(self.target.binding_limit)
                ),
                _ => {}
            }
        }
        stages.iter_mut().flatten().for_each(|launch| launch.phase = Phase::Update);
        Ok(stages)
    }

    /// Every pass's last launch.
    pub fn report(&self) -> Launch {
        let launch = self.updating("report", 1).with(part!("update/report")).bind("table", Buffer::Table);
        launch.bind("losses", self.losses()).bind("outcome", Buffer::Outcome)
    }

    /// A launch that sees the update's settings and progress.
    pub(super) fn updating(&self, name: &str, groups: usize) -> Launch {
        let arenas = self.training().arenas.arenas.len();
        self.with_reduce(self.start(name, Count::Fixed(1)), THREADS)
            .set("ARENAS", arenas)
            .set("PARTIALS", PARTIALS)
            .bind("progress", Buffer::Lasting { role: "progress", index: 0, bytes: 4 * (3 + arenas * PARTIALS) as u64 })
            .fixed_groups(groups)
    }
}

/// Has an optimizer write `weights`, and their copy in f16 if they have one.
pub fn with_weights_out(launch: Launch, weights: Buffer, f16_copy: Option<Buffer>) -> Launch {
    launch.set("F16_COPY", f16_copy.is_some()).bind("f16_copy", f16_copy.unwrap_or(weights.clone())).bind("weights", weights)
}
