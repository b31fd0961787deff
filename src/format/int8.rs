//! The int8 weights of llama2.c and OpenELM: all the integers, then an f32 scale for each group of them.

use super::file;
use crate::tensor::Tensor;
use anyhow::Result;
use rayon::prelude::*;
use std::io::Write;

/// Writes the integers, and returns the scales' bytes. `group` divides a row, unless the tensor is stored in such groups.
pub fn write_integers(out: &mut impl Write, tensor: &Tensor, group: usize) -> Result<Vec<u8>> {
    if let Some((_, integers, scales)) = tensor.int8_parts().filter(|parts| parts.0 == group) {
        out.write_all(integers)?;
        tensor.release();
        return Ok(scales.to_vec());
    }
    let mut scales = Vec::<f32>::new();
    for piece in file::pieces(tensor) {
        let weights = piece.to_f32();
        let mut integers = vec![0; weights.len()];
        scales
            .par_extend(weights.par_chunks(group).zip(integers.par_chunks_mut(group)).map(|(weights, out)| round(weights, out)));
        out.write_all(&integers)?;
    }
    Ok(bytemuck::cast_slice(&scales).to_vec())
}

/// Divides and rounds halves to even, as llama2.c's exporter does. GGUF's rule differs in both. A NaN reaches the scale.
fn round(weights: &[f32], integers: &mut [u8]) -> f32 {
    let scale = f32::from_bits(weights.iter().fold(0, |max, weight| max.max(weight.abs().to_bits()))) / 127.0;
    for (integer, weight) in integers.iter_mut().zip(weights) {
        *integer = ((weight / scale).round_ties_even() as i8).cast_unsigned();
    }
    scale
}
