//! Finds marks in a text that is still growing.

/// Advances `text` to the first place where one of `marks` is, or may be once more text comes, and returns what it has passed.
/// If a whole mark is there, its index is returned too.
pub fn find_mark<'a, 'm>(text: &mut &'a str, marks: impl IntoIterator<Item = &'m str> + Clone) -> (&'a str, Option<usize>) {
    let may_be_at =
        |&at: &usize| marks.clone().into_iter().any(|mark| text[at..].starts_with(mark) || mark.starts_with(&text[at..]));
    let before;
    (before, *text) = text.split_at(text.char_indices().map(|(at, _)| at).find(may_be_at).unwrap_or(text.len()));
    (before, marks.into_iter().position(|mark| text.starts_with(mark)))
}
