//! Chooses the shader, buffers and grid for each task. Nothing here touches a device.

mod attention;
mod backward;
mod cache;
mod experts;
mod launch;
mod matmul;
mod muon;
mod operand;
mod parts;
mod pool;
mod prepare;
mod recurrent;
mod residual;
mod sample;
mod tile;
mod tiled;
mod unfused;
mod update;

pub use attention::{LARGEST_HEAD, tile_rows};
pub use launch::{Grid, Launch, Per, Phase, Prepared};
pub use prepare::fuse_preparations;
pub use recurrent::check_delta_heads;
pub use sample::BYTES_PER_LOGIT;

use super::{
    Adapter, Device, Tiling, Variant, Variants,
    adapter::MatrixUnits,
    arenas::Arenas,
    buffer::Buffer,
    fuse::{FusedOp, Task},
    table::Count,
    train_table::Layout,
};
use crate::graph::{CacheType, Graph, Math, Op, Rows, Value};

/// What kernels are chosen for.
#[derive(Clone)]
pub struct Target {
    pub variants: Variants,
    pub matrix_units: Option<MatrixUnits>,
    /// The width of its subgroups, unless the driver picks one for each pipeline.
    pub lanes: Option<usize>,
    pub math: Math,
    pub tiling: Tiling,
    pub binding_limit: u64,
    /// The most workgroup memory of a kernel.
    pub workgroup_bytes: usize,
    /// The adapter runs on the CPU.
    pub software: bool,
}

impl Target {
    pub fn new(adapter: &Adapter, variants: &Variants, math: Math) -> Self {
        let (narrowest, widest) = adapter.subgroup_widths();
        Self {
            variants: variants.clone(),
            matrix_units: adapter.matrix_units(),
            lanes: (narrowest == widest).then_some(widest as usize),
            math,
            tiling: Tiling::for_adapter(adapter),
            binding_limit: adapter.binding_limit(),
            workgroup_bytes: adapter.raw.limits().max_compute_workgroup_storage_size as usize,
            software: adapter.is_software(),
        }
    }

    /// With the device's own tiling.
    pub fn on(device: &Device, variants: &Variants, math: Math) -> Self {
        Self { tiling: device.tiling(), ..Self::new(&device.adapter, variants, math) }
    }

    /// The matrix units, if products run on them.
    pub fn product_units(&self) -> Option<MatrixUnits> {
        self.matrix_units.filter(|_| self.uses(Variant::Coop))
    }

    fn uses(&self, variant: Variant) -> bool {
        self.variants.contains(&variant) && (self.math == Math::Fast || !variant.rounds())
    }
}

/// Steps with about the same number of rows share their kernels. A class is the most rows that it serves.
pub const CLASSES: [usize; 11] = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 4096];

/// The last class also takes whatever is larger.
pub fn class_of(rows: usize) -> usize {
    CLASSES.into_iter().find(|&class| rows <= class).unwrap_or(CLASSES[CLASSES.len() - 1])
}

/// Turns tasks into launches.
#[derive(Clone)]
pub struct KernelSelector {
    pub graph: Graph,
    pub target: Target,
    /// The most rows and picks of a step.
    pub rows: usize,
    pub picks: usize,
    pub cache: CacheType,
    pub training: Option<Training>,
}

#[derive(Clone)]
pub struct Training {
    pub arenas: Arenas,
    pub layout: Layout,
    /// The inputs of the forward products wait for the backward pass in f16, and are not prepared again.
    pub keeps_prepared_rows: bool,
}

impl KernelSelector {
    /// `class` is that of the task's rows.
    pub fn launches(&self, task: &Task, class: usize) -> Vec<Launch> {
        let value = task.value;
        match task.op {
            FusedOp::Embed { table, by, ref output } => self.embed(value, table, by, output),
            FusedOp::Project { ref input, ref matrix, ref lora, ref output } => {
                self.project(value, input, matrix, lora.as_ref(), output, class)
            }
            FusedOp::Rows { ref input, ref output, scale } => self.rows(value, input, output, scale),
            FusedOp::Attention(ref work) => self.attention(value, work, class),
            FusedOp::Experts(ref work) => self.experts(value, work, class),
            FusedOp::GatedDeltaRule(norm) => self.delta_rule(value, Some(norm), class),
            FusedOp::InputGrad { ref terms, ref output } => {
                let terms = Vec::from_iter(terms.iter().map(|(dy, matrix)| (self.input(dy), matrix)));
                self.input_grad(&terms, self.destination(value, output), class)
            }
            FusedOp::WeightGrad { ref dy, ref x, ref matrix } => self.weight_grad(&self.input(dy), &self.input(x), matrix),
            FusedOp::NormGrad { dy, x, norm, ref affine, ref output } => {
                self.norm_grad(value, [dy, x], norm, affine, self.destination(value, output))
            }
            FusedOp::Alone => match self.graph[value].op {
                Op::Rope { x, ref rope } => vec![self.rope(value, x, rope)],
                Op::Pool { x, pooling } => vec![self.pool(value, x, pooling)],
                Op::CrossEntropy { x, head, soft_cap } => self.cross_entropy(value, x, head, soft_cap),
                Op::Recurrent(op) => self.recurrent(value, op, class),
                Op::Accumulate { weight, term } => self.accumulate(value, weight, term),
                ref op => unreachable!("{} always has work of its own", op.name()),
            },
        }
    }

    /// The buffer of a graph value: `[rows, width]` f32, with the width padded to whole quads.
    pub fn result(&self, value: Value) -> Buffer {
        self.temporary(value, "result", 4 * self.graph[value].width.next_multiple_of(4))
    }

    /// A buffer with `row_bytes` for each row of `owner`.
    fn temporary(&self, owner: Value, role: &str, row_bytes: usize) -> Buffer {
        Buffer::Temporary { owner, role: role.to_owned(), bytes: (self.max_rows(owner) * row_bytes) as u64 }
    }

    fn max_rows(&self, value: Value) -> usize {
        if self.graph[value].rows == Rows::Picks { self.picks } else { self.rows * self.graph[value].rows.per_token() }
    }

    /// A launch with a workgroup for each of `count`, and its table.
    fn start(&self, name: impl Into<String>, count: Count) -> Launch {
        let table = match (count, &self.training) {
            (Count::Slice(index), Some(training)) => training.layout.slice_table(index),
            (Count::Fixed(_), Some(training)) => training.layout.settings_table(),
            _ => Buffer::Table,
        };
        Launch::new(name, count)
            .set("ON_PICKS", matches!(count, Count::Rows(Rows::Picks)))
            .set("ONE_ROW", false)
            .set("WINDOW_PAGES", false)
            .set("TRAINING", self.training.is_some())
            .set("ROW_PARTS", count.row_parts())
            .bind("table", table)
    }

    /// A launch with a workgroup for each row of `value`.
    fn launch(&self, name: impl Into<String>, value: Value) -> Launch {
        self.start(name, Count::Rows(self.graph[value].rows))
    }

    fn uses(&self, variant: Variant) -> bool {
        self.target.uses(variant)
    }
}
