//! `shadelm convert`

use super::{
    console::{note, say},
    flags::{ModelFlags, without_device},
};
use crate::{
    DType, Model,
    model::{Conversion, Format},
};
use anyhow::Result;
use bytesize::ByteSize;
use serde_json::json;
use std::path::PathBuf;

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
    /// Write the tokenizer even if it then gives other ids, in shadelm or in llama.cpp
    #[arg(long, help_heading = "Output")]
    allow_tokenizer_change: bool,
}

/// Rewords the help of the shared flags to say what each does to the output.
fn for_writing(flag: clap::Arg) -> clap::Arg {
    match flag.get_id().as_str() {
        "weights" => flag.help("The type to write: f32, f16, bf16, q8 or q4 [default: as stored]").help_heading("Output"),
        "adapter" => flag.help("Merge in a LoRA adapter in PEFT's layout"),
        "force" => flag.help("Replace OUT, and the tokenizer's file beside it").help_heading("Output"),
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
        let converted = checkpoint.convert(&self.out, &Conversion { format, weights, force, allow_tokenizer_change })?;
        for path in &converted.files {
            note(format_args!("wrote {} ({})", path.display(), ByteSize(path.metadata()?.len())));
        }
        if let Some(reason) = &converted.tokenizer_left_out {
            note(format_args!("the tokenizer is left out, so name it with -z when you run the model: {reason:#}"));
        }
        if self.flags.json { say(json!({"files": converted.files})) } else { Ok(()) }
    }
}
