use super::*;
use crate::testing::fixture;
use std::collections::BTreeMap;

const CASES: [(&str, &str); 4] =
    [("hf-gpt2", ""), ("hf-llama3", ""), ("llama2c-v0", "model.bin"), ("llama2c-v0-unshared", "model.bin")];

fn open((folder, file): (&str, &str)) -> Checkpoint {
    Checkpoint::open(fixture(folder).join(file).to_str().unwrap()).unwrap()
}

#[test]
fn the_graphs_weights_join_to_the_checkpoints_tensors() {
    for checkpoint in CASES.map(open) {
        let mut joined = BTreeMap::<_, Vec<f32>>::new();
        for weight in build(&checkpoint).unwrap().weights() {
            joined.entry(weight.name.clone()).or_default().extend(weight.tensor.to_f32());
        }
        let stored = checkpoint.tensors.into_iter().map(|(name, tensor)| (name, tensor.to_f32())).collect();
        assert!(joined == stored, "{}", checkpoint.name);
    }
}
