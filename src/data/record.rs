//! Turns one record of JSON Lines into token ids and their loss mask.

use super::{
    container::RECORD_SHAPES,
    example::Example,
    fields::{check_all_read, is_set, parse},
    tokens::check_ids,
};
use crate::text::{Exchange, Message, Tokenizer};
use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];

/// What turning records into tokens needs to know of a model.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    /// The model's tokenizer. Without one, only shards can be read.
    pub tokenizer: Option<&'a Tokenizer>,
    /// The size of the vocabulary. An id past it is refused.
    pub vocab: usize,
    /// The tokens that end the model's output.
    pub end_tokens: &'a [u32],
    /// The most tokens that an example with an answer may feed to the model.
    pub longest: usize,
    /// The end of the error for an example that exceeds `longest`, which says what to do.
    pub hint: &'a str,
}

pub struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    reader: &'a Reader<'a>,
    /// The token that follows a text or a plain completion, so that the model learns to stop.
    end: Option<u32>,
}

/// A message, and whether it is an answer to learn.
type Turn = (Message, bool);

impl<'a> Encoder<'a> {
    pub fn new(tokenizer: &'a Tokenizer, reader: &'a Reader) -> Self {
        let own = tokenizer.eos().filter(|eos| reader.end_tokens.is_empty() || reader.end_tokens.contains(eos));
        Self { tokenizer, reader, end: own.or(reader.end_tokens.first().copied()) }
    }

    /// The line's examples, and whether they are plain text.
    pub fn encode(&self, line: &[u8]) -> Result<(Vec<Example>, bool)> {
        let record = parse(line)?;
        let (examples, is_text) = match ["messages", "prompt", "completion", "text"].map(|key| record.get(key)) {
            [Some(messages), ..] => {
                let turns = turns(messages).context("`messages`")?;
                check_all_read(&record, &["messages"], |text| turns.iter().any(|(message, _)| message.content.trim() == text))?;
                (self.chat(turns)?, false)
            }
            [_, Some(prompt), Some(completion), _] => {
                check_all_read(&record, &["prompt", "completion"], |_| false)?;
                (self.pair(prompt, completion)?, false)
            }
            [.., Some(text)] => {
                let text = text.as_str().context("`text` is not a string")?;
                // A script that fills in a template often keeps the columns that it was made from.
                check_all_read(&record, &["text"], |part| text.contains(part))?;
                (vec![self.text(text)?], true)
            }
            _ => bail!("{RECORD_SHAPES}, and this has values for {:?}", Vec::from_iter(record.keys())),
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

    /// With a chat template, the prompt and the completion are one turn each. Without one, the completion continues the prompt.
    fn pair(&self, prompt: &Value, completion: &Value) -> Result<Vec<Example>> {
        match (prompt, completion) {
            (Value::Array(_), Value::Array(_)) => {
                let context = turns(prompt).context("`prompt`")?.into_iter().map(|(message, _)| (message, false));
                self.chat(context.chain(turns(completion).context("`completion`")?).collect())
            }
            (Value::String(prompt), Value::String(completion)) => {
                if self.tokenizer.has_own_template() {
                    return self.chat(vec![(Message::user(prompt), false), (Message::assistant(completion), true)]);
                }
                let mut example = Example::default();
                example.extend(&self.tokenizer.encode_prompt(prompt)?, false);
                example.extend(&self.ended(self.tokenizer.encode_continuation(completion)?), true);
                self.check_length(&example)?;
                Ok(vec![example])
            }
            _ => bail!("`prompt` and `completion` are both strings, or both lists of messages"),
        }
    }

    /// Each answer follows the very tokens that would ask for it at inference. Where a template rewrites earlier
    /// turns, as Qwen3's drops their reasoning, that takes more than one example.
    fn chat(&self, turns: Vec<Turn>) -> Result<Vec<Example>> {
        let (messages, trained): (Vec<_>, Vec<_>) = turns.into_iter().unzip();
        let answers = Vec::from_iter((0..messages.len()).filter(|&index| trained[index]));
        let (mut examples, mut example) = (Vec::new(), Example::default());
        for exchange in self.tokenizer.encode_answers(&messages, &answers, self.end)? {
            let Exchange { restarts, prompt, answer } = exchange?;
            if restarts {
                examples.push(self.stopping(std::mem::take(&mut example))?);
            }
            example.extend(&prompt, false);
            example.extend(&answer, true);
            self.check_length(&example)?;
        }
        ensure!(!example.ids.is_empty(), "it has no message of the assistant's to train on");
        examples.push(self.stopping(example)?);
        Ok(examples)
    }

    /// A base model with a template, such as Qwen's, does not stop at the end of a turn, so its own end token is appended.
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
    Ok((Message::new(role, content.context("its `content` is missing, or is not text")?), trained))
}
