//! The kernels of real models, through the compilers of GPUs that are not here. Scripts install those and run these tests.

#[cfg(target_os = "linux")]
mod radv;

use super::{translation::target, *};
use crate::{
    Model,
    gpu::{adapter::MatrixUnits, program::Shape, shader::Shader, train::stages::stages},
    graph::{DeltaHeads, LowRank, Op, Pick, Recompute, Rule},
};
use std::collections::HashSet;

const MODELS: [&str; 3] = ["smollm2-135m", "llama3.2-1b", "llama2-7b"];
const DTYPES: [DType; 4] = [DType::Q8, DType::Q4, DType::Q4K, DType::F16];
const ROWS: [usize; 4] = [1, 4, 32, 512];
const TRAINED: [&str; 3] = ["gpt2-124m", "llama3.2-1b", "llama2-7b"];
/// One layer's experts, as Qwen3-30B-A3B and gpt-oss-20b have them.
const MIXTURES: [(&str, DType, [usize; 4]); 2] =
    [("qwen3-experts", DType::Q4K, [2048, 768, 128, 8]), ("gpt-oss-experts", DType::Mxfp4, [2880, 2880, 32, 4])];

struct Kernel {
    /// Such as `llama2-7b q4 rows=512 units=16x16 lanes=32: coop q4 4096x4096`.
    label: String,
    shader: Shader,
}

/// The distinct kernels of every model on one kind of GPU. `SHADELM_TEST_KERNELS` has words that their labels must contain.
fn kernels(matrix_units: Option<MatrixUnits>, lanes: usize) -> Vec<Kernel> {
    let target = Target {
        lanes: None,
        binding_limit: i32::MAX as u64,
        workgroup_bytes: 64 << 10,
        ..target(&Variant::ALL, matrix_units, Math::Fast, Tiling::default())
    };
    let gpu = format!("units={} lanes={lanes}", if matrix_units.is_some() { "16x16" } else { "none" });
    let words = std::env::var("SHADELM_TEST_KERNELS").unwrap_or_default();
    let open = |name: &str| match MIXTURES.iter().find(|mixture| mixture.0 == name) {
        Some(&(_, dtype, sizes)) => experts::mixture(dtype, sizes, dtype == DType::Mxfp4),
        None => Model::open(&format!("shape:{name}"), &Default::default()).unwrap().graph,
    };
    let (mut kernels, mut seen) = (Vec::new(), HashSet::new());
    let mut add = |work: String, launches: Vec<crate::gpu::program::Staged>| {
        for (_, launch) in launches {
            let label = format!("{work} {gpu}: {}", launch.name.replace('×', "x"));
            if words.split_whitespace().all(|word| label.contains(word)) && seen.insert(launch.shader.clone()) {
                kernels.push(Kernel { label, shader: launch.shader });
            }
        }
    };
    let mixtures = MIXTURES.into_iter().flat_map(|(name, dtype, _)| [(name, dtype), (name, DType::Bf16)]);
    for (name, dtype) in MODELS.into_iter().flat_map(|name| DTYPES.map(|dtype| (name, dtype))).chain(mixtures) {
        let mut graph = open(name);
        graph.convert_matrices(dtype);
        let program = Program::new(&graph, &Settings::new(Math::Fast, 512, 32, 512), target.clone(), true).unwrap();
        for rows in ROWS {
            // Up to a batch, each row is a sequence that decodes.
            let picks = vec![Pick { row: 0, rule: Rule::GREEDY }; if rows <= 32 { rows } else { 1 }];
            let step = Step { tokens: vec![Token::Id(0); rows], picks, ..Step::default() };
            add(format!("{name} {dtype} rows={rows}"), program.launches(Shape::of(&step)));
        }
    }
    for name in TRAINED.into_iter().chain(MIXTURES.map(|(name, ..)| name)) {
        for (method, model) in [("full", open(name)), ("lora", with_lora(&open(name)))] {
            let graph = model.differentiate(&model.trainable(), Recompute::Cheap).unwrap();
            let (_, stages) = stages(&graph, &training::train_settings(Math::Fast, 4096), target.clone(), true).unwrap();
            add(format!("{name} train {method}"), stages.into_iter().flat_map(|stage| stage.launches).collect());
        }
    }
    let hybrid = recurrent::hybrid(DeltaHeads { key: 16, value: 32, key_size: 128, value_size: 128, tiled: false });
    let program = Program::new(&hybrid, &Settings::new(Math::Fast, 512, 1, 512), target.clone(), true).unwrap();
    let (_, stages) = stages(&training::backward(&hybrid), &training::train_settings(Math::Fast, 4096), target, true).unwrap();
    let launches =
        program.stages().flatten().map(|launch| (None, launch)).chain(stages.into_iter().flat_map(|stage| stage.launches));
    let is_recurrent = |shader: &Shader| shader.parts.iter().any(|part| part.name.starts_with("recurrent/"));
    add("recurrent".into(), launches.filter(|(_, launch)| is_recurrent(&launch.shader)).collect());
    kernels
}

/// Rank 16, on every matrix of the layers.
fn with_lora(model: &Graph) -> Graph {
    let mut changes = std::collections::BTreeMap::<String, LowRank>::new();
    for node in model.nodes().iter().filter(|node| node.layer.is_some()) {
        let Op::Linear { weight, .. } = node.op else { continue };
        // The parts of a fused matrix share its name.
        let name = &model.weights()[weight.0].name;
        let rows = node.width + changes.get(name).map_or(0, |change| change.b.rows());
        let (a, b) = (Tensor::constant(16, model[weight].cols(), 0.0), Tensor::constant(rows, 16, 0.0));
        changes.insert(name.clone(), LowRank { a, b });
    }
    model.with_low_rank(&changes, 1.0)
}
