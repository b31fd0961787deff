//! The safetensors container: a JSON header, then the bytes of each tensor.

use crate::tensor::{Bytes, DType, Tensor};
use anyhow::{Result, bail};
use safetensors::{
    Dtype, SafeTensorError, SafeTensors,
    tensor::{Metadata, TensorInfo},
};
use std::{collections::BTreeMap, io::Write};

/// A tensor as the file describes it.
pub struct Entry {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Bytes,
}

/// Every tensor of a file, by its name.
pub fn read_safetensors(bytes: &Bytes) -> Result<BTreeMap<String, Entry>> {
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
    let entry = |&TensorInfo { dtype, ref shape, data_offsets: (start, end) }| Entry {
        dtype,
        shape: shape.clone(),
        bytes: data.slice(start..end),
    };
    Ok(metadata.tensors().into_iter().map(|(name, info)| (name, entry(info))).collect())
}

impl Entry {
    /// Floats, with the last dimension as the columns and all others as the rows.
    pub fn tensor(&self) -> Result<Tensor> {
        let dtype = match self.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::Bf16,
            other => bail!("the type {other} is not supported; shadelm reads F32, F16, BF16, and FP8 or MXFP4 with their scales"),
        };
        let (cols, leading) = self.shape.split_last().unwrap_or((&1, &[]));
        Tensor::new(leading.iter().product(), *cols, dtype, self.bytes.clone())
    }

    /// As [`Self::tensor`], with the last two dimensions swapped.
    pub fn transposed(&self) -> Result<Tensor> {
        let (dtype, [.., cols, rows]) = (self.tensor()?.dtype(), &self.shape[..]) else { bail!("it is no matrix") };
        let size = rows * dtype.row_bytes(*cols);
        let matrix = |start| Tensor::transposed(*rows, *cols, dtype, self.bytes.slice(start..start + size));
        let mut matrices = (0..self.bytes.len()).step_by(size).map(matrix).collect::<Result<Vec<_>>>()?;
        Ok(if matrices.len() == 1 { matrices.remove(0) } else { Tensor::stack(matrices) })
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
