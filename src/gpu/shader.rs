//! Assembles a shader from the files in `shaders/`.

use super::{runner::FOLD, table, train::table as training, unroll::unroll};
use crate::graph::{Activation, Formula, PAGE};
use std::collections::BTreeMap;

/// One file of `shaders/`, built into the binary.
macro_rules! part {
    ($name:literal) => {
        $crate::gpu::shader::Part {
            name: $name,
            source: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/shaders/", $name, ".wgsl")),
        }
    };
}
pub(super) use part;

#[derive(Clone, Copy, Debug)]
pub struct Part {
    pub name: &'static str,
    pub source: &'static str,
}

// A name stands for its source, which is too long to hash for every dispatch.
impl PartialEq for Part {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Part {}

impl std::hash::Hash for Part {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

/// The value of an `override`, as a literal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Constant(String);

impl From<usize> for Constant {
    fn from(value: usize) -> Self {
        Self(value.to_string())
    }
}

impl From<bool> for Constant {
    fn from(value: bool) -> Self {
        Self(value.to_string())
    }
}

impl From<f32> for Constant {
    fn from(value: f32) -> Self {
        Self(format!("{value:e}"))
    }
}

impl From<Option<Activation>> for Constant {
    fn from(activation: Option<Activation>) -> Self {
        let formula = activation.map(Activation::formula);
        Self(formula.map_or("vec2f()".into(), |Formula { linear, cubic, .. }| format!("vec2f({linear:e}, {cubic:e})")))
    }
}

/// The `override`s that no launch sets, since they are the same in every shader: how tables and grids are laid out.
fn layout_constant(name: &str) -> Option<Constant> {
    let value = match name {
        "PAGE" => PAGE,
        "FOLD" => FOLD,
        "ROW_WORDS" => table::ROW_WORDS,
        "PICK_WORDS" => table::PICK_WORDS,
        "STEER_WORDS" => table::STEER_WORDS,
        "PICKED" => table::PICKED as usize,
        "NO_TOKEN" => table::NO_TOKEN as usize,
        "LINK_WORDS" => training::LINK_WORDS,
        "FIRST_OF_KIND" => training::FIRST_OF_KIND as usize,
        "NO_ROW" => training::NO_ROW as usize,
        _ => return None,
    };
    Some(value.into())
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shader {
    pub parts: Vec<Part>,
    pub constants: BTreeMap<&'static str, Constant>,
}

/// A storage buffer that a shader declares.
pub struct Slot {
    pub name: &'static str,
    pub binding: u32,
    pub writes: bool,
}

impl Shader {
    /// The parts in one text, with marked loops unrolled. Each `override` becomes a `const`, since only those can
    /// size an array in registers.
    pub fn source(&self) -> String {
        let (directives, lines): (Vec<_>, Vec<_>) = self.lines().partition(|line| line.starts_with("enable "));
        let fill = |line: &str| match line.strip_prefix("override ").and_then(|rest| rest.split_once(';')) {
            Some((declaration, _)) => {
                let name = declaration.split(':').next().unwrap_or_default();
                let value = self.constants.get(name).cloned().or_else(|| layout_constant(name));
                format!("const {declaration} = {};\n", value.unwrap_or_else(|| panic!("no value for {name}")).0)
            }
            None => format!("{line}\n"),
        };
        unroll(&directives.into_iter().chain(lines).map(fill).collect::<String>())
    }

    pub fn slots(&self) -> Vec<Slot> {
        let slot = |line: &'static str| {
            let (binding, rest) = line.strip_prefix("@group(0) @binding(")?.split_once(')')?;
            let (access, rest) = rest.split_once("> ")?;
            Some(Slot { name: rest.split_once(':')?.0, binding: binding.parse().ok()?, writes: access.ends_with("read_write") })
        };
        self.lines().filter_map(slot).collect()
    }

    fn lines(&self) -> impl Iterator<Item = &'static str> {
        self.parts.iter().flat_map(|part| part.source.lines())
    }
}
