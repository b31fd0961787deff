//! The GPU against the CPU, which shares no kernel logic with it. The tests need only their binary and an adapter.

mod attention;
mod attention_options;
mod checks;
mod compilers;
mod dispatches;
mod elementwise;
mod emulation;
mod experts;
mod failures;
mod imports;
mod kernels;
mod limits;
mod lora;
mod matrix_units;
mod models;
mod recurrent;
mod registers;
mod sampling;
mod training;
mod translation;
mod update;

use super::{
    Adapter, Device, Gpu, Tiling, Variant, Variants, adapter::MatrixUnits, kernels::Target, pipeline::Pipelines,
    program::Program, shader::PARTS,
};
use crate::{
    graph::{
        Activation, Backend, CacheType, Choice, Graph, Heads, Lookup, Math, Pairing, Rope, Settings, Step, Token, Value, Weight,
    },
    tensor::{DType, Tensor},
};
use std::sync::{Arc, LazyLock};

static ADAPTER: LazyLock<Adapter> =
    LazyLock::new(|| Adapter::list().into_iter().next().expect("the GPU tests need an adapter; scripts/test installs lavapipe"));

/// How a graph is put on the GPU.
#[derive(Clone, Debug)]
struct Setup {
    variants: Variants,
    math: Math,
    cache: Option<CacheType>,
    fuse: bool,
    checked: bool,
    /// Kernels may rely on the width of subgroups, where the adapter has only one.
    full_lanes: bool,
    /// Loads matrices as on Metal, if they have Metal's size. NVIDIA's driver gets this wrong at 16×16.
    scalar_pointers: bool,
    /// Emulates 16×16 matrices on subgroups of this many lanes.
    emulated: Option<usize>,
    binding_limit: Option<u64>,
    tiling: Tiling,
    planted: Option<(&'static str, &'static str)>,
}

impl Setup {
    fn new(math: Math, variants: &[Variant]) -> Self {
        Self {
            variants: variants.iter().copied().collect(),
            math,
            cache: None,
            fuse: true,
            checked: false,
            full_lanes: true,
            scalar_pointers: false,
            emulated: None,
            binding_limit: None,
            tiling: Tiling { dot4_work: 0, ..Tiling::default() },
            planted: None,
        }
    }

    fn baseline() -> Self {
        Self::new(Math::Exact, &[])
    }

    /// Exact math, on subgroups if the adapter has them.
    fn exact() -> Self {
        Self::new(Math::Exact, &Vec::from_iter(ADAPTER.variants().into_iter().filter(|variant| !variant.rounds())))
    }

    /// Opening it fails on an adapter with no matrix units.
    fn coop() -> Self {
        Self::new(Math::Fast, &[Variant::Subgroup, Variant::Coop, Variant::CoopAttention])
    }

    /// The baseline, and each variant that the adapter has. `matrix_units.rs` has the tests that insist on those.
    ///
    /// With `SHADELM_TEST_SUBGROUP=width`, the adapter must have that width, and at 8 matrices too, so that nothing goes
    /// untested by accident. Then only the fastest setup runs, since that lavapipe takes seconds to compile each kernel.
    fn all() -> Vec<Self> {
        let (dot4, coop) = (Self::new(Math::Fast, &[Variant::Subgroup, Variant::Dot4, Variant::Dot4Tiled]), Self::coop());
        if let Ok(width) = std::env::var("SHADELM_TEST_SUBGROUP").map(|width| width.parse().unwrap()) {
            assert_eq!((ADAPTER.subgroup_widths(), ADAPTER.variants().contains(&Variant::Coop)), ((width, width), width == 8));
            return vec![if width == 8 { coop } else { dot4 }];
        }
        let setups = [Self::baseline(), dot4, coop];
        setups.into_iter().filter(|setup| setup.variants.is_subset(&ADAPTER.variants())).collect()
    }

    fn tolerance(&self) -> f32 {
        match (self.cache, self.math) {
            (Some(CacheType::Q8), _) => 3e-2,
            (None | Some(CacheType::F32), Math::Exact) => 2e-5,
            _ => 3e-3,
        }
    }

    fn device(&self) -> Device {
        let mut device = Device::open(&ADAPTER, &self.variants).unwrap();
        let mut pipelines = Pipelines::default();
        let Self { planted, emulated, .. } = *self;
        if let Some((right, _)) = planted {
            assert!(PARTS.iter().any(|part| part.source.contains(right)), "no shader has `{right}` to plant a fault in");
        }
        pipelines.checked = self.checked;
        pipelines.rewrite = Some(Box::new(move |source| {
            let source = planted.iter().fold(source, |source, (right, wrong)| source.replace(right, wrong));
            emulated.iter().fold(source, |source, &lanes| emulation::emulate_matrices(&source, lanes))
        }));
        device.pipelines = Arc::new(pipelines);
        device
    }

    fn target(&self) -> Target {
        let mut target = Target::new(&ADAPTER, &self.variants, self.math);
        if let Some(lanes) = self.emulated {
            target.matrix_units = Some(MatrixUnits { side: 16, lanes, scalar_pointers: false });
        }
        // Lavapipe's own shapes are covered by the command line's tests.
        Target {
            binding_limit: self.binding_limit.unwrap_or(target.binding_limit),
            tiling: self.tiling,
            matrix_units: target.matrix_units.map(|units| MatrixUnits {
                scalar_pointers: units.scalar_pointers || (self.scalar_pointers && units.side == 8),
                ..units
            }),
            lanes: target.lanes.filter(|_| self.full_lanes),
            software: false,
            ..target
        }
    }

    fn load_on(&self, device: &Device, graph: &Graph, settings: &Settings) -> Gpu {
        Gpu::load(device, Program::new(graph, settings, self.target(), self.fuse).unwrap(), settings).unwrap()
    }

    fn load(&self, graph: &Graph, settings: &Settings) -> Gpu {
        self.load_on(&self.device(), graph, settings)
    }
}

fn run(backend: &mut dyn Backend, step: &Step) -> Vec<Choice> {
    let mut choices = Vec::new();
    backend.submit(step).unwrap();
    backend.collect(&mut choices).unwrap();
    choices
}

/// Spans of (first position, rows, pages), with seeded tokens below `vocab`.
fn step_of(spans: &[(usize, usize, &[u32])], vocab: usize) -> Step {
    let mut step = Step::default();
    for &(position, rows, pages) in spans {
        let token = |at: usize| Token::Id(fastrand::Rng::with_seed((at as u64) << 16 | u64::from(pages[0])).u32(..vocab as u32));
        step.push((position..position + rows).map(token), position, pages);
    }
    step
}

/// Adds seeded weights to a graph.
#[derive(Default)]
struct Builder {
    g: Graph,
}

impl Builder {
    fn weight(&mut self, rows: usize, cols: usize, spread: f32, dtype: DType) -> Weight {
        let seed = self.g.weights().len() as u64;
        self.g.weight(format!("random {seed}"), Tensor::random(rows, cols, -spread..spread, seed).convert(dtype))
    }

    fn embed(&mut self, vocab: usize, width: usize, spread: f32) -> Value {
        let table = self.weight(vocab, width, spread, DType::F32);
        self.g.embed(table, Lookup::Token)
    }

    fn linear(&mut self, x: Value, width: usize, dtype: DType, bias: bool) -> Value {
        let cols = self.g[x].width;
        let weight = self.weight(width, cols, (3.0 / cols as f32).sqrt(), dtype);
        let bias = bias.then(|| self.weight(1, width, 0.5, DType::F32));
        self.g.linear(x, weight, bias)
    }

    fn norm(&mut self, x: Value, layer_norm: bool) -> Value {
        let bias = self.weight(1, self.g[x].width, 0.5, DType::F32);
        let gain = self.g.weight("gain", Tensor::random(1, self.g[x].width, 0.25..1.25, bias.0 as u64 + 1));
        if layer_norm { self.g.layer_norm(x, gain, bias, 1e-3) } else { self.g.rms_norm(x, gain, 1e-3) }
    }
}

/// Two layers with every op, at widths that are no multiple of a quad, a chunk or a tile. With no RoPE it is GPT-2's kind.
/// With RoPE and heads of whole quads, those are normed, and the feed-forward width is whole quads, which training joins.
fn transformer(dtype: DType, heads: Heads, pairing: Option<Pairing>) -> Graph {
    let (width, ffn, gpt2) = (45, if heads.size.is_multiple_of(4) { 76 } else { 77 }, pairing.is_none());
    let mut b = Builder::default();
    let table = b.weight(VOCAB, width, 1.0, dtype);
    let mut x = b.g.embed(table, Lookup::Token);
    if gpt2 {
        let positions = b.weight(400, width, 1.0, DType::F32);
        let position = b.g.embed(positions, Lookup::Position);
        x = b.g.add(x, position);
    }
    let frequencies: Arc<[f32]> = (0..heads.size / 2).map(|pair| 0.7f32.powi(pair as i32)).collect();
    for layer in 0..2 {
        b.g.set_layer(Some(layer));
        let h = b.norm(x, gpt2);
        let [mut q, mut k, v] = [heads.query, heads.kv, heads.kv].map(|count| b.linear(h, count * heads.size, dtype, gpt2));
        if let Some(pairing) = pairing {
            if heads.size.is_multiple_of(4) {
                [q, k] = [q, k].map(|x| {
                    let gain = b.weight(1, heads.size, 1.5, DType::F32);
                    b.g.rms_norm(x, gain, 1e-2)
                });
            }
            [q, k] = [q, k].map(|x| b.g.rope(x, &Rope { frequencies: frequencies.clone(), pairing }));
        }
        let mixed = b.g.attention(q, k, v, heads);
        let update = b.linear(mixed, width, dtype, gpt2);
        x = b.g.add(x, update);

        let h = b.norm(x, gpt2);
        let first = b.linear(h, ffn, dtype, gpt2);
        let hidden = if gpt2 {
            b.g.gelu(first)
        } else {
            let up = b.linear(h, ffn, dtype, false);
            b.g.gated_silu(first, up)
        };
        let update = b.linear(hidden, width, dtype, gpt2);
        x = b.g.add(x, update);
    }
    b.g.set_layer(None);
    let x = b.g.select_rows(x);
    let x = b.norm(x, gpt2);
    b.g.linear(x, table, None);
    b.g
}

const NORMED_HEADS: Heads = Heads { query: 4, kv: 2, size: 12 };
const VOCAB: usize = 203;
const HEADS: Heads = Heads { query: 6, kv: 2, size: 6 };

/// Runs `steps` on both back ends, and compares every value that the GPU keeps, each from the same inputs.
#[track_caller]
fn assert_agrees(setup: &Setup, graph: &Graph, steps: &[Step]) {
    let most = |count: fn(&Step) -> usize| steps.iter().map(count).max().unwrap();
    let settings = Settings::new(
        setup.math,
        most(|step| step.tokens.len()),
        most(|step| step.picks.len()),
        most(|step| step.slots_needed(crate::graph::Pool::Pages)),
    );
    let mut gpu = setup.load(graph, &Settings { keep_values: true, cache: setup.cache, ..settings });
    let mut cpu = crate::cpu::Cpu::new(graph, &Settings { math: Math::Exact, ..settings }).unwrap();
    for step in steps {
        run(&mut gpu, step);
        let mut compared = 0;
        let mut compare = |value: Value, expected: &mut [f32]| {
            if let Some(found) = gpu.read(value)? {
                let (node, rows) = (&graph[value], step.tokens.len());
                let error = crate::verify::largest_error(&found, expected, node.width);
                assert!(
                    error <= setup.tolerance(),
                    "{:?} of width {} is off by {error} with {rows} rows and {setup:?}",
                    node.op,
                    node.width
                );
                expected.copy_from_slice(&found);
                compared += 1;
            }
            Ok(())
        };
        cpu.run_with(step, &mut compare).unwrap();
        assert!(compared >= if setup.fuse { 2 } else { graph.nodes().len() });
    }
}
