//! Training: the data and its order, the loop, and an output folder that always holds a whole save.
//!
//! ```no_run
//! use shadelm::{Device, Model, Options, train::{Job, Trainer}};
//! # fn main() -> shadelm::Result<()> {
//! let options = Options::default();
//! let model = Model::open("openai-community/gpt2", &options)?;
//! let device = Device::open(&options.device, &options.kernels)?;
//! let job = Job { data: vec!["plays.txt".into()], out: "runs/bard".into(), ..Job::default() };
//! Trainer::new(model, &device, &options, &job)?.run(&false.into(), |event| println!("{event:?}"))
//! # }
//! ```

mod exchange;
mod folder;
mod job;
mod loader;
mod lora;
mod metrics;
#[cfg(feature = "mpi")]
mod mpi;
mod plot;
mod record;
mod sample;
mod seat;
mod state;
mod stepper;
mod team;
#[cfg(test)]
mod tests;
mod trainer;

pub use crate::data::corpus::Counts;
pub use job::{Job, Optimizer, Recipe, Schedule};
pub use lora::Lora;
pub use metrics::Metric;
pub use stepper::{Split, Stepper};
pub use team::{Link, Team};
pub use trainer::{Event, Summary, Trainer};
