//! A model's Jinja template, rendered as `transformers` does.

use super::jinja;
use crate::text::{
    Message, Vocabulary,
    tokenizer_files::{Conventions, end_tokens::ends_turn},
};
use anyhow::{Context, Result, anyhow, ensure};
use jiff::ZonedDateTime;
use minijinja::{Environment, Value, context, value::Serde};
use std::{
    collections::{BTreeMap, HashSet},
    sync::OnceLock,
};

const NAME: &str = "chat_template";
/// Marks a place in a message. No escape uses this character.
const MARK: char = char::MAX;

/// Each special token whose text is in a message, with the private-use character that stands in for it.
pub type Escapes<'a> = [(&'a str, String)];

#[derive(Clone)]
pub struct Template {
    pub source: String,
    /// `bos_token` and its like.
    variables: BTreeMap<String, String>,
    /// The text of each special token.
    specials: Vec<String>,
    /// The special tokens that give a chat its structure.
    control_tokens: OnceLock<Vec<String>>,
    /// The time that the template sees in place of the clock's.
    time: Option<ZonedDateTime>,
    /// Compiled at its first use, so that a model with a bad template still continues plain text.
    jinja: OnceLock<Result<Environment<'static>, String>>,
}

impl Template {
    /// `None` for a base model.
    pub fn new(Conventions { named, template }: Conventions, specials: Vec<String>) -> Option<Self> {
        let (control_tokens, jinja) = Default::default();
        Some(Self { source: template?, variables: named, specials, control_tokens, time: None, jinja })
    }

    /// The same template with its clock stopped, if it reads one.
    pub fn at(&self, time: ZonedDateTime) -> Option<Self> {
        self.source.contains(jinja::CLOCK).then(|| Self { time: Some(time), jinja: OnceLock::new(), ..self.clone() })
    }

    /// The special tokens that the template may write, and those that end a turn. A message with one could forge a turn.
    fn control_tokens(&self) -> &[String] {
        self.control_tokens.get_or_init(|| {
            // A template may put a token together from a role, as in `'<|' + role + '|>'`.
            let chat = ["system", "user", "assistant", "user", "assistant", "tool"];
            let chat = chat.map(|role| Message { role: role.into(), content: "a".into() });
            let samples = [&chat[..2], &chat[1..4], &chat[3..]].into_iter().filter_map(|chat| self.render(chat, true).ok());
            let named = ["bos_token", "eos_token"].iter().filter_map(|&name| self.variables.get(name).cloned());
            let written = Vec::from_iter(samples.chain(named).chain([self.source.clone()]));
            let is_control = |token: &&String| ends_turn(token) || written.iter().any(|text| text.contains(*token));
            self.specials.iter().filter(is_control).cloned().collect()
        })
    }

    /// Escapes the control tokens in the messages, so that only those that the template itself writes become tokens.
    pub fn escape(&self, messages: &[Message]) -> Result<(Vec<Message>, Box<Escapes<'_>>)> {
        let texts = || messages.iter().flat_map(|message| [&message.role, &message.content]);
        let taken: HashSet<char> =
            texts().chain([&self.source]).flat_map(|text| text.chars()).filter(|&c| c >= '\u{f0000}').collect();
        let mut stand_ins = ('\u{f0000}'..).filter(|stand_in| !taken.contains(stand_in)).take_while(|&stand_in| stand_in < MARK);
        let spelled = self.control_tokens().iter().filter(|special| texts().any(|text| text.contains(*special)));
        let escapes = spelled.map(|special| Some((special.as_str(), stand_ins.next()?.into())));
        let escapes: Box<Escapes> = escapes.collect::<Option<_>>().context("too many private-use characters")?;
        let escape =
            |text: &String| escapes.iter().fold(text.clone(), |text, (special, stand_in)| text.replace(special, stand_in));
        Ok((messages.iter().map(|m| Message { role: escape(&m.role), content: escape(&m.content) }).collect(), escapes))
    }

    /// With `add_generation_prompt`, the text ends where the assistant's next answer starts.
    pub fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        let jinja = self.jinja.get_or_init(|| self.compile().map_err(|error| error.to_string()));
        let jinja = jinja.as_ref().map_err(|error| anyhow!("the chat template failed: {error}"))?;
        let none = Value::from(());
        let inputs = context! { messages => Serde(messages), add_generation_prompt, tools => none.clone(), documents => none };
        jinja.get_template(NAME)?.render(inputs).context("the chat template failed")
    }

    /// As [`Self::render`], but fails if the last message makes no difference to the text.
    pub fn render_checked(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        const ADVICE: &str = "put a Jinja template in chat_template.jinja in the model's folder, or name a tokenizer \
            with `Options::tokenizer`";
        let is_name = !self.source.contains('{') && self.source.len() < 64;
        ensure!(!is_name, "the chat template is only the name `{}`; {ADVICE}", self.source.trim());
        let (text, mut marked) = (self.render(messages, add_generation_prompt)?, messages.to_vec());
        let last = marked.last_mut().context("a chat needs at least one message")?;
        last.content.push(MARK);
        let role = last.role.clone();
        ensure!(
            self.render(&marked, add_generation_prompt).ok().is_none_or(|other| other != text),
            "the chat template leaves out the last message, whose role is `{role}`; use a role that it knows, or {ADVICE}"
        );
        Ok(text)
    }

    /// As [`Self::render`], from the end of the content of message number `index`.
    pub fn render_after(&self, index: usize, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        let mut marked = messages.to_vec();
        marked[index].content = MARK.into();
        Ok(self
            .render(&marked, add_generation_prompt)?
            .rsplit_once(MARK)
            .context("the chat template leaves a message out")?
            .1
            .to_owned())
    }

    /// Appends the ids of a rendered text, in which each escaped token is encoded as plain text.
    pub fn encode(&self, vocabulary: &dyn Vocabulary, text: &str, escapes: &Escapes, ids: &mut Vec<u32>) -> Result<()> {
        // Text is encoded whole wherever it can be, as a tokenizer may treat its start differently.
        if escapes.is_empty() {
            return vocabulary.encode(text, false, ids);
        }
        let (mut done, mut from) = (0, 0);
        for (start, end) in self.find_specials(text).into_iter().chain([(text.len(), text.len())]) {
            let between = text.get(from..start).unwrap_or_default();
            if escapes.iter().any(|(_, stand_in)| between.contains(stand_in)) {
                let shown = escapes.iter().fold(between.to_owned(), |text, (special, stand_in)| text.replace(stand_in, special));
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
        let mut jinja = jinja::environment(self.time.clone())?;
        for (name, text) in &self.variables {
            jinja.add_global(name.clone(), text.clone());
        }
        // Python's Jinja reads every kind of line ending as `\n`, even within a string.
        let source = self.source.replace("\r\n", "\n").replace('\r', "\n");
        jinja.add_template_owned(NAME, jinja::without_generation_tags(&source))?;
        Ok(jinja)
    }
}
