//! Chooses the shader, buffers and grid for each task. Nothing here touches a device.

mod attention;
mod matmul;
mod parts;
mod sample;
mod unfused;

pub use attention::{LARGEST_HEAD, tile_rows};
pub use sample::BYTES_PER_LOGIT;

use super::{
    Adapter, Variant, Variants,
    adapter::MatrixUnits,
    buffer::{Buffer, RESULT},
    fuse::{Task, Work},
    shader::{Constant, Part, Shader, part},
    table::Count,
};
use crate::graph::{Graph, Math, Rows, Value};

/// What kernels are chosen for.
#[derive(Clone)]
pub struct Target {
    pub variants: Variants,
    pub matrix_units: Option<MatrixUnits>,
    pub math: Math,
    pub binding_limit: u64,
    /// The adapter runs on the CPU.
    pub software: bool,
}

impl Target {
    pub fn new(adapter: &Adapter, variants: &Variants, math: Math) -> Self {
        Self {
            variants: variants.clone(),
            matrix_units: adapter.matrix_units(),
            math,
            binding_limit: adapter.binding_limit(),
            software: adapter.is_software(),
        }
    }
}

/// Steps with about the same number of rows share their kernels. A class is the most rows that it serves.
pub const CLASSES: [usize; 7] = [1, 2, 4, 8, 16, 128, 512];

/// The last class also takes whatever is larger.
pub fn class_of(rows: usize) -> usize {
    CLASSES.into_iter().find(|&class| rows <= class).unwrap_or(CLASSES[CLASSES.len() - 1])
}

/// A dispatch before it is compiled and bound.
#[derive(Clone)]
pub struct Launch {
    pub name: String,
    pub shader: Shader,
    pub buffers: Vec<(&'static str, Buffer)>,
    pub grid: Grid,
}

/// `⌈count / per⌉ × times` workgroups.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub count: Count,
    pub per: usize,
    pub times: usize,
}

impl Launch {
    /// A workgroup for each of `count`.
    fn new(name: impl Into<String>, count: Count) -> Self {
        let launch =
            Self { name: name.into(), shader: Shader::default(), buffers: Vec::new(), grid: Grid { count, per: 1, times: 1 } };
        launch
            .with(part!("common/step"))
            .with(part!("common/quad"))
            .set("ON_PICKS", matches!(count, Count::Rows(Rows::Picks)))
            .bind("table", Buffer::Table)
    }

    fn with(mut self, part: Part) -> Self {
        self.shader.parts.push(part);
        self
    }

    fn set(mut self, name: &'static str, value: impl Into<Constant>) -> Self {
        self.shader.constants.insert(name, value.into());
        self
    }

    fn bind(mut self, name: &'static str, buffer: Buffer) -> Self {
        self.buffers.push((name, buffer));
        self
    }

    fn groups(mut self, per: usize, times: usize) -> Self {
        self.grid = Grid { per, times, ..self.grid };
        self
    }
}

/// Turns tasks into launches.
#[derive(Clone)]
pub struct Chooser {
    pub graph: Graph,
    pub target: Target,
    /// The most rows and picks of a step.
    pub rows: usize,
    pub picks: usize,
}

impl Chooser {
    /// `class` is that of the task's rows.
    pub fn launches(&self, task: &Task, class: usize) -> Vec<Launch> {
        let value = task.value;
        match &task.work {
            Work::Alone => Vec::new(),
            Work::Embed { table, by, output } => self.embed(value, table, *by, output),
            Work::Project { input, matrix, output } => self.project(value, *input, matrix, output, class),
            Work::Rows { input, output } => vec![self.rows(value, *input, output)],
            Work::Gate { gate, up } => vec![self.gate(value, *gate, *up)],
            Work::Rope { x, rope } => vec![self.rope(value, *x, rope)],
            Work::Stage { qkv, heads } => vec![self.stage(value, *qkv, *heads)],
            Work::Attend { heads } => self.attend(value, *heads, class),
        }
    }

    /// The buffer of a graph value: `[rows, width]` f32, with the width padded to whole quads.
    pub fn result(&self, value: Value) -> Buffer {
        self.temporary(value, RESULT, 4 * self.graph[value].width.next_multiple_of(4))
    }

    /// A buffer with `row_bytes` for each row of `owner`.
    fn temporary(&self, owner: Value, role: &'static str, row_bytes: usize) -> Buffer {
        let rows = if self.graph[owner].rows == Rows::Picks { self.picks } else { self.rows };
        Buffer::Temporary { owner, role, bytes: (rows * row_bytes) as u64 }
    }

    /// A launch with a workgroup for each row of `value`.
    fn launch(&self, name: impl Into<String>, value: Value) -> Launch {
        Launch::new(name, Count::Rows(self.graph[value].rows))
    }

    fn uses(&self, variant: Variant) -> bool {
        self.target.variants.contains(&variant) && (self.target.math == Math::Fast || !variant.rounds())
    }
}
