//! `shadelm embed`

use super::{
    console::{counted, note, read_stdin},
    flags::{ModelFlags, load, positive},
    profile,
    prompts::{Prompt, PromptColumns, PromptFile, StrayPrompt},
};
use crate::{Engine, Options, generate::EMBEDDING_BATCH};
use anyhow::{Context, Result, ensure};
use std::{
    collections::BTreeMap,
    io::{self, BufWriter, IsTerminal, Write},
    path::PathBuf,
    time::Instant,
};

#[derive(clap::Args)]
pub struct Embed {
    /// The text to embed; may be given more than once [default: standard input, as one text]
    #[arg(short = 'i', long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// Many texts, printed in order: one a line, or JSON arrays of ids
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompts: Option<PathBuf>,
    #[command(flatten)]
    columns: PromptColumns,
    /// Embed the start of a text that is too long, as sentence-transformers does, and do not refuse it
    #[arg(long)]
    truncate: bool,
    /// The most tokens in a text [default: the model's]
    #[arg(long, value_name = "N", value_parser = positive())]
    context: Option<usize>,
    #[command(flatten)]
    flags: ModelFlags,
    #[command(flatten)]
    _stray: StrayPrompt,
}

impl Embed {
    pub fn run(mut self) -> Result<()> {
        let file = self.prompts.as_deref().map(|path| PromptFile::open(path, &self.columns)).transpose()?;
        if file.is_none() && self.prompt.is_empty() {
            ensure!(!io::stdin().is_terminal(), "there is no text; give it with -i, --prompts or standard input");
            let text = read_stdin()?;
            self.prompt.push(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into());
        }
        let (model, device) = self.flags.open_beside(self.prompts.as_deref())?;
        let options = Options { context: self.context, responsive: false, ..self.flags.options() };
        let mut engine = load(&model.for_embeddings(), &device, &options)?;

        let encode = |text: &str| Ok(Prompt { ids: engine.embedding_ids(text, self.truncate)?, echo: text.into() });
        if let Some(file) = file {
            let texts = file.check(&encode, &|ids| engine.check_prompt(ids))?;
            self.print(&mut engine, texts)?;
        } else {
            let texts = self.prompt.iter().map(|text| encode(text)).collect::<Result<Vec<_>>>()?;
            self.print(&mut engine, texts.into_iter().map(Ok))?;
        }
        profile::report(&self.flags, &engine.take_timings())
    }

    fn print(&self, engine: &mut Engine, mut texts: impl Iterator<Item = Result<Prompt>>) -> Result<()> {
        let (mut out, mut pending) = (BufWriter::new(io::stdout().lock()), BTreeMap::new());
        let (start, mut count, mut all_tokens) = (Instant::now(), 0, 0);
        loop {
            for text in texts.by_ref().take(2 * EMBEDDING_BATCH - pending.len()) {
                let Prompt { ids, echo } = text?;
                let tokens = ids.len();
                pending.insert(engine.add_embedding(ids)?, (tokens, None, echo));
            }
            let Some(output) = engine.next_output()? else { break };
            pending.get_mut(&output.request).context("an embedding belongs to no text")?.1 = output.embedding;
            while let Some(oldest) = pending.first_entry().filter(|oldest| oldest.get().1.is_some()) {
                let (tokens, embedding, text) = oldest.remove();
                (count, all_tokens) = (count + 1, all_tokens + tokens);
                // `json!` would widen each number to f64, and print twice the digits.
                let embedding = serde_json::to_string(&embedding)?;
                if self.flags.json {
                    writeln!(out, r#"{{"text":{},"tokens":{tokens},"embedding":{embedding}}}"#, serde_json::to_string(&text)?)?;
                } else {
                    writeln!(out, "{embedding}")?;
                }
            }
        }
        out.flush()?;
        let speed = count as f64 / start.elapsed().as_secs_f64();
        note(format_args!("{}: {}, {speed:.1} texts/s", counted(count, "text"), counted(all_tokens, "token")));
        Ok(())
    }
}
