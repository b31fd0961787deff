use super::*;
use crate::{
    Device, DeviceChoice, Math, Model, Options,
    data::read_tokens,
    format::file,
    gpu::Kernels,
    graph::{Batch, Pairing, Pass, Recompute, State, TrainSettings},
    testing::{assert_refused, cases, fixture, read_json},
    verify::largest_error,
};
use safetensors::SafeTensors;
use serde_json::{Value, json};
use std::{fs, path::Path};

fn checkpoint(name: &str) -> Checkpoint {
    Checkpoint::open(fixture(name).to_str().unwrap()).unwrap()
}

/// With a B that is not zero.
fn random(base: &Checkpoint, targets: &[String]) -> Adapter {
    let mut adapter = Adapter::initial(base, 3, 5.0, targets, 1).unwrap();
    for (LowRank { b, .. }, seed) in adapter.changes.values_mut().zip(1..) {
        *b = Tensor::random(b.rows(), b.cols(), -0.1..0.1, seed);
    }
    adapter
}

fn logits(checkpoint: &Checkpoint, options: &Options) -> Vec<f32> {
    let mut engine = Model::new(checkpoint.clone(), options).unwrap().load(&Device::Cpu { fallback: None }, options).unwrap();
    let mut request = engine.request(vec![3, 1, 4, 1, 5, 9, 2, 6]);
    request.logits = true;
    engine.generate(request).unwrap().next().unwrap().unwrap().logits.unwrap()
}

fn exact(adapter: Option<&Path>) -> Options {
    Options { math: Math::Exact, adapter: adapter.map(Into::into), ..Options::default() }
}

#[test]
fn gradients_match_peft_on_both_back_ends() {
    let model = Model::new(checkpoint("hf-llama3"), &exact(Some(&fixture("lora")))).unwrap().graph;
    let graph = model.differentiate(&model.trainable(), Recompute::Cheap).unwrap();
    let ids = Vec::from_iter(read_tokens(&fixture("lora/tokens.bin"), None, 131).unwrap().get(0..112));
    let batch = Batch { weights: vec![1.0 / 111.0; 111], lengths: vec![37; 3], ..Batch::predicting(&ids) };
    let file = fs::read(fixture("lora/grads.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&file).unwrap();
    assert_eq!(graph.trained().len(), file.len());
    for choice in [DeviceChoice::Cpu, DeviceChoice::Gpu] {
        let train_settings =
            TrainSettings { math: Math::Exact, rows: 111, longest: 37, memory: None, keep_values: false, profile: false };
        let mut learner = Device::open(&choice, &Kernels::Auto).unwrap().learner(&graph, &train_settings).unwrap();
        learner.submit(&batch, Pass::Accumulate).unwrap();
        learner.collect().unwrap();
        for &weight in graph.trained() {
            let name = format!("base_model.model.{}", graph.weights()[weight.0].name);
            let expected: Vec<f32> = bytemuck::pod_collect_to_vec(file.tensor(&name).unwrap().data());
            let error = largest_error(&learner.read_state(weight, State::Gradient).unwrap(), &expected, expected.len());
            assert!(error < 1e-4, "{name} is off by {error} on {}", learner.device());
        }
    }
}

#[test]
fn every_family_gives_the_same_logits_with_its_adapter_attached_folded_or_merged() {
    for case in &cases("expected.json") {
        let model = read_json(&fixture(case).join("expected.json"))["model"].take();
        let (base, folder) = (checkpoint(&format!("{case}/{}", model.as_str().unwrap())), tempfile::tempdir().unwrap());
        let adapter = random(&base, &[]);
        adapter.write(folder.path(), &base).unwrap();
        let expected = logits(&adapter.merge(&base, Some(DType::F32)), &exact(None));
        let error = |options: Options| largest_error(&logits(&base, &options), &expected, expected.len());
        assert!(error(exact(None)) > 0.1, "{case}");
        assert!(error(exact(Some(folder.path()))) < 1e-4, "{case}");
        assert!(error(Options { math: Math::Fast, ..exact(Some(folder.path())) }) < 1e-2, "{case}");
    }
}

#[test]
fn a_wrapped_models_adapter_has_the_names_of_peft_and_fits_its_gguf_file() {
    // In GGUF, Qwen3.5's matrices have another order of rows and columns.
    for (case, layers) in [("hf-gemma4", "model.language_model."), ("hf-qwen35", "model.layers.")] {
        let (base, folder) = (checkpoint(case), tempfile::tempdir().unwrap());
        random(&base, &[]).write(folder.path(), &base).unwrap();
        let file = fs::read(folder.path().join("adapter_model.safetensors")).unwrap();
        let stored = SafeTensors::deserialize(&file).unwrap();
        assert!(stored.names().iter().all(|name| name.starts_with(&format!("base_model.model.{layers}"))));
        // PEFT's `all-linear` also changes this matrix, which is outside the layers.
        let targets = Adapter::open(folder.path(), &base).unwrap().targets();
        assert_eq!(targets.contains(&"per_layer_model_projection".into()), case == "hf-gemma4");
        let (gguf, options) = (folder.path().join("a.gguf"), exact(Some(folder.path())));
        base.convert(&gguf, &Default::default()).unwrap();
        let [found, expected] = [&Checkpoint::open(gguf.to_str().unwrap()).unwrap(), &base].map(|model| logits(model, &options));
        assert!(largest_error(&found, &expected, expected.len()) < 1e-4, "{case}");
    }
}

#[test]
fn an_adapter_is_the_same_file_for_either_order_of_rows() {
    let (halves, folder) = (checkpoint("hf-llama3"), tempfile::tempdir().unwrap());
    let (pairs, options) = (halves.with_pairing(Pairing::Interleaved).unwrap(), exact(Some(&fixture("lora"))));
    assert!(largest_error(&logits(&pairs, &options), &logits(&halves, &options), 131) < 1e-4);

    Adapter::open(&fixture("lora"), &pairs).unwrap().write(folder.path(), &pairs).unwrap();
    assert_eq!(logits(&halves, &exact(Some(folder.path()))), logits(&halves, &options));
}

#[test]
fn a_merge_is_written_in_a_type_that_keeps_the_change() {
    let mut base = checkpoint("hf-llama3");
    let adapter = random(&base, &["v_proj".into()]);
    for (stored, written) in [(DType::F32, DType::F32), (DType::Bf16, DType::F16), (DType::Q4, DType::F16)] {
        base.convert_matrices(stored);
        assert!(
            adapter
                .merge(&base, None)
                .params()
                .filter(|(param, _)| param.is_matrix())
                .all(|(_, tensor)| tensor.dtype() == written)
        );
    }
}

#[test]
fn an_adapter_made_for_another_model_is_refused() {
    let (base, folder) = (checkpoint("hf-llama3"), tempfile::tempdir().unwrap());
    assert_refused(
        Adapter::open(&fixture("lora"), &checkpoint("hf-gpt2")),
        &["made for ../hf-llama3", "does not fit", "belongs to none"],
    );
    assert_refused(Adapter::open(&fixture("lora"), &checkpoint("hf-qwen3")), &["does not fit", "the shape of"]);

    let mut adapter = random(&base, &[]);
    adapter.write(folder.path(), &base).unwrap();
    let mut other = base.clone();
    other.convert_matrices(DType::Q4);
    Adapter::open(folder.path(), &other).unwrap();
    other.tensors.values_mut().for_each(|tensor| *tensor = Tensor::normal(tensor.rows(), tensor.cols(), 0.1, 1));
    assert_refused(Adapter::open(folder.path(), &other), &["another model of the same shape"]);

    adapter.changes.retain(|name, _| name.contains(".0."));
    adapter.write(folder.path(), &base).unwrap();
    assert_refused(Adapter::open(folder.path(), &base), &["lacks a tensor for `model.layers.1."]);
}

#[test]
fn an_adapter_fits_its_model_in_any_format_but_not_once_it_is_merged_in() {
    let (base, folder) = (checkpoint("hf-llama3"), tempfile::tempdir().unwrap());
    let gguf = folder.path().join("model.gguf");
    base.convert(&gguf, &Default::default()).unwrap();
    let reordered = Checkpoint::open(gguf.to_str().unwrap()).unwrap();
    for targets in [&[][..], &["q_proj".to_owned()]] {
        let adapter = random(&base, targets);
        adapter.write(folder.path(), &base).unwrap();
        Adapter::open(folder.path(), &reordered).unwrap();
        for dtype in [DType::F32, DType::Q8] {
            assert_refused(Adapter::open(folder.path(), &adapter.merge(&base, Some(dtype))), &["merged in already"]);
        }
    }
}

#[test]
fn a_setting_is_applied_or_refused_by_name() {
    let (base, folder) = (checkpoint("hf-llama3"), tempfile::tempdir().unwrap());
    file::copy(&fixture("lora/adapter_model.safetensors"), &folder.path().join("adapter_model.safetensors")).unwrap();
    let open = |key: &str, value: Value| {
        let mut config = read_json(&fixture("lora/adapter_config.json"));
        config[key] = value;
        fs::write(folder.path().join("adapter_config.json"), format!("\u{feff}{config:#}")).unwrap();
        Adapter::open(folder.path(), &base)
    };
    assert_eq!(open("use_rslora", true.into()).unwrap().scale, 6.0);
    assert_eq!(open("target_modules", ".*_proj".into()).unwrap().scale, 3.0);
    let refused = json!({
        "use_dora": true, "trainable_token_indices": [1], "bias": "all",
        "peft_type": "IA3", "init_lora_weights": "pissa", "task_type": "SEQ_CLS", "not_invented_yet": 1, "r": 0, "lora_alpha": null,
    });
    for (key, value) in refused.as_object().unwrap() {
        assert_refused(open(key, value.clone()), &["adapter_config.json", key]);
    }
    assert_refused(open("rank_pattern", json!({"q_proj": 2})), &["at rank 2", "q_proj"]);
    assert_refused(open("alpha_pattern", json!({"[qk]_proj": 2})), &["`alpha_pattern`", "regular expression"]);
    assert_refused(open("r", 8.into()), &["at rank 8"]);
}

#[test]
fn damaged_tensors_are_refused() {
    let (base, folder) = (checkpoint("hf-llama3"), tempfile::tempdir().unwrap());
    let mut adapter = random(&base, &[]);
    adapter.tensors_mut().take(1).for_each(|(_, tensor)| *tensor = Tensor::constant(tensor.rows(), tensor.cols(), f32::NAN));
    adapter.write(folder.path(), &base).unwrap();
    assert_refused(Adapter::open(folder.path(), &base), &["adapter_model.safetensors", "lora_A", "not finite"]);

    let path = folder.path().join("adapter_model.safetensors");
    fs::write(&path, &fs::read(&path).unwrap()[..9000]).unwrap();
    assert_refused(Adapter::open(folder.path(), &base), &["adapter_model.safetensors", "truncated"]);
    file::copy(&fixture("hf-llama3/model.safetensors"), &path).unwrap();
    assert_refused(Adapter::open(folder.path(), &base), &["is not an adapter's"]);
}

#[test]
fn an_adapter_keeps_the_revision_of_its_model_under_peft_s_key() {
    for (name, revision) in [("owner/name@v2", json!("v2")), ("owner/name", Value::Null)] {
        let (base, folder) = (Checkpoint { name: name.into(), ..checkpoint("hf-llama3") }, tempfile::tempdir().unwrap());
        random(&base, &[]).write(folder.path(), &base).unwrap();
        let config = read_json(&folder.path().join("adapter_config.json"));
        assert_eq!([&config["base_model_name_or_path"], &config["revision"]], [&json!("owner/name"), &revision]);
        assert_eq!(Adapter::base_of(folder.path()).unwrap().unwrap(), name);
    }
}
