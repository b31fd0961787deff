//! The tensors that an adapter replaces whole: PEFT's `modules_to_save`, among the modules outside the layers.

use super::{Adapter, merged_dtype, module};
use crate::{
    graph::LowRank,
    model::{Checkpoint, HEAD, Param},
    tensor::{DType, Tensor},
};
use anyhow::{Context, Result, ensure};
use std::collections::BTreeMap;

type Whole = (Param, Tensor);

/// The name of a model's token embedding.
pub(super) fn embedding(base: &Checkpoint) -> Result<String> {
    let param = base.config.layout().into_iter().find(|param| param.kind == "token_embd");
    Ok(param.context("the model has no token embedding")?.name)
}

impl Checkpoint {
    /// Gives the embedding and the head at least `vocab` rows. A new row is the mean of the others, so its token starts unlikely.
    pub(crate) fn grow_vocabulary(&mut self, vocab: usize) -> Result<()> {
        let Some(more @ 1..) = vocab.checked_sub(self.config.vocab) else { return Ok(()) };
        for name in [embedding(self)?, HEAD.into()] {
            let Some(table) = self.tensors.get_mut(&name) else { continue };
            let mut mean = vec![0.0; table.cols()];
            for piece in crate::format::file::pieces(table) {
                for row in piece.to_f32().chunks(mean.len()) {
                    mean.iter_mut().zip(row).for_each(|(mean, value)| *mean += value / table.rows() as f32);
                }
            }
            *table = Tensor::stack(vec![table.clone(), Tensor::from_f32(mean.len(), &mean.repeat(more))?]);
        }
        self.config.vocab = vocab;
        Ok(())
    }
}

impl Adapter {
    /// `base` with the [`Self::modules_to_save`] in place. They may change its vocabulary, and untie its head.
    pub fn replace_modules(&self, base: &Checkpoint) -> Checkpoint {
        let mut model = base.clone();
        model.tensors.extend(self.modules_to_save.clone());
        model.config.tied &= !self.modules_to_save.contains_key(HEAD);
        if let Some(table) = embedding(base).ok().and_then(|name| self.modules_to_save.get(&name)) {
            model.config.vocab = table.rows();
        }
        model
    }

    /// Takes the embedding and the head of `base` into the adapter, so that they are trained and saved with it.
    pub(crate) fn save_embeddings(&mut self, base: &Checkpoint) -> Result<()> {
        let tables = [embedding(base)?, HEAD.into()].into_iter().filter_map(|name| base.tensors.get_key_value(&name));
        self.modules_to_save.extend(tables.map(|(name, table)| (name.clone(), table.convert(DType::F32))));
        Ok(())
    }

    /// Takes the tensors of the modules outside the layers. A LoRA on the embedding or the head is merged into it.
    ///
    /// `is_copied` tells whether PEFT trained a copy of a module, and so untied it.
    pub(super) fn take_whole_tensors(
        &mut self,
        tensors: &mut BTreeMap<String, Tensor>,
        base: &Checkpoint,
        is_copied: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let (embedding, layout) = (embedding(base)?, base.config.layout());
        let outside = layout.iter().filter(|param| param.layer.is_none()).map(|param| param.name.as_str());
        for name in outside.chain([HEAD]) {
            let (wrapped, saved) = (name.replace(".weight", ".base_layer.weight"), &mut self.modules_to_save);
            saved.extend(tensors.remove(name).or_else(|| tensors.remove(&wrapped)).map(|tensor| (name.to_owned(), tensor)));
        }
        let own = |name: &str| self.modules_to_save.get(name).or(base.tensors.get(name)).cloned();
        let mut table = own(&embedding).context("the model has no embedding")?;
        let stays = is_copied(embedding.trim_end_matches(".weight"));
        let mut head = own(HEAD).unwrap_or_else(|| if stays { base.tensors[&embedding].clone() } else { table.clone() });

        // The embedding's change is (B·A)ᵀ.
        let transposed = |factor: Tensor| Tensor::transposed(factor.cols(), factor.rows(), factor.dtype(), factor.bytes());
        let [a, b] = ["A", "B"].map(|factor| tensors.remove(&embedding.replace("weight", &format!("lora_embedding_{factor}"))));
        if let (Some(a), Some(b)) = (a, b) {
            table = self.merged_into(&embedding, &table, LowRank { a: transposed(b)?, b: transposed(a)? })?;
            self.modules_to_save.insert(embedding.clone(), table.clone());
        }
        if let [Some(a), Some(b)] = LowRank::names(HEAD).map(|name| tensors.remove(&name)) {
            head = self.merged_into(HEAD, &head, LowRank { a, b })?;
            self.modules_to_save.insert(HEAD.into(), head.clone());
        }
        if base.config.tied && [&*embedding, HEAD].iter().any(|name| self.modules_to_save.contains_key(*name)) {
            let is_tied = head.dtype() == table.dtype() && *head.bytes() == *table.bytes();
            if is_tied {
                self.modules_to_save.remove(HEAD)
            } else {
                self.modules_to_save.insert(HEAD.into(), head)
            };
        }
        self.replace_modules(base).check()
    }

    fn merged_into(&mut self, name: &str, matrix: &Tensor, LowRank { a, b }: LowRank) -> Result<Tensor> {
        let (rank, scale) = self.rank_and_scale(name.trim_end_matches(".weight"))?;
        let fits = [a.rows(), a.cols(), b.rows(), b.cols()] == [rank, matrix.cols(), matrix.rows(), rank];
        ensure!(fits, "at rank {rank}, its LoRA does not have the shape of `{name}`, which is {matrix:?}");
        self.has_merged = true;
        Ok(matrix.plus_product(&b, &a, scale).convert(merged_dtype([matrix.dtype()])))
    }

    /// What PEFT is to load: each tensor with its name and shape, and the names for `modules_to_save`. A tied head is stored again.
    pub(super) fn whole_tensors(&self, base: &Checkpoint) -> Result<(Vec<Whole>, Vec<String>)> {
        let (model, embedding) = (self.replace_modules(base), embedding(base)?);
        let mut tensors = Vec::new();
        for param in model.config.layout() {
            let Some(tensor) = self.modules_to_save.get(&param.name) else { continue };
            if model.config.tied && param.name == embedding {
                tensors.push((Param { name: HEAD.into(), ..param.clone() }, tensor.clone()));
            }
            tensors.push((param, tensor.clone()));
        }
        // PEFT matches the ends of names, and finds a tied embedding by its last word. `norm` would match every norm.
        let name = |(param, _): &Whole| match module(param).rsplit_once('.') {
            Some((_, last)) if param.name == embedding => last.to_owned(),
            _ => module(param).trim_end_matches(".bias").to_owned(),
        };
        let mut names = Vec::from_iter(tensors.iter().map(name));
        names.dedup();
        Ok((tensors, names))
    }
}
