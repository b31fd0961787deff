//! Matrices that a file stores as the rows of one.

use crate::tensor::Tensor;
use std::ops::Range;

/// These `rows` of each of the `experts` whose matrices are in `fused`. A dense matrix counts as one expert.
pub fn part(fused: &Tensor, experts: usize, rows: Range<usize>) -> Tensor {
    let size = fused.rows() / experts;
    let of_expert = |expert: usize| fused.part(expert * size..(expert + 1) * size).slice(rows.clone());
    if experts == 1 { of_expert(0) } else { Tensor::stack((0..experts).map(of_expert).collect()) }
}
