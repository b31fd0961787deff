//! The prompts in a file of records, for a model to answer or embed.

use super::{
    columns::{Column, RecordSettings, Roles, as_text, is_set},
    input::Input,
    rows,
    source::Source,
};
use anyhow::{Context, Result, bail, ensure};

/// The roles that are a prompt, and those that answer one. So the columns that trained a model also run it.
const PROMPTS: [&str; 2] = ["prompt", "text"];
const ANSWERS: [&str; 3] = ["completion", "chosen", "rejected"];

/// Gives `take` the text that `columns` name in each record. A record without one is an error, so results line up with records.
pub fn for_each_prompt(source: &Source, columns: &[Column], mut take: impl FnMut(&str) -> Result<()>) -> Result<()> {
    let asked = Vec::from_iter(columns.iter().filter(|column| !ANSWERS.contains(&column.role.as_str())).cloned());
    let role = PROMPTS.into_iter().find(|&role| !asked.is_empty() && asked.iter().all(|column| column.role == role));
    let role = role.context("`RecordSettings::columns` must name the prompts as prompt=NAME, and besides them only answers")?;
    let Some(input) = Input::open(source)? else { return Ok(()) };
    ensure!(input.has_rows(), "{} is {}, which has no columns", source.name, input.container.description());

    let (settings, mut found) = (RecordSettings { columns: asked, too_long: None }, vec![false; columns.len()]);
    let prompt = |fields| {
        let (roles, has) = (Roles::new(&fields, &settings), settings.found_in(&fields));
        match roles.peek(role)?.filter(|value| is_set(value) && has.contains(&true)) {
            Some(value) => Ok((as_text(&value).context("its prompt is not a string")?, has)),
            None => bail!(
                "it has no value for `{}`, and has values for {:?}",
                settings.columns[0].name,
                Vec::from_iter(fields.keys())
            ),
        }
    };
    rows::for_each(input, &settings, prompt, |_, (text, has)| {
        found.iter_mut().zip(has).for_each(|(found, has)| *found |= has);
        take(&text)
    })?;
    settings.check_found(&found).with_context(|| source.name.clone())
}
