//! What each family stores: the keys of its `config.json`, and its tensors.

mod gpt2;
mod llama;

use super::{Config, json::Json};
use anyhow::{Result, bail};

/// The output matrix of a model that does not tie it to the embedding.
pub const HEAD: &str = "lm_head.weight";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Gpt2,
    Llama,
}

/// A tensor that a model must have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slot {
    pub name: String,
    pub rows: usize,
    pub cols: usize,
    pub role: Role,
}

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

/// A family's ways in a Hugging Face folder.
pub(super) struct Spec {
    model_type: &'static str,
    /// Starts the name of every tensor but the head. Some files leave it out.
    pub prefix: &'static str,
    pub embedding: &'static str,
    /// Whether the layers' matrices are stored `[in, out]`.
    pub transposed: bool,
    /// The endings of stored tensors that are not weights.
    pub buffers: &'static [&'static str],
    config: fn(&Json) -> Result<Config>,
    /// Lists all but the embedding and the head.
    layout: fn(&Config, &mut Layout),
}

impl Family {
    pub const ALL: [Self; 2] = [Self::Gpt2, Self::Llama];

    /// The `model_type` in `config.json`.
    pub fn name(self) -> &'static str {
        self.spec().model_type
    }

    pub(super) fn spec(self) -> &'static Spec {
        match self {
            Self::Gpt2 => &gpt2::SPEC,
            Self::Llama => &llama::SPEC,
        }
    }
}

impl Config {
    /// Reads a `config.json`.
    pub(super) fn from_json(json: &Json) -> Result<Self> {
        let name: String = json.require("model_type")?;
        let Some(family) = Family::ALL.into_iter().find(|family| family.name() == name) else {
            bail!("`model_type` is `{name}`, which is not supported; shadelm runs {}", Family::ALL.map(Family::name).join(", "));
        };
        json.refuse(&["quantization_config"])?;
        (family.spec().config)(json)
    }

    /// Every tensor of the model.
    pub fn layout(&self) -> Vec<Slot> {
        let spec = self.family.spec();
        let mut layout = Layout::default();
        layout.push(spec.embedding.into(), self.vocab, self.width, Role::Table);
        (spec.layout)(self, &mut layout);
        if !self.tied {
            layout.push(HEAD.into(), self.vocab, self.width, Role::Matrix);
        }
        layout.slots
    }
}

#[derive(Default)]
struct Layout {
    /// Starts the names of the modules that are added next.
    scope: String,
    slots: Vec<Slot>,
}

impl Layout {
    fn table(&mut self, module: &str, rows: usize, cols: usize) {
        self.push(format!("{}{module}.weight", self.scope), rows, cols, Role::Table);
    }

    fn matrix(&mut self, module: &str, rows: usize, cols: usize) {
        self.push(format!("{}{module}.weight", self.scope), rows, cols, Role::Matrix);
    }

    fn gain(&mut self, module: &str, width: usize) {
        self.push(format!("{}{module}.weight", self.scope), 1, width, Role::Gain);
    }

    fn bias(&mut self, module: &str, width: usize) {
        self.push(format!("{}{module}.bias", self.scope), 1, width, Role::Bias);
    }

    fn push(&mut self, name: String, rows: usize, cols: usize, role: Role) {
        self.slots.push(Slot { name, rows, cols, role });
    }
}
