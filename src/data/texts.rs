//! The data as text, for when there is no tokenizer yet.

use super::{
    columns::RecordSettings,
    input::Input,
    record::Record,
    rows,
    source::Source,
    tokens::{Content, text_pieces},
};
use crate::format::json::MAX_SIZE;
use anyhow::{Result, bail};

/// Gives `sink` the texts of a source's records, or its one text in pieces.
pub fn for_each_text(source: &Source, settings: &RecordSettings, mut sink: impl FnMut(&str) -> Result<()>) -> Result<()> {
    let Some(input) = Input::open(source)? else { return Ok(()) };
    if input.has_rows() {
        let parse = |fields| Record::parse(&fields, settings);
        return rows::for_each(input, settings, parse, |_, (record, _)| record.texts().try_for_each(&mut sink));
    }
    let Content::Text(bytes) = Content::of(input, MAX_SIZE)? else {
        bail!("{} is a shard, which has ids and no text to train a tokenizer on; leave out `Shape::vocab`", source.name)
    };
    text_pieces(&source.name, &bytes)?.try_for_each(|piece| sink(&piece))
}

/// Whether any source may be a shard of ids below `vocab`. A stream may be, since looking would use it up.
pub fn has_shard(sources: &[Source], vocab: usize) -> Result<bool> {
    for source in sources {
        let is_shard = |input: Input| Ok(!input.has_rows() && matches!(Content::of(input, vocab)?, Content::Shard(_)));
        if source.is_stream() || Input::open(source)?.map_or(anyhow::Ok(false), is_shard)? {
            return Ok(true);
        }
    }
    Ok(false)
}
