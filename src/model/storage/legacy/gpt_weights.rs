//! A `gpt_weights/` folder: GPT-2 as one bare f32 file for each tensor. The sizes of the files are its config.

use crate::{
    format::{file, json::checked_size},
    model::{Checkpoint, Config, Param, architecture::Sizes, family::gpt2::Gpt2},
    tensor::{DType, Tensor},
    text::{Generation, TokenizerSource},
};
use anyhow::{Context, Result, ensure};
use std::{collections::BTreeMap, fs, path::Path};

/// The file that marks such a folder.
pub const EMBEDDING: &str = "wte.weight.bin";
/// No file states it. Every published GPT-2 has this one.
const HEAD_SIZE: usize = 64;

pub fn read(folder: &Path) -> Result<Checkpoint> {
    let rows = |name: &str, cols: usize| {
        let path = folder.join(name);
        let (length, pitch) = (file::map(&path)?.len(), DType::F32.row_bytes(cols));
        ensure!(length.is_multiple_of(pitch), "{} is truncated: its {length} bytes are not rows of {pitch}", path.display());
        checked_size("rows", (length / pitch) as i64).with_context(|| path.display().to_string())
    };
    let heads = rows("ln_f.weight.bin", HEAD_SIZE)?;
    let width = heads * HEAD_SIZE;
    let (vocab, context) = (rows(EMBEDDING, width)?, rows("wpe.weight.bin", width)?);
    let in_folder = || folder.display().to_string();
    let (layers, ffn) = (count_layers(folder).with_context(in_folder)?, rows("h.0.mlp.c_fc.bias.bin", 1)?);
    let gpt2 = Gpt2::new(width, heads, Some(ffn), layers).with_context(in_folder)?;
    let config = Config::new(Sizes { vocab, context, width, tied: true }, gpt2);

    let tensors = config.layout().into_iter().map(|param| Ok((param.name.clone(), read_tensor(folder, &param)?)));
    let tokenizer = TokenizerSource::in_folder(folder);
    Ok(Checkpoint {
        name: folder.display().to_string(),
        format: "gpt_weights".into(),
        tensors: tensors.collect::<Result<BTreeMap<_, _>>>()?,
        config,
        generation: Generation::gpt2(vocab, tokenizer.as_ref()),
        tokenizer,
    })
}

/// Goes by the highest number, so that a missing layer is an error and not a shorter model.
fn count_layers(folder: &Path) -> Result<usize> {
    let number = |name: &str| name.strip_prefix("h.")?.split('.').next()?.parse::<u32>().ok();
    let highest = fs::read_dir(folder)?.filter_map(|entry| number(entry.ok()?.file_name().to_str()?)).max();
    Ok(highest.context("it has no file of a layer, such as h.0.ln_1.weight.bin")? as usize + 1)
}

fn read_tensor(folder: &Path, param: &Param) -> Result<Tensor> {
    let read = |ending: &str, rows: usize, cols: usize| {
        let path = folder.join(format!("{}{ending}.bin", param.name.trim_start_matches("transformer.")));
        let make = if param.layer.is_some() && !param.is_vector() { Tensor::transposed } else { Tensor::new };
        make(rows, cols, DType::F32, file::map(&path)?).with_context(|| path.display().to_string())
    };
    if param.kind != "attn_qkv" {
        return read("", param.rows, param.cols);
    }
    let (rows, cols) = if param.is_vector() { (1, param.cols / 3) } else { (param.rows / 3, param.cols) };
    let joined = Tensor::stack([".q", ".k", ".v"].into_iter().map(|ending| read(ending, rows, cols)).collect::<Result<_>>()?);
    if param.is_vector() { Tensor::from_f32(param.cols, &joined.to_f32()) } else { Ok(joined) }
}
