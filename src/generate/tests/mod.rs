mod cache;
mod fitting;
mod hybrids;
mod requests;
mod scheduling;
mod schemas;
mod tools;

use super::{Engine, Output, Policy, Request, RequestId, rng::Xorshift, stops::StopStrings};
use crate::{
    Device, Math,
    gpu::Kernels,
    graph::{Graph, Lookup, PAGE, Settings},
    tensor::Tensor,
    testing::assert_refused,
    text::Generation,
};
use fastrand::Rng;
use std::{collections::BTreeMap, sync::LazyLock};

static DEVICES: LazyLock<[Device; 2]> =
    LazyLock::new(|| ["cpu", "gpu"].map(|name| Device::open(&name.parse().unwrap(), &Kernels::Only([].into())).unwrap()));

const CONTEXT: usize = 160;

fn policy(batch: usize, shortcuts: bool) -> Policy {
    Policy { batch, reuse_prefixes: shortcuts, speculate: shortcuts, responsive: shortcuts }
}

fn engine(device: &Device, graph: &Graph, policy: Policy, pages: usize) -> Engine {
    let backend = device.load(graph, &Settings::new(Math::Exact, 64, policy.picks(), pages * PAGE)).unwrap();
    Engine::new(backend, graph, CONTEXT, None, Generation::default()).with_policy(policy)
}

/// A model whose logits after token t are row t of `table`.
fn bigrams(table: Tensor) -> Graph {
    let mut graph = Graph::default();
    let table = graph.weight("logits", table);
    let x = graph.embed(table, Lookup::Token);
    graph.select_rows(x);
    graph
}

/// Runs the requests together, and returns the outputs of each.
fn run(engine: &mut Engine, requests: &[Request]) -> Vec<Vec<Output>> {
    let mut outputs: BTreeMap<_, _> = requests.iter().map(|request| (engine.add(request.clone()).unwrap(), Vec::new())).collect();
    while let Some(output) = engine.next_output().unwrap() {
        outputs.get_mut(&output.request).unwrap().push(output);
    }
    assert_eq!(engine.usage().held_pages, 0);
    outputs.into_values().collect()
}

fn tokens(outputs: &[Output]) -> Vec<u32> {
    outputs.iter().map(|output| output.token).collect()
}

// A server keeps the engine on a thread of its own, and makes requests on others.
const _: () = {
    const fn between_threads<Sent: Send, Shared: Send + Sync>() {}
    between_threads::<Engine, (Request, crate::text::Tokenizer)>();
};

#[test]
fn random_numbers_are_llama2c_s() {
    let mut rng = Xorshift::new(42);
    for draw in [1456360119u32, 3359763283, 3393612768] {
        assert_eq!(rng.next_uniform(), (draw >> 8) as f32 / 16777216.0);
    }
}

#[test]
fn text_ends_before_the_first_stop_however_it_is_cut() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let mut word =
            |most: usize| (0..random.usize(1..=most)).map(|_| random.choice(['a', 'b', 'é', '\n']).unwrap()).collect::<String>();
        let (stop, pieces) = (word(4), (0..6).map(|_| word(3)).collect::<Vec<_>>());
        let whole = pieces.concat();

        let (mut stops, mut shown) = (StopStrings::new(vec![stop.clone(), "never".into()]), String::new());
        let stopped = pieces.iter().enumerate().any(|(index, piece)| {
            let mut piece = piece.clone();
            let stopped = stops.filter(&mut piece, index + 1 == pieces.len());
            shown += &piece;
            stopped
        });
        assert_eq!((stopped, shown.as_str()), (whole.contains(&stop), whole.split(&stop).next().unwrap()), "{pieces:?} {stop:?}");
    }
}

#[test]
fn text_that_cannot_start_a_stop_is_not_held_back() {
    let (mut stops, mut piece) = (StopStrings::new(vec!["\n\n".into()]), "why?\n".to_owned());
    assert!(!stops.filter(&mut piece, false));
    assert_eq!(piece, "why?");
}
