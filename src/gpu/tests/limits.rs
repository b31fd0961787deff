//! What a device limits: bindings, features, memory, and the time of one submission.

use super::*;
use crate::{
    Model,
    gpu::{
        buffer::Buffer,
        memory::Sizes,
        program::{Shape, bind},
        runner::Runner,
        table::Table,
    },
    testing::assert_refused,
};

/// Every test of the baseline runs on such a device. `translation.rs` holds each shader to 8 buffers.
#[test]
fn the_baseline_opens_with_no_optional_feature() {
    let features = Setup::baseline().device().raw.features();
    assert_eq!(features - wgpu::Features::TIMESTAMP_QUERY, wgpu::Features::CORE_FEATURES_AND_LIMITS);
}

#[test]
fn a_large_vocabulary_is_planned_in_bindings_of_128_mib() {
    let (graph, limit) = (Model::open("shape:llama3.2-1b", &Default::default()).unwrap().graph, 128 << 20);
    let target = Setup { binding_limit: Some(limit), ..Setup::baseline() }.target();
    let plan = Program::new(&graph, &Settings::new(Math::Exact, 512, 512, 512), target, true).unwrap().buffer_plan(true);
    let weights =
        plan.buffers.iter().filter_map(|buffer| if let Buffer::Weights(weights) = buffer { Some(weights) } else { None });
    let largest = weights.map(|weights| weights.bytes(&graph)).chain(plan.blocks.iter().copied()).max().unwrap();
    assert!((limit / 2..=limit).contains(&largest), "{largest}");
}

#[test]
fn a_model_past_the_budget_is_refused_with_its_size_and_the_flags() {
    let (setup, graph) = (Setup::baseline(), transformer(DType::F32, HEADS, None));
    let settings = Settings { memory: Some(1000), ..Settings::new(Math::Exact, 1, 1, 16) };
    assert_refused(Gpu::new(&setup.device(), &setup.variants, &graph, &settings), &["needs", "KiB", "--weights q8", "--memory"]);
}

#[test]
fn a_step_is_submitted_in_slices_as_attention_grows() {
    let (setup, graph) = (Setup::baseline(), transformer(DType::F32, HEADS, None));
    let (device, sizes) = (setup.device(), Sizes { table: 1024, outcome: 256, cells: 16 });
    let program = Program::new(&graph, &Settings::new(Math::Exact, 1, 1, 16), setup.target(), true).unwrap();
    let mut runner = Runner::load(&device, &graph, &program.buffer_plan(true), sizes, &[], false).unwrap();
    let (plan, mut table) = (bind(&device, &runner.memory, program.launches(Shape::DECODE)).unwrap(), Table::default());
    let ticket = || device.submit(device.encoder()).unwrap();
    // The runner is only told of the pairs, which lavapipe would take minutes over.
    let submissions = [1, 1 << 26].map(|pairs| {
        table.write(&step_of(&[(0, 1, &[0])], VOCAB), None);
        let before = ticket();
        runner.submit(&plan, &table.words, &|count| table.count(count), pairs, 4).unwrap();
        runner.collect(|_| ()).unwrap();
        // Mapping the step's two buffers takes tickets too.
        ticket() - before - 3
    });
    assert_eq!(submissions, [1, 3], "one for each layer, and one for sampling");
}
