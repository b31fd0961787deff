//! A dispatch before it is compiled and bound, and the means to put one together.

use super::residual::NormedResidual;
use crate::{
    gpu::{
        buffer::Buffer,
        shader::{Constant, Part, Shader},
        table::Count,
    },
    graph::Cost,
};
use std::collections::HashSet;

#[derive(Clone)]
pub struct Launch {
    pub name: String,
    pub shader: Shader,
    pub buffers: Vec<(&'static str, Buffer)>,
    pub grid: Grid,
    pub phase: Phase,
    /// It only derives temporaries from a value, so in one pass the same launch need not run twice.
    pub reusable: bool,
    /// If it only prepares the rows of this buffer: what the kernel that stores them needs to do that in its place.
    pub prepares: Option<Box<(Buffer, Launch)>>,
    /// If it only adds a normed update to the residual stream: what a matvec needs to do that in its place.
    pub residual: Option<Box<NormedResidual>>,
}

/// The reusable launches of a pass so far.
#[derive(Default)]
pub struct Prepared(HashSet<(Shader, Vec<(&'static str, Buffer)>)>);

impl Prepared {
    /// The launches that repeat no earlier one.
    pub fn needed(&mut self, mut launches: Vec<Launch>) -> Vec<Launch> {
        launches.retain(|launch| !launch.reusable || self.0.insert((launch.shader.clone(), launch.buffers.clone())));
        launches
    }
}

/// How far a training pass goes. Each runs the launches of its own phase and of those before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Phase {
    Forward,
    Backward,
    Update,
}

/// `⌈count / per⌉ × times` workgroups.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub count: Count,
    pub per: usize,
    pub times: usize,
    /// Multiplications for each of `count`, and for each pair of a query and a key. They decide when to submit.
    pub work_per_count: usize,
    pub work_per_pair: usize,
    /// The bytes that must move between memory and the cores, for each kind of [`Per`].
    bytes: [usize; 3],
    /// The rows that a kernel takes each of `count` for.
    row_parts: usize,
}

/// What a cost is paid for.
pub enum Per {
    Dispatch,
    Count,
    Pair,
}

impl Count {
    /// How many of it there are for each row of a kernel's table.
    pub(super) fn row_parts(self) -> usize {
        match self {
            Self::Fixed(rows) => rows,
            Self::Rows(rows) => rows.per_token(),
            _ => 1,
        }
    }
}

impl Grid {
    pub fn multiplications(&self, count: usize, pairs: usize) -> u64 {
        (self.work_per_count * count + self.work_per_pair * pairs) as u64
    }

    pub fn cost(&self, count: usize, pairs: usize) -> Cost {
        let [once, per_count, per_pair] = self.bytes;
        let bytes = once + per_count * count * self.row_parts + per_pair * pairs;
        Cost { bytes: bytes as u64, flops: 2 * self.multiplications(count, pairs) }
    }
}

impl Launch {
    /// A workgroup for each of `count`.
    pub(super) fn new(name: impl Into<String>, count: Count) -> Self {
        let grid = Grid { count, per: 1, times: 1, work_per_count: 0, work_per_pair: 0, bytes: [0; 3], row_parts: 1 };
        Self {
            name: name.into(),
            shader: Shader::default(),
            buffers: Vec::new(),
            grid,
            phase: Phase::Forward,
            reusable: false,
            prepares: None,
            residual: None,
        }
    }

    pub(super) fn with(mut self, part: Part) -> Self {
        self.shader.parts.push(part);
        self
    }

    /// Whether a workgroup stores whole rows, and could go on to prepare them.
    pub(super) fn ends_rows(&self) -> bool {
        self.grid.row_parts == 1 && self.has("input/unprepared")
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.shader.parts.iter().any(|part| part.name == name)
    }

    pub(super) fn bound(&self, name: &str) -> Option<&Buffer> {
        self.buffers.iter().find(|(bound, _)| *bound == name).map(|(_, buffer)| buffer)
    }

    /// Goes on to do the work of `tail`, which has no entry point of its own.
    pub(super) fn followed_by(mut self, tail: Launch) -> Self {
        self.shader.parts.extend(tail.shader.parts);
        self.shader.constants.extend(tail.shader.constants);
        self.buffers.extend(tail.buffers);
        Self { name: format!("{}, {}", self.name, tail.name), ..self.moves(Per::Count, tail.grid.bytes[Per::Count as usize]) }
    }

    /// Drops the parts whose names start with `prefix`, such as a folder of `shaders/`.
    pub(super) fn without(mut self, prefix: &str) -> Self {
        self.shader.parts.retain(|part| !part.name.starts_with(prefix));
        self
    }

    pub(super) fn set(mut self, name: &'static str, value: impl Into<Constant>) -> Self {
        self.shader.constants.insert(name, value.into());
        self
    }

    /// It replaces an earlier buffer of the same name.
    pub(super) fn bind(mut self, name: &'static str, buffer: Buffer) -> Self {
        self.buffers.retain(|(bound, _)| *bound != name);
        self.buffers.push((name, buffer));
        self
    }

    pub(super) fn groups(self, per: usize, times: usize) -> Self {
        Self { grid: Grid { per, times, ..self.grid }, ..self }
    }

    /// The same number of workgroups, whatever the count, unless that is zero.
    pub(super) fn fixed_groups(self, groups: usize) -> Self {
        self.groups(usize::MAX, groups)
    }

    pub(super) fn work(self, work_per_count: usize, work_per_pair: usize) -> Self {
        Self { grid: Grid { work_per_count, work_per_pair, ..self.grid }, ..self }
    }

    /// Adds to the bytes that `--profile` counts.
    pub(super) fn moves(mut self, per: Per, bytes: usize) -> Self {
        self.grid.bytes[per as usize] += bytes;
        self
    }

    pub(super) fn costless(self) -> Self {
        Self { grid: Grid { bytes: [0; 3], ..self.grid }, ..self }.work(0, 0)
    }

    /// Makes a kernel that has a workgroup for each row take `parts` parts of a row as rows of their own.
    pub(super) fn in_parts(self, parts: usize) -> Self {
        let in_all = parts * self.grid.count.row_parts();
        Self { grid: Grid { row_parts: parts, ..self.grid }, ..self }.set("ROW_PARTS", in_all).groups(1, parts)
    }

    /// Puts a word before its name.
    pub(super) fn called(self, kind: &str) -> Self {
        Self { name: format!("{kind} {}", self.name), ..self }
    }

    pub(super) fn reusable(self) -> Self {
        Self { reusable: true, ..self }
    }
}
