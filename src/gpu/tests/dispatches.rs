//! The dispatches that real shapes take on a large GPU. No adapter is involved.

use super::{
    training::{backward, train_settings},
    *,
};
use crate::{
    Model, Options,
    gpu::{
        adapter::MatrixUnits,
        program::{Shape, Staged},
        train::stages::stages,
    },
    testing::fixture,
};

fn large_gpu() -> Target {
    let units = MatrixUnits { side: 16, lanes: 32, scalar_pointers: false };
    Target {
        binding_limit: 1 << 31,
        workgroup_bytes: 48 << 10,
        ..translation::target(&Variant::ALL, Some(units), Math::Fast, Tiling::default())
    }
}

fn open(shape: &str, weights: Option<DType>) -> Graph {
    Model::open(&format!("shape:{shape}"), &Options { weights, ..Options::default() }).unwrap().graph
}

fn of_second_layer(launches: impl IntoIterator<Item = Staged>) -> Vec<String> {
    launches.into_iter().filter(|(layer, _)| *layer == Some(1)).map(|(_, launch)| launch.name).collect()
}

/// These are the tiny models, whose layers have the ops of the real ones.
#[test]
fn a_decoding_layer_of_the_newer_families_takes_few_dispatches() {
    let hybrids = [("hf-lfm2", 0, 5), ("hf-lfm3", 1, 7), ("hf-lfm3", 2, 5), ("hf-qwen35", 0, 7), ("hf-qwen35", 3, 7)];
    let mixtures = [("hf-gpt-oss", 1, 7), ("hf-qwen3-moe", 1, 8)];
    for (name, layer, most) in hybrids.into_iter().chain(mixtures).chain([("hf-gemma3", 1, 6), ("hf-gemma4", 4, 8)]) {
        let graph = Model::open(fixture(name).to_str().unwrap(), &Options::default()).unwrap().graph;
        let program = Program::new(&graph, &Settings::new(Math::Fast, 1, 1, 16), large_gpu(), true).unwrap();
        let launches = program.launches(Shape::DECODE).into_iter().filter(|(of, _)| *of == Some(layer));
        let mut names = Vec::from_iter(launches.map(|(_, launch)| launch.name));
        // Only one of attention's kernels has work in a short context.
        names.dedup_by(|a, b| a.starts_with("attention") && b.starts_with("attention"));
        assert!((5..=most).contains(&names.len()), "layer {layer} of {name}: {names:#?}");
    }
}

#[test]
fn a_prefill_layer_prepares_and_merges_in_four_dispatches() {
    let settings = Settings::new(Math::Fast, 512, 1, 512);
    let program = Program::new(&open("llama3.2-1b", Some(DType::Q8)), &settings, large_gpu(), true).unwrap();
    let names = of_second_layer(program.launches(Shape::of(&step_of(&[(0, 512, &kernels::pages(32))], VOCAB))));
    assert_eq!(names.iter().filter(|name| name.starts_with("merge") || name.starts_with("prepare")).count(), 4, "{names:#?}");
}

#[test]
fn a_training_layer_takes_about_thirty_dispatches() {
    for (shape, rows, most) in [("gpt2-124m", 4 * 64, 29), ("gpt2-124m", 16 * 1024, 30), ("smollm2-135m", 4 * 512, 30)] {
        let (_, stages) = stages(&backward(&open(shape, None)), &train_settings(Math::Fast, rows), large_gpu(), true).unwrap();
        let names = of_second_layer(stages.into_iter().flat_map(|stage| stage.launches));
        assert!(names.len() <= most, "{shape}: {names:#?}");
    }
}
