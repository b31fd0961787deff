//! A rank's share of its machine: a GPU, some cores and some memory.

use super::Team;
use crate::{DeviceChoice, Options, gpu::Adapter, graph::Footprint};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::{env, fs, thread};

/// Where a rank runs.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub machine: Option<String>,
    /// Those that the launcher bound it to, where the system tells.
    pub cores: Option<String>,
}

#[derive(Debug, PartialEq)]
pub struct Seat {
    /// Among the ranks on its machine.
    pub index: usize,
    pub on_machine: usize,
    pub on_cores: usize,
}

impl Place {
    fn here() -> Self {
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let cores = status.lines().find(|line| line.starts_with("Cpus_allowed_list"));
        Self { machine: sysinfo::System::host_name().ok(), cores: cores.map(Into::into) }
    }
}

impl Seat {
    pub fn of(rank: usize, places: &[Place]) -> Self {
        let near = |others: &[Place]| others.iter().filter(|other| other.machine == places[rank].machine).count();
        let on_cores = places.iter().filter(|&other| *other == places[rank]).count();
        Self { index: near(&places[..rank]), on_machine: near(places), on_cores }
    }
}

impl Team {
    /// This rank's `options`, where it shares a machine with others. Call it before opening the model.
    ///
    /// `auto` and `gpu` become one of the GPUs of the best kind, taken in turn. Ranks that compute in the machine's own
    /// memory divide its default budget. Those on the same cores divide them, by setting the size of rayon's pool.
    pub fn share_machine(&self, mut options: Options) -> Result<Options> {
        let seat = Seat::of(self.rank(), &self.gather(Place::here())?);
        if seat.on_machine == 1 {
            return Ok(options);
        }
        if env::var_os("RAYON_NUM_THREADS").is_none() {
            let threads = thread::available_parallelism().map_or(1, |cores| (cores.get() / seat.on_cores).max(1));
            // A pool that the program has already made stays as it is.
            let _ = rayon::ThreadPoolBuilder::new().num_threads(threads).build_global();
        }
        let gpus = match options.device {
            DeviceChoice::Auto => Adapter::list().into_iter().filter(|adapter| !adapter.is_software()).collect(),
            DeviceChoice::Gpu => Adapter::list(),
            DeviceChoice::Cpu => Vec::new(),
            DeviceChoice::Adapter(_) => return Ok(options),
        };
        if let Some(best) = gpus.first() {
            let alike = gpus.iter().take_while(|gpu| gpu.is_like(best)).count();
            options.device = DeviceChoice::Adapter((seat.index % alike).to_string());
        }
        if !gpus.first().is_some_and(Adapter::has_own_memory) {
            options.memory.get_or_insert(Footprint::shared_budget() / seat.on_machine as u64);
        }
        Ok(options)
    }
}
