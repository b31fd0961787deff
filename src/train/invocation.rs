//! What a run was started with, so that its folder alone can resume it.

use super::{folder, job::Job};
use crate::{DeviceChoice, Math, Options, format::json::Json};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::{
    env,
    path::{Path, PathBuf},
};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct Invocation {
    /// The folder that relative paths start from.
    directory: PathBuf,
    model: String,
    tokenizer: Option<String>,
    adapter: Option<PathBuf>,
    force_adapter: bool,
    weights: Option<String>,
    math: Math,
    device: String,
    job: Job,
}

impl Invocation {
    /// `None` if a path is not Unicode, which JSON cannot hold.
    pub fn to_json(model: &str, options: &Options, job: &Job) -> Option<Value> {
        let device = match &options.device {
            DeviceChoice::Adapter(name) => name.clone(),
            other => format!("{other:?}").to_lowercase(),
        };
        let Options { tokenizer, adapter, force_adapter, math, .. } = options.clone();
        let (directory, weights) = (env::current_dir().ok()?, options.weights.map(|dtype| dtype.to_string()));
        let invocation =
            Self { directory, model: model.into(), tokenizer, adapter, force_adapter, weights, math, device, job: job.clone() };
        serde_json::to_value(invocation).ok()
    }
}

impl Job {
    /// The model's name, the options and the job that go on with the run in `self.out`.
    ///
    /// Whatever `self` and `options` have that is not their default takes the place of what was saved.
    pub fn resumed(&self, options: &Options) -> Result<(String, Options, Self)> {
        self.resumed_with(options, &[])
    }

    /// As [`Self::resumed`]. The fields that are `named` take the place of what was saved even at their defaults.
    pub(crate) fn resumed_with(&self, options: &Options, named: &[&str]) -> Result<(String, Options, Self)> {
        let name = self.out.display();
        let record = folder::last_record(&self.out)?
            .with_context(|| format!("{name} holds no run to resume; name the `Job::out` of one"))?;
        let saved = record.invocation.with_context(|| {
            format!("the run in {name} does not record what it was started with; repeat its command, and add `Job::resume`")
        })?;
        let Invocation { directory, model, tokenizer, adapter, force_adapter, weights, math, device, mut job } =
            serde_json::from_value(saved).with_context(|| format!("the record in {name} is damaged"))?;

        let is_elsewhere = env::current_dir().is_ok_and(|here| here != directory);
        let is_local = |path: &Path| {
            let pattern = Path::new(&glob::Pattern::escape(&directory.to_string_lossy())).join(path);
            directory.join(path).exists() || glob::glob(&pattern.to_string_lossy()).is_ok_and(|mut paths| paths.next().is_some())
        };
        let path = |path: PathBuf| if is_elsewhere && is_local(&path) { directory.join(path) } else { path };
        let locate = |name: String| path(name.into()).to_string_lossy().into_owned();
        [job.data, job.val] = [job.data, job.val].map(|paths| paths.into_iter().map(path).collect());
        job.chat_template = job.chat_template.map(locate);

        // The saved number of steps would overrule the epochs.
        if named.contains(&"epochs") || self.epochs != Self::default().epochs {
            job.steps = None;
        }
        let [mut job, given, default] = [job, self.clone(), Self::default()].map(|job| Json::from(serde_json::json!(job)));
        let is_named = |key: &str| named.contains(&key.replace('-', "_").as_str());
        job.0.extend(given.0.into_iter().filter(|(key, value)| is_named(key) || default.0.get(key) != Some(value)));
        let job = Self {
            out: self.out.clone(),
            resume: true,
            allow_data_change: self.allow_data_change,
            ..serde_json::from_value(job.0.into())?
        };

        let (given, default) = (options.clone(), Options::default());
        let options = Options {
            tokenizer: given.tokenizer.or(tokenizer.map(locate)),
            adapter: given.adapter.or(adapter.map(path)),
            force_adapter: given.force_adapter || force_adapter,
            weights: given.weights.or(weights.map(|name| name.parse()).transpose()?),
            math: if is_named("math") || given.math != default.math { given.math } else { math },
            device: if is_named("device") || given.device != default.device { given.device } else { device.parse()? },
            ..given
        };
        Ok((locate(model), options, job))
    }
}
