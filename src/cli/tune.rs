//! `shadelm tune`

use super::{
    console::{note, say},
    flags::announce,
    hints::with_flags,
};
use crate::{
    DType, Device, DeviceChoice, Model, Options,
    gpu::{self, Kernels, Tuning, Variant, Variants},
    sweep::{Attempt, Cases, Setting, Setup, Sweep},
};
use anyhow::{Result, bail, ensure};
use serde_json::json;

/// The default models: one that is bound by its dispatches, and one that is bound by memory bandwidth.
const DEFAULT_MODELS: [&str; 2] = ["shape:smollm2-135m", "shape:llama3.2-1b"];
const DEFAULT_TRAINED: &str = "shape:gpt2-124m";

#[derive(clap::Args)]
pub struct Tune {
    /// The models to time inference on [default: the SmolLM2 135M and Llama 3.2 1B shapes in q8, and --train shape:gpt2-124m]
    #[arg(value_name = "MODEL")]
    models: Vec<String>,
    /// Convert their matrices at load: f32, f16, bf16, q8, q6_k, q5_k_m, q4_k_m (or q4), q4_0 [default: as stored]
    #[arg(long, value_name = "TYPE")]
    weights: Option<DType>,
    /// A model to time training on
    #[arg(long, value_name = "MODEL")]
    train: Option<String>,
    /// Sweep only these variants and tile settings, such as coop,split_terms
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = names())]
    only: Vec<String>,
    /// gpu, or an index or part of a name from `shadelm devices`
    #[arg(long, env = "SHADELM_DEVICE", default_value = "auto")]
    device: DeviceChoice,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

fn names() -> clap::builder::PossibleValuesParser {
    clap::builder::PossibleValuesParser::new(Setting::all(&Variant::ALL.into()).map(|setting| setting.name()))
}

impl Tune {
    pub fn run(self) -> Result<()> {
        let opened = Device::open(&self.device, &Kernels::Auto)?;
        let Device::Gpu { device, variants, .. } = &opened else {
            bail!("only a GPU is tuned, and none is in use; `shadelm devices` lists them")
        };
        let adapter = device.adapter();
        announce(&adapter.name(), &opened);
        let verdicts = Tuning::open(adapter).verdicts();
        let usable: Variants =
            verdicts.into_iter().filter(|(_, verdict)| verdict.is_right()).map(|(variant, _)| variant).collect();
        let wanted = |setting: &Setting| self.only.is_empty() || self.only.iter().any(|name| name == setting.name());
        let settings: Vec<_> = Setting::all(&usable).filter(wanted).collect();
        for name in &self.only {
            ensure!(settings.iter().any(|setting| setting.name() == name), "{} cannot run `{name}` kernels", adapter.name());
        }

        let (cases, open) = (self.cases()?, |variants: &Variants| gpu::Device::open(adapter, variants));
        let mut sweep = Sweep::new(Setup { variants: variants.clone(), tiling: device.tiling() }, &cases, &open);
        for setting in settings {
            sweep.vary(&setting)?.iter().try_for_each(|attempt| self.show(&setting, attempt))?;
        }
        let Setup { variants, tiling } = sweep.best;
        Tuning::open(adapter).keep(&variants, tiling)?;
        let kernels = Kernels::Only(variants).to_string();
        if self.json {
            return say(json!({"device": adapter.name(), "kernels": kernels, "tiling": tiling}));
        }
        say(format_args!("{} now runs with kernels {kernels} and the sizes {}", adapter.name(), json!(tiling)))
    }

    fn cases(&self) -> Result<Cases> {
        let (models, weights, trained) = match self.models.is_empty() && self.train.is_none() {
            true => (DEFAULT_MODELS.map(String::from).to_vec(), self.weights.or(Some(DType::Q8)), Some(DEFAULT_TRAINED)),
            false => (self.models.clone(), self.weights, self.train.as_deref()),
        };
        let open = |name: &str, weights| {
            note(format_args!("running {name} on the CPU, to check each candidate by"));
            Model::open(name, &Options { weights, ..Options::default() })
        };
        let mut cases = Cases::default();
        for name in &models {
            let model = open(name, weights)?;
            cases.add_inference(name, &model.graph, model.checkpoint.config.context)?;
        }
        if let Some(name) = trained {
            let model = open(name, None)?;
            cases.add_training(name, &model.graph, model.checkpoint.config.context)?;
        }
        Ok(cases)
    }

    fn show(&self, setting: &Setting, attempt: &Attempt) -> Result<()> {
        let (name, Attempt { value, laps, speedups, won }) = (setting.name(), attempt);
        let error = laps.as_ref().err().map(with_flags);
        if self.json {
            let (speedup, laps) = (attempt.speedup(), laps.as_ref().ok());
            return say(json!({"setting": name, "value": value, "speedup": speedup, "won": won, "laps": laps, "error": error}));
        }
        let value = if let Setting::Variant(_) = setting { ["off", "on"][*value].to_owned() } else { value.to_string() };
        let mut cases: Vec<_> = speedups.iter().zip(laps.iter().flatten()).collect();
        cases.sort_by(|a, b| a.0.total_cmp(b.0));
        let outcome = match (attempt.speedup(), &cases[..]) {
            (Some(mean), [(least, worst), .., (most, best)]) if least < most => {
                format!("{mean:.2}×  from {least:.2}× on {} to {most:.2}× on {}", worst.case, best.case)
            }
            (Some(mean), _) => format!("{mean:.2}×"),
            (None, _) => error.unwrap_or_default(),
        };
        say(format_args!("{name:<18}{value:>8} {} {outcome}", if *won { '*' } else { ' ' }))
    }
}
