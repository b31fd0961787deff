//! Writes a step as the small table that `shaders/common/step.wgsl` reads, and counts the work in it.

use crate::graph::{Capacity, Draw, LogitsProcessor, PAGE, Pick, Pool, Rows, Rule, Sampling, StateSlots, Step, Token};
use std::ops::Range;

pub const HEADER_WORDS: usize = 11;
pub const ROW_WORDS: usize = 8;
pub const SPAN_WORDS: usize = 5;
pub const PICK_WORDS: usize = 11;
/// This many words come before a logits processor's biases and its mask.
pub const PROCESSOR_WORDS: usize = 5;
pub const PICKED: u32 = 1 << 31;
pub const NO_TOKEN: u32 = u32::MAX;

/// A span this long gets tiled attention. The rows of shorter ones are lone: each reads the keys for itself.
pub const SHORTEST_TILED: usize = 8;
/// Keys that attention takes at a time for one row.
pub const KEY_BLOCK: usize = 128;
/// The most lone rows times splits in one step. Beyond that, the rows alone fill a GPU.
pub const MAX_PARTIALS: usize = 128;
const MAX_SPLITS: usize = 32;

/// What a dispatch's size depends on. A count of zero skips it.
#[derive(Clone, Copy, Debug)]
pub enum Count {
    Rows(Rows),
    Tiles,
    /// The sequences, if any is long enough for tiles. With `tiled` false, if any is too short for them.
    Spans {
        tiled: bool,
    },
    /// The rows, if any sequence is long enough for tiles.
    TiledRows,
    /// Lone rows times splits, if that is within these bounds. A layer with a window takes at `most` some splits.
    Splits {
        most: usize,
        above: usize,
        up_to: usize,
    },
    /// The lone rows, if their keys are split.
    SplitRows,
    /// The picks, if any has a repeat penalty or a logits processor.
    Processors,
    /// The picks, if they report their likeliest tokens.
    Tops,
    /// The picks, if any is random.
    Draws,
    /// The picks, or one.
    Outcomes,
    /// In training, the rows in this slice of the head's work.
    Slice(usize),
    /// In an update, this many rows, whatever the batch. The kernel takes them as parts of its table's one row.
    Fixed(usize),
}

#[derive(Default)]
pub struct Table {
    pub words: Vec<u32>,
    pub serial: u32,
    /// Whether the graph has layers with a sliding window.
    windows: bool,
    rows: usize,
    spans: usize,
    picks: usize,
    tiles: usize,
    lone_rows: usize,
    splits: usize,
    processors: bool,
    tops: bool,
    draws: bool,
}

impl Table {
    pub fn new(capacity: Capacity) -> Self {
        Self { windows: capacity.window > 0, ..Self::default() }
    }

    /// The size of the largest table, for a model of `vocab` tokens.
    pub fn most_bytes(capacity: Capacity, vocab: usize) -> u64 {
        let pick = PICK_WORDS + PROCESSOR_WORDS + 2 * LogitsProcessor::MAX_BIASES.min(vocab) + vocab.div_ceil(32);
        let pages = capacity.listed_pages() * if capacity.window > 0 { 2 } else { 1 };
        4 * (HEADER_WORDS + capacity.rows * (ROW_WORDS + 2 + SPAN_WORDS) + pages + capacity.picks * pick) as u64
    }

    /// `tile_rows` is the height of attention's tiles.
    pub fn write(&mut self, step: &Step, tile_rows: usize) {
        let long_spans = step.spans.iter().filter(|span| span.rows.len() >= SHORTEST_TILED);
        let tiles = long_spans.flat_map(|span| tiles(span.rows.clone(), tile_rows));
        let short_spans = step.spans.iter().filter(|span| span.rows.len() < SHORTEST_TILED);
        let mut lone_rows = short_spans.clone().flat_map(|span| span.rows.clone());
        let draws =
            || step.picks.iter().filter_map(|pick| if let Rule::Sample(draw) = pick.rule { Some(draw.sampling) } else { None });

        self.serial = self.serial.wrapping_add(1);
        (self.rows, self.picks, self.tiles) = (step.tokens.len(), step.picks.len(), tiles.clone().count());
        (self.spans, self.lone_rows) = (step.spans.len(), lone_rows.clone().count());
        self.splits = splits(short_spans.map(|span| span.end()).fold(0, usize::max), self.lone_rows);
        (self.processors, self.tops) = (false, step.top > 0);
        self.draws = draws().any(|sampling| sampling.temperature > 0.0);

        let picks_at = self.rows * ROW_WORDS;
        let tiles_at = picks_at + self.picks * PICK_WORDS;
        let spans_at = tiles_at + 2 * self.tiles;
        let pages_at = spans_at + self.spans * SPAN_WORDS;
        let (window_pool, window_pages_at) =
            if self.windows { (Pool::WindowPages, pages_at + step.pages.len()) } else { (Pool::Pages, pages_at) };
        let words = &mut self.words;
        words.clear();
        words.push(self.serial);
        words.extend(
            [
                self.rows,
                self.picks,
                self.tiles,
                self.lone_rows,
                self.splits,
                picks_at,
                tiles_at,
                self.spans,
                spans_at,
                step.length().min(u32::MAX as usize),
            ]
            .map(|word| word as u32),
        );
        for (index, span) in step.spans.iter().enumerate() {
            for (row, position) in span.positions() {
                words.push(match step.tokens[row] {
                    Token::Id(id) => id,
                    Token::Picked => PICKED | step.slot(span, position - 1) as u32,
                });
                let lone = lone_rows.next().unwrap_or(0);
                let (slot, window_slot, first) =
                    (step.slot(span, position), step.slot_in(window_pool, span, position), span.pages.start);
                words.extend(
                    [position, slot, pages_at + first, lone, index, window_slot, window_pages_at + first].map(|word| word as u32),
                );
            }
        }
        words.extend(step.picks.iter().flat_map(|pick| pick_words(pick, step.top)));
        words.extend(tiles.flatten());
        words.extend(step.spans.iter().flat_map(|span| span_words(&span.rows, span.position, span.state)));
        words.extend(&step.pages);
        words.extend(if self.windows { &step.window_pages[..] } else { &[] });
        for (index, pick) in step.picks.iter().enumerate() {
            let processor = step.processor(index);
            if matches!(pick.rule, Rule::Sample(draw) if processor.is_some() || draw.sampling.repeat_penalty != 1.0) {
                words[HEADER_WORDS + picks_at + (index + 1) * PICK_WORDS - 1] = (words.len() - HEADER_WORDS) as u32;
                write_processor(processor.unwrap_or(&LogitsProcessor::default()), words);
                self.processors = true;
            }
        }
    }

    pub fn count(&self, count: Count) -> usize {
        let when = |needed: bool, count: usize| if needed { count } else { 0 };
        match count {
            Count::Rows(rows @ (Rows::Tokens | Rows::Routed(_))) => self.rows * rows.per_token(),
            Count::Rows(Rows::Picks) => self.picks,
            Count::Tiles => self.tiles,
            Count::Spans { tiled } => when(if tiled { self.tiles } else { self.lone_rows } > 0, self.spans),
            Count::TiledRows => when(self.tiles > 0, self.rows),
            Count::Splits { most, above, up_to } => {
                let splits = self.lone_rows * self.splits.min(most);
                when(above < splits && splits <= up_to, splits)
            }
            Count::SplitRows => when(self.splits > 1, self.lone_rows),
            Count::Processors => when(self.processors, self.picks),
            Count::Tops => when(self.tops, self.picks),
            Count::Draws => when(self.draws, self.picks),
            Count::Outcomes => self.picks.max(1),
            Count::Slice(_) | Count::Fixed(_) => 0,
        }
    }
}

/// The first and last row of each tile of a sequence's rows.
pub fn tiles(rows: Range<usize>, height: usize) -> impl Iterator<Item = [u32; 2]> + Clone {
    rows.clone().step_by(height).map(move |first| [first as u32, (first + height).min(rows.end) as u32 - 1])
}

pub fn span_words(rows: &Range<usize>, position: usize, state: StateSlots) -> [u32; SPAN_WORDS] {
    [rows.start as u32, rows.len() as u32, position as u32, state.from, state.to]
}

/// Up to two blocks of keys cost less than the dispatch that would merge their splits.
fn splits(keys: usize, rows: usize) -> usize {
    const { assert!(KEY_BLOCK.is_multiple_of(PAGE)) };
    if keys <= 2 * KEY_BLOCK { 1 } else { keys.div_ceil(KEY_BLOCK).min(MAX_SPLITS).min(MAX_PARTIALS / rows).max(1) }
}

/// A pick's last word is left for the offset of its logits processor.
fn pick_words(pick: &Pick, top: usize) -> [u32; PICK_WORDS] {
    let (scored, Draw { sampling, uniform }) = match pick.rule {
        Rule::Sample(draw) => (NO_TOKEN, draw),
        Rule::Score(token) => (token, Draw { sampling: Sampling::GREEDY, uniform: 0.0 }),
    };
    // The bounds keep a score times the coldness finite, and a huge temperature apart from none.
    let coldness =
        if sampling.temperature > 0.0 { sampling.temperature.recip().clamp(Sampling::MAX_TEMPERATURE.recip(), 1e7) } else { 0.0 };
    let top_p = if sampling.uses_top_p() { sampling.top_p } else { 0.0 };
    let [coldness, top_p, min_p, penalty, uniform] =
        [coldness, top_p, sampling.min_p, sampling.repeat_penalty, uniform].map(f32::to_bits);
    [
        pick.row as u32,
        scored,
        coldness,
        sampling.top_k,
        top_p,
        min_p,
        penalty,
        uniform,
        u32::from(sampling.filters()),
        top as u32,
        0,
    ]
}

fn write_processor(processor: &LogitsProcessor, words: &mut Vec<u32>) {
    let LogitsProcessor { generated, presence_penalty, frequency_penalty, bias, mask } = processor;
    let generated = if processor.penalizes() { u32::try_from(*generated).unwrap_or(u32::MAX) } else { u32::MAX };
    let head: [u32; PROCESSOR_WORDS] =
        [generated, presence_penalty.to_bits(), frequency_penalty.to_bits(), bias.len() as u32, u32::from(mask.is_some())];
    words.extend(head);
    words.extend(bias.iter().flat_map(|&(token, bias)| [token, bias.to_bits()]));
    words.extend(mask.as_deref().unwrap_or_default());
}
