//! `metrics.jsonl`: a line for each step and each validation, written as they happen.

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
        /// The mean loss in nats for each trained token, before the update.
        loss: f32,
        /// The norm of all gradients together, before clipping.
        grad_norm: f32,
        /// The learning rate of this step.
        lr: f32,
    },
    /// The loss on data that is not trained on.
    Validation {
        /// Steps taken, so 0 before the first.
        step: usize,
        /// The mean loss in nats for each trained token.
        val_loss: f32,
    },
}

impl Metric {
    /// The step's number. A validation has the number of the step before it.
    pub fn step(self) -> usize {
        let (Self::Step { step, .. } | Self::Validation { step, .. }) = self;
        step
    }
}

/// The open metrics file. Its lock keeps a second process out of the folder.
pub struct Metrics {
    file: File,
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
        Ok(Self { file, all: Vec::new() })
    }

    /// Drops the lines that came after the save of step `saved`, or all lines if `saved` is 0.
    pub fn rewind(&mut self, saved: usize) -> io::Result<()> {
        let (mut bytes, mut kept) = (Vec::new(), 0);
        self.file.read_to_end(&mut bytes)?;
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            let metric = serde_json::from_slice::<Metric>(line).ok().filter(|metric| saved > 0 && metric.step() <= saved);
            let Some(metric) = metric else { break };
            self.all.push(metric);
            kept += line.len() as u64;
        }
        self.file.set_len(kept)?;
        self.file.seek(SeekFrom::Start(kept)).map(drop)
    }

    pub fn push(&mut self, metric: Metric) -> Result<()> {
        self.all.push(metric);
        let line = serde_json::to_string(&metric)? + "\n";
        self.file.write_all(line.as_bytes()).with_context(|| format!("cannot write {METRICS}"))
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_all()
    }

    pub fn all(&self) -> &[Metric] {
        &self.all
    }
}
