//! The rules by which byte-level tokenizers cut a text into words, which no merge crosses.

use serde_json::{Value, json};

/// The parts that the patterns share: a character that may lead a word, English contractions, and whitespace.
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    Gpt2,
    SmolLm,
    Llama3,
    /// Llama 3's words, all of which go through the merges.
    Dbrx,
    Qwen2,
    Qwen35,
    Gpt4o,
    Tekken,
    DeepSeekCoder,
}

impl Split {
    /// The values of GGUF's `tokenizer.ggml.pre`. A rule's first name is the one that is written.
    pub const NAMES: [(&str, Self); 16] = [
        ("gpt-2", Self::Gpt2),
        ("smollm", Self::SmolLm),
        ("llama-bpe", Self::Llama3),
        ("llama3", Self::Llama3),
        ("llama-v3", Self::Llama3),
        ("falcon3", Self::Llama3),
        ("lfm2", Self::Llama3),
        ("dbrx", Self::Dbrx),
        ("qwen2", Self::Qwen2),
        ("megrez", Self::Qwen2),
        ("deepseek-r1-qwen", Self::Qwen2),
        ("qwen35", Self::Qwen35),
        ("gpt-4o", Self::Gpt4o),
        ("tekken", Self::Tekken),
        ("pixtral", Self::Tekken),
        ("deepseek-coder", Self::DeepSeekCoder),
    ];

    /// Whether the text is put in Unicode's NFC first.
    pub fn normalizes(self) -> bool {
        matches!(self, Self::Qwen2 | Self::Qwen35)
    }

    /// Whether a word that is a token skips the merges.
    pub fn ignores_merges(self) -> bool {
        matches!(self, Self::Llama3 | Self::Tekken)
    }

    /// Whether llama.cpp starts a prompt with BOS where the file does not say.
    pub fn adds_bos(self) -> bool {
        matches!(self, Self::Llama3 | Self::Tekken)
    }

    /// The rule as the `pre_tokenizer` of a `tokenizer.json`.
    pub fn pre_tokenizer(self) -> Value {
        let matches =
            |pattern: &str| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        let digits = json!({"type": "Digits", "individual_digits": true});
        let by_case = |ending: &str| format!("{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}");
        let words = match self {
            Self::Gpt2 => return byte_level(true),
            Self::SmolLm => return sequence(vec![digits, byte_level(true)]),
            Self::DeepSeekCoder => {
                let patterns = [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u{4e00}-\u{9fa5}\u{800}-\u{4e00}\u{ac00}-\u{d7ff}]+"];
                return sequence(patterns.map(matches).into_iter().chain([digits, byte_level(false)]).collect());
            }
            Self::Llama3 | Self::Dbrx => format!(r"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"),
            Self::Qwen2 => format!(r"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"),
            Self::Qwen35 => format!(r"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*"),
            Self::Gpt4o => by_case(&format!("{CONTRACTION}?")) + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*",
            Self::Tekken => by_case("") + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*",
        };
        sequence(vec![matches(&format!("{words}|{SPACES}")), byte_level(false)])
    }
}

fn sequence(steps: Vec<Value>) -> Value {
    json!({"type": "Sequence", "pretokenizers": steps})
}

pub fn byte_level(use_regex: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex})
}
