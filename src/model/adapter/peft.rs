//! Adapter folders in PEFT's layout.

use super::{Adapter, MAX_RANK, is_target, lineage, linears, module};
use crate::{
    format::{
        file,
        huggingface::weight_files,
        json::{Json, real},
        safetensors::{Entry, read_safetensors, write_safetensors_header},
    },
    graph::{LowRank, Pairing},
    hub::Id,
    model::{Checkpoint, Family, HEAD, storage::huggingface::text_name},
    tensor::{DType, Tensor},
    text::TokenizerSource,
};
use anyhow::{Context, Result, anyhow, bail, ensure};
use safetensors::Dtype;
use serde_json::{Value, json};
use std::{collections::BTreeMap, path::Path};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model.";
/// Where a multimodal model of `transformers` has the modules that a text-only one has under `model.`.
const LANGUAGE_MODEL: &str = "model.language_model.";
const MERGE: &str = "merge the adapter with PEFT's merge_and_unload, and run the model that save_pretrained then writes";

/// Keys that are written back as they were read.
const KEPT: [&str; 7] =
    ["rank_pattern", "alpha_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "use_rslora"];
/// Keys that are checked one by one, or that do not change what an adapter computes. Any other must be off.
const KNOWN: &str = "peft_type task_type r lora_alpha bias init_lora_weights auto_mapping base_model_name_or_path revision \
    peft_version inference_mode fan_in_fan_out lora_dropout megatron_core qalora_group_size eva_config runtime_config \
    modules_to_save ensure_weight_tying";

impl Adapter {
    /// Whether `folder` holds an adapter.
    pub fn is_in(folder: &Path) -> bool {
        folder.join(CONFIG).exists()
    }

    /// The model that the adapter in `folder` names, if `folder` holds no model itself.
    ///
    /// A relative path is tried from the current folder, from the adapter's, and from the two around that. A hub id gets the
    /// config's `revision`, as in PEFT.
    pub(crate) fn base_of(folder: &Path) -> Result<Option<String>> {
        if !Self::is_in(folder) || weight_files(folder, |_| true).is_ok() {
            return Ok(None);
        }
        let config = Json::read(&folder.join(CONFIG))?;
        let name = config.get::<String>("base_model_name_or_path")?.filter(|name| !name.is_empty());
        let name = name.with_context(|| {
            format!(
                "{0} is an adapter that does not name its model; name the model, and add `Options::adapter = {0}`",
                folder.display()
            )
        })?;
        let places = [Path::new(""), folder, &folder.join(".."), &folder.join("../..")].map(|start| start.join(&name));
        if let Some(path) = places.into_iter().find(|path| path.exists()) {
            return Ok(Some(path.to_string_lossy().into_owned()));
        }
        let revision = config.get::<String>("revision")?.filter(|revision| !revision.is_empty() && !name.contains('@'));
        Ok(Some(revision.map(|revision| format!("{name}@{revision}")).unwrap_or(name)))
    }

    /// Reads an adapter, and fails unless it fits `base`.
    pub fn open(folder: &Path, base: &Checkpoint) -> Result<Self> {
        Self::read(folder, base, false)
    }

    /// With `force`, only the shapes must fit.
    pub(in crate::model) fn read(folder: &Path, base: &Checkpoint, force: bool) -> Result<Self> {
        ensure!(folder.is_dir(), "{}: no such folder; an adapter is a folder with {CONFIG} and {WEIGHTS}", folder.display());
        ensure!(
            Self::is_in(folder),
            "{} has no {CONFIG}, so it is no adapter; a whole model goes in place of MODEL",
            folder.display()
        );
        let (config, weights) = (folder.join(CONFIG), folder.join(WEIGHTS));
        let json = Json::read(&config)?;
        let mut adapter = read_settings(&json).with_context(|| config.display().to_string())?;
        let pickle = folder.join("adapter_model.bin");
        ensure!(
            weights.exists() || !pickle.exists(),
            "{} is a PyTorch pickle, which is not supported; load the adapter in PEFT and call save_pretrained, which writes {WEIGHTS}",
            pickle.display()
        );
        ensure!(weights.exists(), "{} has no {WEIGHTS}", folder.display());
        let tensors = read_safetensors(&file::map(&weights)?)
            .and_then(|entries| read_tensors(entries, base.config.family))
            .with_context(|| weights.display().to_string())?;

        adapter
            .take_tensors(tensors, base, &json)
            .and_then(|()| if force { Ok(()) } else { lineage::check(folder, base, &adapter) })
            .with_context(|| {
                let made_for = json.0.get("base_model_name_or_path").and_then(Value::as_str);
                let made_for = made_for.map(|name| format!(", made for {name},")).unwrap_or_default();
                format!("the adapter {}{made_for} does not fit the model {}", folder.display(), base.name)
            })?;
        adapter.tokenizer = TokenizerSource::of_adapter(folder, base.tokenizer.as_ref())?;
        Ok(adapter)
    }

    /// Writes a folder that PEFT loads, each file atomically and the weights last.
    pub fn write(&self, folder: &Path, base: &Checkpoint) -> Result<()> {
        let (whole, modules_to_save) = self.whole_tensors(base)?;
        let is_wrapped = base.config.is_wrapped && base.config.family.adapts_wrapper;
        let has_head = whole.iter().any(|(param, _)| param.name == HEAD);
        // PEFT knows no `@revision`, and has a key for it.
        let pinned =
            Id::parse(&base.name).filter(|id| id.revision != "main" && id.file.is_none() && !Path::new(&base.name).exists());
        let config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": pinned.as_ref().map_or(&base.name, |id| &id.repo),
            "revision": pinned.as_ref().map(|id| &id.revision),
            "r": self.rank,
            "lora_alpha": if self.alpha.fract() == 0.0 { json!(self.alpha as i64) } else { json!(real(self.alpha)) },
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": base.config.family.transposed,
            "modules_to_save": (!whole.is_empty()).then_some(modules_to_save),
            "ensure_weight_tying": (has_head && self.replace_modules(base).config.tied).then_some(true),
            // The other towers have modules of the same names.
            "exclude_modules": is_wrapped.then_some(r"(?!.*language_model\.).*(vision|visual|audio|projector).*"),
        });
        Json::default().with(Some(config.into())).with(Some(self.settings.clone())).write(&folder.join(CONFIG))?;
        lineage::write(folder, base, self)?;
        if let Some(tokenizer) = &self.tokenizer {
            tokenizer.write_huggingface(folder)?;
        }

        let own = |name: &str| if is_wrapped { name.replacen("model.", LANGUAGE_MODEL, 1) } else { name.into() };
        let mut tensors = Vec::new();
        for param in linears(base) {
            let Some(LowRank { a, b }) = self.changes.get(&param.name) else { continue };
            let (order, b) = (&param.huggingface_order, param.for_pairing(b, base.config.pairing, Pairing::HalfSplit));
            let factors = [order.apply_to_columns(a), order.apply_to_rows(&b)].map(|factor| factor.convert(DType::F32));
            tensors
                .extend(LowRank::names(&own(&param.name)).into_iter().zip(factors).map(|(name, factor)| (name, factor, false)));
        }
        tensors.extend(whole.iter().map(|(param, tensor)| (own(&param.name), tensor.convert(DType::F32), param.is_vector())));
        file::write_atomically(&folder.join(WEIGHTS), |out| {
            let entries = tensors.iter().map(|(name, tensor, is_vector)| {
                (format!("{PREFIX}{name}"), Dtype::F32, [tensor.rows(), tensor.cols()][usize::from(*is_vector)..].to_vec())
            });
            write_safetensors_header(out, entries)?;
            tensors.iter().try_for_each(|(_, tensor, _)| file::write_tensor(out, tensor))
        })
    }

    fn take_tensors(&mut self, mut tensors: BTreeMap<String, Tensor>, base: &Checkpoint, config: &Json) -> Result<()> {
        // A pattern, or a choice of layers, leaves it to the tensors to say which modules have a change.
        let is_whole =
            self.settings.refuse(&["exclude_modules"]).is_ok() && self.settings.get::<Value>("layers_to_transform")?.is_none();
        let targets: Vec<String> = self.settings.get("target_modules").ok().flatten().filter(|_| is_whole).unwrap_or_default();
        for param in linears(base) {
            let [a, b] = match LowRank::names(&param.name).map(|name| tensors.remove(&name)) {
                [Some(a), Some(b)] => [a, b],
                [None, None] if !targets.iter().any(|target| is_target(&param, target)) => continue,
                _ => bail!("it lacks a tensor for `{}`", module(&param)),
            };
            let ((rank, scale), rows, cols) = (self.rank_and_scale(module(&param))?, param.rows, param.cols);
            self.scales.extend((scale != self.scale).then(|| (param.name.clone(), scale)));
            ensure!(
                [a.rows(), a.cols(), b.rows(), b.cols()] == [rank, cols, rows, rank],
                "at rank {rank}, the shape of `{}` needs an A of {rank}×{cols} and a B of {rows}×{rank}, not {a:?} and {b:?}",
                module(&param),
            );
            let order = param.huggingface_order.inverse();
            let b = param.for_pairing(&order.apply_to_rows(&b), Pairing::HalfSplit, base.config.pairing);
            self.changes.insert(param.name, LowRank { a: order.apply_to_columns(&a), b });
        }
        let copied: Vec<String> = config.get("modules_to_save")?.unwrap_or_default();
        let is_copied = |module: &str| !config.is_set("ensure_weight_tying") && copied.iter().any(|name| module.ends_with(name));
        self.take_whole_tensors(&mut tensors, base, is_copied)?;
        match tensors.keys().next() {
            Some(name) if name.contains(".lora_") => bail!("`{name}` belongs to none of the model's linear layers"),
            Some(name) => {
                bail!("`{name}` is not supported; within the layers, shadelm reads only lora_A and lora_B matrices; {MERGE}")
            }
            None => Ok(()),
        }
    }

    /// A module's own settings, from `rank_pattern` and `alpha_pattern`.
    pub(super) fn rank_and_scale(&self, module: &str) -> Result<(usize, f32)> {
        let own = |key: &str| {
            let patterns: Json = self.settings.get(key)?.unwrap_or_default();
            for (pattern, value) in &patterns.0 {
                // PEFT takes a regular expression for the end of a name, and people write names.
                let name = pattern.trim_start_matches('^').trim_end_matches('$').replace("\\.", ".");
                let is_name = name.chars().all(|c| c.is_alphanumeric() || "_.".contains(c));
                ensure!(
                    is_name,
                    "`{key}` has the regular expression `{pattern}`, and only names of modules are supported; {MERGE}"
                );
                if module
                    .strip_suffix(&name)
                    .is_some_and(|start| start.is_empty() || start.ends_with('.') && !pattern.starts_with('^'))
                {
                    return value
                        .as_f64()
                        .filter(|&value| value > 0.0)
                        .map(Some)
                        .with_context(|| format!("`{key}` has {value} for `{pattern}`"));
                }
            }
            Ok(None)
        };
        let rank = own("rank_pattern")?.map_or(self.rank, |rank| rank as usize);
        Ok((rank, scale(&self.settings, rank, own("alpha_pattern")?.map_or(self.alpha, |alpha| alpha as f32))?))
    }
}

fn scale(settings: &Json, rank: usize, alpha: f32) -> Result<f32> {
    Ok(alpha / if settings.get("use_rslora")? == Some(true) { (rank as f32).sqrt() } else { rank as f32 })
}

fn read_settings(json: &Json) -> Result<Adapter> {
    json.allow("peft_type", &["LORA"])?;
    json.allow("task_type", &["CAUSAL_LM"])?;
    json.allow("bias", &["none"])?;
    // The other ways to start also change the model's own weights.
    if json.0.get("init_lora_weights").is_some_and(Value::is_string) {
        json.allow("init_lora_weights", &["gaussian", "eva", "orthogonal"])?;
    }
    let is_known = |key: &&str| KNOWN.split_whitespace().chain(KEPT).any(|known| known == *key);
    let others = Vec::from_iter(json.0.keys().map(String::as_str).filter(|key| !is_known(key)));
    json.refuse(&others).map_err(|error| anyhow!("{error}; {MERGE}"))?;

    let (rank, alpha) = (json.size("r")?, json.positive("lora_alpha")?.context("`lora_alpha` is missing")?);
    ensure!(rank <= MAX_RANK, "`r` is {rank}, but must be at most {MAX_RANK}");
    let settings = Json(json.0.clone().into_iter().filter(|(key, _)| KEPT.contains(&key.as_str())).collect());
    Ok(Adapter::empty(rank, alpha, scale(json, rank, alpha)?, settings))
}

/// The tensors of the language model, under the names that they have in a text-only model.
fn read_tensors(entries: BTreeMap<String, Entry>, family: Family) -> Result<BTreeMap<String, Tensor>> {
    let rename = |(name, entry): (String, Entry)| match name.strip_prefix(PREFIX).filter(|_| !family.wrappers.is_empty()) {
        Some(rest) => Some((format!("{PREFIX}{}", text_name(family, true, rest)?), entry)),
        None => Some((name, entry)),
    };
    let entries = Vec::from_iter(entries.into_iter().filter_map(rename));
    ensure!(!entries.is_empty(), "it has no tensors of a language model");
    let read = |(name, entry): (String, Entry)| {
        let own = name
            .strip_prefix(PREFIX)
            .with_context(|| format!("the tensor `{name}` is not an adapter's, whose names start with {PREFIX}"))?;
        let tensor = entry.tensor().with_context(|| format!("the tensor `{name}`"))?;
        let is_finite = file::pieces(&tensor).all(|piece| piece.to_f32().iter().all(|value| value.is_finite()));
        ensure!(is_finite, "the tensor `{name}` is not finite");
        Ok((own.to_owned(), tensor))
    };
    entries.into_iter().map(read).collect()
}
