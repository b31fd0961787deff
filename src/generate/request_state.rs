//! Turns a request's sampled tokens into outputs: it detokenizes, advances the grammar, and decides when the request ends.

use super::{Finish, Output, schema::Guide, sequence::PickOwner, stops::StopStrings};
use crate::{graph::Choice, text::TextStream};
use anyhow::{Result, ensure};
use std::sync::Arc;

pub struct RequestState {
    /// The most tokens that are still to come.
    pub remaining: usize,
    pub ends_at_eos: bool,
    pub wants_logits: bool,
    /// How many of the likeliest tokens each output reports.
    pub top: usize,
    pub stream: Option<TextStream>,
    pub stops: StopStrings,
    pub guide: Option<Guide>,
    /// The mask of tokens that the guide allows next. The engine passes it on to the scheduler.
    pub mask: Option<Arc<[u32]>>,
}

impl RequestState {
    /// The state of a request for exactly `count` token ids, with no text.
    pub fn ids(count: usize) -> Self {
        let stops = StopStrings::new(Vec::new());
        Self { remaining: count, ends_at_eos: false, wants_logits: false, top: 0, stream: None, stops, guide: None, mask: None }
    }

    /// `top` starts with the pick's likeliest tokens, at least `self.top` of them.
    pub fn process_token(
        &mut self,
        owner: PickOwner,
        Choice { token, logprob }: Choice,
        top: &[Choice],
        end_tokens: &[u32],
    ) -> Result<Output> {
        ensure!(logprob.is_finite(), "the model's logits are not finite; its weights may be damaged");
        self.remaining -= 1;
        let is_end = self.ends_at_eos && end_tokens.contains(&token);
        let mut ended = is_end;
        if let Some(guide) = self.guide.as_mut().filter(|_| !is_end) {
            guide.push(token)?;
            self.mask = guide.mask()?;
            ended = self.mask.is_none();
        }
        let last = ended || self.remaining == 0;
        let mut text = String::new();
        if let Some(stream) = &mut self.stream {
            if !is_end {
                stream.push(token, &mut text)?;
            }
            if last {
                stream.finish(&mut text);
            }
        }
        let stopped = self.stops.filter(&mut text, last) || ended;
        let finish = if stopped { Some(Finish::Stop) } else { last.then_some(Finish::Length) };
        let (PickOwner { request, cached, .. }, top) = (owner, top[..self.top].to_vec());
        Ok(Output { request, token, logprob, text, finish, logits: None, top, cached })
    }
}
