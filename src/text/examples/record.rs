//! One line of JSON Lines, to the tokens that the model sees and those that it learns.

use super::{Example, Reader};
use crate::text::{Message, Tokenizer, chat::Chat, continuation, tokens::check_ids};
use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value};

const SHAPES: &str = "a record has `messages`, `prompt` and `completion`, or `text`";
const LAYOUT: &str = "JSON Lines has one whole object on each line, with no commas between them and no list around them";
const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];
/// Beside a prompt, these would change what the model sees. Other keys, such as an id, are only notes.
const UNSUPPORTED: [&str; 5] = ["system", "tools", "functions", "images", "chat_template_kwargs"];

pub struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    reader: &'a Reader<'a>,
    /// Follows a text or a plain completion, so that the model learns to stop.
    end: Option<u32>,
}

/// A message, and whether it is an answer to learn.
type Turn = (Message, bool);

impl<'a> Encoder<'a> {
    pub fn new(tokenizer: &'a Tokenizer, reader: &'a Reader) -> Self {
        let own = tokenizer.eos.filter(|eos| reader.end_tokens.is_empty() || reader.end_tokens.contains(eos));
        Self { tokenizer, reader, end: own.or(reader.end_tokens.first().copied()) }
    }

    /// The line's examples, and whether they are plain text.
    pub fn encode(&self, line: &[u8]) -> Result<(Vec<Example>, bool)> {
        let record = parse(line)?;
        let unsupported = UNSUPPORTED.iter().find(|key| record.get(**key).is_some_and(is_set));
        let (examples, is_text) = match ["messages", "prompt", "completion", "text"].map(|key| record.get(key)) {
            [Some(_), ..] | [_, Some(_), Some(_), _] if let Some(key) = unsupported => {
                bail!("`{key}` is not supported; all that the model should see goes in the messages or the prompt")
            }
            [Some(messages), ..] => (self.chat(turns(messages).context("`messages`")?)?, false),
            [_, Some(prompt), Some(completion), _] => (self.pair(prompt, completion)?, false),
            [.., Some(text)] => (vec![self.text(text.as_str().context("`text` is not a string")?)?], true),
            _ => bail!("{SHAPES}, and this has values for {:?}", Vec::from_iter(record.keys())),
        };
        for Example { ids, trained } in &examples {
            ensure!(trained.contains(&true), "it has no token to train on");
            check_ids(ids.iter().copied(), 0, self.reader.vocab)?;
        }
        Ok((examples, is_text))
    }

    fn text(&self, text: &str) -> Result<Example> {
        ensure!(!text.is_empty(), "`text` is empty");
        Ok(Example::of_text(&self.ended(self.tokenizer.encode_prompt(text)?)))
    }

    /// One turn each for a model with a chat template, as `run --chat` has it. For any other, the one goes on from the other.
    fn pair(&self, prompt: &Value, completion: &Value) -> Result<Vec<Example>> {
        match (prompt, completion) {
            (Value::Array(_), Value::Array(_)) => {
                let context = turns(prompt).context("`prompt`")?.into_iter().map(|(message, _)| (message, false));
                self.chat(context.chain(turns(completion).context("`completion`")?).collect())
            }
            (Value::String(prompt), Value::String(completion)) => {
                if matches!(self.tokenizer.chat.as_deref(), Some(Chat::Template(_))) {
                    return self.chat(vec![(Message::user(prompt), false), (Message::assistant(completion), true)]);
                }
                let (vocabulary, mut example) = (&*self.tokenizer.vocabulary, Example::default());
                example.extend(&self.tokenizer.encode_prompt(prompt)?, false);
                example.extend(
                    &self.ended(continuation(vocabulary, completion, |text, ids| vocabulary.encode(text, false, ids))?),
                    true,
                );
                self.check_length(&example)?;
                Ok(vec![example])
            }
            _ => bail!("`prompt` and `completion` are both strings, or both lists of messages"),
        }
    }

    /// Each answer follows the very tokens that would ask for it at inference. Where a template rewrites earlier
    /// turns, as Qwen3's drops their reasoning, that takes more than one example.
    fn chat(&self, turns: Vec<Turn>) -> Result<Vec<Example>> {
        let chat = self.tokenizer.chat.as_ref().context(
            "the model has no chat template; take its Instruct version, or give it `text`, or `prompt` and `completion`",
        )?;
        let (messages, trained): (Vec<_>, Vec<_>) = turns.into_iter().unzip();
        let (mut examples, mut example) = (Vec::new(), Example::default());
        for index in (0..messages.len()).filter(|&index| trained[index]) {
            ensure!(index > 0, "the first message is the assistant's, and answers nothing");
            let [prompt, answer] = chat.encode_exchange(&*self.tokenizer.vocabulary, &messages[..=index], self.end)?;
            if !prompt.starts_with(&example.ids) {
                examples.push(self.stopping(std::mem::take(&mut example))?);
            }
            example.extend(&prompt[example.ids.len()..], false);
            example.extend(&answer, true);
            self.check_length(&example)?;
        }
        ensure!(!example.ids.is_empty(), "it has no message of the assistant's to train on");
        examples.push(self.stopping(example)?);
        Ok(examples)
    }

    /// A base model with a template, such as Qwen's, does not stop at the end of a turn. Its own end token then follows that.
    fn stopping(&self, mut example: Example) -> Result<Example> {
        if let (Some(end), Some(last)) = (self.end, example.ids.last())
            && *last != end
            && !self.reader.end_tokens.contains(last)
        {
            example.extend(&[end], true);
        }
        self.check_length(&example).map(|()| example)
    }

    fn ended(&self, mut ids: Vec<u32>) -> Vec<u32> {
        ids.extend(self.end.filter(|end| ids.last() != Some(end)));
        ids
    }

    fn check_length(&self, example: &Example) -> Result<()> {
        let (rows, Reader { longest, hint, .. }) = (example.ids.len().saturating_sub(1), self.reader);
        ensure!(
            rows <= *longest,
            "the example is too long: it needs at least {rows} tokens, and there is room for {longest}{hint}"
        );
        Ok(())
    }
}

/// An object without its null values.
fn parse(line: &[u8]) -> Result<Map<String, Value>> {
    let line = str::from_utf8(line).context("it is not UTF-8 text; unpack the file, or save it as UTF-8")?;
    ensure!(line.starts_with('{'), "it is not a JSON object; {LAYOUT}");
    let mut record: Map<String, Value> = serde_json::from_str(line).map_err(|error| {
        // The parser saw one line, and calls it line 1.
        anyhow!("it is not valid JSON: {}; {LAYOUT}", error.to_string().replace("line 1 column", "column"))
    })?;
    record.retain(|_, value| !value.is_null());
    Ok(record)
}

fn is_set(value: &Value) -> bool {
    !(value.is_null() || *value == "" || value.as_array().is_some_and(Vec::is_empty))
}

fn turns(list: &Value) -> Result<Vec<Turn>> {
    let list = list.as_array().context("it is not a list")?;
    list.iter().zip(1..).map(|(message, number)| turn(message).with_context(|| format!("message {number}"))).collect()
}

fn turn(message: &Value) -> Result<Turn> {
    let role = message["role"].as_str().context("it has no `role`")?.to_lowercase();
    ensure!(ROLES.contains(&role.as_str()), "its role is `{role}`, and the roles are {}", ROLES.join(", "));
    let mut keys = message.as_object().into_iter().flatten();
    if let Some((key, _)) = keys.find(|(key, value)| !["role", "content", "weight"].contains(&key.as_str()) && is_set(value)) {
        bail!("`{key}` is not supported");
    }
    let content = match &message["content"] {
        Value::String(text) => Some(text.clone()),
        Value::Array(parts) => parts.iter().map(|part| part["text"].as_str()).collect(),
        _ => None,
    };
    let weight = if message["weight"].is_null() { Some(1.0) } else { message["weight"].as_f64() };
    ensure!(weight == Some(0.0) || weight == Some(1.0), "`weight` is 0 or 1");
    let trained = role == "assistant" && weight == Some(1.0);
    Ok((Message { role, content: content.context("its `content` is missing, or is not text")? }, trained))
}
