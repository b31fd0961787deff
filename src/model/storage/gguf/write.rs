//! Writes a file that llama.cpp loads.

use super::{
    read::{ALL_ENDS, END_KEYS, SAMPLING, SUPPRESSED},
    tensors::{names, shape},
};
use crate::{
    format::gguf::Writer,
    graph::Sampling,
    model::{Calibration, Checkpoint, Config, architecture::GgufWriter, mix::Mix},
    tensor::DType,
    text::{Generation, tokenizer_files},
};
use anyhow::Result;
use std::io::Write;

pub fn write(
    model: &Checkpoint,
    weights: Option<DType>,
    calibrate: Option<impl FnOnce(&Checkpoint) -> Result<Calibration>>,
    out: &mut impl Write,
) -> Result<()> {
    let model = model.in_gguf_order()?;
    let mut writer = Writer::default();
    write_config(&model.config, &mut writer)?;
    let lexicon = model.tokenizer.as_ref().map(|source| source.lexicon()).transpose()?;
    tokenizer_files::gguf::write(lexicon.as_ref(), model.config.vocab, &mut writer);
    let (bos, eos) = lexicon.map_or((None, None), |lexicon| (lexicon.bos, lexicon.eos));
    // A model may lack the tokenizer's last tokens.
    let [bos, eos] = [bos, eos].map(|id| id.filter(|&id| (id as usize) < model.config.vocab));
    write_generation(&model.generation, bos, eos, &mut writer);

    let calibration = calibrate.map(|calibrate| calibrate(&model)).transpose()?.unwrap_or_default();
    let mix = weights.map(|weights| Mix::new(weights, &model.config.layout()));
    writer.file_type = weights.filter(|&weights| Mix::is_named_by(weights));
    for (param, tensor) in model.params() {
        let tensor = param.gguf_values.write(&param.gguf_order.apply(tensor))?;
        let rows = param.rows / names(&param).count();
        for (name, index) in names(&param).zip(0..) {
            let part = tensor.part(index * rows..(index + 1) * rows);
            let chosen = mix.as_ref().map_or(part.dtype(), |mix| mix.dtype(&param, &part));
            let wanted = if param.is_matrix() { chosen } else { DType::F32 };
            // A block may not span rows, and a row may not be padded.
            let dtype = if wanted == DType::Fp8 || param.cols.is_multiple_of(wanted.block()) { wanted } else { DType::F16 };
            let feedback = calibration.get(&param.name).filter(|_| param.gguf_order.columns.is_none());
            writer.shaped_tensor(name, &part.convert_with(dtype, feedback.cloned()), shape(&param, rows));
        }
    }
    writer.finish(out)
}

fn write_config(config: &Config, writer: &mut Writer) -> Result<()> {
    writer.key("general.architecture", config.family.gguf_architecture);
    let mut gguf = GgufWriter { family: config.family, writer };
    gguf.size("vocab_size", config.vocab);
    gguf.size("context_length", config.context);
    gguf.size("embedding_length", config.width);
    config.architecture.to_gguf(&mut gguf)
}

/// The tokenizer's own `bos` and `eos` come first, as they are what a chat template writes.
fn write_generation(generation: &Generation, bos: Option<u32>, eos: Option<u32>, writer: &mut Writer) {
    if let Some(id) = bos.or(generation.start_token) {
        writer.key(tokenizer_files::gguf::BOS, id);
    }
    let ends: Vec<_> = eos.into_iter().chain(generation.end_tokens.iter().copied().filter(|&id| Some(id) != eos)).collect();
    END_KEYS.iter().zip(&ends).for_each(|(key, &id)| writer.key(key, id));
    if !generation.end_tokens.is_empty() && (ends != generation.end_tokens || ends.len() > END_KEYS.len()) {
        writer.key(ALL_ENDS, generation.end_tokens.clone());
    }
    let [temp, top_p, min_p, top_k, repeat, presence, frequency, stop] =
        SAMPLING.map(|(key, _)| format!("general.sampling.{key}"));
    let sampling = generation.sampling;
    if sampling != Sampling::default() {
        let reals =
            [(temp, sampling.temperature), (top_p, sampling.top_p), (min_p, sampling.min_p), (repeat, sampling.repeat_penalty)];
        reals.into_iter().for_each(|(key, value)| writer.key(&key, value));
        writer.key(&top_k, sampling.top_k.cast_signed());
    }
    let penalties = [(presence, generation.presence_penalty), (frequency, generation.frequency_penalty)];
    penalties.into_iter().filter(|(_, value)| *value != 0.0).for_each(|(key, value)| writer.key(&key, value));
    if !generation.suppress_tokens.is_empty() {
        writer.key(SUPPRESSED, Vec::from_iter(generation.suppress_tokens.iter().map(|id| id.cast_signed())));
    }
    if !generation.stop.is_empty() {
        writer.key(&stop, Vec::from_iter(generation.stop.iter().map(String::as_str)));
    }
}
