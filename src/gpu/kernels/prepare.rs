//! Prepares the rows that a tiled product reads: applies their prologue once, and stores them in the type that it multiplies.

use super::{KernelSelector, Launch, Per, operand::Operand, parts::row_threads};
use crate::gpu::{buffer::Buffer, matrix::CHUNK, shader::part};

#[derive(Clone, Copy)]
pub enum Format {
    F32,
    /// With a scale for each row.
    F16,
    /// Two digits for each value, in rows of this many chunks.
    Int8 {
        chunks: usize,
    },
}

#[derive(Clone)]
pub struct PreparedRows {
    pub rows: Operand,
    pub format: Format,
}

impl PreparedRows {
    /// The chunks of values in a row.
    pub fn chunks(&self) -> usize {
        if let Format::Int8 { chunks } = self.format { chunks } else { self.rows.width.next_multiple_of(2 * CHUNK) / CHUNK }
    }

    pub fn row_bytes(&self) -> usize {
        match self.format {
            Format::F32 => 4 * self.rows.width.next_multiple_of(4),
            // The scale takes a cache line of its own, which keeps the rows aligned.
            Format::F16 => (2 * CHUNK * self.chunks()).next_multiple_of(128) + 128,
            Format::Int8 { chunks } => 2 * CHUNK * chunks,
        }
    }

    /// The chunks from one row of f16 to the next.
    pub fn pitch(&self) -> usize {
        self.row_bytes() / (2 * CHUNK)
    }

    pub fn buffer(&self) -> Buffer {
        self.rows.derived(self.name(), self.row_bytes())
    }

    /// Binds the prepared rows, for the kernel that writes them or one that reads them.
    pub fn attach(&self, launch: Launch) -> Launch {
        let launch = launch.bind("prepared", self.buffer()).moves(Per::Count, self.row_bytes());
        match self.format {
            Format::F32 => launch,
            Format::F16 => launch.set("PREPARED_CHUNKS", self.chunks()).set("PREPARED_PITCH", self.pitch()),
            Format::Int8 { chunks } => {
                launch.set("PREPARED_CHUNKS", chunks).bind("scales", self.rows.derived("int8 scales", 4 * chunks))
            }
        }
    }

    fn name(&self) -> &'static str {
        match self.format {
            Format::F32 => "f32",
            Format::F16 => "f16",
            Format::Int8 { .. } => "int8",
        }
    }

    fn with_writer(&self, launch: Launch) -> Launch {
        match self.format {
            Format::F32 => self.attach(launch).with(part!("input/prepare_f32")),
            Format::F16 => self.attach(launch).with(part!("input/prepare_f16")),
            Format::Int8 { .. } => self.attach(launch).with(part!("input/prepare_int8")),
        }
    }
}

impl KernelSelector {
    /// There is no launch for rows that were stored in their prepared form.
    pub(super) fn prepare(&self, prepared: &PreparedRows) -> Option<Launch> {
        let rows = &prepared.rows;
        if rows.reads.is_empty() {
            return None;
        }
        let name = format!("prepare {}", prepared.name());
        let tail = rows.with_shape(Launch::new(&name, rows.count).with(part!("input/from_stored")), 1);
        let tail = prepared.with_writer(self.with_norm(tail, rows.norm));
        let prepares = rows.is_stored_whole().then(|| Box::new((rows.reads[0].0.clone(), tail)));
        let launch = self.with_input(self.start(name, rows.count), rows, row_threads(rows.width), 1);
        Some(Launch { prepares, ..prepared.with_writer(launch).with(part!("input/prepare")).reusable() })
    }
}

/// Where the kernel that stores some rows has a workgroup for each, it prepares them too.
///
/// It must be in the same stage or the one before, or the prepared rows would hold their memory for long.
pub fn fuse_preparations(stages: &mut [Vec<Launch>]) {
    let mut before: &mut [Launch] = &mut [];
    for stage in stages.iter_mut().filter(|stage| !stage.is_empty()) {
        for launch in std::mem::take(stage) {
            let fused = launch.prepares.as_deref().and_then(|(rows, tail)| {
                let stored = ("y", rows.clone());
                let writer = before.iter_mut().chain(stage.iter_mut()).rfind(|writer| writer.buffers.contains(&stored))?;
                writer.ends_rows().then(|| *writer = writer.clone().without("input/unprepared").followed_by(tail.clone()))
            });
            if fused.is_none() {
                stage.push(launch);
            }
        }
        before = stage;
    }
}
