//! A communicator over MPI. When a rank dies, the launcher ends the others.

use super::group::{self, ProcessGroup};
use anyhow::{Context, Result, ensure};
use mpi::{Threading, datatype::PartitionMut, environment::Universe, request, topology::SimpleCommunicator, traits::*};
use std::{
    thread,
    time::{Duration, Instant},
};

/// Values that are summed at a time.
const SLICE: usize = 1 << 22;
const MAX_SLEEP: Duration = Duration::from_millis(1);

/// Dropping the universe finalizes MPI, which waits for the other ranks.
struct Mpi(Option<Universe>);

pub fn join() -> Result<ProcessGroup> {
    // Gradients are summed on a second thread, but two threads never call MPI at once.
    let (universe, threading) = mpi::initialize_with_threading(Threading::Serialized).context("MPI was started twice")?;
    ensure!(threading >= Threading::Serialized, "this MPI library cannot be called from a second thread");
    let world = universe.world();
    Ok(ProcessGroup::new(world.rank() as usize, world.size() as usize, Mpi(Some(universe))))
}

impl group::Communicator for Mpi {
    fn all_gather(&mut self, bytes: &[u8]) -> Vec<Vec<u8>> {
        let (world, length, start) = (SimpleCommunicator::world(), bytes.len() as i32, Instant::now());
        let mut lengths = vec![0; world.size() as usize];
        // MPI's own waits spin, on a core that a slower rank may need.
        request::scope(|scope| {
            let mut request = world.immediate_all_gather_into(scope, &length, &mut lengths[..]);
            while let Err(unfinished) = request.test() {
                request = unfinished;
                thread::sleep(MAX_SLEEP.min(start.elapsed() / 16));
            }
        });
        let starts = Vec::from_iter(lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length))));
        let mut all = vec![0; lengths.iter().sum::<i32>() as usize];
        world.all_gather_varcount_into(bytes, &mut PartitionMut::new(&mut all[..], &lengths[..], &starts[..]));
        starts.iter().zip(&lengths).map(|(&start, &length)| all[start as usize..][..length as usize].to_vec()).collect()
    }

    /// A reduce-scatter and then an all-gather. It moves as many bytes as `MPI_Allreduce`, whose order of
    /// additions depends on the library and on where the ranks are.
    fn all_reduce(&mut self, values: &mut [f32]) {
        let world = SimpleCommunicator::world();
        let (ranks, mut ours, mut theirs) = (world.size() as usize, Vec::new(), Vec::new());
        for slice in values.chunks_mut(SLICE) {
            let share = slice.len().div_ceil(ranks);
            slice.clone_into(&mut ours);
            [&mut ours, &mut theirs].into_iter().for_each(|values| values.resize(share * ranks, 0.0));
            world.all_to_all_into(&ours[..], &mut theirs[..]);
            let (sums, rest) = theirs.split_at_mut(share);
            rest.chunks(share).for_each(|terms| sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term));
            world.all_gather_into(&*sums, &mut ours[..]);
            slice.copy_from_slice(&ours[..slice.len()]);
        }
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        // Finalizing would wait for ever. If this rank exits without it, the launcher ends the others.
        if thread::panicking() {
            std::mem::forget(self.0.take());
        }
    }
}
