//! Attention and its gradients.

use super::{
    kernels::{pages, steps},
    training::{assert_gradients_agree, backward, batch, setups},
    *,
};

fn attention(heads: Heads) -> Graph {
    let mut b = Builder::default();
    let [q, k, v] = [heads.query, heads.kv, heads.kv].map(|count| b.embed(VOCAB, count * heads.size, 2.0));
    b.g.attention(q, k, v, heads);
    b.g
}

#[test]
fn attention_takes_ragged_batches_on_scattered_pages() {
    assert_attention_agrees(&[(6, 2, 6)]);
}

#[test]
fn wide_heads_and_large_groups_agree() {
    assert_attention_agrees(&[(5, 1, 64), (1, 1, 100), (2, 1, 130)]);
}

fn assert_attention_agrees(shapes: &[(usize, usize, usize)]) {
    let mut long = pages(24);
    fastrand::Rng::with_seed(3).shuffle(&mut long);
    let (short, other) = ([25, 24], [28, 26, 27]);
    let steps = [
        step_of(&[(0, 3, &short), (0, 37, &long), (0, 1, &other)], VOCAB),
        step_of(&[(37, 233, &long), (1, 33, &other)], VOCAB),
        // The long sequence's keys are split, and the others' later splits are empty.
        step_of(&[(3, 1, &short), (34, 9, &other), (270, 2, &long)], VOCAB),
    ];
    for setup in Setup::all() {
        for &(query, kv, size) in shapes {
            assert_agrees(&setup, &attention(Heads { query, kv, size }), &steps);
        }
    }
}

/// Keys and values that grow along the sequence, so that later terms outgrow f16 on the earlier ones' scale.
fn growing_attention(heads: Heads) -> Builder {
    let mut b = Builder::default();
    let [q, k, v] = [(heads.query, 0.0), (heads.kv, 0.01), (heads.kv, 0.2)].map(|(count, growth): (usize, f32)| {
        let width = count * heads.size;
        let values = Tensor::random(100, width, -1.0..1.0, b.g.weights().len() as u64).to_f32();
        let grown = values.iter().enumerate().map(|(at, value)| value * (growth * ((at / width) as f32 - 90.0)).exp());
        let table = b.g.weight("grown", Tensor::from_f32(width, &Vec::from_iter(grown)).unwrap());
        b.g.embed(table, Lookup::Position)
    });
    b.g.attention(q, k, v, heads);
    b
}

#[test]
fn attention_takes_terms_that_outgrow_the_earlier_ones() {
    for setup in Setup::all() {
        assert_agrees(&setup, &growing_attention(Heads { query: 2, kv: 1, size: 40 }).g, &steps(&[99]));
    }
}

#[test]
fn attention_ignores_stale_cells_that_hold_nan() {
    let mut g = Graph::default();
    let values: Vec<_> = (0..8 * 8).map(|i| if i < 8 { f32::NAN } else { (i as f32).sin() }).collect();
    let table = g.weight("table", Tensor::from_f32(8, &values).unwrap());
    let x = g.embed(table, Lookup::Token);
    let mixed = g.attention(x, x, x, Heads { query: 1, kv: 1, size: 8 });
    let filled = |token: fn(u32) -> u32, position, rows: u32| {
        let mut step = Step::default();
        step.push((0..rows).map(|row| Token::Id(token(row))), position, &[0, 1, 2]);
        step
    };
    for setup in Setup::all() {
        let results = [0, 1].map(|stale| {
            let mut gpu = setup.load(&g, &Settings::new(setup.math, 48, 1, 48));
            run(&mut gpu, &filled(if stale == 0 { |_| 0 } else { |_| 1 }, 0, 48));
            [(0, 19), (19, 1)].map(|(position, rows)| {
                run(&mut gpu, &filled(|row| 1 + row % 7, position, rows));
                gpu.read(mixed).unwrap().unwrap()
            })
        });
        assert_eq!(results[0], results[1]);
    }
}

#[test]
fn wide_heads_have_their_gradients() {
    let mut b = Builder::default();
    let heads = Heads { query: 2, kv: 1, size: 102 };
    let [q, k, v] = [heads.query, heads.kv, heads.kv].map(|count| b.embed(VOCAB, count * heads.size, 1.5));
    let mixed = b.g.attention(q, k, v, heads);
    b.linear(mixed, VOCAB, DType::F32, false);
    for setup in setups() {
        assert_gradients_agree(&setup, &backward(&b.g), &batch(&[35, 3], 1.0));
    }
}

#[test]
fn attention_has_gradients_of_any_size() {
    let mut b = growing_attention(Heads { query: 2, kv: 1, size: 22 });
    b.linear(b.g.logits(), VOCAB, DType::F32, false);
    let mut setup = setups().pop().unwrap();
    // Other tests have these products, which lavapipe is slow to compile.
    setup.variants.remove(&Variant::Coop);
    [1e-12, 1e12].into_iter().for_each(|weight| assert_gradients_agree(&setup, &backward(&b.g), &batch(&[99, 3], weight)));
}
