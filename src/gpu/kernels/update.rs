//! The kernels that end a training pass: the gradients' norm, clipping, AdamW, and the report to the host.

use super::{Chooser, Launch, Phase, Training};
use crate::{
    gpu::{buffer::Buffer, shader::part, table::Count, train::arenas::role},
    graph::{Rows, State},
};

const THREADS: usize = 256;
/// Workgroups that share one arena's sum of squares.
const SHARES: usize = 256;

impl Chooser {
    pub fn update(&self) -> Vec<Launch> {
        let Training { arenas, layout } = self.training();
        let count = arenas.arenas.len();
        let start = |name, groups| {
            self.with_reduce(self.start(name, Count::Rows(Rows::Tokens)), THREADS)
                .with(part!("update/progress"))
                .set("ARENAS", count)
                .bind("progress", Buffer::Lasting { role: "progress", index: 0, bytes: 4 * (3 + count * SHARES) as u64 })
                .fixed_groups(groups)
        };
        let squares = (0..count).map(|arena| {
            start("squares", SHARES)
                .with(part!("update/squares"))
                .set("ARENA", arena)
                .bind("gradient", arenas.buffer(arena, State::Gradient))
        });
        let adamw = arenas.arenas.iter().enumerate().map(|(index, arena)| {
            let launch = start("adamw", (arena.bytes as usize / 16).div_ceil(THREADS))
                .with(part!("update/adamw"))
                .set("DECAYS", arena.decays);
            State::ALL.into_iter().fold(launch, |launch, state| launch.bind(role(state), arenas.buffer(index, state)))
        });
        let update = squares.chain([start("clip", 1).with(part!("update/clip"))]).chain(adamw);
        let report =
            start("report", 1).with(part!("update/report")).bind("losses", self.losses()).bind("outcome", Buffer::Outcome);
        update
            .map(|launch| Launch { phase: Phase::Update, ..launch.bind("table", layout.settings_table()) })
            .chain([report])
            .collect()
    }
}
