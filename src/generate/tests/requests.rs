//! Whole requests on a tiny model, on both back ends.

use super::*;
use crate::{Model, Options, Sampling, tensor::DType, testing::fixture};

pub static LLAMA: LazyLock<Graph> =
    LazyLock::new(|| Model::open(fixture("hf-llama3").to_str().unwrap(), &Options::default()).unwrap().graph);

pub fn greedy(engine: &Engine, prompt: Vec<u32>, count: usize) -> Request {
    Request { max_tokens: Some(count), sampling: Sampling::GREEDY, ..engine.request(prompt) }
}

/// A model that finds t + 1 the likeliest token after t.
fn counting(vocab: usize) -> Graph {
    let logits = Vec::from_iter((0..vocab * vocab).map(|at| f32::from(at % vocab == at / vocab + 1)));
    bigrams(Tensor::from_f32(vocab, &logits).unwrap())
}

/// The prompts have mixed lengths, and most start as others do. A bias leaves every other one so few tokens that it
/// repeats itself, though not always.
pub fn mixed(engine: &Engine, count: usize) -> Vec<Request> {
    let mut random = Rng::with_seed(3);
    let stems = [(); 3].map(|()| Vec::from_iter((0..50).map(|_| random.u32(..131))));
    let request = |index: usize| {
        let mut prompt = stems[index % 3][..random.choice([1, 7, 16, 17, 32, 33, 50]).unwrap()].to_vec();
        prompt.extend((0..random.choice([0, 0, 1, 9]).unwrap()).map(|_| random.u32(..131)));
        let logit_bias =
            if index.is_multiple_of(2) { Vec::new() } else { vec![(random.u32(..60), 50.0), (random.u32(60..131), 50.0)] };
        Request { logit_bias, ..greedy(engine, prompt, random.usize(1..40)) }
    };
    (0..count).map(request).collect()
}

#[test]
fn concurrent_requests_each_get_the_text_that_they_get_alone() {
    let mut plain = engine(&DEVICES[0], &LLAMA, policy(1, false), 10);
    let requests = mixed(&plain, 32);
    let alone = run(&mut plain, &requests);
    // Seven pages hold the longest request, so with more than one in the batch some must start over.
    for (device, (batch, shortcuts, pages)) in DEVICES.iter().flat_map(|device| {
        [(32, false, 320), (32, true, 320), (32, true, 9), (3, true, 7), (1, true, 12)].map(|case| (device, case))
    }) {
        let mut engine = engine(device, &LLAMA, policy(batch, shortcuts), pages);
        let (together, case) = (run(&mut engine, &requests), format!("{batch} in {pages} pages on {}", engine.device()));
        for (together, alone) in together.iter().zip(&alone) {
            assert_eq!(tokens(together), tokens(alone), "{case}");
            assert!(together.iter().zip(alone).all(|(a, b)| (a.logprob - b.logprob).abs() < 1e-3), "{case}");
        }
        assert_eq!(together.iter().any(|outputs| outputs[0].cached > 0), shortcuts, "{case}");
        assert!(batch > 1 || engine.steps() < plain.steps(), "no draft was right with {case}");
    }
}

#[test]
fn on_the_cpu_no_bit_of_an_answer_depends_on_the_batch_the_cache_or_drafts() {
    for weights in [DType::Bf16, DType::Q8] {
        let options = Options { weights: Some(weights), ..Options::default() };
        let graph = Model::open(fixture("hf-llama3").to_str().unwrap(), &options).unwrap().graph;
        let [alone, together, drafted] = [(1, false), (16, true), (2, true)].map(|(batch, shortcuts)| {
            let policy = policy(batch, shortcuts);
            let backend = DEVICES[0].load(&graph, &Settings::new(Math::Fast, 64, policy.picks(), 40 * PAGE)).unwrap();
            let mut engine = Engine::new(backend, &graph, CONTEXT, None, Generation::default()).with_policy(policy);
            let sampled = |request| Request { sampling: Sampling { temperature: 1.0, ..Sampling::GREEDY }, seed: 1, ..request };
            let requests = Vec::from_iter(mixed(&engine, 16).into_iter().map(sampled));
            Vec::from_iter(run(&mut engine, &requests).concat().iter().map(|output| (output.token, output.logprob)))
        });
        assert!(alone == together && alone == drafted, "{weights}");
    }
}

#[test]
fn a_seed_gives_the_same_text_with_drafts_and_in_fewer_steps() {
    for device in &*DEVICES {
        let [(plain, plain_steps), (drafted, steps)] = [false, true].map(|shortcuts| {
            let mut engine = engine(device, &LLAMA, policy(1, shortcuts), 10);
            let sampling = Sampling { repeat_penalty: 1.1, ..Sampling { temperature: 1.0, ..Sampling::GREEDY } };
            // The penalty wears the bias away, so that misses grow more common.
            let request = Request {
                sampling,
                seed: 5,
                logit_bias: vec![(9, 20.0)],
                frequency_penalty: 0.12,
                top_logprobs: 2,
                ..greedy(&engine, vec![1, 2], 150)
            };
            (run(&mut engine, &[request]).remove(0), engine.steps())
        });
        let ids = |outputs: &[Output]| Vec::from_iter(outputs.iter().map(|o| [o.token, o.top[0].token, o.top[1].token]));
        assert_eq!(ids(&drafted), ids(&plain));
        let others = plain.iter().filter(|output| output.token != 9).count();
        assert!(others > 5 && plain_steps == 150 && steps < 100, "{others} other tokens, {steps} steps");
    }
}

#[test]
fn a_suppressed_token_is_never_sampled() {
    let generation = Generation { suppress_tokens: vec![3, 999], ..Generation::default() };
    let mut engine = engine(&DEVICES[0], &counting(8), policy(1, false), 10).with_text(None, generation);
    let request = greedy(&engine, vec![0], 4);
    assert_eq!(tokens(&run(&mut engine, &[request])[0]), [1, 2, 0, 1]);
}

#[test]
fn a_second_turn_and_a_repeated_prompt_run_only_their_last_page() {
    for device in &*DEVICES {
        let (mut plain, mut engine) = (engine(device, &LLAMA, policy(1, false), 10), engine(device, &LLAMA, policy(1, true), 10));
        // The repeat penalty needs the tokens of the pages that are reused.
        let sampling = Sampling { repeat_penalty: 3.0, ..Sampling::GREEDY };
        let first = Request { sampling, ..greedy(&engine, (0..48).collect(), 17) };
        let answer = tokens(&run(&mut engine, std::slice::from_ref(&first))[0]);
        let second = Request { prompt: [&first.prompt, &answer, &[5, 6][..]].concat(), ..first.clone() };
        let changed = Request { prompt: (0..48).map(|id| if id == 20 { 99 } else { id }).collect(), ..first.clone() };
        let requests = [second, first, changed];
        let (found, expected) = (run(&mut engine, &requests), run(&mut plain, &requests));
        assert_eq!(Vec::from_iter(found.iter().map(|outputs| outputs[0].cached)), [64, 32, 16]);
        found.iter().zip(&expected).for_each(|(found, expected)| assert_eq!(tokens(found), tokens(expected)));
    }
}

#[test]
fn a_thousand_requests_with_random_cancels_leave_no_page_held() {
    for device in &*DEVICES {
        let mut engine = engine(device, &bigrams(Tensor::random(131, 131, -1.0..1.0, 1)), policy(8, true), 24);
        let (mut requests, mut random) = (mixed(&engine, 1000), Rng::with_seed(4));
        let (mut live, mut finished) = (Vec::<RequestId>::new(), 0);
        while !requests.is_empty() || !live.is_empty() {
            while let Some(request) = requests.pop_if(|_| live.len() < 12) {
                live.push(engine.add(request).unwrap());
            }
            if random.u8(..4) > 0 {
                engine.cancel(live.swap_remove(random.usize(..live.len())));
            }
            for output in engine.step().unwrap().into_iter().map(Result::unwrap) {
                let at = live.iter().position(|&id| id == output.request).expect("a request that has ended gives nothing");
                if output.finish.is_some() {
                    live.remove(at);
                    finished += 1;
                }
            }
            assert!(engine.usage().running + engine.usage().waiting == live.len());
        }
        assert!(engine.usage().held_pages == 0 && (50..950).contains(&finished), "{:?} {finished}", engine.usage());
    }
}

#[test]
fn logits_that_are_not_finite_end_only_their_own_request() {
    // Token t is followed by t + 1, and token 4 by NaN.
    let logit = |at: usize| if at / 12 == 4 { f32::NAN } else { f32::from(at % 12 == at / 12 + 1) };
    let graph = bigrams(Tensor::from_f32(12, &Vec::from_iter((0..144).map(logit))).unwrap());
    for device in &*DEVICES {
        let mut engine = engine(device, &graph, policy(2, true), 10);
        let requests = [2, 5].map(|first| greedy(&engine, vec![first], 6));
        let [bad, good] = requests.clone().map(|request| engine.add(request).unwrap());
        let (outputs, failures): (Vec<_>, Vec<_>) = (0..9).flat_map(|_| engine.step().unwrap()).partition(Result::is_ok);
        let of = |id| Vec::from_iter(outputs.iter().flatten().filter(|output| output.request == id).map(|output| output.token));
        assert_eq!((of(bad), of(good)), (vec![3, 4], vec![6, 7, 8, 9, 10, 11]));
        assert!(
            matches!(&failures[..], [Err(failure)] if failure.request == bad && failure.error.to_string().contains("not finite"))
        );

        requests.into_iter().for_each(|request| drop(engine.add(request)));
        assert_refused((0..9).try_for_each(|_| engine.next_output().map(drop)), &["not finite"]);
        assert!(engine.next_output().unwrap().is_none() && engine.usage().held_pages == 0);
    }
}

#[test]
fn penalties_count_only_generated_tokens_and_each_request_gets_its_own_top() {
    let graph = bigrams(Tensor::from_f32(4, &[3.0, 2.2, 0.0, 1.3].repeat(4)).unwrap());
    for device in &*DEVICES {
        let mut engine = engine(device, &graph, policy(3, true), 10);
        let base = greedy(&engine, vec![0; 5], 5);
        let requests = [
            Request { presence_penalty: 2.0, top_logprobs: 20, ..base.clone() },
            Request { frequency_penalty: 0.5, top_logprobs: 1, ..base.clone() },
            Request { logit_bias: vec![(2, 2.5), (0, -100.0)], ..base },
        ];
        let outputs = run(&mut engine, &requests);
        assert_eq!(Vec::from_iter(outputs.iter().map(|outputs| tokens(outputs))), [[0, 1, 3, 0, 0], [0, 0, 1, 0, 1], [2; 5]]);
        let tops = outputs.iter().map(|outputs| Vec::from_iter(outputs[4].top.iter().map(|choice| choice.token)));
        assert_eq!(Vec::from_iter(tops), [vec![0, 1, 3, 2], vec![0], vec![]]);
    }
}

#[test]
fn settings_out_of_range_are_refused_by_name() {
    let mut engine = engine(&DEVICES[0], &LLAMA, policy(1, true), 10);
    let base = engine.request(vec![1]);
    let biased = |logit_bias| Request { logit_bias, ..base.clone() };
    for (request, words) in [
        (Request { top_logprobs: 21, ..base.clone() }, "`top_logprobs` is at most 20"),
        (Request { presence_penalty: f32::NAN, ..base.clone() }, "`presence_penalty`"),
        (Request { frequency_penalty: -2.5, ..base.clone() }, "`frequency_penalty`"),
        (Request { schema: Some(true.into()), ..base.clone() }, "a schema needs a tokenizer"),
        (biased(vec![(131, 1.0)]), "token 131"),
        (biased(vec![(3, 1.0), (1, 1.0), (3, 2.0)]), "token 3 twice"),
        (biased(vec![(3, f32::INFINITY)]), "between -100 and 100"),
        (biased(vec![(3, 1.0); 1025]), "at most 1024"),
    ] {
        assert_refused(engine.add(request), &[words]);
    }
    assert_eq!(engine.usage().waiting, 0);
}

#[test]
fn a_stream_never_gives_the_last_token_of_another_request() {
    let mut engine = engine(&DEVICES[0], &counting(12), policy(2, true), 10);
    let [a, b, c] = [1, 5, 8].map(|first| greedy(&engine, vec![first], 1));
    [a, b].into_iter().for_each(|request| drop(engine.add(request)));
    assert_eq!(engine.next_output().unwrap().unwrap().token, 2);
    assert_refused(engine.generate(c.clone()).map(drop), &["other requests"]);
    assert_eq!(engine.next_output().unwrap().unwrap().token, 6);
    assert_eq!(Vec::from_iter(engine.generate(c).unwrap().map(|output| output.unwrap().token)), [9]);
}

#[test]
fn a_scored_text_counts_as_running_until_its_last_output() {
    for device in &*DEVICES {
        let (mut engine, mut scored) = (engine(device, &counting(12), policy(2, false), 10), Vec::new());
        engine.add_scoring((0..9).collect()).unwrap();
        while engine.usage().running + engine.usage().waiting > 0 {
            scored.extend(engine.step().unwrap().into_iter().map(|output| output.unwrap().token));
        }
        assert_eq!(scored, Vec::from_iter(1..9));
    }
}

#[test]
fn an_end_token_at_a_chunk_s_edge_does_not_end_the_run() {
    const END: u32 = 11;
    for device in &*DEVICES {
        let generation = Generation { end_tokens: vec![END], ..Generation::default() };
        let mut engine = engine(device, &counting(12), policy(1, false), 10).with_text(None, generation);
        // The first chunk ends in the end token, or in the token that predicts it. The second starts with it.
        for edge in [END, END - 1] {
            let request = greedy(&engine, [vec![0; engine.chunk() - 1], vec![edge, END, 8]].concat(), 9);
            assert_eq!(tokens(&run(&mut engine, &[request])[0]), [9, 10, END]);
        }
    }
}

#[test]
fn top_k_0_keeps_every_token() {
    let graph = bigrams(Tensor::from_f32(4, &[0.0; 16]).unwrap());
    for device in &*DEVICES {
        let mut engine = engine(device, &graph, policy(2, false), 10);
        // Of k tokens that are equally likely, the draw takes the token at index floor(k * uniform).
        for (top_k, kept) in [(0, 4.0), (2, 2.0)] {
            let (sampling, mut rng) = (Sampling { temperature: 1.0, top_k, ..Sampling::GREEDY }, Xorshift::new(42));
            let request = Request { sampling, seed: 42, ..greedy(&engine, vec![0], 12) };
            assert_eq!(tokens(&run(&mut engine, &[request])[0]), [(); 12].map(|()| (rng.next_uniform() * kept) as u32));
        }
    }
}
