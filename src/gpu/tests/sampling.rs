//! The sampling kernels against a plain sort.

use super::*;
use crate::graph::{Draw, Pick, Rule, Sampling};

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
                coin: random.f32(),
            };
            let draws: Vec<_> = std::iter::repeat_with(draw).take(ROWS).collect();
            let choices = run(&mut gpu, &step_with(draws.iter().copied().map(Rule::Sample)));
            for (row, ((draw, choice), logits)) in draws.iter().zip(choices).zip(logits.chunks(vocab)).enumerate() {
                let ranking = ranking(logits, row, draw.sampling);
                let rank =
                    ranking.iter().position(|&(id, _)| id == choice.token).unwrap_or_else(|| panic!("{choice:?} for {draw:?}"));
                let before: f64 = ranking[..rank].iter().map(|(_, probability)| probability).sum();
                assert!(
                    (before - 1e-5..before + ranking[rank].1 + 1e-5).contains(&f64::from(draw.coin)),
                    "rank {rank} for {draw:?}"
                );

                let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
                assert!((f64::from(logits[choice.token as usize] - choice.logprob) - total.ln()).abs() < 1e-4);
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
        for rule in [Rule::GREEDY, Rule::Score(77), Rule::Sample(Draw { sampling: Sampling::default(), coin: 0.5 })] {
            for (row, choice) in run(&mut gpu, &step_with(std::iter::repeat(rule))).into_iter().enumerate() {
                assert_eq!(choice.logprob.is_nan(), (1..=3).contains(&row));
                assert!(choice.logprob.is_nan() || (choice.logprob + (vocab as f32).ln()).abs() < 1e-4);
                assert!(choice.logprob.is_nan() || !matches!(rule, Rule::Score(token) if token != choice.token));
            }
        }
    }
}
