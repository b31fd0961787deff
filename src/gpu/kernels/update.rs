//! The kernels that end a training pass: the gradients' norm, clipping, AdamW, and the report to the host.

use super::{Chooser, Launch, Per, Phase};
use crate::{
    gpu::{buffer::Buffer, shader::part, table::Count, train::arenas::role},
    graph::{Method, Op, State},
};
use anyhow::{Result, bail};
use bytesize::ByteSize;
use std::collections::BTreeMap;

pub const THREADS: usize = 256;
/// Workgroups that share one sum of squares.
pub const SHARES: usize = 256;

impl Chooser {
    /// In stages, so that each of Muon's matrices uses the memory of the one before.
    pub fn update(&self) -> Result<Vec<Vec<Launch>>> {
        let arenas = &self.training().arenas;
        let squares = (0..arenas.arenas.len()).map(|arena| {
            self.updating("squares", SHARES)
                .with(part!("update/squares"))
                .set("ARENA", arena)
                .moves(Per::Dispatch, arenas.arenas[arena].bytes as usize)
                .bind("gradient", arenas.buffer(arena, State::Gradient))
        });
        let adamw = arenas.arenas.iter().enumerate().filter(|(_, arena)| arena.method != Method::Muon).map(|(index, arena)| {
            let launch = self
                .updating("adamw", (arena.bytes as usize / 16).div_ceil(THREADS))
                .with(part!("update/adamw"))
                .moves(Per::Dispatch, 8 * arena.bytes as usize)
                .set("DECAYS", arena.method == Method::AdamW);
            State::ALL.into_iter().fold(launch, |launch, state| launch.bind(role(state), arenas.buffer(index, state)))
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
                    "Muon needs `{}` in one buffer, and this GPU binds at most {}; use --optimizer adamw",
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
            .with(part!("update/progress"))
            .set("ARENAS", arenas)
            .set("SHARES", SHARES)
            .bind("progress", Buffer::Lasting { role: "progress", index: 0, bytes: 4 * (3 + arenas * SHARES) as u64 })
            .fixed_groups(groups)
    }
}
