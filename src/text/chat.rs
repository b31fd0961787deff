//! Conversations, written out as a model was trained to see them.

#[cfg(test)]
mod tests;

use super::Vocabulary;
use crate::checkpoint::tokenizer::llama2c::{BOS, EOS};
use anyhow::{Context, Result, bail};
use minijinja::{
    Environment, ErrorKind, Value, context,
    syntax::SyntaxConfig,
    value::{Kwargs, Serde},
};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashSet};

/// Steps that a template may take. It comes from a stranger, and must not loop for ever.
const FUEL: u64 = 20_000_000;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    pub role: String,
    pub content: String,
}

impl Message {
    pub fn system(content: impl Into<String>) -> Self {
        Self { role: "system".into(), content: content.into() }
    }

    pub fn user(content: impl Into<String>) -> Self {
        Self { role: "user".into(), content: content.into() }
    }

    pub fn assistant(content: impl Into<String>) -> Self {
        Self { role: "assistant".into(), content: content.into() }
    }
}

pub(super) enum Chat {
    Template(Template),
    /// `[INST] … [/INST]`, for tokenizers whose special tokens have no text.
    Llama2,
}

/// A Jinja template, rendered as `transformers` does.
#[derive(Default)]
pub(super) struct Template {
    pub source: String,
    /// `bos_token` and its like.
    pub variables: BTreeMap<String, String>,
    /// The text of each special token.
    pub specials: Vec<String>,
}

impl Chat {
    pub fn encode(&self, vocabulary: &dyn Vocabulary, messages: &[Message]) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        match self {
            Self::Template(template) => template.encode(vocabulary, messages, &mut ids)?,
            Self::Llama2 => encode_llama2(vocabulary, messages, &mut ids)?,
        }
        Ok(ids)
    }
}

fn encode_llama2(vocabulary: &dyn Vocabulary, messages: &[Message], ids: &mut Vec<u32>) -> Result<()> {
    const ORDER: &str = "Llama 2's chat format takes an optional system message, then user and assistant in turn, the user last";
    let (mut system, turns) = match messages {
        [first, rest @ ..] if first.role == "system" => (Some(format!("<<SYS>>\n{}\n<</SYS>>\n\n", first.content)), rest),
        _ => (None, messages),
    };
    let roles = ["user", "assistant"].into_iter().cycle();
    if turns.len().is_multiple_of(2) || turns.iter().zip(roles).any(|(turn, role)| turn.role != role) {
        bail!(ORDER);
    }
    for exchange in turns.chunks(2) {
        ids.push(BOS);
        vocabulary.encode(&format!("[INST] {}{} [/INST]", system.take().unwrap_or_default(), exchange[0].content), true, ids)?;
        if let Some(Message { content, .. }) = exchange.get(1) {
            // An answer starts with a space, which encoding adds again.
            vocabulary.encode(content.strip_prefix(' ').unwrap_or(content), true, ids)?;
            ids.push(EOS);
        }
    }
    Ok(())
}

impl Template {
    /// Special tokens in the messages pass through the template in disguise. Only those that it writes itself remain.
    fn encode(&self, vocabulary: &dyn Vocabulary, messages: &[Message], ids: &mut Vec<u32>) -> Result<()> {
        let disguises = self.disguises(messages)?;
        let hide = |text: &String| disguises.iter().fold(text.clone(), |text, (special, mask)| text.replace(special, mask));
        let hidden: Vec<_> = messages.iter().map(|m| Message { role: hide(&m.role), content: hide(&m.content) }).collect();
        let text = self.render(&hidden).context("the chat template failed")?;

        let found = self.specials.iter().flat_map(|special| text.match_indices(special.as_str()));
        let mut found: Vec<_> = found.map(|(start, special)| (start, start + special.len())).collect();
        found.sort_unstable();
        // Text is encoded whole wherever it can be, as a tokenizer may treat its start differently.
        let (mut done, mut from) = (0, 0);
        for (start, end) in found.into_iter().chain([(text.len(), text.len())]) {
            let between = text.get(from..start).unwrap_or_default();
            if disguises.iter().any(|(_, mask)| between.contains(mask)) {
                let shown = disguises.iter().fold(between.to_owned(), |text, (special, mask)| text.replace(mask, special));
                vocabulary.encode(&text[done..from], false, ids)?;
                vocabulary.encode(&shown, true, ids)?;
                done = start;
            }
            from = from.max(end);
        }
        vocabulary.encode(&text[done..], false, ids)
    }

    /// Each special token that the messages spell, with a private-use character that occurs nowhere.
    fn disguises(&self, messages: &[Message]) -> Result<Vec<(&str, String)>> {
        let texts = || messages.iter().flat_map(|message| [&message.role, &message.content]);
        let taken: HashSet<char> = texts().chain([&self.source]).flat_map(|text| text.chars()).collect();
        let mut masks = ('\u{f0000}'..).filter(|mask| !taken.contains(mask)).take_while(|&mask| mask < char::MAX);
        let spelled = self.specials.iter().filter(|special| texts().any(|text| text.contains(*special)));
        spelled.map(|special| Ok((special.as_str(), masks.next().context("too many private-use characters")?.into()))).collect()
    }

    fn render(&self, messages: &[Message]) -> Result<String> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.set_fuel(Some(FUEL));
        jinja.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        jinja.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(|error| invalid(error.to_string()))
        });
        // Jinja's own filter escapes for HTML.
        jinja.add_filter("tojson", |value: Value, indent: Option<Value>, options: Kwargs| match value.as_str() {
            Some(text) => Ok(serde_json::Value::from(text).to_string().into()),
            None => minijinja::filters::tojson(&value, indent, options),
        });
        for (name, text) in &self.variables {
            jinja.add_global(name, text.clone());
        }
        let inputs = context! { messages => Serde(messages), add_generation_prompt => true, tools => Value::from(()) };
        Ok(jinja.render_named_str("chat_template", &self.source, inputs)?)
    }
}

fn invalid(message: String) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message)
}
