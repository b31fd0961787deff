//! A chat to train on: each answer after the very tokens that would ask for it at inference.

use super::{ChatOptions, Message};
use crate::text::Tokenizer;
use anyhow::{Context, Result, ensure};
use std::{iter, ops::RangeInclusive};

/// When no more answers than this are left, the whole chat is rendered again for each of them.
const MAX_ANSWERS_RENDERED_EACH: usize = 8;

/// One answer, with the tokens between the previous answer and this one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exchange {
    /// The template has rewritten earlier turns, so `prompt` is the whole chat so far and starts a new sequence.
    pub restarts: bool,
    /// The ids that ask for the answer.
    pub prompt: Vec<u32>,
    /// The answer's ids, including the token that ends its turn.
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
        self.encode_answers_with(messages, ChatOptions::default(), answers, end)
    }

    /// As [`Self::encode_answers`], with tools and other inputs for the template. An answer includes its reasoning and its calls.
    pub fn encode_answers_with<'a>(
        &'a self,
        messages: &'a [Message],
        options: ChatOptions,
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

        let encode = move |turns: RangeInclusive<usize>| chat.exchange(&*self.vocabulary, &messages[turns], &options, end);
        let mut runs = Runs { encode, answers, sequence: Vec::new(), can_append: true };
        let run = move || (!runs.answers.is_empty()).then(|| runs.next().inspect_err(|_| runs.answers = &[]));
        Ok(iter::from_fn(run).flat_map(|run| run.map_or_else(|error| vec![Err(error)], |run| run.into_iter().map(Ok).collect())))
    }
}

/// Finds the exchanges a run at a time, where each in a run only adds to the end of the one before. The time that this takes
/// grows as the result does, where writing the chat out for each answer would be quadratic.
struct Runs<'a, F> {
    /// Gives the prompt and the answer for a chat of these messages alone.
    encode: F,
    /// The indices of the answers that are still to be encoded.
    answers: &'a [usize],
    /// The ids since the last restart.
    sequence: Vec<u32>,
    /// False once a turn has depended on more than the exchange before it, as a numbered one does.
    can_append: bool,
}

impl<F: Fn(RangeInclusive<usize>) -> Result<[Vec<u32>; 2]>> Runs<'_, F> {
    fn next(&mut self) -> Result<Vec<Exchange>> {
        let [whole, answer] = (self.encode)(0..=self.answers[0])?;
        let restarts = !whole.starts_with(&self.sequence);
        let prompt = whole[if restarts { 0 } else { self.sequence.len() }..].to_vec();
        self.sequence = [&whole[..], &answer].concat();
        let mut run = vec![Exchange { restarts, prompt, answer }];
        if self.can_append && self.answers.len() > MAX_ANSWERS_RENDERED_EACH {
            let more = Vec::from_iter(self.answers.windows(2).map_while(|pair| self.append(pair[0], pair[1])));
            let added = more.iter().flat_map(|exchange| [&exchange.prompt, &exchange.answer]).flatten();
            let sum = Vec::from_iter(self.sequence.iter().chain(added).copied());
            self.can_append = more.is_empty() || (self.encode)(0..=self.answers[more.len()]).is_ok_and(|ids| ids.concat() == sum);
            if self.can_append {
                self.sequence = sum;
                run.extend(more);
            }
        }
        self.answers = &self.answers[run.len()..];
        Ok(run)
    }

    /// The ids that the answer at `index` adds after the exchange before it, or `None` if the template then rewrites that exchange.
    fn append(&self, previous: usize, index: usize) -> Option<Exchange> {
        let before = (self.encode)(previous - 1..=previous).ok()?.concat();
        let [prompt, answer] = (self.encode)(previous - 1..=index).ok()?;
        Some(Exchange { restarts: false, prompt: prompt.strip_prefix(&before[..])?.to_vec(), answer })
    }
}
