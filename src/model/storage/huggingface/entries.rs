//! The stored tensors of a folder, and how plain, transposed and quantized ones become matrices.

use crate::{format::safetensors::Entry, tensor::Tensor};
use anyhow::{Context, Result, ensure};
use safetensors::Dtype;
use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    rc::Rc,
};

/// Weights in a block of MXFP4, and the bytes that they take.
const MXFP4_BLOCK: [usize; 2] = [32, 16];

/// A tensor that is to be written.
pub struct Output {
    pub name: String,
    /// Its dimensions in memory, of which the last is the tensor's columns.
    pub shape: Vec<usize>,
    pub tensor: Tensor,
    /// Whether the file swaps the last two dimensions.
    pub transposed: bool,
}

pub struct Entries {
    pub folder: PathBuf,
    /// Each tensor that has not been taken yet, by its name in the text-only model, with its file.
    pub left: BTreeMap<String, (Entry, Rc<Path>)>,
}

impl Entries {
    pub fn has(&self, name: &str) -> bool {
        self.left.contains_key(name) || self.left.contains_key(&format!("{name}_blocks"))
    }

    /// Removes a tensor and its scales.
    pub fn skip(&mut self, name: &str) {
        ["", "_scale_inv", "_scale"].iter().for_each(|ending| drop(self.left.remove(&format!("{name}{ending}"))));
    }

    /// Removes a tensor, and fails unless it has this `shape`, whose last dimension becomes the columns.
    ///
    /// With `transposed`, floats are stored with the last two dimensions swapped. MXFP4 never is.
    pub fn take(&mut self, name: &str, shape: &[usize], transposed: bool) -> Result<Option<Tensor>> {
        let (&cols, leading) = shape.split_last().context("a tensor has no dimensions")?;
        let rows = leading.iter().product();
        let blocks = format!("{name}_blocks");
        if self.left.contains_key(&blocks) {
            let groups = [leading, &[cols / MXFP4_BLOCK[0]]].concat();
            let (blocks, _) = self.take_shaped(&blocks, &[&groups[..], &MXFP4_BLOCK[1..]].concat())?;
            let (scales, file) = self.take_shaped(&format!("{name}_scales"), &groups)?;
            return Tensor::mxfp4(rows, cols, blocks.bytes, scales.bytes).map(Some).with_context(|| place(&file, name));
        }
        if !self.left.contains_key(name) {
            return Ok(None);
        }
        let mut stored = shape.to_vec();
        if transposed {
            stored.swap(shape.len() - 2, shape.len() - 1);
        }
        let (entry, file) = self.take_shaped(name, &stored)?;
        let tensor = match entry.dtype {
            Dtype::F8_E4M3 if !transposed => self.scales(name).and_then(|scales| Tensor::fp8(rows, cols, entry.bytes, &scales)),
            _ if transposed => entry.transposed(),
            _ => entry.tensor(),
        };
        tensor.map(Some).with_context(|| place(&file, name))
    }

    pub fn missing(&self, name: &str) -> String {
        format!("{} is missing", place(&self.folder, name))
    }

    fn take_shaped(&mut self, name: &str, shape: &[usize]) -> Result<(Entry, Rc<Path>)> {
        let (entry, file) = self.left.remove(name).with_context(|| self.missing(name))?;
        let spell = |shape: &[usize]| Vec::from_iter(shape.iter().map(usize::to_string)).join("×");
        ensure!(
            entry.shape == shape,
            "{} is {}, but the config makes it {}",
            place(&file, name),
            spell(&entry.shape),
            spell(shape)
        );
        Ok((entry, file))
    }

    /// What multiplies an FP8 tensor.
    fn scales(&mut self, name: &str) -> Result<Tensor> {
        let found = ["_scale_inv", "_scale"].iter().find_map(|ending| self.left.remove(&format!("{name}{ending}")));
        found.with_context(|| format!("it is FP8, and `{name}_scale_inv` is missing"))?.0.tensor()
    }
}

pub fn place(file: &Path, name: &str) -> String {
    format!("{}: the tensor `{name}`", file.display())
}
