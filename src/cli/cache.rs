//! `shadelm pull`, `list` and `rm`, which manage the cache that Hugging Face's own libraries use too.

use super::console::{note, printable, say};
use crate::{
    hub::{Cached, Hub, Id},
    model::{
        Checkpoint,
        gguf_name::{has_tag, is_gguf, is_model, starts_a_model},
    },
};
use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use serde_json::json;
use std::{io, path::Path};

#[derive(clap::Args)]
pub struct Pull {
    /// A Hugging Face id (owner/name[@revision][:file.gguf or :Q4_K_M]) or address
    model: String,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct List {
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Remove {
    /// A name from `shadelm list`; with @revision, :file.gguf or :Q4_K_M, only those files
    model: String,
    /// Delete without asking
    #[arg(short, long)]
    yes: bool,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

impl Pull {
    pub fn run(self) -> Result<()> {
        ensure!(!Path::new(&self.model).exists(), "{} is a path here, so there is nothing to download", self.model);
        let id = parse(&self.model)?;
        Checkpoint::open(&self.model)?.check()?;
        show(&[Hub::from_env()?.whole(&id.repo)?], self.json)
    }
}

impl List {
    pub fn run(self) -> Result<()> {
        let hub = Hub::from_env()?;
        let all = hub.cached()?;
        show(&all, self.json)?;
        note(format_args!("{} in {}", ByteSize(all.iter().map(|cached| cached.bytes).sum()), hub.cache.display()));
        Ok(())
    }
}

impl Remove {
    pub fn run(self) -> Result<()> {
        let hub = Hub::from_env()?;
        // A data set's name, or an old model's, is not `owner/name`.
        let cached = hub.find(self.model.trim_start_matches("hf://"))?.map_or_else(|| self.part(&hub), Ok)?;
        let Cached { repo, files, bytes, .. } = &cached;
        let files = String::from_iter(files.iter().map(|name| format!("\n  {}", printable(name))));
        note(format_args!(
            "This frees {} of {repo} in {}, which other programs may use too:{files}",
            ByteSize(*bytes),
            hub.cache.display()
        ));
        if !self.yes {
            note("Delete? [y/N]");
            let answer = io::stdin().lines().next().transpose().context("cannot read standard input")?.unwrap_or_default();
            ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), "nothing was deleted; answer y, or add --yes");
        }
        let report =
            if self.json { json!({"name": repo, "bytes": bytes}).to_string() } else { format!("freed {}", ByteSize(*bytes)) };
        cached.delete().and_then(|()| say(report))
    }

    fn part(&self, hub: &Hub) -> Result<Cached> {
        let id = parse(&self.model)?;
        let revision = (self.model.contains('@') || id.revision != "main").then_some(id.revision.as_str());
        let Some(wanted) = &id.file else {
            return revision.map_or_else(|| hub.whole(&id.repo), |revision| hub.part(&id.repo, Some(revision), |_| true));
        };
        let is_tagged = |name: &str| has_tag(name, wanted) && is_model(name);
        let cached = hub.part(&id.repo, revision, |name| Path::new(name).starts_with(wanted) || is_tagged(name))?;
        ensure!(!cached.files.is_empty(), "the cache has no file {wanted} of {}; see `shadelm list`", id.repo);
        let models =
            Vec::from_iter(cached.files.iter().map(String::as_str).filter(|name| is_tagged(name) && starts_a_model(name)));
        ensure!(models.len() <= 1, "{wanted} fits several files of {}; name one of: {}", id.repo, models.join(", "));
        Ok(cached)
    }
}

fn parse(model: &str) -> Result<Id> {
    Id::parse(model).with_context(|| format!("{model} is no Hugging Face id, which is owner/name, such as openai-community/gpt2"))
}

/// A line for each repository, and under it the GGUF files, since each of those is a model of its own.
fn show(all: &[Cached], as_json: bool) -> Result<()> {
    for Cached { repo, files, bytes, .. } in all {
        if as_json {
            say(json!({"name": repo, "bytes": bytes, "files": files}))?;
            continue;
        }
        say(format_args!("{:>10}  {}", ByteSize(*bytes).to_string(), printable(repo)))?;
        let mut ggufs = files.iter().filter(|name| is_gguf(name));
        ggufs.try_for_each(|name| say(format_args!("{:>14}{}", "", printable(name))))?;
    }
    Ok(())
}
