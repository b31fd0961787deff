//! llm.c's GPT-2 checkpoints. Version 1 is f32; 3 also pads the vocabulary; 5 is 3 in bf16.

use crate::{
    format::{cursor::Cursor, file, json::checked_size},
    model::{Checkpoint, Config, architecture::Sizes, family::gpt2::Gpt2},
    tensor::{Bytes, DType, Tensor},
    text::{
        Generation, TokenizerSource,
        tokenizer_files::{self, TOKENIZER, llmc::HEADER},
    },
};
use anyhow::{Context, Result, bail, ensure};
use std::{collections::BTreeMap, io::Write, path::Path};

pub const MAGIC: u32 = 20_240_326;

/// Each kind stands for the weights of all its layers, then their biases.
const ORDER: &str = "token_embd position_embd attn_norm attn_qkv attn_output ffn_norm ffn_up ffn_down output_norm";

/// What a file that llm.c leaves beside its checkpoints is, and what to do with it.
pub fn other_file(magic: u32) -> Option<&'static str> {
    Some(match magic {
        tokenizer_files::llmc::MAGIC => "llm.c's tokenizer, which belongs in `Options::tokenizer`",
        20_240_520 | 20_240_801 => "a token shard, which belongs in `Job::data`",
        20_240_327 => "llm.c's debug state; name the checkpoint beside it",
        20_240_527 => "llm.c's optimizer state, which shadelm does not read; name the model_*.bin beside it",
        _ => return None,
    })
}

pub fn read(path: &Path, bytes: &Bytes) -> Result<Checkpoint> {
    let mut cursor = Cursor::new(bytes);
    let [_, version, context, vocab, layers, heads, width, padded] = cursor.read::<[i32; 8]>()?.map(i64::from);
    let (dtype, padded) = match version {
        1 => (DType::F32, vocab),
        3 => (DType::F32, padded),
        5 => (DType::Bf16, padded),
        _ => bail!("version {version} of llm.c's checkpoints is not supported; shadelm reads 1, 3 and 5"),
    };
    let (vocab, padded) = (checked_size("vocab_size", vocab)?, checked_size("padded_vocab_size", padded)?);
    ensure!(padded >= vocab, "a vocabulary of {vocab} cannot be padded to {padded}");
    let (width, heads) = (checked_size("channels", width)?, checked_size("num_heads", heads)?);
    let sizes = Sizes { vocab, context: checked_size("max_seq_len", context)?, width, tied: true };
    let config = Config::new(sizes, Gpt2::new(width, heads, None, checked_size("num_layers", layers)?)?);

    cursor.at = HEADER;
    let mut tensors = BTreeMap::new();
    for param in config.layout_in(ORDER) {
        let rows = if param.kind == "token_embd" { padded } else { param.rows };
        tensors.insert(param.name, cursor.tensor(rows, param.cols, dtype)?.slice(0..param.rows));
    }
    cursor.finish()?;
    let tokenizer = TokenizerSource::beside(path, &[tokenizer_files::llmc::NAME, TOKENIZER]);
    let generation = Generation::gpt2(vocab, tokenizer.as_ref());
    Ok(Checkpoint {
        name: path.display().to_string(),
        format: format!("llm.c version {version}"),
        config,
        tensors,
        generation,
        tokenizer,
    })
}

/// Fails unless the model is of the one family that the format holds.
pub fn settings(config: &Config) -> Result<&Gpt2> {
    config.downcast().with_context(|| format!("llm.c's files hold gpt2 models, not {}", config.family.name()))
}

/// Version 3, or with bf16 weights version 5.
pub fn write(model: &Checkpoint, weights: Option<DType>, out: &mut impl Write) -> Result<()> {
    let (Sizes { vocab, context, width, tied }, gpt2) = (model.config.sizes(), settings(&model.config)?);
    let (layers, heads) = (&gpt2.layers, gpt2.layers[0].heads);
    ensure!(
        tied && *gpt2 == Gpt2::new(width, heads.query, None, layers.len())?,
        "llm.c's files imply a tied head, a norm ε of 1e-5, and feed-forward networks of four times the width"
    );
    let all_bf16 = model.tensors.values().all(|tensor| tensor.dtype() == DType::Bf16);
    let dtype = weights.unwrap_or(if all_bf16 { DType::Bf16 } else { DType::F32 });
    let version = match dtype {
        DType::F32 => 3,
        DType::Bf16 => 5,
        other => bail!("llm.c's files hold f32 or bf16 weights, not {other}"),
    };
    let padded = vocab.next_multiple_of(128);
    let header = [MAGIC as usize, version, context, vocab, layers.len(), heads.query, width, padded].map(|field| field as u32);
    file::write_padded(out, bytemuck::cast_slice(&header), HEADER)?;
    for param in model.config.layout_in(ORDER) {
        file::write_tensor(out, &model.tensors[&param.name].convert(dtype))?;
        if param.kind == "token_embd" {
            file::write_tensor(out, &Tensor::constant(padded - vocab, width, 0.0).convert(dtype))?;
        }
    }
    Ok(())
}
