//! An answer as a list of blocks, which is how `/v1/responses` and `/v1/messages` both give it.

use super::reply::new_id;
use crate::Output;

#[derive(Clone, PartialEq)]
pub enum Kind {
    Reasoning,
    Text,
    /// A call of the function with this name.
    Call(String),
}

#[derive(Clone)]
pub struct Block {
    pub index: usize,
    /// Without the prefix that each API gives it.
    pub id: String,
    pub kind: Kind,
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
        if let Some(last) = self.0.last().filter(|_| output.finish.is_some()) {
            report(last, Change::Stop);
        }
    }

    fn append(&mut self, new: Option<Kind>, text: &str, report: &mut impl FnMut(&Block, Change)) {
        if let Some(kind) = new {
            self.0.last().into_iter().for_each(|last| report(last, Change::Stop));
            let block = Block { index: self.0.len(), id: new_id(""), kind, text: String::new() };
            report(&block, Change::Start);
            self.0.push(block);
        }
        if let Some(last) = self.0.last_mut().filter(|_| !text.is_empty()) {
            last.text += text;
            report(last, Change::Delta(text));
        }
    }
}
