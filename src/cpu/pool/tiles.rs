//! Cuts the result of a job into tiles, one for each task.

use super::{Addresses, Pool};
use std::{
    marker::PhantomData,
    ops::Range,
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

/// The fewest elements of a cheap op that are worth handing to another thread.
const MIN_ELEMENTS: usize = 4096;

/// A row-major matrix that is cut into tiles. Those in the same columns follow each other.
pub struct Tiling<'a, T> {
    /// Unlike a bare pointer, an atomic one may be shared.
    matrix: AtomicPtr<T>,
    height: usize,
    width: usize,
    shape: [usize; 2],
    /// The tiles in a column, and in all.
    down: usize,
    count: usize,
    borrow: PhantomData<&'a mut [T]>,
}

/// A rectangle of a row-major matrix, which one thread has to itself.
pub struct Tile<'a, T> {
    rows: Range<usize>,
    cols: Range<usize>,
    width: usize,
    matrix: *mut T,
    borrow: PhantomData<&'a mut [T]>,
}

impl<'a, T> Tiling<'a, T> {
    /// The matrix has rows of `width`, and a tile is at most `[rows, cols]`.
    pub fn new(matrix: &'a mut [T], width: usize, shape @ [rows, cols]: [usize; 2]) -> Self {
        let (height, matrix) = (matrix.len() / width, AtomicPtr::new(matrix.as_mut_ptr()));
        let down = height.div_ceil(rows);
        Self { matrix, height, width, shape, down, count: down * width.div_ceil(cols), borrow: PhantomData }
    }

    fn tile(&self, index: usize) -> Tile<'_, T> {
        let ([rows, cols], top) = (self.shape, index % self.down * self.shape[0]);
        self.part(top..top + rows, index / self.down * cols, cols)
    }

    /// Whatever of this rectangle lies within the matrix. No two that exist at once may overlap.
    fn part(&self, rows: Range<usize>, left: usize, cols: usize) -> Tile<'_, T> {
        let (rows, cols) = (rows.start..self.height.min(rows.end), self.width.min(left)..self.width.min(left + cols));
        Tile { rows, cols, width: self.width, matrix: self.matrix.load(Relaxed), borrow: PhantomData }
    }
}

impl Pool {
    /// Cuts a matrix with rows of `width` into tiles of at most `shape`, and calls `work` with each and some scratch memory.
    pub fn tiles<T: Send + Sync>(
        &mut self,
        matrix: &mut [T],
        width: usize,
        shape: [usize; 2],
        work: impl Fn(Tile<T>, &mut [u8]) + Sync,
    ) {
        let tiling = Tiling::new(matrix, width, shape);
        self.run(tiling.count, &[], &move |task, _, scratch| work(tiling.tile(task), scratch));
    }

    /// As [`Self::tiles`], with tiles of whole rows, for an op that does little to each element.
    pub fn rows<T: Send + Sync>(&mut self, matrix: &mut [T], width: usize, work: impl Fn(Tile<T>, &mut [u8]) + Sync) {
        self.tiles(matrix, width, [MIN_ELEMENTS.div_ceil(width), width], work);
    }

    /// As [`Self::tiles`], for several matrices in one job. `work` also gets the index of the tile's matrix.
    ///
    /// Each thread prefetches its entry of `next` when it has nothing else to do. With the last tile of its own share, `work`
    /// gets the start of that entry.
    pub fn tiles_of<T: Send + Sync>(
        &mut self,
        tilings: &mut [Tiling<T>],
        next: &[Addresses],
        work: impl Fn(usize, Tile<T>, Option<usize>, &mut [u8]) + Sync,
    ) {
        let tilings = &*tilings;
        self.run(tilings.iter().map(|tiling| tiling.count).sum(), next, &move |mut task, then, scratch| {
            for (index, tiling) in tilings.iter().enumerate() {
                match task.checked_sub(tiling.count) {
                    Some(later) => task = later,
                    None => return work(index, tiling.tile(task), then, scratch),
                }
            }
        });
    }

    /// As [`Self::tiles`], for tiles of unequal heights. Their rows go from each of `cuts` to the next.
    pub fn bands<T: Send + Sync>(
        &mut self,
        matrix: &mut [T],
        width: usize,
        cuts: &[usize],
        cols: usize,
        work: impl Fn(Tile<T>, &mut [u8]) + Sync,
    ) {
        assert!(cuts.is_sorted() && cuts.last() == Some(&(matrix.len() / width)));
        let (tiling, across) = (Tiling::new(matrix, width, [1, cols]), width.div_ceil(cols));
        self.run((cuts.len() - 1) * across, &[], &move |task, _, scratch| {
            work(tiling.part(cuts[task / across]..cuts[task / across + 1], task % across * cols, cols), scratch);
        });
    }

    /// Cuts a matrix into tiles of all its rows and at most `cols` columns. Each comes with its own `share` of `state`, or with
    /// what is left of that.
    pub fn columns<T: Send + Sync, U: Send + Sync>(
        &mut self,
        matrix: &mut [T],
        [width, cols]: [usize; 2],
        (state, share): (&mut [U], usize),
        work: impl Fn(Tile<T>, &mut [U], &mut [u8]) + Sync,
    ) {
        let (length, height) = (state.len(), matrix.len() / width);
        let state = Tiling::new(state, length.max(1), [1, 1]);
        self.tiles(matrix, width, [height, cols], move |tile, scratch| {
            let mut own = state.part(0..1, tile.cols.start / cols * share, share);
            work(tile, if length == 0 { &mut [] } else { own.row(0) }, scratch);
        });
    }

    /// Calls `work` with each item's index, the item and some scratch memory.
    pub fn each<T: Send + Sync>(&mut self, items: &mut [T], work: impl Fn(usize, &mut T, &mut [u8]) + Sync) {
        self.tiles(items, 1, [1, 1], |mut tile, scratch| {
            let at = tile.rows().start;
            work(at, &mut tile.row(at)[0], scratch);
        });
    }
}

impl<T> Tile<'_, T> {
    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    pub fn cols(&self) -> Range<usize> {
        self.cols.clone()
    }

    /// The tile's part of one of the matrix's rows.
    #[expect(unsafe_code)]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(self.rows.contains(&row));
        // SAFETY: the pool borrows the matrix mutably, and makes each tile once. They lie within it and do not overlap.
        unsafe { std::slice::from_raw_parts_mut(self.matrix.add(row * self.width + self.cols.start), self.cols.len()) }
    }
}
