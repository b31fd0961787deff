use super::*;
use crate::{
    model::Conversion,
    tensor::Tensor,
    testing::{assert_refused, fixture},
};

fn open(path: &Path) -> Checkpoint {
    Checkpoint::open(path.to_str().unwrap()).unwrap()
}

/// Checks an adapter that was trained on one model against another.
fn check_pair(trained_on: &Checkpoint, applied_to: &Checkpoint) -> Result<()> {
    let (folder, adapter) = (tempfile::tempdir().unwrap(), Adapter::initial(trained_on, 1, 1.0, &[], 1).unwrap());
    write(folder.path(), trained_on, &adapter).unwrap();
    check(folder.path(), applied_to, &adapter)
}

/// Moves each weight of the tensors with this role by about `share` of itself.
fn fine_tuned(base: &Checkpoint, role: Role, share: f32) -> Checkpoint {
    let (mut tuned, mut random) = (base.clone(), fastrand::Rng::with_seed(1));
    for (param, tensor) in base.params().filter(|(param, _)| param.role == role) {
        let weights = Vec::from_iter(tensor.to_f32().iter().map(|weight| weight * (1.0 + share * (2.0 * random.f32() - 1.0))));
        tuned.tensors.insert(param.name, Tensor::from_f32(param.cols, &weights).unwrap().convert(tensor.dtype()));
    }
    tuned
}

fn as_type(model: &Checkpoint, dtype: DType) -> Checkpoint {
    let mut model = model.clone();
    model.convert_matrices(dtype);
    model
}

#[test]
fn every_copy_of_a_model_takes_the_adapters_of_every_other() {
    let folder = tempfile::tempdir().unwrap();
    let save = |model: &Checkpoint, name: String, weights| {
        model.convert(&folder.path().join(&name), &Conversion { weights, ..Conversion::default() }).unwrap();
        open(&folder.path().join(name))
    };
    for case in ["hf-gpt2", "hf-llama3", "hf-openelm"] {
        let base = open(&fixture(case));
        let mut copies = Vec::from(DType::ALL.map(|dtype| save(&base, format!("{case}-{dtype}.gguf"), Some(dtype))));
        let narrow = save(&base, format!("{case}-bf16"), Some(DType::Bf16));
        copies.extend([save(&narrow, format!("{case}-twice.gguf"), Some(DType::F16)), narrow, base]);
        for trained_on in &copies {
            for applied_to in &copies {
                check_pair(trained_on, applied_to)
                    .unwrap_or_else(|error| panic!("{} on {}: {error}", trained_on.name, applied_to.name));
            }
        }
    }
    // Trained models have rows that are all but zero, and quantizing makes them zero.
    let mut faint = open(&fixture("hf-llama3"));
    let param = sampled_params(&faint).find(|param| param.role == Role::Matrix).unwrap();
    faint.tensors.insert(param.name, Tensor::normal(param.rows, param.cols, 1e-6, 1));
    check_pair(&faint, &as_type(&faint, DType::Q8)).unwrap();
    for case in ["gguf-kquants/model.gguf", "llama2c-v2/model.bin"] {
        let quantized = open(&fixture(case));
        check_pair(&quantized, &as_type(&quantized, DType::F16)).unwrap();
    }
}

#[test]
fn another_fine_tune_is_refused() {
    let base = open(&fixture("hf-llama3"));
    let narrow = as_type(&base, DType::Bf16);
    for (trained_on, applied_to) in [
        (&base, fine_tuned(&base, Role::Matrix, 1e-4)),
        (&narrow, fine_tuned(&narrow, Role::Matrix, 3e-3)),
        (&base, as_type(&fine_tuned(&base, Role::Matrix, 0.05), DType::Q8)),
        (&base, as_type(&fine_tuned(&base, Role::Gain, 0.02), DType::Q4)),
    ] {
        assert_refused(check_pair(trained_on, &applied_to), &["another fine-tune", "`Options::force_adapter`"]);
    }
}
