//! What a device limits: bindings, features, memory, and the time of one submission.

use super::*;
use crate::graph::{PerPool, Pool};
use crate::{
    Model,
    gpu::{
        buffer::Buffer,
        memory::Sizes,
        program::{Shape, bind},
        runner::Runner,
        table::Table,
    },
    graph::{PAGE, Pick, Rule},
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
    assert_refused(
        Gpu::new(&setup.device(), &setup.variants, &graph, &settings),
        &["needs", "KiB", "`Options::weights = q8`", "`Options::memory`"],
    );
}

#[test]
fn a_long_step_is_submitted_in_slices_and_each_must_run() {
    let (setup, graph) = (Setup::baseline(), transformer(DType::F32, HEADS, None));
    let sizes = Sizes { table: 1024, outcome: 256, slots: PerPool::from_fn(|_| 16) };
    let program = Program::new(&graph, &Settings::new(Math::Exact, 1, 1, 16), setup.target(), true).unwrap();
    let load = || {
        let device = setup.device();
        let runner = Runner::load(&device, &graph, &program.buffer_plan(true), sizes, &[], false).unwrap();
        let plan = bind(&device, &runner.memory, program.launches(Shape::DECODE)).unwrap();
        (device, runner, plan)
    };
    let ((device, mut runner, plan), mut table) = (load(), Table::default());
    let ticket = || device.submit(device.encoder()).unwrap();
    // The runner is only told of the pairs, which lavapipe would take minutes over.
    let submissions = [1, 1 << 26].map(|pairs| {
        table.write(&step_of(&[(0, 1, &[0])], VOCAB), 32);
        let before = ticket();
        runner.submit(&plan, &table.words, &|count| table.count(count), pairs, 4).unwrap();
        runner.collect(|_| ()).unwrap();
        // Mapping the step's two buffers takes tickets too.
        (ticket() - before - 3, runner.breadcrumbs.expected)
    });
    assert_eq!(submissions, [(1, 0), (3, 2)], "one for each layer and one for sampling, with breadcrumbs in all but the last");

    for skipped in 0..3 {
        let (device, mut runner, plan) = load();
        device.faults.lock().unwrap().skip_after = Some(skipped);
        runner.submit(&plan, &table.words, &|count| table.count(count), 1 << 26, 4).unwrap();
        assert_refused(runner.collect(|_| ()), &["did not run to its end"]);
    }
}

#[test]
fn a_cache_that_cannot_grow_keeps_its_contents_and_takes_what_room_there_is() {
    let (setup, graph) = (Setup::baseline(), transformer(DType::F32, HEADS, Some(Pairing::HalfSplit)));
    let device = setup.device();
    let [mut gpu, mut roomy] = [(); 2].map(|()| setup.load_on(&device, &graph, &Settings::new(Math::Exact, 1, 1, 4096)));
    // Each step reads the keys of all those before it.
    let mut positions = 0..;
    let mut assert_same_logits = |gpu: &mut Gpu| {
        let mut step = step_of(&[(positions.next().unwrap(), 1, &[63])], VOCAB);
        step.picks.push(Pick { row: 0, rule: Rule::GREEDY });
        assert_eq!(run(gpu, &step), run(&mut roomy, &step));
    };
    assert_same_logits(&mut gpu);
    let (held, page_bytes) = (gpu.stats().bytes, (PAGE * 2 * HEADS.kv * HEADS.size.next_multiple_of(4) * 4) as u64);

    device.faults.lock().unwrap().largest_buffer = Some(page_bytes);
    assert_eq!((gpu.reserve(Pool::Pages, 65).unwrap(), gpu.stats().bytes), (64, held));
    assert_same_logits(&mut gpu);
    assert_refused(gpu.submit(&step_of(&[(0, 1, &[64])], VOCAB)), &["no room"]);

    device.faults.lock().unwrap().largest_buffer = Some(100 * page_bytes);
    assert!((66..=100).contains(&gpu.reserve(Pool::Pages, 65).unwrap()));
    assert_same_logits(&mut gpu);

    device.faults.lock().unwrap().largest_buffer = None;
    assert_eq!(gpu.reserve(Pool::Pages, 1000).unwrap(), 256);
    assert_same_logits(&mut gpu);
}
