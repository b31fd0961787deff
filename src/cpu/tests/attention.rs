use super::*;
use crate::graph::{AttentionSpec, CacheType, Heads, Pool};

/// Attention whose q, k and v are rows of tables. The token after the last has NaN in all three.
struct Case {
    spec: AttentionSpec,
    tables: [Vec<f32>; 3],
    graph: Graph,
}

const TOKENS: u32 = 50;

impl Case {
    fn new(rng: &mut Rng, spec: AttentionSpec, sizes: [f32; 3]) -> Self {
        Self::with_sinks(rng, spec, sizes, None)
    }

    fn with_sinks(rng: &mut Rng, spec: AttentionSpec, sizes: [f32; 3], sinks: Option<&[f32]>) -> Self {
        let heads = spec.heads;
        let widths = [heads.query, heads.kv, heads.kv].map(|count| count * heads.size);
        let tables =
            [0, 1, 2].map(|at| [random(rng, TOKENS as usize * widths[at], sizes[at]), vec![f32::NAN; widths[at]]].concat());
        let mut graph = Graph::default();
        let [q, k, v] = [0, 1, 2].map(|at| input(&mut graph, widths[at], &tables[at]));
        let spec = AttentionSpec { sinks: sinks.map(|sinks| weight(&mut graph, heads.query, sinks)), ..spec };
        graph.attention_with(q, k, v, spec);
        Self { spec, tables, graph }
    }

    /// The result for the last of `tokens`.
    fn expected(&self, tokens: &[u32], error: f64) -> Vec<(f64, f64)> {
        self.expected_for(tokens[tokens.len() - 1], tokens, error)
    }

    /// The result for the query of the token `own`.
    fn expected_for(&self, own: u32, tokens: &[u32], error: f64) -> Vec<(f64, f64)> {
        let AttentionSpec { heads: Heads { query, kv, size }, window, scale, sinks, .. } = self.spec;
        let tokens = &tokens[window.map_or(0, |window| tokens.len().saturating_sub(window.get()))..];
        let at = |table: usize, heads: usize, token: u32, head: usize, channel: usize| {
            f64::from(self.tables[table][(token as usize * heads + head) * size + channel])
        };
        let mut expected = Vec::new();
        for head in 0..query {
            let shared = head / (query / kv);
            let score = |token| (0..size).map(|c| at(0, query, own, head, c) * at(1, kv, token, shared, c)).sum::<f64>();
            let scores: Vec<_> = tokens.iter().map(|&token| score(token) * f64::from(scale)).collect();
            let top = scores.iter().copied().fold(f64::MIN, f64::max);
            let p: Vec<_> = scores.iter().map(|score| (score - top).exp()).collect();
            let sink = sinks.map_or(0.0, |sinks| (f64::from(self.graph[sinks].to_f32()[head]) - top).exp());
            for channel in 0..size {
                let mixed: f64 = tokens.iter().zip(&p).map(|(&token, p)| p * at(2, kv, token, shared, channel)).sum();
                expected.push((mixed / (sink + p.iter().sum::<f64>()), error));
            }
        }
        expected
    }
}

fn precision(math: Math) -> f64 {
    if math == Math::Fast { 1e-4 } else { 3e-6 }
}

#[test]
fn ragged_batches_on_scattered_pages_full_of_nan() {
    let mut rng = Rng::with_seed(5);
    let plain = [(1, 1, 6), (4, 2, 8), (9, 3, 12), (4, 1, 64), (5, 1, 17), (14, 2, 40), (2, 2, 128)]
        .map(|(query, kv, size)| AttentionSpec::new(Heads { query, kv, size }));
    let windowed = [(1, 1), (1, 3), (2, 16), (3, 21)].map(|(query, window)| AttentionSpec {
        window: window.try_into().ok(),
        scale: 0.7,
        ..AttentionSpec::new(Heads { query, kv: 1, size: 6 })
    });
    for spec in plain.into_iter().chain(windowed) {
        let sizes = rng.choice([[3.0, 1.0, 1.0], [3e-6, 1e6, 1e7], [3e5, 1e-5, 1e-5]]).unwrap();
        let case = Case::new(&mut rng, spec, sizes);
        let mut pages = Vec::from_iter(0..32);
        rng.shuffle(&mut pages);

        let mut sequences = vec![Vec::new(); 4];
        let steps = Vec::from_iter((0..5).map(|_| {
            let (mut step, mut expected) = (Step::default(), Vec::new());
            for (tokens, pages) in sequences.iter_mut().zip(pages.chunks(8)) {
                let position = tokens.len();
                for _ in 0..rng.choice([1, 1, 2, 5, 16, 23]).unwrap() {
                    tokens.push(rng.u32(..TOKENS));
                    expected.extend(case.expected(tokens, sizes[2].into()));
                }
                step.push(tokens[position..].iter().copied().map(Token::Id), position, pages);
            }
            (step, expected)
        }));
        for (math, mut cpu) in MATHS.into_iter().flat_map(|math| cpus(&case.graph, math).map(move |cpu| (math, cpu))) {
            for pages in pages.chunks(8) {
                let mut spoil = Step::default();
                spoil.push([Token::Id(TOKENS); 8 * PAGE], 0, pages);
                assert!(run(&mut cpu, &case.graph, &spoil).0.iter().all(|y| y.is_nan()));
            }
            for (step, expected) in &steps {
                let expected = Vec::from_iter(expected.iter().map(|&(y, size)| (y, size * precision(math))));
                assert_close(
                    &run(&mut cpu, &case.graph, step).0,
                    &expected,
                    &format!("{:?}, {math:?} on {}", case.spec, cpu.device()),
                );
            }
        }
    }
}

#[test]
fn a_long_sequence_hides_its_future() {
    let mut rng = Rng::with_seed(6);
    let case = Case::new(&mut rng, AttentionSpec::new(Heads { query: 2, kv: 1, size: 24 }), [3.0, 1.0, 1.0]);
    let mut tokens = Vec::from_iter((0..1001).map(|_| rng.u32(..TOKENS)));
    tokens.push(TOKENS);
    for (math, mut cpu) in MATHS.into_iter().flat_map(|math| cpus(&case.graph, math).map(move |cpu| (math, cpu))) {
        let mut y = Vec::new();
        for (chunk, ids) in tokens.chunks(128).enumerate() {
            let mut step = Step::default();
            step.push(ids.iter().copied().map(Token::Id), chunk * 128, &Vec::from_iter((0..64).rev()));
            y.extend(run(&mut cpu, &case.graph, &step).0);
        }
        assert_close(&y[1000 * 48..1001 * 48], &case.expected(&tokens[..1001], precision(math)), cpu.device());
        assert!(y[1001 * 48..].iter().all(|y| y.is_nan()));
    }
}

#[test]
fn a_token_that_threads_share_has_the_bits_that_it_has_in_a_prompt() {
    let (mut rng, pages) = (Rng::with_seed(11), Vec::from_iter((0..64).rev()));
    for (query, kv, size, window) in [(5, 1, 250, 0), (4, 2, 136, 250)] {
        let spec = AttentionSpec { window: window.try_into().ok(), ..AttentionSpec::new(Heads { query, kv, size }) };
        let sinks = random(&mut rng, query, 3.0);
        let case = Case::with_sinks(&mut rng, spec, [3.0, 1.0, 1.0], Some(&sinks));
        let tokens = Vec::from_iter((0..275).map(|_| rng.u32(..TOKENS)));
        let mut cpu = Cpu::on(&case.graph, &settings(Math::Fast), Level::new(), 3).unwrap();
        let mut feed = |rows: std::ops::Range<usize>| {
            let (mut step, jobs) = (Step::default(), cpu.interpreter.workers.pool.jobs());
            step.push(tokens[rows.clone()].iter().copied().map(Token::Id), rows.start, &pages);
            (run(&mut cpu, &case.graph, &step).0, cpu.interpreter.workers.pool.jobs() - jobs)
        };
        let [.., (prompt, _)] = [0..128, 128..256, 256..275].map(&mut feed);
        for row in [270, 271, 272] {
            let (alone, jobs) = feed(row..row + 1);
            assert_close(&alone, &case.expected(&tokens[..=row], precision(Math::Fast)), "a token alone");
            assert!(jobs == 2 && alone == prompt[(row - 256) * query * size..][..query * size], "{spec:?} at {row}");
        }
    }
}

#[test]
fn a_window_hides_a_nan_that_has_left_it() {
    let spec = AttentionSpec { window: 5.try_into().ok(), ..AttentionSpec::new(Heads { query: 1, kv: 1, size: 4 }) };
    let case = Case::new(&mut Rng::with_seed(7), spec, [1.0; 3]);
    let mut step = Step::default();
    step.push((0..30).map(|at| Token::Id(if at == 14 { TOKENS } else { at })), 0, &[0, 1]);
    for mut cpu in MATHS.into_iter().flat_map(|math| cpus(&case.graph, math)) {
        let y = run(&mut cpu, &case.graph, &step).0;
        assert_eq!(Vec::from_iter((0..30).filter(|row| y[4 * row].is_nan())), [14, 15, 16, 17, 18]);
    }
}

/// Three sequences from their start, with the results that `expected` gives for a row's index and its sequence.
fn whole_sequences(rng: &mut Rng, expected: impl Fn(usize, &[u32]) -> Vec<(f64, f64)>) -> (Step, Vec<(f64, f64)>) {
    let (mut step, mut results) = (Step::default(), Vec::new());
    for (length, pages) in [(37, [7, 2, 4]), (1, [0, 1, 3]), (18, [8, 6, 5])] {
        let tokens = Vec::from_iter((0..length).map(|_| rng.u32(..TOKENS)));
        results.extend((0..length).flat_map(|row| expected(row, &tokens)));
        step.push(tokens.into_iter().map(Token::Id), 0, &pages);
    }
    (step, results)
}

#[test]
fn sinks_take_their_share_and_encoders_see_whole_spans() {
    let (mut rng, heads) = (Rng::with_seed(8), Heads { query: 4, kv: 2, size: 10 });
    for (causal, sinks) in [(true, Some(&[-200.0, 0.5, 3.0, 200.0][..])), (false, None)] {
        let case = Case::with_sinks(&mut rng, AttentionSpec { causal, ..AttentionSpec::new(heads) }, [3.0, 1.0, 1.0], sinks);
        for math in MATHS {
            let (step, expected) = whole_sequences(&mut rng, |row, tokens| {
                case.expected_for(tokens[row], if causal { &tokens[..=row] } else { tokens }, precision(math))
            });
            cpus(&case.graph, math)
                .for_each(|mut cpu| assert_close(&run(&mut cpu, &case.graph, &step).0, &expected, cpu.device()));
        }
    }
}

#[test]
fn an_op_with_the_keys_and_values_of_an_earlier_one_reads_its_cache() {
    let (mut rng, heads) = (Rng::with_seed(9), Heads { query: 2, kv: 1, size: 16 });
    let mut case = Case::new(&mut rng, AttentionSpec::new(heads), [3.0, 1.0, 1.0]);
    let slot_bytes = |graph: &Graph| Cpu::new(graph, &settings(Math::Exact)).unwrap().footprint.slot;
    let alone = slot_bytes(&case.graph);
    case.tables[0] = random(&mut rng, TOKENS as usize * 32, 3.0);
    let q = input(&mut case.graph, 32, &case.tables[0]);
    case.graph.attention(q, Value(1), Value(2), heads);
    assert_eq!(slot_bytes(&case.graph), alone);
    let (step, expected) = whole_sequences(&mut rng, |row, tokens| case.expected(&tokens[..=row], precision(Math::Exact)));
    cpus(&case.graph, Math::Exact)
        .for_each(|mut cpu| assert_close(&run(&mut cpu, &case.graph, &step).0, &expected, cpu.device()));
}

#[test]
fn an_8_bit_cache_is_half_the_size_and_spreads_the_outliers_of_keys() {
    let (mut rng, spec) = (Rng::with_seed(10), AttentionSpec::new(Heads { query: 2, kv: 1, size: 64 }));
    let mut case = Case::new(&mut rng, spec, [3.0, 1.0, 1.0]);
    // Without the Hadamard matrix, this outlier would give the other channels steps of 0.3.
    case.tables[1].iter_mut().step_by(64).for_each(|key| *key += 40.0);
    case.graph.set_weight(Weight(1), Tensor::from_f32(64, &case.tables[1]).unwrap());
    let (step, expected) = whole_sequences(&mut rng, |row, tokens| case.expected(&tokens[..=row], 0.04));
    for level in levels() {
        let mut cpu = Cpu::on(&case.graph, &Settings { cache: Some(CacheType::Q8), ..settings(Math::Fast) }, level, 2).unwrap();
        assert_close(&run(&mut cpu, &case.graph, &step).0, &expected, cpu.device());
        assert_eq!(cpu.footprint.slot[Pool::Pages] as usize, 2 * (64 + 4) + crate::cpu::TokenHistory::SLOT_BYTES);
    }
}

#[test]
fn keys_with_a_large_bias_keep_16_bits() {
    for (bias, expected) in [(3.0, CacheType::Q8), (-300.0, CacheType::F16)] {
        let mut graph = Graph::default();
        let (x, matrix, bias) =
            (input(&mut graph, 2, &[1.0; 2]), weight(&mut graph, 2, &[1.0; 4]), weight(&mut graph, 2, &[0.0, bias]));
        let k = graph.linear(x, matrix, Some(bias));
        let k = graph.rope(k, &crate::graph::Rope { frequencies: [1.0].into(), pairing: crate::graph::Pairing::HalfSplit });
        let y = graph.attention(x, k, x, Heads { query: 1, kv: 1, size: 2 });
        assert_eq!(graph.cache_type(y, CacheType::Q8), expected);
    }
}
