//! Threads that share out the tiles of one op's result.
//!
//! A decode step has hundreds of ops of a few microseconds each, too short to wake a thread for. So workers spin for a
//! moment before they sleep. The caller takes tiles too, and waits only for those that a worker has begun.

use super::buffer::Buffer;
use anyhow::Result;
use fearless_simd::Level;
use std::{
    any::Any,
    marker::PhantomData,
    ops::Range,
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::*},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// How long a worker looks for work before it sleeps.
const SPIN_TIME: Duration = Duration::from_micros(500);

/// What every kernel runs on: an instruction set, and the threads.
pub struct Workers {
    pub level: Level,
    pub pool: Pool,
}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    scratch: Buffer,
}

/// Does one task, given its number and the thread's scratch memory.
type Job<'a> = &'a (dyn Fn(usize, &mut [u8]) + Sync);

/// The state that the caller and the workers share.
#[derive(Default)]
struct Shared {
    /// Points to a [`Job`] while any of its tasks is unfinished.
    job: AtomicPtr<()>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    closed: AtomicBool,
}

/// A rectangle of a row-major matrix, which one thread has to itself.
pub struct Tile<'a, T> {
    rows: Range<usize>,
    cols: Range<usize>,
    width: usize,
    matrix: *mut T,
    borrow: PhantomData<&'a mut [T]>,
}

impl Pool {
    /// The caller counts as one of the `threads`. Each gets `scratch` bytes of its own.
    pub fn new(threads: usize, scratch: usize) -> Result<Self> {
        let mut pool = Self { shared: Arc::default(), workers: Vec::new(), scratch: Buffer::new(scratch)? };
        for _ in 1..threads {
            let (shared, mut scratch) = (pool.shared.clone(), Buffer::new(scratch)?);
            pool.workers.push(thread::Builder::new().name("shadelm-cpu".into()).spawn(move || shared.serve(scratch.get_mut()))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Cuts a matrix with rows of `width` into tiles of at most `[rows, cols]`, and calls `work` with each and some
    /// scratch memory. Tiles in the same columns are taken one after another.
    pub fn tiles<T: Send>(
        &mut self,
        matrix: &mut [T],
        width: usize,
        [rows, cols]: [usize; 2],
        work: impl Fn(Tile<T>, &mut [u8]) + Sync,
    ) {
        let height = matrix.len() / width;
        self.cut(matrix, width, (height.div_ceil(rows), |band| band * rows..height.min((band + 1) * rows)), cols, work);
    }

    /// As [`Self::tiles`], for tiles of unequal heights. Their rows go from each of `cuts` to the next.
    pub fn bands<T: Send>(
        &mut self,
        matrix: &mut [T],
        width: usize,
        cuts: &[usize],
        cols: usize,
        work: impl Fn(Tile<T>, &mut [u8]) + Sync,
    ) {
        assert!(cuts.is_sorted() && cuts.last() == Some(&(matrix.len() / width)));
        self.cut(matrix, width, (cuts.len() - 1, |band| cuts[band]..cuts[band + 1]), cols, work);
    }

    /// There are `down` bands of rows. They must lie within the matrix, and must not overlap.
    fn cut<T: Send>(
        &mut self,
        matrix: &mut [T],
        width: usize,
        (down, rows_of): (usize, impl Fn(usize) -> Range<usize> + Sync),
        cols: usize,
        work: impl Fn(Tile<T>, &mut [u8]) + Sync,
    ) {
        let tasks = down * width.div_ceil(cols);
        // Unlike a bare pointer, an atomic one may be shared.
        let matrix = AtomicPtr::new(matrix.as_mut_ptr());
        self.run(tasks, &|countdown, scratch| {
            let task = tasks - 1 - countdown;
            let col = task / down * cols;
            let (rows, cols) = (rows_of(task % down), col..width.min(col + cols));
            work(Tile { rows, cols, width, matrix: matrix.load(Relaxed), borrow: PhantomData }, scratch);
        });
    }

    /// Cuts a matrix into tiles of all its rows and at most `cols` columns. Each comes with its own `share` of `state`, or with
    /// what is left of that.
    pub fn columns<T: Send>(
        &mut self,
        matrix: &mut [T],
        [width, cols]: [usize; 2],
        (state, share): (&mut [T], usize),
        work: impl Fn(Tile<T>, &mut [T], &mut [u8]) + Sync,
    ) {
        let (length, state) = (state.len(), AtomicPtr::new(state.as_mut_ptr()));
        self.tiles(matrix, width, [matrix.len() / width, cols], |tile, scratch| {
            let start = tile.cols.start / cols * share;
            let cols = length.min(start)..length.min(start + share);
            let mut own = Tile { rows: 0..1, cols, width: length, matrix: state.load(Relaxed), borrow: PhantomData };
            work(tile, own.row(0), scratch);
        });
    }

    /// Calls `work` with each item's index, the item and some scratch memory.
    pub fn each<T: Send>(&mut self, items: &mut [T], work: impl Fn(usize, &mut T, &mut [u8]) + Sync) {
        self.tiles(items, 1, [1, 1], |mut tile, scratch| {
            let at = tile.rows().start;
            work(at, &mut tile.row(at)[0], scratch);
        });
    }

    fn run(&mut self, tasks: usize, job: Job) {
        if tasks <= 1 {
            return (0..tasks).for_each(|task| job(task, self.scratch.get_mut()));
        }
        let shared = &*self.shared;
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.unfinished.store(tasks, Relaxed);
        shared.unclaimed.store(tasks, Release);
        self.workers.iter().take(tasks - 1).for_each(|worker| worker.thread().unpark());
        shared.work(self.scratch.get_mut());
        while !spin_until(|| shared.unfinished.load(Acquire) == 0) {}
        if let Some(panic) = shared.panic.lock().ok().and_then(|mut panic| panic.take()) {
            panic::resume_unwind(panic);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // A task's panic has already reached the caller.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn serve(&self, scratch: &mut [u8]) {
        let mut idle_since = Instant::now();
        while !self.closed.load(Acquire) {
            if spin_until(|| self.unclaimed.load(Relaxed) > 0) {
                self.work(scratch);
                idle_since = Instant::now();
            } else if idle_since.elapsed() > SPIN_TIME {
                thread::park();
                idle_since = Instant::now();
            }
        }
    }

    #[expect(unsafe_code)]
    fn work(&self, scratch: &mut [u8]) {
        while let Ok(unclaimed) = self.unclaimed.fetch_update(Acquire, Relaxed, |tasks| tasks.checked_sub(1)) {
            // SAFETY: `Pool::run` set the job before it offered this task, and neither returns nor unwinds until the task is finished.
            let job = unsafe { *self.job.load(Relaxed).cast::<Job>() };
            if let Err(panic) = panic::catch_unwind(AssertUnwindSafe(|| job(unclaimed - 1, scratch)))
                && let Ok(mut slot) = self.panic.lock()
            {
                *slot = Some(panic);
            }
            self.unfinished.fetch_sub(1, Release);
        }
    }
}

/// Spins for some microseconds. If that was not enough, it offers the core to whoever else needs it.
fn spin_until(ready: impl Fn() -> bool) -> bool {
    for _ in 0..256 {
        if ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    thread::yield_now();
    false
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
