//! Tells an answer apart into reasoning, text and tool calls as it streams. How the pieces cut it makes no difference.

use super::{
    answer_format::{AnswerFormat, Start},
    arguments::ArgumentReader,
    marks::find_mark,
};
use std::{mem, sync::Arc};

/// What a piece of an answer adds to it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Delta {
    pub reasoning: String,
    pub text: String,
    pub tool_calls: Vec<ToolCallDelta>,
}

/// The next part of a tool call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCallDelta {
    /// Which of the answer's calls this is, from 0.
    pub index: usize,
    /// The function's name, in a call's first part.
    pub name: Option<String>,
    /// The parts join to a JSON object, whatever notation the model writes.
    pub arguments: String,
}

#[derive(Clone)]
enum State {
    /// Nothing but whitespace has come since the start, or since a mark.
    BeforeText,
    Text,
    Reasoning,
    /// The header of a call so far.
    Name(String),
    Arguments(ArgumentReader),
    AfterCall,
}

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    OpensReasoning,
    OpensCall,
    /// Opens a call, of which it is the whole header. The field is the length of the part before the name.
    Header(usize),
    Skipped,
}

#[derive(Clone)]
pub struct AnswerParser {
    format: AnswerFormat,
    /// Whether a grammar holds all that follows the reasoning, and not only the calls.
    is_bound: bool,
    /// The marks that count before any text. The first `marks_in_text` of them also count within it.
    marks: Arc<[(String, Mark)]>,
    marks_in_text: usize,
    state: State,
    /// The end of the answer so far, while it could be the start of a mark.
    held: String,
    /// Whitespace that is dropped if a mark follows.
    space: String,
    /// Whether a mark came last, so that whitespace is dropped.
    after_mark: bool,
    calls: usize,
}

impl AnswerParser {
    pub fn new(format: AnswerFormat, has_schema: bool) -> Self {
        let AnswerFormat { calls, reasoning, ref tools, .. } = format;
        let is_bound = has_schema || format.requires_call;
        let parts = [reasoning.next_part, reasoning.close].into_iter().filter(|_| !reasoning.next_part.is_empty());
        let skipped = parts.chain(reasoning.text_headers.iter().copied()).map(|mark| (mark.to_owned(), Mark::Skipped));
        let opens = calls.open.iter().filter(|_| !tools.is_empty()).map(|&mark| (mark.to_owned(), Mark::OpensCall));
        let mut marks = Vec::from_iter(skipped.chain(opens));
        // Within JSON that fits a schema, a mark can only be part of a string.
        let marks_in_text = if is_bound { 0 } else { marks.len() };
        marks.push((reasoning.open.trim().into(), Mark::OpensReasoning));
        for (open, tool) in calls.open_at_start.iter().flat_map(|open| tools.iter().map(move |tool| (open, tool))) {
            marks.extend(calls.headers(&[open], &tool.name).into_iter().map(|header| (header, Mark::Header(open.len()))));
        }
        let state = match format.start {
            Start::BeforeAnswer => State::BeforeText,
            Start::InReasoning => State::Reasoning,
            Start::InText => State::Text,
        };
        let (after_mark, (held, space, calls)) = (format.start == Start::InReasoning, Default::default());
        Self { format, is_bound, marks: marks.into(), marks_in_text, state, held, space, after_mark, calls }
    }

    pub fn is_bound(&self) -> bool {
        self.is_bound
    }

    pub fn is_in_reasoning(&self) -> bool {
        matches!(self.state, State::Reasoning)
    }

    /// How many calls have begun.
    pub fn calls(&self) -> usize {
        self.calls
    }

    /// While the model writes freely, this is what a grammar must have seen to take over now.
    pub fn grammar_prefix(&self) -> String {
        [if self.is_in_reasoning() { self.format.reasoning.open.trim() } else { "" }, &self.held].concat()
    }

    /// Adds the next piece to `delta`. If the piece ends the free text, returns all that a grammar must have seen by now.
    pub fn push(&mut self, piece: &str, delta: &mut Delta) -> Option<String> {
        let whole = mem::take(&mut self.held) + piece;
        let (mut rest, mut for_grammar) = (whole.as_str(), None);
        while !rest.is_empty() && self.advance(&mut rest, delta, &mut for_grammar) {}
        self.held = rest.into();
        for_grammar
    }

    /// Adds what was held back.
    pub fn finish(&mut self, delta: &mut Delta) {
        if matches!(self.state, State::BeforeText | State::Text | State::Reasoning) {
            let held = mem::take(&mut self.held);
            self.write(&held, delta);
            *if self.is_in_reasoning() { &mut delta.reasoning } else { &mut delta.text } += &mem::take(&mut self.space);
        }
    }

    /// Takes what it can from the start of `rest`. Returns false if it must wait for more.
    fn advance(&mut self, rest: &mut &str, delta: &mut Delta, for_grammar: &mut Option<String>) -> bool {
        let (syntax, reasoning) = (self.format.calls, self.format.reasoning);
        match &mut self.state {
            State::BeforeText | State::Text => return self.read_text(rest, delta, for_grammar),
            State::Reasoning => {
                let close = reasoning.close.trim();
                let (before, found) = find_mark(rest, [close]);
                self.write(before, delta);
                if found.is_none() {
                    return false;
                }
                *for_grammar = self.is_bound.then(|| [reasoning.open.trim(), rest].concat());
                *rest = &rest[close.len()..];
                self.enter(State::BeforeText);
            }
            State::Name(header) => {
                let ends = syntax.after_name.iter().map(|&end| if end.is_empty() { syntax.arguments.start() } else { end });
                let (before, found) = find_mark(rest, ends);
                *header += before;
                let Some(found) = found else { return false };
                *rest = &rest[syntax.after_name[found].len()..];
                let name = header.trim().strip_prefix(syntax.before_name.trim()).unwrap_or(header).to_owned();
                let tool = self.format.tools.iter().position(|tool| tool.name == name);
                delta.tool_calls.push(ToolCallDelta { index: self.calls, name: Some(name), arguments: String::new() });
                self.calls += 1;
                self.state = State::Arguments(ArgumentReader::new(syntax.arguments, tool));
            }
            State::Arguments(reader) => {
                let (index, mut arguments) = (self.calls - 1, String::new());
                let is_done = reader.read(rest, &self.format.tools, &mut arguments);
                match delta.tool_calls.last_mut().filter(|call| call.index == index) {
                    Some(call) => call.arguments += &arguments,
                    None if arguments.is_empty() => {}
                    None => delta.tool_calls.push(ToolCallDelta { index, name: None, arguments }),
                }
                if !is_done {
                    return false;
                }
                self.state = State::AfterCall;
            }
            State::AfterCall => {
                let between = syntax.between.map(str::trim);
                let Some(between) = find_mark(rest, between).1.and(between) else { return false };
                *rest = &rest[between.len()..];
                self.state = State::Name(String::new());
            }
        }
        true
    }

    fn read_text(&mut self, rest: &mut &str, delta: &mut Delta, for_grammar: &mut Option<String>) -> bool {
        let (marks, is_first) = (self.marks.clone(), matches!(self.state, State::BeforeText));
        let marks = &marks[..if is_first { marks.len() } else { self.marks_in_text }];
        let mut ahead = *rest;
        let (before, found) = find_mark(&mut ahead, marks.iter().map(|(mark, _)| mark.as_str()));
        if is_first && !before.trim().is_empty() {
            self.state = State::Text;
            return true;
        }
        self.write(before, delta);
        *rest = ahead;
        let Some((text, mark)) = found.map(|found| &marks[found]) else { return false };
        if matches!(mark, Mark::OpensCall | Mark::Header(_)) && for_grammar.is_none() {
            *for_grammar = Some(ahead.into());
        }
        *rest = &rest[if let Mark::Header(length) = *mark { length } else { text.len() }..];
        self.enter(match mark {
            Mark::OpensReasoning => State::Reasoning,
            Mark::OpensCall | Mark::Header(_) => State::Name(String::new()),
            Mark::Skipped => State::BeforeText,
        });
        true
    }

    fn enter(&mut self, state: State) {
        (self.state, self.after_mark) = (state, true);
        self.space.clear();
    }

    /// Writes text or reasoning, without the whitespace next to a mark.
    fn write(&mut self, text: &str, delta: &mut Delta) {
        let text = if self.after_mark { text.trim_start() } else { text };
        let no_mark_follows = matches!(self.state, State::Text) && self.marks_in_text == 0;
        let words = if no_mark_follows { text } else { text.trim_end() };
        if !words.is_empty() {
            let out = if self.is_in_reasoning() { &mut delta.reasoning } else { &mut delta.text };
            out.extend([&mem::take(&mut self.space), words]);
            self.after_mark = false;
        }
        self.space += &text[words.len()..];
    }
}
