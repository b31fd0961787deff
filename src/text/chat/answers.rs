//! A chat to train on: each answer after the very tokens that would ask for it at inference.

use super::Message;
use crate::text::Tokenizer;
use anyhow::{Context, Result, ensure};
use std::ops::RangeInclusive;

/// With no more answers than this, the chat is written out again for each.
const FEW_ANSWERS: usize = 8;

/// One answer, with what stands between it and the one before.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exchange {
    /// The template has rewritten earlier turns, so `prompt` is the whole chat so far and starts a new sequence.
    pub restarts: bool,
    /// The ids that ask for the answer.
    pub prompt: Vec<u32>,
    /// With the token that ends its turn.
    pub answer: Vec<u32>,
}

impl Tokenizer {
    /// An exchange for each of `answers`, which are rising indices of `messages`. `end` ends a turn where the template does not.
    ///
    /// Training data is the user's own, so the text of any special token in it is that token.
    pub fn encode_answers<'a>(
        &'a self,
        messages: &'a [Message],
        answers: &'a [usize],
        end: Option<u32>,
    ) -> Result<impl Iterator<Item = Result<Exchange>> + 'a> {
        let chat = self.chat.as_ref().context(
            "the model has no chat template; take its Instruct version, put a chat_template.jinja in its folder, or give it \
             `text`, or `prompt` and `completion`",
        )?;
        ensure!(answers.first() != Some(&0), "the first message is the assistant's, and answers nothing");
        let are_indices = answers.is_sorted_by(|a, b| a < b) && answers.last().is_none_or(|&last| last < messages.len());
        ensure!(are_indices, "the answers {answers:?} are not rising indices of {} messages", messages.len());

        let encode = move |turns: RangeInclusive<usize>| chat.exchange(&*self.vocabulary, &messages[turns], end);
        let appended = if answers.len() > FEW_ANSWERS { append(answers, encode) } else { None };
        let (left, mut sequence) = (if appended.is_some() { &[] } else { answers }, Vec::new());
        let from_the_start = left.iter().map(move |&index| {
            let [whole, answer] = encode(0..=index)?;
            let restarts = !whole.starts_with(&sequence);
            let prompt = whole[if restarts { 0 } else { sequence.len() }..].to_vec();
            sequence = whole;
            sequence.extend(&answer);
            Ok(Exchange { restarts, prompt, answer })
        });
        Ok(appended.into_iter().flatten().map(Ok).chain(from_the_start))
    }
}

/// The exchanges in linear time, if each turn only adds to the end of the chat.
///
/// What a turn adds is found from a chat of that exchange and the one before. The sum must be the whole chat's ids.
fn append(answers: &[usize], encode: impl Fn(RangeInclusive<usize>) -> Result<[Vec<u32>; 2]>) -> Option<Vec<Exchange>> {
    let [prompt, answer] = encode(0..=*answers.first()?).ok()?;
    let mut exchanges = vec![Exchange { restarts: false, prompt, answer }];
    for (&previous, &index) in answers.iter().zip(&answers[1..]) {
        let (before, [prompt, answer]) = (encode(previous - 1..=previous).ok()?.concat(), encode(previous - 1..=index).ok()?);
        exchanges.push(Exchange { restarts: false, prompt: prompt.strip_prefix(&before[..])?.to_vec(), answer });
    }
    let sum = exchanges.iter().flat_map(|exchange| [&exchange.prompt, &exchange.answer]).flatten();
    sum.eq(encode(0..=*answers.last()?).ok()?.iter().flatten()).then_some(exchanges)
}
