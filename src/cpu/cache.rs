//! One layer's keys and values, laid out as attention multiplies them.

use super::{
    Workers,
    buffer::{Buffer, carve, carved},
    number::Number,
    simd::{LANES, dispatch},
};
use crate::graph::{Heads, PAGE, Step};
use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};

const _: () = assert!(PAGE == LANES, "a page's keys fill the lanes of a vector");

/// Each key/value head has a region of its own, so its pages follow each other in memory.
pub struct Cache {
    memory: Buffer,
    heads: Heads,
    pages: usize,
}

/// One head's part of a [`Cache`].
#[derive(Clone, Copy)]
pub struct Head<'a, N> {
    /// `[page, channel]`, with a position in each lane.
    keys: &'a [[N; LANES]],
    /// `[page, channel / LANES, position]`, with a channel in each lane.
    values: &'a [[N; LANES]],
    /// `[page]`: the keys' scales and the values'.
    scales: &'a [[[f32; PAGE]; 2]],
    /// Channels, padded to whole vectors.
    size: usize,
}

impl Cache {
    pub fn cell_bytes<N>(heads: Heads) -> usize {
        heads.kv * 2 * (heads.size.next_multiple_of(LANES) * size_of::<N>() + size_of::<f32>())
    }

    pub fn scratch_bytes(heads: Heads) -> usize {
        carved::<f32>(heads.size.next_multiple_of(LANES))
    }

    pub fn new(heads: Heads, pages: usize, cell_bytes: usize) -> Result<Self> {
        Ok(Self { memory: Buffer::new(pages * PAGE * cell_bytes)?, heads, pages })
    }

    /// Forgets its contents to hold other heads, which take no more bytes than those that it was made for.
    pub fn reshape(&mut self, heads: Heads) {
        self.heads = heads;
    }

    /// The padded head size, the bytes of one head's keys or values, and those of its whole region.
    fn layout<N>(&self) -> (usize, usize, usize) {
        let (size, cells) = (self.heads.size.next_multiple_of(LANES), self.pages * PAGE);
        (size, cells * size * size_of::<N>(), cells * Self::cell_bytes::<N>(self.heads) / self.heads.kv)
    }

    pub fn head<N: Number>(&self, head: usize) -> Head<'_, N> {
        let (size, part, region) = self.layout::<N>();
        let (keys, rest) = self.memory.get::<u8>()[head * region..][..region].split_at(part);
        let (values, scales) = rest.split_at(part);
        Head { keys: cast_slice(keys), values: cast_slice(values), scales: cast_slice(scales), size }
    }

    /// Stores the step's rows of `k` and `v`.
    pub fn store<N: Number>(&mut self, Workers { level, pool }: &mut Workers, step: &Step, k: &[f32], v: &[f32]) {
        let (heads, (size, part, region)) = (self.heads, self.layout::<N>());
        let heads_per_task = (2 * PAGE).div_ceil(step.tokens.len().max(1));
        pool.tiles(
            &mut self.memory.get_mut::<u8>()[..heads.kv * region],
            region,
            [heads_per_task, region],
            |mut tile, mut scratch| {
                let numbers = carve::<N>(&mut scratch, size);
                dispatch!(*level, simd => for head in tile.rows() {
                    let (keys, rest) = tile.row(head).split_at_mut(part);
                    let (values, scales) = rest.split_at_mut(part);
                    let [keys, values] = [keys, values].map(cast_slice_mut::<u8, [N; LANES]>);
                    let scales: &mut [[[f32; PAGE]; 2]] = cast_slice_mut(scales);
                    for span in &step.spans {
                        for (row, position) in span.positions() {
                            let (cell, at) = (step.cell(span, position), (row * heads.kv + head) * heads.size);
                            let (page, slot) = (cell / PAGE, cell % PAGE);
                            scales[page][0][slot] = N::narrow(simd, &k[at..][..heads.size], numbers);
                            for (keys, &key) in keys[page * size..].iter_mut().zip(&*numbers) {
                                keys[slot] = key;
                            }
                            scales[page][1][slot] = N::narrow(simd, &v[at..][..heads.size], numbers);
                            for (values, &piece) in values[page * size..].chunks_mut(PAGE).zip(numbers.as_chunks().0) {
                                values[slot] = piece;
                            }
                        }
                    }
                });
            },
        );
    }
}

impl<'a, N> Head<'a, N> {
    /// A vector for each channel.
    #[inline(always)]
    pub fn keys(&self, page: u32) -> &'a [[N; LANES]] {
        &self.keys[page as usize * self.size..][..self.size]
    }

    /// A vector for each position, of the channels from `first` on, which is a multiple of [`LANES`].
    #[inline(always)]
    pub fn values(&self, page: u32, first: usize) -> &'a [[N; LANES]] {
        &self.values[page as usize * self.size + first..][..PAGE]
    }

    #[inline(always)]
    pub fn key_scales(&self, page: u32) -> [f32; PAGE] {
        self.scales[page as usize][0]
    }

    #[inline(always)]
    pub fn value_scales(&self, page: u32) -> [f32; PAGE] {
        self.scales[page as usize][1]
    }
}
