//! Attention and its gradients.

use super::{
    kernels::{pages, steps},
    training::{assert_gradients_agree, backward, batch, learner, pass, setups, states, train_settings},
    *,
};
use crate::{
    gpu::{
        kernels::LARGEST_HEAD,
        table::{Count, Table},
        train::stages::stages,
    },
    graph::{AttentionSpec, Pass, Recompute, State},
};
use std::collections::HashSet;

fn attention(spec: AttentionSpec) -> Graph {
    let (mut b, heads) = (Builder::default(), spec.heads);
    let [q, k, v] = [heads.query, heads.kv, heads.kv].map(|count| b.embed(VOCAB, count * heads.size, 2.0));
    b.g.attention_with(q, k, v, spec);
    b.g
}

fn plain((query, kv, size): (usize, usize, usize)) -> AttentionSpec {
    AttentionSpec::new(Heads { query, kv, size })
}

fn windowed(window: usize) -> AttentionSpec {
    AttentionSpec { window: window.try_into().ok(), scale: 0.2, ..plain((4, 2, 10)) }
}

#[test]
fn attention_takes_ragged_batches_on_scattered_pages() {
    assert_attention_agrees(&[plain((6, 2, 6))]);
}

#[test]
fn wide_heads_and_large_groups_agree() {
    assert_attention_agrees(&[(5, 1, 64), (1, 1, 100), (2, 1, 250)].map(plain));
}

#[test]
fn the_widest_heads_agree() {
    assert_attention_agrees(&[plain((3, 1, 509))]);
}

#[test]
fn windows_agree() {
    assert_attention_agrees(&[3, 150].map(windowed));
}

/// Only 16×16 matrices make a tile taller than a block, so that some of its rows see none of the first block.
#[test]
#[ignore = "needs matrix units"]
fn a_window_may_start_after_the_first_block_of_its_tile() {
    let setup = Setup { emulated: Some(32), variants: [Variant::CoopAttention].into(), ..Setup::coop() };
    assert_agrees(&setup, &attention(windowed(3)), &steps(&[70]));
}

#[test]
fn the_widest_heads_fit_in_32_kib_of_workgroup_memory() {
    let model = trainable(plain((4, 1, LARGEST_HEAD)), None);
    for math in [Math::Fast, Math::Exact] {
        let target = translation::target(&[], None, math, Tiling::default());
        let shaders = HashSet::<_>::from_iter(translation::shaders_of(&model, &target, true));
        let of_attention = shaders.iter().filter(|shader| shader.constants.contains_key("WINDOW"));
        let bytes = of_attention
            .map(|shader| registers::workgroup_variables(&shader.source()).iter().map(|(_, bytes)| bytes).sum::<u32>());
        assert!(bytes.max().unwrap() <= 32 << 10);
    }
}

fn assert_attention_agrees(specs: &[AttentionSpec]) {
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
        for &spec in specs {
            // The first step's four lone rows have a workgroup for each head, and the last step's share them.
            let setup = Setup { tiling: Tiling { attention_groups: 4 * spec.heads.query, ..setup.tiling }, ..setup.clone() };
            assert_agrees(&setup, &attention(spec), &steps);
        }
    }
}

/// Attention on tables that hold `value(position, channel, random)` for each of q, k and v.
fn attention_by_position(heads: Heads, values: [fn(f32, usize, f32) -> f32; 3]) -> Builder {
    let mut b = Builder::default();
    let [q, k, v] = [(heads.query, values[0]), (heads.kv, values[1]), (heads.kv, values[2])].map(|(count, value)| {
        let width = count * heads.size;
        let random = Tensor::random(100, width, -1.0..1.0, b.g.weights().len() as u64).to_f32();
        let values = random.iter().enumerate().map(|(at, &random)| value((at / width) as f32, at % heads.size, random));
        let table = b.g.weight("by position", Tensor::from_f32(width, &Vec::from_iter(values)).unwrap());
        b.g.embed(table, Lookup::Position)
    });
    b.g.attention(q, k, v, heads);
    b
}

/// Keys and values that grow along the sequence, so that later terms outgrow f16 on the earlier ones' scale.
fn growing_attention(heads: Heads) -> Builder {
    let grown = [|_, _, q| q, |at: f32, _, k| k * (0.01 * (at - 90.0)).exp(), |at: f32, _, v| v * (0.2 * (at - 90.0)).exp()];
    attention_by_position(heads, grown)
}

#[test]
fn attention_takes_terms_that_outgrow_the_earlier_ones() {
    let heads = Heads { query: 2, kv: 1, size: 40 };
    // Every 32 keys, the scores rise by more than f16's range, while the values keep their size.
    let rising = attention_by_position(
        heads,
        [
            |_, channel, q| if channel < 4 { 1.0 } else { q },
            |at, channel, k| if channel < 4 { at - 50.0 } else { k },
            |_, _, v| v,
        ],
    );
    for setup in Setup::all() {
        [&growing_attention(heads).g, &rising.g].into_iter().for_each(|graph| assert_agrees(&setup, graph, &steps(&[99])));
    }
}

/// Attention whose q, k and v are NaN for token 0, wherever `broken` says so.
fn attention_with_nan(broken: [bool; 3]) -> (Graph, Value) {
    let mut g = Graph::default();
    let [q, k, v] = broken.map(|broken| {
        let values: Vec<_> = (0..8 * 8).map(|i| if i == 5 && broken { f32::NAN } else { (i as f32).sin() }).collect();
        let table = g.weight("table", Tensor::from_f32(8, &values).unwrap());
        g.embed(table, Lookup::Token)
    });
    let y = g.attention(q, k, v, Heads { query: 1, kv: 1, size: 8 });
    (g, y)
}

#[test]
fn a_nan_in_q_k_or_v_reaches_the_result() {
    for setup in Setup::all() {
        let device = setup.device();
        for tensor in 0..3 {
            let (graph, y) = attention_with_nan([0, 1, 2].map(|index| index == tensor));
            let mut gpu = setup.load_on(&device, &graph, &Settings::new(setup.math, 48, 1, 48));
            // A query spoils its own row. A key or a value spoils the later rows, of a prompt and then of decoding.
            let token = |at: u32| Token::Id(u32::from(if tensor == 0 { at < 39 } else { at != 35 }));
            for positions in [0..40, 40..41] {
                let mut step = Step::default();
                step.push(positions.clone().map(token), positions.start as usize, &[0, 1, 2]);
                run(&mut gpu, &step);
                let found = gpu.read(y).unwrap().unwrap();
                assert!(found[found.len() - 8..].iter().any(|value| value.is_nan()), "{tensor} at {positions:?} with {setup:?}");
            }
        }
    }
}

#[test]
fn attention_ignores_stale_slots_that_hold_nan() {
    let (g, mixed) = attention_with_nan([true; 3]);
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
fn a_deep_row_s_keys_are_split_beside_a_long_prompt() {
    let (mut table, pages) = (Table::default(), Vec::from_iter(0..272));
    table.write(&step_of(&[(0, 256, &pages[256..]), (4095, 1, &pages[..256])], VOCAB), 32);
    let splits = |above, up_to| Count::Splits { most: 99, above, up_to };
    let counts = [Count::Tiles, Count::SplitRows, splits(0, 31), splits(31, 32), splits(32, 99)];
    assert_eq!(counts.map(|count| table.count(count)), [8, 1, 0, 32, 0]);
}

/// One layer of attention under a head. Its first three weights are the tables of q, k and v.
fn trainable(spec: AttentionSpec, pairing: Option<Pairing>) -> Graph {
    let (mut b, heads) = (Builder::default(), spec.heads);
    b.g.set_layer(Some(0));
    let [mut q, mut k, v] = [heads.query, heads.kv, heads.kv].map(|count| b.embed(VOCAB, count * heads.size, 1.5));
    if let Some(pairing) = pairing {
        let rope = Rope { frequencies: (0..heads.size / 2).map(|pair| 0.7f32.powi(pair as i32)).collect(), pairing };
        [q, k] = [q, k].map(|x| b.g.rope(x, &rope));
    }
    let y = b.g.attention_with(q, k, v, spec);
    b.g.set_layer(None);
    b.linear(y, VOCAB, DType::F32, false);
    b.g
}

/// Other tests have the products on the matrix units, which lavapipe is slow to compile.
fn attention_setups() -> impl Iterator<Item = Setup> {
    setups().into_iter().map(|mut setup| {
        setup.variants.remove(&Variant::Coop);
        setup
    })
}

#[test]
fn attention_gradients_stay_in_bounds_through_rope() {
    let graph = backward(&trainable(plain((4, 2, 10)), Some(Pairing::HalfSplit)));
    // The batch fills its buffers, so its last tiles and blocks reach past them.
    attention_setups().for_each(|setup| {
        assert_gradients_agree(&Setup { checked: true, scalar_pointers: true, ..setup }, &graph, &batch(&[70, 1, 57], 1.0))
    });
}

#[test]
fn windows_have_their_gradients() {
    for setup in attention_setups() {
        for window in [2, 34] {
            assert_gradients_agree(
                &setup,
                &backward(&trainable(windowed(window), Some(Pairing::HalfSplit))),
                &batch(&[101, 9], 1.0),
            );
        }
    }
}

#[test]
#[ignore = "needs matrix units"]
fn wide_heads_have_their_gradients_on_64_lanes() {
    let setup = Setup { emulated: Some(64), variants: [Variant::CoopAttention].into(), ..Setup::coop() };
    let graph = trainable(plain((1, 1, 70)), None).differentiate(&[0, 1].map(Weight).into(), Recompute::Cheap).unwrap();
    assert_gradients_agree(&setup, &graph, &batch(&[35], 1.0));
}

#[test]
fn wide_heads_have_their_gradients() {
    for setup in attention_setups() {
        for (size, pairing) in [(102, Some(Pairing::Interleaved)), (511, None)] {
            assert_gradients_agree(&setup, &backward(&trainable(plain((2, 1, size)), pairing)), &batch(&[35, 3], 1.0));
        }
    }
}

#[test]
fn seeded_shapes_have_whichever_gradients_are_wanted() {
    let mut random = fastrand::Rng::with_seed(5);
    for setup in attention_setups() {
        for (wanted, attention_threads) in [(&[0, 2][..], 64), (&[1], 256)] {
            let kv = random.usize(1..=3);
            let heads = Heads { query: kv * random.usize(1..=3), kv, size: 2 * random.usize(1..=20) };
            let trained = wanted.iter().copied().map(Weight).collect();
            let graph =
                trainable(AttentionSpec::new(heads), Some(Pairing::HalfSplit)).differentiate(&trained, Recompute::Cheap).unwrap();
            let setup = Setup { tiling: Tiling { attention_threads, ..setup.tiling }, ..setup.clone() };
            assert_gradients_agree(&setup, &graph, &batch(&[(); 3].map(|()| random.usize(1..70)), 1.0));
        }
    }
}

#[test]
fn recomputed_attention_gives_the_same_bits() {
    let (model, setup) = (trainable(plain((4, 2, 10)), Some(Pairing::HalfSplit)), attention_setups().last().unwrap());
    let [cheap, layers] = [Recompute::Cheap, Recompute::Layers].map(|recompute| {
        let graph = model.differentiate(&[0, 1, 2].map(Weight).into(), recompute).unwrap();
        let mut gpu = learner(&setup, &graph, &train_settings(setup.math, 80));
        pass(&mut gpu, &batch(&[70, 9], 1.0), Pass::Accumulate);
        states(&mut gpu, &graph, State::Gradient)
    });
    assert!(cheap == layers && cheap.iter().all(|gradient| gradient.iter().any(|&value| value != 0.0)));
}

#[test]
fn training_takes_two_dispatches_forward_and_three_backward_with_rope_in_them() {
    let graph = backward(&trainable(plain((4, 2, 64)), Some(Pairing::HalfSplit)));
    let units = Some(MatrixUnits { side: 16, lanes: 32, scalar_pointers: false });
    for variants in [&[][..], &[Variant::CoopAttention]] {
        let target = translation::target(variants, units, Math::Fast, Tiling::default());
        let (_, stages) = stages(&graph, &train_settings(Math::Fast, 64), target, true).unwrap();
        let of_layer = stages.iter().flat_map(|stage| &stage.launches).filter(|(layer, _)| layer.is_some());
        let names = Vec::from_iter(of_layer.map(|(_, launch)| &launch.name).filter(|name| !name.contains("embed")));
        assert_eq!(names.len(), 5, "{names:?}");
    }
}

#[test]
fn attention_has_gradients_of_any_size() {
    let mut b = growing_attention(Heads { query: 2, kv: 1, size: 22 });
    b.linear(b.g.logits(), VOCAB, DType::F32, false);
    let setup = Setup { checked: true, ..attention_setups().last().unwrap() };
    [1e-12, 1e12].into_iter().for_each(|weight| assert_gradients_agree(&setup, &backward(&b.g), &batch(&[99, 3], weight)));
}
