//! The process group of a data-parallel run, and its collective operations.
//!
//! Every collective starts by exchanging each rank's status. A rank that has failed sends its error in the next exchange,
//! whichever collective the others have reached, so all ranks stop and none waits for ever.

use anyhow::{Result, anyhow, bail};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// One rank's connection to the others. All ranks make the same calls in the same order.
pub trait Communicator: Send {
    /// Returns the bytes of every rank. A rank may wait long here, so an implementation should not spin.
    fn all_gather(&mut self, bytes: &[u8]) -> Vec<Vec<u8>>;

    /// Replaces the values with their sums over the ranks, added in the order of the ranks.
    fn all_reduce(&mut self, values: &mut [f32]);
}

/// The processes that train one model together, as one of them sees it. Clones share the connection.
#[derive(Clone)]
pub struct ProcessGroup {
    rank: usize,
    world_size: usize,
    connection: Option<Arc<Mutex<Connection>>>,
}

struct Connection {
    communicator: Box<dyn Communicator>,
    /// The error that ended the run. Every rank knows it, so nothing more is exchanged.
    failure: Option<String>,
}

impl ProcessGroup {
    /// A group of this process alone, whose collectives do nothing.
    pub fn single() -> Self {
        Self { rank: 0, world_size: 1, connection: None }
    }

    /// Rank `rank` of `world_size` ranks, connected by `communicator`.
    #[cfg(any(test, feature = "mpi"))]
    pub(super) fn new(rank: usize, world_size: usize, communicator: impl Communicator + 'static) -> Self {
        Self {
            rank,
            world_size,
            connection: Some(Arc::new(Mutex::new(Connection { communicator: Box::new(communicator), failure: None }))),
        }
    }

    /// This process's rank, which counts from 0 over all machines.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks, this one included.
    pub fn world_size(&self) -> usize {
        self.world_size
    }

    /// Whether this is rank 0, which alone reads and writes the output folder.
    pub fn is_main(&self) -> bool {
        self.rank == 0
    }

    /// Returns every rank's value, in the order of the ranks.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        let Some(mut connection) = self.connection() else { return Ok(vec![value]) };
        let values = connection.exchange_status(Ok(serde_json::to_value(value)?))?;
        values.into_iter().map(|value| Ok(serde_json::from_value(value)?)).collect()
    }

    /// Ends work that the ranks did together: `result` stays a success only if the work succeeded on every rank.
    pub fn all_succeed<T>(&self, result: Result<T>) -> Result<T> {
        let Some(mut connection) = self.connection() else { return result };
        let others = connection.exchange_status(result.as_ref().map(|_| Value::Null).map_err(|error| format!("{error:#}")));
        result.and_then(|value| others.map(|_| value))
    }

    /// Returns rank 0's value on every rank.
    pub(super) fn broadcast<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<T> {
        Ok(self.all_gather(value)?.swap_remove(0))
    }

    pub(super) fn any(&self, holds: bool) -> Result<bool> {
        Ok(self.all_gather(holds)?.contains(&true))
    }

    /// The sum of each rank's number, which need not be finite.
    pub(super) fn sum(&self, number: f64) -> Result<f64> {
        Ok(self.all_gather(number.to_bits())?.into_iter().map(f64::from_bits).sum())
    }

    /// Replaces the values with their sums over the ranks.
    pub(super) fn all_reduce(&self, values: &mut [f32]) -> Result<()> {
        let Some(mut connection) = self.connection() else { return Ok(()) };
        connection.exchange_status(Ok(Value::Null))?;
        connection.communicator.all_reduce(values);
        Ok(())
    }

    fn connection(&self) -> Option<MutexGuard<'_, Connection>> {
        Some(self.connection.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Connection {
    fn exchange_status(&mut self, status: Result<Value, String>) -> Result<Vec<Value>> {
        if let Some(failure) = &self.failure {
            bail!("{failure}");
        }
        let statuses =
            self.communicator.all_gather(&serde_json::to_vec(&status)?).into_iter().enumerate().map(|(rank, bytes)| {
                let status = serde_json::from_slice(&bytes).unwrap_or_else(|_| Err("it runs another program".to_owned()));
                status.map_err(|error: String| format!("rank {rank}: {error}"))
            });
        statuses.collect::<Result<_, _>>().map_err(|failure| anyhow!(self.failure.insert(failure).clone()))
    }
}
