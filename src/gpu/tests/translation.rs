//! Every assembled shader is valid and translates for Vulkan, Metal and DX12. No adapter is involved.

use super::*;
use crate::{
    gpu::{adapter::MatrixUnits, breadcrumbs::Breadcrumbs, peaks, shader::Shader, train::stages::stages},
    graph::Recompute,
};
use naga::{
    back::{hlsl, msl, spv},
    valid::{Capabilities, ModuleInfo, ValidationFlags, Validator},
};
use rayon::prelude::*;
use std::collections::{HashMap, HashSet};

pub fn target(variants: &[Variant], matrix_units: Option<MatrixUnits>, math: Math, tiling: Tiling) -> Target {
    Target {
        variants: variants.iter().copied().collect(),
        matrix_units,
        lanes: Some(32),
        math,
        tiling,
        binding_limit: 1 << 27,
        workgroup_bytes: 32 << 10,
        software: false,
    }
}

/// Those of every kind of step, and of training with Muon.
pub fn shaders_of(graph: &Graph, target: &Target, fuse: bool) -> Vec<Shader> {
    let program = Program::new(graph, &Settings::new(target.math, 512, 32, 512), target.clone(), fuse).unwrap();
    // With only the last layer trained, the first keeps its type.
    let trained = (graph.weights().len() / 2..graph.weights().len()).chain([0]).map(Weight).collect();
    let mut backward = graph.differentiate(&trained, Recompute::Cheap).unwrap();
    backward.use_muon();
    let (_, training) = stages(&backward, &training::train_settings(target.math, 512), target.clone(), fuse).unwrap();
    let training = training.into_iter().flat_map(|stage| stage.launches).map(|(_, launch)| launch);
    program.stages().flatten().chain(training).map(|launch| launch.shader).collect()
}

/// One for each combination of parts. Constants make no difference to translation.
pub fn shaders() -> &'static [Shader] {
    static SHADERS: LazyLock<Vec<Shader>> = LazyLock::new(assemble);
    &SHADERS
}

fn assemble() -> Vec<Shader> {
    let units = |side, scalar_pointers| Some(MatrixUnits { side, lanes: 32, scalar_pointers });
    let targets = [
        (&[][..], None, Math::Exact, false),
        (&[], None, Math::Exact, true),
        (&[Variant::Subgroup, Variant::Dot4, Variant::Dot4Tiled], None, Math::Fast, true),
        (&[Variant::Subgroup, Variant::Coop, Variant::CoopAttention], units(16, false), Math::Fast, true),
        (&[Variant::Coop, Variant::CoopAttention], units(8, true), Math::Fast, true),
    ];
    let mut shaders = HashMap::new();
    for (variants, matrix_units, math, fuse) in targets {
        // These small products split only if a few terms are worth it.
        let target = target(
            variants,
            matrix_units,
            math,
            Tiling { split_terms: if fuse { 16 } else { 0 }, dot4_work: 0, ..Tiling::default() },
        );
        shaders.extend(
            shaders_of(&elementwise::gated_layers(), &target, fuse).into_iter().map(|shader| (shader.parts.clone(), shader)),
        );
        let pooled = transformer(DType::F32, HEADS, None).pooled(crate::graph::Pooling::Mean);
        let program = Program::new(&pooled, &Settings::new(math, 1, 1, 16), target.clone(), fuse).unwrap();
        shaders.extend(program.stages().flatten().map(|launch| (launch.shader.parts.clone(), launch.shader)));
        for dtype in [DType::F32, DType::Q4] {
            let mixture = shaders_of(&experts::mixture(dtype, experts::SIZES, true), &target, fuse);
            shaders.extend(mixture.into_iter().map(|shader| (shader.parts.clone(), shader)));
        }
        for (dtype, pairing) in DType::ALL.into_iter().flat_map(|dtype| [(dtype, None), (dtype, Some(Pairing::HalfSplit))]) {
            let graph = transformer(dtype, if dtype == DType::Q4 { NORMED_HEADS } else { HEADS }, pairing);
            shaders.extend(shaders_of(&graph, &target, fuse).into_iter().map(|shader| (shader.parts.clone(), shader)));
        }
        for dtype in [DType::Mxfp4, DType::Iq4Xs, DType::Fp8] {
            let mut graph = kernels::normed_linear(256, 8, DType::F32);
            let matrix = (0..graph.weights().len()).map(Weight).rfind(|&weight| graph[weight].rows() == 8).unwrap();
            graph.set_weight(matrix, kernels::random_blocks(8, 256, dtype));
            let program = Program::new(&graph, &Settings::new(math, 512, 32, 512), target.clone(), fuse).unwrap();
            shaders.extend(program.stages().flatten().map(|launch| (launch.shader.parts.clone(), launch.shader)));
        }
    }
    let target = target(&[], None, Math::Fast, Tiling::default());
    let (graph, q8) =
        (attention_options::shared_layers(12), Settings { cache: Some(CacheType::Q8), ..Settings::new(Math::Fast, 8, 1, 16) });
    let of_q8 =
        Vec::from_iter(Program::new(&graph, &q8, target.clone(), true).unwrap().stages().flatten().map(|launch| launch.shader));
    shaders.extend(shaders_of(&graph, &target, true).into_iter().chain(of_q8).map(|shader| (shader.parts.clone(), shader)));
    for fuse in [false, true] {
        let hybrid = shaders_of(&recurrent::hybrid(recurrent::ODD_HEADS), &target, fuse);
        shaders.extend(hybrid.into_iter().map(|shader| (shader.parts.clone(), shader)));
    }
    let matrices = [16, 8].map(|side| peaks::matrix_shader(MatrixUnits { side, lanes: 32, scalar_pointers: false }));
    shaders.into_values().chain(peaks::plain_shaders()).chain(matrices).chain([Breadcrumbs::shader()]).collect()
}

pub fn parse(source: &str) -> (naga::Module, ModuleInfo) {
    let module = naga::front::wgsl::parse_str(source).unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));
    let validated = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
    (module, validated.unwrap_or_else(|error| panic!("{}", error.emit_to_string(source))))
}

fn translate(shader: &Shader) {
    let (source, parts) = (shader.source(), shader.parts.iter().map(|part| part.name).collect::<Vec<_>>());
    let (module, info) = parse(&source);
    assert!(shader.assemble().1.len() <= 8, "{parts:?} binds too many buffers");

    let options = spv::Options { lang_version: (1, 6), ..Default::default() };
    spv::write_vec(&module, &info, &options, None).unwrap_or_else(|error| panic!("SPIR-V of {parts:?}: {error}"));
    let options = msl::Options { lang_version: (3, 0), ..Default::default() };
    msl::write_string(&module, &info, &options, &Default::default()).unwrap_or_else(|error| panic!("MSL of {parts:?}: {error}"));
    // wgpu has no cooperative matrices on DX12, so no such shader is assembled there.
    if !source.contains("enable wgpu_cooperative_matrix") {
        let (options, pipeline, mut text) =
            (hlsl::Options { shader_model: hlsl::ShaderModel::V6_0, ..Default::default() }, Default::default(), String::new());
        hlsl::Writer::new(&mut text, &options, &pipeline)
            .write(&module, &info, None)
            .unwrap_or_else(|error| panic!("HLSL of {parts:?}: {error}"));
    }
}

#[test]
fn every_shader_translates_to_spirv_msl_and_hlsl() {
    shaders().par_iter().for_each(translate);
}

/// Lavapipe has neither 16×16 matrices nor more than 32 KiB. These are the least of any GPU, NVIDIA's and AMD's.
#[test]
fn the_largest_matrix_kernels_are_valid_and_fit_in_workgroup_memory() {
    for (lanes, kib, least) in [(64, 32, 16), (32, 48, 44), (64, 64, 52)] {
        let units = Some(MatrixUnits { side: 16, lanes, scalar_pointers: false });
        let tiling = Tiling { large_tiles: 4, ..Tiling::default() };
        let target =
            Target { workgroup_bytes: kib << 10, ..target(&[Variant::Coop, Variant::CoopAttention], units, Math::Fast, tiling) };
        let shaders = shaders_of(&transformer(DType::F32, Heads { query: 4, kv: 1, size: 128 }, None), &target, true);
        let sources = HashSet::<Shader>::from_iter(shaders).into_par_iter().map(|shader| shader.source());
        let bytes = sources
            .filter(|source| source.contains("coopLoad"))
            .map(|source| registers::workgroup_variables(&source).iter().map(|&(_, bytes)| bytes as usize).sum::<usize>());
        let most = bytes.max().unwrap();
        assert!((least << 10..=kib << 10).contains(&most), "{most} bytes in {kib} KiB");
    }
}
