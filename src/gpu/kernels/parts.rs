//! The parts that kernels share: reductions, weight decoders and epilogues.

use super::{KernelSelector, Launch, Per};
use crate::{
    gpu::{
        Variant,
        buffer::{Buffer, Contents, Weights},
        fuse::{Elementwise, Epilogue},
        matrix::{CHUNK, Matrix},
        shader::part,
    },
    graph::{Activation, State, Value},
    tensor::DType,
};
use std::ops::Range;

/// Threads of a kernel that has a workgroup for each row.
pub fn row_threads(width: usize) -> usize {
    threads_for(width.div_ceil(4), 256)
}

/// The fewest threads that go through `items` in as few turns as `max_threads` would.
pub fn threads_for(items: usize, max_threads: usize) -> usize {
    items.div_ceil(items.div_ceil(max_threads)).next_multiple_of(32)
}

/// Rows that a kernel stores.
#[derive(Clone)]
pub struct Destination {
    pub buffer: Buffer,
    pub width: usize,
    pub finish: Elementwise<Buffer>,
    /// Add to what is there.
    pub adds: bool,
}

impl Destination {
    pub fn plain(buffer: Buffer, width: usize) -> Self {
        Self { buffer, width, finish: Elementwise::Nothing, adds: false }
    }

    pub fn attach(&self, launch: Launch) -> Launch {
        let (activation, other) = match self.finish.clone() {
            Elementwise::Nothing | Elementwise::Times(_) => (Activation::Identity, Buffer::Unused),
            Elementwise::Activate(activation) => (activation, Buffer::Unused),
            Elementwise::Plus(other) => (Activation::Identity, other),
            Elementwise::Slope(activation, other)
            | Elementwise::Gate(activation, other)
            | Elementwise::GatedBy(activation, other) => (activation, other),
        };
        let passes = 1 + usize::from(other != Buffer::Unused) + usize::from(self.adds);
        launch
            .moves(Per::Count, passes * 4 * self.width)
            .with(part!("output/store"))
            .set("OUT_QUADS", self.width.div_ceil(4))
            .set("ACTIVATION", activation)
            .set("SLOPE", matches!(self.finish, Elementwise::Slope(..)))
            .set("OTHER_IS_UP", matches!(self.finish, Elementwise::Gate(..)))
            .set("OTHER_IS_GATE", matches!(self.finish, Elementwise::GatedBy(..)))
            .set("RESIDUAL", matches!(self.finish, Elementwise::Plus(_)))
            .set("FACTOR", if let Elementwise::Times(factor) = self.finish { factor } else { 1.0 })
            .set("ADD_TO_Y", self.adds)
            .bind("other", other)
            .bind("y", self.buffer.clone())
    }
}

impl KernelSelector {
    pub(super) fn destination(&self, value: Value, output: &Epilogue) -> Destination {
        let finish = match *output {
            Epilogue::Store(Elementwise::Activate(activation)) => Elementwise::Activate(activation),
            Epilogue::Store(Elementwise::Slope(activation, x)) => Elementwise::Slope(activation, self.result(x)),
            Epilogue::Store(Elementwise::Gate(activation, up)) => Elementwise::Gate(activation, self.result(up)),
            Epilogue::Store(Elementwise::GatedBy(activation, gate)) => Elementwise::GatedBy(activation, self.result(gate)),
            Epilogue::Store(Elementwise::Plus(x)) => Elementwise::Plus(self.result(x)),
            Epilogue::Store(Elementwise::Times(factor)) => Elementwise::Times(factor),
            _ => Elementwise::Nothing,
        };
        Destination { finish, ..Destination::plain(self.result(value), self.graph[value].width) }
    }

    /// A trained weight lives in an arena.
    pub(super) fn weights(&self, weights: Weights) -> Buffer {
        let trained = self.training.as_ref().and_then(|training| training.arenas.find(&self.graph, &weights, State::Weights));
        trained.unwrap_or(Buffer::Weights(weights))
    }

    pub(super) fn with_reduce(&self, launch: Launch, threads: usize) -> Launch {
        let subgroup =
            if self.uses(Variant::Subgroup) { part!("common/subgroup_native") } else { part!("common/subgroup_emulated") };
        let full_lanes = self.target.lanes.filter(|&lanes| threads.is_multiple_of(lanes));
        launch.with(subgroup).set("THREADS", threads).set("FULL_LANES", full_lanes.unwrap_or(0))
    }

    pub(super) fn parts_of(&self, matrix: &Matrix) -> Vec<Range<usize>> {
        matrix.parts(&self.graph, self.target.binding_limit)
    }

    /// The constants that place one part of a matrix.
    pub(super) fn with_part(&self, launch: Launch, matrix: &Matrix, channels: &Range<usize>) -> Launch {
        launch.set("CHANNELS", channels.len()).set("CHUNKS", matrix.chunks(&self.graph)).set("FIRST_CHANNEL", channels.start)
    }

    pub(super) fn with_weights(&self, launch: Launch, matrix: &Matrix, channels: &Range<usize>) -> Launch {
        let weights = self.weights(Weights::Matrix { matrix: matrix.without_bias(), channels: channels.clone() });
        with_decoder(self.with_part(launch, matrix, channels), matrix.dtype(&self.graph, channels), weights)
    }

    /// For a product that reads all of these channels, whose other side is `width` wide. It also gives the type that is read.
    pub(super) fn with_factor(&self, launch: Launch, matrix: &Matrix, channels: &Range<usize>, width: usize) -> (Launch, DType) {
        let weights = Weights::Matrix { matrix: matrix.without_bias(), channels: channels.clone() };
        let (launch, bytes) = (launch.work(channels.len() * width, 0), weights.bytes(&self.graph) as usize);
        match self.training.as_ref().and_then(|training| training.arenas.find_f16_copy(&self.graph, &weights)) {
            Some(copy) => {
                let launch = self.with_part(launch.moves(Per::Dispatch, bytes / 2), matrix, channels);
                (with_decoder(launch, DType::F16, copy), DType::F16)
            }
            None => {
                (self.with_weights(launch.moves(Per::Dispatch, bytes), matrix, channels), matrix.dtype(&self.graph, channels))
            }
        }
    }

    pub(super) fn with_output(&self, launch: Launch, value: Value, output: &Epilogue) -> Launch {
        match *output {
            Epilogue::Store(_) => self.destination(value, output).attach(launch),
            Epilogue::Gated(activation) => launch
                .moves(Per::Count, 4 * self.graph[value].width)
                .with(part!("output/gated"))
                .set("ACTIVATION", activation)
                .set("OUT_QUADS", self.graph[value].width.div_ceil(4))
                .bind("y", self.result(value)),
            Epilogue::Split(ref values) => {
                let slots = [("first_y", "FIRST_OUT_QUADS"), ("second_y", "SECOND_OUT_QUADS"), ("third_y", "THIRD_OUT_QUADS")];
                let bytes = values.iter().map(|&value| 4 * self.graph[value].width).sum();
                let launch = launch.moves(Per::Count, bytes).with(part!("output/split"));
                slots.into_iter().zip(values.iter().cycle()).fold(launch, |launch, ((y, quads), &value)| {
                    launch.bind(y, self.result(value)).set(quads, self.graph[value].width.div_ceil(4))
                })
            }
            Epilogue::Heads { heads, ref rope, .. } => self.with_heads_output(launch, value, heads, rope.as_ref()),
        }
    }
}

/// Has a kernel read `weights` as a matrix of `dtype`.
pub fn with_decoder(launch: Launch, dtype: DType, weights: Buffer) -> Launch {
    match dtype.quant() {
        None if dtype == DType::F32 => launch.with(part!("weights/f32")),
        None if dtype == DType::Fp8 => launch.with(part!("weights/fp8")),
        None => launch.with(part!("weights/half")).set("BRAIN_FLOAT", dtype == DType::Bf16),
        Some(quant) => match quant.table {
            _ if quant.bits == 8 => launch.with(part!("weights/bytes")),
            None => launch.with(part!("weights/nibbles")).with(part!("weights/levels_plain")),
            Some(_) if dtype == DType::Mxfp4 => launch.with(part!("weights/nibbles")).with(part!("weights/levels_fp4")),
            Some(table) => {
                let words: [u32; 4] = bytemuck::cast(table.map(|integer| integer.cast_unsigned().wrapping_add(quant.zero)));
                let launch = launch.with(part!("weights/nibbles")).with(part!("weights/levels_table"));
                let names = ["TABLE_0", "TABLE_1", "TABLE_2", "TABLE_3"];
                names.into_iter().zip(words).fold(launch, |launch, (name, word)| launch.set(name, word as usize))
            }
        }
        .set("BITS", if quant.table.is_some() { 8 } else { quant.bits })
        .set("STORED_BITS", quant.bits)
        .set("ZERO", usize::from(quant.zero))
        .set("BLOCK", quant.block / CHUNK)
        .set("FACTORS", quant.factors)
        .set("SCALE_BYTES", quant.scale_bytes),
    }
    .set("OFFSET", dtype.quant().is_some_and(|quant| quant.offset))
    .set("X_CHUNKS", 0)
    .bind("weights", weights)
}

/// Each row's bias starts `pitch` floats after the one before, so with 0 they share one.
pub fn with_bias(launch: Launch, bias: Buffer, pitch: usize) -> Launch {
    launch
        .moves(Per::Count, 4 * pitch)
        .with(part!("output/bias"))
        .set("BIAS", bias != Buffer::Unused)
        .set("BIAS_PITCH", pitch / 4)
        .bind("bias", bias)
}

pub fn with_history(launch: Launch) -> Launch {
    launch.bind("history", Buffer::KvSlots { contents: Contents::History, bytes: 8 })
}
