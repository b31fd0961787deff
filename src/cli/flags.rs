//! The flags that commands share, and what they turn into.

use super::{console::note, hints::with_flags};
use crate::{
    CacheType, DType, Device, DeviceChoice, Engine, Math, Model, Options, Sampling, format::file::check_output, gpu::Kernels,
    tensor::MappedFiles,
};
use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct ModelFlags {
    /// A file, a folder, a Hugging Face id (owner/name[@revision][:file.gguf or :Q4_K_M]) or address, or shape:NAME for random weights
    pub model: String,
    // llama.cpp's flag for the model, and llama2.c's for the mode.
    #[arg(short = 'm', hide = true, value_parser = |_: &str| Err::<bool, _>("the model needs no flag, and for a chat use `shadelm chat MODEL`"))]
    _m: Option<bool>,
    /// A tokenizer file or hub id [default: the one beside the model]
    #[arg(short = 'z', long)]
    pub tokenizer: Option<String>,
    /// Apply a LoRA adapter in PEFT's layout
    #[arg(long, value_name = "DIR")]
    pub adapter: Option<PathBuf>,
    /// Apply the adapter even if it was trained on another fine-tune of the model
    #[arg(long, requires = "adapter")]
    pub force_adapter: bool,
    /// Print one JSON object a line
    #[arg(long)]
    pub json: bool,
    /// auto, gpu, cpu, or an index or part of a name from `shadelm devices`
    ///
    /// auto takes the best hardware GPU, else the CPU. gpu takes the best adapter, even a software one.
    #[arg(long, env = "SHADELM_DEVICE", default_value = "auto", help_heading = "Device")]
    pub device: DeviceChoice,
    /// Convert the matrices at load: f32, f16, bf16, q8, q6_k, q5_k_m, q4_k_m (or q4), q4_0 [default: as stored]
    #[arg(long, value_name = "TYPE", help_heading = "Device")]
    pub weights: Option<DType>,
    /// How much precision may be traded for speed
    #[arg(long, value_enum, default_value_t, ignore_case = true, help_heading = "Device")]
    pub math: Math,
    /// The type of the KV cache [default: f16, or f32 with --math exact]
    #[arg(long, value_enum, value_name = "TYPE", ignore_case = true, help_heading = "Device")]
    pub cache: Option<CacheType>,
    /// auto, baseline, or a list of subgroup, dot4, coop, dot4-tiled, coop-attention
    #[arg(long, default_value_t, help_heading = "Device")]
    pub kernels: Kernels,
    /// The memory to plan against, such as 4GiB [default: 95% of what the driver grants; 60% of RAM where it is shared]
    #[arg(long, value_name = "SIZE", help_heading = "Device")]
    pub memory: Option<ByteSize>,
    /// Print the time spent in each kernel
    #[arg(long, help_heading = "Device")]
    pub profile: bool,
    /// Write a Chrome/Perfetto trace of the host and the device
    #[arg(long, value_name = "FILE", help_heading = "Device")]
    pub trace: Option<PathBuf>,
    /// Replace the file of --trace if it exists
    #[arg(long, help_heading = "Device")]
    pub force: bool,
}

impl ModelFlags {
    pub fn options(&self) -> Options {
        Options {
            tokenizer: self.tokenizer.clone(),
            adapter: self.adapter.clone(),
            force_adapter: self.force_adapter,
            weights: self.weights,
            device: self.device.clone(),
            kernels: self.kernels.clone(),
            math: self.math,
            cache: self.cache,
            memory: self.memory.map(|size| size.as_u64()),
            profile: self.profile || self.trace.is_some(),
            ..Options::default()
        }
    }

    pub fn open(&self) -> Result<(Model, Device)> {
        self.open_beside([])
    }

    /// As [`Self::open`], for a command with other `inputs` that the trace must not overwrite.
    pub fn open_beside<'a>(&self, inputs: impl IntoIterator<Item = &'a Path>) -> Result<(Model, Device)> {
        let opened = Model::open_with_device(&self.model, &self.options())?;
        self.check_trace(inputs).map(|()| opened)
    }

    /// Fails unless `path` may be written. It must be none of the inputs: the files that have been read so far, and `unread`.
    pub fn check_output<'a>(&self, path: &Path, unread: impl IntoIterator<Item = &'a Path>) -> Result<()> {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        ensure!(folder.is_none_or(Path::is_dir), "no such folder for {}; create it first", path.display());
        check_output(path, MappedFiles::all().paths().chain(Vec::from_iter(unread)), self.force)
    }

    pub fn check_trace<'a>(&self, unread: impl IntoIterator<Item = &'a Path>) -> Result<()> {
        self.trace.as_ref().map_or(Ok(()), |path| self.check_output(path, unread))
    }
}

/// A command that runs no model leaves the flags that it has no use for out of its help.
pub fn without_device(flag: clap::Arg) -> clap::Arg {
    match flag.get_id().as_str() {
        "device" | "cache" | "kernels" | "memory" | "profile" | "trace" | "force" => flag.hide(true),
        "weights" | "math" => flag.help_heading(None),
        _ => flag,
    }
}

/// How an engine that answers many requests keeps its cache and takes its steps.
#[derive(clap::Args)]
pub struct EngineFlags {
    /// The most tokens of prompt and answer together [default: the model's, or as much as fits]
    #[arg(long, value_name = "N", value_parser = positive())]
    context: Option<usize>,
    /// Run each prompt in full, even if its start is in the cache
    #[arg(long)]
    no_reuse: bool,
    /// Take one token a step, even where the answer repeats its context
    #[arg(long)]
    no_speculate: bool,
}

impl EngineFlags {
    pub fn over(&self, options: Options) -> Options {
        Options { context: self.context, reuse_prefixes: !self.no_reuse, speculate: !self.no_speculate, ..options }
    }
}

/// Loads the model, and says in one line where it runs.
pub fn load(model: &Model, device: &Device, options: &Options) -> Result<Engine> {
    let engine = model.load(device, options)?;
    announce(engine.device(), device);
    Ok(engine)
}

pub fn announce(name: &str, device: &Device) {
    note(describe_device(name, device));
}

pub fn describe_device(name: &str, device: &Device) -> String {
    match device {
        Device::Gpu { variants, .. } => format!("device: {name}, kernels: {}", Kernels::Only(variants.clone())),
        Device::Cpu { fallback: Some(reason) } => format!("device: {name}; {}", with_flags(reason)),
        Device::Cpu { fallback: None } => format!("device: {name}"),
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (defaults: the model's generation_config.json, else -t 1 -p 0.9)")]
pub struct SamplingFlags {
    /// Temperature; 0 is greedy
    #[arg(short, long, value_parser = setting(|sampling| &mut sampling.temperature))]
    pub temp: Option<f32>,
    /// Keep the likeliest tokens that together have this probability; 1 is off
    #[arg(short = 'p', long, value_parser = setting(|sampling| &mut sampling.top_p))]
    pub top_p: Option<f32>,
    /// Keep this many of the likeliest tokens; 0 is off
    #[arg(long)]
    pub top_k: Option<u32>,
    /// Keep tokens at least this many times as likely as the best; 0 is off
    #[arg(long, value_parser = setting(|sampling| &mut sampling.min_p))]
    pub min_p: Option<f32>,
    /// Divide the logits of tokens already in the text by this; 1 is off
    #[arg(long, value_parser = setting(|sampling| &mut sampling.repeat_penalty))]
    pub repeat_penalty: Option<f32>,
    /// The same seed gives the same text; 0 takes a fresh one
    #[arg(short, long, default_value_t)]
    pub seed: u64,
}

impl SamplingFlags {
    pub fn over(&self, defaults: Sampling) -> Sampling {
        Sampling {
            temperature: self.temp.unwrap_or(defaults.temperature),
            top_k: self.top_k.unwrap_or(defaults.top_k),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            repeat_penalty: self.repeat_penalty.unwrap_or(defaults.repeat_penalty),
        }
    }
}

/// Parses one sampling setting, and checks it as the library will.
fn setting(field: fn(&mut Sampling) -> &mut f32) -> impl Fn(&str) -> Result<f32> + Clone {
    move |text| {
        let (value, mut sampling) = (text.parse().context("expected a number; a prompt goes after -i")?, Sampling::GREEDY);
        *field(&mut sampling) = value;
        sampling.check().map(|()| value)
    }
}

/// Parses a count that cannot be zero.
pub fn positive() -> clap::builder::RangedU64ValueParser<usize> {
    clap::builder::RangedU64ValueParser::new().range(1..=u64::from(u32::MAX))
}

/// Token ids with commas or spaces between them.
#[derive(Clone)]
pub struct Ids(pub Vec<u32>);

impl std::str::FromStr for Ids {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let words = text.trim_matches(['[', ']']).split([',', ' ', '\n', '\r']).filter(|word| !word.is_empty());
        Ok(Self(words.map(|word| word.parse().with_context(|| format!("`{word}` is not a token id"))).collect::<Result<_>>()?))
    }
}
