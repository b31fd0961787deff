//! `shadelm train`

use super::{
    console::{counted, note, printable, progress_bar, say},
    flags::{ModelFlags, describe_device},
    hints::{note_with_flags, with_flags},
    interrupt, profile,
};
use crate::{
    Device, Model, Options,
    graph::Recompute,
    train::{Best, Event, Job, Metric, MicroBatch, Preference, ProcessGroup, Recipe, RunSummary, Trainer},
};
use anyhow::{Result, ensure};
use clap::{ArgMatches, error::ErrorKind, parser::ValueSource};
use serde::Serialize;
use std::sync::atomic::Ordering;

/// Bytes that are shown from each end of a part of an example.
const SHOWN: usize = 300;

const EXAMPLE: &str = r#"A record of JSON, or a row of CSV or Parquet, is Alpaca's, ShareGPT's, or one of:
  {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}
  {"prompt": "...", "completion": "..."}
  {"prompt": "...", "chosen": "...", "rejected": "..."}
  {"text": "..."}

From such a file to a GGUF:
  shadelm train MODEL --data chats.jsonl --lora 16 --out my-adapter
  shadelm run my-adapter --chat -i "..."
  shadelm convert my-adapter tuned.gguf --weights q8"#;
/// The shape of `--new` with no MODEL.
const DEFAULT_SHAPE: &str = "stories15m";

#[derive(clap::Args)]
#[command(after_help = EXAMPLE, mut_arg("adapter", |flag| flag.help("Train this adapter further").help_heading("Adapter")))]
#[command(mut_arg("model", optional_model))]
pub struct Train {
    #[command(flatten)]
    flags: ModelFlags,
    #[command(flatten)]
    job: Job,
}

/// A resumed run knows its model, and a new one has a default shape.
fn optional_model(model: clap::Arg) -> clap::Arg {
    let defaults = [("new", "true", DEFAULT_SHAPE), ("resume", "true", "")];
    model.required(false).required_unless_present_any(["new", "resume"]).default_value_ifs(defaults)
}

#[derive(Serialize)]
struct Line {
    #[serde(flatten)]
    metric: Metric,
    #[serde(skip_serializing_if = "Option::is_none")]
    tok_s: Option<f64>,
}

enum Ending {
    Done,
    Stopped,
}

impl Train {
    pub fn run(mut self, matches: &ArgMatches) -> Result<()> {
        ensure!(self.flags.cache.is_none(), "--cache sets the KV cache, and training has none; leave it out");
        let mut options = self.flags.options();
        if self.job.resume && (self.job.data.is_empty() || self.flags.model.is_empty() || self.job.out.as_os_str().is_empty()) {
            // In `--resume DIR`, the folder stands where a model would.
            if self.job.out.as_os_str().is_empty() {
                self.job.out = std::mem::take(&mut self.flags.model).into();
            }
            ensure!(
                !self.job.out.as_os_str().is_empty(),
                "--resume needs the folder of a run, as in `shadelm train --resume DIR`"
            );
            let is_typed = |id: &&str| matches.value_source(id) == Some(ValueSource::CommandLine);
            let typed = Vec::from_iter(matches.ids().map(clap::Id::as_str).filter(is_typed));
            let saved;
            (saved, options, self.job) = self.job.resumed_with(&options, &typed)?;
            if self.flags.model.is_empty() {
                self.flags.model = saved;
            }
        }
        if let Err(error) = self.job.check() {
            clap::Error::raw(ErrorKind::ValueValidation, with_flags(error) + "\n").exit();
        }
        let group = ProcessGroup::from_launcher()?;
        let (ended, is_main) = (group.all_succeed(self.train(&group, options)), group.is_main());
        drop(group);
        match ended {
            // Only rank 0 reports an error. If another rank failed too, mpirun might end rank 0 before it had said why.
            _ if !is_main => Ok(()),
            Ok(Ending::Stopped) => interrupt::exit(),
            ended => ended.map(drop),
        }
    }

    fn train(&self, group: &ProcessGroup, options: Options) -> Result<Ending> {
        let (name, options) = Model::resolve_adapter(&self.flags.model, &group.share_machine(options)?)?;
        let (model, device) = if self.job.new {
            (self.job.new_model(&name, &options)?, Device::open(&options.device, &options.kernels)?)
        } else {
            Model::open_with_device(&name, &options)?
        };
        let vocab = model.checkpoint.config.vocab;
        let mut trainer = Trainer::distributed(group, model, &device, &options, &self.job)?;
        self.flags.check_trace([])?;
        let stop = interrupt::defer();
        let devices = group.all_gather(describe_device(trainer.device(), trainer.runs_on()))?;
        if !group.is_main() {
            return trainer.run(stop, drop).map(|()| Ending::Done);
        }
        for (rank, device) in devices.iter().enumerate() {
            note(if group.world_size() > 1 { format!("rank {rank}, {device}") } else { device.clone() });
        }
        if self.job.new && trainer.reads_bytes() {
            note(format_args!(
                "tokenizer: bytes, which use 256 of the model's {vocab} tokens; --vocab N trains one, and -z names one"
            ));
        } else if let Some(asked) = self.job.shape.vocab {
            note(format_args!(
                "tokenizer: {vocab} tokens, trained on the data{}",
                if vocab < asked { ", which has no more to merge" } else { "" }
            ));
        }
        describe(&trainer)?;

        let (steps, mut shown) = (trainer.recipe().steps, Ok(()));
        let bar = progress_bar(steps, "steps")?.with_position(trainer.step() as u64);
        trainer.run(stop, |event| {
            if let Event::Measured { metric: Metric::Step { step, loss, .. }, tok_s } = event {
                bar.set_message(format!("at {tok_s:.0} tok/s, loss {loss:.3}"));
                bar.set_position(step as u64);
            } else if let Event::Scored { done, total } = event {
                bar.set_message(format!("after scoring the reference: {done} of {total}"));
                bar.reset_eta();
            }
            // With nobody left to read the results, the run is saved and ends.
            if let Err(error) = bar.suspend(|| self.show(event, steps)) {
                stop.store(true, Ordering::Relaxed);
                shown = Err(error);
            }
        })?;
        drop(bar);
        profile::report(&self.flags, &trainer.take_timings())?;
        let (step, out) = (trainer.step(), self.job.out.display());
        if step < steps && !trainer.is_out_of_patience() {
            note(format_args!("stopped after step {step} of {steps}; go on with `shadelm train --resume {out}`"));
            return shown.map(|()| Ending::Stopped);
        }
        let ended = if step < steps {
            format!("--patience ended the run at step {step} of {steps}")
        } else {
            format!("finished {}", counted(steps, "step"))
        };
        let kind = if trainer.recipe().lora.is_some() { "adapter" } else { "model" };
        note(format_args!("{ended}; the last {kind} is {out}, as in `shadelm run {out}` or `shadelm convert {out} tuned.gguf`"));
        if let Some(Best { step, val_loss }) = trainer.best() {
            if let Some(first) = trainer.first_val_loss().filter(|&first| first <= val_loss) {
                note(format_args!("no step beat the validation loss of {first:.4} that the run started with; try a lower --lr"));
            }
            note(format_args!(
                "the best {kind} is {}, from step {step}, with a validation loss of {val_loss:.4}",
                trainer.best_folder().display()
            ));
        }
        shown.map(|()| Ending::Done)
    }

    fn show(&self, event: Event, steps: usize) -> Result<()> {
        let digits = steps.to_string().len();
        match event {
            Event::Measured { metric, tok_s } if self.flags.json => {
                say(serde_json::to_string(&Line { metric, tok_s: matches!(metric, Metric::Step { .. }).then_some(tok_s) })?)?
            }
            Event::Measured { metric: metric @ Metric::Step { step, loss, grad_norm, lr, .. }, tok_s } => say(format_args!(
                "step {step:>digits$}/{steps}  loss {loss:.4}{}  grad norm {grad_norm:.3}  lr {lr:.2e}  {tok_s:.0} tok/s",
                rewards(metric)
            ))?,
            Event::Measured { metric: metric @ Metric::Validation { step, val_loss, .. }, .. } => {
                say(format_args!("step {step:>digits$}/{steps}  validation loss {val_loss:.4}{}", rewards(metric)))?
            }
            Event::Scored { done: 1, total } => {
                note(format_args!("DPO: scoring {total} steps of pairs with the reference first"))
            }
            Event::Scored { .. } => {}
            Event::SavedBest(Best { step, .. }) => note(format_args!("step {step} is the best so far")),
            Event::Sampled { step, text } => note(format_args!("sample after step {step}:\n{}", quote(&text))),
            Event::Saved { step } => note(format_args!("saved step {step} in {}", self.job.out.display())),
        }
        Ok(())
    }
}

fn rewards(metric: Metric) -> String {
    metric
        .preference()
        .map_or_else(String::new, |Preference { margin, accuracy }| format!("  margin {margin:.3}  accuracy {accuracy:.3}"))
}

fn describe(trainer: &Trainer) -> Result<()> {
    let &Recipe { steps, batch, seq, lora, .. } = trainer.recipe();
    let (RunSummary { train, val, divided, example, rejected, parameters, notes, .. }, per_step) =
        (trainer.summary()?, trainer.recipe().per_step());
    let steps = counted(steps, "step");
    notes.into_iter().for_each(note_with_flags);
    if let Some(rank) = lora {
        note(format_args!("adapter: rank {rank}, {parameters} parameters"));
    }
    if let Some(runs) = example {
        let unit = if rejected.is_some() { "preference pairs" } else { "examples" };
        note(format_args!(
            "data: {} {unit} with {} trained tokens of {}, and {} {unit} for validation; {steps} of {per_step}, the longest {seq} tokens",
            train.sequences, train.trained, train.tokens, val.sequences,
        ));
        note(format_args!("the first example, with its trained part in ⟦ ⟧:\n{}", marked(&runs)));
        rejected.inspect(|runs| note(format_args!("which is preferred to:\n{}", marked(&runs[runs.len() - 1..]))));
    } else {
        note(format_args!(
            "data: {} tokens to train on, {} for validation; {steps} of {per_step} × {seq}",
            train.tokens, val.tokens
        ));
    }
    if divided > 0 {
        note(format_args!(
            "{divided} texts are longer than --seq {seq}, so each is read as several examples; none of it is lost"
        ));
    }
    announce_micro_batch(trainer.micro_batch(), batch, seq);
    if trainer.step() > 0 {
        note(format_args!("resuming after step {}", trainer.step()));
    }
    Ok(())
}

fn marked(runs: &[(String, bool)]) -> String {
    quote(&String::from_iter(
        runs.iter().map(|(text, trained)| if *trained { format!("⟦{}⟧", shorten(text)) } else { shorten(text) }),
    ))
}

/// Indents a text as a quotation, without its control characters.
fn quote(text: &str) -> String {
    format!("  | {}", printable(text).replace('\n', "\n  | "))
}

/// Keeps only both ends of a long text.
fn shorten(text: &str) -> String {
    let (start, end) = (text.floor_char_boundary(SHOWN), text.ceil_char_boundary(text.len().saturating_sub(SHOWN)));
    if start < end { format!("{} … {}", &text[..start], &text[end..]) } else { text.into() }
}

pub fn announce_micro_batch(micro_batch: MicroBatch, batch: usize, seq: usize) {
    if micro_batch != MicroBatch::whole(batch) {
        let again = if micro_batch.recompute == Recompute::Layers { ", and each layer is computed twice" } else { "" };
        note(format_args!("to fit in memory, a pass is {} × {seq}{again}", micro_batch.batch));
    }
}
