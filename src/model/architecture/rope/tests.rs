use super::*;
use crate::{
    format::{
        gguf::{self, Writer},
        json::Json,
    },
    model::architecture::{Family, GgufReader, GgufWriter},
};
use serde_json::{Value, json};

const HEAD_SIZE: usize = 12;

fn config(keys: Value) -> Json {
    Json::from(json!({"rope_theta": 150, "max_position_embeddings": 2560})).with(Some(keys.into()))
}

fn read(parameters: &Value) -> Result<Rotary> {
    Rotary::partial_from_json(&config(json!({"rope_parameters": parameters})), HEAD_SIZE)
}

fn long_rope() -> Value {
    json!({"rope_type": "longrope", "partial_rotary_factor": 0.5, "original_max_position_embeddings": 16,
           "short_factor": [1, 1.1, 1.2], "long_factor": [1.5, 2, 5]})
}

/// Settings, with the frequencies and the `attention_factor` that transformers 5.27 makes of them.
fn cases() -> [(Value, &'static [f32], f32); 6] {
    [
        (
            json!({"type": "linear", "factor": 8, "partial_rotary_factor": 0.7}),
            &[0.125, 0.03571801, 0.01020621, 0.002916363],
            1.0,
        ),
        (
            json!({"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 2}),
            &[0.5, 0.2169143, 0.0941036, 0.0, 0.0, 0.0],
            1.0,
        ),
        (
            json!({"rope_type": "yarn", "factor": 8, "original_max_position_embeddings": 320}),
            &[1.0, 0.3579085, 0.1223347, 0.03878358, 0.01062658, 0.001920882],
            1.207944,
        ),
        (
            json!({"rope_type": "yarn", "original_max_position_embeddings": 320, "truncate": false, "attention_factor": 0.9}),
            &[1.0, 0.393259, 0.1309253, 0.03958408, 0.00970432, 0.001920882],
            0.9,
        ),
        (
            json!({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 16, "beta_fast": 1, "beta_slow": 0.125,
                   "mscale": 0.5, "mscale_all_dim": 2, "llama_4_scaling_beta": 0.3}),
            &[1.0, 0.4338285, 0.1411554, 0.04082483, 0.008855487, 0.003841764],
            0.837195,
        ),
        (long_rope(), &[0.6666667, 0.0941036, 0.00708439], 1.682404),
    ]
}

#[track_caller]
fn assert_near(found: &[f32], expected: &[f32]) {
    let near = found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() <= 2e-6 * expected);
    assert!(near && found.len() == expected.len(), "{found:?} is not {expected:?}");
}

#[test]
fn each_type_has_the_frequencies_and_the_magnitude_of_transformers() {
    for (parameters, frequencies, magnitude) in cases() {
        let rope = read(&parameters).unwrap().for_queries(Pairing::HalfSplit);
        assert_near(&rope.frequencies, frequencies);
        assert_near(&[rope.magnitude], &[magnitude]);
    }
    let (context, short) = read(&long_rope()).unwrap().for_queries(Pairing::HalfSplit).short.unwrap();
    assert_eq!(context, 16);
    assert_near(&short, &[1.0, 0.1710974, 0.02951829]);
}

#[test]
fn each_type_survives_both_spellings_in_json_and_gguf() {
    for (parameters, ..) in cases() {
        let rotary = read(&parameters).unwrap();
        assert_eq!(Rotary::partial_from_json(&config(rotary.to_json().unwrap().0.into()), HEAD_SIZE).unwrap(), rotary);
        assert_eq!(read(&rotary.parameters().unwrap()).unwrap(), rotary);

        let (family, mut writer, mut bytes) = (Family::new("any", "Any"), Writer::default(), Vec::new());
        GgufWriter { family, writer: &mut writer }.rotary(&rotary).unwrap();
        writer.finish(&mut bytes).unwrap();
        let (mut keys, mut tensors) = gguf::read(&bytes.into(), false, |_| Ok(())).unwrap();
        let mut reader = GgufReader { family, width: HEAD_SIZE, keys: &mut keys, tensors: &mut tensors };
        assert_eq!(reader.partial_rotary(HEAD_SIZE).unwrap(), rotary);
        assert!(tensors.is_empty());
    }
}

#[test]
fn each_kind_of_layer_has_its_own_settings() {
    let json = config(json!({
        "rope_parameters": {"full_attention": {"rope_theta": 400}, "sliding_attention": {"rope_theta": 50}},
        "rope_scaling": {"rope_type": "linear", "factor": 2},
    }));
    let of = |kind| Rotary::of_kind(&json, kind, HEAD_SIZE).unwrap().map(|rotary| (rotary.theta, rotary.scaling));
    assert_eq!(of("full_attention"), Some((400.0, Scaling::Linear(2.0))));
    assert_eq!(of("sliding_attention"), Some((50.0, Scaling::None)));
    assert_eq!(of("conv"), None);
    assert!(Rotary::from_json(&json, HEAD_SIZE).unwrap_err().to_string().contains("one RoPE for all layers"));
}

#[test]
fn settings_that_make_no_sense_are_named() {
    let cases = [
        (json!({"rope_type": "dynamic"}), "`dynamic`"),
        (json!({"rope_type": "linear"}), "`factor`"),
        (json!({"partial_rotary_factor": 0.25}), "rotate 3 of a head's 12"),
        (json!({"partial_rotary_factor": 2}), "from 0 to 1"),
        (json!({"rope_type": "longrope", "short_factor": [1], "long_factor": [1]}), "`short_factor` has 1 values"),
        (json!({"rope_type": "yarn", "rope_theta": 1}), "not finite"),
    ];
    for (parameters, cause) in cases {
        let error = read(&parameters).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
