//! Turns a request's sampled tokens into outputs: it detokenizes and parses, advances the grammar, and decides when the
//! request ends.

use super::{Finish, Output, schema::Guide, sequence::PickOwner, stops::StopStrings};
use crate::{
    graph::Choice,
    text::{
        TextStream,
        chat::{AnswerParser, Delta},
    },
};
use anyhow::{Context, Result, ensure};
use std::sync::Arc;

pub struct RequestState {
    /// The most tokens that are still to come.
    pub remaining: usize,
    pub ends_at_eos: bool,
    /// How many of the next outputs come with their logits.
    pub outputs_with_logits: usize,
    /// How many of the likeliest tokens each output reports.
    pub top: usize,
    pub stream: Option<TextStream>,
    pub parser: Option<AnswerParser>,
    pub stops: StopStrings,
    /// The request's grammar, at its start.
    pub grammar: Option<Guide>,
    /// The grammar where the text is now. There is none while the model writes freely: in its reasoning, and before a call.
    pub guide: Option<Guide>,
    /// The tokens that the guide allows next. The engine passes it on to the scheduler.
    pub mask: Option<Arc<[u32]>>,
}

impl RequestState {
    /// The state of a request for exactly `count` token ids, with no text.
    pub fn ids(count: usize) -> Self {
        let (stops, (stream, parser, grammar, guide, mask)) = (StopStrings::new(Vec::new()), Default::default());
        Self { remaining: count, ends_at_eos: false, outputs_with_logits: 0, top: 0, stream, parser, stops, grammar, guide, mask }
    }

    /// Gives the request its grammar, which masks the first token unless the answer starts freely.
    pub fn set_grammar(&mut self, grammar: Guide) -> Result<()> {
        if self.parser.as_ref().is_none_or(|parser| parser.is_bound() && !parser.is_in_reasoning()) {
            self.mask = self.guide.insert(grammar.clone()).mask()?;
        }
        self.grammar = Some(grammar);
        Ok(())
    }

    /// `top` starts with the pick's likeliest tokens, at least `self.top` of them.
    ///
    /// `None` means that the token was sampled freely and breaks the grammar. Its place must be sampled again, under the mask.
    pub fn process_token(
        &mut self,
        owner: PickOwner,
        Choice { token, logprob }: Choice,
        top: &[Choice],
        end_tokens: &[u32],
    ) -> Result<Option<Output>> {
        ensure!(logprob.is_finite(), "the model's logits are not finite; its weights may be damaged");
        let (is_end, mut delta) = (self.ends_at_eos && end_tokens.contains(&token), Delta::default());
        let is_taken = self.take(Some(token).filter(|_| !is_end), &mut delta)?;
        let mut ended = is_end && is_taken;
        self.mask = self.guide.as_mut().filter(|_| !ended).map(Guide::mask).transpose()?.flatten();
        if !is_taken {
            return Ok(None);
        }
        ended |= self.guide.is_some() && self.mask.is_none();
        self.remaining -= 1;
        let last = ended || self.remaining == 0;
        if last {
            let mut text = String::new();
            self.stream.iter_mut().for_each(|stream| stream.finish(&mut text));
            self.parse(&text, &mut delta);
            self.parser.iter_mut().for_each(|parser| parser.finish(&mut delta));
        }

        let (Delta { reasoning, mut text, mut tool_calls }, calls) = (delta, self.parser.as_ref().map_or(0, AnswerParser::calls));
        let finish = if self.stops.filter(&mut text, last || calls > 0) {
            tool_calls.clear();
            Some(Finish::Stop)
        } else if ended {
            Some(if calls > 0 { Finish::ToolCalls } else { Finish::Stop })
        } else {
            last.then_some(Finish::Length)
        };
        let (PickOwner { request, cached, .. }, top, stop_string) =
            (owner, top[..self.top].to_vec(), self.stops.found().cloned());
        Ok(Some(Output {
            request,
            token,
            logprob,
            text,
            reasoning,
            tool_calls,
            stop_string,
            finish,
            logits: None,
            embedding: None,
            top,
            cached,
        }))
    }

    /// Passes a token of text, or with `None` an end token, to the parser and the grammar. Returns false if it is refused.
    fn take(&mut self, token: Option<u32>, delta: &mut Delta) -> Result<bool> {
        let is_free = self.grammar.is_some() && self.guide.is_none();
        let before = is_free.then(|| (self.stream.clone(), self.parser.clone()));
        let is_in_reasoning = |state: &Self| state.parser.as_ref().is_some_and(AnswerParser::is_in_reasoning);
        let (was_in_reasoning, mut text) = (is_in_reasoning(self), String::new());
        self.stream.as_mut().zip(token).map(|(stream, token)| stream.push(token, &mut text)).transpose()?;
        let for_grammar = self.parse(&text, delta);

        let (Some(grammar), Some((Some(stream), Some(parser)))) = (&self.grammar, before) else {
            self.guide.as_mut().zip(token).map(|(guide, token)| guide.push(token)).transpose()?;
            if is_in_reasoning(self) && !was_in_reasoning {
                self.guide = None;
            }
            return Ok(true);
        };
        let is_refused = match for_grammar {
            Some(text) => {
                self.guide = grammar.after(&[text.as_bytes(), self.stream.as_ref().map_or(&[], TextStream::pending)].concat());
                self.guide.is_none()
            }
            // An answer that must fit a schema or be a call cannot end with its reasoning.
            None => token.is_none() && parser.is_bound(),
        };
        if is_refused {
            self.guide = Some(grammar.after(parser.grammar_prefix().as_bytes()).context("no token can continue the text")?);
            (self.stream, self.parser) = (Some(stream), Some(parser));
        }
        Ok(!is_refused)
    }

    fn parse(&mut self, text: &str, delta: &mut Delta) -> Option<String> {
        let Some(parser) = &mut self.parser else {
            delta.text += text;
            return None;
        };
        parser.push(text, delta)
    }
}
