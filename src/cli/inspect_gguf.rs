//! What `inspect` says of a GGUF file that is no model it can open: its keys and tensors, as they are stored.

use super::{
    console::{printable, say},
    hints::with_flags,
};
use crate::format::{
    cursor::Truncated,
    file,
    gguf::{self, Listed},
    gguf_split,
    json::Json,
};
use anyhow::{Error, Result};
use bytesize::ByteSize;
use serde_json::{Value, json};
use std::{collections::BTreeMap, path::Path};

/// The longest list, and text, that is printed whole.
const MAX_LIST: usize = 16;
const MAX_TEXT: usize = 100;

/// Fails with the `refusal` unless the file is GGUF and whole.
pub fn list(path: &Path, refusal: Error, with_tensors: bool, as_json: bool) -> Result<()> {
    let Some((keys, tensors)) = read(path).filter(|_| !refusal.is::<Truncated>()) else { return Err(refusal) };
    let mut types = BTreeMap::<_, u64>::new();
    tensors.iter().for_each(|tensor| *types.entry(&tensor.dtype).or_default() += tensor.bytes as u64);
    let weights = |tensor: &Listed| tensor.shape.iter().copied().fold(1, usize::saturating_mul);
    let (parameters, bytes) = (tensors.iter().map(weights).fold(0, usize::saturating_add), types.values().sum::<u64>());
    let (refusal, family) = (with_flags(refusal), keys.get::<String>("general.architecture").ok().flatten());
    let keys = Json(keys.0.into_iter().map(|(key, value)| (key, shortened(value))).collect());
    let tensors = if with_tensors { &tensors[..] } else { &[] };
    if as_json {
        say(json!({"format": "GGUF", "family": family, "parameters": parameters, "types": types, "weight_bytes": bytes,
            "cannot_run": refusal, "keys": keys}))?;
        return tensors.iter().try_for_each(|tensor| say(serde_json::to_string(tensor)?));
    }
    let types = Vec::from_iter(types.iter().map(|(name, bytes)| format!("{name} {}", ByteSize(*bytes)))).join(", ");
    let (family, bytes) = (family.unwrap_or("none".into()), ByteSize(bytes));
    say(printable(&format!(
        "format      GGUF\nfamily      {family}\nparameters  {parameters}\nweights     {bytes} ({types})\ncannot run  {refusal}\n"
    )))?;
    keys.0.iter().try_for_each(|(key, value)| say(printable(&format!("{key} = {value}"))))?;
    let wide = tensors.iter().map(|tensor| tensor.name.len()).fold(0, usize::max);
    tensors.iter().try_for_each(|Listed { name, shape, dtype, .. }| {
        say(format_args!("{name:wide$} {:>17} {dtype}", Vec::from_iter(shape.iter().map(usize::to_string)).join("×")))
    })
}

fn read(path: &Path) -> Option<(Json, Vec<Listed>)> {
    let bytes = file::map(path).ok().filter(|bytes| file::magic(bytes) == Some(gguf::MAGIC))?;
    let parts = gguf_split::parts(path, &bytes).unwrap_or(vec![(path.into(), bytes)]);
    let (keys, tensors): (Vec<_>, Vec<_>) = parts.iter().map(|(_, bytes)| gguf::list(bytes).ok()).collect::<Option<_>>()?;
    Some((keys.into_iter().next()?, tensors.into_iter().flatten().collect()))
}

/// A vocabulary or a chat template would fill the screen.
fn shortened(value: Value) -> Value {
    match value {
        Value::Array(list) if list.len() > MAX_LIST => format!("[{} values]", list.len()).into(),
        Value::String(text) if text.len() > MAX_TEXT => format!("{}…", &text[..text.floor_char_boundary(MAX_TEXT)]).into(),
        _ => value,
    }
}
