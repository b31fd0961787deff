//! `tokenizer.json`, with the settings and the chat template that lie beside it.

use super::{Kind, Lexicon, Method, Split, byte_piece, lexicon::padding, to_json::pre_tokenizer};
use crate::checkpoint::{file, json::Json};
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use std::{
    collections::{BTreeMap, HashMap},
    io::Write,
    path::Path,
};

pub const TOKENIZER: &str = "tokenizer.json";
pub const SETTINGS: &str = "tokenizer_config.json";
pub const TEMPLATE: &str = "chat_template.jinja";

/// How a tokenizer starts a prompt and writes out a chat.
pub struct Conventions {
    /// `bos_token` and its like.
    pub named: BTreeMap<String, String>,
    /// `None` leaves it to `tokenizer.json`.
    pub add_bos: Option<bool>,
    pub template: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a template, or a list of names and templates")]
enum Templates {
    One(String),
    Many(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

impl Conventions {
    pub(super) fn beside(path: &Path) -> Result<Self> {
        let (template, path) = (path.with_file_name(TEMPLATE), path.with_file_name(SETTINGS));
        let template = template.exists().then(|| file::read_text(&template)).transpose()?;
        Self::new(&Json::read_optional(&path)?, template).with_context(|| path.display().to_string())
    }

    fn new(settings: &Json, template: Option<String>) -> Result<Self> {
        // `bos_token` and its like are strings, or objects with a `content`.
        let named = settings.0.iter().filter(|(key, _)| key.ends_with("_token"));
        let named =
            named.filter_map(|(key, token)| Some((key.clone(), token.get("content").unwrap_or(token).as_str()?.to_owned())));
        let template = match if template.is_some() { None } else { settings.get("chat_template")? } {
            None => template,
            Some(Templates::One(template)) => Some(template),
            Some(Templates::Many(all)) => {
                Some(all.into_iter().find(|one| one.name == "default").context("no `chat_template` is named `default`")?.template)
            }
        };
        Ok(Self { named: named.collect(), add_bos: settings.get("add_bos_token")?, template })
    }
}

pub(super) fn write(lexicon: &Lexicon, folder: &Path) -> Result<()> {
    let (json, Conventions { named, add_bos, template }) = (lexicon.to_json()?, lexicon.conventions());
    file::write_atomically(&folder.join(TOKENIZER), |out| Ok(serde_json::to_writer(out, &json)?))?;
    if let Some(template) = template {
        file::write_atomically(&folder.join(TEMPLATE), |out| Ok(out.write_all(template.as_bytes())?))?;
    }
    // This class takes `tokenizer.json` as it is, where a family's own would rebuild parts of it.
    let settings =
        json!({"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": false, "add_bos_token": add_bos});
    Json::from(settings).with(Some(json!(named).into())).write(&folder.join(SETTINGS))
}

#[derive(Deserialize)]
struct Added {
    id: usize,
    content: String,
    #[serde(default)]
    special: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair([String; 2]),
}

/// Fails for the many pipelines that only a `tokenizer.json` can describe.
pub(super) fn to_lexicon(json: Json, conventions: Conventions) -> Result<Lexicon> {
    let model: Json = json.require("model")?;
    model.allow("type", &["BPE"])?;
    let merges = model.require::<Vec<Merge>>("merges")?.into_iter().map(|merge| match merge {
        Merge::Joined(joined) => joined,
        Merge::Pair(pair) => pair.join(" "),
    });
    let is_sentencepiece = model.get("byte_fallback")? == Some(true);
    let tokens = read_tokens(&json, &model, is_sentencepiece)?;
    let ids: HashMap<&str, u32> = tokens.iter().zip(0..).map(|(token, id)| (token.0.as_str(), id)).collect();

    let part = |key| steps(json.0.get(key).unwrap_or(&Value::Null));
    let (normalizers, splitters) = (part("normalizer"), part("pre_tokenizer"));
    let method = if is_sentencepiece {
        let spells_spaces = |step: &&Value| {
            step["prepend"] == "▁" || step["replacement"] == "▁" || step["pattern"]["String"] == " " && step["content"] == "▁"
        };
        ensure!(
            normalizers.iter().chain(&splitters).all(spells_spaces),
            "its `normalizer` or `pre_tokenizer` is not SentencePiece's"
        );
        let adds_space = |step: &&Value| {
            step["type"] == "Prepend"
                || step["type"] == "Metaspace" && step["prepend_scheme"] != "never" && step["add_prefix_space"] != false
        };
        // A token's score is its best merge's place in the list.
        let mut scores = vec![0.0; tokens.len()];
        for (rank, merge) in merges.enumerate().rev() {
            ids.get(merge.replacen(' ', "", 1).as_str()).inspect(|&&id| scores[id as usize] = -(rank as f32));
        }
        Method::Scores { scores, leading_space: normalizers.iter().chain(&splitters).any(adds_space) }
    } else {
        let is_it = |split: &Split| steps(&pre_tokenizer(*split)).iter().map(essence).eq(splitters.iter().map(essence));
        let Some(split) = [Split::Gpt2, Split::SmolLm, Split::Llama3, Split::Qwen2].into_iter().find(is_it) else {
            bail!("its `pre_tokenizer` is not that of GPT-2, SmolLM, Llama 3 or Qwen");
        };
        ensure!(
            normalizers.iter().all(|step| step["type"] == "NFC" && split == Split::Qwen2),
            "its `normalizer` fits no other format"
        );
        Method::Merges { merges: merges.collect(), split }
    };

    let first = part("post_processor").iter().find_map(|step| step["single"][0]["SpecialToken"]["id"].as_str());
    let named = |key| conventions.named.get(key).map(String::as_str);
    let (bos, eos) = (named("bos_token").or(first), named("eos_token").or(Some("</s>").filter(|_| is_sentencepiece)));
    let [bos, eos] = [bos, eos].map(|text| ids.get(text?).copied());
    Ok(Lexicon {
        add_bos: conventions.add_bos.unwrap_or(first.is_some()),
        template: conventions.template,
        tokens,
        method,
        bos,
        eos,
    })
}

fn read_tokens(json: &Json, model: &Json, is_sentencepiece: bool) -> Result<Vec<(String, Kind)>> {
    let (vocab, added): (HashMap<String, usize>, Vec<Added>) =
        (model.require("vocab")?, json.get("added_tokens")?.unwrap_or_default());
    let (most, unknown) = (2 * (vocab.len() + added.len()), model.get::<String>("unk_token")?);
    let plain = vocab.into_iter().map(|(text, id)| {
        let kind = if is_sentencepiece && byte_piece(&text).is_some() { Kind::Byte } else { Kind::Normal };
        (id, text, kind)
    });
    let added = added.into_iter().map(|token| (token.id, token.content, if token.special { Kind::Control } else { Kind::Added }));
    let mut tokens = Vec::new();
    for (id, text, kind) in plain.chain(added) {
        ensure!(id < most, "the id {id} is far past the other tokens");
        tokens.extend((tokens.len()..=id).map(padding));
        let kind = if is_sentencepiece && unknown.as_ref() == Some(&text) { Kind::Unknown } else { kind };
        tokens[id] = (text, kind);
    }
    Ok(tokens)
}

/// The steps of one stage of the pipeline, whether it is a sequence, one step or none.
fn steps(stage: &Value) -> Vec<&Value> {
    match ["normalizers", "pretokenizers", "processors"].iter().find_map(|key| stage[key].as_array()) {
        Some(inner) => inner.iter().flat_map(steps).collect(),
        None => Some(stage).filter(|stage| !stage.is_null()).into_iter().collect(),
    }
}

/// What decides where a pre-tokenizer cuts, with its defaults filled in.
fn essence(step: &&Value) -> Value {
    let flags =
        [step["use_regex"] != false, step["add_prefix_space"] == true, step["individual_digits"] == true, step["invert"] == true];
    json!([step["type"], step["pattern"], step["behavior"], flags])
}
