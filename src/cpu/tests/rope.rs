use super::*;
use crate::graph::{Pairing, Rope, RopeSpec, Temperature};

/// RoPE on the first `pairs` of a head, with a magnitude and a temperature.
pub fn partial(rng: &mut Rng, head_size: usize, pairs: usize, pairing: Pairing) -> RopeSpec {
    let temperature = Some(Temperature { beta: 0.3, interval: 5.try_into().unwrap() });
    let whole = RopeSpec::new(Rope { frequencies: (0..pairs).map(|_| rng.f32()).collect(), pairing });
    RopeSpec { head_size, magnitude: 1.2, temperature, ..whole }
}

/// One row, by the formula.
pub fn rotated(x: &[f64], rope: &RopeSpec, position: usize) -> Vec<f64> {
    let steps = |temperature: Temperature| (position as f64 / f64::from(temperature.interval.get())).floor();
    let factor = rope.temperature.map_or(1.0, |temperature| 1.0 + f64::from(temperature.beta) * (1.0 + steps(temperature)).ln());
    let mut y = Vec::from_iter(x.iter().map(|x| x * factor));
    for head in y.chunks_mut(rope.head_size) {
        for (pair, frequency) in rope.frequencies.iter().enumerate() {
            let ((sin, cos), magnitude) = (f64::from(position as f32 * frequency).sin_cos(), f64::from(rope.magnitude));
            let (u, v) = if rope.pairing == Pairing::Interleaved {
                (2 * pair, 2 * pair + 1)
            } else {
                (pair, pair + rope.frequencies.len())
            };
            (head[u], head[v]) = (magnitude * (head[u] * cos - head[v] * sin), magnitude * (head[u] * sin + head[v] * cos));
        }
    }
    y
}

#[test]
fn part_of_a_head_rotates_and_long_rope_follows_the_length() {
    let mut rng = Rng::with_seed(3);
    for (size, pairs, pairing) in [(6, 1, Pairing::Interleaved), (16, 3, Pairing::HalfSplit), (12, 6, Pairing::HalfSplit)] {
        let (rows, position, x) = (9, rng.usize(..900), random(&mut rng, 9 * 2 * size, 1.0));
        let [short, long] = [(); 2].map(|()| partial(&mut rng, size, pairs, pairing));
        let mut graph = Graph::default();
        let value = input(&mut graph, 2 * size, &x);
        graph.rope_with(value, RopeSpec { short: Some((1000, short.frequencies.clone())), ..long.clone() });
        for (longest, rope) in [(1000, short), (1001, long)] {
            let (step, x) = (Step { longest, ..counting(rows, position) }, Vec::from_iter(x.iter().copied().map(f64::from)));
            let expected = x.chunks(2 * size).zip(position..).flat_map(|(x, position)| rotated(x, &rope, position));
            let expected = Vec::from_iter(expected.map(|y| (y, 2e-6)));
            for mut cpu in cpus(&graph, Math::Exact) {
                assert_close(&run(&mut cpu, &graph, &step).0, &expected, &format!("{rope:?}"));
            }
        }
    }
}
