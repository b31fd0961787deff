//! A GPU's first use: checks each variant against the CPU, and times it on each class of shape that it serves.

use super::{Cases, Setting, Setup, Sweep};
use crate::{
    gpu::{Device, Knob, Tuning, Variant, Variants, Verdict, Workload},
    graph::{Graph, Heads, Lookup, Math, Value},
    tensor::DType,
    verify::{Checker, Open, Probe, Subject, blame, matrix, rms_norm},
};
use anyhow::Result;
use std::time::Duration;

/// Rounding activations is worth it only for this gain. It is also more than the noise of such short timings.
const MIN_GAIN: f64 = 1.05;
const LAP_TIME: Duration = Duration::from_millis(40);
/// Where products of a few rows change from matrix-vector kernels to tiles. It depends on which variants have won.
const CROSSOVERS: [&str; 2] = ["matvec_rows", "matvec_work"];
const VOCAB: usize = 256;

/// Gives each variant a verdict, and each crossover between kernels a value, unless `tuning` has them already.
///
/// It fails if the baseline kernels disagree with the CPU. A GPU whose winners are known skips the trial, which would delay
/// its first token. Each model's probes still check it.
pub fn first_use(tuning: &mut Tuning) -> Result<()> {
    let adapter = tuning.adapter().clone();
    first_use_with(tuning, &|variants| Device::open(&adapter, variants))
}

pub(crate) fn first_use_with(tuning: &mut Tuning, open: Open) -> Result<()> {
    if tuning.has_verdicts() {
        return Ok(());
    }
    let (software, available, tiling) = (tuning.adapter().is_software(), tuning.adapter().variants(), tuning.tiling());
    if let Some(winners) = tuning.adapter().known_winners() {
        let verdict = |variant| (variant, if winners.contains(&variant) { Verdict::Faster } else { Verdict::Slower });
        tuning.set_verdicts(&Vec::from_iter(available.into_iter().map(verdict)), tiling);
        return Ok(());
    }
    // Lavapipe takes minutes to compile wide heads for its matrices.
    let head_size = if software { 32 } else { 64 };
    let probe = |subject| [Probe { subject, math: Math::Fast, training: false, cache: None }];
    let mut checker = Checker { tuning, open, tiling };
    checker.require(&probe(Subject::Matrices(DType::Q8)), &Variants::new())?;

    let cases = cases(software, head_size)?;
    let mut sweep = Sweep { min_gain: MIN_GAIN, ..Sweep::new(Setup { variants: Variants::new(), tiling }, &cases, open) };
    let mut verdicts = Vec::new();
    for variant in available {
        let subject = match variant {
            Variant::CoopAttention => Subject::Attention { size: head_size, group: 1 },
            _ => Subject::Matrices(DType::Q8),
        };
        let candidates = sweep.best.variants.iter().copied().chain([variant]).collect();
        let verdict = match checker.failure(&probe(subject), &candidates)? {
            Some(failure) => failure.verdict,
            None => {
                let timed = checker.tuning.guard(&format!("timing {}", variant.name()), || race(&mut sweep, variant));
                timed.unwrap_or_else(|death| Ok(death.verdict))?
            }
        };
        verdicts.push((variant, verdict));
    }
    for name in CROSSOVERS {
        // A crossover whose timing keeps ending the process keeps its default.
        if let Ok(attempts) = tuning.guard(&format!("timing {name}"), || sweep.vary(&Setting::Knob(Knob::named(name)))) {
            attempts?;
        }
    }
    tuning.set_verdicts(&verdicts, sweep.best.tiling);
    Ok(())
}

/// Turns on a variant that has passed its check, if it gains enough.
fn race(sweep: &mut Sweep, variant: Variant) -> Result<Verdict> {
    // One that does not round only saves work.
    if !variant.rounds() {
        sweep.best.variants.insert(variant);
        return Ok(Verdict::Faster);
    }
    let attempt = sweep.vary(&Setting::Variant(variant))?.pop().expect("the trial has a case for every variant");
    Ok(match attempt.laps {
        Ok(_) if attempt.won => Verdict::Faster,
        Ok(_) => Verdict::Slower,
        Err(error) => blame(error)?.verdict,
    })
}

/// Matrices of 1, 4, 16 and 48 million weights, which span the values of `dot4_work`. Small models mostly run in
/// q8, and large ones in q4.
fn cases(software: bool, head_size: usize) -> Result<Cases> {
    use Workload::{Decode, FewRows, Prefill};
    let mut cases = Cases::new(LAP_TIME);
    let decode = (Decode, [1, 1]);
    if software {
        // It would take minutes over the shapes that a GPU needs to show its speed.
        cases.add_steps("feed-forward", feed_forward(256, 512, 1, DType::Q8), &[decode, (Prefill, [1, 67])])?;
        cases.add_steps("attention", attention(256, head_size, 1), &[(Prefill, [1, 67])])?;
        return Ok(cases);
    }
    let every = |prompt| [decode, (FewRows, [8, 1]), (FewRows, [16, 1]), (FewRows, [32, 1]), (Prefill, [1, prompt])];
    cases.add_steps("small", feed_forward(512, 2048, 8, DType::Q8), &every(512))?;
    cases.add_steps("medium", feed_forward(1024, 4096, 4, DType::Q8), &[decode])?;
    cases.add_steps("large", feed_forward(2048, 8192, 2, DType::Q4), &every(256))?;
    cases.add_steps("largest", feed_forward(4096, 12_288, 1, DType::Q4), &[decode])?;
    cases.add_steps("attention", attention(1024, head_size, 4), &[(Prefill, [1, 512])])?;
    Ok(cases)
}

fn feed_forward(width: usize, ffn: usize, layers: usize, dtype: DType) -> Graph {
    model(width, layers, dtype, |g, x| {
        let (up, down) = (matrix(g, (ffn, width), dtype), matrix(g, (width, ffn), dtype));
        let normed = rms_norm(g, x);
        let hidden = g.linear(normed, up, None);
        g.linear(hidden, down, None)
    })
}

/// It has hardly any other work.
fn attention(width: usize, size: usize, layers: usize) -> Graph {
    model(width, layers, DType::Q8, |g, x| {
        let [q, k, v] = [(); 3].map(|()| rms_norm(g, x));
        g.attention(q, k, v, Heads { query: width / size, kv: width / size, size })
    })
}

/// An embedding, `layers` residual branches, and a tied head.
fn model(width: usize, layers: usize, dtype: DType, branch: impl Fn(&mut Graph, Value) -> Value) -> Graph {
    let mut g = Graph::default();
    let table = matrix(&mut g, (VOCAB, width), dtype);
    let mut x = g.embed(table, Lookup::Token);
    for _ in 0..layers {
        let update = branch(&mut g, x);
        x = g.add(x, update);
    }
    let picked = g.select_rows(x);
    g.linear(picked, table, None);
    g
}
