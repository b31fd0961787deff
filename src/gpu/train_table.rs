//! Writes a batch as tables for the shaders: one for its rows, one for the update, and one for each slice of the head.
//!
//! Each has the header of `shaders/common/step.wgsl` and a fixed place, so a kernel can be bound to any of them.

use crate::{
    gpu::{
        buffer::{ALIGNMENT, Buffer},
        table::{Count, HEADER_WORDS, ROW_WORDS, SPAN_WORDS, span_words, tiles},
    },
    graph::{Batch, Pass, Rows, StateSlots, UpdateSettings},
};
use std::{collections::HashMap, ops::Range};

pub const LINK_WORDS: usize = 3;
const SETTINGS_WORDS: usize = 8;
pub const FIRST_OF_KIND: u32 = 1 << 31;
pub const NO_ROW: u32 = FIRST_OF_KIND - 1;

/// Where the tables are.
#[derive(Clone, Copy)]
pub struct Layout {
    /// The most rows in a batch, and in a slice.
    pub rows: usize,
    pub slice_rows: usize,
}

impl Layout {
    /// Slices start at multiples of this many rows, which aligns them in any buffer.
    pub const ROW_STEP: usize = ALIGNMENT as usize / 4;

    pub fn slices(self) -> usize {
        self.rows.div_ceil(self.slice_rows)
    }

    /// The part of `rows` rows that is in a slice.
    pub fn slice(self, index: usize, rows: usize) -> Range<usize> {
        (index * self.slice_rows).min(rows)..((index + 1) * self.slice_rows).min(rows)
    }

    pub fn settings_table(self) -> Buffer {
        view(self.settings_words())
    }

    pub fn slice_table(self, index: usize) -> Buffer {
        view(self.slice_words(index))
    }

    pub fn bytes(self) -> u64 {
        4 * self.slice_words(self.slices()).start as u64
    }

    fn settings_words(self) -> Range<usize> {
        let start = table_words(self.rows * (ROW_WORDS + LINK_WORDS + 2 + SPAN_WORDS));
        start..start + table_words(SETTINGS_WORDS)
    }

    fn slice_words(self, index: usize) -> Range<usize> {
        let (first, size) = (self.settings_words().end, table_words(2 * self.slice_rows));
        first + index * size..first + (index + 1) * size
    }
}

fn table_words(body: usize) -> usize {
    (HEADER_WORDS + body).next_multiple_of(Layout::ROW_STEP)
}

fn view(words: Range<usize>) -> Buffer {
    Buffer::Table.view(4 * words.start as u64..4 * words.end as u64)
}

pub struct Tables {
    pub words: Vec<u32>,
    pub serial: u32,
    layout: Layout,
    tile_rows: usize,
    rows: usize,
    spans: usize,
    tiles: usize,
    /// The latest row with each token, and with each position.
    latest: [HashMap<u32, usize>; 2],
}

impl Tables {
    pub fn new(layout: Layout, tile_rows: usize) -> Self {
        Self { words: Vec::new(), serial: 0, layout, tile_rows, rows: 0, spans: 0, tiles: 0, latest: Default::default() }
    }

    pub fn write(&mut self, batch: &Batch, pass: Pass) {
        let tiles = batch.sequences().flat_map(|rows| tiles(rows, self.tile_rows));
        (self.serial, self.rows, self.tiles) = (self.serial.wrapping_add(1), batch.tokens.len(), tiles.clone().count());
        self.spans = batch.lengths.len();
        let (links_at, serial, spans) = (self.rows * ROW_WORDS, self.serial, self.spans);
        let longest = batch.lengths.iter().copied().fold(0, usize::max);
        let header = |rows: usize, tiles: usize| {
            let tiles_at = links_at + rows * LINK_WORDS;
            [serial as usize, rows, 0, tiles, 0, 0, links_at, tiles_at, spans, tiles_at + 2 * tiles, longest]
                .map(|word| word as u32)
        };
        let rows = || batch.sequences().flat_map(|sequence| sequence.clone().map(move |row| (row, sequence.clone())));

        let words = &mut self.words;
        words.clear();
        words.extend(header(self.rows, self.tiles));
        for (index, sequence) in batch.sequences().enumerate() {
            for row in sequence.clone() {
                let (token, start) = (batch.tokens[row] as usize, sequence.start);
                words.extend([token, row - start, row, start, 0, index, row, start].map(|word| word as u32));
            }
        }
        self.latest.iter_mut().for_each(HashMap::clear);
        for (row, sequence) in rows() {
            for (by, key) in [batch.tokens[row], (row - sequence.start) as u32].into_iter().enumerate() {
                let earlier = self.latest[by].insert(key, row);
                words.push(if earlier.is_some() { NO_ROW } else { FIRST_OF_KIND | NO_ROW });
                if let Some(earlier) = earlier {
                    words[HEADER_WORDS + links_at + earlier * LINK_WORDS + by] &= FIRST_OF_KIND | row as u32;
                }
            }
            words.push(sequence.end as u32 - 1);
        }
        words.extend(tiles.flatten());
        words.extend(batch.sequences().flat_map(|rows| span_words(&rows, 0, StateSlots::default())));

        words.resize(self.layout.settings_words().start, 0);
        words.extend(header(1, 0));
        if let Pass::Update(adam) = pass {
            let [mean, variance] = adam.corrections();
            words.extend(
                [adam.lr, adam.beta1, adam.beta2, mean, variance, UpdateSettings::EPS, adam.weight_decay, adam.clip]
                    .map(f32::to_bits),
            );
        }
        for index in 0..self.layout.slices() {
            let rows = self.layout.slice(index, self.rows);
            words.resize(self.layout.slice_words(index).start, 0);
            words.extend(header(rows.len(), 0));
            words.extend(rows.flat_map(|row| [batch.targets[row], batch.weights[row].to_bits()]));
        }
    }

    pub fn count(&self, count: Count) -> usize {
        match count {
            Count::Rows(rows @ (Rows::Tokens | Rows::Routed(_))) => self.rows * rows.per_token(),
            Count::TiledRows => self.rows,
            Count::Tiles => self.tiles,
            Count::Spans { tiled: true } => self.spans,
            Count::Slice(index) => self.layout.slice(index, self.rows).len(),
            Count::Fixed(rows) => rows,
            _ => 0,
        }
    }
}
