//! `shadelm convert`

use super::{
    console::{note, progress_bar, say},
    flags::{ModelFlags, without_device},
    hints::note_with_flags,
};
use crate::{
    DType, Device, Model,
    calibrate::WINDOW,
    data::{Dataset, Reader, RecordSettings},
    model::{Checkpoint, Conversion, Converted, Format},
};
use anyhow::Result;
use bytesize::ByteSize;
use serde_json::json;
use std::path::{Path, PathBuf};

/// About the most tokens of `--data` that run.
const CALIBRATION_TOKENS: usize = 128 * WINDOW;

#[derive(clap::Args)]
#[command(mut_args = for_writing)]
pub struct Convert {
    #[command(flatten)]
    flags: ModelFlags,
    /// The file or folder to write
    out: PathBuf,
    /// What to write [default: gguf for .gguf, the family's own file for .bin, else hf]
    #[arg(long, value_enum, ignore_case = true, help_heading = "Output")]
    format: Option<Format>,
    /// Run the model on this text or these records, and quantize for the least error on them
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    data: Option<PathBuf>,
    /// Write the tokenizer even if it then gives other ids, in shadelm or in llama.cpp
    #[arg(long, help_heading = "Output")]
    allow_tokenizer_change: bool,
    #[command(flatten)]
    records: RecordSettings,
}

/// Rewords the help of the shared flags to say what each does to the output.
fn for_writing(flag: clap::Arg) -> clap::Arg {
    match flag.get_id().as_str() {
        "weights" => flag
            .help("The type to write: f32, f16, bf16, q8, q6_k, q5_k_m, q4_k_m (or q4), q4_0 [default: as stored]")
            .help_heading("Output"),
        "adapter" => flag.help("Merge in a LoRA adapter in PEFT's layout"),
        "force" => flag.help("Replace OUT, and the tokenizer's file beside it").help_heading("Output"),
        "device" | "kernels" | "memory" => flag.help_heading("Device, with --data"),
        "math" => flag.hide(true),
        _ => without_device(flag),
    }
}

impl Convert {
    pub fn run(self) -> Result<()> {
        super::profile::refuse(&self.flags);
        // Opening the model as `run` does refuses a tokenizer that does not fit.
        let model = Model::open(&self.flags.model, &self.flags.options())?;
        // Each format has its own quantization blocks, so only its writer may round the merged weights.
        let checkpoint = model.merged(self.flags.weights.and(Some(DType::F32)));
        let Self { format, allow_tokenizer_change, flags: ModelFlags { weights, force, .. }, .. } = self;
        let conversion = Conversion { format, weights, force, allow_tokenizer_change };
        let converted = match &self.data {
            Some(data) => self.convert_with_data(&model, &checkpoint, &conversion, data)?,
            None => checkpoint.convert(&self.out, &conversion)?,
        };
        for path in &converted.files {
            note(format_args!("wrote {} ({})", path.display(), ByteSize(path.metadata()?.len())));
        }
        if let Some(reason) = &converted.tokenizer_left_out {
            note(format_args!("the tokenizer is left out, so name it with -z when you run the model: {reason:#}"));
        }
        if self.flags.json { say(json!({"files": converted.files})) } else { Ok(()) }
    }

    fn convert_with_data(&self, model: &Model, merged: &Checkpoint, conversion: &Conversion, data: &Path) -> Result<Converted> {
        let reader = Reader { settings: &self.records, note: &note_with_flags, ..model.reader(None) };
        let texts = calibration_texts(&Dataset::read(data, &reader)?, model);
        if self.out.is_file() {
            self.flags.check_output(&self.out, [data])?;
        }
        let options = self.flags.options();
        let device = Device::open(&options.device, &options.kernels)?;
        let bar = progress_bar(texts.iter().map(Vec::len).sum(), "tokens")?;
        let texts = texts.into_iter().inspect(move |text| bar.inc(text.len() as u64));
        merged.convert_with_data(&self.out, conversion, texts, &device, &options)
    }
}

/// Windows or examples from all over the data, with up to [`CALIBRATION_TOKENS`] in all.
fn calibration_texts(data: &Dataset, model: &Model) -> Vec<Vec<u32>> {
    let stride = |tokens: usize| tokens.div_ceil(CALIBRATION_TOKENS).max(1);
    match data {
        Dataset::Tokens(tokens) => {
            // Some models go astray in a text that lacks their start token.
            let start = model.tokenizer.as_ref().and_then(|tokenizer| tokenizer.encode_prompt("").ok()).unwrap_or_default();
            let length = WINDOW - start.len();
            let window =
                |first: usize| start.iter().copied().chain(tokens.get(first..tokens.len().min(first + length))).collect();
            (0..tokens.len()).step_by(length * stride(tokens.len())).map(window).collect()
        }
        Dataset::Examples(examples) => {
            let pieces = || examples.pieces(data.longest(WINDOW));
            pieces().step_by(stride(pieces().map(|piece| piece.len()).sum())).map(|piece| examples.get(piece).ids).collect()
        }
    }
}
