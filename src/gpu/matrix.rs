//! A matrix as the kernels read it: one or more weights, their rows reordered for an epilogue and padded.

use crate::{
    graph::{Graph, Pairing, Weight},
    tensor::{DType, Q8_BLOCK, Q8_BLOCK_BYTES},
};
use std::ops::Range;

/// Weights that a thread decodes at a time.
pub const CHUNK: usize = 16;
/// Parts and upload slices start at multiples of this many channels, which keeps every offset aligned.
const CHANNEL_STEP: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    /// They have one type and one input width.
    pub segments: Vec<Segment>,
    pub order: Order,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Segment {
    pub weight: Weight,
    pub bias: Option<Weight>,
}

/// Which row of which segment an output channel is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Order {
    /// A row of each segment in turn.
    Alternating,
    /// Queries, keys and values, each head padded to whole quads and with RoPE's pairs side by side.
    Heads { size: usize, pairing: Pairing },
}

impl Matrix {
    pub fn alternating(segments: &[Segment]) -> Self {
        Self { segments: segments.to_vec(), order: Order::Alternating }
    }

    pub fn dtype(&self, graph: &Graph) -> DType {
        graph[self.segments[0].weight].dtype()
    }

    /// Chunks in a row, with its padding.
    pub fn chunks(&self, graph: &Graph) -> usize {
        graph[self.segments[0].weight].cols().next_multiple_of(Q8_BLOCK) / CHUNK
    }

    /// Output channels, with their padding.
    pub fn channels(&self, graph: &Graph) -> usize {
        let rows = self.segments.iter().map(|segment| graph[segment.weight].rows());
        match self.order {
            Order::Alternating => rows.map(|rows| rows.next_multiple_of(4)).sum(),
            Order::Heads { size, .. } => rows.map(|rows| rows / size * size.next_multiple_of(4)).sum(),
        }
    }

    pub fn has_bias(&self) -> bool {
        self.segments.iter().any(|segment| segment.bias.is_some())
    }

    /// The bytes of one channel in each of the buffer's two regions: the values, then the scales.
    pub fn pitches(&self, graph: &Graph) -> [usize; 2] {
        let cols = self.chunks(graph) * CHUNK;
        match self.dtype(graph) {
            DType::Q8 => [cols, cols / Q8_BLOCK * 2],
            float => [float.row_bytes(cols), 0],
        }
    }

    /// Cuts `channels` into runs of at most `bytes`, but at least one step.
    pub fn split(&self, graph: &Graph, channels: Range<usize>, bytes: u64) -> Vec<Range<usize>> {
        let fit = bytes as usize / self.pitches(graph).iter().sum::<usize>();
        let most = (fit / CHANNEL_STEP).max(1) * CHANNEL_STEP;
        channels.clone().step_by(most).map(|first| first..(first + most).min(channels.end)).collect()
    }

    /// The two regions' bytes for these channels. Only the rows that they need are read or converted.
    pub fn pack(&self, graph: &Graph, channels: Range<usize>) -> [Vec<u8>; 2] {
        let [value_pitch, scale_pitch] = self.pitches(graph);
        let [mut values, mut scales] = [value_pitch, scale_pitch].map(|pitch| vec![0; channels.len() * pitch]);
        let sources: Vec<_> = channels.map(|channel| self.source(graph, channel)).collect();
        for (index, segment) in self.segments.iter().enumerate() {
            let rows = (0..)
                .zip(&sources)
                .filter_map(|(to, source)| source.filter(|source| source.0 == index).map(|(_, row)| (to, row)));
            let Some(first) = rows.clone().map(|(_, row)| row).min() else { continue };
            let last = rows.clone().fold(first, |last, (_, row)| last.max(row));
            let tensor = graph[segment.weight].slice(first..last + 1);
            let (bytes, pitch) = (tensor.bytes(), tensor.dtype().row_bytes(tensor.cols()));
            for (to, row) in rows {
                let stored = &bytes[(row - first) * pitch..][..pitch];
                repack(tensor.dtype(), stored, &mut values[to * value_pitch..], &mut scales[to * scale_pitch..]);
            }
            tensor.release();
        }
        [values, scales]
    }

    /// The segments' biases in the order of the channels.
    pub fn bias(&self, graph: &Graph) -> Vec<f32> {
        let biases: Vec<_> = self.segments.iter().map(|segment| segment.bias.map(|bias| graph[bias].to_f32())).collect();
        let bias = |channel| self.source(graph, channel).and_then(|(index, row)| Some(biases[index].as_ref()?[row]));
        (0..self.channels(graph)).map(|channel| bias(channel).unwrap_or(0.0)).collect()
    }

    /// The segment and row of a channel, or `None` for padding.
    fn source(&self, graph: &Graph, channel: usize) -> Option<(usize, usize)> {
        let rows = |index: usize| graph[self.segments[index].weight].rows();
        let count = self.segments.len();
        let Order::Heads { size, pairing } = self.order else {
            return (channel / count < rows(0)).then_some((channel % count, channel / count));
        };
        let (mut head, within) = (channel / size.next_multiple_of(4), channel % size.next_multiple_of(4));
        let mut index = 0;
        while head >= rows(index) / size {
            head -= rows(index) / size;
            index += 1;
        }
        let is_value = index + 1 == count;
        let row = if pairing == Pairing::HalfSplit && !is_value { within / 2 + within % 2 * size / 2 } else { within };
        (within < size).then_some((index, head * size + row))
    }
}

/// Scales move apart from the integers, so that those can be loaded 16 bytes at a time.
fn repack(dtype: DType, stored: &[u8], values: &mut [u8], scales: &mut [u8]) {
    if dtype != DType::Q8 {
        return values[..stored.len()].copy_from_slice(stored);
    }
    let targets = values.as_chunks_mut::<Q8_BLOCK>().0.iter_mut().zip(scales.as_chunks_mut::<2>().0);
    for (block, (values, scale)) in stored.as_chunks::<Q8_BLOCK_BYTES>().0.iter().zip(targets) {
        scale.copy_from_slice(&block[..2]);
        values.copy_from_slice(&block[2..]);
    }
}
