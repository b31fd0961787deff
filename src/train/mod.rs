//! Training: the data loader, the loop, and an output folder that always holds a complete save.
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

mod bpe;
mod card;
mod chat_template;
mod collectives;
mod dpo;
mod event;
mod folder;
mod group;
mod hold_out;
mod invocation;
mod job;
mod launch;
mod loader;
mod lora;
mod metrics;
#[cfg(feature = "mpi")]
mod mpi;
mod plot;
mod recipe;
mod record;
mod sample;
mod scratch;
mod setup;
mod state;
mod stepper;
mod tensorboard;
#[cfg(test)]
mod tests;
mod trainer;
mod unhashed;

pub use crate::data::{Column, RecordSettings, TooLong, corpus::Counts};
pub use event::Event;
pub use group::ProcessGroup;
pub use job::Job;
pub use lora::Lora;
pub use metrics::{Metric, Preference};
pub use recipe::{Optimizer, Recipe, Schedule};
pub use record::Best;
pub use scratch::Shape;
pub(crate) use stepper::{MicroBatch, Stepper};
pub use trainer::{RunSummary, Trainer};
