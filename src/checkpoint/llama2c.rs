//! llama2.c's version 0: seven sizes, then f32 weights. It has no magic number, so its length must prove it.

use super::{
    Checkpoint, Config, Family, Generation, HEAD, Layer, READABLE, Rotary, Scaling, Slot, TokenizerSource, config::head_size,
    file, json::MAX_SIZE,
};
use crate::{
    graph::{Heads, Pairing},
    tensor::{Bytes, DType, Tensor},
};
use anyhow::{Context, Result, ensure};
use std::{collections::BTreeMap, path::Path};

const HEADER: usize = 7 * size_of::<i32>();
const BOS: u32 = 1;
const EOS: u32 = 2;

/// The endings of the tensors' names, in the order stored. Each stands for all its layers.
const ORDER: [&str; 12] = [
    "embed_tokens.weight",
    "input_layernorm.weight",
    "q_proj.weight",
    "k_proj.weight",
    "v_proj.weight",
    "o_proj.weight",
    "post_attention_layernorm.weight",
    "gate_proj.weight",
    "down_proj.weight",
    "up_proj.weight",
    "model.norm.weight",
    HEAD,
];

pub(super) fn read(path: &Path, bytes: &Bytes) -> Result<Checkpoint> {
    let config = read_config(bytes).with_context(|| format!("not a model file; {READABLE}"))?;
    let mut slots = config.layout();
    slots.sort_by_key(|slot| ORDER.iter().position(|ending| slot.name.ends_with(ending)));

    // RoPE's cosines and sines lie before the head. They follow from the config.
    let rope_tables = DType::F32.row_bytes(config.context * config.layers[0].heads.size);
    let size = |slot: &Slot| DType::F32.row_bytes(slot.rows * slot.cols);
    let length = slots.iter().map(size).fold(HEADER + rope_tables, usize::saturating_add);
    ensure!(
        bytes.len() == length,
        "the file is truncated, or is no llama2.c checkpoint: it has {} bytes, and its header asks for {length}",
        bytes.len()
    );

    let (mut tensors, mut end) = (BTreeMap::new(), HEADER);
    for slot in slots {
        let start = if slot.name == HEAD { end + rope_tables } else { end };
        end = start + size(&slot);
        tensors.insert(slot.name, Tensor::new(slot.rows, slot.cols, DType::F32, bytes.slice(start..end))?);
    }
    // llama2.c names a tokenizer that it trained after its size.
    let beside = [format!("tok{}.bin", config.vocab), "tokenizer.bin".into()].map(|name| file::folder_of(path).join(name));
    Ok(Checkpoint {
        name: path.display().to_string(),
        format: "llama2.c version 0".into(),
        config,
        tensors,
        // Its stories are parted by BOS alone.
        generation: Generation { end_tokens: vec![BOS, EOS], start_token: Some(BOS), ..Generation::default() },
        tokenizer: beside.into_iter().find(|path| path.exists()).map(TokenizerSource::File),
    })
}

/// `None` unless the header could be that of a model.
fn read_config(bytes: &[u8]) -> Option<Config> {
    let mut header: [i32; 7] = bytemuck::pod_read_unaligned(bytes.get(..HEADER)?);
    let tied = header[5] > 0;
    header[5] = header[5].checked_abs()?;
    let sizes = header.map(|size| size as usize);
    let [width, ffn, layers, query, kv, vocab, context] = sizes;
    if !sizes.iter().all(|size| (1..=MAX_SIZE).contains(size)) {
        return None;
    }
    let heads = Heads { query, kv, size: head_size(width, query).ok()? };
    Some(Config {
        family: Family::Llama,
        vocab,
        context,
        width,
        layers: Layer { heads, ffn }.repeat(layers).ok()?,
        norm_eps: 1e-5,
        rotary: Some(Rotary { theta: 10_000.0, scaling: Scaling::None, pairing: Pairing::Interleaved }),
        tied,
    })
}
