//! A `tokenizer.json`: writing it with its settings, and finding the lexicon that it describes.

use super::{
    Conventions, Kind, Lexicon, Method, SETTINGS, SpacePrefix, Split, Stripping, TEMPLATE, TOKENIZER, byte_piece,
    lexicon::{padding, scores_by_merge},
    settings::{AddedToken, read_added},
    to_json::gemma_pre_tokenizer,
};
use crate::format::{file, json::Json};
use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use std::{collections::HashMap, io::Write, path::Path};

pub(super) fn write(json: &Json, Conventions { named, template }: Conventions, folder: &Path) -> Result<()> {
    file::write_atomically(&folder.join(TOKENIZER), |out| Ok(serde_json::to_writer(out, json)?))?;
    if let Some(template) = template {
        file::write_atomically(&folder.join(TEMPLATE), |out| Ok(out.write_all(template.as_bytes())?))?;
    }
    // This class takes `tokenizer.json` as it is, where a family's own would rebuild parts of it.
    let settings = json!({
        "tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": false,
        "add_bos_token": first_token(json).is_some(),
    });
    Json::from(settings).with(Some(json!(named).into())).write(&folder.join(SETTINGS))
}

/// The token that the `post_processor` puts before a text.
fn first_token(json: &Json) -> Option<&str> {
    steps(json.0.get("post_processor")?).iter().find_map(|step| step["single"][0]["SpecialToken"]["id"].as_str())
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
    let (merges, added) = (Vec::from_iter(merges), read_added(&json)?);
    let ids_where =
        |flag: fn(&AddedToken) -> bool| added.iter().filter(|token| flag(token)).map(|token| token.id as u32).collect();
    let stripping = Stripping { left: ids_where(|token| token.lstrip), right: ids_where(|token| token.rstrip) };
    let is_sentencepiece = model.get("byte_fallback")? == Some(true);
    let tokens = read_tokens(added, &model, is_sentencepiece)?;
    let ids: HashMap<&str, u32> = tokens.iter().zip(0..).map(|(token, id)| (token.0.as_str(), id)).collect();

    let part = |key| steps(json.0.get(key).unwrap_or(&Value::Null));
    let (normalizers, mut splitters) = (part("normalizer"), part("pre_tokenizer"));
    let method = if is_sentencepiece {
        let is_gemma = !normalizers.is_empty() && splitters.pop_if(|step| **step == gemma_pre_tokenizer()).is_some();
        let spells_spaces = |step: &&Value| {
            step["prepend"] == "▁" || step["replacement"] == "▁" || step["pattern"]["String"] == " " && step["content"] == "▁"
        };
        ensure!(
            normalizers.iter().chain(&splitters).all(spells_spaces),
            "its `normalizer` or `pre_tokenizer` is not SentencePiece's"
        );
        let prefix = |step: &&Value| match step["type"].as_str()? {
            "Prepend" => Some(SpacePrefix::Always),
            "Metaspace" if step["add_prefix_space"] != false => {
                SpacePrefix::of_scheme(step["prepend_scheme"].as_str().unwrap_or("always"))
            }
            _ => None,
        };
        match normalizers.iter().chain(&splitters).find_map(prefix).unwrap_or(SpacePrefix::Never) {
            SpacePrefix::Never if is_gemma => Method::Ranks { merges },
            prefix => Method::Scores { scores: scores_by_merge(&tokens, &merges), prefix },
        }
    } else {
        let is_it =
            |split: &Split| steps(&split.pre_tokenizer()).iter().map(split_settings).eq(splitters.iter().map(split_settings));
        // Two rules differ only in this setting.
        let ignores_merges = model.is_set("ignore_merges");
        let found = Split::NAMES.into_iter().map(|(_, split)| split).filter(is_it);
        let Some(split) = found.max_by_key(|split| split.ignores_merges() == ignores_merges) else {
            bail!("its `pre_tokenizer` is none of {}", Split::NAMES.map(|(name, _)| name).join(", "));
        };
        ensure!(
            normalizers.iter().all(|step| step["type"] == "NFC" && split.normalizes()),
            "its `normalizer` fits no other format"
        );
        Method::Merges { merges, split }
    };

    let first = first_token(&json);
    let bos = conventions.named.get("bos_token").map(String::as_str).or(first).and_then(|text| ids.get(text).copied());
    let eos = conventions.eos_candidates().find_map(|text| ids.get(text).copied().filter(|&id| tokens[id as usize].1.is_whole()));
    Ok(Lexicon { add_bos: first.is_some(), template: conventions.template, tokens, method, stripping, bos, eos })
}

fn read_tokens(added: Vec<AddedToken>, model: &Json, is_sentencepiece: bool) -> Result<Vec<(String, Kind)>> {
    let (vocab, unknown) = (model.require::<HashMap<String, usize>>("vocab")?, model.get::<String>("unk_token")?);
    let size = vocab.len();
    let plain = vocab.into_iter().map(|(text, id)| {
        let kind = if is_sentencepiece && byte_piece(&text).is_some() { Kind::Byte } else { Kind::Normal };
        (id, text, kind)
    });
    // Gemma 3 lists runs of `▁` as added tokens. Only merges can make them of spaces, and llama.cpp would print the marks.
    let added =
        added.into_iter().filter(|token| !(is_sentencepiece && token.id < size && token.content.chars().all(|mark| mark == '▁')));
    let added = added.map(|token| (token.id, token.content, if token.special { Kind::Control } else { Kind::Added }));
    let mut tokens = Vec::new();
    for (id, text, kind) in plain.chain(added) {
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

/// The settings that decide where a pre-tokenizer cuts, with its defaults filled in.
fn split_settings(step: &&Value) -> Value {
    let flags = [step["use_regex"] != false, step["add_prefix_space"] == true, step["individual_digits"] == true];
    // Each character is in some match of these patterns, so to keep only the matches is to isolate them.
    let isolates = step["behavior"] == if step["invert"] == true { "Removed" } else { "Isolated" };
    let pattern = step["pattern"]["Regex"].as_str().map(|pattern| pattern.replace('\r', r"\r").replace('\n', r"\n"));
    json!([step["type"], pattern, isolates, flags])
}
