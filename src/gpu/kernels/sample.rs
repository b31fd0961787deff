//! The kernels that end every step: they turn logits into choices.

use super::{KernelSelector, Launch, parts::with_history};
use crate::{
    gpu::{buffer::Buffer, shader::part, table::Count},
    graph::Rows,
};

/// One for each value of a byte in the radix select.
const THREADS: usize = 256;
/// The histogram's buckets, as `shaders/sample/pick.wgsl` has them.
const BUCKETS: usize = 4 * THREADS;
/// In the list of candidates, the largest buffer that a pick needs.
pub const BYTES_PER_LOGIT: usize = 8;

impl KernelSelector {
    pub fn sample(&self) -> Vec<Launch> {
        let logits = self.graph.logits();
        let vocab = self.graph[logits].width;
        let (slices, padded) = (vocab.div_ceil(4 * THREADS), vocab.next_multiple_of(4));
        let start = |name, count| {
            let roles = [
                ("scores", 4 * padded),
                ("summaries", 28 * slices),
                ("histograms", 8 * BUCKETS),
                ("rankings", 12),
                ("placed", BYTES_PER_LOGIT * padded),
                ("candidates", BYTES_PER_LOGIT * vocab),
            ];
            let launch =
                self.with_reduce(self.start(name, count), THREADS).set("VOCAB", vocab).bind("logits", self.result(logits));
            roles.into_iter().fold(launch, |launch, (role, bytes)| {
                launch.bind(role, Buffer::Temporary { owner: logits, role: role.into(), bytes: (self.picks * bytes) as u64 })
            })
        };
        let scoring = |name, count| start(name, count).groups(1, slices);
        let reporting = |name, count| start(name, count).bind("outcome", Buffer::Outcome);
        let buckets = part!("sample/buckets");
        vec![
            with_history(scoring("sample processor", Count::Processors)).with(part!("sample/processor")),
            scoring("sample scan", Count::Rows(Rows::Picks)).with(part!("sample/scan")),
            scoring("sample histogram", Count::Draws).with(buckets).with(part!("sample/histogram")),
            start("sample sort", Count::Draws).with(buckets).with(part!("sample/sort")).groups(1, slices),
            reporting("sample top", Count::Tops).with(part!("sample/top")),
            with_history(reporting("sample draw", Count::Outcomes)).with(buckets).with(part!("sample/draw")),
        ]
    }
}
