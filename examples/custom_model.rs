//! Defines a model that the crate does not know, reads a value from inside it, and generates with it.
//!
//! `cargo run --release --example custom_model -- gpu`

use shadelm::{
    Device, Engine, Feed, Math, Options, Result, Sampling,
    gpu::Kernels,
    graph::{Graph, Heads, Lookup, Pairing, Rope, Value, Weight},
    tensor::Tensor,
};

/// Channels in a row of activations.
pub const WIDTH: usize = 48;
/// Token ids, as this model has no tokenizer.
pub const PROMPT: [u32; 3] = [7, 8, 9];
const VOCAB: usize = 100;
const CONTEXT: usize = 64;
const HEADS: Heads = Heads { query: 4, kv: 1, size: 12 };

/// One block whose attention and feed-forward network run side by side. Also returns the input that they share.
pub fn build() -> Result<(Graph, Value)> {
    let mut g = Graph::default();
    let embedding = random(&mut g, "embedding", VOCAB, WIDTH);
    let x = g.embed(embedding, Lookup::Token);
    let gain = g.weight("gain", Tensor::from_f32(WIDTH, &[1.0; WIDTH])?);
    let normed = g.rms_norm(x, gain, 1e-5);

    let rope = Rope { frequencies: (0..HEADS.size / 2).map(|i| 0.3f32.powi(i as i32)).collect(), pairing: Pairing::HalfSplit };
    let [q, k, v] = [("q", HEADS.query), ("k", HEADS.kv), ("v", HEADS.kv)]
        .map(|(name, heads)| linear(&mut g, name, normed, heads * HEADS.size));
    let (q, k) = (g.rope(q, &rope), g.rope(k, &rope));
    let mixed = g.attention(q, k, v, HEADS);

    let up = linear(&mut g, "up", normed, 4 * WIDTH);
    let hidden = g.gelu(up);
    let down = linear(&mut g, "down", hidden, WIDTH);
    let update = g.add(mixed, down);
    let x = g.add(x, update);

    // Only the rows that choose a token go through the head. The last op gives the logits.
    let x = g.select_rows(x);
    linear(&mut g, "head", x, VOCAB);
    Ok((g, normed))
}

fn linear(g: &mut Graph, name: &str, x: Value, width: usize) -> Value {
    let weight = random(g, name, width, g[x].width);
    g.linear(x, weight, None)
}

/// A real model would map its file and wrap the bytes with `Tensor::new`.
fn random(g: &mut Graph, name: &str, rows: usize, cols: usize) -> Weight {
    g.weight(name, Tensor::random(rows, cols, -0.3..0.3, g.weights().len() as u64))
}

/// The normed prompt as `[tokens, WIDTH]`, and the ids that follow it.
pub fn run(device: &str) -> Result<(Vec<f32>, Vec<u32>)> {
    let (graph, normed) = build()?;
    let device = Device::open(&device.parse()?, &Kernels::Auto)?;
    let options = Options { keep_values: true, math: Math::Exact, ..Options::default() };
    let mut engine = Engine::from_graph(&graph, CONTEXT, &device, &options)?;

    engine.forward(&[Feed { sequence: 0, position: 0, tokens: &PROMPT }])?;
    let rows = engine.read(normed)?;
    engine.forget(0);

    let mut request = engine.request(PROMPT.to_vec());
    (request.sampling, request.max_tokens) = (Sampling::GREEDY, Some(12));
    let ids = engine.generate(request)?.map(|output| Ok(output?.token)).collect::<Result<_>>()?;
    Ok((rows, ids))
}

fn main() -> Result<()> {
    let (rows, ids) = run(&std::env::args().nth(1).unwrap_or_default())?;
    for (token, row) in PROMPT.iter().zip(rows.chunks(WIDTH)) {
        println!("token {token} after the norm: {:.3?} ...", &row[..4]);
    }
    println!("then: {ids:?}");
    Ok(())
}
