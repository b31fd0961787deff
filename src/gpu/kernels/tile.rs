//! Cuts a product into tiles, and a tile among the subgroups that drive the matrix units.

use super::{Launch, Target};
use crate::gpu::{Tiling, adapter::MatrixUnits, matrix::CHUNK};

/// One thread adds up all the partial sums of a result.
const MAX_SPLITS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    pub rows: usize,
    pub cols: usize,
    /// Workgroups that share its sums.
    pub splits: usize,
}

impl Tile {
    /// The fewest rows that every body takes.
    pub const MIN_ROWS: usize = 16;

    /// For a result of `shape` whose sums have `terms`. `units` are the matrix units, if it runs on them.
    pub fn choose(target: &Target, shape: [usize; 2], terms: usize, units: Option<MatrixUnits>) -> Self {
        let Tiling { large_tiles: cores, small_tiles, split_terms, .. } = target.tiling;
        // The buffer of partial sums is up to twice their size.
        let room = (target.binding_limit as usize / 2 / partial_bytes(shape)).min(MAX_SPLITS);
        let max_splits = |least_terms: usize| terms.checked_div(least_terms).unwrap_or(0).min(room).max(1);

        if may_be_large(shape, units) {
            // One large tile keeps a core busy, so they run in waves. Each also pays to store its results.
            let tiles = shape[0].div_ceil(128) * shape[1].div_ceil(128);
            let time = |&splits: &usize| (tiles * splits).div_ceil(cores) * (terms / splits + 2 * split_terms);
            let splits = (1..=max_splits(4 * split_terms)).min_by_key(time).unwrap_or(1);
            if 3 * tiles * splits >= 2 * cores {
                return Self { rows: 128, cols: 128, splits };
            }
        }
        let rows = shape[0].next_power_of_two().clamp(units.map_or(Self::MIN_ROWS, |units| units.side), 64);
        let tiles = shape[0].div_ceil(rows) * shape[1].div_ceil(64);
        // A short sum takes less time than the dispatch that would merge it.
        let splits = if terms < 4 * split_terms { 1 } else { (small_tiles / tiles).clamp(1, max_splits(split_terms)) };
        Self { rows, cols: 64, splits }
    }

    /// For each expert's result of about `shape`. The experts together fill a GPU, so no sum is split.
    pub fn for_experts(shape: [usize; 2], units: Option<MatrixUnits>) -> Self {
        match may_be_large(shape, units) {
            true => Self { rows: 128, cols: 128, splits: 1 },
            false => Self { rows: shape[0].next_power_of_two().clamp(Self::MIN_ROWS, 64), cols: 64, splits: 1 },
        }
    }

    /// Sets the constants of a product whose result has `cols` columns.
    pub fn attach(self, launch: Launch, cols: usize) -> Launch {
        launch
            .set("RESULT_QUADS", cols.div_ceil(4))
            .set("SPLITS", self.splits)
            .set("TILE_ROWS", self.rows)
            .set("TILE_COLS", self.cols)
    }
}

/// A large tile of 8×8 matrices would need more registers than a thread has.
fn may_be_large(shape: [usize; 2], units: Option<MatrixUnits>) -> bool {
    units.is_none_or(|units| units.side == 16) && shape.iter().all(|&size| size > 64)
}

/// The bytes of one split's partial sums, with a quad in each row for the gradient of a bias.
pub fn partial_bytes([rows, cols]: [usize; 2]) -> usize {
    4 * rows * (cols.next_multiple_of(4) + 4)
}

/// The constants of `shaders/matmul/coop.wgsl`.
#[derive(Debug)]
pub struct CoopLayout {
    pub down: usize,
    pub across: usize,
    /// Chunks in a slice of the sum.
    pub depth: usize,
    /// Rows of the tile that go to the epilogue at a time.
    pub band: usize,
}

impl CoopLayout {
    /// `transposed` says for each operand whether the sum runs over its rows.
    pub fn new(tile: Tile, units: MatrixUnits, transposed: [bool; 2], workgroup_bytes: usize) -> Self {
        // On an H100 the first of the large layouts is a tenth faster than the second.
        let layouts: &[[usize; 3]] = match (tile.rows, units.side) {
            (128, _) => &[[2, 4, 4], [2, 2, 2]],
            (64, 16) => &[[2, 2, 4]],
            (64, _) => &[[2, 2, 2]],
            // Few rows wait for memory, so they fetch more weights at a time.
            (_, 16) if !transposed[0] => &[[1, 4, 8], [1, 4, 4]],
            _ => &[[1, 4, if transposed[0] { 2 } else { 4 }]],
        };
        let fit = layouts.iter().find_map(|&[down, subgroups_across, depth]| {
            let terms = depth * CHUNK;
            let slice = |side: usize, transposed: bool| if transposed { 2 * terms * (side + 8) } else { 2 * side * (terms + 8) };
            let staged = slice(tile.rows, transposed[0]) + slice(tile.cols, transposed[1]) + 8 * terms.max(tile.rows);
            // A core with 8×8 matrices has little workgroup memory, and needs several workgroups to hide its waits.
            let room = if units.side == 8 { staged / 2 } else { workgroup_bytes.checked_sub(staged)?.min(staged) };
            let mut bands = [64, 32, 16, 8].into_iter().filter(|band| (units.side..=tile.rows).contains(band));
            Some(Self { down, across: subgroups_across, depth, band: bands.find(|band| 4 * band * (tile.cols + 8) <= room)? })
        });
        fit.expect("the last layout fits in the 32 KiB that every device has")
    }
}
