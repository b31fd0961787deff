//! The search for scales, with and without feedback.

use super::*;

fn rms(values: impl ExactSizeIterator<Item = f32>) -> f32 {
    let count = values.len() as f32;
    (values.map(|value| value * value).sum::<f32>() / count).sqrt()
}

fn errors(original: &Tensor, rounded: &Tensor) -> Vec<f32> {
    original.to_f32().iter().zip(rounded.to_f32()).map(|(a, b)| a - b).collect()
}

fn feedback_of(x: &[f32], cols: usize) -> Option<Arc<Feedback>> {
    let mut hessian = Hessian::new(cols);
    x.chunks(50 * cols).for_each(|rows| hessian.add(rows));
    hessian.factor().map(Arc::new)
}

#[test]
fn normal_weights_lose_less_than_in_llama_cpp() {
    // `ggml_quantize_chunk`'s errors on 262,144 weights with a deviation of 1.
    let theirs = [0.04288, 0.03798, 0.07155, 0.03622, 0.01778];
    let original = Tensor::normal(64, 1024, 1.0, 1);
    for (dtype, theirs) in DType::SEARCHED.into_iter().zip(theirs) {
        let ours = rms(errors(&original, &original.convert(dtype)).into_iter());
        assert!(ours < theirs, "{dtype}: {ours}");
    }
}

#[test]
fn a_row_has_the_same_bytes_among_any_others() {
    let original = Tensor::normal(19, 300, 0.02, 2);
    for dtype in DType::SEARCHED {
        let (rounded, mut alone) = (original.convert(dtype), vec![0; dtype.row_bytes(300)]);
        dtype.encode(&original.slice(17..18).to_f32(), &mut alone);
        assert_eq!(rounded.bytes()[17 * alone.len()..][..alone.len()], alone, "{dtype}");
        assert_eq!(*rounded.slice(3..19).bytes(), rounded.bytes()[3 * alone.len()..], "{dtype}");
    }
}

#[test]
fn odd_rows_are_kept_and_what_is_not_finite_is_not_hidden() {
    let rows: [fn(usize) -> f32; 6] = [
        |_| 0.0,
        |_| 0.37,
        |_| -300.0,
        |e| if e == 77 { -5.0 } else { 0.0 },
        |e| 1.0 + e as f32 / 256.0,
        |e| if e < 32 { 0.0 } else { (e % 3) as f32 - 1.0 },
    ];
    let feedback = feedback_of(&Tensor::normal(600, 256, 1.0, 3).to_f32(), 256);
    let plain = DType::SEARCHED.map(|dtype| (dtype, None));
    for (dtype, feedback) in plain.into_iter().chain([DType::Q4, DType::Q8, DType::Q4K].map(|dtype| (dtype, feedback.clone()))) {
        let round = |row: &[f32]| Tensor::from_f32(256, row).unwrap().convert_with(dtype, feedback.clone()).to_f32();
        for (index, weight) in rows.iter().enumerate() {
            let row = Vec::from_iter((0..256).map(weight));
            let error = rms(row.iter().zip(round(&row)).map(|(a, b)| a - b));
            assert!(error <= 0.1 * rms(row.iter().copied()), "{dtype}, row {index}: {error}");
        }
        for bad in [f32::NAN, f32::INFINITY, 1e30] {
            assert!(!round(&Vec::from_iter((0..256).map(|e| if e == 9 { bad } else { 1.0 })))[9].is_finite(), "{dtype}: {bad}");
        }
    }
}

#[test]
fn feedback_lessens_the_error_of_outputs_on_other_inputs_of_the_same_kind() {
    // The second width is two spans.
    for (dtype, cols) in [(DType::Q4K, 256), (DType::Q4, 1056)] {
        let inputs = |rows, seed| {
            let noise = Tensor::normal(rows, cols, 0.3, seed);
            noise.plus_product(&Tensor::normal(rows, 8, 1.0, seed + 1), &Tensor::normal(8, cols, 1.0, 0), 1.0).to_f32()
        };
        let (original, held_out) = (Tensor::normal(16, cols, 1.0, 5), inputs(30, 10));
        let output_error = |feedback| {
            let errors = errors(&original, &original.convert_with(dtype, feedback));
            let dot = |x: &[f32], errors: &[f32]| x.iter().zip(errors).map(|(x, error)| x * error).sum::<f32>();
            rms(Vec::from_iter(held_out.chunks(cols).flat_map(|x| errors.chunks(cols).map(|row| dot(x, row)))).into_iter())
        };
        let [plain, fitted] = [None, feedback_of(&inputs(120, 20), cols)].map(output_error);
        assert!(fitted < plain / 2.0, "{dtype}: {fitted} beside {plain}");
    }
    assert!(feedback_of(&[0.0; 64], 32).is_none() && feedback_of(&[f32::NAN; 64], 32).is_none());
}
