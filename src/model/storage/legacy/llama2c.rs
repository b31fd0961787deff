//! llama2.c's checkpoints: seven sizes, then the weights. Versions 0 and 1 are f32, and version 2 is int8.

use crate::{
    format::{
        cursor::Cursor,
        file::{self, READABLE},
        int8,
        json::checked_size,
    },
    graph::{Heads, Pairing, Rope},
    model::{
        Checkpoint, Config, Param,
        architecture::{Layer, Rotary, Sizes, head_size},
        family::llama::Llama,
    },
    tensor::{Bytes, DType, Tensor},
    text::{Generation, TokenizerSource},
};
use anyhow::{Context, Result, bail, ensure};
use std::{collections::BTreeMap, io::Write, path::Path};

/// Starts versions 1 and 2. Version 0 has none, so its length must prove it.
pub const MAGIC: u32 = 0x616b_3432;
const HEADER: usize = 256;
const THETA: f32 = 10_000.0;
const NORM_EPS: f32 = 1e-5;

/// The kinds of tensor in the order that version 0 stores them. Each stands for all its layers.
const ORDER_V0: &str =
    "token_embd attn_norm attn_q attn_k attn_v attn_output ffn_norm ffn_gate ffn_down ffn_up output_norm output";
const ORDER: &str = "attn_norm ffn_norm output_norm token_embd attn_q attn_k attn_v attn_output ffn_gate ffn_down ffn_up output";

pub fn read(path: &Path, bytes: &Bytes) -> Result<Checkpoint> {
    let mut cursor = Cursor::new(bytes);
    let (version, config, group) = if bytes.starts_with(&MAGIC.to_le_bytes()) {
        let [_, version] = cursor.read::<[i32; 2]>()?;
        ensure!(
            matches!(version, 1 | 2),
            "version {version} of llama2.c's checkpoints is not supported; shadelm reads 0, 1 and 2"
        );
        let (sizes, tied, group) = (cursor.read()?, cursor.read::<u8>()? != 0, cursor.read::<i32>()?);
        cursor.at = HEADER;
        (version, read_config(sizes, tied)?, (version == 2).then(|| checked_size("group_size", group.into())).transpose()?)
    } else {
        // A negative vocabulary means a head of its own.
        let config = cursor.read().ok().and_then(|mut sizes: [i32; 7]| {
            let tied = sizes[5] > 0;
            sizes[5] = sizes[5].saturating_abs();
            read_config(sizes, tied).ok()
        });
        (0, config.with_context(|| format!("not a model file; {READABLE}"))?, None)
    };

    let mut tensors = BTreeMap::new();
    for param in config.layout_in(if version == 0 { ORDER_V0 } else { ORDER }) {
        let Param { rows, cols, .. } = param;
        let tensor = match group.filter(|_| param.is_matrix()) {
            Some(group) => {
                ensure!(config.width.is_multiple_of(group), "groups of {group} do not divide the width of {}", config.width);
                Tensor::int8(
                    rows,
                    cols,
                    group,
                    cursor.share(rows * cols)?,
                    cursor.share(rows * cols / group * size_of::<f32>())?,
                )?
            }
            None => cursor.tensor(rows, cols, DType::F32)?,
        };
        if version == 0 && param.kind == "output_norm" {
            // RoPE's cosines and sines, which follow from the config.
            cursor.tensor(config.context, settings(&config)?.rotary.head_size(), DType::F32)?;
        }
        tensors.insert(param.name, tensor);
    }
    cursor.finish()?;
    Ok(Checkpoint {
        name: path.display().to_string(),
        format: format!("llama2.c version {version}"),
        // llama2.c's training data separates stories with BOS alone, so BOS also ends a text.
        generation: Generation { end_tokens: vec![1, 2], start_token: Some(1), ..Generation::default() },
        tokenizer: TokenizerSource::beside_llama2c(path, config.vocab),
        config,
        tensors,
    })
}

fn read_config(sizes: [i32; 7], tied: bool) -> Result<Config> {
    let names = ["dim", "hidden_dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "seq_len"];
    let [width, ffn, layers, query, kv, vocab, context] = std::array::from_fn(|at| checked_size(names[at], sizes[at].into()));
    let (width, query) = (width?, query?);
    let heads = Heads { query, kv: kv?, size: head_size(width, query)? };
    let llama = Llama {
        layers: Layer { heads, ffn: ffn? }.repeat(layers?)?,
        norm_eps: NORM_EPS,
        rotary: Rotary::new(heads.size, THETA)?,
    };
    let mut config = Config::new(Sizes { vocab: vocab?, context: context?, width, tied }, llama);
    config.pairing = Pairing::Interleaved;
    Ok(config)
}

/// Fails unless the model is of the one family that the format holds.
pub fn settings(config: &Config) -> Result<&Llama> {
    config.downcast().with_context(|| format!("llama2.c's files hold llama models, not {}", config.family.name()))
}

/// Version 0, which `run.c` reads, or with int8 weights version 2, which `runq.c` reads.
pub fn write(model: &Checkpoint, weights: Option<DType>, out: &mut impl Write) -> Result<()> {
    let Sizes { vocab, context, width, tied } = model.config.sizes();
    let &Llama { ref layers, norm_eps, ref rotary } = settings(&model.config)?;
    let Layer { heads, ffn } = Layer::uniform(layers)?;
    let theta = rotary.plain_theta().context("llama2.c's files hold no RoPE scaling")?;
    ensure!(theta == THETA, "llama2.c's files imply a RoPE θ of {THETA}, not {theta}");
    ensure!(norm_eps == NORM_EPS, "llama2.c's files imply a norm ε of {NORM_EPS:e}, not {norm_eps:e}");
    ensure!(
        heads.query * heads.size == width,
        "llama2.c's files imply heads that fill the width, not a `head_dim` of {}",
        heads.size
    );
    let mut sizes = [width, ffn, layers.len(), heads.query, heads.kv, vocab, context].map(|size| size as i32);

    let group = match weights {
        // `runq.c` is wrong where a group spans rows.
        Some(DType::Q8) => Some(1 << (width | ffn | 64).trailing_zeros()),
        Some(DType::F32) => None,
        Some(other) => bail!("llama2.c's files hold f32 or q8 weights, not {other}"),
        None => stored_group(model),
    };
    if let Some(group) = group {
        let fields: [&[u8]; 5] = [
            &MAGIC.to_le_bytes(),
            &2i32.to_le_bytes(),
            bytemuck::cast_slice(&sizes),
            &[tied.into()],
            &(group as i32).to_le_bytes(),
        ];
        file::write_padded(out, &fields.concat(), HEADER)?;
    } else {
        sizes[5] *= if tied { 1 } else { -1 };
        out.write_all(bytemuck::cast_slice(&sizes))?;
    }

    let model = model.with_pairing(Pairing::Interleaved)?;
    for param in model.config.layout_in(if group.is_some() { ORDER } else { ORDER_V0 }) {
        let tensor = &model.tensors[&param.name];
        match group.filter(|_| param.is_matrix()) {
            Some(group) => int8::write_integers(out, tensor, group).and_then(|scales| Ok(out.write_all(&scales)?))?,
            None => file::write_tensor(out, &tensor.convert(DType::F32))?,
        }
        if group.is_none() && param.kind == "output_norm" {
            let rope = Rope { frequencies: rotary.frequencies().collect(), pairing: Pairing::Interleaved };
            for cos_or_sin in [0, 1] {
                let mut turns = (0..context).flat_map(|position| rope.cos_sin(position));
                turns.try_for_each(|turn| out.write_all(&turn[cos_or_sin].to_le_bytes()))?;
            }
        }
    }
    Ok(())
}

/// The size of group that every matrix is stored in, if there is one.
fn stored_group(model: &Checkpoint) -> Option<usize> {
    let mut groups = model.params().filter(|(param, _)| param.is_matrix()).map(|(_, tensor)| Some(tensor.int8_parts()?.0));
    groups.next()?.filter(|&first| groups.all(|group| group == Some(first)))
}
