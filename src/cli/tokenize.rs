//! `shadelm tokenize`

use super::{
    flags::{ModelFlags, without_device},
    note, read_stdin, say,
};
use anyhow::Result;
use serde_json::json;
use shadelm::text::{Dataset, Reader, Tokenizer, is_shard, write_shard};
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(mut_args = without_weights)]
pub struct Tokenize {
    /// The text, taken as it is; no special token is added [default: standard input]
    #[arg(short = 'i', long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A file to tokenize as `eval` would
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    data: Option<PathBuf>,
    /// Write the ids as an llm.c token shard
    #[arg(long, value_name = "SHARD")]
    out: Option<PathBuf>,
    /// Replace --out even if it is no token shard
    #[arg(long, requires = "out")]
    force: bool,
    #[command(flatten)]
    flags: ModelFlags,
}

impl Tokenize {
    pub fn run(self) -> Result<()> {
        super::profile::refuse(&self.flags);
        self.check_out()?;
        let (tokenizer, vocab) = Tokenizer::of_model(&self.flags.model, self.flags.tokenizer.as_deref())?;
        let ids = match (&self.data, self.prompt) {
            (Some(path), _) => match Dataset::read(
                path,
                &Reader { tokenizer: Some(&tokenizer), vocab, end_tokens: &[], longest: usize::MAX, hint: "" },
            )? {
                Dataset::Tokens(tokens) => tokens.get(0..tokens.len()).collect(),
                Dataset::Examples(examples) => {
                    let keeps_meaning = self.out.is_none() || examples.are_all_text();
                    anyhow::ensure!(
                        keeps_meaning,
                        "a shard cannot mark the answers in {}; give that file itself to `train`",
                        path.display()
                    );
                    examples.pieces(usize::MAX).flat_map(|piece| examples.get(piece).ids).collect()
                }
            },
            (None, Some(text)) => tokenizer.encode(&text)?,
            (None, None) => tokenizer.encode(&read_stdin()?)?,
        };
        match &self.out {
            Some(path) => {
                write_shard(path, &ids, vocab)?;
                note(format_args!("wrote {} tokens to {}", ids.len(), path.display()));
                if self.flags.json { say(json!({"tokens": ids.len()})) } else { Ok(()) }
            }
            None if self.flags.json => say(format_args!(r#"{{"ids":{}}}"#, serde_json::to_string(&ids)?)),
            None => say(serde_json::to_string(&ids)?.trim_matches(['[', ']'])),
        }
    }

    fn check_out(&self) -> Result<()> {
        let Some(out) = self.out.as_ref().filter(|out| out.exists()) else { return Ok(()) };
        let (name, source) = (out.display(), self.data.as_ref().and_then(|data| data.canonicalize().ok()));
        anyhow::ensure!(out.is_file(), "{name} is not a regular file; name another --out");
        anyhow::ensure!(source != Some(out.canonicalize()?), "{name} is the input; name another --out");
        anyhow::ensure!(self.force || is_shard(out), "{name} exists and is no llm.c token shard; --force replaces it");
        Ok(())
    }
}

fn without_weights(flag: clap::Arg) -> clap::Arg {
    if ["weights", "math", "adapter"].contains(&flag.get_id().as_str()) { flag.hide(true) } else { without_device(flag) }
}
