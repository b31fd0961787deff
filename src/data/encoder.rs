//! Turns one record into token ids and their loss mask.

use super::{
    columns::{RecordSettings, TooLong},
    example::Example,
    record::{Chat, Record},
    tokens::check_ids,
};
use crate::text::{ChatOptions, Exchange, Tokenizer};
use anyhow::{Result, bail, ensure};

/// What turning records into tokens needs to know of a model and of a command.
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
    /// The most that `longest` could be.
    pub context: usize,
    pub settings: &'a RecordSettings,
    /// Whether a preference pair keeps its rejected answer. If not, it is an example of the chosen one.
    pub keeps_pairs: bool,
    /// Whether the ids go into a shard, which has no loss mask. Only texts are then taken.
    pub is_for_shard: bool,
    /// Tells the user what was passed over, cut or left out.
    pub note: &'a (dyn Fn(String) + Sync),
}

impl<'a> Reader<'a> {
    /// A reader with no limit on an example's length.
    pub fn new(tokenizer: Option<&'a Tokenizer>, vocab: usize, end_tokens: &'a [u32]) -> Self {
        let (longest, context, settings) = (usize::MAX, usize::MAX, RecordSettings::DEFAULT);
        Self { tokenizer, vocab, end_tokens, longest, context, settings, keeps_pairs: false, is_for_shard: false, note: &drop }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// It can be read in pieces.
    Text,
    /// An answer, which must stay with its prompt.
    Answer,
    /// The chosen example and then the rejected one.
    Pair,
}

pub struct Encoded {
    /// There are none if the record is too long and was not truncated.
    pub examples: Vec<Example>,
    pub kind: Kind,
    /// If the record is too long, the tokens that it needs. Counting stops soon after the context.
    pub too_long: Option<usize>,
}

pub struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    reader: &'a Reader<'a>,
    /// The token that follows a text or a plain completion, so that the model learns to stop.
    end: Option<u32>,
}

impl<'a> Encoder<'a> {
    pub fn new(tokenizer: &'a Tokenizer, reader: &'a Reader) -> Self {
        let own = tokenizer.eos().filter(|eos| reader.end_tokens.is_empty() || reader.end_tokens.contains(eos));
        Self { tokenizer, reader, end: own.or(reader.end_tokens.first().copied()) }
    }

    pub fn encode(&self, record: &Record) -> Result<Encoded> {
        ensure!(
            !self.reader.is_for_shard || matches!(record, Record::Text(_)),
            "a shard cannot mark the answers in such a record; give this file itself to `train`"
        );
        let (mut examples, mut kind) = match record {
            Record::Text(text) => (vec![self.text(text)?], Kind::Text),
            Record::Chat(chat) => (self.chat(chat)?, Kind::Answer),
            Record::Pair(chats) => (vec![self.one_example(&chats[0])?, self.one_example(&chats[1])?], Kind::Pair),
            Record::TextPair([chosen, rejected]) => (without_prompt([self.text(chosen)?, self.text(rejected)?])?, Kind::Pair),
        };
        if kind == Kind::Pair && !self.reader.keeps_pairs {
            examples.truncate(1);
            kind = Kind::Answer;
        }
        for Example { ids, trained } in &examples {
            ensure!(trained.contains(&true), "it has no token to train on");
            check_ids(ids.iter().copied(), 0, self.reader.vocab)?;
        }
        let Reader { longest, settings, .. } = *self.reader;
        let too_long = examples.iter().map(Example::rows).max().filter(|&rows| rows > longest && kind != Kind::Text);
        if too_long.is_some() {
            examples.retain_mut(|Example { ids, trained }| {
                ids.truncate(longest + 1);
                trained.truncate(longest + 1);
                trained.contains(&true)
            });
            if settings.too_long != Some(TooLong::Truncate) || kind == Kind::Pair && examples.len() < 2 {
                examples.clear();
            }
        }
        Ok(Encoded { examples, kind, too_long })
    }

    fn text(&self, text: &str) -> Result<Example> {
        ensure!(!text.is_empty(), "its text is empty");
        Ok(Example::of_text(&self.ended(self.tokenizer.encode_prompt(text)?)))
    }

    fn one_example(&self, chat: &Chat) -> Result<Example> {
        let Ok([example]) = <[_; 1]>::try_from(self.chat(chat)?) else {
            bail!(
                "`chosen` and `rejected` differ in several answers, and the chat template rewrites earlier ones; keep one answer"
            )
        };
        Ok(example)
    }

    /// Each answer follows the very tokens that would ask for it at inference. Where a template rewrites earlier
    /// turns, as Qwen3's drops their reasoning, that takes more than one example.
    fn chat(&self, chat @ Chat { turns, options, is_plain }: &Chat) -> Result<Vec<Example>> {
        if *is_plain && !self.tokenizer.has_own_template() {
            return Ok(vec![self.completion(chat)?]);
        }
        let messages = Vec::from_iter(turns.iter().map(|turn| turn.message.clone()));
        let answers = Vec::from_iter((0..turns.len()).filter(|&index| turns[index].trained));
        let (mut examples, mut example) = (Vec::new(), Example::default());
        for exchange in self.tokenizer.encode_answers_with(&messages, options.clone(), &answers, self.end)? {
            let Exchange { restarts, prompt, answer } = exchange?;
            if restarts {
                examples.push(self.stopping(std::mem::take(&mut example)));
            }
            example.extend(&prompt, false);
            example.extend(&answer, true);
            // The rest could never be used, and each further restart would cost as much as the whole chat.
            if example.rows() > self.reader.context {
                break;
            }
        }
        ensure!(!example.ids.is_empty(), "it has no message of the assistant's to train on");
        examples.push(self.stopping(example));
        Ok(examples)
    }

    /// With no chat template, the completion continues the prompt.
    fn completion(&self, Chat { turns, options, .. }: &Chat) -> Result<Example> {
        let ([prompt, completion], true) = (&turns[..], *options == ChatOptions::default()) else {
            bail!(
                "`system` and `tools` need a chat template, and the model has none; give it one with `Job::chat_template = chatml`"
            )
        };
        let mut example = Example::default();
        example.extend(&self.tokenizer.encode_prompt(&prompt.message.content)?, false);
        example.extend(&self.ended(self.tokenizer.encode_continuation(&completion.message.content)?), true);
        Ok(example)
    }

    /// A base model with a template, such as Qwen's, does not stop at the end of a turn, so its own end token is appended.
    fn stopping(&self, mut example: Example) -> Example {
        if let (Some(end), Some(last)) = (self.end, example.ids.last())
            && *last != end
            && !self.reader.end_tokens.contains(last)
        {
            example.extend(&[end], true);
        }
        example
    }

    fn ended(&self, mut ids: Vec<u32>) -> Vec<u32> {
        ids.extend(self.end.filter(|end| ids.last() != Some(end)));
        ids
    }
}

/// Masks the tokens that two texts start with in common.
fn without_prompt(mut texts: [Example; 2]) -> Result<Vec<Example>> {
    let common = texts[0].ids.iter().zip(&texts[1].ids).take_while(|(a, b)| a == b).count();
    ensure!(common > 1, "`chosen` and `rejected` do not start with the same text; add the `prompt` that they answer");
    texts.iter_mut().for_each(|text| {
        let prompt = common.min(text.rows());
        text.trained[..prompt].fill(false);
    });
    Ok(texts.into())
}
