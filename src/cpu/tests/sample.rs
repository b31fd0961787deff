use super::*;
use crate::graph::{Draw, Pick, Rule, Sampling};

/// A graph whose logits for every token below 8 are `logits`.
fn constant(logits: &[f32]) -> Graph {
    let mut graph = Graph::default();
    let x = input(&mut graph, logits.len(), &logits.repeat(8));
    graph.select_rows(x);
    graph
}

/// The token that a full sort gives.
fn expected(logits: &[f32], history: &[u32], sampling: Sampling, uniform: f64) -> u32 {
    let Sampling { temperature, top_k, top_p, min_p, repeat_penalty } = sampling;
    let penalize = |logit: f32| if logit > 0.0 { logit / repeat_penalty } else { logit * repeat_penalty };
    let by_id =
        (0..).zip(logits).map(|(id, &logit)| (id, f64::from(if history.contains(&id) { penalize(logit) } else { logit })));
    let mut ranking = Vec::from_iter(by_id);
    if sampling.filters() || temperature == 0.0 {
        ranking.sort_by(|a, b| b.1.partial_cmp(&a.1).unwrap());
    }
    if temperature == 0.0 {
        return ranking[0].0;
    }
    let top = ranking.iter().fold(f64::MIN, |top, &(_, logit)| top.max(logit));
    ranking.iter_mut().for_each(|(_, p)| *p = ((*p - top) / f64::from(temperature)).exp());
    let passing = |ranking: &[(u32, f64)], share: f64| {
        let (total, mut sum) = (ranking.iter().map(|(_, p)| p).sum::<f64>(), 0.0);
        let passed = ranking.iter().position(|(_, p)| {
            sum += p;
            sum > share * total
        });
        passed.unwrap_or(ranking.len() - 1)
    };
    if top_k > 0 {
        ranking.truncate(top_k as usize);
    }
    if sampling.uses_top_p() {
        ranking.truncate(passing(&ranking, top_p.into()) + 1);
    }
    ranking.retain(|&(_, p)| p >= f64::from(min_p));
    ranking[passing(&ranking, uniform)].0
}

#[test]
fn choices_match_a_full_sort() {
    let mut rng = Rng::with_seed(7);
    for (vocabulary, spread) in
        [8, 19, 512, 3001].into_iter().flat_map(|count| [0.0, 0.01, 3.0, 20.0, 1e4].map(|size| (count, size)))
    {
        let mut logits = random(&mut rng, vocabulary, spread);
        if rng.bool() && spread > 1.0 {
            logits.iter_mut().for_each(|logit| *logit = logit.round());
        }
        let history = Vec::from_iter((0..6).map(|_| rng.u32(..8)));
        let mut step = Step::default();
        step.push(history.iter().copied().map(Token::Id), 0, &[3]);
        let mut tokens = Vec::new();
        while tokens.len() < 60 {
            let sampling = Sampling {
                temperature: rng.choice([0.0, 1e-3, 0.8, 1.0, 1.0, 5.0]).unwrap(),
                top_k: rng.choice([0, 0, 0, 1, 7, 400, u32::MAX]).unwrap(),
                top_p: rng.choice([0.0, 1.0, 0.13, 0.903, 0.9993]).unwrap(),
                min_p: rng.choice([0.0, 0.0, 0.0, 0.05, 1.0]).unwrap(),
                repeat_penalty: rng.choice([1.0, 1.3, 0.5]).unwrap(),
            };
            let (row, uniform) = (rng.usize(..6), rng.f32());
            // A uniform random number on the edge between two tokens may go either way.
            let [low, high] =
                [-1e-6, 1e-6].map(|nudge| expected(&logits, &history[..=row], sampling, f64::from(uniform) + nudge));
            if low == high {
                let rule = if tokens.len() % 10 == 0 { Rule::Score(low) } else { Rule::Sample(Draw { sampling, uniform }) };
                step.picks.push(Pick { row, rule });
                tokens.push(low);
            }
        }
        let graph = constant(&logits);
        for mut cpu in cpus(&graph, Math::Fast) {
            for ((choice, &token), pick) in run(&mut cpu, &graph, &step).1.iter().zip(&tokens).zip(&step.picks) {
                assert_eq!(choice.token, token, "{vocabulary} logits within {spread}, {pick:?} on {}", cpu.device());
            }
        }
    }
}

#[test]
fn extreme_random_numbers_take_likely_tokens() {
    let graph = constant(&[-1e4, 1.0, 2.0, 0.0, -1e4]);
    let mut step = counting(1, 0);
    for (top_k, uniform) in [(0, 0.0), (0, 1f32.next_down()), (5, 0.0), (5, 1f32.next_down())] {
        step.picks.push(Pick {
            row: 0,
            rule: Rule::Sample(Draw { sampling: Sampling { temperature: 1.0, top_k, ..Sampling::GREEDY }, uniform }),
        });
    }
    for mut cpu in cpus(&graph, Math::Fast) {
        assert_eq!(Vec::from_iter(run(&mut cpu, &graph, &step).1.iter().map(|choice| choice.token)), [1, 3, 2, 3]);
    }
}

#[test]
fn logprobs_count_a_long_tail() {
    let mut rng = Rng::with_seed(8);
    for (vocabulary, spread) in [(5, 2.0), (1000, 30.0), (128_257, 0.1)] {
        let mut logits = random(&mut rng, vocabulary, spread);
        logits[0] = 17.0;
        let total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        let (graph, mut step) = (constant(&logits), counting(1, 0));
        let sampling = Sampling { temperature: 0.5, repeat_penalty: 2.0, ..Sampling::default() };
        let rules = [Rule::Score(0), Rule::Score(vocabulary as u32 - 1), Rule::Sample(Draw { sampling, uniform: 0.5 })];
        step.picks.extend(rules.map(|rule| Pick { row: 0, rule }));
        for mut cpu in cpus(&graph, Math::Fast) {
            let choices = run(&mut cpu, &graph, &step).1;
            let expected = Vec::from_iter(choices.iter().map(|choice| (f64::from(logits[choice.token as usize]) - total, 5e-6)));
            assert_eq!(expected.len(), 3);
            assert_close(&Vec::from_iter(choices.iter().map(|choice| choice.logprob)), &expected, cpu.device());
        }
    }
}
