//! Writes a model in another format. Nothing takes the output's name until all of it is written and has been read back.

use super::{
    Checkpoint, Config,
    open::read,
    storage::{
        gguf,
        legacy::{llama2c, llmc, openelm},
    },
};
use crate::{
    format::{file, temp_path::TempPath},
    tensor::{DType, Feedback, MappedFiles},
    text::{Tokenizer, check_same_ids, tokenizer_files},
};
use anyhow::{Context, Result, bail, ensure};
use std::{
    collections::BTreeMap,
    fs,
    io::Write,
    path::{Path, PathBuf},
    sync::Arc,
};

/// How to round each matrix that data has run through, by its name.
pub(crate) type Calibration = BTreeMap<String, Arc<Feedback>>;

/// The formats that are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Format {
    /// A Hugging Face folder: f32, f16 or bf16
    #[cfg_attr(feature = "cli", value(name = "hf"))]
    HuggingFace,
    /// llama.cpp's file: any type
    Gguf,
    /// llama2.c's file: f32 or q8
    Llama2c,
    /// llm.c's file: f32 or bf16
    Llmc,
    /// The OpenELM int8 file: q8
    #[cfg_attr(feature = "cli", value(name = "openelm"))]
    OpenElm,
}

/// How to write a model.
#[derive(Clone, Copy, Debug, Default)]
pub struct Conversion {
    /// By default `.gguf` is GGUF, `.bin` is the family's own file, and any other name is a Hugging Face folder.
    pub format: Option<Format>,
    /// By default as stored, or f32 where the format lacks the type. A K-quant stands for llama.cpp's mix.
    pub weights: Option<DType>,
    /// Replace what is there.
    pub force: bool,
    /// Write the tokenizer even if it then gives other ids, in shadelm or in llama.cpp.
    pub allow_tokenizer_change: bool,
}

/// What a conversion wrote.
#[derive(Debug)]
pub struct Converted {
    /// The final paths of the files, in the order of their names.
    pub files: Vec<PathBuf>,
    /// Why the tokenizer is not among them, if the model has one that is not read, or that the format's own tokenizer file
    /// cannot hold.
    pub tokenizer_left_out: Option<anyhow::Error>,
}

impl Format {
    fn of(out: &Path, config: &Config) -> Result<Self> {
        Ok(match out.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("gguf") => Self::Gguf,
            Some("bin") if llama2c::settings(config).is_ok() => Self::Llama2c,
            Some("bin") if llmc::settings(config).is_ok() => Self::Llmc,
            Some("bin") if openelm::settings(config).is_ok() => Self::OpenElm,
            Some("bin") => bail!("no .bin format holds a {} model; name a .gguf file or a folder", config.family.name()),
            Some("safetensors") => bail!("a safetensors file needs its config.json beside it, so name a folder"),
            _ => Self::HuggingFace,
        })
    }
}

impl Checkpoint {
    /// Writes the model and its tokenizer to `out`, a tensor at a time. A failure leaves `out` as it was.
    pub fn convert(&self, out: &Path, conversion: &Conversion) -> Result<Converted> {
        self.convert_calibrated(out, conversion, None::<fn(&Self) -> _>)
    }

    /// `calibrate` gets the model as GGUF orders its tensors. It takes long, so it is called after the checks of `out`.
    pub(crate) fn convert_calibrated(
        &self,
        out: &Path,
        conversion: &Conversion,
        calibrate: Option<impl FnOnce(&Self) -> Result<Calibration>>,
    ) -> Result<Converted> {
        self.check()?;
        self.convert_checked(out, conversion, calibrate)
            .with_context(|| format!("cannot convert {} to {}", self.name, out.display()))
    }

    fn convert_checked(
        &self,
        out: &Path,
        conversion: &Conversion,
        calibrate: Option<impl FnOnce(&Self) -> Result<Calibration>>,
    ) -> Result<Converted> {
        let Conversion { format, weights, force, allow_tokenizer_change } = *conversion;
        weights.map_or(Ok(()), DType::check_writable)?;
        ensure!(
            self.config.embedding.is_none(),
            "converting an embedding model is not supported; `Options::weights` changes its weights' type as it loads"
        );
        let format = format.map_or_else(|| Format::of(out, &self.config), Ok)?;
        ensure!(
            calibrate.is_none() || (format == Format::Gguf && weights.is_some_and(|dtype| !dtype.is_float())),
            "data guides only the quantizing of a GGUF file; name a .gguf file, with a type such as `Conversion::weights = q4`"
        );
        let is_folder = format == Format::HuggingFace;
        let inputs = MappedFiles::of(self.tensors.values());
        if !is_folder {
            file::check_output(out, inputs.paths(), force)?;
        } else if out.exists() {
            ensure!(out.is_dir(), "it is not a folder");
            ensure!(force || fs::read_dir(out)?.next().is_none(), "it exists; `Conversion::force` replaces it");
        }
        let parent = if out.is_dir() { out } else { file::folder_of(out) };
        fs::create_dir_all(parent)?;
        let ((), temp) = TempPath::within(parent, |path| fs::create_dir(path))?;
        let stage = temp.path().to_owned();

        let model = if is_folder { stage.clone() } else { stage.join(out.file_name().context("it names no file")?) };
        match format {
            Format::HuggingFace => self.as_floats(weights)?.write_huggingface(&stage)?,
            Format::Gguf => file::write_new(&model, |out| gguf::write(self, weights, calibrate, out))?,
            Format::Llama2c => file::write_new(&model, |out| llama2c::write(self, weights, out))?,
            Format::Llmc => file::write_new(&model, |out| llmc::write(self, weights, out))?,
            Format::OpenElm => file::write_new(&model, |out| openelm::write(self, weights, out))?,
        }
        let mut tokenizer_file = self.tokenizer_file(format);
        if let Ok(Some((name, bytes))) = &tokenizer_file {
            ensure!(stage.join(name) != model, "{name} is the name of its tokenizer's file");
            file::write_new(&stage.join(name), |out| Ok(out.write_all(bytes)?))?;
        }
        let result = Self { name: "the result".into(), ..read(&model)? };
        // A weight may have been too large for a narrower type.
        result.statistics()?.check_finite()?;
        if !allow_tokenizer_change && let Err(difference) = self.check_same_ids(&result, format) {
            let Ok(Some((name, _))) = &tokenizer_file else { return Err(difference) };
            fs::remove_file(stage.join(name))?;
            tokenizer_file = Err(difference);
        }
        drop(result);
        inputs.check()?;

        let mut names = fs::read_dir(&stage)?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
        names.sort();
        let home = if is_folder { out } else { out.parent().unwrap_or(parent) };
        if is_folder && !out.exists() {
            temp.publish(|stage| fs::rename(stage, out))?;
        } else {
            for (new, old) in names.iter().map(|name| (stage.join(name), home.join(name))) {
                // Models may share a tokenizer's file.
                let is_shared = !force && old.is_file() && fs::read(&old)? == fs::read(&new)?;
                file::check_output(&old, inputs.paths(), force || is_shared)?;
            }
            if is_folder {
                tokenizer_files::check_replaced(out, &stage)?;
            }
            temp.publish(|stage| names.iter().try_for_each(|name| fs::rename(stage.join(name), home.join(name))))?;
        }
        Ok(Converted { files: names.iter().map(|name| home.join(name)).collect(), tokenizer_left_out: tokenizer_file.err() })
    }

    fn check_same_ids(&self, result: &Self, format: Format) -> Result<()> {
        let (Some(before), Some(after)) = (Tokenizer::open(self, None)?, Tokenizer::open(result, None)?) else { return Ok(()) };
        check_same_ids(before, after, self.config.vocab, result.tokenizer.as_ref().filter(|_| format == Format::Gguf))
    }

    fn as_floats(&self, weights: Option<DType>) -> Result<Self> {
        let mut model = self.clone();
        if let Some(dtype) = weights {
            ensure!(dtype.is_float(), "a Hugging Face folder holds f32, f16 or bf16 weights, not {dtype}; GGUF holds all types");
            model.tensors.values_mut().for_each(|tensor| *tensor = tensor.convert(dtype));
        }
        Ok(model)
    }

    /// The name and the bytes of the tokenizer's own file, for the formats that have one.
    fn tokenizer_file(&self, format: Format) -> Result<Option<(String, Vec<u8>)>> {
        let (Some(source), vocab) = (&self.tokenizer, self.config.vocab) else {
            return tokenizer_files::check_unread(Path::new(&self.name)).map(|()| None);
        };
        Ok(match format {
            Format::HuggingFace | Format::Gguf => None,
            Format::Llmc => Some((tokenizer_files::llmc::NAME.into(), tokenizer_files::llmc::to_bytes(&source.lexicon()?)?)),
            Format::Llama2c | Format::OpenElm => Some((
                tokenizer_files::llama2c::name(vocab),
                tokenizer_files::llama2c::to_bytes(&source.lexicon()?.resized(vocab))?,
            )),
        })
    }
}
