//! Models with sliding windows or recurrent state give the same text however their sequences are batched, cached and rewound.

use super::{requests::*, *};
use crate::{Feed, Model, Options, testing::fixture};

const MODELS: [&str; 2] = ["hf-lfm3", "hf-qwen35"];

fn graph(name: &str) -> Graph {
    Model::open(fixture(name).to_str().unwrap(), &Options::default()).unwrap().graph
}

fn engine_with(device: &Device, graph: &Graph, policy: Policy, change: fn(Settings) -> Settings) -> Engine {
    let backend = device.load(graph, &change(policy.settings(graph, Math::Exact, 64, CONTEXT))).unwrap();
    Engine::new(backend, graph, CONTEXT, None, Generation::default()).with_policy(policy)
}

fn roomy(device: &Device, graph: &Graph, policy: Policy) -> Engine {
    engine_with(device, graph, policy, |settings| settings)
}

#[test]
fn batches_drafts_checkpoints_and_preemption_change_no_token() {
    for graph in MODELS.map(graph) {
        let mut plain = roomy(&DEVICES[0], &graph, policy(1, false));
        let requests = mixed(&plain, 10);
        let alone = run(&mut plain, &requests);
        let tight: fn(Settings) -> Settings =
            |settings| Settings { slots: 8 * PAGE, window_slots: 6 * PAGE, states: 3, ..settings };
        let mut engines = [
            roomy(&DEVICES[0], &graph, policy(1, true)),
            roomy(&DEVICES[1], &graph, policy(3, true)),
            engine_with(&DEVICES[0], &graph, policy(4, true), tight),
        ];
        for engine in &mut engines {
            for (found, alone) in run(engine, &requests).iter().zip(&alone) {
                assert_eq!(tokens(found), tokens(alone), "{}", engine.device());
                assert!(found.iter().zip(alone).all(|(a, b)| (a.logprob - b.logprob).abs() < 1e-3), "{}", engine.device());
            }
        }
        assert!(engines[0].steps() < plain.steps(), "no draft was right");
    }
}

#[test]
fn a_second_turn_runs_only_what_is_new() {
    for (graph, device) in MODELS.map(graph).iter().flat_map(|graph| DEVICES.iter().map(move |device| (graph, device))) {
        let mut engine = roomy(device, graph, Policy { speculate: false, ..policy(1, true) });
        let first = greedy(&engine, (0..45).collect(), 22);
        let answer = tokens(&run(&mut engine, std::slice::from_ref(&first))[0]);
        let requests = [[&first.prompt, &answer, &[5, 6][..]].concat(), [&first.prompt[..42], &[5, 6]].concat()];
        let requests = requests.map(|prompt| greedy(&engine, prompt, 4));
        let (found, expected) = (run(&mut engine, &requests), run(&mut roomy(&DEVICES[0], graph, policy(1, false)), &requests));
        assert_eq!(Vec::from_iter(found.iter().map(|outputs| outputs[0].cached)), [64, 32]);
        found.iter().zip(&expected).for_each(|(found, expected)| assert_eq!(tokens(found), tokens(expected)));
    }
}

#[test]
fn forward_rewinds_by_computing_again() {
    let ids = Vec::from_iter(0..90);
    for graph in MODELS.map(graph) {
        let mut engine = roomy(&DEVICES[0], &graph, policy(2, false));
        let mut logits = |sequence, position, tokens| {
            Ok::<_, anyhow::Error>(engine.forward(&[Feed { sequence, position, tokens }])?.remove(0).logits)
        };
        let expected = logits(0, 0, &ids[..41]).unwrap();
        logits(1, 0, &ids).unwrap();
        assert_eq!(logits(1, 40, &ids[40..41]).unwrap(), expected);
        assert_eq!(logits(1, 41, &ids[41..]).unwrap(), logits(0, 41, &ids[41..]).unwrap());
        assert_refused((2..9).try_for_each(|sequence| logits(sequence, 0, &ids[..1]).map(drop)), &["room for 0 more"]);
        assert_refused(engine.add(engine.request(vec![1])), &["no room for another sequence"]);
    }
}

/// The fixture's expected values cover the long factors, so a copy that has the short ones in their place is the reference.
#[test]
fn long_rope_follows_each_sequence_as_it_grows() {
    let (phi, folder) = (graph("hf-phi3"), tempfile::tempdir().unwrap());
    let mut config = crate::testing::read_json(&fixture("hf-phi3/config.json"));
    config["rope_scaling"]["long_factor"] = config["rope_scaling"]["short_factor"].clone();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    std::fs::copy(fixture("hf-phi3/model.safetensors"), folder.path().join("model.safetensors")).unwrap();
    let short = Model::open(folder.path().to_str().unwrap(), &Options::default()).unwrap().graph;
    let mut references = [&short, &phi].map(|graph| roomy(&DEVICES[0], graph, policy(1, false)));
    for device in &*DEVICES {
        let mut engine = roomy(device, &phi, policy(2, true));
        let requests = [12, 30].map(|length| greedy(&engine, (0..length).collect(), 8));
        for (outputs, request) in run(&mut engine, &requests).iter().zip(requests) {
            for (index, output) in outputs.iter().enumerate() {
                let text = [&request.prompt, &tokens(outputs)[..index]].concat();
                let reference = &mut references[usize::from(text.len() > 16)];
                let expected = &run(reference, &[greedy(reference, text, 1)])[0][0];
                assert!(output.token == expected.token && (output.logprob - expected.logprob).abs() < 1e-3, "token {index}");
            }
        }
    }
}
