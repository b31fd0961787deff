//! Threads that share out the tasks of one job.
//!
//! A decode step has a hundred or more jobs of a few microseconds each, too short to wake a thread for, or for all threads to
//! take turns at one counter. So workers spin for a moment before they sleep, and each thread has a fixed share of the tasks,
//! with a counter of its own. A thread that finishes its share steals from the others. The caller works too, and waits only
//! for tasks that have begun, so a worker that has no core delays nobody.

mod tiles;

pub use tiles::{Tile, Tiling};

use super::{
    buffer::Buffer,
    simd::{dispatch, prefetch_far},
};
use anyhow::Result;
use fearless_simd::Level;
use std::{
    any::Any,
    ops::Range,
    panic::{self, AssertUnwindSafe},
    ptr,
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering::*},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// How long a thread spins before it offers its core to others. In a sandbox, that system call takes as long as a job.
const SPIN_TIME: Duration = Duration::from_micros(50);
/// How long a worker looks for work before it sleeps. That covers the sampling between two steps.
const IDLE_TIME: Duration = Duration::from_millis(2);
/// How often busy workers yield between jobs. Otherwise the system would preempt them within a task, and all would wait.
const YIELD_PERIOD: Duration = Duration::from_micros(500);
/// The bytes that a waiting thread prefetches before it looks for work again.
const PREFETCH_STEP: usize = 1024;

/// A counter has a job's number above these bits, and a number of tasks in them.
const MAX_TASKS: u64 = 0xffff;
const CLOSED: u64 = u64::MAX;

/// What every kernel runs on: an instruction set, and the threads.
pub struct Workers {
    pub level: Level,
    pub pool: Pool,
}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    caller: Thread,
    /// The jobs and the tasks that have been offered to the workers.
    jobs: u64,
    tasks: u64,
}

/// The addresses of some memory that is about to be read. They are only prefetched, so they need not be valid.
pub type Addresses = Range<usize>;

/// Does one task, given its number and the thread's scratch memory. The last task of the thread's own share also gets the
/// address that it reads next.
type Work<'a> = &'a (dyn Fn(usize, Option<usize>, &mut [u8]) + Sync);

struct Job<'a> {
    work: Work<'a>,
    /// The number of the first task.
    first: usize,
    /// What each thread reads first in a later job, if that is known.
    next: &'a [Addresses],
}

/// The state that the caller and the workers share. Whatever changes often has cache lines to itself.
struct Shared {
    offer: Offer,
    progress: Box<[Progress]>,
    /// Workers yield at the same times on this clock, so that few jobs wait for one.
    started: Instant,
    rare: Rare,
}

#[derive(Default)]
#[repr(align(128))]
struct Offer {
    /// The latest job's number and its tasks, or [`CLOSED`].
    counter: AtomicU64,
    /// Points to a [`Job`] while any of its tasks is unfinished.
    job: AtomicPtr<()>,
}

#[derive(Default)]
#[repr(align(128))]
struct Progress {
    /// The number of the latest job in which a task of this thread's share was claimed, and how many were.
    claimed: AtomicU64,
    /// The tasks that this thread has ever finished.
    finished: AtomicU64,
}

#[derive(Default)]
#[repr(align(128))]
struct Rare {
    /// Workers sleep on this lock, which also holds a task's panic for the caller.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    any_asleep: AtomicBool,
    wake: Condvar,
}

/// What one thread has to itself.
struct Thread {
    index: usize,
    level: Level,
    scratch: Buffer,
    /// What it has yet to prefetch while it waits.
    ahead: Addresses,
}

impl Pool {
    /// The caller counts as one of the `threads`. Each gets `scratch` bytes of its own.
    pub fn new(threads: usize, scratch: usize) -> Result<Self> {
        let state = |index| Buffer::new(scratch).map(|scratch| Thread { index, level: Level::new(), scratch, ahead: 0..0 });
        let progress = (0..threads).map(|_| Progress::default()).collect();
        let shared = Arc::new(Shared { offer: Offer::default(), progress, started: Instant::now(), rare: Rare::default() });
        let mut pool = Self { shared, workers: Vec::new(), caller: state(0)?, jobs: 0, tasks: 0 };
        for index in 1..threads {
            let (shared, mut worker) = (pool.shared.clone(), state(index)?);
            pool.workers.push(thread::Builder::new().name("shadelm-cpu".into()).spawn(move || worker.serve(&shared))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.progress.len()
    }

    /// How often the threads have had to synchronize.
    #[cfg(test)]
    pub fn jobs(&self) -> u64 {
        self.jobs
    }

    fn run(&mut self, tasks: usize, next: &[Addresses], work: Work) {
        if tasks == 1 {
            return work(0, None, self.caller.scratch.get_mut());
        }
        let shared = &*self.shared;
        for first in (0..tasks).step_by(MAX_TASKS as usize) {
            let (job, count) = (Job { work, first, next }, MAX_TASKS.min((tasks - first) as u64));
            (self.jobs, self.tasks) = (self.jobs + 1, self.tasks + count);
            let offer = self.jobs * (MAX_TASKS + 1) + count;
            shared.offer.job.store((&raw const job).cast_mut().cast(), Relaxed);
            shared.offer.counter.store(offer, Release);
            // A worker that is just falling asleep may be missed, and then joins the next job.
            if shared.rare.any_asleep.load(Relaxed) {
                shared.rare.wake_all();
            }
            self.caller.work(shared, offer);
            let finished = || shared.progress.iter().map(|thread| thread.finished.load(Acquire)).sum::<u64>() == self.tasks;
            while !self.caller.wait(finished) {}
            let panic = shared.rare.lock().take();
            if let Some(panic) = panic {
                panic::resume_unwind(panic);
            }
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.offer.counter.store(CLOSED, Release);
        self.shared.rare.wake_all();
        for worker in self.workers.drain(..) {
            // A task's panic has already reached the caller.
            let _ = worker.join();
        }
    }
}

/// Returns a function from a thread to the tasks that it begins with. The caller, which has least time to prefetch, has
/// one of the smaller shares.
pub fn shares(tasks: usize, threads: usize) -> impl Fn(usize) -> Range<usize> {
    let threads = threads.min(tasks).max(1);
    let (each, smaller) = (tasks / threads, threads - tasks % threads);
    let start = move |thread: usize| tasks.min(thread * each + thread.saturating_sub(smaller));
    move |thread| start(thread)..start(thread + 1)
}

impl Rare {
    fn lock(&self) -> MutexGuard<'_, Option<Box<dyn Any + Send>>> {
        self.panic.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn sleep_unless(&self, ready: impl Fn() -> bool) {
        let guard = self.lock();
        if !ready() {
            self.any_asleep.store(true, Relaxed);
            drop(self.wake.wait(guard));
        }
    }

    fn wake_all(&self) {
        let guard = self.lock();
        self.any_asleep.store(false, Relaxed);
        drop(guard);
        self.wake.notify_all();
    }
}

impl Progress {
    /// Takes the next of the `count` tasks that this share has in the job of `offer`. Once that job is over, it has none.
    fn claim(&self, offer: u64, count: usize) -> Option<usize> {
        let none = offer & !MAX_TASKS;
        let claim = |claimed: u64| Some(claimed.max(none) + 1).filter(|&claimed| claimed <= none + count as u64);
        self.claimed.fetch_update(Relaxed, Relaxed, claim).ok().map(|claimed| claimed.saturating_sub(none) as usize)
    }
}

impl Thread {
    fn serve(&mut self, shared: &Shared) {
        let (mut seen, mut period) = (0, 0);
        loop {
            let is_new = || shared.offer.counter.load(Relaxed) != seen;
            if !self.wait(is_new) {
                shared.rare.sleep_unless(is_new);
            }
            seen = shared.offer.counter.load(Acquire);
            if seen == CLOSED {
                return;
            }
            self.work(shared, seen);
            let now = shared.started.elapsed().as_micros() / YIELD_PERIOD.as_micros();
            if std::mem::replace(&mut period, now) != now {
                thread::yield_now();
            }
        }
    }

    /// Does tasks until none is left to claim: first its own, and then those of the threads after it.
    #[expect(unsafe_code)]
    fn work(&mut self, shared: &Shared, offer: u64) {
        let (threads, finished) = (shared.progress.len(), &shared.progress[self.index].finished);
        let share_of = shares((offer & MAX_TASKS) as usize, threads);
        for owner in (self.index..threads).chain(0..self.index) {
            let share = share_of(owner);
            while let Some(at) = shared.progress[owner].claim(offer, share.len()) {
                // SAFETY: `Pool::run` set the job before its offer, and neither returns nor unwinds until this task is finished.
                let Job { work, first, next } = unsafe { &*shared.offer.job.load(Relaxed).cast::<Job>() };
                let next = next.get(self.index).filter(|next| !next.is_empty());
                let then = next.filter(|_| owner == self.index && at + 1 == share.len()).map(|next| next.start);
                let task = AssertUnwindSafe(|| work(first + share.start + at, then, self.scratch.get_mut()));
                if let Err(panic) = panic::catch_unwind(task) {
                    *shared.rare.lock() = Some(panic);
                }
                self.ahead = next.unwrap_or(&self.ahead).clone();
                finished.store(finished.load(Relaxed) + 1, Release);
            }
        }
    }

    /// Waits for up to [`IDLE_TIME`], and keeps the memory busy meanwhile.
    fn wait(&mut self, ready: impl Fn() -> bool) -> bool {
        let mut start = None;
        loop {
            for _ in 0..64 {
                if ready() {
                    return true;
                } else if self.ahead.is_empty() {
                    std::hint::spin_loop();
                } else {
                    dispatch!(self.level, simd => prefetch_far(simd, ptr::without_provenance(self.ahead.start), PREFETCH_STEP));
                    self.ahead.start += PREFETCH_STEP;
                }
            }
            match start.get_or_insert_with(Instant::now).elapsed() {
                waited if waited > IDLE_TIME => return false,
                waited if waited > SPIN_TIME => thread::yield_now(),
                _ => {}
            }
        }
    }
}
