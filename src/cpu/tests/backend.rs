//! The contract of [`Backend`], on a small model that has every op.

use super::*;
use crate::{
    cpu::pool::Pool,
    graph::{Draw, Heads, Pairing, Pick, Rope, Rule, Sampling},
    tensor::DType,
};
use std::panic::{AssertUnwindSafe, catch_unwind};

pub const VOCABULARY: u32 = 701;
const GREEDY: Rule = Rule::Sample(Draw { sampling: Sampling::GREEDY, uniform: 0.0 });

pub fn model(dtype: DType) -> Graph {
    fn matrix(g: &mut Graph, rows: usize, cols: usize) -> Weight {
        g.weight("weight", Tensor::random(rows, cols, -0.3..0.3, g.weights().len() as u64))
    }
    fn linear(g: &mut Graph, x: Value, width: usize) -> Value {
        let (weight, bias) = (matrix(g, width, g[x].width), matrix(g, 1, width));
        g.linear(x, weight, Some(bias))
    }
    let (mut graph, width, heads) = (Graph::default(), 70, Heads { query: 6, kv: 2, size: 12 });
    let rope = Rope { frequencies: (0..6).map(|pair| 0.3f32.powi(pair)).collect(), pairing: Pairing::HalfSplit };
    let g = &mut graph;
    let (table, positions) = (matrix(g, VOCABULARY as usize, width), matrix(g, 100, width));
    let (gain, bias) = (weight(g, width, &vec![1.0; width]), matrix(g, 1, width));
    let (tokens, positions) = (g.embed(table, Lookup::Token), g.embed(positions, Lookup::Position));
    let mut x = g.add(tokens, positions);
    for layer in 0..2 {
        g.set_layer(Some(layer));
        let h = g.layer_norm(x, gain, bias, 1e-5);
        let [q, k, v] = [heads.query, heads.kv, heads.kv].map(|count| linear(g, h, count * heads.size));
        let (q, k) = (g.rope(q, &rope), g.rope(k, &rope));
        let mixed = g.attention(q, k, v, heads);
        let update = linear(g, mixed, width);
        x = g.add(x, update);
        let h = g.rms_norm(x, gain, 1e-5);
        let (gate, up) = (linear(g, h, 150), linear(g, h, 150));
        let gated = g.gated_silu(gate, up);
        let gated = g.gelu(gated);
        let update = linear(g, gated, width);
        x = g.add(x, update);
    }
    g.set_layer(None);
    let x = g.select_rows(x);
    let x = g.rms_norm(x, gain, 1e-5);
    g.linear(x, table, None);
    graph.convert_matrices(dtype);
    graph
}

/// A step that picks from every row.
fn picking(tokens: &[Token], position: usize) -> Step {
    let mut step = Step::default();
    let rows = step.push(tokens.iter().copied(), position, &[5, 0, 9, 2, 7, 1, 3]);
    step.picks.extend(rows.map(|row| Pick { row, rule: GREEDY }));
    step
}

fn prompt(length: u32) -> Vec<Token> {
    (0..length).map(|at| Token::Id(at * 97 % VOCABULARY)).collect()
}

fn logits_in_chunks(cpu: &mut Cpu, graph: &Graph, chunk: usize) -> Vec<f32> {
    prompt(75).chunks(chunk).enumerate().flat_map(|(at, tokens)| run(cpu, graph, &picking(tokens, at * chunk)).0).collect()
}

#[test]
fn chunks_and_fast_math_give_the_same_logits() {
    let graph = model(DType::Q8);
    let whole = logits_in_chunks(&mut Cpu::new(&graph, &settings(Math::Exact)).unwrap(), &graph, 75);
    for (math, error) in [(Math::Exact, 3e-5), (Math::Fast, 2e-3)] {
        let expected = Vec::from_iter(whole.iter().map(|&logit| (f64::from(logit), error)));
        for mut cpu in cpus(&graph, math) {
            for chunk in [1, 7, 75] {
                assert_close(&logits_in_chunks(&mut cpu, &graph, chunk), &expected, &format!("{math:?} chunks of {chunk}"));
            }
        }
    }
}

#[test]
fn threads_and_buffer_reuse_change_no_bit() {
    for (dtype, math) in [(DType::F32, Math::Exact), (DType::Q8, Math::Fast)] {
        let graph = model(dtype);
        for chunk in [1, 5, 17, 75] {
            let logits = [(1, true), (1, false), (2, false), (7, false)].map(|(threads, keep_values)| {
                let mut cpu = Cpu::on(&graph, &Settings { keep_values, ..settings(math) }, Level::new(), threads).unwrap();
                logits_in_chunks(&mut cpu, &graph, chunk)
            });
            assert!(logits.iter().all(|other| *other == logits[0]), "{dtype} in chunks of {chunk}");
        }
    }
}

#[test]
fn picked_tokens_feed_the_next_step() {
    let graph = model(DType::F32);
    let [mut fed, mut told] = [(); 2].map(|()| Cpu::new(&graph, &settings(Math::Fast)).unwrap());
    run(&mut fed, &graph, &picking(&prompt(14), 0));
    let mut choices = run(&mut told, &graph, &picking(&prompt(14), 0)).1;
    for position in 14..20 {
        let expected = run(&mut told, &graph, &picking(&[Token::Id(choices[choices.len() - 1].token)], position));
        // Another sequence runs in between.
        let mut other = Step::default();
        other.push(prompt(2), 0, &[4]);
        assert_eq!(run(&mut fed, &graph, &other), (vec![], vec![]));
        assert_eq!(run(&mut fed, &graph, &picking(&[Token::Picked], position)), expected);
        choices = expected.1;
    }
}

#[test]
fn a_value_that_is_not_finite_reaches_the_logprob() {
    for (dtype, math) in [(DType::F32, Math::Exact), (DType::Q8, Math::Fast)] {
        let graph = model(dtype);
        for mut cpu in cpus(&graph, math) {
            let mut rng = Rng::with_seed(9);
            for ((target, _), bad) in
                graph.values().flat_map(|value| [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].map(|bad| (value, bad)))
            {
                let (rows, mut choices) = (rng.choice([2, 12]).unwrap(), Vec::new());
                let mut plant = |value: Value, y: &mut [f32]| {
                    if value == target {
                        y[y.len() - 1 - rng.usize(..graph[value].width)] = bad;
                    }
                    Ok(())
                };
                cpu.run_with(&picking(&prompt(rows), 0), &mut plant).unwrap();
                cpu.collect(&mut choices).unwrap();
                let (last, earlier) = choices.split_last().unwrap();
                assert!(last.logprob.is_nan() && last.token < VOCABULARY, "{bad} after {}", graph[target].op.name());
                assert!(earlier.iter().all(|choice| choice.logprob.is_finite()), "{bad} after {}", graph[target].op.name());
            }
        }
    }
}

#[test]
fn values_and_timings_are_kept_on_request() {
    let graph = model(DType::F32);
    for keep in [false, true] {
        let mut cpu = Cpu::new(&graph, &Settings { keep_values: keep, profile: keep, ..settings(Math::Fast) }).unwrap();
        let mut seen = Vec::new();
        let mut note = |_, y: &mut [f32]| {
            seen.push(y.to_vec());
            Ok(())
        };
        cpu.run_with(&picking(&prompt(3), 0), &mut note).unwrap();
        for (value, node) in graph.values() {
            assert_eq!(seen[value.0].len(), 3 * node.width);
            assert_eq!(cpu.read(value).unwrap().as_ref(), (keep || value == graph.logits()).then_some(&seen[value.0]));
        }
        assert_eq!(cpu.take_timings().len(), if keep { graph.nodes().len() + 1 } else { 0 });
    }
}

#[test]
fn memory_is_planned_and_taken_by_the_page() {
    let graph = model(DType::F32);
    let within = |memory| Cpu::new(&graph, &Settings { slots: 1 << 40, memory: Some(memory), ..settings(Math::Fast) });
    assert!(within(100_000).err().unwrap().to_string().contains("too large for the CPU"));

    let mut cpu = within(1 << 26).unwrap();
    let (empty, last) = (cpu.stats().bytes, cpu.capacity().pages as u32 - 1);
    let [first_page, all_pages] = [0, last].map(|page| {
        let mut step = Step::default();
        step.push(prompt(1), 0, &[page]);
        cpu.submit(&step).unwrap();
        cpu.stats().bytes
    });
    assert!(empty < first_page && all_pages <= 1 << 26 && all_pages + first_page - empty > 1 << 26);
}

#[test]
fn bad_steps_are_refused() {
    let graph = model(DType::F32);
    let mut cpu = Cpu::new(&graph, &settings(Math::Fast)).unwrap();
    let mut beyond_the_cache = Step::default();
    beyond_the_cache.push(prompt(1), 0, &[64]);
    let scoring = Step { picks: vec![Pick { row: 0, rule: Rule::Score(VOCABULARY) }], ..counting(1, 0) };
    for (step, message) in [
        (picking(&[Token::Id(VOCABULARY)], 0), "token id 701 is past the vocabulary"),
        (scoring, "token id 701 is past the vocabulary"),
        (picking(&prompt(1), 100), "at most 100 positions"),
        (picking(&[Token::Picked], 40), "no token was picked"),
        (counting(129, 0), "1 to 128 rows"),
        (beyond_the_cache, "more than the cache's 64 pages"),
    ] {
        let error = cpu.submit(&step).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
        assert!(cpu.collect(&mut Vec::new()).is_err());
    }
    assert!(run(&mut cpu, &graph, &picking(&prompt(1), 0)).1[0].logprob.is_finite());
}

#[test]
fn the_pool_visits_each_element_once_and_survives_a_panic() {
    let (mut pool, mut rng) = (Pool::new(5, 0).unwrap(), Rng::with_seed(10));
    let failing = AssertUnwindSafe(|| pool.tiles(&mut [0; 9], 1, [1, 1], |tile, _| assert_ne!(tile.rows().start, 4)));
    assert!(catch_unwind(failing).is_err());
    for _ in 0..500 {
        let (height, width) = (rng.usize(..20), rng.usize(1..20));
        let mut matrix = vec![0; height * width];
        pool.tiles(&mut matrix, width, [rng.usize(1..9), rng.usize(1..9)], |mut tile, _| {
            for row in tile.rows() {
                tile.cols().zip(tile.row(row)).for_each(|(col, element)| *element += 1 + row * width + col);
            }
        });
        assert_eq!(matrix, Vec::from_iter(1..=height * width));
    }
}

#[test]
fn the_pool_takes_more_tasks_than_its_counters_hold() {
    let mut items = vec![0; 70_000];
    Pool::new(3, 0).unwrap().each(&mut items, |at, item, _| *item += at);
    assert_eq!(items, Vec::from_iter(0..70_000));
}

#[test]
fn linear_ops_on_one_input_share_a_job_and_keep_their_bits() {
    let (mut rng, cols) = (Rng::with_seed(11), 256);
    let x = random(&mut rng, 20 * cols, 1.0);
    let matrices = [(DType::Q8, 170), (DType::Q4K, 33), (DType::F16, 50), (DType::Q8, 16), (DType::Q6K, 20)]
        .map(|(dtype, width)| matrix(&mut rng, width, cols, dtype));
    let results = |matrices: &[Tensor], rows: usize| {
        let (mut graph, mut results) = (Graph::default(), Vec::new());
        let x = input(&mut graph, cols, &x);
        for matrix in matrices {
            let matrix = graph.weight("matrix", matrix.clone());
            graph.linear(x, matrix, None);
        }
        let mut cpu = Cpu::on(&graph, &settings(Math::Fast), Level::new(), 3).unwrap();
        let mut note = |_, y: &mut [f32]| {
            results.push(y.to_vec());
            Ok(())
        };
        cpu.run_with(&counting(rows, 0), &mut note).unwrap();
        (results.split_off(1), cpu.interpreter.workers.pool.jobs())
    };
    for rows in [1, 6, 20] {
        let alone = Vec::from_iter(matrices.chunks(1).flat_map(|matrix| results(matrix, rows).0));
        assert!(results(&matrices, rows).0 == alone, "{rows} rows");
    }
    assert_eq!(results(&matrices[..4], 1).1, 1);
}

#[test]
fn a_profile_counts_a_shared_low_rank_product_once() {
    let (mut graph, random) = (Graph::default(), |rows, cols| Tensor::random(rows, cols, -1.0..1.0, 1));
    let x = input(&mut graph, 10, &[0.5; 30]);
    for rows in [7, 4] {
        let part = graph.weight("fused", random(rows, 10));
        graph.linear(x, part, None);
    }
    let change = crate::graph::LowRank { a: random(2, 10), b: random(11, 2) };
    let graph = graph.with_low_rank(&[("fused".into(), change)].into(), 1.0);
    let mut cpu = Cpu::new(&graph, &Settings { profile: true, ..settings(Math::Exact) }).unwrap();
    run(&mut cpu, &graph, &counting(3, 0));
    let flops =
        Vec::from_iter(cpu.take_timings().iter().filter(|timing| timing.name == "linear").map(|timing| timing.cost.flops));
    assert_eq!(flops, [7 * 10 + 2 * 10 + 7 * 2, 4 * 10 + 4 * 2].map(|in_a_row| 2 * 3 * in_a_row));
}
