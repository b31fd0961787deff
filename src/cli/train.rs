//! `shadelm train`

use super::{
    console::{note, printable, progress_bar, say},
    flags::{ModelFlags, describe_device},
    hints::{note_with_flags, with_flags},
    interrupt, profile,
};
use crate::{
    Device, Model,
    graph::Recompute,
    model::Checkpoint,
    train::{Event, Job, Metric, MicroBatch, ProcessGroup, Recipe, RunSummary, Trainer},
};
use anyhow::Result;
use clap::error::ErrorKind;
use serde::Serialize;
use std::sync::atomic::Ordering;

/// Bytes that are shown from each end of a part of an example.
const SHOWN: usize = 300;

const EXAMPLE: &str = r#"A line of JSON Lines is one of:
  {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}
  {"prompt": "...", "completion": "..."}
  {"text": "..."}

From such a file to a GGUF:
  shadelm train MODEL --data chats.jsonl --lora 16 --out my-adapter
  shadelm run MODEL --adapter my-adapter --chat -i "..."
  shadelm convert MODEL tuned.gguf --adapter my-adapter --weights q8"#;

#[derive(clap::Args)]
#[command(after_help = EXAMPLE, mut_arg("adapter", |flag| flag.help("Train this adapter further").help_heading("Adapter")))]
pub struct Train {
    #[command(flatten)]
    flags: ModelFlags,
    #[command(flatten)]
    job: Job,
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
    pub fn run(self) -> Result<()> {
        if let Err(error) = self.job.check() {
            clap::Error::raw(ErrorKind::ValueValidation, with_flags(error) + "\n").exit();
        }
        let group = ProcessGroup::from_launcher()?;
        let (ended, is_main) = (group.all_succeed(self.train(&group)), group.is_main());
        drop(group);
        match ended {
            // Only rank 0 reports an error. If another rank failed too, mpirun might end rank 0 before it had said why.
            _ if !is_main => Ok(()),
            Ok(Ending::Stopped) => interrupt::exit(),
            ended => ended.map(drop),
        }
    }

    fn train(&self, group: &ProcessGroup) -> Result<Ending> {
        let options = group.share_machine(self.flags.options())?;
        let (model, device) = if self.job.new {
            let checkpoint = Checkpoint::initial(&self.flags.model, self.job.seed)?;
            (Model::new(checkpoint, &options)?, Device::open(&options.device, &options.kernels)?)
        } else {
            Model::open_with_device(&self.flags.model, &options)?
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
        if self.job.new && trainer.reads_bytes() && vocab > 256 {
            note(format_args!("tokenizer: bytes, which use 256 of the model's {vocab} tokens; -z names another"));
        }
        describe(&trainer)?;

        let (steps, mut shown) = (trainer.recipe().steps, Ok(()));
        let bar = progress_bar(steps, "steps")?.with_position(trainer.step() as u64);
        trainer.run(stop, |event| {
            if let Event::Measured { metric: Metric::Step { step, loss, .. }, tok_s } = event {
                bar.set_message(format!("at {tok_s:.0} tok/s, loss {loss:.3}"));
                bar.set_position(step as u64);
            }
            // With nobody left to read the results, the run is saved and ends.
            if let Err(error) = bar.suspend(|| self.show(event, steps)) {
                stop.store(true, Ordering::Relaxed);
                shown = Err(error);
            }
        })?;
        drop(bar);
        profile::report(&self.flags, &trainer.take_timings())?;
        if trainer.step() < steps {
            note(format_args!("stopped after step {} of {steps}; add --resume to go on", trainer.step()));
            return shown.map(|()| Ending::Stopped);
        }
        let (model, out) = (&self.flags.model, self.job.out.display());
        match trainer.recipe().lora {
            Some(_) => note(format_args!(
                "all {steps} steps are done; add --adapter {out} to use it, as in `shadelm convert {model} tuned.gguf --adapter {out}`"
            )),
            None => note(format_args!("all {steps} steps are done; the model is {out}")),
        }
        shown.map(|()| Ending::Done)
    }

    fn show(&self, event: Event, steps: usize) -> Result<()> {
        let digits = steps.to_string().len();
        match event {
            Event::Measured { metric, tok_s } if self.flags.json => {
                say(serde_json::to_string(&Line { metric, tok_s: matches!(metric, Metric::Step { .. }).then_some(tok_s) })?)?
            }
            Event::Measured { metric: Metric::Step { step, loss, grad_norm, lr }, tok_s } => say(format_args!(
                "step {step:>digits$}/{steps}  loss {loss:.4}  grad norm {grad_norm:.3}  lr {lr:.2e}  {tok_s:.0} tok/s"
            ))?,
            Event::Measured { metric: Metric::Validation { step, val_loss }, .. } => {
                say(format_args!("step {step:>digits$}/{steps}  validation loss {val_loss:.4}"))?
            }
            Event::Sampled { step, text } => note(format_args!("sample after step {step}:\n{}", quote(&text))),
            Event::Saved { step } => note(format_args!("saved step {step} in {}", self.job.out.display())),
        }
        Ok(())
    }
}

fn describe(trainer: &Trainer) -> Result<()> {
    let &Recipe { steps, batch, seq, lora, .. } = trainer.recipe();
    let (RunSummary { train, val, divided, example, parameters, notes, .. }, per_step) =
        (trainer.summary()?, trainer.recipe().per_step());
    notes.into_iter().for_each(note_with_flags);
    if let Some(rank) = lora {
        note(format_args!("adapter: rank {rank}, {parameters} parameters"));
    }
    if let Some(runs) = example {
        note(format_args!(
            "data: {} examples with {} trained tokens of {}, and {} examples for validation; {steps} steps of {per_step}, the longest {seq} tokens",
            train.sequences, train.trained, train.tokens, val.sequences,
        ));
        let marked = runs.iter().map(|(text, trained)| if *trained { format!("⟦{}⟧", shorten(text)) } else { shorten(text) });
        note(format_args!("the first example, with its trained part in ⟦ ⟧:\n{}", quote(&String::from_iter(marked))));
    } else {
        note(format_args!(
            "data: {} tokens to train on, {} for validation; {steps} steps of {per_step} × {seq}",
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
