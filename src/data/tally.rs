//! What reading passed over, cut or left out in all files together, so that the user hears of it once.

use super::{encoder::Reader, source::listed};
use anyhow::{Result, bail, ensure};
use std::collections::BTreeSet;

#[derive(Default)]
pub struct Tally {
    /// Records, and files that are one run of tokens.
    records: usize,
    pairs: usize,
    empty: Vec<String>,
    left_out: BTreeSet<String>,
    /// For each of the user's columns, whether any record has it.
    found: Vec<bool>,
    too_long: usize,
    truncated: usize,
    /// The place of the first record that is too long.
    first: Option<String>,
    /// The most tokens that any record needs.
    needed: usize,
}

impl Tally {
    pub fn add_record(&mut self, is_pair: bool, left_out: Vec<String>) {
        self.records += 1;
        self.pairs += usize::from(is_pair);
        self.left_out.extend(left_out);
    }

    pub fn add_too_long(&mut self, place: impl FnOnce() -> String, rows: usize, is_truncated: bool) {
        self.too_long += 1;
        self.truncated += usize::from(is_truncated);
        self.first.get_or_insert_with(place);
        self.needed = self.needed.max(rows);
    }

    pub fn add_found(&mut self, found: &[bool]) {
        self.found.resize(found.len(), false);
        self.found.iter_mut().zip(found).for_each(|(ever, now)| *ever |= now);
    }

    pub fn add_empty(&mut self, name: &str) {
        self.empty.push(name.into());
    }

    /// Refuses what the user has not settled, and notes the rest.
    pub fn report(self, &Reader { longest, context, settings, keeps_pairs, note, .. }: &Reader) -> Result<()> {
        let Self { records, pairs, too_long, truncated, needed, .. } = self;
        if records > 0 {
            settings.check_found(&self.found)?;
        }
        if let (Some(first), None) = (self.first, settings.too_long) {
            let fit = match needed <= context {
                true => format!("`Job::seq = {needed}` fits them all"),
                false => format!("one needs at least {needed}, and the model's context is {context}"),
            };
            bail!(
                "{first}: the example is too long, as {too_long} of {records} are, where there is room for {longest} tokens; {fit}. \
                 `RecordSettings::too_long = skip` leaves them out, and `RecordSettings::too_long = truncate` cuts them"
            );
        }
        ensure!(
            !keeps_pairs || pairs == 0 || pairs == records,
            "the data mixes {pairs} preference pairs with {} other records or texts; train on the others first, and then on the pairs",
            records - pairs
        );
        if !self.empty.is_empty() {
            note(format!("passed over, with no examples: {}", listed(&Vec::from_iter(self.empty.iter().map(String::as_str)))));
        }
        if !self.left_out.is_empty() {
            let keys = Vec::from_iter(self.left_out.iter().map(String::as_str));
            note(format!("left out, since `RecordSettings::columns` does not name them: {}", listed(&keys)));
        }
        if too_long > 0 {
            let skipped = too_long - truncated;
            note(format!(
                "{too_long} of {records} examples are longer than {longest} tokens: {skipped} skipped, {truncated} truncated"
            ));
        }
        if pairs > 0 && !keeps_pairs {
            note(format!("of the {pairs} preference pairs, only the chosen answers are read"));
        }
        Ok(())
    }
}
