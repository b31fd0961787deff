//! What newer families add to attention: partial RoPE, sinks, shared keys and values, encoders, and other caches.

use super::{
    kernels::{pages, steps},
    training::{assert_gradients_agree, batch, setups},
    *,
};
use crate::{
    gpu::{
        buffer::{Buffer, Contents},
        program::Shape,
    },
    graph::{AttentionSpec, Recompute, RopeSpec, StateSlots, Temperature},
};

/// Two layers that share k and v, with sinks, and with RoPE on three pairs of each head. Heads of 12 are normed.
pub fn shared_layers(size: usize) -> Graph {
    let (mut b, heads) = (Builder::default(), Heads { query: 6, kv: 2, size });
    let whole = RopeSpec::new(Rope { frequencies: [1.0, 0.3, 0.05].into(), pairing: Pairing::HalfSplit });
    let rope = RopeSpec { head_size: size, magnitude: 1.2, ..whole };
    let project = |b: &mut Builder, x, count: usize, temperature| {
        let mut x = b.linear(x, count * size, DType::F32, true);
        if size == 12 {
            let gain = b.weight(1, size, 1.5, DType::F32);
            x = b.g.rms_norm(x, gain, 1e-2);
        }
        b.g.rope_with(x, RopeSpec { temperature, ..rope.clone() })
    };
    let mut x = b.embed(VOCAB, 24, 1.0);
    b.g.set_layer(Some(0));
    x = crate::verify::rms_norm(&mut b.g, x);
    let (k, v) = (project(&mut b, x, heads.kv, None), b.linear(x, heads.kv * size, DType::F32, false));
    for layer in 0..2 {
        b.g.set_layer(Some(layer));
        let q = project(&mut b, x, heads.query, Some(Temperature { beta: 0.1, interval: 16.try_into().unwrap() }));
        let sinks = Some(b.weight(1, heads.query, 5.0, DType::F32));
        x = b.g.attention_with(q, k, v, AttentionSpec { sinks, ..AttentionSpec::new(heads) });
    }
    b.g.set_layer(None);
    let x = b.g.select_rows(x);
    b.linear(x, VOCAB, DType::F32, false);
    b.g
}

/// Other tests have the products on the matrix units, which lavapipe is slow to compile.
fn without_coop_products(mut setup: Setup) -> Setup {
    setup.variants.remove(&Variant::Coop);
    setup
}

#[test]
fn shared_layers_agree_in_tiles_and_in_split_rows() {
    for setup in Setup::all().into_iter().map(without_coop_products) {
        assert_agrees(&setup, &shared_layers(if setup.math == Math::Exact { 10 } else { 12 }), &steps(&[259, 1]));
    }
    assert_agrees(&Setup { fuse: false, checked: true, ..Setup::baseline() }, &shared_layers(10), &steps(&[3]));
}

fn decoding(graph: &Graph) -> Program {
    let target = translation::target(&[], None, Math::Fast, Tiling::default());
    Program::new(graph, &Settings::new(Math::Fast, 1, 1, 16), target, true).unwrap()
}

#[track_caller]
fn assert_dispatches(program: &Program, layer: usize, expected: usize) {
    let of_layer = program.launches(Shape::DECODE).into_iter().filter(|(own, _)| *own == Some(layer));
    // A step runs only one of attention's launches, and the merge only in a long context.
    let others = Vec::from_iter(of_layer.map(|(_, launch)| launch.name).filter(|name| !name.starts_with("attention")));
    assert_eq!(others.len() + 1, expected, "{others:?}");
}

#[test]
fn the_norms_of_all_heads_take_one_dispatch_even_if_v_starts_as_k() {
    for v_is_k in [false, true] {
        let (mut b, heads) = (Builder::default(), NORMED_HEADS);
        let x = b.embed(VOCAB, 24, 1.0);
        b.g.set_layer(Some(0));
        let [q, k] = [heads.query, heads.kv].map(|count| b.linear(x, count * heads.size, DType::F32, false));
        let v = if v_is_k { k } else { b.linear(x, heads.kv * heads.size, DType::F32, false) };
        let [q, k] = [q, k].map(|x| {
            let gain = b.weight(1, heads.size, 0.5, DType::F32);
            let normed = b.g.rms_norm_with_offset(x, gain, 1.0, 1e-2);
            b.g.rope(normed, &Rope { frequencies: [1.0, 0.5, 0.1, 0.0, 0.0, 0.0].into(), pairing: Pairing::HalfSplit })
        });
        let v = b.g.rms_norm_without_gain(v, heads.size, 0.3);
        b.g.attention(q, k, v, heads);
        assert_dispatches(&decoding(&b.g), 0, 3);
        assert_agrees(&Setup { checked: true, ..Setup::baseline() }, &b.g, &steps(&[3]));
    }
}

#[test]
fn shared_layers_have_one_cache_and_rope_has_no_dispatch() {
    for (size, dispatches) in [(10, 2), (12, 3)] {
        let program = decoding(&shared_layers(size));
        (0..2).for_each(|layer| assert_dispatches(&program, layer, dispatches));
        let is_cache = |buffer: &&Buffer| matches!(buffer, Buffer::KvSlots { contents: Contents::Cache(_), .. });
        assert_eq!(program.buffer_plan(true).buffers.iter().filter(is_cache).count(), 1);
    }
}

#[test]
fn shared_layers_have_their_gradients() {
    let model = shared_layers(10);
    for setup in setups().into_iter().map(without_coop_products) {
        let recompute = if setup.math == Math::Exact { Recompute::Layers } else { Recompute::Cheap };
        assert_gradients_agree(&setup, &model.differentiate(&model.all_weights(), recompute).unwrap(), &batch(&[41, 3], 1.0));
    }
}

#[test]
fn an_encoder_sees_its_whole_span() {
    let (mut b, heads) = (Builder::default(), Heads { query: 2, kv: 2, size: 10 });
    let [q, k, v] = [(); 3].map(|()| b.embed(VOCAB, 20, 2.0));
    b.g.attention_with(q, k, v, AttentionSpec { causal: false, ..AttentionSpec::new(heads) });
    let pages = pages(10);
    let step = step_of(
        &[(0, 3, &pages[..1]), (0, 70, &pages[1..6]), (0, 1, &pages[6..7]), (0, 9, &pages[7..8]), (0, 7, &pages[8..])],
        VOCAB,
    );
    Setup::all().iter().for_each(|setup| assert_agrees(setup, &b.g, std::slice::from_ref(&step)));
}

#[test]
fn every_kernel_reads_every_type_of_cache() {
    for setup in Setup::all().into_iter().map(without_coop_products) {
        let other = if setup.math == Math::Exact { CacheType::F16 } else { CacheType::F32 };
        for (cache, size) in [(CacheType::Q8, if setup.math == Math::Exact { 10 } else { 32 }), (other, 10)] {
            let setup = Setup { cache: Some(cache), checked: size == 10 && cache == CacheType::Q8, ..setup.clone() };
            assert_agrees(
                &setup,
                &shared_layers(size),
                &[step_of(&[(0, 35, &[2, 0, 1])], VOCAB), step_of(&[(35, 1, &[2, 0, 1])], VOCAB)],
            );
        }
    }
}

#[test]
fn a_window_reads_only_its_own_pages_and_none_before_it() {
    let mut b = Builder::default();
    let [q, k, v] = [(); 3].map(|()| {
        // The token after the vocabulary is NaN.
        let values = [Tensor::random(VOCAB, 8, -2.0..2.0, b.g.weights().len() as u64).to_f32(), vec![f32::NAN; 8]].concat();
        let table = b.g.weight("table", Tensor::from_f32(8, &values).unwrap());
        b.g.embed(table, Lookup::Token)
    });
    let spec = AttentionSpec { window: 17.try_into().ok(), ..AttentionSpec::new(Heads { query: 1, kv: 1, size: 8 }) };
    let (y, tokens) = (b.g.attention_with(q, k, v, spec), |positions: std::ops::Range<u32>| positions.map(Token::Id));
    let settings = Settings { window_slots: 64, ..Settings::new(Math::Fast, 80, 1, 96) };
    let mut cpu = crate::cpu::Cpu::new(&b.g, &Settings::new(Math::Exact, 80, 1, 96)).unwrap();
    let mut whole = Step::default();
    whole.push(tokens(0..65), 0, &pages(5));
    run(&mut cpu, &whole);
    let expected = cpu.read(y).unwrap().unwrap();

    let gpus = Setup::all().into_iter().map(|setup| Box::new(setup.load(&b.g, &settings)) as Box<dyn Backend>);
    for mut backend in gpus.chain([Box::new(crate::cpu::Cpu::new(&b.g, &settings).unwrap()) as _]) {
        let mut spoil = Step::default();
        spoil.push([Token::Id(VOCAB as u32); 16], 0, &[0]);
        run(&mut *backend, &spoil);
        // Each page is used again once the window has left it, and page 0 takes its old place.
        for (positions, window_pages) in [(0..48, [3, 1, 2, 0, 0]), (48..64, [0, 0, 2, 3, 0]), (64..65, [0, 0, 0, 3, 1])] {
            let (mut step, first) = (Step::default(), positions.start as usize);
            step.push_with(tokens(positions), first, &[5, 4, 3, 2, 1], &window_pages, StateSlots::default());
            run(&mut *backend, &step);
            let found = backend.read(y).unwrap().unwrap();
            let error = crate::verify::largest_error(&found, &expected[8 * first..][..found.len()], 8);
            assert!(error < 3e-3, "{error} from position {first} on {}", backend.device());
        }
    }
}
