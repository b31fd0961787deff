//! Finds a tokenizer's files, and reads them whatever their format.

use super::{
    COMPANIONS, Conventions, Lexicon, Method, NAMED_TEMPLATE, SpacePrefix, TEMPLATE, TOKENIZER, gguf, huggingface, llama2c, llmc,
    settings,
};
use crate::format::{file, gguf::MAGIC, json::Json};
use anyhow::{Context, Result, bail, ensure};
use std::{
    fmt,
    path::{Path, PathBuf},
};

/// llama2.c's own file, kept beside the `tokenizer.json` that was made from it. Its scores can tie, which merges cannot express.
const ORIGINAL: &str = "llama2c_tokenizer.bin";
/// The names that a tokenizer's file may have in a folder, best first.
const NAMES: [&str; 4] = [ORIGINAL, TOKENIZER, "tokenizer.bin", llmc::NAME];
/// Vocabularies that `transformers` reads and we do not.
const UNREAD: [&str; 4] = ["tokenizer.model", "vocab.json", "tekken.json", "tiktoken.model"];

/// Fails if moving the files of `new` into the folder `old` would leave some there to be read as the new model's tokenizer.
pub(crate) fn check_replaced(old: &Path, new: &Path) -> Result<()> {
    let read = if new.join(TOKENIZER).exists() { [&COMPANIONS[..], &[ORIGINAL]].concat() } else { NAMES.into() };
    let stale = Vec::from_iter(read.into_iter().filter(|name| old.join(name).exists() && !new.join(name).exists()));
    ensure!(
        stale.is_empty(),
        "its {} would be read as part of this model's tokenizer; move that away, or name the tokenizer with `Options::tokenizer`",
        stale.join(" and ")
    );
    Ok(())
}

/// Fails if `folder`, where no tokenizer was found, holds one in a form that is not read.
pub(crate) fn check_unread(folder: &Path) -> Result<()> {
    let Some(path) = UNREAD.iter().map(|name| folder.join(name)).find(|path| path.is_file()) else { return Ok(()) };
    bail!(
        "{} is not a kind of tokenizer file that shadelm reads, and there is no {TOKENIZER} beside it; make one with \
         AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER) in transformers, or name a tokenizer \
         with `Options::tokenizer`",
        path.display()
    )
}

/// Where a model's tokenizer is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TokenizerSource {
    /// A `tokenizer.json`, a GGUF file, or the tokenizer file of llama2.c or llm.c.
    File(PathBuf),
    /// A folder's tokenizer files, such as an adapter's, laid over another tokenizer, which supplies what they leave out.
    Layered {
        /// The file of the tokenizer underneath.
        base: PathBuf,
        /// The folder holds a `tokenizer.json`, settings, a chat template, or several of them.
        folder: PathBuf,
    },
    /// One that training has made or changed.
    InMemory(std::sync::Arc<super::in_memory::InMemory>),
    /// Each byte of a text is its own id.
    Bytes,
}

impl fmt::Display for TokenizerSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => write!(f, "{}", path.display()),
            Self::Layered { base, folder } => write!(f, "{} with the files in {}", base.display(), folder.display()),
            Self::InMemory(_) => write!(f, "the run's own tokenizer"),
            Self::Bytes => write!(f, "the byte tokenizer"),
        }
    }
}

/// What a tokenizer's file holds.
pub(crate) enum Contents {
    Json(Json, Conventions),
    /// llama2.c's file. Its special tokens are never matched in text, and its chat format is Llama 2's.
    Llama2c(Lexicon),
    Lexicon(Lexicon),
}

impl Contents {
    /// Finds the format from the content.
    fn read(path: &Path) -> Result<Self> {
        let bytes = file::map(path)?;
        let contents = match file::magic(&bytes) {
            Some(MAGIC) => gguf::read(&bytes).map(Self::Lexicon),
            Some(llmc::MAGIC) => llmc::read(&bytes).map(Self::Lexicon),
            // llama2.c's file has no magic number, and starts with the length of its longest piece.
            Some(..=0xffff) => llama2c::read(&bytes).map(Self::Llama2c),
            _ => {
                let json = Json::read(path).with_context(|| {
                    format!(
                        "{} is not a whole tokenizer.json, nor a GGUF file or a tokenizer of llama2.c or llm.c",
                        path.display()
                    )
                });
                let mut json = json?;
                let conventions = settings::resolve(&mut json, path, file::folder_of(path), Conventions::default())?;
                return Ok(Self::Json(json, conventions));
            }
        };
        contents.with_context(|| path.display().to_string())
    }

    pub(super) fn into_json(self) -> Result<(Json, Conventions)> {
        match self {
            Self::Json(json, conventions) => Ok((json, conventions)),
            Self::Llama2c(lexicon) | Self::Lexicon(lexicon) => Ok((lexicon.to_json()?.into(), lexicon.conventions())),
        }
    }

    fn into_lexicon(self) -> Result<Lexicon> {
        match self {
            Self::Json(json, conventions) => huggingface::to_lexicon(json, conventions),
            Self::Llama2c(lexicon) | Self::Lexicon(lexicon) => Ok(lexicon),
        }
    }
}

/// Whether the files that were made from llama2.c's `original` have been changed since, as by a new token or template.
fn is_outdated(original: &Path) -> bool {
    let facts = |path: &Path| {
        let Lexicon { mut tokens, method, bos, eos, add_bos, template, .. } = Contents::read(path).ok()?.into_lexicon().ok()?;
        let (count, is_plain) = (tokens.len(), matches!(method, Method::Scores { prefix: SpacePrefix::Always, .. }));
        tokens.retain(|token| token.1.is_whole());
        Some((count, tokens, is_plain, bos, eos, add_bos, template))
    };
    let made = original.with_file_name(TOKENIZER);
    made.exists() && facts(&made) != facts(original)
}

impl TokenizerSource {
    /// The tokenizer in a file or a folder.
    pub(crate) fn at(path: PathBuf) -> Result<Self> {
        if !path.is_dir() {
            return Ok(Self::File(path));
        }
        let found = Self::in_folder(&path);
        if found.is_none() {
            check_unread(&path)?;
        }
        found.with_context(|| format!("{} has no {}", path.display(), NAMES[1..].join(" or ")))
    }

    pub(crate) fn in_folder(folder: &Path) -> Option<Self> {
        let is_current = |path: &PathBuf| path.is_file() && !(path.ends_with(ORIGINAL) && is_outdated(path));
        let base = NAMES.iter().map(|name| folder.join(name)).find(is_current)?;
        let is_layered = !folder.join(TOKENIZER).exists() && first_companion(folder).is_some();
        Some(if is_layered { Self::Layered { base, folder: folder.into() } } else { Self::File(base) })
    }

    /// The tokenizer that the adapter in `folder` was trained with, if that is not just its model's, which is `base`.
    pub(crate) fn of_adapter(folder: &Path, base: Option<&Self>) -> Result<Option<Self>> {
        let own = Self::in_folder(folder);
        let lacks_template = |own: &Self| matches!(own.read(), Ok(Contents::Json(_, Conventions { template: None, .. })));
        if own.as_ref().is_some_and(|own| !lacks_template(own)) {
            return Ok(own);
        }
        match (own, first_companion(folder), base) {
            (None, None, _) => Ok(None),
            (_, _, Some(Self::File(base) | Self::Layered { base, .. })) => {
                Ok(Some(Self::Layered { base: base.clone(), folder: folder.into() }))
            }
            (None, Some(path), _) => bail!(
                "{} belongs to a tokenizer that neither the adapter nor the model has; put its {TOKENIZER} beside it",
                path.display()
            ),
            (own, ..) => Ok(own),
        }
    }

    /// The first of these files that lies beside `path`.
    pub(crate) fn beside(path: &Path, names: &[&str]) -> Option<Self> {
        names.iter().map(|name| path.with_file_name(name)).find(|path| path.is_file()).map(Self::File)
    }

    /// llama2.c's file for `vocab` tokens that lies beside `model`, or else the one with Llama 2's name.
    pub(crate) fn beside_llama2c(model: &Path, vocab: usize) -> Option<Self> {
        Self::beside(model, &[&format!("tok{vocab}.bin"), "tokenizer.bin"])
    }

    pub(crate) fn read(&self) -> Result<Contents> {
        match self {
            Self::File(path) => Contents::read(path),
            Self::Layered { base, folder } => {
                let (mut json, inherited) = Contents::read(base)?.into_json()?;
                let own = Some(folder.join(TOKENIZER)).filter(|own| own.exists());
                if let Some(own) = &own {
                    json = Json::read(own)?;
                }
                let conventions = settings::resolve(&mut json, own.as_ref().unwrap_or(base), folder, inherited)?;
                Ok(Contents::Json(json, conventions))
            }
            Self::InMemory(tokenizer) => tokenizer.contents(),
            Self::Bytes => Ok(Contents::Lexicon(Lexicon::bytes())),
        }
    }

    pub(crate) fn lexicon(&self) -> Result<Lexicon> {
        self.read()?.into_lexicon().with_context(|| self.to_string())
    }

    pub(crate) fn write_huggingface(&self, folder: &Path) -> Result<()> {
        let contents = self.read()?;
        match (self, &contents) {
            // Copies keep the settings that only other programs read.
            (Self::File(path), Contents::Json(..)) => {
                file::copy(path, &folder.join(TOKENIZER))?;
                let place = |name| folder.join(if name == NAMED_TEMPLATE { TEMPLATE } else { name });
                let mut present = COMPANIONS.into_iter().filter(|name| path.with_file_name(name).exists());
                return present.try_for_each(|name| file::copy(&path.with_file_name(name), &place(name)));
            }
            (Self::File(path), Contents::Llama2c(_)) => file::copy(path, &folder.join(ORIGINAL))?,
            _ => {}
        }
        let (json, conventions) = contents.into_json()?;
        huggingface::write(&json, conventions, folder)
    }
}

fn first_companion(folder: &Path) -> Option<PathBuf> {
    COMPANIONS.iter().map(|name| folder.join(name)).find(|path| path.exists())
}
