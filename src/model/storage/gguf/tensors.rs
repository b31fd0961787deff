//! GGUF's tensors as those of a model's layout.

use crate::{
    model::{Config, Param, Role, storage::fused},
    tensor::Tensor,
};
use anyhow::{Context, Result, bail, ensure};
use std::collections::BTreeMap;

/// Tensors that some converters store as one, with the rows of each part in turn.
const FUSED: [(&str, &[&str]); 4] = [
    ("attn_qkv_gate", &["attn_qkv", "attn_gate"]),
    ("attn_qkv", &["attn_q", "attn_k", "attn_v"]),
    ("ssm_beta_alpha", &["ssm_beta", "ssm_alpha"]),
    ("ffn_gate_up_exps", &["ffn_gate_exps", "ffn_up_exps"]),
];

/// The names that a tensor is stored under: two where the family fuses what GGUF keeps apart.
pub(super) fn names(param: &Param) -> impl Iterator<Item = String> {
    param.kind.split('+').map(|kind| name_as(param, kind))
}

/// The dimensions of a tensor of `param` with this many rows, outermost first.
pub(super) fn shape(param: &Param, rows: usize) -> Vec<usize> {
    match param.experts {
        _ if param.is_vector() => vec![param.cols],
        Some(count) if param.role == Role::Matrix => vec![count, rows / count, param.cols],
        _ => vec![rows, param.cols],
    }
}

fn name_as(param: &Param, kind: &str) -> String {
    let scope = param.layer.map(|index| format!("blk.{index}.")).unwrap_or_default();
    format!("{scope}{kind}{}", param.role.ending())
}

/// Fails unless `stored` holds exactly the model's tensors.
pub(super) fn read(config: &Config, mut stored: BTreeMap<String, Tensor>) -> Result<BTreeMap<String, Tensor>> {
    let (module, mut tensors) = (config.module(), BTreeMap::new());
    for layer in module.layout.chunk_by(|a, b| a.layer == b.layer) {
        FUSED.into_iter().try_for_each(|(kind, parts)| split(layer, kind, parts, &mut stored))?;
    }
    for param in module.layout {
        let count = names(&param).count();
        let parts = names(&param).map(|name| take(&mut stored, &name, param.rows / count, param.cols));
        let mut parts = parts.collect::<Result<Vec<_>>>()?;
        let tensor = if count == 1 { parts.remove(0) } else { Tensor::stack(parts) };
        tensors.insert(param.name, param.gguf_order.inverse().apply(&param.gguf_values.read(&tensor)?));
    }
    module.unused.iter().flat_map(names).for_each(|name| drop(stored.remove(&name)));
    if let Some(name) = stored.keys().next() {
        bail!("the tensor `{name}` has no place in this {} model", config.family.name());
    }
    Ok(tensors)
}

fn take(stored: &mut BTreeMap<String, Tensor>, name: &str, rows: usize, cols: usize) -> Result<Tensor> {
    let tensor = stored.remove(name).with_context(|| format!("the tensor `{name}` is missing"))?;
    ensure!((tensor.rows(), tensor.cols()) == (rows, cols), "`{name}` is {tensor:?}, but the keys make it {rows}×{cols}");
    Ok(tensor)
}

/// If the layer's matrices of the kinds in `parts` are stored as one of `kind`, puts them under their own names.
fn split(layer: &[Param], kind: &str, parts: &[&str], stored: &mut BTreeMap<String, Tensor>) -> Result<()> {
    let find = |kind: &&str| layer.iter().find(|param| param.kind == *kind && param.role == Role::Matrix);
    let Some(parts) = parts.iter().map(find).collect::<Option<Vec<_>>>() else { return Ok(()) };
    let (name, experts) = (name_as(parts[0], kind), parts[0].experts.unwrap_or(1));
    if stored.contains_key(&name) {
        let (whole, mut first) = (take(stored, &name, parts.iter().map(|part| part.rows).sum(), parts[0].cols)?, 0);
        for part in parts {
            let (name, end) = (name_as(part, part.kind), first + part.rows / experts);
            let tensor = fused::part(&whole, experts, first..end);
            ensure!(stored.insert(name.clone(), tensor).is_none(), "the tensor `{name}` is stored twice");
            first = end;
        }
    }
    Ok(())
}
