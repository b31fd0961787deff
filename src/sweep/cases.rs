//! The steps that a sweep times, each with the CPU's result to check it by.

use crate::{
    cpu::{Cpu, CpuLearner},
    gpu::{Device, Gpu, GpuLearner, Variants, Workload},
    graph::{
        Backend, Batch, Graph, Learner, Math, PAGE, Pass, Pick, Recompute, Rule, Settings, State, Step, Token, TrainSettings,
        Weight,
    },
    tensor::Tensor,
    verify::{FAST_TOLERANCE, Probe, largest_error, verify_steps},
};
use anyhow::{Context, Result, ensure};
use std::{
    collections::{HashMap, hash_map::Entry},
    time::{Duration, Instant},
};

/// Rounding piles up over a whole backward pass: by 1.5% of the largest value, in the worst matrix of SmolLM2.
const GRADIENT_TOLERANCE: f32 = 0.05;
/// Long enough for a GPU's clocks to rise.
const LAP_TIME: Duration = Duration::from_millis(150);
/// Rows are compared this far apart, which reaches every part of a tile.
const PICK_EVERY: usize = 61;

/// Sequences, and the tokens of each.
const STEPS: [(Workload, [usize; 2]); 6] = [
    (Workload::Decode, [1, 1]),
    (Workload::FewRows, [8, 1]),
    (Workload::FewRows, [16, 1]),
    (Workload::FewRows, [32, 1]),
    (Workload::FewRows, [1, 37]),
    (Workload::Prefill, [1, 512]),
];
const BATCHES: [[usize; 2]; 2] = [[4, 64], [4, 1024]];

/// The best time of one case.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Lap {
    /// The model, then sequences × tokens.
    pub case: String,
    /// For one step.
    pub seconds: f64,
}

/// Models, with steps for them.
pub struct Cases {
    runs: Vec<Run>,
    trainings: Vec<Training>,
    /// How long a case is repeated for.
    lap_time: Duration,
}

impl Default for Cases {
    fn default() -> Self {
        Self::new(LAP_TIME)
    }
}

/// The seconds of each case so far, by its name and the fingerprint of its dispatches.
pub(super) type Timed = HashMap<(String, u64), f64>;

struct Run {
    graph: Graph,
    steps: Vec<(String, Workload, Step, Vec<f32>)>,
}

struct Training {
    name: String,
    graph: Graph,
    train_settings: TrainSettings,
    batch: Batch,
    gradients: Vec<(Weight, Vec<f32>)>,
}

impl Cases {
    pub(super) fn new(lap_time: Duration) -> Self {
        Self { runs: Vec::new(), trainings: Vec::new(), lap_time }
    }

    /// Adds decoding, batches and prompts of up to `longest` tokens, and runs them on the CPU.
    pub fn add_inference(&mut self, name: &str, graph: &Graph, longest: usize) -> Result<()> {
        self.add_steps(
            name,
            in_memory(graph)?,
            &STEPS.map(|(workload, [sequences, length])| (workload, [sequences, length.min(longest)])),
        )
    }

    /// Adds a step for each count of sequences and of their tokens, and runs them on the CPU.
    pub(super) fn add_steps(&mut self, name: &str, graph: Graph, shapes: &[(Workload, [usize; 2])]) -> Result<()> {
        let (mut cpu, mut steps) = (Cpu::new(&graph, &Settings { math: Math::Exact, ..settings() })?, Vec::new());
        for &(workload, [sequences, length]) in shapes {
            let mut step = Step::default();
            let pages = length.div_ceil(PAGE) as u32;
            for sequence in 0..sequences as u32 {
                let tokens = tokens(&graph, length, sequence).into_iter().map(Token::Id);
                let rows = step.push(tokens, 0, &Vec::from_iter(sequence * pages..(sequence + 1) * pages));
                step.picks.extend(rows.rev().step_by(PICK_EVERY).map(|row| Pick { row, rule: Rule::GREEDY }));
            }
            let logits = logits(&mut cpu, &graph, &step)?;
            steps.push((format!("{name} {sequences}×{length}"), workload, step, logits));
        }
        self.runs.push(Run { graph, steps });
        Ok(())
    }

    /// Adds training passes on sequences of up to `longest` tokens, and runs them on the CPU.
    pub fn add_training(&mut self, name: &str, model: &Graph, longest: usize) -> Result<()> {
        let graph = in_memory(&model.differentiate(&model.all_weights(), Recompute::Cheap)?)?;
        let mut batches = BATCHES.map(|[sequences, length]| [sequences, length.min(longest)]).to_vec();
        batches.dedup();
        for [sequences, length] in batches {
            let rows = sequences * length;
            let train_settings =
                TrainSettings { math: Math::Fast, rows, longest: length, memory: None, keep_values: false, profile: false };
            let batch = Batch { lengths: vec![length; sequences], ..Batch::predicting(&tokens(model, rows + 1, 0)) };
            let mut cpu = CpuLearner::new(&graph, &TrainSettings { math: Math::Exact, ..train_settings })?;
            pass(&mut cpu, &batch, 1)?;
            // A bias's gradient can cancel to nothing but rounding, and no setting bears on it.
            let matrices = graph.trained().iter().filter(|&&weight| graph.decays(weight));
            let gradients =
                matrices.map(|&weight| Ok((weight, cpu.read_state(weight, State::Gradient)?))).collect::<Result<_>>()?;
            let name = format!("{name} train {sequences}×{length}");
            self.trainings.push(Training { name, graph: graph.clone(), train_settings, batch, gradients });
        }
        Ok(())
    }

    /// Checks and then times the cases of these `workloads`, but for those that have made the same dispatches before.
    pub(super) fn time(
        &self,
        device: &Device,
        variants: &Variants,
        workloads: &[Workload],
        timed: &mut Timed,
    ) -> Result<Vec<Lap>> {
        let mut laps = Vec::new();
        let mut lap = |name: &String, fingerprint, measure: &mut dyn FnMut() -> Result<f64>| {
            let seconds = match timed.entry((name.clone(), fingerprint)) {
                Entry::Occupied(entry) => *entry.get(),
                Entry::Vacant(entry) => *entry.insert(measure().with_context(|| name.clone())?),
            };
            laps.push(Lap { case: name.clone(), seconds });
            anyhow::Ok(())
        };
        for Run { graph, steps } in &self.runs {
            let mut loaded = None;
            for (name, _, step, expected) in steps.iter().filter(|(_, workload, ..)| workloads.contains(workload)) {
                lap(name, device.step_fingerprint(variants, graph, &settings(), step)?, &mut || {
                    let mut gpu = loaded.take().map_or_else(|| Gpu::new(device, variants, graph, &settings()), Ok)?;
                    let error = largest_error(&logits(&mut gpu, graph, step)?, expected, expected.len());
                    let seconds = self.best_time(gpu.capacity().steps, |steps| run(&mut gpu, step, steps))?;
                    if error <= FAST_TOLERANCE {
                        loaded = Some(gpu);
                        return Ok(seconds);
                    }
                    // Only a comparison op by op tells a fault from rounding that has piled up over the layers.
                    drop(gpu);
                    let kept = Settings { keep_values: true, ..settings() };
                    let mut gpu = Gpu::new(device, variants, graph, &kept)?;
                    verify_steps(&mut gpu, graph, &kept, std::slice::from_ref(step))?.agreement().map(|()| seconds)
                })?;
            }
        }
        for Training { name, graph, train_settings, batch, gradients } in
            self.trainings.iter().filter(|_| workloads.contains(&Workload::Training))
        {
            lap(name, device.pass_fingerprint(variants, graph, train_settings)?, &mut || {
                // The CPU would take minutes to follow every candidate op by op, so small models stand in for that.
                Probe::all_for(graph, train_settings.math, None)
                    .iter()
                    .try_for_each(|probe| probe.run(device, variants)?.agreement())?;
                let mut gpu = GpuLearner::new(device, variants, graph, train_settings)?;
                pass(&mut gpu, batch, 1)?;
                for (weight, expected) in gradients {
                    let error = largest_error(&gpu.read_state(*weight, State::Gradient)?, expected, expected.len());
                    ensure!(error <= GRADIENT_TOLERANCE, "a gradient differs from the CPU's by {error:.1e}");
                }
                self.best_time(gpu.passes_in_flight(), |passes| pass(&mut gpu, batch, passes))
            })?;
        }
        Ok(laps)
    }

    /// The fewest seconds for one step. `run` takes a number of steps, and has up to `depth` of them in flight.
    fn best_time(&self, depth: usize, mut run: impl FnMut(usize) -> Result<()>) -> Result<f64> {
        let (began, mut best, mut rounds) = (Instant::now(), Duration::MAX, 0);
        while rounds < 2 || began.elapsed() < self.lap_time {
            // Steps in flight hide the host's share of the time, which is too small to matter in a slow step.
            let (start, steps) = (Instant::now(), if best < self.lap_time / 2 { depth } else { 1 });
            run(steps)?;
            (best, rounds) = (best.min(start.elapsed() / steps as u32), rounds + 1);
        }
        Ok(best.as_secs_f64())
    }
}

fn settings() -> Settings {
    Settings::new(Math::Fast, 512, 32, 512)
}

/// Every candidate loads the weights again, so they are converted only once.
fn in_memory(graph: &Graph) -> Result<Graph> {
    let mut copy = graph.clone();
    for weight in graph.all_weights() {
        let tensor = &graph[weight];
        copy.set_weight(weight, Tensor::new(tensor.rows(), tensor.cols(), tensor.dtype(), tensor.bytes())?);
    }
    Ok(copy)
}

fn tokens(model: &Graph, count: usize, seed: u32) -> Vec<u32> {
    let (vocab, mut random) = (model[model.logits()].width as u32, fastrand::Rng::with_seed(seed.into()));
    (0..count).map(|_| random.u32(..vocab)).collect()
}

fn run(backend: &mut dyn Backend, step: &Step, times: usize) -> Result<()> {
    (0..times).try_for_each(|_| backend.submit(step))?;
    (0..times).try_for_each(|_| backend.collect(&mut Vec::new()))
}

fn logits(backend: &mut dyn Backend, graph: &Graph, step: &Step) -> Result<Vec<f32>> {
    run(backend, step, 1)?;
    backend.read(graph.logits())?.context("logits are always kept")
}

fn pass(learner: &mut dyn Learner, batch: &Batch, times: usize) -> Result<()> {
    (0..times).try_for_each(|_| learner.submit(batch, Pass::Accumulate))?;
    (0..times).try_for_each(|_| learner.collect().map(drop))
}
