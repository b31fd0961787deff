//! The files beside a `tokenizer.json`, which repeat its facts, add to them and contradict them.
//!
//! They are resolved here alone, in the order of `transformers`.

use super::{
    ADDED_TOKENS, Lexicon, NAMED_TEMPLATE, PROCESSOR_TEMPLATE, SETTINGS, SPECIAL_TOKENS, SpacePrefix, TEMPLATE,
    end_tokens::ends_turn, split::byte_level, to_json::sentencepiece_steps,
};
use crate::format::{file, json::Json};
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::Path,
};

const END_OF_TEXT: &str = "<|endoftext|>";
/// The named tokens, in the order in which those that the vocabulary lacks get their ids.
const NAMES: [&str; 7] = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const LISTS: [&str; 2] = ["extra_special_tokens", "additional_special_tokens"];

/// What a tokenizer's settings say beyond how text is cut.
#[derive(Default)]
pub struct Conventions {
    /// `bos_token` and its like.
    pub named: BTreeMap<String, String>,
    pub template: Option<String>,
}

impl Conventions {
    /// The texts that the EOS token may have, best first. A `tokenizer.json` may come with no settings.
    pub fn eos_candidates(&self) -> impl Iterator<Item = &str> {
        self.named.get("eos_token").map(String::as_str).into_iter().chain([END_OF_TEXT, "</s>"])
    }
}

/// A token that is matched whole, before the rest of a text is cut up.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(super) struct AddedToken {
    #[serde(default)]
    pub id: usize,
    pub content: String,
    #[serde(default)]
    pub special: bool,
    #[serde(default)]
    single_word: bool,
    #[serde(default)]
    pub lstrip: bool,
    #[serde(default)]
    pub rstrip: bool,
    /// By default, the opposite of `special`.
    normalized: Option<bool>,
}

impl AddedToken {
    /// Settings name a token by its text, or by an object with its flags.
    fn special(value: &Value) -> Option<Self> {
        let token = value.as_str().map(|text| Self { content: text.into(), ..Self::default() });
        token.or_else(|| Self::deserialize(value).ok()).map(|token| Self { special: true, ..token })
    }
}

/// The `tokenizer_class` values that have defaults of their own.
#[derive(Clone, Copy, PartialEq)]
enum Class {
    Gpt2,
    Llama,
    Qwen2,
    Other,
    Unstated,
}

impl Class {
    fn of(json: &Json, settings: &Json) -> Result<Self> {
        // Byte-level tokenizers that claim Llama's class, as DeepSeek's do, are taken as they are.
        let is_sentencepiece = json.0.get("model").is_some_and(|model| model["byte_fallback"] == true);
        Ok(match settings.get::<String>("tokenizer_class")?.as_deref().map(|name| name.trim_end_matches("Fast")) {
            Some("GPT2Tokenizer") => Self::Gpt2,
            Some("LlamaTokenizer") if is_sentencepiece => Self::Llama,
            Some("Qwen2Tokenizer") => Self::Qwen2,
            Some(_) => Self::Other,
            None => Self::Unstated,
        })
    }

    fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        match self {
            // GPT-2's own repository states neither a class nor a token.
            Self::Gpt2 | Self::Unstated => &[("bos_token", END_OF_TEXT), ("eos_token", END_OF_TEXT), ("unk_token", END_OF_TEXT)],
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Qwen2 => &[("eos_token", END_OF_TEXT), ("unk_token", END_OF_TEXT), ("pad_token", END_OF_TEXT)],
            Self::Other => &[],
        }
    }
}

/// Brings the `json` from `path` up to date with the files in `folder`, and returns what else they say.
///
/// Whatever those files leave out is taken from `inherited`.
pub(super) fn resolve(json: &mut Json, path: &Path, folder: &Path, inherited: Conventions) -> Result<Conventions> {
    let (mut settings, class, decoder) = read(folder, SETTINGS, |settings| {
        settings.refuse(&["split_special_tokens", "fast_tokenizer_files"])?;
        let (class, decoder) =
            (Class::of(json, &settings)?, settings.get::<BTreeMap<usize, AddedToken>>("added_tokens_decoder")?);
        set_space_prefix(json, &settings, class)?;
        Ok((settings, class, decoder))
    })?;
    let mut added = read_added(json).with_context(|| path.display().to_string())?;
    let vocab = Vocab::of(json);
    let limit = 2 * (vocab.len + added.len() + decoder.as_ref().map_or(0, BTreeMap::len)) + 1024;
    let check = |file: &Path, largest: Option<usize>, limit: usize| {
        let id = largest.unwrap_or(0);
        ensure!(id < limit, "the token id {id} in {} is far past the vocabulary of {}; correct it", file.display(), vocab.len);
        Ok(())
    };
    check(path, vocab.ids.values().copied().chain(added.iter().map(|token| token.id)).max(), limit)?;

    if let Some(decoder) = decoder {
        check(&folder.join(SETTINGS), decoder.keys().copied().max(), limit)?;
        // These classes build their added tokens from the settings, so a stale token in `tokenizer.json` gives up its id.
        if matches!(class, Class::Gpt2 | Class::Llama | Class::Qwen2) {
            let is_replaced = |token: &AddedToken| decoder.get(&token.id).is_some_and(|new| new.content != token.content);
            added.retain(|token| vocab.ids.contains_key(&*token.content) || !is_replaced(token));
        }
        added.extend(decoder.into_iter().map(|(id, token)| AddedToken { id, ..token }));
    } else {
        // `added_tokens_decoder` took the place of these two files.
        settings.0.extend(read(folder, SPECIAL_TOKENS, Ok)?.0);
        let old: BTreeMap<String, usize> = read(folder, ADDED_TOKENS, |json| Ok(serde_json::from_value(json.0.into())?))?;
        check(&folder.join(ADDED_TOKENS), old.values().copied().max(), limit + 2 * old.len())?;
        let (ids, texts): (HashSet<_>, HashSet<_>) = added.iter().map(|token| (token.id, token.content.clone())).unzip();
        let specials = HashSet::<_>::from_iter(special_tokens(&settings).map(|token| token.content));
        let old = old.into_iter().filter(|(content, id)| !ids.contains(id) && !texts.contains(content));
        added.extend(old.map(|(content, id)| AddedToken {
            id,
            special: specials.contains(&content),
            content,
            ..AddedToken::default()
        }));
    }

    let is_known = |text: &str| vocab.ids.contains_key(text) || added.iter().any(|token| token.content == text);
    let defaults = class.default_tokens().iter().copied().filter(|(_, text)| is_known(text));
    for (name, text) in inherited.named.iter().map(|(name, text)| (&**name, &**text)).chain(defaults) {
        settings.0.entry(name).or_insert(text.into());
    }
    let named: BTreeMap<_, _> = named_tokens(&settings).map(|(name, token)| (name.to_owned(), token.content)).collect();
    let added = number(added, &settings, named.get("eos_token"), &vocab);
    json.0.insert("added_tokens".into(), json!(added));
    Ok(Conventions { named, template: read_template(folder, &settings)?.or(inherited.template) })
}

/// Parses one of the folder's files, which has no keys if it does not exist.
fn read<T>(folder: &Path, name: &str, parse: impl FnOnce(Json) -> Result<T>) -> Result<T> {
    let path = folder.join(name);
    parse(Json::read_optional(&path)?).with_context(|| path.display().to_string())
}

pub(super) fn read_added(json: &Json) -> Result<Vec<AddedToken>> {
    Ok(json.get("added_tokens")?.unwrap_or_default())
}

/// The tokens of the `model` in a `tokenizer.json`.
struct Vocab<'a> {
    ids: HashMap<&'a str, usize>,
    len: usize,
}

impl<'a> Vocab<'a> {
    fn of(json: &'a Json) -> Self {
        let ids: HashMap<_, _> = match json.0.get("model").map(|model| &model["vocab"]) {
            Some(Value::Object(ids)) => ids.iter().filter_map(|(text, id)| Some((&**text, id.as_u64()? as usize))).collect(),
            // Unigram lists each piece with its score.
            Some(Value::Array(pieces)) => {
                pieces.iter().zip(0..).filter_map(|(piece, id)| Some((piece[0].as_str()?, id))).collect()
            }
            _ => HashMap::new(),
        };
        Self { len: ids.len(), ids }
    }
}

/// `bos_token` and its like, with the names that a chat template knows them by.
fn named_tokens(settings: &Json) -> impl Iterator<Item = (&str, AddedToken)> {
    let standard = NAMES.iter().filter_map(|&name| settings.0.get_key_value(name));
    let others = settings.0.iter().filter(|(name, _)| name.ends_with("_token") && !NAMES.contains(&name.as_str()));
    let extra = settings.0.get(LISTS[0]).and_then(Value::as_object).into_iter().flatten();
    standard.chain(others).chain(extra).filter_map(|(name, value)| Some((name.as_str(), AddedToken::special(value)?)))
}

fn special_tokens(settings: &Json) -> impl Iterator<Item = AddedToken> {
    let listed = LISTS.iter().filter_map(|&key| settings.0.get(key)?.as_array()).flatten();
    named_tokens(settings).map(|(_, token)| token).chain(listed.filter_map(AddedToken::special))
}

/// One entry for each text, with the flags of its last listing and the id that the `tokenizers` library will give it.
fn number(listed: Vec<AddedToken>, settings: &Json, eos: Option<&String>, vocab: &Vocab) -> Vec<AddedToken> {
    let (mut tokens, mut places) = (Vec::<AddedToken>::new(), HashMap::new());
    for token in listed {
        match *places.entry(token.content.clone()).or_insert(tokens.len()) {
            place if place < tokens.len() => tokens[place] = AddedToken { id: tokens[place].id, ..token },
            _ => tokens.push(token),
        }
    }
    tokens.sort_by_key(|token| token.id);
    tokens.extend(special_tokens(settings).filter(|token| places.insert(token.content.clone(), 0).is_none()));
    tokens.retain(|token| !token.content.is_empty());
    let mut next_id = vocab.len;
    for token in &mut tokens {
        token.id = vocab.ids.get(&*token.content).copied().unwrap_or_else(|| {
            next_id += 1;
            next_id - 1
        });
        token.normalized.get_or_insert(!token.special);
        // A message could otherwise end its own turn.
        token.special |= Some(&token.content) == eos || ends_turn(&token.content);
    }
    tokens
}

/// Some classes decide on the space before a text from `add_prefix_space` and `legacy`, whatever `tokenizer.json` says.
fn set_space_prefix(json: &mut Json, settings: &Json, class: Class) -> Result<()> {
    let adds_space = json.0.get("pre_tokenizer").is_some_and(|step| step["add_prefix_space"] == true);
    let add_prefix_space = settings.get::<bool>("add_prefix_space")?;
    match class {
        Class::Llama => {
            let prefix = match (add_prefix_space, settings.get("legacy")?) {
                (Some(false), _) => SpacePrefix::Never,
                (_, Some(true)) => SpacePrefix::UnlessPresent,
                _ => SpacePrefix::FirstOnly,
            };
            json.0.extend(Json::from(sentencepiece_steps(prefix)).0);
        }
        Class::Gpt2 if add_prefix_space == Some(true) || adds_space => {
            let mut step = byte_level(true);
            step["add_prefix_space"] = add_prefix_space.unwrap_or(false).into();
            json.0.insert("pre_tokenizer".into(), step);
        }
        Class::Qwen2 => settings.refuse(&["add_prefix_space"])?,
        _ => {}
    }
    Ok(())
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a template, or a list of names and templates")]
enum Templates {
    One(String),
    List(Vec<NamedTemplate>),
    Map(BTreeMap<String, String>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

fn read_template(folder: &Path, settings: &Json) -> Result<Option<String>> {
    if let Some(path) = [NAMED_TEMPLATE, TEMPLATE].map(|name| folder.join(name)).into_iter().find(|path| path.exists()) {
        return file::read_text(&path).map(Some);
    }
    let stated = |json: &Json| {
        let template = match json.get("chat_template")? {
            None => return Ok(None),
            Some(Templates::One(template)) => Some(template),
            Some(Templates::List(all)) => all.into_iter().find(|one| one.name == "default").map(|one| one.template),
            Some(Templates::Map(mut all)) => all.remove("default"),
        };
        template.context("no `chat_template` is named `default`; save the one to use as chat_template.jinja").map(Some)
    };
    match stated(settings).with_context(|| folder.join(SETTINGS).display().to_string())? {
        None => read(folder, PROCESSOR_TEMPLATE, |json| stated(&json)),
        template => Ok(template),
    }
}

impl Lexicon {
    pub fn conventions(&self) -> Conventions {
        let named = [("bos_token", self.bos), ("eos_token", self.eos)].into_iter();
        let named = named.filter_map(|(key, id)| Some((key.into(), self.text(id)?.into())));
        Conventions { named: named.collect(), template: self.template.clone() }
    }
}
