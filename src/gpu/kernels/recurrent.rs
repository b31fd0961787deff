//! The kernels of the causal convolution and of the gated delta rule.
//!
//! The delta rule takes a short span token by token. For long ones, `prepare` works on all chunks at once, and a scan then
//! carries the state through them. The gradients scan forwards again and then backwards, keeping a state for every
//! [`STRIDE`] rows, and from those all rows are finished at once.

use super::{KernelSelector, Launch, Per};
use crate::{
    gpu::{
        buffer::{Buffer, Contents, Weights, vector_bytes},
        fuse::recurrent::GatedNorm,
        shader::{Part, part},
        table::{Count, SHORTEST_TILED},
    },
    graph::{Activation, Conv, ConvKind, DeltaHeads, DeltaInput, DeltaRule, Op, Recurrent, Value},
};
use anyhow::{Result, ensure};

/// The rows in a chunk. Their queries, their keys and a slice of the state fit in 32 KiB of workgroup memory.
const CHUNK: usize = 16;
/// The quads of value channels that one workgroup scans.
const SLICE: usize = 4;
/// The rows from one state that the gradients keep to the next.
const STRIDE: usize = 2 * CHUNK;
/// A scan has a thread for each quad of a key and of its slice.
const MAX_KEY_SIZE: usize = 4 * 2 * CHUNK;
/// Decoding keeps a head's state in the registers of one workgroup.
const MAX_VALUE_SIZE: usize = 256;
/// Those of a kernel that has a thread for each channel.
const THREADS: usize = 128;

pub fn check_delta_heads(DeltaHeads { key_size, value_size, .. }: DeltaHeads) -> Result<()> {
    for (kind, size, most) in [("key", key_size, MAX_KEY_SIZE), ("value", value_size, MAX_VALUE_SIZE)] {
        ensure!(size <= most, "a delta net's {kind} heads of {size} are past the GPU's limit of {most}");
    }
    Ok(())
}

/// The bytes that `prepare.wgsl` stores for a row.
fn prepared_bytes(heads: DeltaHeads) -> usize {
    heads.value * 4 * (2 * heads.key_size.next_multiple_of(4) + 2 * CHUNK + 8)
}

fn state_bytes(heads: DeltaHeads) -> usize {
    4 * heads.value * heads.key_size.next_multiple_of(4) * heads.value_size.next_multiple_of(4)
}

fn with_heads(launch: Launch, heads: DeltaHeads) -> Launch {
    launch
        .set("KEY_HEADS", heads.key)
        .set("VALUE_HEADS", heads.value)
        .set("KEY_SIZE", heads.key_size)
        .set("VALUE_SIZE", heads.value_size)
        .set("TILED", heads.tiled)
        .set("CHUNK", CHUNK)
        .set("STRIDE", STRIDE)
}

impl KernelSelector {
    pub(super) fn recurrent(&self, value: Value, op: Recurrent, class: usize) -> Vec<Launch> {
        let convolution = |name: &str, part: Part, x: Value, conv: Conv| {
            self.with_conv(self.launch(name, value), x, conv)
                .with(part)
                .groups(1, conv.channels.div_ceil(THREADS))
                .moves(Per::Count, 4 * self.graph[value].width)
                .bind("y", self.result(value))
        };
        match op {
            Recurrent::Conv { x, conv } => {
                let states = self.states(value, 4 * (conv.taps - 1) * conv.channels.next_multiple_of(4));
                vec![convolution("conv", part!("recurrent/conv_forward"), x, conv).bind("states", states)]
            }
            Recurrent::ConvSumGrad { dy, x, conv } => {
                vec![convolution("conv sum grad", part!("recurrent/conv_sum_grad"), x, conv).bind("dy", self.result(dy))]
            }
            Recurrent::ConvGrad { dy, dsum, x, conv } => {
                let launch = convolution("conv grad", part!("recurrent/conv_grad"), x, conv);
                vec![launch.bind("dy", self.result(dy)).bind("dsum", self.result(dsum))]
            }
            Recurrent::DeltaRule { .. } => self.delta_rule(value, None, class),
            Recurrent::DeltaRuleGrads { dy, inputs, rule } => self.delta_rule_grads(value, dy, inputs, rule),
            Recurrent::DeltaRuleGrad { of, grads, heads } => vec![self.gather(value, of, grads, heads)],
        }
    }

    pub(super) fn taps_grad(&self, dsum: Value, x: Value, conv: Conv) -> Launch {
        self.with_conv(self.launch("taps grad", dsum), x, conv)
            .with(part!("recurrent/taps_grad"))
            .bind("dsum", self.result(dsum))
            .bind("gradient", self.gradient(&Weights::Vectors(vec![conv.weight])))
            .fixed_groups(conv.taps * conv.channels.div_ceil(16))
    }

    fn with_conv(&self, launch: Launch, x: Value, conv: Conv) -> Launch {
        launch
            .set("CHANNELS", conv.channels)
            .set("TAPS", conv.taps)
            .set("GATED", conv.kind == ConvKind::Gated)
            .set("ACTIVATION", if conv.kind == ConvKind::Silu { Activation::Silu } else { Activation::Identity })
            .set("GROUP_CHANNELS", THREADS)
            .work(conv.channels * conv.taps, 0)
            .moves(Per::Count, 4 * self.graph[x].width)
            .bind("x", self.result(x))
            .bind("weight", self.weights(Weights::Vectors(vec![conv.weight])))
    }

    /// The slots of the op `value`. In training an empty buffer stands in for them.
    fn states(&self, value: Value, bytes: usize) -> Buffer {
        match self.training {
            Some(_) => self.temporary(value, "states", 0),
            None => Buffer::KvSlots { contents: Contents::State(value), bytes: bytes as u64 },
        }
    }

    /// With a `norm`, `value` is the gated result.
    pub(super) fn delta_rule(&self, value: Value, norm: Option<GatedNorm>, class: usize) -> Vec<Launch> {
        let Op::Recurrent(Recurrent::DeltaRule { inputs, rule }) = self.graph[norm.map_or(value, |norm| norm.y)].op else {
            unreachable!("the op is a delta rule")
        };
        let (heads, training) = (rule.heads, self.training.is_some());
        let storing = |launch: Launch| {
            launch
                .set("SHORTEST_CHUNKED", if training { 0 } else { SHORTEST_TILED })
                .bind("states", self.states(value, state_bytes(heads)))
                .bind("y", self.result(value))
        };
        let finishing = |name: &str, count: Count| {
            let launch = storing(self.with_delta_inputs(self.start(name, count), inputs, rule)).groups(1, heads.value);
            let Some(GatedNorm { z, activation, gain, eps, .. }) = norm else {
                return launch.with(part!("recurrent/finish_plain"));
            };
            launch
                .with(part!("recurrent/finish_gated"))
                .set("NORM_EPS", eps)
                .set("ACTIVATION", activation)
                .bind("z", self.result(z))
                .bind("vectors", self.weights(Weights::Vectors(vec![rule.a_log, rule.dt_bias, gain])))
        };
        let mut launches = Vec::new();
        if !training {
            let decode = finishing("delta decode", Count::Spans { tiled: false }).with(part!("recurrent/decode"));
            launches.push(decode.work(3 * state_bytes(heads) / 4, 0).moves(Per::Count, 2 * state_bytes(heads)));
        }
        if class >= SHORTEST_TILED {
            let scan = self.scan("delta scan", value, inputs[0], heads).with(part!("recurrent/scan_forward"));
            launches.extend([self.prepare_chunks(value, inputs, rule), storing(scan).with(part!("recurrent/scan_results"))]);
            launches.extend(norm.map(|_| finishing("delta gate", Count::TiledRows).with(part!("recurrent/gate"))));
        }
        launches
    }

    fn delta_rule_grads(&self, value: Value, dy: Value, inputs: [Value; 3], rule: DeltaRule) -> Vec<Launch> {
        let heads = rule.heads;
        let [states, dstates] =
            ["states", "dstates"].map(|role| self.temporary(value, role, state_bytes(heads).div_ceil(STRIDE)));
        let [us, dvs] =
            ["u", "dv"].map(|role| self.temporary(value, role, 4 * heads.value * heads.value_size.next_multiple_of(4)));
        let saving = |scan: Launch, boundaries: &Buffer, updates: &Buffer| {
            scan.with(part!("recurrent/scan_saved")).bind("boundaries", boundaries.clone()).bind("saved_updates", updates.clone())
        };
        let forward = self.scan("delta rescan", value, inputs[0], heads).set("SHORTEST_CHUNKED", 0);
        let forward = saving(forward.with(part!("recurrent/scan_forward")), &states, &us);
        let backward =
            saving(self.scan("delta scan grad", value, dy, heads).with(part!("recurrent/scan_backward")), &dstates, &dvs);
        let grads = with_heads(self.launch("delta grads", value), heads)
            .with(part!("recurrent/grads"))
            .groups(STRIDE, heads.value)
            .work(3 * state_bytes(heads) / 4, 0)
            .moves(Per::Count, 2 * state_bytes(heads) / STRIDE + prepared_bytes(heads) + 4 * self.graph[value].width)
            .bind("source", self.result(dy))
            .bind("prepared", self.prepared_chunks(value, heads))
            .bind("states", states)
            .bind("dstates", dstates)
            .bind("us", us)
            .bind("dvs", dvs)
            .bind("y", self.result(value));
        vec![self.prepare_chunks(value, inputs, rule), forward, backward, grads]
    }

    fn gather(&self, value: Value, of: DeltaInput, grads: Value, heads: DeltaHeads) -> Launch {
        let width = self.graph[value].width;
        let threads = THREADS.min(width.next_multiple_of(32));
        with_heads(self.launch("delta gather", value), heads)
            .with(part!("recurrent/gather"))
            .set("WIDTH", width)
            .set("START", heads.grad_start(of))
            .set("THREADS", threads)
            .groups(1, width.div_ceil(threads))
            .moves(Per::Count, 8 * width)
            .bind("grads", self.result(grads))
            .bind("y", self.result(value))
    }

    fn prepare_chunks(&self, owner: Value, inputs: [Value; 3], rule: DeltaRule) -> Launch {
        self.with_delta_inputs(self.start("delta prepare", Count::TiledRows), inputs, rule)
            .with(part!("recurrent/prepare"))
            .groups(CHUNK, rule.heads.value)
            .work(rule.heads.value * 2 * CHUNK * rule.heads.key_size, 0)
            .moves(Per::Count, prepared_bytes(rule.heads))
            .bind("prepared", self.prepared_chunks(owner, rule.heads))
    }

    fn prepared_chunks(&self, owner: Value, heads: DeltaHeads) -> Buffer {
        self.temporary(owner, "chunks", prepared_bytes(heads))
    }

    /// `source` is qkv on the way forwards, and dy on the way back.
    fn scan(&self, name: &str, owner: Value, source: Value, heads: DeltaHeads) -> Launch {
        with_heads(self.start(name, Count::Spans { tiled: true }), heads)
            .set("SLICE", SLICE)
            .groups(1, heads.value * heads.value_size.div_ceil(4 * SLICE))
            .bind("source", self.result(source))
            .bind("prepared", self.prepared_chunks(owner, heads))
    }

    fn with_delta_inputs(&self, launch: Launch, [qkv, b, a]: [Value; 3], rule: DeltaRule) -> Launch {
        with_heads(launch, rule.heads)
            .set("EPS", DeltaRule::EPS)
            .set("VECTOR_PITCH", vector_bytes(&self.graph, rule.a_log) as usize / 4)
            .moves(Per::Count, 4 * rule.heads.qkv_width())
            .bind("source", self.result(qkv))
            .bind("b", self.result(b))
            .bind("a", self.result(a))
            .bind("vectors", self.weights(Weights::Vectors(vec![rule.a_log, rule.dt_bias])))
    }
}
