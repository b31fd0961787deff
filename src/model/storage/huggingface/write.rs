//! Writes a folder that `transformers` loads.

use super::{entries::Output, experts, read::shape};
use crate::{
    format::{
        file,
        huggingface::{CONFIG, GENERATION, WEIGHTS},
        safetensors::write_safetensors_header,
    },
    graph::Pairing,
    model::Checkpoint,
    tensor::{DType, Tensor},
};
use anyhow::Result;
use safetensors::Dtype;
use serde_json::json;
use std::{cmp::Reverse, io::Write, path::Path};

impl Checkpoint {
    /// Writes the settings, the tokenizer and the weights into a folder that exists, each file atomically.
    ///
    /// The weights are streamed, and come last. Quantized tensors are widened to f32, or from MXFP4 to bf16, which holds it exactly.
    pub fn write_huggingface(&self, folder: &Path) -> Result<()> {
        self.check()?;
        let mut model = self.with_pairing(Pairing::HalfSplit)?;
        for tensor in model.tensors.values_mut().filter(|tensor| !tensor.dtype().is_float()) {
            *tensor = tensor.convert(if tensor.dtype() == DType::Mxfp4 { DType::Bf16 } else { DType::F32 });
        }
        let (mut outputs, mut matrices) = (Vec::new(), Vec::new());
        for (param, tensor) in model.params() {
            matrices.extend(param.is_matrix().then_some(tensor.dtype()));
            if let Some(count) = param.experts {
                outputs.extend(experts::outputs(&param, count, model.config.family.experts, &model.tensors)?);
            } else {
                let (shape, transposed) = shape(&model.config, &param);
                outputs.push(Output { tensor: param.huggingface_order.apply(tensor), name: param.name, shape, transposed });
            }
        }
        // With the widest type first, every tensor is aligned.
        outputs.sort_by_key(|output| Reverse(output.tensor.dtype().row_bytes(1)));

        let names = [(DType::F16, "float16"), (DType::Bf16, "bfloat16")];
        let dtype = names.iter().find(|(dtype, _)| matrices.iter().all(|other| other == dtype)).map_or("float32", |pair| pair.1);
        let mut config = model.config.to_json()?;
        config.0.extend(model.generation.tokens_json().0);
        // A family's default padding token may lie outside the vocabulary, which `transformers` refuses.
        config.0.insert("pad_token_id".into(), json!(null));
        config.0.insert("torch_dtype".into(), json!(dtype));

        if let Some(tokenizer) = &model.tokenizer {
            tokenizer.write_huggingface(folder)?;
        }
        config.write(&folder.join(CONFIG))?;
        model.generation.to_json().write(&folder.join(GENERATION))?;
        file::write_atomically(&folder.join(WEIGHTS), |out| write_weights(&outputs, out))
    }
}

fn write_weights(outputs: &[Output], out: &mut impl Write) -> Result<()> {
    let entries = outputs.iter().map(|Output { name, shape, tensor, transposed }| {
        let dtype = match tensor.dtype() {
            DType::F16 => Dtype::F16,
            DType::Bf16 => Dtype::BF16,
            _ => Dtype::F32,
        };
        let (rank, mut shape) = (shape.len(), shape.clone());
        if *transposed {
            shape.swap(rank - 2, rank - 1);
        }
        (name.clone(), dtype, shape)
    });
    write_safetensors_header(out, entries)?;
    for Output { shape, tensor, transposed, .. } in outputs {
        let (true, &[.., rows, cols]) = (*transposed, &shape[..]) else {
            file::write_tensor(out, tensor)?;
            continue;
        };
        for matrix in (0..tensor.rows()).step_by(rows).map(|first| tensor.part(first..first + rows)) {
            file::write_tensor(out, &Tensor::transposed(cols, rows, matrix.dtype(), matrix.bytes())?)?;
        }
    }
    Ok(())
}
