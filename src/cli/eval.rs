//! `shadelm eval`

use super::{
    flags::{ModelFlags, load, positive},
    profile, progress_bar, say,
};
use anyhow::{Result, ensure};
use serde_json::json;
use shadelm::{Options, text::read_tokens};
use std::path::PathBuf;

const DEFAULT_SEQ: usize = 1024;
/// Tokens scored in one step. Each has a full row of logits.
const BATCH: usize = 256;

#[derive(clap::Args)]
pub struct Eval {
    /// Plain text, or an llm.c or llama2.c token shard
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// Tokens in a window [default: 1024, or less if the model's context or the data is shorter]
    #[arg(long, value_name = "T", value_parser = positive())]
    seq: Option<usize>,
    /// Windows to read; window w reads tokens wT..wT+T and predicts each next one [default: all]
    #[arg(long, value_name = "N", value_parser = positive())]
    windows: Option<usize>,
    #[command(flatten)]
    flags: ModelFlags,
}

impl Eval {
    pub fn run(self) -> Result<()> {
        let (model, device) = self.flags.open()?;
        let config = &model.checkpoint.config;
        let data = read_tokens(&self.data, model.tokenizer.as_ref(), config.vocab)?;
        let targets = data.len().saturating_sub(1);
        let seq = self.seq.unwrap_or(DEFAULT_SEQ.min(config.context).min(targets).max(1));
        let windows = self.windows.unwrap_or((targets / seq).max(1));
        let tokens = seq * windows;
        ensure!(
            tokens <= targets,
            "{} has {} tokens, and {windows} × {seq} needs {}",
            self.data.display(),
            data.len(),
            tokens + 1
        );

        let options =
            Options { context: Some(seq), batch: BATCH, reuse_prefixes: false, speculate: false, ..self.flags.options() };
        let mut engine = load(&model, &device, &options)?;
        let (bar, mut total) = (progress_bar(tokens, "tokens")?, 0.0);
        let (mut queued, mut scored) = (0, 0);
        while scored < tokens {
            // Enough ahead to keep every step in flight full, without holding a copy of all the data.
            while queued < tokens && queued < scored + 4 * BATCH {
                engine.add_scoring(data.get(queued..queued + seq + 1).collect())?;
                queued += seq;
            }
            total -= engine.next_output()?.map_or(0.0, |output| f64::from(output.logprob));
            scored += 1;
            bar.inc(1);
        }
        drop(bar);

        let loss = total / tokens as f64;
        if self.flags.json {
            say(json!({"loss": loss, "perplexity": loss.exp(), "tokens": tokens}))?;
        } else {
            say(format_args!("loss {loss:.6}, perplexity {:.4}, over {tokens} tokens", loss.exp()))?;
        }
        profile::report(&self.flags, &engine.take_timings())
    }
}
