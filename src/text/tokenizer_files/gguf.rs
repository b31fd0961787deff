//! The tokenizer in a GGUF file's keys.

use super::{Kind, Lexicon, Method, SpacePrefix, Split, Stripping, end_tokens::ends_turn, lexicon::scores_by_merge, llama2c};
use crate::{
    format::{
        gguf::{self, Writer},
        json::Json,
    },
    tensor::Bytes,
};
use anyhow::{Context, Result, bail, ensure};

pub const MODEL: &str = "tokenizer.ggml.model";
pub const BOS: &str = "tokenizer.ggml.bos_token_id";
pub const EOS: &str = "tokenizer.ggml.eos_token_id";
const SPLIT: &str = "tokenizer.ggml.pre";
const TOKENS: &str = "tokenizer.ggml.tokens";
const KINDS: &str = "tokenizer.ggml.token_type";
const MERGES: &str = "tokenizer.ggml.merges";
const SCORES: &str = "tokenizer.ggml.scores";
const LEADING_SPACE: &str = "tokenizer.ggml.add_space_prefix";
/// Only shadelm reads this key. It holds the rules of `tokenizer.json` that `add_space_prefix` cannot state.
const PREPEND_SCHEME: &str = "tokenizer.ggml.prepend_scheme";
const ADD_BOS: &str = "tokenizer.ggml.add_bos_token";
const TEMPLATE: &str = "tokenizer.chat_template";
/// Only shadelm reads these two lists of ids. llama.cpp knows which tokens strip whitespace from the model's name.
const LSTRIP: &str = "tokenizer.ggml.lstrip_token_ids";
const RSTRIP: &str = "tokenizer.ggml.rstrip_token_ids";
const NAME: &str = "general.name";

pub(super) fn read(bytes: &Bytes) -> Result<Lexicon> {
    let keys = gguf::read_keys(bytes)?;
    let method = match keys.require::<String>(MODEL)?.as_str() {
        "gpt2" => Method::Merges { split: read_split(&keys)?, merges: keys.require(MERGES)? },
        "llama" => Method::Scores { scores: keys.require(SCORES)?, prefix: read_prefix(&keys)? },
        "gemma4" => Method::Ranks { merges: keys.require(MERGES)? },
        other => {
            bail!(
                "`{MODEL}` is `{other}`, which is not supported; shadelm has `gpt2`, `llama` and `gemma4`, or name a \
                 tokenizer with `Options::tokenizer`"
            )
        }
    };
    let texts: Vec<String> = keys.require(TOKENS)?;
    let kinds = keys.get::<Vec<u8>>(KINDS)?.unwrap_or_else(|| vec![Kind::Normal as u8; texts.len()]);
    let scores = if let Method::Scores { scores, .. } = &method { scores.len() } else { texts.len() };
    ensure!(kinds.len() == texts.len() && scores == texts.len(), "`{TOKENS}` and its types or scores differ in length");
    let all = [Kind::Normal, Kind::Unknown, Kind::Control, Kind::Added, Kind::Unused, Kind::Byte];
    let kinds = kinds.into_iter().map(|id| all.into_iter().find(|&kind| kind as u8 == id).unwrap_or(Kind::Unused));
    // Converters mark end tokens wrongly, and llama.cpp corrects them. To Qwen, though, `</s>` is a piece of HTML.
    let is_end = |text: &str, kind| ends_turn(text) && (kind == Kind::Added || kind == Kind::Normal && text != "</s>");
    let kinds = Vec::from_iter(texts.iter().zip(kinds).map(|(text, kind)| if is_end(text, kind) { Kind::Control } else { kind }));
    let id = |key| match keys.get::<u32>(key)? {
        Some(id) if id as usize >= texts.len() => bail!("`{key}` is {id}, but there are {} tokens", texts.len()),
        id => Ok(id),
    };
    let expects_bos = if let Method::Merges { split, .. } = method { split.adds_bos() } else { true };
    // Gemma 4 needs its BOS, which some published files deny. llama.cpp overrides them too.
    let add_bos = keys.get(ADD_BOS)?.unwrap_or(expects_bos) || matches!(method, Method::Ranks { .. });
    // llama.cpp takes Llama 2's BOS for a SentencePiece file that names none.
    let implied_bos = Some(llama2c::BOS).filter(|_| add_bos && texts.len() > 1 && matches!(method, Method::Scores { .. }));
    let (bos, eos) = (id(BOS)?.or(implied_bos), id(EOS)?);
    let tokens = Vec::from_iter(texts.into_iter().zip(kinds));
    let name = keys.get::<String>(NAME)?.unwrap_or_default().to_lowercase();
    let implied = if name.contains("phi-3") || name.contains("phi3") { phi3_stripping(&tokens) } else { Stripping::default() };
    let stripping = Stripping { left: keys.get(LSTRIP)?.unwrap_or_default(), right: keys.get(RSTRIP)?.unwrap_or(implied.right) };
    Ok(Lexicon { tokens, method, stripping, bos, eos, add_bos, template: keys.get(TEMPLATE)? })
}

/// What llama.cpp takes for a model that is named Phi-3.
fn phi3_stripping(tokens: &[(String, Kind)]) -> Stripping {
    let strips = |(text, kind): &(String, Kind)| kind.is_whole() && !["<unk>", "<s>", "<|endoftext|>"].contains(&text.as_str());
    Stripping { right: (0..).zip(tokens).filter(|(_, token)| strips(token)).map(|(id, _)| id).collect(), ..Stripping::default() }
}

/// The `lexicon` of a file from [`write()`], as llama.cpp reads that file.
pub fn without_our_keys(mut lexicon: Lexicon) -> Lexicon {
    if let Method::Scores { prefix, .. } = &mut lexicon.method
        && prefix.scheme().is_some()
    {
        *prefix = SpacePrefix::Always;
    }
    if lexicon.stripping != phi3_stripping(&lexicon.tokens) {
        lexicon.stripping = Stripping::default();
    }
    lexicon
}

fn read_prefix(keys: &Json) -> Result<SpacePrefix> {
    if keys.get(LEADING_SPACE)? == Some(false) {
        return Ok(SpacePrefix::Never);
    }
    keys.allow(PREPEND_SCHEME, &SpacePrefix::SCHEMES.map(|known| known.0))?;
    Ok(keys.get::<String>(PREPEND_SCHEME)?.and_then(|name| SpacePrefix::of_scheme(&name)).unwrap_or(SpacePrefix::Always))
}

fn read_split(keys: &Json) -> Result<Split> {
    // Files from before the key existed do not say which rule they need, unless their family has only one.
    let implied = match keys.get::<String>("general.architecture")?.as_deref() {
        Some("gpt2") => "gpt-2",
        Some("qwen2") => "qwen2",
        _ => "default",
    };
    let name = keys.get::<String>(SPLIT)?.unwrap_or(implied.into());
    Split::NAMES.iter().find(|split| split.0 == name).map(|split| split.1).with_context(|| {
        let known = Split::NAMES.map(|split| split.0).join(", ");
        format!(
            "`{SPLIT}` is `{name}`, which is not supported; shadelm has {known}, or name a tokenizer with `Options::tokenizer`"
        )
    })
}

/// Writes all but the ids of BOS and EOS, which a model has without a tokenizer too.
pub fn write(lexicon: Option<&Lexicon>, vocab: usize, writer: &mut Writer) {
    let Some(lexicon) = lexicon else { return writer.key(MODEL, "none") };
    let Lexicon { tokens, method, stripping, add_bos, template, .. } = lexicon.clone().resized(vocab);
    match method {
        Method::Merges { merges, split } => {
            writer.key(MODEL, "gpt2");
            writer.key(SPLIT, Split::NAMES.iter().find(|known| known.1 == split).map_or("default", |known| known.0));
            writer.key(MERGES, Vec::from_iter(merges.iter().map(String::as_str)));
        }
        Method::Scores { scores, prefix } => {
            writer.key(MODEL, "llama");
            writer.key(SCORES, scores);
            writer.key(LEADING_SPACE, prefix != SpacePrefix::Never);
            if let Some(scheme) = prefix.scheme() {
                writer.key(PREPEND_SCHEME, scheme);
            }
        }
        Method::Ranks { merges } => {
            writer.key(MODEL, "gemma4");
            writer.key(MERGES, Vec::from_iter(merges.iter().map(String::as_str)));
            writer.key(SCORES, scores_by_merge(&tokens, &merges));
            writer.key(LEADING_SPACE, false);
        }
    }
    if !stripping.right.is_empty() && stripping == phi3_stripping(&tokens) {
        writer.key(NAME, "Phi-3");
    }
    for (key, ids) in [(LSTRIP, stripping.left), (RSTRIP, stripping.right)].into_iter().filter(|(_, ids)| !ids.is_empty()) {
        writer.key(key, Vec::from_iter(ids));
    }
    writer.key(TOKENS, Vec::from_iter(tokens.iter().map(|token| token.0.as_str())));
    writer.key(KINDS, Vec::from_iter(tokens.iter().map(|token| token.1 as i32)));
    writer.key(ADD_BOS, add_bos);
    if let Some(template) = template {
        writer.key(TEMPLATE, template.as_str());
    }
}
