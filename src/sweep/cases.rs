//! The steps that a sweep times, each with the CPU's result to check it by.

use crate::{
    cpu::{Cpu, CpuLearner},
    gpu::{Device, Gpu, GpuLearner, Variants, Workload},
    graph::{
        Backend, Batch, Graph, Learner, Lesson, Math, PAGE, Pass, Pick, Recompute, Rule, Settings, State, Step, Token, Weight,
    },
    tensor::Tensor,
    verify::largest_error,
};
use anyhow::{Context, Result, ensure};
use std::time::{Duration, Instant};

/// Of the largest value, over a whole model. Rounding moves results by about 1%, and a broken kernel by about 100%.
const TOLERANCE: f32 = 0.05;
/// Long enough for a GPU's clocks to rise.
const PATIENCE: Duration = Duration::from_millis(150);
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
#[derive(Default)]
pub struct Cases {
    runs: Vec<Run>,
    lessons: Vec<Training>,
}

struct Run {
    graph: Graph,
    steps: Vec<(String, Workload, Step, Vec<f32>)>,
}

struct Training {
    name: String,
    graph: Graph,
    lesson: Lesson,
    batch: Batch,
    gradients: Vec<(Weight, Vec<f32>)>,
}

impl Cases {
    /// Adds decoding, batches and prompts of up to `longest` tokens, and runs them on the CPU.
    pub fn add_inference(&mut self, name: &str, graph: &Graph, longest: usize) -> Result<()> {
        let (graph, mut steps) = (in_memory(graph)?, Vec::new());
        let mut cpu = Cpu::new(&graph, &settings())?;
        for (workload, [sequences, length]) in STEPS {
            let (length, mut step) = (length.min(longest), Step::default());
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
            let lesson = Lesson { math: Math::Fast, rows, longest: length, memory: None, keep_values: false, profile: false };
            let batch = Batch { lengths: vec![length; sequences], ..Batch::predicting(&tokens(model, rows + 1, 0)) };
            let mut cpu = CpuLearner::new(&graph, &lesson)?;
            pass(&mut cpu, &batch, 1)?;
            // A bias's gradient can cancel to nothing but rounding, and no setting bears on it.
            let matrices = graph.trained().iter().filter(|&&weight| graph.decays(weight));
            let gradients =
                matrices.map(|&weight| Ok((weight, cpu.read_state(weight, State::Gradient)?))).collect::<Result<_>>()?;
            let name = format!("{name} train {sequences}×{length}");
            self.lessons.push(Training { name, graph: graph.clone(), lesson, batch, gradients });
        }
        Ok(())
    }

    /// Checks and then times the cases of these `workloads`.
    pub(super) fn time(&self, device: &Device, variants: &Variants, workloads: &[Workload]) -> Result<Vec<Lap>> {
        let mut laps = Vec::new();
        for Run { graph, steps } in &self.runs {
            let mut gpu = Gpu::new(device, variants, graph, &settings())?;
            for (name, _, step, expected) in steps.iter().filter(|(_, workload, ..)| workloads.contains(workload)) {
                check(name, &logits(&mut gpu, graph, step)?, expected)?;
                let depth = gpu.capacity().steps;
                laps.push(lap(name, depth, || run(&mut gpu, step, depth))?);
            }
        }
        for Training { name, graph, lesson, batch, gradients } in
            self.lessons.iter().filter(|_| workloads.contains(&Workload::Training))
        {
            let mut gpu = GpuLearner::new(device, variants, graph, lesson).with_context(|| format!("cannot load {name}"))?;
            pass(&mut gpu, batch, 1)?;
            for (weight, expected) in gradients {
                check(name, &gpu.read_state(*weight, State::Gradient)?, expected)?;
            }
            let depth = gpu.passes_in_flight();
            laps.push(lap(name, depth, || pass(&mut gpu, batch, depth))?);
        }
        Ok(laps)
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

fn check(name: &str, found: &[f32], expected: &[f32]) -> Result<()> {
    let error = largest_error(found, expected, expected.len());
    ensure!(error <= TOLERANCE, "{name} differs from the CPU by {error:.1e}");
    Ok(())
}

/// `round` takes `steps` steps.
fn lap(name: &str, steps: usize, mut round: impl FnMut() -> Result<()>) -> Result<Lap> {
    let (began, mut times) = (Instant::now(), Vec::new());
    while times.len() < 2 || began.elapsed() < PATIENCE {
        let start = Instant::now();
        round()?;
        times.push(start.elapsed().as_secs_f64() / steps as f64);
    }
    Ok(Lap { case: name.to_owned(), seconds: times.into_iter().fold(f64::INFINITY, f64::min) })
}
