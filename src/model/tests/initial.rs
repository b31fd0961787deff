//! New models, and saving them.

use super::*;
use crate::text::Tokenizer;

#[test]
fn a_new_model_has_the_standard_spreads() {
    let wider = llama().set("config.json", json!({"initializer_range": 0.1}));
    for (name, deviation, layers) in [("stories260K", 0.02, 5.0), (wider.path("config.json").to_str().unwrap(), 0.1, 2.0)] {
        for tensor in Checkpoint::initial(name, 1).unwrap().statistics().unwrap().0 {
            let expected = match tensor.name.rsplit('.').nth(1).unwrap() {
                norm if norm.ends_with("norm") => [1.0, 0.0],
                "o_proj" | "down_proj" => [0.0, deviation / f64::sqrt(2.0 * layers)],
                _ => [0.0, deviation],
            };
            let is_close = [tensor.mean, tensor.deviation].iter().zip(expected).all(|(a, b)| (a - b).abs() <= 0.1 * expected[1]);
            // An even spread would end at √3 deviations.
            assert!(is_close && f64::from(tensor.max) >= 2.5 * expected[1] && tensor.dtype == "f32", "{tensor:?}");
        }
    }
    let gpt2 = Checkpoint::initial(fixture("hf-gpt2").to_str().unwrap(), 1).unwrap();
    assert_eq!(gpt2.tensors["transformer.h.1.mlp.c_fc.bias"].to_f32(), [0.0; 144]);
    assert_refused(Checkpoint::initial("missing.json", 1), &["no file missing.json", "gpt2-124m"]);
}

#[test]
fn the_seed_decides_the_weights_and_no_two_tensors_share_them() {
    let weights = |seed, name: &str| {
        Checkpoint::initial("stories260k", seed).unwrap().tensors[&format!("model.layers.0.mlp.{name}.weight")].to_f32()
    };
    assert!(weights(1, "up_proj") == weights(1, "up_proj"));
    assert!(weights(1, "up_proj") != weights(2, "up_proj") && weights(1, "up_proj") != weights(1, "gate_proj"));
}

#[test]
fn a_saved_model_opens_as_it_was_with_its_byte_tokenizer() {
    let (folder, model) = (TempDir::new().unwrap(), Checkpoint::initial("stories260k", 1).unwrap());
    model.write_huggingface(folder.path()).unwrap();
    let saved = open(folder.path()).unwrap();
    assert_eq!((&saved.config, &saved.generation), (&model.config, &model.generation));
    assert!(model.tensors.iter().all(|(name, tensor)| saved.tensors[name].to_f32() == tensor.to_f32()));
    let tokenizer = Tokenizer::open(&saved, None).unwrap().unwrap();
    assert_eq!(tokenizer.encode_prompt("a é\n").unwrap(), [97, 32, 0xc3, 0xa9, 10]);
}
