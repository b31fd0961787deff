//! A model's settings, whatever file they came from: the few that every model has, and its family's own.

use super::{Family, GgufReader, GgufWriter, Module, Param, Role, Sizes};
use crate::{
    format::json::Json,
    graph::{Pairing, Pooling},
    text::Embedding,
};
use anyhow::Result;
use serde_json::json;
use std::{any::Any, fmt::Debug, sync::Arc};

/// A family's settings, how the two formats spell them, and the model that they describe.
///
/// The readers refuse every setting that `build` does not implement, so `build` cannot fail.
pub trait Architecture: DynEq + Debug + Send + Sync {
    fn family() -> Family
    where
        Self: Sized;

    /// Reads a `config.json`.
    fn from_json(json: &Json) -> Result<(Sizes, Self)>
    where
        Self: Sized;

    /// The keys of a `config.json`, apart from the family's names and `vocab_size`.
    fn to_json(&self, sizes: Sizes) -> Result<Json>;

    /// Reads the keys of a GGUF file. The [`Sizes`] are spelled alike for every family, so they are read and written elsewhere.
    fn from_gguf(gguf: &mut GgufReader) -> Result<Self>
    where
        Self: Sized;

    fn to_gguf(&self, gguf: &mut GgufWriter) -> Result<()>;

    /// Adds the ops from tokens to logits. Asking for a weight is what declares it.
    fn build(&self, m: &mut Module);

    /// Sorts the tensors as files and seeded weights have them, if that is not the order in which `build` asks for them.
    fn sort(&self, _layout: &mut [Param]) {}
}

/// `PartialEq` for trait objects.
pub trait DynEq: Any {
    fn equals(&self, other: &dyn Any) -> bool;
}

impl<T: Any + PartialEq> DynEq for T {
    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}

/// A model's family and settings.
#[derive(Clone, Debug)]
pub struct Config {
    /// What the family is called.
    pub family: Family,
    /// Rows of the embedding. A tokenizer may have fewer tokens.
    pub vocab: usize,
    /// The most positions that a sequence may have.
    pub context: usize,
    /// Channels between layers.
    pub width: usize,
    /// Whether the head is the embedding.
    pub tied: bool,
    /// Which channels RoPE pairs. It follows the order in which the file stores the rows of q and k.
    pub pairing: Pairing,
    /// Set if the model gives embeddings, and no logits.
    pub embedding: Option<Embedding>,
    /// Whether the tensors that GGUF reorders in any other way are in its order, and not in Hugging Face's.
    pub(crate) is_in_gguf_order: bool,
    /// Whether the file was a multimodal model's, of which this is the language model.
    pub(crate) is_wrapped: bool,
    pub(crate) architecture: Arc<dyn Architecture>,
}

impl PartialEq for Config {
    fn eq(&self, other: &Self) -> bool {
        (self.sizes(), self.pairing) == (other.sizes(), other.pairing) && (*self.architecture).equals(&*other.architecture)
    }
}

impl Config {
    /// A model whose rows of q and k are in Hugging Face's order.
    pub(crate) fn new<A: Architecture>(Sizes { vocab, context, width, tied }: Sizes, architecture: A) -> Self {
        Self {
            family: A::family(),
            vocab,
            context,
            width,
            tied,
            pairing: Pairing::HalfSplit,
            embedding: A::family().is_encoder.then(|| Embedding::new(Pooling::Mean)),
            is_in_gguf_order: false,
            is_wrapped: false,
            architecture: Arc::new(architecture),
        }
    }

    pub(crate) fn sizes(&self) -> Sizes {
        Sizes { vocab: self.vocab, context: self.context, width: self.width, tied: self.tied }
    }

    /// The family's own settings, if the family is `A`.
    pub(crate) fn downcast<A: Architecture>(&self) -> Option<&A> {
        (&*self.architecture as &dyn Any).downcast_ref()
    }

    /// The keys of a `config.json`.
    pub(crate) fn to_json(&self) -> Result<Json> {
        let Family { class, model_type, .. } = self.family;
        let mut json = Json::from(json!({"architectures": [class], "model_type": model_type, "vocab_size": self.vocab}));
        json.0.extend(self.architecture.to_json(self.sizes())?.0);
        Ok(json)
    }

    /// The model's ops and the shapes of its weights, with no values yet.
    pub(crate) fn module(&self) -> Module {
        let mut module = Module::new(self.family, self.sizes(), self.pairing, self.is_in_gguf_order);
        self.architecture.build(&mut module);
        self.architecture.sort(&mut module.layout);
        module
    }

    /// Every tensor of the model.
    pub(crate) fn layout(&self) -> Vec<Param> {
        self.module().layout
    }

    /// Every tensor, by the place of its kind among the words of `kinds`. Of each kind come all weights, then all biases.
    pub(crate) fn layout_in(&self, kinds: &str) -> Vec<Param> {
        let mut params = self.layout();
        params.sort_by_key(|param| (kinds.split(' ').position(|kind| kind == param.kind), param.role == Role::Bias));
        params
    }
}
