//! What the name of a GGUF file in a repository says about it.

use crate::format::gguf_split::part_names;

pub fn is_gguf(name: &str) -> bool {
    name.to_lowercase().ends_with(".gguf")
}

/// Whether a GGUF file has `tag` as a word of its name, in any letter case, as for llama.cpp's `owner/name:Q4_K_M`.
pub fn has_tag(name: &str, tag: &str) -> bool {
    let (name, tag) = (format!("/{}", name.to_lowercase()), tag.to_lowercase());
    let is_word = |at: usize| name[..at].ends_with(['/', '-', '.', '_']) && name[at + tag.len()..].starts_with(['-', '.']);
    is_gguf(&name) && name.match_indices(&tag).any(|(at, _)| is_word(at))
}

/// Whether it is a model or a part of one, and no helper such as a vision projector or a draft head.
pub fn is_model(name: &str) -> bool {
    let file = name.rsplit('/').next().unwrap_or(name);
    let is_helper = ["imatrix", "mtp-", "eagle3-", "dflash-", "dspark-"].iter().any(|word| file.starts_with(word));
    is_gguf(name) && !is_helper && !name.contains("mmproj")
}

/// Whether it is a whole model, or the first part of one.
pub fn starts_a_model(name: &str) -> bool {
    is_model(name) && part_names(name).is_none_or(|parts| parts[0] == name)
}
