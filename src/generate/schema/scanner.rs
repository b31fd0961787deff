//! Follows a JSON text for the rules that a grammar cannot hold it to: no key comes twice, and numbers end.
//!
//! The grammar has already accepted every byte, so the text is taken to be well formed.

use std::ops::Range;

/// A number with a fraction has at most this many significant digits, so that no two such numbers round to one f64.
const MAX_SIGNIFICANT_DIGITS: u8 = 15;
/// Enough for any 64-bit integer.
const MAX_DIGITS: u8 = 20;
/// A longer exponent could overflow an f64.
const MAX_EXPONENT_DIGITS: u8 = 2;

#[derive(Clone, Default)]
pub struct Scanner {
    text: Vec<u8>,
    /// The stack of open brackets and their keys. Entries are never overwritten, so that a trial is cheap to undo.
    entries: Vec<Entry>,
    top: Option<usize>,
    state: State,
    /// Whether what lies outside any object is passed over, as the marks and the name of a tool call must be.
    only_objects: bool,
}

#[derive(Clone)]
struct Entry {
    below: Option<usize>,
    /// A key's bytes in the text, or `None` for a bracket.
    key: Option<Range<usize>>,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Between,
    BeforeKey,
    /// `escape` is the position of the backslash of an unfinished escape.
    Key {
        start: usize,
        escape: Option<usize>,
    },
    String {
        escaped: bool,
    },
    Integer {
        digits: u8,
        significant: u8,
    },
    Fraction {
        digits: u8,
        significant: u8,
    },
    Exponent {
        digits: u8,
    },
}

impl Scanner {
    pub fn new(only_objects: bool) -> Self {
        Self { only_objects, ..Self::default() }
    }

    /// Takes the next bytes. Returns false if they break a rule.
    pub fn push(&mut self, bytes: &[u8]) -> bool {
        bytes.iter().filter(|&&byte| !self.push_byte(byte)).count() == 0
    }

    /// Whether `bytes` break no rule and `check` holds after them. The scanner is left as it was.
    pub fn trial(&mut self, bytes: &[u8], check: impl FnOnce(&mut Self) -> bool) -> bool {
        let before = (self.text.len(), self.entries.len(), self.top, self.state);
        let passed = self.push(bytes) && check(self);
        self.text.truncate(before.0);
        self.entries.truncate(before.1);
        (self.top, self.state) = (before.2, before.3);
        passed
    }

    /// Whether a token with these bytes can break a rule outside a key, or lead into a key that has others before it.
    pub fn is_affected_by(bytes: &[u8]) -> bool {
        bytes.starts_with(b".") || bytes.iter().any(|byte| matches!(byte, b'"' | b',' | b'\\' | b'0'..=b'9'))
    }

    pub fn is_in_key_escape(&self) -> bool {
        matches!(self.state, State::Key { escape: Some(_), .. })
    }

    pub fn is_in_number(&self) -> bool {
        matches!(self.state, State::Integer { .. } | State::Fraction { .. } | State::Exponent { .. })
    }

    /// If the current or next key could still repeat an earlier key, returns an id of its object and the key's text so far.
    pub fn may_repeat_key(&self) -> Option<(usize, &[u8])> {
        let key = match self.state {
            State::BeforeKey => &[],
            State::Key { start, .. } => &self.text[start..],
            _ => return None,
        };
        self.top.filter(|_| self.keys().any(|earlier| earlier.starts_with(key))).map(|top| (top, key))
    }

    /// The keys of the innermost object so far, with their quotes.
    fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.stack().map_while(|entry| Some(&self.text[entry.key.clone()?]))
    }

    fn stack(&self) -> impl Iterator<Item = &Entry> {
        std::iter::successors(self.top.map(|top| &self.entries[top]), |entry| entry.below.map(|below| &self.entries[below]))
    }

    fn enter(&mut self, key: Option<Range<usize>>) {
        self.entries.push(Entry { below: self.top, key });
        self.top = Some(self.entries.len() - 1);
    }

    fn push_byte(&mut self, byte: u8) -> bool {
        if self.only_objects && self.top.is_none() && byte != b'{' {
            return true;
        }
        let at = self.text.len();
        self.text.push(byte);
        let count = |digits: u8, significant: u8| {
            (digits.saturating_add(1), significant.saturating_add(u8::from(significant > 0 || byte != b'0')))
        };
        let mut legal = true;
        self.state = match (self.state, byte) {
            (State::Key { start, escape: Some(from) }, _) => {
                let escape = &self.text[from + 1..];
                legal = is_shortest_escape(escape);
                State::Key { start, escape: (escape[0] == b'u' && escape.len() < 5).then_some(from) }
            }
            (State::Key { start, .. }, b'\\') => State::Key { start, escape: Some(at) },
            (State::Key { start, .. }, b'"') => {
                legal = self.keys().all(|earlier| *earlier != self.text[start..]);
                self.enter(Some(start..at + 1));
                State::Between
            }
            (key @ State::Key { .. }, _) => key,
            (State::String { escaped: false }, b'"') => State::Between,
            (State::String { escaped }, _) => State::String { escaped: !escaped && byte == b'\\' },

            (State::Integer { digits, significant }, b'0'..=b'9') => {
                let (digits, significant) = count(digits, significant);
                legal = digits <= MAX_DIGITS;
                State::Integer { digits, significant }
            }
            (State::Integer { significant, .. }, b'.') => {
                legal = significant < MAX_SIGNIFICANT_DIGITS;
                State::Fraction { digits: 0, significant }
            }
            (State::Fraction { digits, significant }, b'0'..=b'9') => {
                let (digits, significant) = count(digits, significant);
                legal = digits <= MAX_DIGITS && significant <= MAX_SIGNIFICANT_DIGITS;
                State::Fraction { digits, significant }
            }
            (State::Integer { .. } | State::Fraction { .. }, b'e' | b'E') => State::Exponent { digits: 0 },
            (exponent @ State::Exponent { .. }, b'+' | b'-') => exponent,
            (State::Exponent { digits }, b'0'..=b'9') => {
                legal = digits < MAX_EXPONENT_DIGITS;
                State::Exponent { digits: digits.saturating_add(1) }
            }
            (_, b'0'..=b'9') => State::Integer { digits: 1, significant: u8::from(byte != b'0') },

            (State::BeforeKey, b'"') => State::Key { start: at, escape: None },
            (_, b'"') => State::String { escaped: false },
            (_, b'{' | b'[') => {
                self.enter(None);
                if byte == b'{' { State::BeforeKey } else { State::Between }
            }
            (_, b'}' | b']') => {
                let bracket = self.stack().find(|entry| entry.key.is_none());
                self.top = bracket.and_then(|bracket| bracket.below);
                State::Between
            }
            (_, b',') if self.keys().next().is_some() => State::BeforeKey,
            (State::BeforeKey, _) => State::BeforeKey,
            _ => State::Between,
        };
        legal
    }
}

/// Whether what follows a backslash starts the usual spelling of a character. With `\u0061` for `a`, a key could repeat
/// another, or dodge the schema of the property that it names.
fn is_shortest_escape(escape: &[u8]) -> bool {
    match escape {
        [b'u', b'0', b'0', b'0', last] => matches!(last, b'0'..=b'7' | b'b' | b'e' | b'f'),
        [b'u', b'0', b'0', b'1', last] => !last.is_ascii_uppercase(),
        _ => matches!(escape, [_] | b"u0" | b"u00" | b"u000" | b"u001"),
    }
}
