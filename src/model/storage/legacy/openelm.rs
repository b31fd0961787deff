//! The OpenELM int8 file: a header, then a record for each kind of tensor that holds all its layers.

use crate::{
    format::{
        cursor::Cursor,
        file, int8,
        json::{checked_size, real},
    },
    graph::Heads,
    model::{
        Checkpoint, Config, Param, Role,
        architecture::{Layer, Sizes},
        family::openelm::{self, OpenElm},
    },
    tensor::{Bytes, DType, Tensor},
    text::{Generation, TokenizerSource, tokenizer_files::TOKENIZER},
};
use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};
use std::{array::from_fn, collections::BTreeMap, io::Write, path::Path};

pub const MAGIC: u32 = 20_240_426;
const MAX_LAYERS: usize = 16;
const ORDER: &str =
    "token_embd attn_norm attn_qkv attn_q_norm attn_k_norm attn_output ffn_norm ffn_gate+ffn_up ffn_down output_norm";

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    magic: u32,
    ffn_dim_divisor: i32,
    ffn_multipliers: [f32; MAX_LAYERS],
    head_dim: i32,
    max_context_length: i32,
    model_dim: i32,
    num_gqa_groups: i32,
    num_kv_heads: [i32; MAX_LAYERS],
    num_query_heads: [i32; MAX_LAYERS],
    num_transformer_layers: i32,
    qkv_multipliers: [f32; 2],
    rope_freq_constant: i32,
    rope_max_length: i32,
    vocab_size: i32,
    largest_qkv: i32,
    largest_ffn: i32,
}

pub fn read(path: &Path, bytes: &Bytes) -> Result<Checkpoint> {
    // The widths of the feed-forward networks are not stored, and writers differ in how they round them.
    let attempt = |ffn| {
        let mut cursor = Cursor::new(bytes);
        let config = cursor.read::<Header>()?.config(ffn)?;
        read_tensors(&config, cursor).map(|tensors| (config, tensors))
    };
    let (config, tensors) = attempt(openelm::ffn).or_else(|error| attempt(openelm::round_ffn).or(Err(error)))?;
    Ok(Checkpoint {
        name: path.display().to_string(),
        format: "OpenELM int8".into(),
        generation: Generation { end_tokens: vec![2], start_token: Some(1), ..Generation::default() },
        tokenizer: TokenizerSource::beside_llama2c(path, config.vocab).or_else(|| TokenizerSource::beside(path, &[TOKENIZER])),
        config,
        tensors,
    })
}

impl Header {
    fn config(&self, ffn: fn(f64, usize) -> usize) -> Result<Config> {
        let size = |name, value: i32| checked_size(name, value.into());
        let (width, count) = (size("model_dim", self.model_dim)?, size("num_transformer_layers", self.num_transformer_layers)?);
        ensure!(count <= MAX_LAYERS, "{count} layers are more than the {MAX_LAYERS} that the header holds");
        let layer = |index: usize| {
            let (query, kv) =
                (size("num_query_heads", self.num_query_heads[index])?, size("num_kv_heads", self.num_kv_heads[index])?);
            let ffn = ffn(real(self.ffn_multipliers[index]) * width as f64, size("ffn_dim_divisor", self.ffn_dim_divisor)?);
            Layer { heads: Heads { query, kv, size: size("head_dim", self.head_dim)? }, ffn }.checked()
        };
        ensure!(self.rope_freq_constant > 0, "`rope_freq_constant` is {}, but must be above 0", self.rope_freq_constant);
        let (vocab, context) = (size("vocab_size", self.vocab_size)?, size("max_context_length", self.max_context_length)?);
        let model = OpenElm::new((0..count).map(layer).collect::<Result<_>>()?, self.rope_freq_constant as f32)?;
        Ok(Config::new(Sizes { vocab, context, width, tied: true }, model))
    }

    fn of(config: &Config, model: &OpenElm) -> Result<Self> {
        let (divisor, multipliers, theta) = model.stored_settings(config.width)?;
        let (layers, first) = (&model.0.layers, model.0.layers[0].heads);
        ensure!(layers.len() <= MAX_LAYERS, "the OpenELM file holds {MAX_LAYERS} layers at most, not {}", layers.len());
        ensure!(config.tied, "the OpenELM file implies a tied head");
        let each = |field: fn(&Layer) -> usize| from_fn(|index| layers.get(index).map_or(0, field) as i32);
        let largest = |field| each(field).into_iter().fold(0, i32::max);
        Ok(Self {
            magic: MAGIC,
            ffn_dim_divisor: divisor as i32,
            ffn_multipliers: from_fn(|index| multipliers.get(index).map_or(0.0, |&multiplier| multiplier as f32)),
            head_dim: first.size as i32,
            max_context_length: config.context as i32,
            model_dim: config.width as i32,
            num_gqa_groups: first.group() as i32,
            num_kv_heads: each(|layer| layer.heads.kv),
            num_query_heads: each(|layer| layer.heads.query),
            num_transformer_layers: layers.len() as i32,
            qkv_multipliers: model.qkv_multipliers(config.width),
            rope_freq_constant: theta,
            rope_max_length: 2 * config.context as i32,
            vocab_size: config.vocab as i32,
            largest_qkv: largest(|layer| layer.qkv_widths().iter().sum()),
            largest_ffn: largest(|layer| layer.ffn),
        })
    }
}

/// The counts that start a record: of its weights, and for int8 of its scales, of which each row has one.
fn counts(record: &[Param]) -> Vec<usize> {
    let weights = record.iter().map(|param| param.rows * param.cols).sum();
    let scales = (record[0].role == Role::Matrix).then(|| record.iter().map(|param| param.rows).sum());
    [weights].into_iter().chain(scales).collect()
}

fn read_tensors(config: &Config, mut cursor: Cursor) -> Result<BTreeMap<String, Tensor>> {
    let mut tensors = BTreeMap::new();
    for record in config.layout_in(ORDER).chunk_by(|a, b| a.kind == b.kind) {
        for expected in counts(record) {
            let (found, name) = (cursor.read::<u32>()?, &record[0].name);
            ensure!(
                found as usize == expected,
                "the record of `{name}` counts {found} values, and the header makes it {expected}"
            );
        }
        if record[0].role == Role::Matrix {
            let integers: Vec<_> = record.iter().map(|param| cursor.share(param.rows * param.cols)).collect::<Result<_>>()?;
            for (param, integers) in record.iter().zip(integers) {
                let scales = cursor.share(param.rows * size_of::<f32>())?;
                tensors.insert(param.name.clone(), Tensor::int8(param.rows, param.cols, param.cols, integers, scales)?);
            }
        } else {
            for param in record {
                tensors.insert(param.name.clone(), cursor.tensor(param.rows, param.cols, DType::F32)?);
            }
        }
    }
    cursor.finish().map(|()| tensors)
}

/// Fails unless the model is of the one family that the format holds.
pub fn settings(config: &Config) -> Result<&OpenElm> {
    config.downcast().with_context(|| format!("the OpenELM file holds openelm models, not {}", config.family.name()))
}

pub fn write(model: &Checkpoint, weights: Option<DType>, out: &mut impl Write) -> Result<()> {
    let settings = settings(&model.config)?;
    let dtype = weights.unwrap_or(DType::Q8);
    ensure!(dtype == DType::Q8, "the OpenELM file holds q8 weights, not {dtype}");
    out.write_all(bytemuck::bytes_of(&Header::of(&model.config, settings)?))?;
    for record in model.config.layout_in(ORDER).chunk_by(|a, b| a.kind == b.kind) {
        for count in counts(record) {
            out.write_all(&i32::try_from(count).context("the model is too large for the OpenELM file")?.to_le_bytes())?;
        }
        let mut scales = Vec::new();
        for param in record {
            match param.role {
                Role::Matrix => scales.extend(int8::write_integers(out, &model.tensors[&param.name], param.cols)?),
                _ => file::write_tensor(out, &model.tensors[&param.name].convert(DType::F32))?,
            }
        }
        out.write_all(&scales)?;
    }
    Ok(())
}
