//! Whole graphs: fusion, the buffer plan, split matrices and steps in flight.

use super::*;
use crate::graph::{Lane, Pick, Rule};

const PAGES: [u32; 5] = [2, 0, 4, 3, 1];

fn picking(mut step: Step) -> Step {
    step.picks = step.spans.iter().map(|span| Pick { row: span.rows.end - 1, rule: Rule::GREEDY }).collect();
    step
}

pub fn prefill_and_decode() -> [Step; 2] {
    [step_of(&[(0, 67, &PAGES)], VOCAB), step_of(&[(67, 1, &PAGES)], VOCAB)].map(picking)
}

#[test]
fn fused_layers_agree() {
    // A fused layer keeps no q or k to start attention from, and the tolerance is that of one op's rounding to f16.
    let apart = |setup: Setup| match setup.variants.contains(&Variant::Coop) {
        true => [Variant::Coop, Variant::CoopAttention].map(|only| Setup::new(Math::Fast, &[Variant::Subgroup, only])).into(),
        false => vec![setup],
    };
    for setup in Setup::all().into_iter().flat_map(apart) {
        for (dtype, pairing) in [(DType::Q8, Some(Pairing::HalfSplit)), (DType::Bf16, None)] {
            assert_agrees(&setup, &transformer(dtype, HEADS, pairing), &prefill_and_decode());
        }
    }
}

#[test]
fn unfused_layers_agree() {
    let setup = Setup { fuse: false, ..Setup::baseline() };
    for pairing in [None, Some(Pairing::HalfSplit), Some(Pairing::Interleaved)] {
        assert_agrees(&setup, &transformer(DType::F32, HEADS, pairing), &prefill_and_decode());
    }
}

#[test]
fn normed_heads_and_mixed_types_fuse_too() {
    let mut graph = transformer(DType::Q8, NORMED_HEADS, Some(Pairing::HalfSplit));
    let settings = Settings::new(Math::Exact, 1, 1, 16);
    let layer_dispatches = |graph: &Graph| {
        let mut gpu = Setup::exact().load(graph, &settings);
        run(&mut gpu, &picking(step_of(&[(0, 1, &[0])], VOCAB)));
        gpu.stats().layer_dispatches
    };
    assert_eq!(layer_dispatches(&graph), 6);

    let of_layer = |node: &&crate::graph::Node| node.layer == Some(0) && node.op.name() == "linear";
    let weights: Vec<_> = graph.nodes().iter().filter(of_layer).map(|node| node.op.weights()[0]).collect();
    graph.set_weight(weights[2], graph[weights[2]].convert(DType::F16));
    assert_eq!(layer_dispatches(&graph), 7, "the values have their own type");
    graph.set_weight(weights[4], graph[weights[4]].convert(DType::Q4));
    for fuse in [true, false] {
        assert_agrees(&Setup { fuse, ..Setup::exact() }, &graph, &prefill_and_decode());
    }
}

#[test]
fn kernels_agree_with_wgpu_s_run_time_checks_on() {
    for setup in Setup::all().into_iter().skip(1) {
        let graph = transformer(DType::Q8, HEADS, Some(Pairing::Interleaved));
        assert_agrees(&Setup { checked: true, ..setup }, &graph, &prefill_and_decode());
    }
}

#[test]
fn matrices_past_the_binding_limit_are_split() {
    let mut b = Builder::default();
    let table = b.weight(VOCAB, 540, 1.0, DType::F32);
    let x = b.g.embed(table, Lookup::Token);
    let [gate, up] = [(); 2].map(|()| b.linear(x, 540, DType::Q8, true));
    let x = b.g.gated_silu(gate, up);
    b.g.linear(x, table, None);
    let steps = [1, 67].map(|rows| step_of(&[(0, rows, &PAGES)], VOCAB));
    assert_agrees(&Setup { binding_limit: Some(300_000), ..Setup::all().pop().unwrap() }, &b.g, &steps);
}

#[test]
fn chunks_of_any_size_give_the_same_logits_from_shared_buffers() {
    let graph = transformer(DType::F32, HEADS, Some(Pairing::HalfSplit));
    let settings = Settings::new(Math::Exact, 67, 1, 80);
    let logits = |backend: &mut dyn Backend, chunk: usize| {
        for position in (0..67).step_by(chunk) {
            run(backend, &picking(step_of(&[(position, chunk.min(67 - position), &PAGES)], VOCAB)));
        }
        backend.read(graph.logits()).unwrap().unwrap()
    };
    let expected = logits(&mut crate::cpu::Cpu::new(&graph, &settings).unwrap(), 67);
    let mut gpu = Setup::exact().load(&graph, &settings);
    for chunk in [1, 7, 67] {
        let error = crate::verify::largest_error(&logits(&mut gpu, chunk), &expected, VOCAB);
        assert!(error < 1e-4, "chunks of {chunk} are off by {error}");
    }
}

#[test]
fn steps_in_flight_feed_each_other_with_five_dispatches_a_layer_and_no_allocation() {
    for pairing in [None, Some(Pairing::HalfSplit)] {
        let graph = transformer(DType::Q8, HEADS, pairing);
        let (settings, pages) = (Settings::new(Math::Exact, 255, 1, 272), (0..17).collect::<Vec<_>>());
        let mut steps = vec![picking(step_of(&[(0, 255, &pages)], VOCAB))];
        for position in 255..258 {
            let mut step = Step::default();
            step.push([Token::Picked], position, &pages);
            steps.push(picking(step));
        }
        let mut cpu = crate::cpu::Cpu::new(&graph, &settings).unwrap();
        let expected: Vec<_> = steps.iter().map(|step| run(&mut cpu, step)[0]).collect();

        let mut gpu = Setup::exact().load(&graph, &settings);
        run(&mut gpu, &steps[0]);
        let allocations = gpu.stats().allocations;
        let dispatches: Vec<_> =
            steps[1..].iter().map(|step| gpu.submit(step).map(|()| gpu.stats().layer_dispatches).unwrap()).collect();
        assert_eq!((dispatches, gpu.stats().allocations), (vec![5, 6, 6], allocations), "the sixth merges split keys");
        for expected in &expected[1..] {
            let mut choices = Vec::new();
            gpu.collect(&mut choices).unwrap();
            assert!(choices[0].token == expected.token && (choices[0].logprob - expected.logprob).abs() < 1e-3);
        }
    }
}

#[test]
fn a_step_with_more_dispatches_than_a_query_set_holds_is_profiled() {
    let (mut b, ops) = (Builder::default(), wgpu::QUERY_SET_MAX_QUERIES as usize / 2);
    let mut x = b.embed(VOCAB, 4, 1.0);
    for _ in 0..ops {
        x = b.g.gelu(x);
    }
    let mut gpu = Setup::baseline().load(&b.g, &Settings { profile: true, ..Settings::new(Math::Exact, 1, 1, 16) });
    run(&mut gpu, &step_of(&[(0, 1, &[0])], VOCAB));
    let timed = Vec::from_iter(gpu.take_timings().into_iter().filter(|timing| timing.lane == Lane::Device));
    assert_eq!((timed.len(), &*timed[ops].name), (ops + 1, "sample draw"), "the first GELU joins the embedding");
}
