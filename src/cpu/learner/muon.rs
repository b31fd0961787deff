//! Muon's Newton-Schulz iteration, on the kernels of a linear layer and of its two gradients.

use crate::{
    cpu::{
        buffer::{Buffer, carve, carved_bytes},
        linear::{Linear, LinearGrad, MatrixGrad},
        pool::Workers,
        weights::Matrix,
    },
    graph::{Math, Muon},
};

/// What `staging` must hold for a matrix of this shape.
pub fn staging_bytes(rows: usize, cols: usize) -> usize {
    let gram = if rows > cols { MatrixGrad::staging_bytes(rows, cols) } else { Linear::staging_bytes(rows, cols) };
    carved_bytes::<f32>(rows * cols) + 2 * carved_bytes::<f32>(rows.min(cols).pow(2)) + gram
}

/// `x` has rows of `cols` and a norm of at most 1. A tall `x` is multiplied from the right, which keeps the Gram matrix small.
pub fn orthogonalize(workers: &mut Workers, staging: &mut Buffer, x: &mut [f32], cols: usize) {
    let ([a, b, c], rows) = (Muon::QUINTIC, x.len() / cols);
    let (side, tall, mut staging) = (rows.min(cols), rows > cols, staging.get_mut());
    let [mut next, gram, factor] = [x.len(), side * side, side * side].map(|count| carve::<f32>(&mut staging, count));
    let (staging, mut latest) = (bytemuck::cast_slice_mut(staging), &mut *x);
    for _ in 0..Muon::STEPS {
        let matrix = Matrix::of_floats(latest, cols);
        if tall {
            gram.fill(0.0);
            MatrixGrad { dy: latest, x: matrix }.run(workers, staging, gram);
        } else {
            Linear { x: latest, weight: matrix, bias: None }.run(workers, Math::Exact, staging, gram);
        }
        // factor = aI + bA + cA²
        LinearGrad { dy: gram, weight: Matrix::of_floats(gram, side) }.run(workers, factor);
        factor.iter_mut().zip(&*gram).for_each(|(square, gram)| *square = b * gram + c * *square);
        factor.iter_mut().step_by(side + 1).for_each(|diagonal| *diagonal += a);
        match tall {
            true => LinearGrad { dy: latest, weight: Matrix::of_floats(factor, side) }.run(workers, next),
            false => LinearGrad { dy: factor, weight: matrix }.run(workers, next),
        }
        (latest, next) = (next, latest);
    }
    if Muon::STEPS % 2 == 1 {
        next.copy_from_slice(latest);
    }
}
