//! One layer's paged KV cache, laid out as attention multiplies it.

use super::{
    buffer::{Buffer, carve, carved_bytes},
    element::Element,
    pool::Workers,
    simd::{LANES, dispatch},
};
use crate::graph::{Heads, PAGE, Pool, Step};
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
    /// `[page, 2, position]`: the scale of each key, then that of each value.
    scales: &'a [[[f32; PAGE]; 2]],
    /// Channels, padded to whole vectors.
    size: usize,
}

impl Cache {
    pub fn slot_bytes<N>(heads: Heads) -> usize {
        // Each key and each value also has a scale.
        heads.kv_slot_bytes(LANES, size_of::<N>()) + 2 * heads.kv * size_of::<f32>()
    }

    pub fn scratch_bytes(heads: Heads) -> usize {
        carved_bytes::<f32>(heads.size.next_multiple_of(LANES))
    }

    pub fn new(heads: Heads, pages: usize, slot_bytes: usize) -> Result<Self> {
        Ok(Self { memory: Buffer::new(pages * PAGE * slot_bytes)?, heads, pages })
    }

    /// Reuses the memory for other heads, whose KV slots must be no larger. The contents are lost.
    pub fn reshape(&mut self, heads: Heads) {
        self.heads = heads;
    }

    /// Returns the padded head size, the bytes of one head's keys (or values), and the bytes of one head's whole region.
    fn layout<N>(&self) -> (usize, usize, usize) {
        let (size, slots) = (self.heads.size.next_multiple_of(LANES), self.pages * PAGE);
        (size, slots * size * size_of::<N>(), slots * Self::slot_bytes::<N>(self.heads) / self.heads.kv)
    }

    pub fn head<N: Element>(&self, head: usize) -> Head<'_, N> {
        let (size, part, region) = self.layout::<N>();
        let (keys, rest) = self.memory.get::<u8>()[head * region..][..region].split_at(part);
        let (values, scales) = rest.split_at(part);
        Head { keys: cast_slice(keys), values: cast_slice(values), scales: cast_slice(scales), size }
    }

    /// Stores the step's rows of `k` and `v`, in the slots that they have in the pool `pages`.
    pub fn store<N: Element>(&mut self, Workers { level, pool }: &mut Workers, step: &Step, pages: Pool, k: &[f32], v: &[f32]) {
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
                            let (slot, at) = (step.slot_in(pages, span, position), (row * heads.kv + head) * heads.size);
                            let (page, offset) = (slot / PAGE, slot % PAGE);
                            scales[page][0][offset] = N::narrow(simd, &k[at..][..heads.size], numbers);
                            for (keys, &key) in keys[page * size..].iter_mut().zip(&*numbers) {
                                keys[offset] = key;
                            }
                            scales[page][1][offset] = N::narrow(simd, &v[at..][..heads.size], numbers);
                            for (values, &piece) in values[page * size..].chunks_mut(PAGE).zip(numbers.as_chunks().0) {
                                values[offset] = piece;
                            }
                        }
                    }
                });
            },
        );
    }
}

impl<'a, N> Head<'a, N> {
    /// The keys of a page: a vector for each channel, with a position in each lane.
    #[inline(always)]
    pub fn keys(&self, page: u32) -> &'a [[N; LANES]] {
        &self.keys[page as usize * self.size..][..self.size]
    }

    /// The values of a page: a vector for each position, with the channels from `first` on. `first` is a multiple of [`LANES`].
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
