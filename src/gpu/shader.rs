//! Assembles a shader from the files in `shaders/`.
//!
//! `#import common/step: row_count` brings that part in. A pattern, as in `#import weights/*: Load`, stands for whichever
//! part the launch has chosen. Parts share one scope, because a body and its prologue call each other.

use super::{table, train_table, unroll::Loops};
use crate::graph::{Activation, Formula, PAGE};
use std::collections::BTreeMap;

/// Workgroups along a grid's first dimension, which holds at most 65,535. `shaders/common/step.wgsl` unfolds it.
pub const FOLD: usize = 32768;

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

/// Every file of `shaders/`.
pub const PARTS: &[Part] = include!(concat!(env!("OUT_DIR"), "/parts.rs"));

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

impl From<Activation> for Constant {
    fn from(activation: Activation) -> Self {
        let Formula { form, linear, cubic, limit, .. } = activation.formula();
        let (form, limit) = (format!("{form:?}").to_uppercase(), limit.unwrap_or(0.0));
        Self(format!("Activation({form}, {linear:e}, {cubic:e}, {limit:e})"))
    }
}

/// The `override`s that no launch sets, since they are the same in every shader: how tables and grids are laid out.
fn layout_constant(name: &str) -> Option<Constant> {
    let value = match name {
        "PAGE" => PAGE,
        "FOLD" => FOLD,
        "ROW_WORDS" => table::ROW_WORDS,
        "SPAN_WORDS" => table::SPAN_WORDS,
        "PICK_WORDS" => table::PICK_WORDS,
        "PROCESSOR_WORDS" => table::PROCESSOR_WORDS,
        "PICKED" => table::PICKED as usize,
        "NO_TOKEN" => table::NO_TOKEN as usize,
        "LINK_WORDS" => train_table::LINK_WORDS,
        "FIRST_OF_KIND" => train_table::FIRST_OF_KIND as usize,
        "NO_ROW" => train_table::NO_ROW as usize,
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
pub struct Binding {
    pub name: String,
    pub index: u32,
    pub writes: bool,
}

impl Shader {
    /// The parts that were chosen, and all that they import.
    pub fn all_parts(&self) -> Vec<Part> {
        let (mut parts, mut next) = (self.parts.clone(), 0);
        while let Some(&Part { source, .. }) = parts.get(next) {
            for (name, _) in source.lines().filter_map(|line| line.strip_prefix("#import ")?.split_once(':')) {
                let new = PARTS.iter().find(|part| part.name == name && !parts.contains(part));
                parts.extend(new);
            }
            next += 1;
        }
        parts
    }

    /// The WGSL with its marked loops unrolled, and its bindings.
    pub fn assemble(&self) -> (String, Vec<Binding>) {
        let lines =
            self.all_parts().into_iter().flat_map(|part| part.source.lines()).filter(|line| !line.starts_with("#import "));
        let (directives, lines): (Vec<_>, Vec<_>) = lines.partition(|line| line.starts_with("enable "));
        let source = String::from_iter(directives.into_iter().chain(lines).map(|line| self.fill(line)));

        let loops = Loops::find(&source);
        let text = format!("{source}{}", loops.bounds());
        let module = naga::front::wgsl::parse_str(&text).unwrap_or_else(|error| panic!("{}", error.emit_to_string(&text)));
        let bindings = module.global_variables.iter().filter_map(|(_, variable)| {
            let writes = variable.space.access().contains(naga::StorageAccess::STORE);
            Some(Binding { name: variable.name.clone()?, index: variable.binding?.binding, writes })
        });
        (loops.unroll(&module), bindings.collect())
    }

    /// An `override` becomes a `const`, since only those can size an array in registers.
    fn fill(&self, line: &str) -> String {
        let Some((declaration, _)) = line.strip_prefix("override ").and_then(|rest| rest.split_once(';')) else {
            return format!("{line}\n");
        };
        let name = declaration.split(':').next().unwrap_or_default();
        let value = self.constants.get(name).cloned().or_else(|| layout_constant(name));
        format!("const {declaration} = {};\n", value.unwrap_or_else(|| panic!("no value for {name}")).0)
    }

    #[cfg(test)]
    pub fn source(&self) -> String {
        self.assemble().0
    }
}
