//! What a row means: a text, a chat, or two answers of which one is preferred.

use super::{
    columns::{RecordSettings, Roles, as_text, is_set},
    rows::Fields,
    turn::{Turn, decoded, tools, turns},
};
use crate::text::{ChatOptions, Message};
use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

pub enum Record {
    Text(String),
    Chat(Chat),
    /// The chosen chat and the rejected one. Only the turns in which they differ are trained.
    Pair(Box<[Chat; 2]>),
    /// The chosen text and the rejected one, which start with the same prompt.
    TextPair([String; 2]),
}

#[derive(Clone, Default)]
pub struct Chat {
    pub turns: Vec<Turn>,
    pub options: ChatOptions,
    /// It was given as a prompt and a completion in plain strings, which need no chat template.
    pub is_plain: bool,
}

impl Record {
    /// The record, and the keys with content that the user's columns leave out of it.
    pub fn parse(fields: &Fields, settings: &RecordSettings) -> Result<(Self, Vec<String>)> {
        let mut roles = Roles::new(fields, settings);
        // A script that fills in a template often keeps Alpaca's columns beside the text that it made from them.
        let is_text = roles.has("text") && !(roles.has_by_name("prompt") && roles.has_by_name("completion"));
        let record = if roles.has("chosen") && roles.has("rejected") {
            pair(&mut roles)?
        } else if let Some(messages) = roles.read("messages")? {
            Self::Chat(Chat::default().then("messages", messages)?.with_context_of(&mut roles)?)
        } else if is_text && let Some(text) = roles.read("text")? {
            let Value::String(text) = text else { bail!("`text` is not a string") };
            Self::Text(text)
        } else if let (Some(prompt), Some(completion)) = (roles.read("prompt")?, roles.read("completion")?) {
            Self::Chat(Chat::of_prompt(prompt)?.answered("completion", completion)?.with_context_of(&mut roles)?)
        } else {
            return Err(roles.no_record());
        };
        let is_filled_in = roles.has("prompt") && roles.has("completion");
        roles.left_out(|value| record.repeats(value, is_filled_in)).map(|left_out| (record, left_out))
    }

    fn chats(&self) -> &[Chat] {
        match self {
            Self::Chat(chat) => std::slice::from_ref(chat),
            Self::Pair(chats) => &chats[..],
            Self::Text(_) | Self::TextPair(_) => &[],
        }
    }

    /// The texts in the record, without any template.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        let own = match self {
            Self::Text(text) => std::slice::from_ref(text),
            Self::TextPair(texts) => &texts[..],
            Self::Chat(_) | Self::Pair(_) => &[],
        };
        let messages = self.chats().iter().flat_map(|chat| &chat.turns).map(|turn| &turn.message);
        own.iter().chain(messages.flat_map(|message| [&message.reasoning_content, &message.content])).map(String::as_str)
    }

    /// Whether the record already holds what another field has.
    ///
    /// A part of a text counts only if it `is_filled_in` from a prompt and a completion. A label or a span may be in it by chance.
    fn repeats(&self, value: &Value, is_filled_in: bool) -> bool {
        match (self, value) {
            (Self::Text(_) | Self::TextPair(_), Value::String(part)) if is_filled_in => {
                self.texts().any(|text| text.contains(part.trim()))
            }
            (Self::Chat(Chat { is_plain: true, .. }), _) => false,
            (_, Value::String(part)) => self.texts().any(|text| text.trim() == part.trim()),
            (_, list) => {
                turns(list.clone()).is_ok_and(|turns| self.chats().iter().any(|chat| shared(&chat.turns, &turns) == turns.len()))
            }
        }
    }
}

/// How many messages two chats start with in common.
fn shared(a: &[Turn], b: &[Turn]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a.message == b.message).count()
}

/// `chosen` and `rejected` are answers to a `prompt` or to `messages`, or else each is a whole chat or a whole text.
fn pair(roles: &mut Roles) -> Result<Record> {
    let [chosen, rejected] = [roles.read("chosen")?, roles.read("rejected")?].map(Option::unwrap_or_default);
    let is_whole = turns(chosen.clone()).is_ok_and(|turns| turns.iter().any(|turn| turn.message.role == "user"));
    let start = if is_whole && !chosen.is_string() && !roles.peek("prompt")?.is_some_and(|prompt| is_before(&prompt, &chosen)) {
        Chat::default()
    } else if let Some(prompt) = roles.read("prompt")? {
        Chat::of_prompt(prompt)?
    } else if let Some(messages) = roles.read("messages")? {
        Chat::default().then("messages", messages)?.untrained()
    } else if let (Some(chosen), Some(rejected)) = (as_text(&chosen), as_text(&rejected)) {
        return Ok(Record::TextPair([chosen, rejected]));
    } else {
        bail!("`chosen` and `rejected` answer nothing; add a `prompt`")
    };
    let mut side = |role, answer| start.clone().answered(role, answer)?.with_context_of(roles);
    let mut chats = [side("chosen", chosen)?, side("rejected", rejected)?];
    let common = shared(&chats[0].turns, &chats[1].turns);
    for chat in &mut chats {
        // Real data has pairs whose answers are the same. They add a constant to the loss, as they do in TRL.
        let common = common.min(chat.turns.len().saturating_sub(1));
        chat.turns[..common].iter_mut().for_each(|turn| turn.trained = false);
    }
    Ok(Record::Pair(chats.into()))
}

/// Whether `prompt` is a list of messages that `answer` goes on from, and does not repeat.
fn is_before(prompt: &Value, answer: &Value) -> bool {
    let lists = turns(prompt.clone()).ok().zip(turns(answer.clone()).ok());
    prompt.is_array() && lists.is_some_and(|(prompt, answer)| shared(&prompt, &answer) == 0)
}

impl Chat {
    fn of_prompt(prompt: Value) -> Result<Self> {
        match as_text(&prompt) {
            Some(text) => Ok(Self { turns: vec![Message::user(text).into()], is_plain: true, ..Self::default() }),
            None => Ok(Self::default().then("prompt", prompt)?.untrained()),
        }
    }

    fn untrained(mut self) -> Self {
        self.turns.iter_mut().for_each(|turn| turn.trained = false);
        self
    }

    fn then(mut self, role: &str, messages: Value) -> Result<Self> {
        self.turns.extend(turns(messages).with_context(|| format!("`{role}`"))?);
        Ok(Self { is_plain: false, ..self })
    }

    fn answered(mut self, role: &str, answer: Value) -> Result<Self> {
        let Some(text) = as_text(&answer) else { return self.then(role, answer) };
        self.turns.push(Message::assistant(text).into());
        Ok(self)
    }

    /// Adds the fields that stand beside the messages.
    fn with_context_of(mut self, roles: &mut Roles) -> Result<Self> {
        let has_system = self.turns.first().is_some_and(|turn| turn.message.role == "system");
        if !has_system && let Some(system) = roles.read("system")?.filter(is_set) {
            self.turns.insert(0, Message::system(as_text(&system).context("`system` is not a string")?).into());
        }
        if let Some(list) = roles.read("tools")?.filter(is_set) {
            self.options.tools = tools(list).context("`tools`")?;
        }
        if let Some(variables) = roles.read("chat_template_kwargs")?.filter(is_set) {
            let variables = decoded(variables).context("`chat_template_kwargs`")?;
            ensure!(variables.is_object(), "`chat_template_kwargs` is not an object");
            self.options.chat_template_kwargs = serde_json::from_value(variables)?;
        }
        Ok(self)
    }
}
