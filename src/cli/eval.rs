//! `shadelm eval`

use super::{
    console::{note, progress_bar, say},
    divergence::kl_divergence,
    flags::{ModelFlags, load, positive},
    hints::note_with_flags,
    profile,
};
use crate::{
    Device, Engine, Model, Options,
    data::{Dataset, Example, Reader, RecordSettings},
};
use anyhow::{Context, Result, ensure};
use serde_json::json;
use std::{collections::HashMap, path::PathBuf};

const DEFAULT_SEQ: usize = 1024;
/// Tokens scored in one step. Each has a full row of logits.
const BATCH: usize = 256;

#[derive(clap::Args)]
pub struct Eval {
    /// Text, records or a token shard, as `train` takes them; of a folder or a data set with splits, its test split
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// Tokens in a window [default: 1024, within the model's context and the data; with records, room for every answer]
    #[arg(long, value_name = "T", value_parser = positive())]
    seq: Option<usize>,
    /// Windows or examples to read; window w reads tokens wT..wT+T and predicts each next one [default: the whole file]
    #[arg(long, value_name = "N", value_parser = positive())]
    windows: Option<usize>,
    /// Also report the KL divergence from this model, which runs as it is stored
    #[arg(long, value_name = "MODEL")]
    against: Option<String>,
    #[command(flatten)]
    records: RecordSettings,
    #[command(flatten)]
    flags: ModelFlags,
}

impl Eval {
    pub fn run(self) -> Result<()> {
        let (model, device) = self.flags.open_beside([&*self.data])?;
        let window = self.seq.unwrap_or(DEFAULT_SEQ.min(model.checkpoint.config.context));
        let reader = Reader { settings: &self.records, note: &note_with_flags, ..model.reader(self.seq) };
        let (name, data) = (self.data.display(), Dataset::read(&self.data, &reader)?);
        match &data {
            Dataset::Tokens(tokens) => {
                let (count, targets) = (tokens.len(), tokens.len().saturating_sub(1));
                let seq = window.min(targets).max(1);
                let windows = self.windows.unwrap_or(targets.div_ceil(seq).max(1));
                let needed = window * (windows - 1) + 2;
                ensure!(needed <= count, "{name} has {count} tokens, and {windows} × {window} needs {}", window * windows + 1);
                // The last window may be short.
                let rows = targets.min(seq * windows);
                let window = |start: usize| Example::of_text(&Vec::from_iter(tokens.get(start..rows.min(start + seq) + 1)));
                self.score(&model, &device, &data, (0..rows).step_by(seq).map(window), [seq, rows])
            }
            Dataset::Examples(examples) => {
                let seq = data.longest(window);
                let (count, divided) = (examples.pieces(seq).count(), data.divided(seq));
                let wanted = self.windows.unwrap_or(count);
                ensure!(wanted <= count, "{name} has {count} examples, and --windows is {wanted}");
                if divided > 0 {
                    note(format_args!("{divided} texts are longer than {seq} tokens, and are read in pieces"));
                }
                let pieces = || examples.pieces(seq).take(wanted);
                let rows = pieces().map(|piece| piece.len() - 1).sum();
                self.score(&model, &device, &data, pieces().map(|piece| examples.get(piece)), [seq, rows])
            }
        }
    }

    /// The `examples` feed `rows` tokens to the model, each at most `seq`.
    fn score(
        &self,
        model: &Model,
        device: &Device,
        data: &Dataset,
        mut examples: impl Iterator<Item = Example>,
        [seq, rows]: [usize; 2],
    ) -> Result<()> {
        let options =
            Options { context: Some(seq), batch: BATCH, reuse_prefixes: false, speculate: false, ..self.flags.options() };
        let mut reference = self.against.as_deref().map(|name| load_reference(name, model, device, &options)).transpose()?;
        let mut engine = load(model, device, &options)?;
        let (bar, mut loss_masks) = (progress_bar(rows, "tokens")?, HashMap::new());
        let (mut total, mut divergence, mut tokens, mut queued) = (0.0, 0.0, 0, 0);
        // Enough ahead to keep every step in flight full, without holding a copy of all the data. Two engines give their
        // outputs in the same order only if they take one example at a time.
        let ahead = if reference.is_some() { 1 } else { 4 * BATCH };
        for scored in 0..rows {
            while queued < scored + ahead
                && let Some(Example { ids, trained }) = examples.next()
            {
                queued += ids.len() - 1;
                let request = match &mut reference {
                    Some(reference) => reference.add_scoring_with_logits(ids.clone()).and(engine.add_scoring_with_logits(ids))?,
                    None => engine.add_scoring(ids)?,
                };
                loss_masks.insert(request, trained.into_iter().skip(1));
            }
            let output = engine.next_output()?.context("a token was not scored")?;
            let expected = reference.as_mut().map(Engine::next_output).transpose()?.flatten();
            if loss_masks.get_mut(&output.request).and_then(Iterator::next) == Some(true) {
                (total, tokens) = (total - f64::from(output.logprob), tokens + 1);
                divergence += expected.map_or(Ok(0.0), |expected| kl_divergence(&expected, &output))?;
            }
            if output.finish.is_some() {
                loss_masks.remove(&output.request);
            }
            bar.inc(1);
        }
        drop(bar);
        data.mapped_files().check()?;

        let (loss, divergence) = (total / tokens as f64, reference.map(|_| divergence / tokens as f64));
        if self.flags.json {
            let mut result = json!({"loss": loss, "perplexity": loss.exp(), "tokens": tokens});
            divergence.into_iter().for_each(|divergence| result["kl_divergence"] = divergence.into());
            say(result)?;
        } else {
            let divergence = divergence.map(|divergence| format!(", KL divergence {divergence:.6}")).unwrap_or_default();
            say(format_args!("loss {loss:.6}, perplexity {:.4}{divergence}, over {tokens} tokens", loss.exp()))?;
        }
        profile::report(&self.flags, &engine.take_timings())
    }
}

/// Loads the model that `model` is compared with. Their ids must stand for the same tokens.
fn load_reference(name: &str, model: &Model, device: &Device, options: &Options) -> Result<Engine> {
    let options = Options { weights: None, cache: None, adapter: None, tokenizer: None, profile: false, ..options.clone() };
    let reference = Model::open(name, &options)?;
    let [found, vocab] = [&reference, model].map(|model| model.checkpoint.config.vocab);
    let advice = "give --against another copy of the same model";
    ensure!(found == vocab, "{name} has {found} tokens, and {} has {vocab}; {advice}", model.checkpoint.name);
    if let (Some(theirs), Some(ours)) = (&reference.tokenizer, &model.tokenizer) {
        // Formats spell special tokens, and those that only pad a vocabulary, in their own ways.
        let ids = 0..theirs.size().min(ours.size()) as u32;
        let other = ids.clone().filter(|&id| theirs.spell(Some(id), id) != ours.spell(Some(id), id)).count();
        ensure!(2 * other <= ids.len(), "{name} has another tokenizer: {other} of its tokens differ; {advice}");
    }
    reference.load(&device.checked(&reference.graph, options.math, None)?, &options)
}
