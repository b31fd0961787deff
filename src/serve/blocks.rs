//! An answer as a list of blocks, which is how `/v1/responses` and `/v1/messages` both give it.

use super::reply::new_id;
use crate::{Finish, Output};
use serde::Serialize;

#[derive(PartialEq)]
pub enum Kind {
    Reasoning,
    Text,
    /// A call of the function with this name.
    Call(String),
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    InProgress,
    Completed,
    /// The token limit or the context cut it short.
    Incomplete,
}

pub struct Block {
    pub index: usize,
    /// Without the prefix that each API gives it.
    pub id: String,
    pub kind: Kind,
    pub status: Status,
    /// For a call, its arguments.
    pub text: String,
}

#[derive(Clone, Copy)]
pub enum Change<'a> {
    Start,
    Delta(&'a str),
    Stop,
}

#[derive(Default)]
pub struct Blocks(pub Vec<Block>);

impl Blocks {
    /// Adds a token, and reports each change that it makes.
    pub fn add(&mut self, output: &Output, mut report: impl FnMut(&Block, Change)) {
        let texts = [(Kind::Reasoning, &output.reasoning), (Kind::Text, &output.text)];
        for (kind, text) in texts.into_iter().filter(|(_, text)| !text.is_empty()) {
            let is_new = self.0.last().is_none_or(|last| last.kind != kind);
            self.append(is_new.then_some(kind), text, &mut report);
        }
        for call in &output.tool_calls {
            self.append(call.name.clone().map(Kind::Call), &call.arguments, &mut report);
        }
        if let Some(why) = output.finish {
            self.stop(if why == Finish::Length { Status::Incomplete } else { Status::Completed }, &mut report);
        }
    }

    fn stop(&mut self, status: Status, report: &mut impl FnMut(&Block, Change)) {
        if let Some(last) = self.0.last_mut() {
            last.status = status;
            report(last, Change::Stop);
        }
    }

    fn append(&mut self, new: Option<Kind>, text: &str, report: &mut impl FnMut(&Block, Change)) {
        if let Some(kind) = new {
            self.stop(Status::Completed, report);
            let block = Block { index: self.0.len(), id: new_id(""), kind, status: Status::InProgress, text: String::new() };
            report(&block, Change::Start);
            self.0.push(block);
        }
        if let Some(last) = self.0.last_mut().filter(|_| !text.is_empty()) {
            last.text += text;
            report(last, Change::Delta(text));
        }
    }
}
