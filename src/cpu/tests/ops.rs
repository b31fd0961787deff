use super::*;
use crate::{
    cpu::simd::{add_pair_products_apart, dispatch, widen_halves},
    graph::{Pairing, Rope},
    tensor::{Bytes, DType},
};
use fearless_simd::{i16x32, i32x16, prelude::*, u16x8};

fn check(graph: &Graph, math: Math, step: &Step, expected: &[(f64, f64)], case: &str) {
    for mut cpu in cpus(graph, math) {
        assert_close(&run(&mut cpu, graph, step).0, expected, &format!("{case}, {math:?} on {}", cpu.device()));
    }
}

/// The same weights, stored at an odd address.
fn misaligned(tensor: &Tensor) -> Tensor {
    let bytes = Bytes::from([&[0], &*tensor.bytes()].concat());
    Tensor::new(tensor.rows(), tensor.cols(), tensor.dtype(), bytes.slice(1..bytes.len())).unwrap()
}

#[test]
fn linear() {
    let mut rng = Rng::with_seed(1);
    for (rows, dtype) in (1..=12).chain([16, 17, 26, 27, 70]).flat_map(|rows| dtypes().map(move |dtype| (rows, dtype))) {
        let (cols, width) =
            (rng.choice([1, 7, 32, 33, 64, 95, 300, 1100]).unwrap(), rng.choice([1, 5, 48, 49, 131, 410]).unwrap());
        let size = rng.choice([1e-6, 1.0, 1e5, 1e20]).unwrap();
        let (x, bias) = (random(&mut rng, rows * cols, size), rng.bool().then(|| random(&mut rng, width, size)));
        let matrix = misaligned(&matrix(&mut rng, width, cols, dtype));
        let weights = matrix.to_f32();

        let mut graph = Graph::default();
        let (value, matrix) = (input(&mut graph, cols, &x), graph.weight("matrix", matrix));
        let vector = bias.as_ref().map(|bias| weight(&mut graph, width, bias));
        graph.linear(value, matrix, vector);
        for math in MATHS {
            // Sums have f32's error. A 16-bit activation is off by up to 2⁻¹⁶ of its row's peak.
            let precision = if math == Math::Fast && dtype.quant().is_some() { 3e-5 } else { 5e-6 };
            let error = precision * f64::from(size) * (cols as f64).sqrt();
            let mut expected = Vec::new();
            for x in x.chunks(cols) {
                for (col, weights) in weights.chunks(cols).enumerate() {
                    let dot: f64 = x.iter().zip(weights).map(|(&x, &weight)| f64::from(x) * f64::from(weight)).sum();
                    expected.push((dot + bias.as_ref().map_or(0.0, |bias| f64::from(bias[col])), error));
                }
            }
            check(&graph, math, &counting(rows, 0), &expected, &format!("{rows}×{cols} by {width} {dtype}"));
        }
    }
}

#[test]
fn a_row_of_a_linear_layer_has_the_same_bits_among_any_others() {
    let mut rng = Rng::with_seed(5);
    for (dtype, math) in dtypes().flat_map(|dtype| MATHS.map(|math| (dtype, math))) {
        let (cols, width) = (rng.choice([7, 95, 512, 530, 1100]).unwrap(), rng.choice([5, 33, 70]).unwrap());
        let mut graph = Graph::default();
        let x = input(&mut graph, cols, &random(&mut rng, 23 * cols, 1.0));
        let matrix = graph.weight("matrix", matrix(&mut rng, width, cols, dtype));
        let bias = weight(&mut graph, width, &random(&mut rng, width, 1.0));
        graph.linear(x, matrix, Some(bias));
        for mut cpu in cpus(&graph, math) {
            let all = run(&mut cpu, &graph, &counting(23, 0)).0;
            for rows in [1, 2, 3, 4, 5, 7, 10, 13] {
                let few = run(&mut cpu, &graph, &counting(rows, 0)).0;
                assert!(few == all[..rows * width], "{rows}×{cols} by {width} {dtype}, {math:?} on {}", cpu.device());
            }
        }
    }
}

#[test]
fn pairs_are_multiplied_rightly_in_the_way_of_neon() {
    let mut rng = Rng::with_seed(6);
    let (pairs, [a, b]) = ([(); 32].map(|()| rng.i16(..256)), [-32000i16, 12345]);
    let sums = dispatch!(Level::new(), simd => {
        *add_pair_products_apart(i32x16::splat(simd, 7), i16x32::simd_from(simd, pairs), bytemuck::cast([a, b]))
    });
    let expected = pairs.chunks(2).map(|pair| 7 + i32::from(pair[0]) * i32::from(a) + i32::from(pair[1]) * i32::from(b));
    assert_eq!(sums[..], Vec::from_iter(expected));
}

#[test]
fn integer_products_hold_their_extremes() {
    let block = [&half::f16::ONE.to_le_bytes()[..], &[i8::MIN.cast_unsigned(); 32]].concat();
    for rows in [1, 16] {
        let mut graph = Graph::default();
        let x = input(&mut graph, 4096, &[vec![-2.0; 4096 * (rows - 1)], vec![0.0; 4096], vec![-2.0; 4096]].concat());
        let matrix = graph.weight("matrix", Tensor::new(1, 4096, DType::Q8, block.repeat(128).into()).unwrap());
        graph.linear(x, matrix, None);
        let mut expected = vec![(256.0 * 4096.0, 4.0); rows + 1];
        expected[rows - 1] = (0.0, 0.0);
        check(&graph, Math::Fast, &counting(rows + 1, 0), &expected, "extremes");
    }
}

#[test]
fn every_half_widens() {
    for (level, bits) in levels().into_iter().flat_map(|level| (0..=u16::MAX).map(move |bits| (level, bits))) {
        let actual = dispatch!(level, simd => widen_halves(u16x8::splat(simd, bits))[7]);
        let expected = half::f16::from_bits(bits).to_f32();
        assert!(actual.to_bits() == expected.to_bits() || actual.is_nan() && expected.is_nan(), "{bits:#x} at {level:?}");
    }
}

#[test]
fn embed_and_add() {
    let mut rng = Rng::with_seed(11);
    for dtype in dtypes() {
        let mut graph = Graph::default();
        let [tokens, positions] = [(); 2].map(|()| misaligned(&matrix(&mut rng, 40, 45, dtype)));
        let (a, b) = (tokens.to_f32(), positions.to_f32());
        let (tokens, positions) = (graph.weight("tokens", tokens), graph.weight("positions", positions));
        let (tokens, positions) = (graph.embed(tokens, Lookup::Token), graph.embed(positions, Lookup::Position));
        graph.add(tokens, positions);
        let expected: Vec<_> = (0..3 * 45).map(|at| (f64::from(a[at]) + f64::from(b[20 * 45 + at]), 2e-7)).collect();
        check(&graph, Math::Fast, &counting(3, 20), &expected, dtype.name());
    }
}

#[test]
fn norms() {
    let mut rng = Rng::with_seed(2);
    for (width, centred) in [3, 16, 45, 577, 4100].into_iter().flat_map(|width| [(width, true), (width, false)]) {
        let (rows, size, eps) = (rng.usize(1..20), rng.choice([1e-3, 1.0, 1e6]).unwrap(), 1e-5);
        let x: Vec<_> = random(&mut rng, rows * width, size).iter().map(|x| x + size).collect();
        let (gain, bias) = (random(&mut rng, width, 1.0), random(&mut rng, width, 1.0));
        let mut graph = Graph::default();
        let (value, gains, biases) =
            (input(&mut graph, width, &x), weight(&mut graph, width, &gain), weight(&mut graph, width, &bias));
        let _ = if centred { graph.layer_norm(value, gains, biases, eps) } else { graph.rms_norm(value, gains, eps) };

        let mut expected = Vec::new();
        for x in x.chunks(width) {
            let mean = if centred { x.iter().map(|&x| f64::from(x)).sum::<f64>() / width as f64 } else { 0.0 };
            let variance = x.iter().map(|&x| (f64::from(x) - mean).powi(2)).sum::<f64>() / width as f64;
            for at in 0..width {
                let scaled = (f64::from(x[at]) - mean) / (variance + f64::from(eps)).sqrt() * f64::from(gain[at]);
                expected.push((scaled + if centred { f64::from(bias[at]) } else { 0.0 }, 3e-6));
            }
        }
        check(&graph, Math::Fast, &counting(rows, 0), &expected, &format!("width {width}, centred: {centred}"));
    }
}

#[test]
fn rope() {
    let mut rng = Rng::with_seed(3);
    for (size, pairing) in
        [2, 6, 12, 64, 128].into_iter().flat_map(|size| [(size, Pairing::Interleaved), (size, Pairing::HalfSplit)])
    {
        let (rows, position, width) = (rng.usize(1..40), rng.usize(..900), size * rng.usize(1..4));
        let x = random(&mut rng, rows * width, 1.0);
        let mut expected: Vec<_> = x.iter().map(|&x| (f64::from(x), 1e-6)).collect();
        let mut graph = Graph::default();
        let mut value = input(&mut graph, width, &x);
        // Layers may differ in their frequencies.
        for _ in 0..2 {
            let rope = Rope { frequencies: (0..size / 2).map(|_| rng.f32()).collect(), pairing };
            value = graph.rope(value, &rope);
            for (index, head) in expected.chunks_mut(size).enumerate() {
                for (pair, frequency) in rope.frequencies.iter().enumerate() {
                    let (sin, cos) = f64::from((position + index * size / width) as f32 * frequency).sin_cos();
                    let (u, v) = if pairing == Pairing::Interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + size / 2) };
                    (head[u].0, head[v].0) = (head[u].0 * cos - head[v].0 * sin, head[u].0 * sin + head[v].0 * cos);
                }
            }
        }
        check(&graph, Math::Fast, &counting(rows, position), &expected, &format!("{pairing:?} heads of {size}"));
    }
}
