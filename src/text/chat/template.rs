//! A model's Jinja template, rendered as `transformers` does.

use super::Message;
use crate::text::Vocabulary;
use anyhow::{Context, Result, anyhow};
use jiff::ZonedDateTime;
use minijinja::{
    Environment, ErrorKind, Value, context,
    syntax::SyntaxConfig,
    value::{Kwargs, Serde},
};
use std::{
    collections::{BTreeMap, HashSet},
    sync::OnceLock,
};

/// Steps that a template may take. It comes from a stranger, and must not loop for ever.
const FUEL: u64 = 20_000_000;
const NAME: &str = "chat_template";
const CLOCK: &str = "strftime_now";

/// Each special token that a chat spells, with the private-use character that stands in for it.
type Disguises<'a> = [(&'a str, String)];

pub struct Template {
    pub source: String,
    /// `bos_token` and its like.
    variables: BTreeMap<String, String>,
    /// The text of each special token.
    specials: Vec<String>,
    /// What it takes for now, in place of the real time.
    time: Option<ZonedDateTime>,
    /// Compiled at its first use, so that a model with a bad template still continues plain text.
    jinja: OnceLock<Result<Environment<'static>, minijinja::Error>>,
}

impl Template {
    pub fn new(source: String, variables: BTreeMap<String, String>, specials: Vec<String>) -> Self {
        Self { source, variables, specials, time: None, jinja: OnceLock::new() }
    }

    /// The same template with its clock stopped, if it reads one.
    pub fn at(&self, time: ZonedDateTime) -> Option<Self> {
        let stopped =
            || Self { time: Some(time), ..Self::new(self.source.clone(), self.variables.clone(), self.specials.clone()) };
        self.source.contains(CLOCK).then(stopped)
    }

    /// Special tokens in the messages pass through the template in disguise. Only those that it writes itself remain.
    pub fn hide(&self, messages: &[Message]) -> Result<(Vec<Message>, Box<Disguises<'_>>)> {
        let texts = || messages.iter().flat_map(|message| [&message.role, &message.content]);
        let taken: HashSet<char> =
            texts().chain([&self.source]).flat_map(|text| text.chars()).filter(|&c| c >= '\u{f0000}').collect();
        let mut masks = ('\u{f0000}'..).filter(|mask| !taken.contains(mask)).take_while(|&mask| mask < char::MAX);
        let spelled = self.specials.iter().filter(|special| texts().any(|text| text.contains(*special)));
        let disguises = spelled.map(|special| Some((special.as_str(), masks.next()?.into())));
        let disguises: Box<Disguises> = disguises.collect::<Option<_>>().context("too many private-use characters")?;
        let hide = |text: &String| disguises.iter().fold(text.clone(), |text, (special, mask)| text.replace(special, mask));
        Ok((messages.iter().map(|m| Message { role: hide(&m.role), content: hide(&m.content) }).collect(), disguises))
    }

    /// With `asking`, the text ends where the assistant's next answer starts.
    pub fn render(&self, messages: &[Message], asking: bool) -> Result<String> {
        let jinja =
            self.jinja.get_or_init(|| self.compile()).as_ref().map_err(|error| anyhow!("the chat template failed: {error}"))?;
        let inputs = context! { messages => Serde(messages), add_generation_prompt => asking, tools => Value::from(()) };
        jinja.get_template(NAME)?.render(inputs).context("the chat template failed")
    }

    /// As [`Self::render`], from the end of the content of message number `index`.
    pub fn render_after(&self, index: usize, messages: &[Message], asking: bool) -> Result<String> {
        let mut marked = messages.to_vec();
        // No disguise is this character.
        marked[index].content = char::MAX.into();
        Ok(self.render(&marked, asking)?.rsplit_once(char::MAX).context("the chat template leaves a message out")?.1.to_owned())
    }

    /// Appends the ids of a rendered text, in which each disguise is plain text again.
    pub fn encode(&self, vocabulary: &dyn Vocabulary, text: &str, disguises: &Disguises, ids: &mut Vec<u32>) -> Result<()> {
        // Text is encoded whole wherever it can be, as a tokenizer may treat its start differently.
        if disguises.is_empty() {
            return vocabulary.encode(text, false, ids);
        }
        let (mut done, mut from) = (0, 0);
        for (start, end) in self.find_specials(text).into_iter().chain([(text.len(), text.len())]) {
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

    /// The length of `text` up to and with the first token that may end a turn.
    pub fn end_of_turn(&self, text: &str) -> Option<usize> {
        let tokens = self.specials.iter().chain(self.variables.get("eos_token")).filter(|token| !token.is_empty());
        tokens.filter_map(|token| Some(text.find(token)? + token.len())).min()
    }

    /// Where each special token starts and ends, in order.
    fn find_specials(&self, text: &str) -> Vec<(usize, usize)> {
        let found = self.specials.iter().flat_map(|special| text.match_indices(special.as_str()));
        let mut found = Vec::from_iter(found.map(|(start, special)| (start, start + special.len())));
        found.sort_unstable();
        found
    }

    fn compile(&self) -> Result<Environment<'static>, minijinja::Error> {
        let (mut jinja, time) = (Environment::new(), self.time.clone());
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.set_fuel(Some(FUEL));
        jinja.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        jinja.add_function(CLOCK, move |format: &str| {
            let time = time.clone().unwrap_or_else(ZonedDateTime::now);
            jiff::fmt::strtime::format(format, &time).map_err(|error| invalid(error.to_string()))
        });
        // Templates ask this of `tools`, and in Python `None` is not.
        jinja.add_test("iterable", |value: &Value| !value.is_none() && minijinja::tests::is_iterable(value));
        // Jinja's own filter escapes for HTML.
        jinja.add_filter("tojson", |value: Value, indent: Option<Value>, options: Kwargs| match value.as_str() {
            Some(text) => Ok(serde_json::Value::from(text).to_string().into()),
            None => minijinja::filters::tojson(&value, indent, options),
        });
        for (name, text) in &self.variables {
            jinja.add_global(name.clone(), text.clone());
        }
        jinja.add_template_owned(NAME, self.source.clone())?;
        Ok(jinja)
    }
}

fn invalid(message: String) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message)
}
