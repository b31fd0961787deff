//! From the names in a folder to those of the text-only model.

use crate::model::Family;

/// What a multimodal model's files put in place of `model.`.
const LANGUAGE_MODEL: [&str; 2] = ["language_model.model.", "model.language_model."];
/// Some fine-tunes of a multimodal model keep its config, and store these under the text-only model's names.
const TEXT_MODULES: [&str; 5] = ["model.embed_tokens", "model.layers.", "model.per_layer_", "model.norm.", "lm_head."];
/// The layers that draft further tokens.
const DRAFT: &str = "mtp.";
/// FP8 files calibrate the rounding of activations with these, which shadelm does not round so.
const ACTIVATION_SCALES: [&str; 2] = [".activation_scale", ".input_scale"];

/// `None` for a tensor that is not read: a buffer, a draft layer, or part of another tower.
pub fn text_name(family: Family, is_wrapped: bool, stored: &str) -> Option<String> {
    if stored.starts_with(DRAFT) || family.buffers.iter().chain(&ACTIVATION_SCALES).any(|ending| stored.ends_with(ending)) {
        return None;
    }
    let stored = &family.aliases.iter().fold(stored.to_owned(), |name, (alias, own)| name.replace(alias, own));
    if let Some(rest) = LANGUAGE_MODEL.iter().find_map(|prefix| stored.strip_prefix(prefix)) {
        return Some(format!("{}{rest}", family.prefix));
    }
    let name = stored.strip_prefix("language_model.").unwrap_or(stored);
    if is_wrapped {
        return TEXT_MODULES.iter().any(|module| name.starts_with(module)).then(|| name.into());
    }
    let is_whole = name.starts_with(family.prefix) || name.starts_with("lm_head.");
    Some(if is_whole { name.into() } else { format!("{}{name}", family.prefix) })
}
