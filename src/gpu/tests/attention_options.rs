//! What newer families add to attention: partial RoPE, sinks, shared keys and values, and encoders.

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
    graph::{AttentionSpec, Recompute, RopeSpec, Temperature},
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

#[test]
fn shared_layers_have_one_cache_and_rope_has_no_dispatch() {
    for (size, dispatches) in [(10, 2), (12, 3)] {
        let target = translation::target(&[], None, Math::Fast, Tiling::default());
        let program = Program::new(&shared_layers(size), &Settings::new(Math::Fast, 1, 1, 16), target, true).unwrap();
        let launches = program.launches(Shape::DECODE);
        for layer in 0..2 {
            let of_layer = launches.iter().filter(|(own, _)| *own == Some(layer));
            // A step runs only one of attention's launches, and the merge only in a long context.
            let others = Vec::from_iter(of_layer.map(|(_, launch)| &launch.name).filter(|name| !name.starts_with("attention")));
            assert_eq!(others.len() + 1, dispatches, "{others:?}");
        }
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
