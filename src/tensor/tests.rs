use super::*;
use crate::testing::{assert_refused, seeded};
use proptest::prelude::*;

/// An f16 scale, then 32 integers.
const Q8_BLOCK_BYTES: usize = 34;

fn encoded(dtype: DType, row: &[f32]) -> Vec<u8> {
    Tensor::from_f32(row.len(), row).unwrap().convert(dtype).bytes().to_vec()
}

#[test]
fn floats_narrow_to_the_nearest_even() {
    let halves = [1.0, -2.0, 65504.0, 1.0 + 1.0 / 2048.0, 1.0 + 3.0 / 2048.0];
    assert_eq!(encoded(DType::F16, &halves), [0x3c00u16, 0xc000, 0x7bff, 0x3c00, 0x3c02].map(u16::to_le_bytes).concat());
    let brains = [1.0, -2.0, 1.0 + 1.0 / 256.0, 1.0 + 3.0 / 256.0];
    assert_eq!(encoded(DType::Bf16, &brains), [0x3f80u16, 0xc000, 0x3f80, 0x3f82].map(u16::to_le_bytes).concat());
}

#[test]
fn q8_is_ggufs_block_padded_with_zeros() {
    let mut block = [0; Q8_BLOCK_BYTES];
    block[..8].copy_from_slice(&[0x00, 0x40, 0x81, 1, 0xff, 3, 0, 50]);
    assert_eq!(encoded(DType::Q8, &[-254.0, 1.0, -1.0, 5.0, 0.999_999_94, 100.0]), block);
    assert_eq!(encoded(DType::Q8, &[0.0; 33]), [0; 2 * Q8_BLOCK_BYTES]);
}

#[test]
fn q8_does_not_hide_a_weight_that_is_not_finite() {
    for bad in [f32::NAN, f32::INFINITY] {
        let values = Tensor::from_f32(3, &[1.0, bad, 2.0]).unwrap().convert(DType::Q8).to_f32();
        assert!(!values[1].is_finite(), "{bad} became {values:?}");
    }
}

#[test]
fn every_block_type_has_the_values_that_the_gguf_package_gives() {
    let file = Bytes::map(&std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/weight-types.gguf")).unwrap();
    let (_, tensors) = crate::format::gguf::read(&file, false, |_| Ok(())).unwrap();
    for dtype in DType::every().filter(|dtype| dtype.quant().is_some()) {
        let (name, tensor) = tensors.iter().find(|(_, tensor)| tensor.dtype() == dtype).unwrap();
        assert_eq!(tensor.to_f32(), tensors[&format!("{name}.f32")].to_f32(), "{name}");
        let Some(table) = dtype.quant().unwrap().table else { continue };
        let mut block = Block::default();
        block.unpack(dtype, &tensor.bytes()[..dtype.row_bytes(1)]);
        assert!(block.integers[..dtype.block()].iter().all(|integer| table.contains(integer)), "{name}");
    }
}

#[test]
fn mxfp4_in_safetensors_has_neighbours_in_a_byte() {
    const VALUES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let (mut blocks, scales) = (vec![0; 6 * 16], vec![127, 120, 130, 1, 126, 200]);
    fastrand::Rng::with_seed(1).fill(&mut blocks);
    let expected = Vec::from_iter((0..6 * 32).map(|e| {
        let code = usize::from(blocks[e / 2] >> (e % 2 * 4) & 15);
        VALUES[code % 8] * [1.0, -1.0][code / 8] * 2f64.powi(i32::from(scales[e / 32]) - 127) as f32
    }));
    let (blocks, scales) = (Bytes::from(blocks), Bytes::from(scales));
    let tensor = Tensor::mxfp4(3, 64, blocks.clone(), scales.clone()).unwrap();
    assert_eq!((tensor.dtype(), tensor.to_f32()), (DType::Mxfp4, expected.clone()));
    assert_eq!(tensor.slice(1..3).to_f32(), expected[64..]);
    assert_refused(Tensor::mxfp4(3, 64, blocks, scales.slice(0..5)), &["5 scales do not make"]);
}

#[test]
fn fp8_takes_one_scale_or_one_for_each_row_or_block() {
    let values = vec![0x38, 0xc0, 0x7e, 0x01, 0x08, 0x38, 0xff, 0, 0, 0];
    let one = Tensor::fp8(2, 5, values.into(), &Tensor::constant(1, 1, 2.0)).unwrap().to_f32();
    assert_eq!(one[..5], [2.0, -4.0, 896.0, 2.0 / 512.0, 2.0 / 64.0]);
    assert!(one[6].is_nan());
    let (rows, cols) = (130, 300);
    let ones = Bytes::from(vec![0x38; rows * cols]);
    for ([down, across], scale_cols) in [([1, cols], 1), ([1, cols], rows), ([128, 128], 3)] {
        let scales = Vec::from_iter((0..rows.div_ceil(down) * cols.div_ceil(across)).map(|index| index as f32));
        let tensor = Tensor::fp8(rows, cols, ones.clone(), &Tensor::from_f32(scale_cols, &scales).unwrap()).unwrap();
        let expected = (cols..rows * cols).map(|at| scales[at / cols / down * cols.div_ceil(across) + at % cols / across]);
        assert_eq!(tensor.slice(1..rows).to_f32(), Vec::from_iter(expected));
    }
    assert_refused(Tensor::fp8(rows, cols, ones, &Tensor::constant(2, 2, 1.0)), &["2×2 f32 scales do not fit"]);
}

#[test]
fn reordered_columns_keep_their_type_unless_a_block_is_broken_up() {
    for (dtype, shift, result) in [(DType::Bf16, 5, DType::Bf16), (DType::Q4, 32, DType::Q4), (DType::Q4, 16, DType::F32)] {
        let original = Tensor::random(3, 96, -1.0..1.0, 0).convert(dtype);
        let (moved, mut expected) =
            (original.reorder_columns((0..96).map(|col| (col + shift) % 96).collect()), original.to_f32());
        expected.chunks_mut(96).for_each(|row| row.rotate_left(shift));
        assert_eq!((moved.dtype(), moved.slice(1..3).to_f32()), (result, expected[96..].to_vec()));
    }
}

#[test]
fn bytes_must_fit_the_shape() {
    for (rows, cols, length) in [(2, 3, 23), (2, 3, 25), (0, 3, 0), (3, 0, 0), (1 << 62, 4, 16), (1, (1 << 62) + 4, 16)] {
        assert_refused(Tensor::new(rows, cols, DType::F32, vec![0; length].into()), &["do not make"]);
    }
    assert_refused(Tensor::transposed(32, 1, DType::Q8, vec![0; Q8_BLOCK_BYTES].into()), &["transposed"]);
}

#[test]
fn type_names_parse_in_any_case() {
    assert_eq!("BF16".parse::<DType>().unwrap(), DType::Bf16);
    assert_refused("q3".parse::<DType>(), &["q3", "f32, f16, bf16, q8"]);
}

#[test]
fn random_weights_fill_their_range_and_follow_their_seed() {
    let values = |seed| Tensor::random(100, 100, 1.0..3.0, seed).to_f32();
    let (first, second) = (values(1), values(2));
    assert_eq!(first, values(1));
    assert_ne!(first[..100], first[100..200]);
    assert!(first.iter().all(|value| (1.0..=3.0).contains(value)));
    let covariance = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| (a - 2.0) * (b - 2.0)).sum::<f32>() / 1e4;
    assert!((covariance(&first, &first) - 1.0 / 3.0).abs() < 0.02);
    assert!(covariance(&first, &second).abs() < 0.02);
}

#[test]
fn a_released_map_reads_the_same() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let content: Vec<u8> = (0..20_000u32).map(|index| (index % 251) as u8).collect();
    std::fs::write(&file, &content).unwrap();
    let part = Bytes::map(file.path()).unwrap().slice(100..15_000).slice(1..9001);
    assert_eq!(*part, content[101..9101]);
    part.release();
    assert_eq!(*part, content[101..9101]);
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn conversion_stays_within_half_a_step(rows in 1..70usize, cols in 1..300usize, seed in 0..1000u64) {
        let original = Tensor::random(rows, cols, -1.0..1.0, seed);
        let steps = [(DType::F16, 1.0 / 2048.0), (DType::Bf16, 1.0 / 256.0), (DType::Q8, 1.0 / 127.0 + 1.0 / 1024.0)];
        for (dtype, step) in steps {
            // A file may put a tensor at any address.
            let shifted = Bytes::from([&[0], &original.convert(dtype).bytes()[..]].concat());
            let stored = Tensor::new(rows, cols, dtype, shifted.slice(1..shifted.len())).unwrap();
            prop_assert!(original.to_f32().iter().zip(stored.to_f32()).all(|(a, b)| (a - b).abs() <= step / 2.0), "{dtype}");
        }
    }

    #[test]
    fn transposing_swaps_the_indices(rows in 1..70usize, cols in 1..70usize, dtype in prop::sample::select(&DType::ALL[..3])) {
        let stored = Tensor::random(cols, rows, -1.0..1.0, 0).convert(dtype);
        let values = stored.to_f32();
        let expected: Vec<_> = (0..rows * cols).map(|index| values[index % cols * rows + index / cols]).collect();
        prop_assert_eq!(Tensor::transposed(rows, cols, dtype, stored.bytes()).unwrap().to_f32(), expected);
    }

    #[test]
    fn a_slice_of_a_slice_has_the_rows_of_the_whole(skip in 0..40usize, start in 0..40usize, count in 0..40usize, cols in 1..40usize) {
        let random = Tensor::random(120, cols, -1.0..1.0, 0);
        let stored = Tensor::new(120, cols, DType::F32, random.bytes()).unwrap();
        let transposed = Tensor::transposed(120, cols, DType::F32, random.bytes()).unwrap();
        for whole in [transposed.convert(DType::Q8), stored.convert(DType::F16), random, stored, transposed] {
            let part = whole.slice(skip..120).slice(start..start + count);
            prop_assert_eq!(part.to_f32(), &whole.to_f32()[(skip + start) * cols..][..count * cols]);
        }
    }
}

#[cfg(unix)]
#[test]
fn a_write_to_a_mapped_file_is_noticed_and_a_rename_over_it_is_harmless() {
    use std::{fs, time::SystemTime};
    let folder = tempfile::tempdir().unwrap();
    let [path, other] = ["weights.bin", "other.bin"].map(|name| folder.path().join(name));
    let map = || {
        fs::write(&path, [1; 16]).unwrap();
        // A clock that ticks slowly would give a write right after this one the same time.
        fs::File::open(&path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        let stored = Tensor::new(2, 2, DType::F32, Bytes::map(&path).unwrap()).unwrap();
        let tensor = Tensor::stack(vec![Tensor::constant(1, 2, 0.0), stored.reorder(vec![1, 0])]).convert(DType::F16);
        (MappedFiles::of([&tensor]), stored)
    };
    for length in [16, 0] {
        let (files, _tensor) = map();
        files.check().unwrap();
        fs::write(&path, vec![2; length]).unwrap();
        assert_refused(files.check(), &["weights.bin changed on disk"]);
    }
    let (files, tensor) = map();
    fs::write(&other, [2; 8]).and_then(|()| fs::rename(&other, &path)).unwrap();
    files.check().unwrap();
    assert_eq!(*tensor.bytes(), [1; 16]);
}
