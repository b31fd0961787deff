//! What each family stores: the keys of its `config.json`, and its tensors.

pub(super) mod gpt2;
mod llama;
pub(super) mod openelm;
mod qwen;

use super::Config;
use crate::format::json::Json;
use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

/// The output matrix of a model that does not tie it to the embedding.
pub const HEAD: &str = "lm_head.weight";

/// The architectures that are read from files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Learned positions, layer norms, GELU and biases.
    Gpt2,
    /// RoPE, RMS norms, grouped heads and a gated feed-forward network. SmolLM and llama2.c's models are of it.
    Llama,
    /// As Qwen3, with fused projections and its own sizes in each layer.
    OpenElm,
    /// As Llama, with biases on q, k and v.
    Qwen2,
    /// As Llama, with a norm on each head of q and k.
    Qwen3,
}

/// A tensor that a model must have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slot {
    /// Its Hugging Face name.
    pub name: String,
    /// What its module does, in GGUF's words, which are the same for every family: `attn_q`, `ffn_down` and so on.
    /// A `+` joins two that the family fuses.
    pub kind: &'static str,
    /// `None` for the embeddings, the last norm and the head.
    pub layer: Option<usize>,
    /// A matrix's outputs, a table's entries, or 1.
    pub rows: usize,
    /// A matrix's inputs, or the width of a table or a vector.
    pub cols: usize,
    /// Decides how it is initialised and stored.
    pub role: Role,
}

/// What kind of tensor a [`Slot`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A row for each token or position.
    Table,
    /// `[out, in]`
    Matrix,
    /// A norm's scale, as one row.
    Gain,
    /// One row.
    Bias,
}

impl Slot {
    /// Whether it is a gain or a bias, which files store with one dimension.
    pub fn is_vector(&self) -> bool {
        matches!(self.role, Role::Gain | Role::Bias)
    }

    /// Whether it multiplies or embeds tokens. These are the tensors that are worth quantizing.
    pub fn is_matrix(&self) -> bool {
        !self.is_vector() && self.kind != "position_embd"
    }
}

/// A family's ways in a Hugging Face folder.
pub(super) struct Spec {
    model_type: &'static str,
    architecture: &'static str,
    /// Starts the name of every tensor but the head. Some files leave it out.
    pub prefix: &'static str,
    /// Follows the prefix in the names of a layer's tensors.
    layers: &'static str,
    pub embedding: &'static str,
    /// Whether the layers' matrices are stored `[in, out]`.
    pub transposed: bool,
    /// The endings of stored tensors that are not weights.
    pub buffers: &'static [&'static str],
    read: fn(&Json) -> Result<Config>,
    write: fn(&Config) -> Result<Value>,
    /// Lists all but the embedding and the head.
    layout: fn(&Config, &mut Layout),
}

impl Family {
    /// In the order that errors list them.
    pub const ALL: [Self; 5] = [Self::Gpt2, Self::Llama, Self::OpenElm, Self::Qwen2, Self::Qwen3];

    /// The `model_type` in `config.json`, and the architecture in GGUF.
    pub fn name(self) -> &'static str {
        self.spec().model_type
    }

    /// The family that the file's `key` names.
    pub(super) fn read(json: &Json, key: &str) -> Result<Self> {
        let name: String = json.require(key)?;
        Self::ALL.into_iter().find(|family| family.name() == name).with_context(|| {
            format!("`{key}` is `{name}`, which is not supported; shadelm runs {}", Self::ALL.map(Self::name).join(", "))
        })
    }

    pub(super) fn spec(self) -> &'static Spec {
        match self {
            Self::Gpt2 => &gpt2::SPEC,
            Self::Llama => &llama::SPEC,
            Self::OpenElm => &openelm::SPEC,
            Self::Qwen2 => &qwen::QWEN2,
            Self::Qwen3 => &qwen::QWEN3,
        }
    }
}

impl Config {
    /// Reads a `config.json`.
    pub(super) fn from_json(json: &Json) -> Result<Self> {
        let family = Family::read(json, "model_type")?;
        if let Some(quantization) = json.get::<Json>("quantization_config")?.filter(|settings| !settings.0.is_empty()) {
            bail!(
                "the weights are quantized with {}, as `quantization_config` says, which is not supported; take the model's \
                 unquantized folder, with --weights q8 or q4 to save memory, or a GGUF file of it",
                quantization.get::<String>("quant_method")?.unwrap_or("a method that it does not name".into())
            );
        }
        json.refuse(&["transformers_weights"])?;
        Ok(Self { family, ..(family.spec().read)(json)? })
    }

    /// The keys of a `config.json`.
    pub(super) fn to_json(&self) -> Result<Json> {
        let spec = self.family.spec();
        let common = json!({"architectures": [spec.architecture], "model_type": spec.model_type, "vocab_size": self.vocab});
        Ok(Json::from(common).with(Some((spec.write)(self)?.into())))
    }

    /// Every tensor of the model.
    pub fn layout(&self) -> Vec<Slot> {
        let spec = self.family.spec();
        let whole =
            |name: &str, kind, role| Slot { name: name.into(), kind, layer: None, rows: self.vocab, cols: self.width, role };
        let mut layout = Layout { spec, layer: None, slots: vec![whole(spec.embedding, "token_embd", Role::Table)] };
        (spec.layout)(self, &mut layout);
        layout.slots.extend((!self.tied).then(|| whole(HEAD, "output", Role::Matrix)));
        layout.slots
    }

    /// Every tensor, by the place of its kind among the words of `kinds`. Of each kind come all weights, then all biases.
    pub(super) fn layout_in(&self, kinds: &str) -> Vec<Slot> {
        let mut slots = self.layout();
        slots.sort_by_key(|slot| (kinds.split(' ').position(|kind| kind == slot.kind), slot.role == Role::Bias));
        slots
    }
}

/// A module's name in the family, and its [`Slot::kind`].
type Module = (&'static str, &'static str);

struct Layout {
    spec: &'static Spec,
    /// Where the modules that are added next belong.
    layer: Option<usize>,
    slots: Vec<Slot>,
}

impl Layout {
    fn table(&mut self, module: Module, rows: usize, cols: usize) {
        self.push(module, rows, cols, Role::Table);
    }

    fn matrix(&mut self, module: Module, rows: usize, cols: usize) {
        self.push(module, rows, cols, Role::Matrix);
    }

    fn gain(&mut self, module: Module, width: usize) {
        self.push(module, 1, width, Role::Gain);
    }

    fn bias(&mut self, module: Module, width: usize) {
        self.push(module, 1, width, Role::Bias);
    }

    fn push(&mut self, (module, kind): Module, rows: usize, cols: usize, role: Role) {
        let scope = self.layer.map(|index| format!("{}.{index}.", self.spec.layers)).unwrap_or_default();
        let ending = if role == Role::Bias { "bias" } else { "weight" };
        let name = format!("{}{scope}{module}.{ending}", self.spec.prefix);
        self.slots.push(Slot { name, kind, layer: self.layer, rows, cols, role });
    }
}
