//! `shadelm tokenize`

use super::{
    console::{note, read_stdin, say},
    flags::{ModelFlags, positive, without_device},
    hints::note_with_flags,
};
use crate::{
    data::{Dataset, Reader, RecordSettings, write_shard},
    text::Tokenizer,
};
use anyhow::Result;
use serde_json::json;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(mut_args = without_weights)]
pub struct Tokenize {
    /// The text, taken as it is; no special token is added [default: standard input]
    #[arg(short = 'i', long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Data to tokenize as `train` would
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    data: Option<PathBuf>,
    /// Write the ids as an llm.c token shard
    #[arg(long, value_name = "SHARD")]
    out: Option<PathBuf>,
    /// The most tokens that an example may feed to the model, for --too-long [default: any number]
    #[arg(long, value_name = "T", value_parser = positive(), requires = "data")]
    seq: Option<usize>,
    #[command(flatten)]
    records: RecordSettings,
    #[command(flatten)]
    flags: ModelFlags,
}

impl Tokenize {
    pub fn run(self) -> Result<()> {
        super::profile::refuse(&self.flags);
        let ModelFlags { model, adapter, tokenizer, .. } = &self.flags;
        let (tokenizer, vocab, end_tokens) = Tokenizer::of_adapted(model, adapter.as_deref(), tokenizer.as_deref())?;
        self.out.iter().try_for_each(|out| self.flags.check_output(out, self.data.as_deref()))?;
        let (longest, settings) = (self.seq.unwrap_or(usize::MAX), &self.records);
        let reader = Reader {
            longest,
            settings,
            keeps_pairs: true,
            is_for_shard: self.out.is_some(),
            note: &note_with_flags,
            ..Reader::new(Some(&tokenizer), vocab, &end_tokens)
        };
        let ids = match (&self.data, self.prompt) {
            (Some(path), _) => match Dataset::read(path, &reader)? {
                Dataset::Tokens(tokens) => tokens.get(0..tokens.len()).collect(),
                Dataset::Examples(examples) => {
                    let all = examples
                        .pieces(usize::MAX)
                        .flat_map(|piece| [Some(examples.get(piece.clone())), examples.rejected(piece)]);
                    all.flatten().flat_map(|example| example.ids).collect()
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
}

fn without_weights(flag: clap::Arg) -> clap::Arg {
    match flag.get_id().as_str() {
        "weights" | "math" | "force_adapter" => flag.hide(true),
        "adapter" => flag.help("Use this adapter's tokenizer, if it has its own"),
        "force" => flag.help("Replace --out if it exists").help_heading(None),
        _ => without_device(flag),
    }
}
