//! The names of a Hugging Face tokenizer's files.

pub const TOKENIZER: &str = "tokenizer.json";
pub const SETTINGS: &str = "tokenizer_config.json";
pub const TEMPLATE: &str = "chat_template.jinja";
pub const NAMED_TEMPLATE: &str = "additional_chat_templates/default.jinja";
pub const PROCESSOR_TEMPLATE: &str = "chat_template.json";
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub const ADDED_TOKENS: &str = "added_tokens.json";
/// The files that are read beside a `tokenizer.json`.
pub const COMPANIONS: [&str; 6] = [SETTINGS, SPECIAL_TOKENS, ADDED_TOKENS, PROCESSOR_TEMPLATE, TEMPLATE, NAMED_TEMPLATE];
