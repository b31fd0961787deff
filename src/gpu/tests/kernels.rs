//! Each kernel variant, on shapes that fit no tile.

use super::*;
use crate::tensor::Block;

pub fn pages(count: u32) -> Vec<u32> {
    (0..count).collect()
}

/// One step for each count of rows.
pub fn steps(rows: &[usize]) -> Vec<Step> {
    rows.iter().map(|&rows| step_of(&[(0, rows, &pages(40))], VOCAB)).collect()
}

pub fn normed_linear(cols: usize, width: usize, dtype: DType) -> Graph {
    let mut b = Builder::default();
    let x = b.embed(VOCAB, cols, 1.0);
    let x = b.norm(x, true);
    b.linear(x, width, dtype, true);
    b.g
}

#[test]
fn every_body_reads_every_weight_type() {
    for setup in Setup::all() {
        for dtype in DType::ALL {
            assert_agrees(&setup, &normed_linear(83, 71, dtype), &steps(&[1, 67]));
        }
    }
}

/// Random bytes, which reach every value of every field. Only the scales are kept finite.
pub fn random_blocks(rows: usize, cols: usize, dtype: DType) -> Tensor {
    let mut random = fastrand::Rng::with_seed(5);
    if dtype == DType::Fp8 {
        let values = Vec::from_iter((0..rows * cols).map(|_| random.u8(..127) | random.u8(..2) << 7));
        return Tensor::fp8(rows, cols, values.into(), &Tensor::random(rows, 1, 1e-3..4e-3, 5)).unwrap();
    }
    let mut block = || loop {
        let (bytes, mut block): (Vec<_>, _) = ((0..dtype.row_bytes(1)).map(|_| random.u8(..)).collect(), Block::default());
        block.unpack(dtype, &bytes);
        if (1e-3..4e-3).contains(&block.scale.abs()) && block.offset.abs() < 0.01 {
            break bytes;
        }
    };
    Tensor::new(rows, cols, dtype, (0..rows * cols / dtype.block()).flat_map(|_| block()).collect::<Vec<_>>().into()).unwrap()
}

#[test]
fn every_block_format_is_read_without_loss() {
    for dtype in DType::SEARCHED.into_iter().chain(DType::READ_ONLY).chain([16, 64].map(|block| DType::Int8 { block })) {
        let mut b = Builder::default();
        let cols = 3 * dtype.block();
        let table = b.g.weight("blocks", random_blocks(13, cols, dtype));
        b.g.embed(table, Lookup::Token);
        let x = b.embed(13, cols, 1.0);
        b.g.linear(x, table, None);
        let steps = [1, 67].map(|rows| step_of(&[(0, rows, &pages(5))], 13));
        // The float and the integer products. The other bodies decode as the embedding does.
        Setup::all().iter().take(2).for_each(|setup| assert_agrees(setup, &b.g, &steps));
    }
}

#[test]
fn matvec_takes_batches_long_rows_and_many_channels() {
    for setup in Setup::all() {
        assert_agrees(&setup, &normed_linear(37, 13, DType::Q8), &steps(&[2, 3, 37]));
        assert_agrees(&setup, &normed_linear(4201, 9, DType::Q8), &steps(&[1]));
        // Eight bits are read through workgroup memory only where the product counts as small.
        let small = Setup { tiling: Tiling { dot4_work: 128, ..setup.tiling }, ..setup.clone() };
        assert_agrees(&small, &normed_linear(4201, 9, DType::Q8), &steps(&[1, 3]));
        // Several rounds in each of several passes, with the RMS norm's scale applied last.
        let mut b = Builder::default();
        let x = b.embed(VOCAB, 2100, 30.0);
        let x = b.norm(x, false);
        b.linear(x, 261, DType::Q4, true);
        let tiling = Tiling { matvec_threads: 32, matvec_groups: 8, ..setup.tiling };
        for full_lanes in [true, false] {
            assert_agrees(&Setup { tiling, full_lanes, ..setup.clone() }, &b.g, &steps(&[1, 3]));
        }
    }
}

#[test]
fn tiles_of_few_rows_agree() {
    for setup in Setup::all() {
        let setup = Setup { tiling: Tiling { matvec_rows: 4, matvec_work: 0, ..setup.tiling }, ..setup };
        assert_agrees(&setup, &normed_linear(150, 71, DType::Q4), &steps(&[7, 29]));
    }
}

/// The planted line acts as a driver that flushes subnormal f16 does.
#[test]
fn subnormal_scales_survive_a_driver_that_flushes_them() {
    let mut b = Builder::default();
    let x = b.embed(VOCAB, 64, 1.0);
    let small = b.weight(9, 64, 1e-3, DType::Q8);
    b.g.linear(x, small, None);
    let flush = (
        "select(unpack2x16float(pair),",
        "select(select(unpack2x16float(pair), vec2f(), abs(unpack2x16float(pair)) < vec2(6.1e-5)),",
    );
    assert_agrees(&Setup { planted: Some(flush), ..Setup::baseline() }, &b.g, &steps(&[1]));
}

#[test]
fn large_tiles_overhang_safely() {
    for setup in Setup::all() {
        let setup = Setup { tiling: Tiling { large_tiles: 4, ..setup.tiling }, ..setup };
        assert_agrees(&setup, &normed_linear(41, 401, DType::Q8), &steps(&[131]));
    }
}

#[test]
fn tiles_of_both_sizes_split_their_sums() {
    for setup in Setup::all() {
        // Nine splits leave the last ones empty. Large tiles get two.
        for large_tiles in [128, 4] {
            let setup = Setup { tiling: Tiling { large_tiles, split_terms: 32, ..setup.tiling }, ..setup.clone() };
            let graph = normed_linear(301, 135, DType::Q8);
            let program = Program::new(&graph, &Settings::new(setup.math, 67, 0, 80), setup.target(), true).unwrap();
            assert!(program.stages().flatten().any(|launch| launch.name.starts_with("merge")));
            assert_agrees(&setup, &graph, &steps(&[67]));
        }
    }
}

#[test]
fn a_merge_prepares_its_rows_for_the_next_product() {
    let mut b = Builder::default();
    let x = b.embed(VOCAB, 130, 1.0);
    let [gate, up] = [(); 2].map(|()| b.linear(x, 130, DType::Q8, false));
    let hidden = b.g.gated_silu(gate, up);
    let update = b.linear(hidden, 130, DType::Q8, true);
    let x = b.g.add(x, update);
    let x = b.norm(x, true);
    b.linear(x, 9, DType::Q8, false);
    for setup in Setup::all() {
        let setup = Setup { tiling: Tiling { split_terms: 32, matvec_work: 0, ..setup.tiling }, ..setup };
        let program = Program::new(&b.g, &Settings::new(setup.math, 13, 0, 16), setup.target(), true).unwrap();
        assert!(program.stages().flatten().any(|launch| launch.name.contains(", prepare")));
        assert_agrees(&setup, &b.g, &steps(&[13]));
    }
}

#[test]
fn the_ends_of_every_knob_s_range_agree() {
    let mut b = Builder::default();
    let x = b.embed(VOCAB, 1100, 1.0);
    let x = b.linear(x, 132, DType::Q8, false);
    b.g.attention(x, x, x, Heads { query: 2, kv: 2, size: 66 });
    for end in [<[usize]>::first, <[usize]>::last] {
        let mut setup = Setup::exact();
        Tiling::KNOBS.iter().for_each(|knob| *(knob.field)(&mut setup.tiling) = *end(knob.values).unwrap());
        assert_agrees(&setup, &b.g, &steps(&[1, 19, 70]));
    }
}

#[test]
fn seeded_shapes_agree() {
    let mut random = fastrand::Rng::with_seed(7);
    for setup in Setup::all() {
        for _ in 0..3 {
            let graph = normed_linear(random.usize(8..300), random.usize(8..300), random.choice(DType::ALL).unwrap());
            assert_agrees(&setup, &graph, &steps(&[random.usize(1..150)]));
        }
    }
}

#[test]
fn a_grid_past_65535_workgroups_is_folded() {
    let setup = Setup::exact();
    assert_agrees(&setup, &normed_linear(3, 8 * 65536 + 5, DType::Q8), &steps(&[1]));
}

#[test]
fn activations_far_past_f16_s_range_survive_fast_math() {
    for setup in Setup::all() {
        let mut b = Builder::default();
        let x = b.embed(VOCAB, 70, 1e5);
        let x = b.linear(x, 70, DType::Q8, false);
        let [k, v] = [1e5, 1e9].map(|spread| b.embed(VOCAB, 12, spread));
        let q = b.embed(VOCAB, 36, 1e-5);
        b.g.attention(q, k, v, HEADS);
        b.linear(x, 33, DType::F16, false);
        assert_agrees(&setup, &b.g, &steps(&[1, 67]));
    }
}

#[test]
fn the_cache_keeps_its_contents_when_it_grows() {
    let graph = transformer(DType::F32, HEADS, Some(Pairing::HalfSplit));
    let pages = [3, 1, 70];
    assert_agrees(&Setup::exact(), &graph, &[step_of(&[(0, 30, &pages)], VOCAB), step_of(&[(30, 10, &pages)], VOCAB)]);
}
