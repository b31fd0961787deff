//! A model that has not been trained yet.

use super::{Checkpoint, Config, Role, shape};
use crate::{
    format::{file, huggingface::CONFIG, json::Json},
    graph::Pairing,
    tensor::Tensor,
    text::{Generation, TokenizerSource},
};
use anyhow::{Context, Result};
use std::path::Path;

const DEVIATION: f32 = 0.02;
/// The matrices whose results are added to the residual stream.
const BRANCH_OUTPUTS: [&str; 6] = ["attn_output", "ffn_down", "ffn_down_exps", "ffn_down_shexp", "shortconv.out_proj", "ssm_out"];

impl Checkpoint {
    /// An f32 model to train from scratch, in a named shape or as a `config.json` (or its folder) describes it.
    ///
    /// Matrices are normal with a deviation of 0.02, or of the config's `initializer_range`. Those that add to the residual
    /// stream are scaled by 1/√(2·layers). Gains are 1 and biases 0. The tokenizer is the one beside the `config.json`, else
    /// the byte tokenizer if the vocabulary has room for it.
    pub fn initial(shape_or_config_json: &str, seed: u64) -> Result<Self> {
        Self::initial_with(shape_or_config_json, seed, Ok)
    }

    /// As [`Self::initial`], with the config that `change` makes of the named one.
    pub(crate) fn initial_with(
        shape_or_config_json: &str,
        seed: u64,
        change: impl FnOnce(Config) -> Result<Config>,
    ) -> Result<Self> {
        let (name, path) = (shape_or_config_json, Path::new(shape_or_config_json));
        let path = if path.is_dir() { path.join(CONFIG) } else { path.into() };
        let (config, generation, deviation, tokenizer) = if path.exists() {
            let json = Json::read(&path)?;
            let mut generation = Generation::default();
            let read =
                generation.read_tokens(&json).and_then(|()| Ok((Config::from_json(&json)?, json.positive("initializer_range")?)));
            let (config, deviation) = read.with_context(|| path.display().to_string())?;
            (config, generation, deviation, TokenizerSource::in_folder(file::folder_of(&path)))
        } else {
            let shape = shape::open(name.trim_start_matches("shape:")).with_context(|| format!("there is no file {name}"))?;
            (shape.config, Generation::default(), None, None)
        };
        let mut config = change(config)?;
        // A saved model then has its rows where they were trained.
        config.pairing = Pairing::HalfSplit;

        let (deviation, mut seeds) = (deviation.unwrap_or(DEVIATION), fastrand::Rng::with_seed(seed));
        let module = config.module();
        let residual = deviation / (2.0 * module.layer_count() as f32).sqrt();
        let tensors = module.layout.into_iter().map(|param| {
            let (rows, cols) = (param.rows, param.cols);
            let tensor = match param.role {
                Role::Gain => Tensor::constant(rows, cols, param.unit_gain()),
                Role::Bias => Tensor::constant(rows, cols, 0.0),
                Role::Vector => Tensor::random(rows, cols, param.initial, seeds.u64(..)),
                _ if BRANCH_OUTPUTS.contains(&param.kind) => Tensor::normal(rows, cols, residual, seeds.u64(..)),
                _ => Tensor::normal(rows, cols, deviation, seeds.u64(..)),
            };
            (param.name, tensor)
        });
        let tokenizer = tokenizer.or((config.vocab >= 256).then_some(TokenizerSource::Bytes));
        Ok(Self { name: name.into(), format: "new weights".into(), tensors: tensors.collect(), config, generation, tokenizer })
    }
}
