//! `metrics.jsonl` and TensorBoard's events: an entry for each step and each validation, written as they happen.

use super::tensorboard::{self, EVENTS};
use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use std::{
    fs::{self, File, TryLockError},
    io::{self, Read, Seek, SeekFrom, Write},
    path::Path,
};

pub const METRICS: &str = "metrics.jsonl";

/// One line of `metrics.jsonl`. It holds no timing, so the same run gives the same file.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Metric {
    /// One update of the weights.
    Step {
        /// The step's number, from 1.
        step: usize,
        /// The mean loss in nats for each trained token, or with DPO for each pair, before the update.
        loss: f32,
        /// The norm of all gradients together, before clipping.
        grad_norm: f32,
        /// The learning rate of this step.
        lr: f32,
        /// With DPO, the step's [`Preference::margin`].
        #[serde(skip_serializing_if = "Option::is_none")]
        margin: Option<f32>,
        /// With DPO, the step's [`Preference::accuracy`].
        #[serde(skip_serializing_if = "Option::is_none")]
        accuracy: Option<f32>,
    },
    /// The loss on data that is not trained on.
    Validation {
        /// Steps taken, so 0 before the first.
        step: usize,
        /// The mean loss in nats for each trained token, or with DPO for each pair.
        val_loss: f32,
        /// With DPO, the validation data's [`Preference::margin`].
        #[serde(skip_serializing_if = "Option::is_none")]
        val_margin: Option<f32>,
        /// With DPO, the validation data's [`Preference::accuracy`].
        #[serde(skip_serializing_if = "Option::is_none")]
        val_accuracy: Option<f32>,
    },
}

/// How far DPO has moved the model toward the chosen answers. An answer's reward is β times its gain in log-probability.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Preference {
    /// The mean of the chosen answer's reward less the rejected one's.
    pub margin: f32,
    /// The share of the pairs whose chosen answer has the higher reward.
    pub accuracy: f32,
}

impl Metric {
    /// `None` unless the run is DPO.
    pub fn preference(self) -> Option<Preference> {
        let (Self::Step { margin, accuracy, .. } | Self::Validation { val_margin: margin, val_accuracy: accuracy, .. }) = self;
        Some(Preference { margin: margin?, accuracy: accuracy? })
    }

    /// The step's number. A validation has the number of the step before it.
    pub fn step(self) -> usize {
        let (Self::Step { step, .. } | Self::Validation { step, .. }) = self;
        step
    }
}

/// The open metrics file. Its lock keeps a second process out of the folder.
pub struct Metrics {
    file: File,
    /// It is written anew when the metrics are rewound.
    events: Option<File>,
    all: Vec<Metric>,
}

impl Metrics {
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(METRICS);
        let open = |()| File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let file = fs::create_dir_all(folder).and_then(open).with_context(|| format!("cannot write {}", path.display()))?;
        // A file system with no locks can still hold a run.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            bail!("another process is training in {}", folder.display());
        }
        Ok(Self { file, events: None, all: Vec::new() })
    }

    /// Drops the lines that came after the save of step `saved`, or all lines if `saved` is 0.
    pub fn rewind(&mut self, folder: &Path, saved: usize) -> io::Result<()> {
        let (mut bytes, mut kept) = (Vec::new(), 0);
        self.file.read_to_end(&mut bytes)?;
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            let metric = serde_json::from_slice::<Metric>(line).ok().filter(|metric| saved > 0 && metric.step() <= saved);
            let Some(metric) = metric else { break };
            self.all.push(metric);
            kept += line.len() as u64;
        }
        let events =
            Vec::from_iter(tensorboard::header().into_iter().chain(self.all.iter().copied().flat_map(tensorboard::event)));
        self.events.insert(File::create(folder.join(EVENTS))?).write_all(&events)?;
        self.file.set_len(kept)?;
        self.file.seek(SeekFrom::Start(kept)).map(drop)
    }

    pub fn push(&mut self, metric: Metric) -> Result<()> {
        self.all.push(metric);
        let line = serde_json::to_string(&metric)? + "\n";
        let event = |file: &mut File| file.write_all(&tensorboard::event(metric));
        self.events.iter_mut().try_for_each(event).with_context(|| format!("cannot write {EVENTS}"))?;
        self.file.write_all(line.as_bytes()).with_context(|| format!("cannot write {METRICS}"))
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_all()
    }

    pub fn all(&self) -> &[Metric] {
        &self.all
    }
}
