//! The ranks of a data-parallel run, and how they agree.
//!
//! Every exchange starts with a roll call. A rank that has failed answers the next one with its error, wherever the
//! others are by then, so they all stop and none waits for ever.

use anyhow::{Result, anyhow, bail};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use std::{
    env,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

/// Where Open MPI, MPICH and Intel MPI, and MVAPICH tell a process how many were started.
const SIZE_VARIABLES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE"];

/// One rank's connection to the others. All ranks make the same calls in the same order.
pub trait Link: Send {
    /// The bytes of each rank. One may wait long here, and should leave its core to others meanwhile.
    fn gather(&mut self, bytes: &[u8]) -> Vec<Vec<u8>>;

    /// Replaces the values with their sums over the ranks, added in the order of the ranks.
    fn sum(&mut self, values: &mut [f32]);
}

/// This process's place among those that train one model together. Its clones share the link.
#[derive(Clone)]
pub struct Team {
    rank: usize,
    size: usize,
    line: Option<Arc<Mutex<Line>>>,
}

struct Line {
    link: Box<dyn Link>,
    /// What ended the run. Every rank knows it, so nothing more is exchanged.
    failure: Option<String>,
}

impl Team {
    /// Rank 0 of 1, which exchanges nothing.
    pub fn alone() -> Self {
        Self { rank: 0, size: 1, line: None }
    }

    /// Rank `rank` of `size`, from 0.
    pub fn new(rank: usize, size: usize, link: impl Link + 'static) -> Self {
        Self { rank, size, line: Some(Arc::new(Mutex::new(Line { link: Box::new(link), failure: None }))) }
    }

    /// The ranks that `mpirun` started, or else this process alone. Call it once, and drop the team on the same thread.
    ///
    /// Without the Cargo feature `mpi`, several ranks are an error.
    pub fn launched() -> Result<Self> {
        let started = SIZE_VARIABLES.iter().find_map(|name| env::var(name).ok()?.parse::<usize>().ok());
        // Slurm's PMIx names only the rank.
        #[cfg(feature = "mpi")]
        if started.map_or(env::var_os("PMIX_RANK").is_some(), |ranks| ranks > 1) {
            let team = super::mpi::join()?;
            if let Some(ranks) = started.filter(|&ranks| ranks != team.size) {
                bail!(
                    "{ranks} ranks were started, but MPI sees {}; use the mpirun of the MPI that shadelm was built with",
                    team.size
                );
            }
            return Ok(team);
        }
        match started {
            Some(ranks @ 2..) => bail!(
                "{ranks} ranks were started, but this shadelm was built without MPI, so each would train alone; \
                 build it with `--features mpi`"
            ),
            _ => Ok(Self::alone()),
        }
    }

    /// From 0, over all machines.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The count of ranks, this one included.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Whether this is rank 0, which alone reads and writes the output folder.
    pub fn leads(&self) -> bool {
        self.rank == 0
    }

    /// Each rank's value.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        let Some(mut line) = self.line() else { return Ok(vec![value]) };
        let values = line.roll_call(Ok(serde_json::to_value(value)?))?;
        values.into_iter().map(|value| Ok(serde_json::from_value(value)?)).collect()
    }

    /// Ends some work that the ranks did together. It succeeds only if that did on all of them.
    pub fn settle<T>(&self, result: Result<T>) -> Result<T> {
        let Some(mut line) = self.line() else { return result };
        let others = line.roll_call(result.as_ref().map(|_| Value::Null).map_err(|error| format!("{error:#}")));
        result.and_then(|value| others.map(|_| value))
    }

    /// Rank 0's value.
    pub(super) fn follow<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<T> {
        Ok(self.gather(value)?.swap_remove(0))
    }

    pub(super) fn any(&self, holds: bool) -> Result<bool> {
        Ok(self.gather(holds)?.contains(&true))
    }

    /// The sum of each rank's number, which need not be finite.
    pub(super) fn total(&self, number: f64) -> Result<f64> {
        Ok(self.gather(number.to_bits())?.into_iter().map(f64::from_bits).sum())
    }

    /// See [`Link::sum`].
    pub(super) fn sum(&self, values: &mut [f32]) -> Result<()> {
        let Some(mut line) = self.line() else { return Ok(()) };
        line.roll_call(Ok(Value::Null))?;
        line.link.sum(values);
        Ok(())
    }

    fn line(&self) -> Option<MutexGuard<'_, Line>> {
        Some(self.line.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Line {
    fn roll_call(&mut self, answer: Result<Value, String>) -> Result<Vec<Value>> {
        if let Some(failure) = &self.failure {
            bail!("{failure}");
        }
        let answers = self.link.gather(&serde_json::to_vec(&answer)?).into_iter().enumerate().map(|(rank, bytes)| {
            let answer = serde_json::from_slice(&bytes).unwrap_or_else(|_| Err("it runs another program".to_owned()));
            answer.map_err(|error: String| format!("rank {rank}: {error}"))
        });
        answers.collect::<Result<_, _>>().map_err(|failure| anyhow!(self.failure.insert(failure).clone()))
    }
}
