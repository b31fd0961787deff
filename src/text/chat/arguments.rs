//! Turns a call's arguments into JSON as they stream. A grammar has accepted them, so they are taken to be well formed.

use super::{
    answer_format::{Tool, type_of},
    marks::find_mark,
    syntax::{Notation, PYTHON_WORDS},
};
use serde_json::Value;
use std::mem;

#[derive(Clone)]
enum State {
    Between,
    /// A key without quotes, so far.
    Key(String),
    /// In a string with backslash escapes.
    Quoted {
        quote: char,
        escaped: bool,
    },
    /// In a string with no escapes, which this mark ends.
    Raw(&'static str),
    /// In a tag whose value may be something other than a string.
    Untyped {
        key: String,
        text: String,
    },
}

#[derive(Clone)]
pub struct ArgumentReader {
    notation: Notation,
    /// The index of the tool. Its schema tells a string without quotes from a number.
    tool: Option<usize>,
    state: State,
    /// For each open bracket, whether it has keys without quotes.
    brackets: Vec<bool>,
}

impl ArgumentReader {
    pub fn new(notation: Notation, tool: Option<usize>) -> Self {
        Self { notation, tool, state: State::Between, brackets: Vec::new() }
    }

    /// Takes what it can from the start of `rest`, and appends it to `json`. Returns true once the arguments are complete.
    pub fn read(&mut self, rest: &mut &str, tools: &[Tool], json: &mut String) -> bool {
        let may_be = {
            let tool = self.tool.map(|index| &tools[index]);
            move |key: &str, kind: &str, value: Option<&Value>| tool.is_none_or(|tool| tool.argument_may_be(key, kind, value))
        };
        let (after_key, after_value) = match self.notation {
            Notation::Tags { after_key, after_value, .. } => (after_key, after_value),
            Notation::Python => ("=", ""),
            Notation::Json | Notation::BareKeys(_) => (":", ""),
        };
        while let Some(next) = rest.chars().next() {
            match &mut self.state {
                State::Between => match self.read_between(next, rest, json) {
                    None => return false,
                    Some(()) if self.brackets.is_empty() && json.ends_with('}') => return true,
                    Some(()) => {}
                },
                State::Key(key) if key.is_empty() && next.is_whitespace() => *rest = rest.trim_start(),
                State::Key(key) if key.is_empty() && matches!(next, '}' | ')') => self.state = State::Between,
                State::Key(key) => {
                    let Some(()) = read_until(after_key, rest, |part| *key += part) else { return false };
                    let key = key.trim_end().to_owned();
                    *json += &format!("{}: ", Value::from(&*key));
                    self.state = if after_value.is_empty() {
                        State::Between
                    } else if ["null", "boolean", "number", "array", "object"].iter().any(|kind| may_be(&key, kind, None)) {
                        State::Untyped { key, text: String::new() }
                    } else {
                        json.push('"');
                        State::Raw(after_value)
                    };
                }
                State::Quoted { quote, escaped } => {
                    *rest = &rest[next.len_utf8()..];
                    match (mem::take(escaped), next) {
                        (true, '\'') => json.push(next),
                        (true, _) => json.extend(['\\', next]),
                        (false, '\\') => *escaped = true,
                        (false, _) if next == *quote => self.end_string(json),
                        (false, _) => escape(next.encode_utf8(&mut [0; 4]), json),
                    }
                }
                State::Raw(end) => {
                    let Some(()) = read_until(end, rest, |part| escape(part, json)) else { return false };
                    self.end_string(json);
                }
                State::Untyped { key, text } => {
                    let Some(()) = read_until(after_value, rest, |part| *text += part) else { return false };
                    let word =
                        PYTHON_WORDS.iter().find(|(python, _)| *python == text.trim()).map_or(text.trim(), |(_, json)| json);
                    let fits = |value: Value| {
                        !value.is_string() && (may_be(key, type_of(&value), Some(&value)) || !may_be(key, "string", None))
                    };
                    match serde_json::from_str(word).is_ok_and(fits) {
                        true => *json += word,
                        false => *json += &Value::from(mem::take(text)).to_string(),
                    }
                    self.state = State::Between;
                }
            }
        }
        false
    }

    fn end_string(&mut self, json: &mut String) {
        json.push('"');
        self.state = State::Between;
    }

    /// Takes one mark, word or character that is in no key or string. `None` means that it must wait for more.
    fn read_between(&mut self, next: char, rest: &mut &str, json: &mut String) -> Option<()> {
        if let Notation::Tags { before_key, end, .. } = self.notation {
            let found = find_mark(rest, [before_key, end]).1?;
            *rest = &rest[[before_key, end][found].len()..];
            let is_first = self.brackets.pop().is_none();
            *json += [[", ", "{"], ["}", "{}"]][found][usize::from(is_first)];
            if found == 0 {
                self.brackets.push(true);
                self.state = State::Key(String::new());
            }
            return Some(());
        }
        if let Notation::BareKeys(quote) = self.notation
            && quote.starts_with(next)
        {
            *rest = rest.strip_prefix(quote)?;
            json.push('"');
            self.state = State::Raw(quote);
            return Some(());
        }
        if let Some((python, word)) = PYTHON_WORDS.iter().find(|(python, _)| python.starts_with(next)) {
            *rest = rest.strip_prefix(python)?;
            *json += word;
            return Some(());
        }
        *rest = &rest[next.len_utf8()..];
        match next {
            '(' | '{' | '[' => self.brackets.push(next == '(' || next == '{' && matches!(self.notation, Notation::BareKeys(_))),
            ')' | '}' | ']' => drop(self.brackets.pop()),
            '"' | '\'' => self.state = State::Quoted { quote: next, escaped: false },
            _ if self.brackets.is_empty() => return Some(()),
            _ => {}
        }
        json.push([('(', '{'), (')', '}'), ('\'', '"')].iter().find(|(from, _)| *from == next).map_or(next, |&(_, to)| to));
        if matches!(next, '(' | '{' | ',') && self.brackets.last() == Some(&true) {
            self.state = State::Key(String::new());
        }
        Some(())
    }
}

/// Gives `take` the text before `mark`, and steps over the mark. `None` means that the mark has not come yet.
fn read_until(mark: &str, rest: &mut &str, take: impl FnOnce(&str)) -> Option<()> {
    let (before, found) = find_mark(rest, [mark]);
    take(before);
    found.map(|_| *rest = &rest[mark.len()..])
}

fn escape(text: &str, json: &mut String) {
    let quoted = Value::from(text).to_string();
    *json += &quoted[1..quoted.len() - 1];
}
