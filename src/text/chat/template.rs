//! A model's Jinja template, rendered as `transformers` does.

use super::{Capabilities, jinja};
use crate::text::{
    ChatOptions, Message, Vocabulary,
    tokenizer_files::{Conventions, end_tokens::ends_turn},
};
use anyhow::{Context, Result, anyhow, ensure};
use jiff::ZonedDateTime;
use minijinja::{Environment, Value, value::Serde};
use serde_json::Value as Json;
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
    capabilities: OnceLock<Capabilities>,
    /// The time that the template sees in place of the clock's.
    time: Option<ZonedDateTime>,
    /// Compiled at its first use, so that a model with a bad template still continues plain text.
    jinja: OnceLock<Result<Environment<'static>, String>>,
}

impl Template {
    /// `None` for a base model.
    pub fn new(Conventions { named, template }: Conventions, specials: Vec<String>) -> Option<Self> {
        let (control_tokens, capabilities, jinja) = Default::default();
        Some(Self { source: template?, variables: named, specials, control_tokens, capabilities, time: None, jinja })
    }

    /// The same template with its clock stopped, if it reads one.
    pub fn at(&self, time: ZonedDateTime) -> Option<Self> {
        self.source.contains(jinja::CLOCK).then(|| Self { time: Some(time), jinja: OnceLock::new(), ..self.clone() })
    }

    pub fn capabilities(&self) -> &Capabilities {
        self.capabilities.get_or_init(|| {
            let render = |messages: &[_], tools: &[_]| self.render_json(messages, tools, &ChatOptions::default(), false);
            Capabilities::probe(&self.source, &self.specials, |messages, tools| render(messages, tools).unwrap_or_default())
        })
    }

    /// The special tokens that the template may write, and those that end a turn. A message with one could forge a turn.
    fn control_tokens(&self) -> &[String] {
        self.control_tokens.get_or_init(|| {
            // A template may put a token together from a role, as in `'<|' + role + '|>'`.
            let chat = ["system", "user", "assistant", "user", "assistant", "tool"];
            let chat = chat.map(|role| Message::new(role, "a"));
            let render = |chat| self.render(chat, &ChatOptions::default(), true).ok();
            let samples = [&chat[..2], &chat[1..4], &chat[3..]].into_iter().filter_map(render);
            let named = ["bos_token", "eos_token"].iter().filter_map(|&name| self.variables.get(name).cloned());
            let written = Vec::from_iter(samples.chain(named).chain([self.source.clone(), self.capabilities().marks()]));
            let is_control = |token: &&String| ends_turn(token) || written.iter().any(|text| text.contains(*token));
            self.specials.iter().filter(is_control).cloned().collect()
        })
    }

    /// Escapes the control tokens in a chat, so that only those that the template itself writes become tokens.
    pub fn escape(&self, messages: &mut [Message], options: &mut ChatOptions) -> Result<Box<Escapes<'_>>> {
        let mut each_text = |visit: &mut dyn FnMut(&mut String)| {
            messages.iter_mut().for_each(|message| message.each_text(visit));
            options.each_text(visit);
        };
        let mut all = String::new();
        each_text(&mut |text| all.extend([text, "\0"]));
        let taken: HashSet<char> = all.chars().chain(self.source.chars()).filter(|&c| c >= '\u{f0000}').collect();
        let mut stand_ins = ('\u{f0000}'..).filter(|stand_in| !taken.contains(stand_in)).take_while(|&stand_in| stand_in < MARK);
        let spelled = self.control_tokens().iter().filter(|special| all.contains(*special));
        let escapes = spelled.map(|special| Some((special.as_str(), stand_ins.next()?.into())));
        let escapes: Box<Escapes> = escapes.collect::<Option<_>>().context("too many private-use characters")?;
        each_text(&mut |text| escapes.iter().for_each(|(special, stand_in)| *text = text.replace(special, stand_in)));
        Ok(escapes)
    }

    /// With `add_generation_prompt`, the text ends where the assistant's next answer starts.
    pub fn render(&self, messages: &[Message], options: &ChatOptions, add_generation_prompt: bool) -> Result<String> {
        let capabilities = self.capabilities();
        let (messages, tools) = capabilities.adapt(messages, options)?;
        let messages = Vec::from_iter(messages.iter().map(|message| capabilities.to_json(message)));
        let mut text = self.render_json(&messages, &tools, options, add_generation_prompt)?;
        // A template that has no switch for its reasoning gets an empty one.
        let is_off = options.chat_template_kwargs.get(ChatOptions::ENABLE_THINKING).is_some_and(|flag| flag == false);
        if add_generation_prompt && is_off && capabilities.reasons && !self.source.contains(ChatOptions::ENABLE_THINKING) {
            let opened = text.trim_end().strip_suffix(capabilities.reasoning.open.trim());
            text = [opened.unwrap_or(&text), &capabilities.write_reasoning("")].concat();
        }
        Ok(text)
    }

    fn render_json(
        &self,
        messages: &[Json],
        tools: &[Json],
        options: &ChatOptions,
        add_generation_prompt: bool,
    ) -> Result<String> {
        let jinja = self.jinja.get_or_init(|| self.compile().map_err(|error| error.to_string()));
        let jinja = jinja.as_ref().map_err(|error| anyhow!("the chat template failed: {error}"))?;
        let mut inputs = BTreeMap::from([("documents", Value::from(()))]);
        inputs.extend(options.chat_template_kwargs.iter().map(|(name, value)| (name.as_str(), Serde(value).into())));
        for (name, value) in [
            ("messages", Serde(messages).into()),
            ("tools", Serde((!tools.is_empty()).then_some(tools)).into()),
            ("add_generation_prompt", add_generation_prompt.into()),
        ] {
            ensure!(inputs.insert(name, value).is_none(), "`{name}` cannot be set through `chat_template_kwargs`");
        }
        jinja.get_template(NAME)?.render(Value::from(inputs)).context("the chat template failed")
    }

    /// As [`Self::render`], but fails if the last message makes no difference to the text.
    pub fn render_checked(&self, messages: &[Message], options: &ChatOptions, add_generation_prompt: bool) -> Result<String> {
        const ADVICE: &str = "put a Jinja template in chat_template.jinja in the model's folder, or name a tokenizer \
            with `Options::tokenizer`";
        let is_name = !self.source.contains('{') && self.source.len() < 64;
        ensure!(!is_name, "the chat template is only the name `{}`; {ADVICE}", self.source.trim());
        let (text, mut marked) = (self.render(messages, options, add_generation_prompt)?, messages.to_vec());
        let last = marked.last_mut().context("a chat needs at least one message")?;
        last.tool_calls.last_mut().map_or(&mut last.content, |call| &mut call.name).push(MARK);
        let role = last.role.clone();
        ensure!(
            self.render(&marked, options, add_generation_prompt).ok().is_none_or(|other| other != text),
            "the chat template leaves out the last message, whose role is `{role}`; use a role that it knows, or {ADVICE}"
        );
        Ok(text)
    }

    /// As [`Self::render`], cut in two at the end of the content of message number `index`.
    pub fn render_split(
        &self,
        index: usize,
        messages: &[Message],
        options: &ChatOptions,
        add_generation_prompt: bool,
    ) -> Result<(String, String)> {
        let mut marked = messages.to_vec();
        marked[index].content.push(MARK);
        let text = self.render(&marked, options, add_generation_prompt)?;
        let (before, after) = text.rsplit_once(MARK).context("the chat template leaves a message out")?;
        Ok((before.into(), after.into()))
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
