//! How each family writes its reasoning and its tool calls. The parser, the grammar and the writer all read these tables.

/// The marks around an answer's reasoning.
#[derive(Debug, PartialEq)]
pub struct ReasoningSyntax {
    /// Whitespace at the ends of `open` and `close` is written, but not required.
    pub open: &'static str,
    pub close: &'static str,
    /// What starts each later part of the answer, and says nothing.
    pub next_part: &'static str,
    /// The headers that may come before text. The first is that of the final answer.
    pub text_headers: &'static [&'static str],
}

/// Qwen, DeepSeek and LFM. It is also the generic form.
pub const THINK: ReasoningSyntax =
    ReasoningSyntax { open: "<think>\n", close: "\n</think>\n\n", next_part: "", text_headers: &[] };

pub const REASONING_SYNTAXES: [&ReasoningSyntax; 4] = [
    // gpt-oss
    &ReasoningSyntax {
        open: "<|channel|>analysis<|message|>",
        close: "<|end|>",
        next_part: "<|start|>assistant",
        text_headers: &["<|channel|>final<|message|>", "<|channel|>commentary<|message|>"],
    },
    // Gemma 4
    &ReasoningSyntax { open: "<|channel>thought\n", close: "\n<channel|>", ..THINK },
    // Ministral
    &ReasoningSyntax { open: "[THINK]", close: "[/THINK]", ..THINK },
    &THINK,
];

/// Calls are written as `open`, then each as `before_name NAME after_name ARGUMENTS close` with `between` between them, then `end`.
#[derive(Debug, PartialEq)]
pub struct CallSyntax {
    /// Any of these opens the calls, anywhere in the text.
    pub open: &'static [&'static str],
    /// These could be ordinary text, so they open a call only at the start of the text, and before a declared name.
    pub open_at_start: &'static [&'static str],
    pub before_name: &'static str,
    pub after_name: &'static [&'static str],
    pub arguments: Notation,
    pub close: &'static str,
    /// `None` if an answer has at most one call. Whitespace at its ends may vary.
    pub between: Option<&'static str>,
    pub end: &'static str,
}

/// How a call's arguments are written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Notation {
    /// `{"a": "x", "n": 2}`
    Json,
    /// `(a='x', n=2)`
    Python,
    /// `{a:<|"|>x<|"|>,n:2}`, with sorted keys. The field is the quote, and nothing is escaped.
    BareKeys(&'static str),
    /// `before_key KEY after_key VALUE after_value` for each, then `end`. Strings have no quotes, and other values are JSON.
    Tags { before_key: &'static str, after_key: &'static str, after_value: &'static str, end: &'static str },
}

/// Python's words for JSON's. Templates write either, in every notation but JSON itself.
pub const PYTHON_WORDS: [(&str, &str); 3] = [("True", "true"), ("False", "false"), ("None", "null")];

/// Hermes, Qwen2.5 and Qwen3. It is also the generic form.
pub const HERMES: CallSyntax = CallSyntax {
    open: &["<tool_call>"],
    open_at_start: &[],
    before_name: "\n{\"name\": \"",
    after_name: &["\", \"arguments\": "],
    arguments: Notation::Json,
    close: "}\n</tool_call>",
    between: Some("\n<tool_call>"),
    end: "",
};

/// LFM2
pub const PYTHON: CallSyntax = CallSyntax {
    open: &["<|tool_call_start|>["],
    arguments: Notation::Python,
    between: Some(", "),
    end: "]<|tool_call_end|>",
    ..PLAIN
};

const PLAIN: CallSyntax = CallSyntax { open: &[], before_name: "", after_name: &[""], close: "", between: None, ..HERMES };

pub const CALL_SYNTAXES: [&CallSyntax; 7] = [
    &HERMES,
    &PYTHON,
    // Qwen3.5, Qwen3-Coder and LFM3
    &CallSyntax {
        before_name: "\n<function=",
        after_name: &[">\n"],
        arguments: Notation::Tags {
            before_key: "<parameter=",
            after_key: ">\n",
            after_value: "\n</parameter>\n",
            end: "</function>",
        },
        close: "\n</tool_call>",
        ..HERMES
    },
    // Gemma 4
    &CallSyntax {
        open: &["<|tool_call>"],
        before_name: "call:",
        arguments: Notation::BareKeys("<|\"|>"),
        close: "<tool_call|>",
        between: Some("<|tool_call>"),
        ..PLAIN
    },
    // Ministral
    &CallSyntax { open: &["[TOOL_CALLS]"], after_name: &["[ARGS]"], between: Some("[TOOL_CALLS]"), ..PLAIN },
    // gpt-oss. Its template puts the name before the channel, and the model often after it.
    &CallSyntax {
        open: &["<|channel|>commentary to=functions.", "<|channel|>analysis to=functions."],
        open_at_start: &[" to=functions."],
        after_name: &[
            " <|constrain|>json<|message|>",
            "<|channel|>commentary json<|message|>",
            "<|channel|>commentary <|constrain|>json<|message|>",
            "<|message|>",
        ],
        ..PLAIN
    },
    // Llama 3
    &CallSyntax {
        open: &["<|python_tag|>{\"name\": \"", "<|python_tag|>{\"type\": \"function\", \"name\": \""],
        open_at_start: &["{\"name\": \"", "{\"type\": \"function\", \"name\": \""],
        after_name: &["\", \"parameters\": "],
        close: "}",
        ..PLAIN
    },
];

impl CallSyntax {
    /// Every way to write the start of a first call of `name`, up to its arguments.
    pub fn headers(&self, opens: &[&str], name: &str) -> Vec<String> {
        let ends = |open| self.after_name.iter().map(move |after| format!("{open}{}{name}{after}", self.before_name));
        opens.iter().flat_map(ends).collect()
    }
}

impl Notation {
    /// What the arguments start with, if there are any.
    pub fn start(self) -> &'static str {
        match self {
            Self::Json | Self::BareKeys(_) => "{",
            Self::Python => "(",
            Self::Tags { .. } => "<",
        }
    }
}
