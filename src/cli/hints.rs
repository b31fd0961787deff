//! The library's errors name options as Rust does, as in `` `Options::weights = q8` ``. Here they become flags: `--weights q8`.
//!
//! A hint is plain text so that it survives added context, and the trip from one rank to another.

use std::fmt::Display;

/// The types whose fields are the flags of the same names.
const OWNERS: [&str; 6] = ["Shape", "Options", "Job", "Recipe", "RecordSettings", "Conversion"];
const RENAMED: [(&str, &str); 7] = [
    ("truncate = true", "--truncate"),
    ("Lora::train_embeddings", "--train-embeddings"),
    ("Options::tokenizer", "-z"),
    ("Lora::rank", "--lora"),
    ("Lora::alpha", "--lora-alpha"),
    ("Lora::targets", "--lora-targets"),
    ("ServerSettings::api_keys", "--api-key"),
];

/// The error with its causes, and with a flag in place of each option.
pub fn with_flags(error: impl Display) -> String {
    let message = format!("{error:#}");
    let (mut shown, mut rest) = (String::new(), message.as_str());
    while let Some((before, after)) = rest.split_once('`') {
        let hint = after.split_once('`').and_then(|(quoted, after)| Some((flag(quoted)?, after)));
        let (text, after) = hint.unwrap_or(("`".into(), after));
        shown.extend([before, &text]);
        rest = after;
    }
    shown + rest
}

/// Puts a note of the library's on stderr.
pub fn note_with_flags(message: String) {
    super::console::note(with_flags(message));
}

fn flag(hint: &str) -> Option<String> {
    if let Some((_, flag)) = RENAMED.iter().find(|(option, _)| *option == hint) {
        return Some(flag.to_string());
    }
    if let Some((option, value)) = hint.split_once(" = ") {
        return Some(format!("{} {value}", flag(option)?));
    }
    let (owner, field) = hint.split_once("::")?;
    OWNERS.contains(&owner).then(|| format!("--{}", field.replace('_', "-")))
}

#[cfg(test)]
mod tests {
    use super::with_flags;

    #[test]
    fn options_become_flags_and_other_quotes_stay() {
        assert_eq!(with_flags("`a` or `Job::save_every = 0`, `Lora::rank`"), "`a` or --save-every 0, --lora");
        assert_eq!(with_flags("a`b: `Options::tokenizer`; `Vec::new` `"), "a`b: -z; `Vec::new` `");
    }
}
