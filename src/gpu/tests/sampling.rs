//! The sampling kernels against a plain sort.

use super::*;
use crate::graph::{Draw, LogitsProcessor, Pick, Rule, Sampling};

const ROWS: usize = 12;

/// Token t's logits are row t of the table.
fn table_of_logits(vocab: usize, logits: &[f32]) -> Graph {
    let mut g = Graph::default();
    let table = g.weight("logits", Tensor::from_f32(vocab, logits).unwrap());
    let x = g.embed(table, Lookup::Token);
    g.select_rows(x);
    g
}

fn step_with(rules: impl Iterator<Item = Rule>) -> Step {
    let mut step = Step::default();
    step.push((0..ROWS as u32).map(Token::Id), 0, &[0]);
    step.picks = rules.take(ROWS).enumerate().map(|(row, rule)| Pick { row, rule }).collect();
    step
}

/// The tokens that may be drawn in order, each with its probability. Tokens up to `row` have been seen.
fn ranking(logits: &[f32], row: usize, sampling: Sampling) -> Vec<(u32, f64)> {
    let penalty = f64::from(sampling.repeat_penalty);
    let score = |(id, &logit): (usize, &f32)| {
        f64::from(logit)
            * if id > row {
                1.0
            } else if logit > 0.0 {
                1.0 / penalty
            } else {
                penalty
            }
    };
    let mut ranked: Vec<_> = (0u32..).zip(logits.iter().enumerate().map(score)).collect();
    let best = ranked.iter().fold(f64::MIN, |best, (_, score)| score.max(best));
    if sampling.temperature == 0.0 {
        return vec![(ranked.iter().find(|(_, score)| *score == best).unwrap().0, 1.0)];
    }
    ranked.iter_mut().for_each(|(_, score)| *score = ((*score - best) / f64::from(sampling.temperature)).exp());
    if sampling.filters() {
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    }
    if sampling.top_k > 0 {
        ranked.truncate(sampling.top_k as usize);
    }
    if sampling.uses_top_p() {
        let mut left = f64::from(sampling.top_p) * ranked.iter().map(|(_, odds)| odds).sum::<f64>();
        ranked.retain(|(_, odds)| {
            left -= odds;
            left + odds >= 0.0
        });
    }
    ranked.retain(|&(_, odds)| odds >= f64::from(sampling.min_p));
    let total: f64 = ranked.iter().map(|(_, odds)| odds).sum();
    ranked.into_iter().map(|(id, odds)| (id, odds / total)).collect()
}

#[track_caller]
fn assert_drawn(choice: Choice, ranking: &[(u32, f64)], uniform: f32) {
    let rank = ranking.iter().position(|&(id, _)| id == choice.token).unwrap_or_else(|| panic!("{choice:?} was filtered out"));
    let before: f64 = ranking[..rank].iter().map(|(_, probability)| probability).sum();
    assert!(
        (before - 1e-5..before + ranking[rank].1 + 1e-5).contains(&f64::from(uniform)),
        "rank {rank} for a uniform random number of {uniform}"
    );
}

#[track_caller]
fn assert_logprobs(choices: &[Choice], logits: &[f32]) {
    let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
    assert!(choices.iter().all(|choice| (f64::from(logits[choice.token as usize] - choice.logprob) - total.ln()).abs() < 1e-4));
}

#[test]
fn every_setting_draws_the_token_that_a_sort_would() {
    for (setup, vocab) in Setup::all().into_iter().zip([2051, 5003]) {
        let mut random = fastrand::Rng::with_seed(vocab as u64);
        // Odd rows take only a few distinct values, so they are full of ties. No top-p falls exactly between two.
        let logit = |i: usize| if i / vocab % 2 == 1 { f32::from(random.i8(-9..3)) } else { 14.0 * random.f32() - 9.0 };
        let logits: Vec<_> = (0..ROWS * vocab).map(logit).collect();
        let mut gpu = setup.load(&table_of_logits(vocab, &logits), &Settings::new(setup.math, ROWS, ROWS, 16));

        for _ in 0..12 {
            let draw = || Draw {
                sampling: Sampling {
                    temperature: random.choice([0.0, 0.05, 0.8, 1.0, 3.0]).unwrap(),
                    top_k: random.choice([0, 0, 1, 3, 40, 100_000]).unwrap(),
                    top_p: random.choice([1.0, 0.0, 0.9071, 0.3137, 1e-6]).unwrap(),
                    min_p: random.choice([0.0, 0.0, 0.05, 1.0]).unwrap(),
                    repeat_penalty: random.choice([1.0, 1.3, 0.2]).unwrap(),
                },
                uniform: random.f32(),
            };
            let draws: Vec<_> = std::iter::repeat_with(draw).take(ROWS).collect();
            let choices = run(&mut gpu, &step_with(draws.iter().copied().map(Rule::Sample)));
            for (row, ((draw, choice), logits)) in draws.iter().zip(choices).zip(logits.chunks(vocab)).enumerate() {
                assert_drawn(choice, &ranking(logits, row, draw.sampling), draw.uniform);
                assert_logprobs(&[choice], logits);
            }
        }
    }
}

/// Nearly equal logits crowd the buckets, and an outlier leaves most of them unused.
#[test]
fn nearly_flat_logits_draw_the_token_that_the_cpu_does() {
    let (setup, vocab, mut random) = (Setup::exact(), 9001, fastrand::Rng::with_seed(3));
    let mut logits = Vec::new();
    for row in 0..ROWS {
        // Logits either tie or are too far apart for rounding to reorder them.
        let (levels, outlier) = ([1, 40, 4000][row % 3], [0.0, -30.0, 5.0, 0.0][row % 4]);
        logits.extend((1..vocab).map(|_| random.u32(..levels) as f32 / 4096.0).chain([outlier]));
    }
    let (graph, settings) = (table_of_logits(vocab, &logits), Settings::new(setup.math, ROWS, ROWS, 16));
    let (mut gpu, mut cpu) = (setup.load(&graph, &settings), crate::cpu::Cpu::new(&graph, &settings).unwrap());
    for (top_k, top_p) in [(0, 0.9), (0, 1.0), (777, 0.5003)] {
        let sampling = Sampling { temperature: 0.8, top_k, top_p, ..Sampling::GREEDY };
        let step = step_with(std::iter::repeat_with(|| Rule::Sample(Draw { sampling, uniform: random.f32() })));
        let [ours, theirs] =
            [run(&mut gpu, &step), run(&mut cpu, &step)].map(|all| Vec::from_iter(all.iter().map(|one| one.token)));
        assert_eq!(ours, theirs, "{sampling:?}");
    }
}

fn random_processor(random: &mut fastrand::Rng, vocab: usize) -> LogitsProcessor {
    let ids: std::collections::BTreeSet<_> =
        (0..random.choice([0, 3, 900]).unwrap()).map(|_| random.u32(..vocab as u32)).collect();
    let mask = random.choice([None, Some(2), Some(600), Some(vocab)]).unwrap().map(|sparseness| {
        let mut words = vec![0; vocab.div_ceil(32)];
        (0..vocab / sparseness).map(|_| random.usize(..vocab)).for_each(|id| words[id / 32] |= 1 << (id % 32));
        words.into()
    });
    let [presence_penalty, frequency_penalty] = [(); 2].map(|()| random.choice([0.0, 2.0, -0.75]).unwrap());
    let bias = ids.into_iter().map(|id| (id, f32::from(random.i8(-8..8)))).collect();
    LogitsProcessor { generated: random.usize(..320), presence_penalty, frequency_penalty, bias, mask }
}

/// The logits that a draw sees after `history`.
fn processed(logits: &[f32], history: &[u32], repeat_penalty: f32, processor: &LogitsProcessor) -> Vec<f32> {
    let mut scores = logits.to_vec();
    for id in std::collections::BTreeSet::from_iter(history) {
        let (score, count) =
            (&mut scores[*id as usize], history.iter().skip(processor.generated).filter(|&other| other == id).count());
        *score = if *score > 0.0 { *score / repeat_penalty } else { *score * repeat_penalty };
        *score -= processor.presence_penalty * count.min(1) as f32 + processor.frequency_penalty * count as f32;
    }
    processor.bias.iter().for_each(|&(id, bias)| scores[id as usize] += bias);
    let masked = |id: &usize| processor.mask.as_ref().is_some_and(|mask| mask[id / 32] & 1 << (id % 32) == 0);
    (0..logits.len()).filter(masked).for_each(|id| scores[id] = f32::NEG_INFINITY);
    scores
}

#[test]
fn masks_biases_penalties_and_the_likeliest_tokens_match_plain_loops_on_both_back_ends() {
    for (setup, vocab) in Setup::all().into_iter().zip([2051, 1100]) {
        let mut random = fastrand::Rng::with_seed(vocab as u64);
        // The history's tokens lie in every slice, and have the largest logits, so that their penalties matter. Odd
        // tokens' rows are full of ties.
        let favourites = [0, 1, 7, 1023, 1024, vocab as u32 - 1];
        let mut logits = vec![0.0; vocab * vocab];
        for token in favourites {
            let row = &mut logits[token as usize * vocab..][..vocab];
            row.fill_with(|| if token % 2 == 1 { f32::from(random.i8(-99..3)) } else { 14.0 * random.f32() - 9.0 });
            favourites.into_iter().for_each(|id| row[id as usize] = f32::from(random.i8(2..9)));
        }
        let (graph, settings) = (table_of_logits(vocab, &logits), Settings::new(setup.math, 300, ROWS, 304));
        let (mut gpu, mut cpu) = (setup.load(&graph, &settings), crate::cpu::Cpu::new(&graph, &settings).unwrap());
        for top in [0, 1, 5, 20, 20, 0, 3, 0] {
            let history = Vec::from_iter((0..300).map(|_| random.choice(favourites).unwrap()));
            let (mut step, mut draws) = (Step { top, ..Step::default() }, Vec::new());
            step.push(history.iter().copied().map(Token::Id), 0, &Vec::from_iter((0..19).rev()));
            for pick in 0..ROWS {
                let sampling = Sampling {
                    temperature: random.choice([0.0, 0.0, 1.0, 3.0]).unwrap(),
                    top_k: random.choice([0, 0, 2, 40]).unwrap(),
                    top_p: random.choice([1.0, 0.9071]).unwrap(),
                    min_p: 0.0,
                    repeat_penalty: random.choice([1.0, 2.0]).unwrap(),
                };
                draws.push(Draw { sampling, uniform: random.f32() });
                step.picks.push(Pick { row: random.choice([3, 20, 299]).unwrap(), rule: Rule::Sample(draws[pick]) });
                step.processors.extend((pick % 4 > 0).then(|| (pick, random_processor(&mut random, vocab))));
            }
            for choices in [run(&mut gpu, &step), run(&mut cpu, &step)] {
                assert_eq!(choices.len(), ROWS * (1 + top));
                for (pick, Draw { sampling, uniform }) in draws.iter().copied().enumerate() {
                    let (row, processor) = (step.picks[pick].row, step.processor(pick).cloned().unwrap_or_default());
                    let logits = &logits[history[row] as usize * vocab..][..vocab];
                    let scores = processed(logits, &history[..=row], sampling.repeat_penalty, &processor);
                    assert!(scores[choices[pick].token as usize].is_finite());
                    assert_drawn(choices[pick], &ranking(&scores, 0, Sampling { repeat_penalty: 1.0, ..sampling }), uniform);

                    let mut likeliest = Vec::from_iter(0..vocab as u32);
                    likeliest.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
                    let found = &choices[ROWS + pick * top..][..top];
                    assert_eq!(Vec::from_iter(found.iter().map(|choice| choice.token)), likeliest[..top]);
                    assert_logprobs(&[found, &[choices[pick]]].concat(), logits);
                }
            }
        }
    }
}

#[test]
fn a_logit_that_is_not_finite_marks_only_its_own_row() {
    let vocab = 1030;
    let mut logits = vec![-3.0; ROWS * vocab];
    (logits[vocab + 1029], logits[2 * vocab], logits[3 * vocab + 7]) = (f32::NAN, f32::INFINITY, f32::NEG_INFINITY);
    for setup in Setup::all().into_iter().take(2) {
        let mut gpu = setup.load(&table_of_logits(vocab, &logits), &Settings::new(setup.math, ROWS, ROWS, 16));
        for rule in [Rule::GREEDY, Rule::Score(77), Rule::Sample(Draw { sampling: Sampling::default(), uniform: 0.5 })] {
            for (row, choice) in run(&mut gpu, &step_with(std::iter::repeat(rule))).into_iter().enumerate() {
                assert_eq!(choice.logprob.is_nan(), (1..=3).contains(&row));
                assert!(choice.logprob.is_nan() || (choice.logprob + (vocab as f32).ln()).abs() < 1e-4);
                assert!(choice.logprob.is_nan() || !matches!(rule, Rule::Score(token) if token != choice.token));
            }
        }
    }
}
