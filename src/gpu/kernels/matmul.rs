//! Kernels that read a weight matrix: the embedding, and the four bodies of a linear layer.

use super::{
    Chooser, Launch,
    parts::{store, with_history},
    unfused::ROW_THREADS,
};
use crate::{
    gpu::{
        Variant,
        adapter::MatrixUnits,
        buffer::{Buffer, Weights},
        fuse::{Input, Output},
        matrix::{CHUNK, Matrix},
        shader::part,
    },
    graph::{Lookup, Value},
    tensor::DType,
};

/// Up to this class, reading the weights again for every four rows beats filling a tile with padding.
const MATVEC_ROWS: usize = 16;
/// A kernel takes its larger shape only while that leaves this many workgroups, about what the largest GPUs run at once.
const ENOUGH_SMALL_GROUPS: usize = 256;
const ENOUGH_TILES: usize = 128;

#[derive(Clone, Copy)]
enum Body {
    Matvec { dot4: bool },
    Tiled,
    TiledInt8,
    Coop(MatrixUnits),
}

impl Chooser {
    pub(super) fn embed(&self, value: Value, table: &Matrix, by: Lookup, output: &Output) -> Vec<Launch> {
        let launch = with_history(self.launch("embed", value)).with(part!("embed")).set("BY_POSITION", by == Lookup::Position);
        let launch = self.with_output(launch, value, output);
        self.parts_of(table).into_iter().map(|channels| self.with_weights(launch.clone(), table, channels)).collect()
    }

    pub(super) fn project(&self, value: Value, input: Input, matrix: &Matrix, output: &Output, class: usize) -> Vec<Launch> {
        let (dtype, chunks) = (matrix.dtype(&self.graph), matrix.chunks(&self.graph));
        let body = self.body(dtype, class);
        let kernel = match body {
            Body::Matvec { dot4: false } => "matvec",
            Body::Matvec { dot4: true } => "matvec dot4",
            Body::Tiled => "tiled",
            Body::TiledInt8 => "tiled dot4",
            Body::Coop(_) => "coop",
        };
        let name = format!("{kernel} {dtype} {}×{}", matrix.channels(&self.graph), self.graph[input.x].width);
        let bias = if matrix.has_bias() { Buffer::Weights(Weights::Bias(matrix.clone())) } else { Buffer::Unused };
        let launch = self.launch(name, value).with(part!("output/bias")).set("BIAS", matrix.has_bias()).bind("bias", bias);
        let (prologue, launch) = self.prologue(self.with_output(launch, value, output), value, input, body, chunks);

        let parts = self.parts_of(matrix).into_iter().map(|channels| {
            let count = channels.len();
            let launch = self.with_weights(launch.clone(), matrix, channels);
            match body {
                Body::Matvec { dot4 } => self.matvec(launch, input, dot4, [class, count, chunks]),
                Body::Tiled => with_tile(launch, tile_size(class, count), count).with(part!("matmul/tiled")),
                Body::TiledInt8 => {
                    with_tile(launch, tile_size(class, count), count).with(part!("input/round")).with(part!("matmul/tiled_int8"))
                }
                Body::Coop(units) => coop(launch, units, class, count),
            }
        });
        prologue.into_iter().chain(parts).collect()
    }

    fn body(&self, dtype: DType, class: usize) -> Body {
        let integers = dtype.quant().is_some();
        match self.target.matrix_units {
            _ if class <= MATVEC_ROWS => Body::Matvec { dot4: integers && self.uses(Variant::Dot4) },
            _ if integers && self.uses(Variant::Dot4Tiled) => Body::TiledInt8,
            Some(units) if self.uses(Variant::Coop) => Body::Coop(units),
            _ => Body::Tiled,
        }
    }

    /// Many tiles read each row, so a tiled body has its input normed and narrowed once, by a launch ahead of it.
    fn prologue(&self, launch: Launch, value: Value, input: Input, body: Body, chunks: usize) -> (Option<Launch>, Launch) {
        let ahead = |name| self.with_input(self.launch(name, value), input, ROW_THREADS, 1);
        let (narrow, value_bytes, scales) = match body {
            Body::Matvec { .. } => return (None, launch),
            Body::Tiled if input.norm.is_none() => return (None, self.with_rows(launch, input, self.result(input.x))),
            Body::Tiled => {
                let width = self.graph[input.x].width;
                let normed = self.temporary(value, "normed", 4 * width.next_multiple_of(4));
                let norm = store(ahead("norm").with(part!("unfused/rows")), width, false, None, normed.clone());
                return (Some(norm), self.with_rows(launch, Input::plain(input.x), normed));
            }
            Body::TiledInt8 => (ahead("narrow int8").with(part!("input/round")).with(part!("input/narrow_int8")), 1, chunks),
            Body::Coop(_) => (ahead("narrow f16").with(part!("input/narrow_f16")), 2, 1),
        };
        let bind = |launch: Launch| {
            launch
                .bind("narrow", self.temporary(value, "narrow", chunks * CHUNK * value_bytes))
                .bind("scales", self.temporary(value, "scales", 4 * scales))
        };
        (Some(bind(narrow.set("CHUNKS", chunks))), bind(launch))
    }

    fn matvec(&self, launch: Launch, input: Input, dot4: bool, [class, channels, chunks]: [usize; 3]) -> Launch {
        let batch = class.min(4);
        // More channels in a workgroup spread the cost of reading and norming the input.
        let (threads, quads) = match self.target.software {
            // One vector of a CPU's lanes, for which a barrier costs nothing.
            true => (8, 4.min(8 / batch)),
            // As few passes as 256 threads need, and no more threads than those passes need.
            false => (
                chunks.div_ceil(chunks.div_ceil(256)).next_multiple_of(32),
                if channels / 8 >= ENOUGH_SMALL_GROUPS { 2 } else { 1 },
            ),
        };
        let launch = self.with_input(launch, input, threads, batch);
        if dot4 {
            launch.with(part!("input/round")).with(part!("matmul/product_int8"))
        } else {
            launch.with(part!("matmul/product_float"))
        }
        .with(part!("matmul/matvec"))
        .set("QUADS", quads)
        .set("BATCHES", class / batch)
        .groups(class, channels.div_ceil(4 * quads) * class / batch)
    }
}

fn tile_size(class: usize, channels: usize) -> usize {
    if class.div_ceil(128) * channels.div_ceil(128) >= ENOUGH_TILES { 128 } else { 64 }
}

fn with_tile(launch: Launch, tile: usize, channels: usize) -> Launch {
    launch.with(part!("matmul/tile")).set("TILE", tile).groups(tile, channels.div_ceil(tile))
}

fn coop(launch: Launch, units: MatrixUnits, class: usize, channels: usize) -> Launch {
    // A large tile of 8×8 matrices would need more registers than a thread has.
    let (side, tile) =
        if units.side == 16 { (part!("matmul/coop_16"), tile_size(class, channels)) } else { (part!("matmul/coop_8"), 64) };
    let (down, across, depth) = if tile == 128 { (2, 4, 2) } else { (2, 2, 4) };
    with_tile(launch, tile, channels)
        .with(side)
        .with(if units.scalar_pointers { part!("matmul/coop_scalars") } else { part!("matmul/coop_quads") })
        .with(part!("matmul/coop"))
        .set("THREADS", down * across * units.lanes)
        .set("DOWN", down)
        .set("ACROSS", across)
        .set("DEPTH", depth)
}
