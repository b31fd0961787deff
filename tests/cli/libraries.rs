//! The Rust API, from outside the crate.

#[expect(dead_code, reason = "its `main` only prints")]
#[path = "../../examples/custom_model.rs"]
mod custom_model;

use super::*;
use custom_model::{PROMPT, WIDTH};
use shadelm::{
    DType, Device, Engine, Feed, Math, Model, Options, Sampling,
    gpu::Kernels,
    graph::{self, Draw, Graph, Lookup, Pick, Rule, Settings, Step, Token},
    model::{Checkpoint, Conversion},
    tensor::Tensor,
};

fn open(device: &str) -> Device {
    Device::open(&device.parse().unwrap(), &Kernels::Auto).unwrap()
}

fn load(device: &str, batch: usize) -> Engine {
    let options = Options { device: device.parse().unwrap(), math: Math::Exact, batch, ..Options::default() };
    Engine::load(&fixture("hf-llama3"), &options).unwrap()
}

fn feed(sequence: usize, position: usize, tokens: &[u32]) -> Feed<'_> {
    Feed { sequence, position, tokens }
}

#[track_caller]
fn assert_refused<T>(result: shadelm::Result<T>, words: &str) {
    let message = format!("{:#}", result.err().expect("it should be refused"));
    assert!(message.contains(words), "`{message}` should say `{words}`");
}

#[test]
fn the_custom_model_runs_on_both_back_ends() {
    let table = custom_model::build().unwrap().0.weights()[0].tensor.to_f32();
    let normed = PROMPT.iter().flat_map(|&id| {
        let row = &table[id as usize * WIDTH..][..WIDTH];
        let size = (row.iter().map(|x| x * x).sum::<f32>() / WIDTH as f32 + 1e-5).sqrt();
        row.iter().map(move |x| x / size)
    });
    let (normed, [cpu, gpu]) = (normed.collect(), DEVICES.map(|device| custom_model::run(device).unwrap()));
    assert_eq!((cpu.1.len(), &cpu.1), (12, &gpu.1));
    [cpu.0, gpu.0].into_iter().for_each(|rows| assert_close(&rows.into(), &normed, 1e-5));
}

#[test]
fn every_value_can_be_read_on_both_back_ends() {
    let (graph, _) = custom_model::build().unwrap();
    let [mut cpu, mut gpu] = DEVICES.map(|device| {
        let options = Options { keep_values: true, math: Math::Exact, batch: 2, ..Options::default() };
        let mut engine = Engine::from_graph(&graph, 16, &open(device), &options).unwrap();
        engine.forward(&[feed(0, 0, &PROMPT), feed(1, 0, &[1, 2])]).unwrap();
        engine
    });
    for (value, node) in graph.values() {
        let expected = cpu.read(value).unwrap();
        assert_eq!(expected.len(), node.width * if node.rows == graph::Rows::Tokens { 5 } else { 2 });
        assert_close(&gpu.read(value).unwrap().into(), &expected.into(), 1e-4);
    }
}

#[test]
fn sequences_go_on_from_wherever_they_are_rewound_to() {
    let expected = read_json(fixture("hf-llama3/expected.json"));
    let [prompt, ids] = ["prompt_ids", "ids"].map(|key| serde_json::from_value::<Vec<u32>>(expected[key].clone()).unwrap());
    let text = [prompt.as_slice(), &ids].concat();
    for device in DEVICES {
        let (mut engine, mut random) = (load(device, 3), fastrand::Rng::with_seed(1));
        // How much of each sequence is the text; past that, it may hold noise.
        let mut right = [0; 3];
        for round in 0..20 {
            let ends = [(); 3].map(|()| if round == 0 { prompt.len() } else { random.usize(prompt.len()..text.len()) });
            let feeds = [2, 0, 1].map(|at| {
                let position = random.usize(..=right[at].min(ends[at] - 1));
                feed(at, position, &text[position..ends[at]])
            });
            for (feed, prediction) in feeds.iter().zip(engine.forward(&feeds).unwrap()) {
                let end = ends[feed.sequence];
                assert_eq!((prediction.token, engine.length(feed.sequence)), (text[end], end), "on the {device}");
                if end == prompt.len() {
                    assert_close(&prediction.logits.into(), &expected["last_logits"], 1e-3);
                }
            }
            right = ends.map(|end| random.usize(..=end));
            engine.forward(&[0, 1, 2].map(|at| feed(at, right[at], &[3; 9]))).unwrap();
        }
    }
}

#[test]
fn refused_feeds_change_nothing_and_requests_share_the_cache() {
    let mut engine = load("cpu", 1);
    assert_refused(engine.read(graph::Value(0)), "nothing has run");
    let before = engine.forward(&[feed(0, 0, &[5; 20])]).unwrap().remove(0);
    for (bad, words) in [
        (feed(0, 0, &[1]), "fed twice"),
        (feed(1, 1, &[1]), "cannot go on at position 1"),
        (feed(1, usize::MAX, &[1]), "cannot go on"),
        (feed(1, 0, &[]), "no tokens"),
        (feed(1, 0, &[131]), "token id 131"),
        (feed(1, 0, &[1; 65]), "the context holds 64"),
        (feed(1, 0, &[1; 49]), "room for 64"),
    ] {
        assert_refused(engine.forward(&[feed(0, 0, &[1]), bad]), words);
    }
    assert_refused(engine.read(graph::Value(0)), "keep_values");
    assert_refused(engine.read(graph::Value(999)), "none is number 999");

    let mut request = engine.request(vec![1]);
    request.ignore_eos = true;
    assert_refused(engine.add(request.clone()), "leave 32");
    request.max_tokens = Some(32);
    assert_eq!(engine.generate(request.clone()).unwrap().map(Result::unwrap).count(), 32);
    let after = engine.forward(&[feed(0, 19, &[5])]).unwrap().remove(0);
    assert_close(&after.logits.into(), &before.logits.into(), 1e-4);

    engine.forget(0);
    request.max_tokens = None;
    engine.add(request).unwrap();
    assert_refused(engine.forward(&[feed(0, 0, &[1])]), "in progress");
}

#[test]
fn weight_types_that_are_only_read_are_refused() {
    let (name, folder) = (fixture("hf-llama3"), tempfile::tempdir().unwrap());
    for dtype in DType::READ_ONLY.into_iter().chain([DType::Int8 { block: 0 }]) {
        let weights = Some(dtype);
        assert_refused(Model::open(&name, &Options { weights, ..Options::default() }), "cannot be converted");
        let conversion = Conversion { weights, ..Conversion::default() };
        assert_refused(
            Checkpoint::open(&name).unwrap().convert(&folder.path().join("a.gguf"), &conversion),
            "cannot be converted",
        );
    }
}

#[test]
fn graphs_and_steps_that_no_kernel_could_run_are_refused() {
    let embedding = |tensor| {
        let mut graph = Graph::default();
        let table = graph.weight("table", tensor);
        graph.embed(table, Lookup::Token);
        graph
    };
    let (table, settings) = (Tensor::random(4, 48, 0.0..1.0, 1), Settings::new(Math::Exact, 4, 1, 16));
    for device in DEVICES.map(open) {
        assert_refused(device.load(&Graph::default(), &settings), "no ops");
        assert_refused(device.load(&embedding(Tensor::random(4, 0, 0.0..1.0, 1)), &settings), "empty");
        assert_refused(device.load(&embedding(table.convert(DType::Int8 { block: 24 })), &settings), "blocks of 24");
        assert_refused(device.load(&embedding(table.clone()), &Settings { picks: usize::MAX, ..settings }), "picks");
        assert_refused(Engine::from_graph(&embedding(table.clone()), 16, &device, &Options::default()), "select_rows");
    }

    let mut gpu = open("gpu").load(&custom_model::build().unwrap().0, &settings).unwrap();
    let mut step = Step::default();
    step.push([Token::Id(1)], 0, &[0]);
    step.picks.push(Pick { row: 0, rule: Rule::Sample(Draw { sampling: Sampling::default(), uniform: f32::NAN }) });
    assert_refused(gpu.submit(&step), "uniform");
    step.spans[0].position = usize::MAX;
    assert_refused(gpu.submit(&step), "at most 16 positions");
}
