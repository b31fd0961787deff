//! Statistics of a model's weights.

use super::Checkpoint;
use crate::{format::file, tensor::Tensor};
use anyhow::{Result, ensure};
use rayon::prelude::*;
use serde::Serialize;

/// Sums that run side by side, so that the loop is vectorised.
const LANES: usize = 8;

/// The values of each tensor, in the order of the model.
#[derive(Clone, Debug)]
pub struct Statistics(pub Vec<TensorStatistics>);

/// The values of one tensor. If any is not finite, then neither is the mean.
#[derive(Clone, Debug, Serialize)]
pub struct TensorStatistics {
    /// Its Hugging Face name, in any format.
    pub name: String,
    /// Rows and columns; a matrix is `[out, in]`.
    pub shape: [usize; 2],
    /// As [`DType::name`](crate::DType::name) gives it.
    #[serde(rename = "type")]
    pub dtype: &'static str,
    /// The lowest weight that is no NaN.
    pub min: f32,
    /// The highest weight that is no NaN.
    pub max: f32,
    /// Summed in f64, in the same order on any number of threads.
    pub mean: f64,
    /// The standard deviation, over all the weights.
    pub deviation: f64,
}

impl Checkpoint {
    /// The number of weights. A tied head counts once.
    pub fn parameters(&self) -> usize {
        self.tensors.values().map(|tensor| tensor.rows() * tensor.cols()).sum()
    }

    /// Reads every weight, a few megabytes at a time.
    pub fn statistics(&self) -> Result<Statistics> {
        self.check()?;
        Ok(Statistics(self.params().map(|(param, tensor)| measure(param.name, tensor)).collect()))
    }
}

impl Statistics {
    /// Fails with the name of every tensor that holds a NaN or an infinity.
    pub fn check_finite(&self) -> Result<()> {
        let bad: Vec<_> =
            self.0.iter().filter(|tensor| !tensor.mean.is_finite()).map(|tensor| format!("`{}`", tensor.name)).collect();
        ensure!(bad.is_empty(), "there are weights that are not finite in {}", bad.join(", "));
        Ok(())
    }
}

fn measure(name: String, tensor: &Tensor) -> TensorStatistics {
    let (dtype, cols) = (tensor.dtype(), tensor.cols());
    let mut whole = Sums::EMPTY;
    for piece in file::pieces(tensor) {
        let bytes = piece.bytes();
        let rows = bytes.par_chunks(dtype.row_bytes(cols)).with_min_len(64).map_init(
            || vec![0.0; cols],
            |row, bytes| {
                dtype.decode(bytes, row);
                Sums::of(row)
            },
        );
        // Adding in order gives the same figures on any number of threads.
        whole = rows.collect::<Vec<_>>().into_iter().fold(whole, Sums::join);
    }
    let count = (tensor.rows() * cols) as f64;
    let mean = whole.sum / count;
    let deviation = (whole.squares / count - mean * mean).abs().sqrt();
    TensorStatistics { name, shape: [tensor.rows(), cols], dtype: dtype.name(), min: whole.min, max: whole.max, mean, deviation }
}

#[derive(Clone, Copy)]
struct Sums {
    min: f32,
    max: f32,
    sum: f64,
    squares: f64,
}

impl Sums {
    const EMPTY: Self = Self { min: f32::INFINITY, max: f32::NEG_INFINITY, sum: 0.0, squares: 0.0 };

    fn of(weights: &[f32]) -> Self {
        let (whole, rest) = weights.as_chunks::<LANES>();
        let (mut min, mut max, mut sum, mut squares) =
            ([Self::EMPTY.min; LANES], [Self::EMPTY.max; LANES], [0.0; LANES], [0.0; LANES]);
        let mut add = |weights: &[f32]| {
            for (lane, &weight) in weights.iter().enumerate() {
                min[lane] = if weight < min[lane] { weight } else { min[lane] };
                max[lane] = if weight > max[lane] { weight } else { max[lane] };
                sum[lane] += f64::from(weight);
                squares[lane] += f64::from(weight) * f64::from(weight);
            }
        };
        whole.iter().for_each(|weights| add(weights));
        add(rest);
        (0..LANES)
            .map(|lane| Self { min: min[lane], max: max[lane], sum: sum[lane], squares: squares[lane] })
            .fold(Self::EMPTY, Self::join)
    }

    fn join(self, other: Self) -> Self {
        Self {
            min: self.min.min(other.min),
            max: self.max.max(other.max),
            sum: self.sum + other.sum,
            squares: self.squares + other.squares,
        }
    }
}
