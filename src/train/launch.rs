//! Starting a rank: joining the processes that `mpirun` launched, and dividing a machine's GPUs, cores and memory among them.

use super::group::ProcessGroup;
use crate::{device::DeviceChoice, gpu::Adapter, graph::Footprint, load::Options};
use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use std::{env, fs, thread};

/// Where Open MPI, MPICH and Intel MPI, and MVAPICH tell a process how many were started.
const SIZE_VARIABLES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE"];

/// Where a rank runs.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub machine: Option<String>,
    /// The cores that the launcher bound the rank to, if the system tells.
    pub cores: Option<String>,
}

/// A rank's position on its machine.
#[derive(Debug, PartialEq)]
pub struct LocalRank {
    /// The rank's index among the ranks on its machine.
    pub index: usize,
    /// How many ranks run on that machine.
    pub on_machine: usize,
    /// How many of them are bound to the same cores as this rank.
    pub on_cores: usize,
}

impl Placement {
    fn here() -> Self {
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let cores = status.lines().find(|line| line.starts_with("Cpus_allowed_list"));
        Self { machine: sysinfo::System::host_name().ok(), cores: cores.map(Into::into) }
    }
}

impl LocalRank {
    pub fn of(rank: usize, placements: &[Placement]) -> Self {
        let near = |others: &[Placement]| others.iter().filter(|other| other.machine == placements[rank].machine).count();
        let on_cores = placements.iter().filter(|&other| *other == placements[rank]).count();
        Self { index: near(&placements[..rank]), on_machine: near(placements), on_cores }
    }
}

impl ProcessGroup {
    /// The ranks that `mpirun` started, or else this process alone. Call it once, and drop the group on the same thread.
    ///
    /// Without the Cargo feature `mpi`, several ranks are an error.
    pub fn from_launcher() -> Result<Self> {
        let started = SIZE_VARIABLES.iter().find_map(|name| env::var(name).ok()?.parse::<usize>().ok());
        // Slurm's PMIx names only the rank.
        #[cfg(feature = "mpi")]
        if started.map_or(env::var_os("PMIX_RANK").is_some(), |ranks| ranks > 1) {
            let group = super::mpi::join()?;
            if let Some(ranks) = started.filter(|&ranks| ranks != group.world_size()) {
                bail!(
                    "{ranks} ranks were started, but MPI sees {}; use the mpirun of the MPI that shadelm was built with",
                    group.world_size()
                );
            }
            return Ok(group);
        }
        match started {
            Some(ranks @ 2..) => bail!(
                "{ranks} ranks were started, but this shadelm was built without MPI, so each would train alone; \
                 build it with `--features mpi`"
            ),
            _ => Ok(Self::single()),
        }
    }

    /// Adjusts `options` for a rank that shares its machine with others. Call it before opening the model.
    ///
    /// `auto` and `gpu` become one of the GPUs of the best kind, round robin. Ranks that compute in host memory divide the
    /// default budget. Ranks on the same cores divide those cores, by setting the size of rayon's pool.
    pub fn share_machine(&self, mut options: Options) -> Result<Options> {
        let local = LocalRank::of(self.rank(), &self.all_gather(Placement::here())?);
        if local.on_machine == 1 {
            return Ok(options);
        }
        if env::var_os("RAYON_NUM_THREADS").is_none() {
            let threads = thread::available_parallelism().map_or(1, |cores| (cores.get() / local.on_cores).max(1));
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
            options.device = DeviceChoice::Adapter((local.index % alike).to_string());
        }
        if !gpus.first().is_some_and(Adapter::has_own_memory) {
            options.memory.get_or_insert(Footprint::shared_budget() / local.on_machine as u64);
        }
        Ok(options)
    }
}
