//! A matrix as the kernels read it: one or more weights, their rows reordered for an epilogue and padded.

pub use super::repack::CHUNK;
use super::repack::{self, REGIONS};
use crate::{
    graph::{Graph, Weight},
    tensor::DType,
};
use rayon::prelude::*;
use std::ops::Range;

/// Parts and upload slices start at multiples of this many channels, which keeps every offset aligned.
const CHANNEL_STEP: usize = CHUNK;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    /// They have one input width. Only in the order of heads may their types differ.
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
    /// One segment after another.
    Stacked,
    /// Queries, keys and values, each head padded to whole quads and with RoPE's pairs side by side.
    /// The keys and values may be absent. `split_pairs` is [`crate::graph::RopeSpec::split_pairs`].
    Heads { size: usize, split_pairs: usize },
}

/// The LoRAs of all of a matrix's segments as one: `b · (scale · a · x)`.
pub struct JoinedLora {
    pub a: Matrix,
    /// It has the matrix's channels and its bias.
    pub b: Matrix,
    pub scale: f32,
}

impl Matrix {
    pub fn of(weight: Weight) -> Self {
        Self { segments: vec![Segment { weight, bias: None }], order: Order::Alternating }
    }

    /// The same weights under one name, whichever op reads them.
    pub fn without_bias(&self) -> Self {
        Self { segments: self.segments.iter().map(|&segment| Segment { bias: None, ..segment }).collect(), order: self.order }
    }

    /// The type of one of [`Self::parts`], or of a slice of one.
    pub fn dtype(&self, graph: &Graph, channels: &Range<usize>) -> DType {
        graph[self.segments[self.locate(graph, channels.start).0].weight].dtype()
    }

    /// Chunks in a row, with its padding.
    pub fn chunks(&self, graph: &Graph) -> usize {
        let block = self.segments.iter().fold(2 * CHUNK, |block, segment| block.max(graph[segment.weight].dtype().block()));
        graph[self.segments[0].weight].cols().next_multiple_of(block) / CHUNK
    }

    /// Output channels, with their padding.
    pub fn channels(&self, graph: &Graph) -> usize {
        self.segments.iter().map(|segment| self.padded_rows(graph, segment)).sum()
    }

    pub fn has_bias(&self) -> bool {
        self.segments.iter().any(|segment| segment.bias.is_some())
    }

    /// The bytes of one channel in each region of the buffer.
    pub fn pitches(&self, graph: &Graph, channels: &Range<usize>) -> [usize; REGIONS] {
        repack::pitches(self.dtype(graph, channels), self.chunks(graph))
    }

    /// The runs of channels that each have one type and fit in one binding.
    pub fn parts(&self, graph: &Graph, binding_limit: u64) -> Vec<Range<usize>> {
        let mut end = 0;
        let runs = self.segments.chunk_by(|a, b| graph[a.weight].dtype() == graph[b.weight].dtype()).flat_map(|run| {
            let start = end;
            end += run.iter().map(|segment| self.padded_rows(graph, segment)).sum::<usize>();
            self.split(graph, start..end, binding_limit)
        });
        runs.collect()
    }

    /// For the stacked matrices of `count` experts: runs of whole experts that each fit in one binding, with their channels.
    pub fn expert_parts(&self, graph: &Graph, count: usize, binding_limit: u64) -> Vec<(Range<usize>, Range<usize>)> {
        let (all, each) = (self.channels(graph), self.expert_channels(graph, count));
        let fit = binding_limit as usize / self.pitches(graph, &(0..all)).iter().sum::<usize>();
        // A part is whole quads of channels, and the last one has the padding.
        let step = if each.is_multiple_of(4) { 1 } else { 4 };
        let most = (fit.saturating_sub(all - count * each) / each / step).max(1) * step;
        let part = |first: usize| match first + most {
            end if end < count => (first..end, first * each..end * each),
            _ => (first..count, first * each..all),
        };
        (0..count).step_by(most).map(part).collect()
    }

    /// The channels of one of `count` experts. The segments alternate.
    pub fn expert_channels(&self, graph: &Graph, count: usize) -> usize {
        self.segments.len() * graph[self.segments[0].weight].rows() / count
    }

    /// Cuts `channels` into runs of at most `bytes`, but at least one step.
    pub fn split(&self, graph: &Graph, channels: Range<usize>, bytes: u64) -> Vec<Range<usize>> {
        let fit = bytes as usize / self.pitches(graph, &channels).iter().sum::<usize>();
        let most = (fit / CHANNEL_STEP).max(1) * CHANNEL_STEP;
        channels.clone().step_by(most).map(|first| first..(first + most).min(channels.end)).collect()
    }

    /// Each region's bytes for these channels. Only the rows that they need are read or converted.
    pub fn pack(&self, graph: &Graph, channels: Range<usize>) -> [Vec<u8>; REGIONS] {
        let (dtype, pitches) = (self.dtype(graph, &channels), self.pitches(graph, &channels));
        let sources: Vec<_> = channels.map(|channel| self.source(graph, channel)).collect();
        let needed = |(index, segment): (usize, &Segment)| {
            let rows = sources.iter().flatten().filter(|source| source.0 == index).map(|source| source.1);
            let (first, last) = rows.clone().min().zip(rows.max())?;
            Some((first, graph[segment.weight].slice(first..last + 1).bytes()))
        };
        let stored: Vec<_> = self.segments.iter().enumerate().map(needed).collect();
        let pitch = dtype.row_bytes(graph[self.segments[0].weight].cols());

        let mut regions = pitches.map(|pitch| vec![0; sources.len() * pitch]);
        let mut rest = regions.each_mut().map(Vec::as_mut_slice);
        let targets: Vec<_> =
            sources.iter().map(|_| std::array::from_fn(|at| rest[at].split_off_mut(..pitches[at]).unwrap_or_default())).collect();
        sources.par_iter().zip(targets).for_each(|(source, targets)| {
            if let Some((index, row)) = *source
                && let Some((first, bytes)) = &stored[index]
            {
                repack::row(dtype, &bytes[(row - first) * pitch..][..pitch], targets);
            }
        });
        stored.iter().flatten().for_each(|(_, bytes)| bytes.release());
        regions
    }

    /// The segments' biases in the order of the channels.
    pub fn bias(&self, graph: &Graph) -> Vec<f32> {
        let biases: Vec<_> = self.segments.iter().map(|segment| segment.bias.map(|bias| graph[bias].to_f32())).collect();
        let bias = |channel| self.source(graph, channel).and_then(|(index, row)| Some(biases[index].as_ref()?[row]));
        (0..self.channels(graph)).map(|channel| bias(channel).unwrap_or(0.0)).collect()
    }

    fn padded_rows(&self, graph: &Graph, segment: &Segment) -> usize {
        let rows = graph[segment.weight].rows();
        match self.order {
            Order::Alternating | Order::Stacked => rows.next_multiple_of(4),
            Order::Heads { size, .. } => rows / size * size.next_multiple_of(4),
        }
    }

    /// The segment of a channel, and its place among that segment's padded rows.
    fn locate(&self, graph: &Graph, channel: usize) -> (usize, usize) {
        if self.order == Order::Alternating {
            return (channel % self.segments.len(), channel / self.segments.len());
        }
        let (mut index, mut place) = (0, channel);
        while let Some(beyond) = place.checked_sub(self.padded_rows(graph, &self.segments[index])) {
            (index, place) = (index + 1, beyond);
        }
        (index, place)
    }

    /// The segment and row of a channel, or `None` for padding.
    fn source(&self, graph: &Graph, channel: usize) -> Option<(usize, usize)> {
        let (index, place) = self.locate(graph, channel);
        let Order::Heads { size, split_pairs } = self.order else {
            return (place < graph[self.segments[index].weight].rows()).then_some((index, place));
        };
        let (head, within) = (place / size.next_multiple_of(4), place % size.next_multiple_of(4));
        let is_value = index == 2;
        let row = if within < 2 * split_pairs && !is_value { within / 2 + within % 2 * split_pairs } else { within };
        (within < size).then_some((index, head * size + row))
    }
}
