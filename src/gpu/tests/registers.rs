//! Rules that lavapipe cannot show to be broken, checked on naga's IR of every assembled shader.

use super::translation::{parse, shaders};
use crate::gpu::shader::{Part, Shader};
use naga::{AddressSpace, Expression, Function, Handle, Module, TypeInner, valid::FunctionInfo};
use rayon::prelude::*;

/// The functions that index an array or matrix in registers at run time, or that so index a vector through a pointer.
///
/// The first moves the array to memory. FXC refuses a store of the second kind.
fn run_time_indexing(source: &str) -> Vec<String> {
    let (module, info) = parse(source);
    let functions = module.functions.iter().map(|(handle, function)| (function, &info[handle]));
    let entries = module.entry_points.iter().enumerate().map(|(index, entry)| (&entry.function, info.get_entry_point(index)));
    let offends = |function: &Function, info: &FunctionInfo| {
        function.expressions.iter().any(|(_, expression)| match *expression {
            Expression::Access { base, index } => {
                !matches!(function.expressions[index], Expression::Literal(_) | Expression::Constant(_))
                    && is_in_registers(&module, info, base)
            }
            _ => false,
        })
    };
    functions
        .chain(entries)
        .filter(|(function, info)| offends(function, info))
        .filter_map(|(found, _)| found.name.clone())
        .collect()
}

fn is_in_registers(module: &Module, info: &FunctionInfo, base: Handle<Expression>) -> bool {
    match info[base].ty.inner_with(&module.types) {
        TypeInner::Array { .. } | TypeInner::Matrix { .. } => true,
        pointer => matches!(pointer.pointer_space(), Some(AddressSpace::Function | AddressSpace::Private)),
    }
}

/// The bytes of each workgroup variable.
pub fn workgroup_variables(source: &str) -> Vec<(String, u32)> {
    let (module, _) = parse(source);
    let shared = module.global_variables.iter().filter(|(_, variable)| variable.space == AddressSpace::WorkGroup);
    shared.map(|(_, found)| (found.name.clone().unwrap(), module.types[found.ty].inner.size(module.to_ctx()))).collect()
}

#[test]
fn no_array_in_registers_is_indexed_at_run_time() {
    shaders().par_iter().for_each(|shader| {
        let parts = Vec::from_iter(shader.parts.iter().map(|part| part.name));
        assert_eq!(run_time_indexing(&shader.source()), [""; 0], "{parts:?}");
    });
}

#[test]
fn run_time_indexing_is_found_until_the_loop_is_unrolled() {
    let source = "enable f16;\nenable wgpu_cooperative_matrix;
        @group(0) @binding(0) var<storage, read_write> y: array<f32>;
        @compute @workgroup_size(32) fn main() {
            var sums: array<coop_mat16x16<f32, C>, 2>;
            /* unroll */ for (var i = 0u; i < 2u; i++) { let sum = sums[i]; let stride = 16u; coopStoreT(sum, &y[0], stride); }
        }";
    assert_eq!(run_time_indexing(source), ["main"]);
    assert_eq!(run_time_indexing(&Shader { parts: vec![Part { name: "test", source }], ..Shader::default() }.source()), [""; 0]);
}

/// NVIDIA's driver packs workgroup variables, and a matrix that is loaded from a misaligned array is NaN.
#[test]
fn every_workgroup_variable_is_a_multiple_of_16_bytes() {
    shaders().par_iter().for_each(|shader| {
        for (name, bytes) in workgroup_variables(&shader.source()) {
            assert_eq!(bytes % 16, 0, "`{name}` in {:?}", Vec::from_iter(shader.parts.iter().map(|part| part.name)));
        }
    });
}
