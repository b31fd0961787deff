//! The type that each matrix gets. Asking for a K-quant means `llama-quantize`'s mix of that name.

use super::Param;
use crate::tensor::{DType, Tensor};

/// A choice of weights, for one model.
pub(super) struct Mix {
    weights: DType,
    tied: bool,
    /// The layers that have a matrix for attention's values.
    value_layers: Vec<usize>,
    layers: usize,
}

impl Mix {
    pub fn new(weights: DType, layout: &[Param]) -> Self {
        Self {
            weights,
            tied: layout.iter().all(|param| param.kind != "output"),
            value_layers: layout
                .iter()
                .filter(|param| param.is_matrix() && has_values(param))
                .filter_map(|param| param.layer)
                .collect(),
            layers: layout.iter().filter_map(|param| param.layer).max().map_or(0, |last| last + 1),
        }
    }

    /// Whether this choice of weights stands for a mix, and not for one type.
    pub fn is_named_by(weights: DType) -> bool {
        matches!(weights, DType::Q4K | DType::Q5K | DType::Q6K)
    }

    /// The type for the matrix `param`, or for the part of it that `stored` holds.
    pub fn dtype(&self, param: &Param, stored: &Tensor) -> DType {
        if !Self::is_named_by(self.weights) {
            return self.weights;
        }
        let is_sensitive = match param.layer {
            None => param.kind == "output" || (self.tied && param.kind.ends_with("token_embd")),
            Some(layer) if has_values(param) => {
                gets_more_bits(self.value_layers.partition_point(|&other| other < layer), self.value_layers.len())
            }
            Some(layer) => param.kind.starts_with("ffn_down") && gets_more_bits(layer, self.layers),
        };
        let dtype = match (if is_sensitive { DType::Q6K } else { self.weights }, param.cols.is_multiple_of(self.weights.block()))
        {
            (dtype, true) => dtype,
            (DType::Q4K, false) => DType::Q5_0,
            (DType::Q5K, false) => DType::Q5_1,
            (_, false) => DType::Q8,
        };
        // Rounding again would lose precision and save nothing, as with gpt-oss's experts.
        if !stored.dtype().is_float() && stored.size() <= stored.convert(dtype).size() { stored.dtype() } else { dtype }
    }
}

fn has_values(param: &Param) -> bool {
    matches!(param.kind, "attn_v" | "attn_qkv")
}

/// The first and the last eighth of the layers, and every third between them.
fn gets_more_bits(layer: usize, layers: usize) -> bool {
    layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2
}

#[cfg(test)]
mod tests {
    use crate::{DType, model::Checkpoint};

    /// The layers whose matrix of this kind has this type.
    fn layers(model: &Checkpoint, kind: &str, dtype: DType) -> Vec<Option<usize>> {
        model
            .params()
            .filter(|(param, tensor)| param.kind == kind && tensor.dtype() == dtype)
            .map(|(param, _)| param.layer)
            .collect()
    }

    fn mixed(shape: &str, weights: DType) -> Checkpoint {
        let mut model = Checkpoint::open(shape).unwrap();
        model.convert_matrices(weights);
        model
    }

    #[test]
    fn the_types_are_those_that_llama_quantize_chose() {
        let (smol, wider) =
            (mixed("shape:smollm2-135m", DType::Q4K), [0, 1, 2, 5, 8, 11, 14, 17, 20, 23, 26, 27, 28, 29].map(Some));
        assert_eq!([layers(&smol, "attn_v", DType::Q8), layers(&smol, "ffn_down", DType::Q6K)], [wider; 2]);
        let rest = [("token_embd", DType::Q8), ("attn_v", DType::Q5_0), ("ffn_up", DType::Q5_0), ("ffn_down", DType::Q4K)];
        assert_eq!(rest.map(|(kind, dtype)| layers(&smol, kind, dtype).len()), [1, 16, 30, 16]);
        assert_eq!(layers(&mixed("shape:smollm2-135m", DType::Q5K), "attn_q", DType::Q5_1).len(), 30);
        let gpt2 = mixed("shape:gpt2-124m", DType::Q4K);
        assert_eq!(layers(&gpt2, "attn_qkv", DType::Q6K), [0, 3, 6, 9, 10, 11].map(Some));
        let llama = mixed("shape:llama2-7b", DType::Q4K);
        assert_eq!([layers(&llama, "token_embd", DType::Q4K), layers(&llama, "output", DType::Q6K)], [[None]; 2]);
    }

    #[test]
    fn a_matrix_that_is_smaller_already_is_not_rounded_again() {
        let mut model = mixed("shape:smollm2-135m", DType::Q4);
        model.convert_matrices(DType::Q4K);
        assert_eq!(layers(&model, "ffn_down", DType::Q4).len(), 30);
    }
}
