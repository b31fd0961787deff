//! The kernels that end every step: they turn logits into choices.

use super::{Chooser, Launch, parts::with_history};
use crate::{
    gpu::{buffer::Buffer, shader::part, table::Count},
    graph::Rows,
};

/// One for each bucket of the radix select.
const THREADS: usize = 256;
/// In the list of candidates, the largest buffer that a pick needs.
pub const BYTES_PER_LOGIT: usize = 8;

impl Chooser {
    pub fn sample(&self) -> Vec<Launch> {
        let logits = self.graph.logits();
        let vocab = self.graph[logits].width;
        let slices = vocab.div_ceil(4 * THREADS);
        let start = |name, count| {
            let roles = [
                ("scores", 4 * vocab.next_multiple_of(4)),
                ("summaries", 24 * slices),
                ("tallies", 12),
                ("candidates", BYTES_PER_LOGIT * vocab),
            ];
            let launch = with_history(self.with_reduce(self.start(name, count), THREADS))
                .with(part!("sample/pick"))
                .set("VOCAB", vocab)
                .bind("logits", self.result(logits));
            roles.into_iter().fold(launch, |launch, (role, bytes)| {
                launch.bind(role, Buffer::Temporary { owner: logits, role: role.into(), bytes: (self.picks * bytes) as u64 })
            })
        };
        let reporting = |name, count| start(name, count).with(part!("sample/outcome")).bind("outcome", Buffer::Outcome);
        vec![
            start("sample steer", Count::Steers).with(part!("sample/steer")).groups(1, slices),
            start("sample scan", Count::Rows(Rows::Picks)).with(part!("sample/scan")).groups(1, slices),
            start("sample gather", Count::Draws).with(part!("sample/gather")).groups(1, slices),
            reporting("sample top", Count::Tops).with(part!("sample/top")),
            reporting("sample draw", Count::Outcomes).with(part!("sample/rank")).with(part!("sample/draw")),
        ]
    }
}
