//! The stages that start a run or resume it, in the order that every rank goes through them.

use super::{
    chat_template::{self, TemplateTokens},
    folder,
    group::ProcessGroup,
    invocation::Invocation,
    job::Job,
    loader::DataLoader,
    lora::Lora,
    metrics::Metrics,
    recipe::Optimizer,
    record::{Best, Identity, Record, VERSION},
    state,
    stepper::{MicroBatch, Stepper},
    unhashed,
};
use crate::{
    device::Device,
    gpu::Kernels,
    graph::Recompute,
    load::{Model, Options},
    tensor::MappedFiles,
};
use anyhow::{Context, Result, anyhow, bail, ensure};

const ALLOW_CHANGE_HINT: &str = "add `Job::allow_data_change` to go on from the saved weights and optimizer state";

pub struct Setup<'a> {
    pub group: &'a ProcessGroup,
    pub job: &'a Job,
    pub options: &'a Options,
}

impl Setup<'_> {
    /// Refuses bad settings and a folder that is taken, before any data is read.
    pub fn check(&self, model: &Model) -> Result<()> {
        let Self { group, job, .. } = *self;
        job.check_for(group.world_size())?;
        ensure!(
            !job.new || model.adapter.is_none(),
            "`Options::adapter` belongs to a trained model, and `Job::new` starts from random weights"
        );
        ensure!(
            job.optimizer != Optimizer::Muon || job.lora.rank.is_none() && model.adapter.is_none(),
            "`Job::optimizer = muon` updates whole matrices, and cannot train an adapter; leave it out with `Lora::rank` or `Options::adapter`"
        );
        if group.is_main() { folder::check(&job.out, job.resume) } else { Ok(()) }
    }

    /// Gives the model its chat template and its adapter, and notes what that took.
    fn prepare(&self, model: Model) -> Result<(Model, Vec<String>)> {
        let Self { job, options, .. } = *self;
        let Some(name) = &job.chat_template else { return Ok((job.lora.prepare(model, options, job.seed)?, Vec::new())) };
        let (model, TemplateTokens { added, needs_embeddings }) = chat_template::apply(model, name, options)?;
        let lora = Lora { train_embeddings: job.lora.train_embeddings || needs_embeddings, ..job.lora.clone() };
        let model = lora.prepare(model, options, job.seed)?;
        let mut notes = Vec::from_iter((!added.is_empty()).then(|| format!("new tokens: {}", added.join(" "))));
        if model.adapter.is_some() && needs_embeddings && !job.lora.train_embeddings {
            notes.push("the model does not know the template's tokens, so `Lora::train_embeddings` is on".into());
        }
        Ok((model, notes))
    }

    /// Prepares the model for training, reads the data, and describes the run as it is before its first step.
    pub fn load(&self, model: Model, device: &Device) -> Result<(Model, DataLoader, Record)> {
        let Self { group, job, options } = *self;
        let adapter =
            options.adapter.as_ref().zip(model.adapter.as_ref()).map(|(folder, adapter)| Identity::of_adapter(folder, adapter));
        let (mut model, notes) = self.prepare(model)?;
        if job.optimizer == Optimizer::Muon {
            model.graph.use_muon();
        }
        let saved = if group.is_main() { folder::last_record(&job.out)? } else { None };
        let is_from_0_2 = saved.as_ref().is_some_and(Record::is_from_0_2);
        let version = group.broadcast(saved.as_ref().filter(|saved| saved.step > 0).map_or(VERSION, |saved| saved.version))?;
        // A chat template may write the date. Every rank, and every resume, must use the date of rank 0's first start.
        let mut hold_clock =
            |clock: Option<String>| model.tokenizer.as_mut().map_or(Ok(None), |tokenizer| tokenizer.hold_clock(clock.as_deref()));
        let clock = if group.is_main() { hold_clock(saved.and_then(|saved| saved.clock))? } else { None };
        let clock = hold_clock(group.broadcast(clock)?)?;

        let mut data = DataLoader::read(job, group.world_size(), &model, version).map_err(|error| {
            let hint = "shadelm 0.2.0 saved this run, and accepted some data that is now refused. Once the data is corrected";
            if is_from_0_2 && !job.allow_data_change { anyhow!("{error:#}. {hint}, {ALLOW_CHANGE_HINT}") } else { error }
        })?;
        data.notes.extend(notes);
        ensure!(
            job.beta.is_none() || data.train.has_pairs(),
            "`Job::beta` is for DPO, and the data has no `chosen` and `rejected`"
        );
        ensure!(
            job.patience.is_none() || data.val.len() > 0,
            "`Job::patience` counts validations, and the run has none; give it `Job::val`, and do not set `Job::val_every = 0`"
        );
        if model.adapter.is_some() {
            data.mapped.extend(&MappedFiles::of(model.checkpoint.tensors.values()));
        }
        // The byte tokenizer would turn the trained model's text into noise.
        if data.has_unknown_tokenizer {
            (model.checkpoint.tokenizer, model.tokenizer) = (None, None);
        }
        if let Some(tokenizer) = &model.tokenizer {
            tokenizer.complete(&mut model.checkpoint.generation, model.checkpoint.config.vocab);
        }
        let recipe = job.recipe(group.world_size(), data.seq, &data.train, &model, options);
        ensure!(recipe.warmup <= recipe.steps, "`Job::warmup` is {}, but the run has {} steps", recipe.warmup, recipe.steps);
        let record = Record {
            version,
            step: 0,
            model: Identity::of_model(&model.checkpoint, job.new),
            config: model.checkpoint.settings()?.0,
            tokenizer: Identity::of_tokenizer(&model),
            clock,
            adapter,
            data: data.train_files.clone(),
            val: data.val_files.clone(),
            recipe,
            micro_batch: MicroBatch::whole(job.batch),
            tiling: device.tiling(),
            kernels: None,
            state_hash: None,
            best: None,
            invocation: Invocation::to_json(&model.checkpoint.name, options, job),
        };
        Ok((model, data, record))
    }

    pub fn check_ranks_agree(&self, record: &Record) -> Result<()> {
        let records = self.group.all_gather(record.clone())?;
        records.iter().enumerate().skip(1).try_for_each(|(rank, other)| {
            records[0].check_same(other).with_context(|| format!("from rank 0 to rank {rank}, the run is not the same"))
        })
    }

    /// Rank 0 locks the output folder, and every rank brings `record` up to the folder's last save.
    ///
    /// Returns rank 0's metrics file, and the micro-batches to choose from. A resumed run keeps the saved one,
    /// unless changed data has made its sequences longer.
    pub fn open_folder(&self, record: &mut Record) -> Result<(Option<Metrics>, Vec<MicroBatch>)> {
        let (metrics, saved) = self.group.is_main().then(|| lock(self.job, record)).transpose()?.unzip();
        record.best = self.group.broadcast(record.best)?;
        let Some(saved) = self.group.broadcast(saved.flatten())? else {
            return Ok((metrics, MicroBatch::choices(self.job.batch).collect()));
        };
        (record.step, record.tiling) = (saved.step, saved.tiling.or(record.tiling));
        (record.kernels, record.state_hash) = (saved.kernels, saved.state_hash);
        let is_longer = record.recipe.seq > saved.recipe.seq;
        Ok((metrics, if is_longer { MicroBatch::choices(self.job.batch).collect() } else { vec![saved.micro_batch] }))
    }

    /// The device with the record's kernel variants and tile sizes, since others would round differently.
    ///
    /// `Options::kernels` overrules the saved variants, and a GPU that lacks them keeps its own.
    pub fn pin_kernels(&self, device: &Device, model: &Model, record: &mut Record) -> Result<Device> {
        let mut device = device.clone();
        if let (Kernels::Auto, Some(Ok(Kernels::Only(saved)))) =
            (&self.options.kernels, record.kernels.as_deref().map(str::parse))
        {
            device = device.with_variants(&saved).unwrap_or(device);
        }
        if let Some(tiling) = record.tiling {
            device = device.with_tiling(tiling)?;
        }
        // The record must name the kernels that will run, which are those that pass their check.
        let device =
            device.checked(&model.graph.differentiate(&model.graph.trainable(), Recompute::Cheap)?, self.options.math, None)?;
        record.kernels = device.variants().map(|variants| Kernels::Only(variants.clone()).to_string()).or(record.kernels.take());
        Ok(device)
    }

    /// On rank 0, loads the saved state into `stepper`, or else writes a new run's first record.
    pub fn restore(&self, stepper: &mut Stepper, model: &Model, record: &Record, validates: bool) -> Result<()> {
        let out = &self.job.out;
        let [size, best] = state::save_sizes(stepper.graph(), model.checkpoint.config.vocab);
        check_room(self.job, record, [size, if validates && record.best.is_none() { best } else { 0 }])?;
        match record.step {
            0 => folder::commit(out, |staging| record.write(staging)),
            _ => state::restore(out, stepper, record, |entries| unhashed::check(out, entries, model, record)),
        }
    }
}

/// Finds a full disk before any step is wasted. After a resume, the earlier save already has its room on the disk.
fn check_room(job: &Job, Record { step, recipe, .. }: &Record, sizes: [u64; 2]) -> Result<()> {
    let Some(free) = folder::free_space(&job.out).filter(|_| *step < recipe.steps) else { return Ok(()) };
    let saves_again = job.save_every.map_or(recipe.steps > 1, |every| (1..recipe.steps).contains(&every));
    folder::check_room(&job.out, free, sizes, *step == 0 && saves_again)
}

/// Locks the folder for the run in `record`, gives that its best step, and finds the record of its last save.
fn lock(job @ Job { out, resume, .. }: &Job, record: &mut Record) -> Result<(Metrics, Option<Record>)> {
    let metrics = Metrics::open(out)?;
    // Another run may have come and gone while the data was read.
    folder::check(out, *resume)?;
    let recovered = folder::recover(out).and_then(|()| folder::recover(&out.join(folder::BEST)));
    recovered.with_context(|| format!("cannot finish the last save in {}", out.display()))?;
    let Some(saved) = Record::read(out)?.filter(|saved| folder::has_weights(out, saved)) else { return Ok((metrics, None)) };
    check_resumable(job, &saved, record)?;
    let folder = out.join(folder::BEST);
    let best = Best::read(&folder)?.or(saved.best);
    if saved.has_same_validation(record) {
        record.best = best;
    } else if let Some(Best { step, .. }) = best.filter(|_| folder.exists()) {
        // A loss on other data cannot say that later weights are better than these.
        let aside = out.join(format!("{}-step-{step}", folder::BEST));
        std::fs::rename(&folder, &aside).with_context(|| format!("cannot move {} to {}", folder.display(), aside.display()))?;
    }
    Ok((metrics, Some(saved).filter(|saved| saved.step > 0)))
}

/// Fails, with a way to go on, unless `now` is the `saved` run or differs from it only by data that the job allows to change.
fn check_resumable(job: &Job, saved: &Record, now: &Record) -> Result<()> {
    let Err(change) = saved.check_same(now) else { return Ok(()) };
    let (name, place) = (job.out.display(), if saved.recipe.lora.is_some() { "`Options::adapter`" } else { "the model" });
    let expected = if saved.has_same_tokens(now) { saved.clone() } else { saved.with_data_of(now) };
    if let Err(change) = expected.check_same(now) {
        // The name `q4` has changed its meaning, so the command that started the run may no longer resume it.
        let weights = saved.recipe.weights.as_ref().filter(|_| saved.recipe.weights != now.recipe.weights);
        let hint = weights.map(|weights| format!(" To go on, give it `Options::weights = {weights}`.")).unwrap_or_default();
        bail!(
            "cannot resume {name}: {change:#}.{hint} For a changed run, name another `Job::out`, and to train {name} further, give it as {place}"
        );
    }
    let cause = if saved.is_from_0_2() {
        "shadelm 0.2.0 saved this run, and read special tokens in answers, added tokens, BOS and CR line ends differently, so \
         the files may be unchanged. To use the data as it is read now"
    } else {
        "Restore the data, or to use it as it is now"
    };
    ensure!(job.allow_data_change, "cannot resume {name}: {change:#}. {cause}, {ALLOW_CHANGE_HINT}");
    let (step, steps) = (saved.step, now.recipe.steps);
    ensure!(
        step < steps,
        "cannot resume {name}: it has taken {step} steps, and the changed data gives {steps}; raise `Job::epochs` or `Job::steps`"
    );
    Ok(())
}
