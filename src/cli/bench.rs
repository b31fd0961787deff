//! `shadelm bench`: times requests through the engine, as `run` makes them.

use super::{
    console::say,
    flags::{ModelFlags, SamplingFlags, announce, load, positive},
    profile,
    train::announce_micro_batch,
};
use crate::{
    DType, Device, Engine, Model, Options, Request, Sampling,
    graph::{Batch, ExpertOp, Graph, Op, Pass, Rows, Stats, UpdateSettings},
    train::{Lora, MicroBatch, ProcessGroup, Stepper},
};
use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use serde::Serialize;
use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

/// Short steps overlap, so a timed run has as many as start within this time.
const TRAIN_RUN_TIME: Duration = Duration::from_millis(250);
const MAX_TOKENS: usize = 1 << 24;

#[derive(clap::Args)]
pub struct Bench {
    /// Tokens in the prompt of the prefill test; 0 skips it [default: 512, or the model's context]
    #[arg(long, value_name = "N")]
    prefill: Option<usize>,
    /// Steps in the decode test; 0 skips it [default: 128, or what the context leaves]
    #[arg(long, value_name = "N")]
    decode: Option<usize>,
    /// Tokens already in the cache when decoding starts
    #[arg(long, value_name = "N", default_value_t = 0)]
    depth: usize,
    /// Sequences at a time
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = positive())]
    batch: usize,
    /// Time training steps of B sequences of T tokens instead, such as 4x64
    #[arg(long, value_name = "BxT", conflicts_with_all = ["prefill", "decode", "depth", "batch"], value_parser = batch_shape)]
    train: Option<[usize; 2]>,
    #[command(flatten)]
    lora: Lora,
    /// Timed runs of each test, after one to warm up; the median counts
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = positive())]
    repeat: usize,
    #[command(flatten)]
    flags: ModelFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
}

#[derive(Serialize)]
struct Measurement<'a> {
    test: &'static str,
    tok_s: f64,
    /// The memory bandwidth, counting only the weights, each read once in a step.
    gb_s: f64,
    /// The arithmetic throughput, counting only the linear layers.
    tflop_s: f64,
    peak_bytes: u64,
    device: &'a str,
    dispatches: usize,
    layer_dispatches: usize,
    /// Device buffers created during the timed runs.
    allocations: u64,
}

/// The timed part of one run.
#[derive(Clone, Copy)]
struct TimedRun {
    time: Duration,
    tokens: usize,
    picks: usize,
    steps: usize,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        let (model, device) = self.flags.open()?;
        if let Some(shape) = self.train {
            return self.train(&self.lora.prepare(model, &self.flags.options(), 1)?, &device, shape);
        }
        self.lora.check()?;
        ensure!(self.lora.rank.is_none(), "--lora times training, and needs --train BxT");
        let options =
            Options { batch: self.batch, reuse_prefixes: false, speculate: false, responsive: false, ..self.flags.options() };
        let mut engine = load(&model, &device, &options)?;
        let (context, depth) = (engine.context(), self.depth.max(1));
        let prefill = self.prefill.unwrap_or(context.min(512));
        let decode = self.decode.unwrap_or(context.saturating_sub(depth + 1).clamp(1, 128));
        ensure!(
            decode == 0 || depth.saturating_add(decode) < context,
            "{depth} + {decode} + 1 tokens do not fit in a context of {context}"
        );
        ensure!(prefill <= context, "a prompt of {prefill} tokens does not fit in a context of {context}");

        let mut timings = Vec::new();
        for (test, size) in [("prefill", prefill), ("decode", decode)].into_iter().filter(|&(_, size)| size > 0) {
            let run = |engine: &mut Engine, size| match test {
                "prefill" => self.prefill(engine, &model, size),
                _ => self.decode(engine, &model, depth, size),
            };
            run(&mut engine, size)?;
            engine.take_timings();
            let before = engine.stats();
            let mut runs = (0..self.repeat).map(|_| run(&mut engine, size)).collect::<Result<Vec<_>>>()?;
            runs.sort_by_key(|run| run.time);
            self.report(test, runs[runs.len() / 2], &model.graph, engine.device(), [before, engine.stats()])?;

            let taken = engine.take_timings();
            profile::print_table(&self.flags, &taken)?;
            timings.extend(taken);
        }
        profile::write_trace(&self.flags, &timings)
    }

    fn requests(&self, engine: &Engine, model: &Model, prompt: usize, new: usize) -> Vec<Request> {
        let mut random = fastrand::Rng::new();
        let request = |_| {
            let mut request = engine.request((0..prompt).map(|_| random.u32(..model.checkpoint.config.vocab as u32)).collect());
            (request.max_tokens, request.ignore_eos) = (Some(new), true);
            (request.sampling, request.seed) = (self.sampling.over(Sampling::GREEDY), self.sampling.seed);
            request
        };
        (0..self.batch).map(request).collect()
    }

    fn prefill(&self, engine: &mut Engine, model: &Model, size: usize) -> Result<TimedRun> {
        let (requests, start) = (self.requests(engine, model, size, 1), Instant::now());
        requests.into_iter().try_for_each(|request| engine.add(request).map(drop))?;
        while engine.next_output()?.is_some() {}
        let tokens = self.batch * size;
        Ok(TimedRun { time: start.elapsed(), tokens, picks: self.batch, steps: tokens.div_ceil(engine.chunk()) })
    }

    fn decode(&self, engine: &mut Engine, model: &Model, depth: usize, steps: usize) -> Result<TimedRun> {
        // The first sequences decode while the last ones prefill, and must outlast them.
        let head_start = ((self.batch - 1) * depth).div_ceil(engine.chunk().saturating_sub(self.batch).max(1));
        let requests = self.requests(engine, model, depth, 1 + steps + head_start);
        let ids = requests.into_iter().map(|request| engine.add(request)).collect::<Result<Vec<_>>>()?;
        let mut next = || engine.next_output()?.context("the batch does not fit in the context; lower --batch or --depth");
        let mut prefilling: HashSet<_> = ids.iter().copied().collect();
        while !prefilling.is_empty() {
            prefilling.remove(&next()?.request);
        }
        let (start, tokens) = (Instant::now(), self.batch * steps);
        (0..tokens).try_for_each(|_| next().map(drop))?;
        let time = start.elapsed();
        ids.into_iter().for_each(|id| engine.cancel(id));
        Ok(TimedRun { time, tokens, picks: tokens, steps })
    }

    fn train(&self, model: &Model, device: &Device, [batch, seq]: [usize; 2]) -> Result<()> {
        let config = &model.checkpoint.config;
        ensure!(seq <= config.context, "a sequence of {seq} tokens does not fit in a context of {}", config.context);
        let mut stepper =
            Stepper::new(&ProcessGroup::single(), &model.graph, device, &self.flags.options(), seq, MicroBatch::choices(batch))?;
        announce(stepper.learner().device(), device);
        announce_micro_batch(stepper.micro_batch(), batch, seq);

        let mut random = fastrand::Rng::with_seed(1);
        let mut sequence = || Batch::predicting(&Vec::from_iter((0..=seq).map(|_| random.u32(..config.vocab as u32))));
        let mut update = UpdateSettings { step: 0, lr: 1e-4, beta1: 0.9, beta2: 0.95, weight_decay: 0.1, clip: 1.0 };
        let mut run = |stepper: &mut Stepper| {
            let start = Instant::now();
            while start.elapsed() < TRAIN_RUN_TIME {
                update.step += 1;
                stepper.submit(Vec::from_iter((0..batch).map(|_| sequence())).into_iter(), Pass::Update(update))?;
            }
            stepper.wait()?;
            let (time, finished) = (start.elapsed(), stepper.take_finished());
            // A step whose gradients are not finite skips its update, and would seem fast.
            ensure!(finished.iter().all(|(outcome, _)| outcome.grad_norm.is_finite()), "a step's gradients are not finite");
            let tokens = finished.len() * batch * seq;
            Ok(TimedRun { time, tokens, picks: tokens, steps: finished.len() })
        };
        run(&mut stepper)?;
        stepper.learner_mut().take_timings();
        let before = stepper.learner().stats();
        let mut runs = (0..self.repeat).map(|_| run(&mut stepper)).collect::<Result<Vec<_>>>()?;
        runs.sort_by_key(|run| run.time.div_f64(run.steps as f64));

        let (mut trained, learner) = (model.graph.clone(), stepper.learner_mut());
        if model.adapter.is_none() {
            trained.convert_matrices(DType::F32);
        }
        self.report("train", runs[runs.len() / 2], &trained, learner.device(), [before, learner.stats()])?;
        profile::report(&self.flags, &learner.take_timings())
    }

    fn report(&self, test: &'static str, run: TimedRun, graph: &Graph, device: &str, [before, after]: [Stats; 2]) -> Result<()> {
        let (mut bytes, mut flops, trainable) = (0.0, 0.0, graph.trainable());
        for node in graph.nodes() {
            // A row takes this share of the matrix.
            let (weight, lora, share) = match node.op {
                Op::Linear { weight, lora, .. } => (weight, lora, 1.0),
                Op::Experts(ExpertOp::Linear { weight, choice, .. }) => {
                    (weight, None, node.rows.per_token() as f64 / graph.expert_count(choice) as f64)
                }
                _ => continue,
            };
            // A step reads the experts that any of its rows chose, and this assumes that they choose at random.
            let read = 1.0 - f64::powf(1.0 - share, run.tokens as f64 / run.steps as f64);
            for weight in [weight].into_iter().chain(lora.into_iter().flat_map(|lora| [lora.a, lora.b])) {
                let rows = if node.rows == Rows::Picks { run.picks } else { run.tokens };
                // The backward pass has a product for the input's gradient, and one for a trained weight's.
                let products = if test == "train" { 2 + usize::from(trainable.contains(&weight)) } else { 1 };
                bytes += read * (products * run.steps * graph[weight].size()) as f64;
                flops += 2.0 * share * (products * rows * graph[weight].rows() * graph[weight].cols()) as f64;
            }
        }
        let seconds = run.time.as_secs_f64();
        let (tok_s, gb_s, tflop_s) = (run.tokens as f64 / seconds, bytes / seconds / 1e9, flops / seconds / 1e12);
        let Stats { bytes: peak_bytes, allocations, dispatches, layer_dispatches } = after;
        let allocations = allocations - before.allocations;
        if self.flags.json {
            let measurement =
                Measurement { test, tok_s, gb_s, tflop_s, peak_bytes, device, dispatches, layer_dispatches, allocations };
            return say(serde_json::to_string(&measurement)?);
        }
        say(format_args!(
            "{test:<8}{tok_s:>10.1} tok/s{gb_s:>9.1} GB/s{tflop_s:>9.3} TFLOP/s   {}   \
             {dispatches} dispatches a step, {layer_dispatches} a layer, {allocations} allocations",
            ByteSize(peak_bytes),
        ))
    }
}

/// Parses `BxT`.
fn batch_shape(text: &str) -> Result<[usize; 2]> {
    let sizes = text.split_once(['x', 'X', '×']).and_then(|(batch, seq)| Some([batch.parse().ok()?, seq.parse().ok()?]));
    let [batch, seq]: [usize; 2] = sizes.context("expected sequences and tokens, such as 4x64")?;
    ensure!((1..=MAX_TOKENS).contains(&batch.saturating_mul(seq)), "a step has 1 to {MAX_TOKENS} tokens");
    Ok([batch, seq])
}
