//! Finds the mapped files that a tensor's rows come from.

use super::{Bytes, MappedFiles, Source, Tensor, derived::Recipe};

impl MappedFiles {
    /// Those that these tensors' rows come from.
    pub fn of<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        let mut files = Self::default();
        tensors.into_iter().for_each(|tensor| files.add_tensor(tensor));
        files
    }

    fn add(&mut self, bytes: &Bytes) {
        bytes.file().into_iter().for_each(|file| self.extend(file));
    }

    fn add_tensor(&mut self, tensor: &Tensor) {
        match &tensor.source {
            Source::Stored(bytes) | Source::Transposed { bytes, .. } | Source::Grouped { integers: bytes, .. } => self.add(bytes),
            Source::Converted(original, _) => self.add_tensor(original),
            Source::Derived { recipe, .. } => match &**recipe {
                Recipe::Stack(parts) => parts.iter().for_each(|part| self.add_tensor(part)),
                Recipe::Reorder { original, .. } | Recipe::ReorderBlocks { original, .. } | Recipe::Padded { original, .. } => {
                    self.add_tensor(original)
                }
                Recipe::PlusProduct { original, left, right, .. } => {
                    [original, left, right].into_iter().for_each(|part| self.add_tensor(part))
                }
                Recipe::Mxfp4 { blocks, scales } => [blocks, scales].into_iter().for_each(|bytes| self.add(bytes)),
                Recipe::Fp8 { values, .. } => self.add(values),
                Recipe::Constant(_) | Recipe::Uniform { .. } | Recipe::Normal { .. } => {}
            },
        }
    }
}
