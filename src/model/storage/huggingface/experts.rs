//! Experts in a folder. Memory has three matrices a layer, and folders have one of the [`ExpertLayout`]s.

use super::entries::{Entries, Output};
use crate::{
    model::{Param, Role, architecture::ExpertLayout, storage::fused},
    tensor::Tensor,
};
use anyhow::{Context, Result};
use std::collections::BTreeMap;

/// Where a folder has the experts of one [`Param`].
struct Place<'a> {
    param: &'a Param,
    count: usize,
    /// The name of the module that holds the experts.
    module: &'a str,
    /// `gate_proj`, `up_proj` or `down_proj`, with `_bias` after it for a bias.
    matrix: &'a str,
}

impl<'a> Place<'a> {
    fn new(param: &'a Param, count: usize) -> Self {
        let (module, matrix) = param.name.rsplit_once('.').unwrap_or_default();
        Self { param, count, module, matrix }
    }

    fn name_of_expert(&self, expert: usize) -> String {
        format!("{}.{expert}.{}.weight", self.module, self.matrix)
    }

    /// For the gate, the name that it shares with the up matrix, and the name of that.
    fn fused_names(&self) -> Option<[String; 2]> {
        let ending = self.matrix.strip_prefix("gate_")?;
        Some(["gate_up", "up"].map(|start| format!("{}.{start}_{ending}", self.module)))
    }

    /// The shape of `parts` such tensors that are stored as one.
    fn shape(&self, parts: usize) -> Vec<usize> {
        let Param { rows, cols, role, .. } = *self.param;
        if role == Role::Bias { vec![rows, parts * cols] } else { vec![self.count, parts * rows / self.count, cols] }
    }

    fn is_transposed(&self, layout: ExpertLayout) -> bool {
        layout == ExpertLayout::Interleaved && self.param.role == Role::Matrix
    }
}

/// Moves the experts of `param` from `entries` to `tensors`. The gate brings the up matrix along if the two are fused.
pub fn read(
    param: &Param,
    count: usize,
    layout: ExpertLayout,
    entries: &mut Entries,
    tensors: &mut BTreeMap<String, Tensor>,
) -> Result<()> {
    let place = Place::new(param, count);
    // Quantized copies of a model may store each expert apart where the original stacks them, and the other way round.
    if entries.has(&place.name_of_expert(0)) {
        let experts = (0..count)
            .map(|expert| place.name_of_expert(expert))
            .map(|name| entries.take(&name, &place.shape(1)[1..], false)?.with_context(|| entries.missing(&name)));
        tensors.insert(param.name.clone(), Tensor::stack(experts.collect::<Result<_>>()?));
    } else if let Some([fused, up_name]) = place.fused_names() {
        let Some(both) = entries.take(&fused, &place.shape(2), place.is_transposed(layout))? else { return Ok(()) };
        let [gate, up] = if param.role == Role::Bias {
            let values = both.to_f32();
            let part = |first| Tensor::from_f32(param.cols, &Vec::from_iter(values[first..].iter().step_by(2).copied()));
            [part(0)?, part(1)?]
        } else {
            let size = param.rows / count;
            let order = Vec::from_iter((0..2 * size).map(|row| row % size * 2 + row / size));
            let both = if layout == ExpertLayout::Interleaved { reorder_each(&both, &order) } else { both };
            [0, size].map(|first| fused::part(&both, count, first..first + size))
        };
        tensors.extend([(param.name.clone(), gate), (up_name, up)]);
    } else if let Some(tensor) = entries.take(&param.name, &place.shape(1), place.is_transposed(layout))? {
        tensors.insert(param.name.clone(), tensor);
    }
    Ok(())
}

/// The tensors that a folder has for `param`. Those of a fused up matrix come with the gate.
pub fn outputs(param: &Param, count: usize, layout: ExpertLayout, tensors: &BTreeMap<String, Tensor>) -> Result<Vec<Output>> {
    let (place, tensor, size) = (Place::new(param, count), &tensors[&param.name], param.rows / count);
    let of_expert = |tensor: &Tensor, expert: usize| tensor.part(expert * size..(expert + 1) * size);
    let output = |name, shape, tensor| Output { name, shape, tensor, transposed: place.is_transposed(layout) };
    if layout == ExpertLayout::Separate {
        let each = |expert| output(place.name_of_expert(expert), place.shape(1)[1..].into(), of_expert(tensor, expert));
        return Ok((0..count).map(each).collect());
    }
    if place.matrix.starts_with("up_") {
        return Ok(Vec::new());
    }
    let Some([fused, up]) = place.fused_names() else {
        return Ok(vec![output(param.name.clone(), place.shape(1), tensor.clone())]);
    };
    let both = if param.role == Role::Bias {
        let values = tensor.to_f32().into_iter().zip(tensors[&up].to_f32()).flat_map(<[f32; 2]>::from);
        Tensor::from_f32(2 * param.cols, &Vec::from_iter(values))?
    } else {
        let parts = (0..count).flat_map(|expert| [tensor, &tensors[&up]].map(|part| of_expert(part, expert)));
        let (both, order) = (Tensor::stack(parts.collect()), Vec::from_iter((0..2 * size).map(|row| row / 2 + row % 2 * size)));
        if layout == ExpertLayout::Interleaved { reorder_each(&both, &order) } else { both }
    };
    Ok(vec![output(fused, place.shape(2), both)])
}

/// Reorders the rows of each expert. Each is a tensor of its own, so that reading one releases only its pages.
fn reorder_each(experts: &Tensor, order: &[usize]) -> Tensor {
    let each =
        (0..experts.rows()).step_by(order.len()).map(|first| experts.part(first..first + order.len()).reorder(order.into()));
    Tensor::stack(each.collect())
}
