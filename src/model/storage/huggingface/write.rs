//! Writes a folder that `transformers` loads.

use crate::{
    format::{
        file,
        huggingface::{CONFIG, GENERATION, WEIGHTS},
        safetensors::write_safetensors_header,
    },
    graph::Pairing,
    model::{Checkpoint, Param},
    tensor::{DType, Tensor},
};
use anyhow::Result;
use safetensors::Dtype;
use serde_json::json;
use std::{cmp::Reverse, io::Write, path::Path};

impl Checkpoint {
    /// Writes the settings, the tokenizer and the weights into a folder that exists, each file atomically.
    ///
    /// The weights are streamed, and come last. Quantized tensors are widened to f32.
    pub fn write_huggingface(&self, folder: &Path) -> Result<()> {
        self.check()?;
        let model = self.with_pairing(Pairing::HalfSplit)?;
        let widen = |tensor: &Tensor| if tensor.dtype().is_float() { tensor.clone() } else { tensor.convert(DType::F32) };
        let mut tensors: Vec<_> = model.params().map(|(param, tensor)| (param, widen(tensor))).collect();
        // With the widest type first, every tensor is aligned.
        tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().row_bytes(1)));

        let matrices = || tensors.iter().filter(|(param, _)| param.is_matrix()).map(|(_, tensor)| tensor.dtype());
        let names = [(DType::F16, "float16"), (DType::Bf16, "bfloat16")];
        let dtype = names.iter().find(|(dtype, _)| matrices().all(|other| other == *dtype)).map_or("float32", |pair| pair.1);
        let mut config = model.config.to_json()?;
        config.0.extend(model.generation.tokens_json().0);
        config.0.insert("torch_dtype".into(), json!(dtype));

        if let Some(tokenizer) = &model.tokenizer {
            tokenizer.write_huggingface(folder)?;
        }
        config.write(&folder.join(CONFIG))?;
        model.generation.to_json().write(&folder.join(GENERATION))?;
        file::write_atomically(&folder.join(WEIGHTS), |out| write_weights(&tensors, model.config.family.transposed, out))
    }
}

fn write_weights(tensors: &[(Param, Tensor)], transposed: bool, out: &mut impl Write) -> Result<()> {
    let is_transposed = |param: &Param| transposed && param.layer.is_some() && !param.is_vector();
    let entries = tensors.iter().map(|(param, tensor)| {
        let dtype = match tensor.dtype() {
            DType::F16 => Dtype::F16,
            DType::Bf16 => Dtype::BF16,
            _ => Dtype::F32,
        };
        let shape = match param {
            _ if param.is_vector() => vec![param.cols],
            _ if is_transposed(param) => vec![param.cols, param.rows],
            _ => vec![param.rows, param.cols],
        };
        (param.name.clone(), dtype, shape)
    });
    write_safetensors_header(out, entries)?;
    for (param, tensor) in tensors {
        if is_transposed(param) {
            file::write_tensor(out, &Tensor::transposed(param.cols, param.rows, tensor.dtype(), tensor.bytes())?)?;
        } else {
            file::write_tensor(out, tensor)?;
        }
    }
    Ok(())
}
