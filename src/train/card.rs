//! `README.md`: a model card with the base, the recipe and the results, as the Hugging Face hub shows it.

use super::{
    metrics::{Metric, Preference},
    record::{Identity, Record},
};
use crate::{data::HUB_PREFIX, format::file, hub::Id};
use anyhow::Result;
use serde_json::{Value, json};
use std::{collections::BTreeSet, fmt::Write, fs, io::Write as _, path::Path};

const CARD: &str = "README.md";
const MARK: &str = "<!-- shadelm writes this card at each save. Delete this line to keep your changes. -->";
/// Files of data that are named.
const MAX_FILES: usize = 20;

/// Writes the card of the weights after `record.step` into `staging`, unless the user has a card in `folder`.
pub fn write(staging: &Path, folder: &Path, record: &Record, metrics: &[Metric]) -> Result<()> {
    let own = folder.join(CARD);
    if own.exists() && !fs::read_to_string(own).is_ok_and(|card| card.contains(MARK)) {
        return Ok(());
    }
    let card = text(record, metrics)?;
    file::write_atomically(&staging.join(CARD), |out| Ok(out.write_all(card.as_bytes())?))
}

fn text(record @ Record { recipe, step, .. }: &Record, metrics: &[Metric]) -> Result<String> {
    // A card gets published, so it names no folder of this machine. Names stand in JSON's quotes, where they stay text.
    let public = |Identity { name, .. }: &Identity| match Path::new(name).file_name() {
        Some(file) if Path::new(name).exists() => file.to_string_lossy().into_owned(),
        _ => name.clone(),
    };
    let base = Id::parse(&record.model.name).filter(|_| !Path::new(&record.model.name).exists());
    let data_sets = record.data.iter().filter_map(|file| file.name.strip_prefix(HUB_PREFIX));
    let data_sets = BTreeSet::from_iter(data_sets.map(|path| Vec::from_iter(path.split(['/', '@']).take(2)).join("/")));
    let (library, kind) = if recipe.lora.is_some() { ("peft", "A LoRA adapter") } else { ("transformers", "A language model") };
    let tags = ["shadelm"].into_iter().chain(recipe.lora.map(|_| "lora")).chain(recipe.beta.map(|_| "dpo"));

    let mut card = format!("---\nlibrary_name: {library}\npipeline_tag: text-generation\ntags: {}\n", Value::from_iter(tags));
    if let Some(base) = base {
        writeln!(card, "base_model: {}", json!(base.repo))?;
    }
    if !data_sets.is_empty() {
        writeln!(card, "datasets: {}", json!(data_sets))?;
    }
    let objective = if recipe.beta.is_some() { "on preference pairs with DPO" } else { "to predict the next token" };
    writeln!(card, "---\n{MARK}\n\n# {kind}\n\nshadelm trained it {objective}, for {step} of {} steps.\n", recipe.steps)?;

    writeln!(card, "## Results\n\n| Step | Loss | Measured on |\n|---|---|---|")?;
    let validations = || metrics.iter().filter(|metric| matches!(metric, Metric::Validation { .. }));
    let best = validations().find(|metric| record.best.is_some_and(|best| best.step == metric.step()));
    let mut shown = Vec::from_iter([validations().next(), best, validations().next_back()].into_iter().flatten());
    shown.dedup();
    for metric in shown.into_iter().chain(metrics.iter().rfind(|metric| matches!(metric, Metric::Step { .. }))) {
        let (loss, data) = match *metric {
            Metric::Validation { val_loss, .. } if Some(metric) == best => (val_loss, "the validation data; the best step"),
            Metric::Validation { val_loss, .. } => (val_loss, "the validation data"),
            Metric::Step { loss, .. } => (loss, "that step's batch"),
        };
        let rewards =
            metric.preference().map(|Preference { margin, accuracy }| format!(" (margin {margin:.3}, accuracy {accuracy:.3})"));
        writeln!(card, "| {} | {loss:.4}{} | {data} |", metric.step(), rewards.unwrap_or_default())?;
    }

    let files = |files: &[Identity]| Vec::from_iter(files.iter().take(MAX_FILES).map(public));
    let inputs = json!({"model": public(&record.model), "files": record.data.len(), "data": files(&record.data), "val": files(&record.val)});
    let [inputs, recipe] = [serde_json::to_string_pretty(&inputs)?, serde_json::to_string_pretty(recipe)?];
    write!(card, "\n## Base and data\n\n```json\n{inputs}\n```\n\n## Recipe\n\n```json\n{recipe}\n```\n")?;
    Ok(card)
}
