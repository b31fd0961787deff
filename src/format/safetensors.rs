//! The safetensors container: a JSON header, then the bytes of each tensor.

use crate::tensor::{Bytes, DType, Tensor};
use anyhow::{Context, Result, bail};
use safetensors::{
    Dtype, SafeTensorError, SafeTensors,
    tensor::{Metadata, TensorInfo},
};
use std::{collections::BTreeMap, io::Write};

/// `place` gives a stored tensor its name and says whether it is transposed, or leaves it out.
pub fn read_safetensors(bytes: &Bytes, place: impl Fn(String) -> Option<(String, bool)>) -> Result<Vec<(String, Tensor)>> {
    let (header, metadata) = SafeTensors::read_metadata(bytes).map_err(|error| {
        let cause = match error {
            SafeTensorError::HeaderTooLarge => "not a safetensors file",
            SafeTensorError::HeaderTooSmall | SafeTensorError::InvalidHeaderLength => "truncated within its header",
            SafeTensorError::MetadataIncompleteBuffer => "truncated, or longer than its header says",
            _ => return anyhow::Error::msg(format!("the safetensors header is damaged: {error}")),
        };
        anyhow::Error::msg(format!("the file ({} bytes) is {cause}", bytes.len()))
    })?;
    let data = bytes.slice(size_of::<u64>() + header..bytes.len());
    let mut tensors = Vec::new();
    for (name, info) in BTreeMap::from_iter(metadata.tensors()) {
        if let Some((name, transposed)) = place(name) {
            let tensor = read_tensor(info, &data, transposed).with_context(|| format!("the tensor `{name}`"))?;
            tensors.push((name, tensor));
        }
    }
    Ok(tensors)
}

fn read_tensor(info: &TensorInfo, data: &Bytes, transposed: bool) -> Result<Tensor> {
    let dtype = match info.dtype {
        Dtype::F32 => DType::F32,
        Dtype::F16 => DType::F16,
        Dtype::BF16 => DType::Bf16,
        other => bail!("the type {other} is not supported; shadelm reads F32, F16 and BF16"),
    };
    let bytes = data.slice(info.data_offsets.0..info.data_offsets.1);
    match info.shape[..] {
        [cols] => Tensor::new(1, cols, dtype, bytes),
        [cols, rows] if transposed => Tensor::transposed(rows, cols, dtype, bytes),
        [rows, cols] => Tensor::new(rows, cols, dtype, bytes),
        _ => bail!("the shape {:?} is neither a vector nor a matrix", info.shape),
    }
}

/// Starts a safetensors file. The tensors' bytes must follow in the order of these names, types and shapes.
pub fn write_safetensors_header(out: &mut impl Write, tensors: impl Iterator<Item = (String, Dtype, Vec<usize>)>) -> Result<()> {
    let mut end = 0;
    let entries = tensors.map(|(name, dtype, shape)| {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        (name, TensorInfo { dtype, shape, data_offsets: (start, end) })
    });
    let mut header = serde_json::to_vec(&Metadata::new(Some([("format".into(), "pt".into())].into()), entries.collect())?)?;
    header.resize(header.len().next_multiple_of(size_of::<u64>()), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    Ok(out.write_all(&header)?)
}
