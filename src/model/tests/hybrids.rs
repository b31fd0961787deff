//! The settings of the families with recurrent layers.

use crate::{
    format::json::Json,
    model::Config,
    testing::{assert_refused, fixture, read_json},
};
use serde_json::{Value, json};

/// The text model of a fixture, with these keys changed. A null removes its key.
fn config(case: &str, changes: Value) -> anyhow::Result<Config> {
    let stored = read_json(&fixture(case).join("config.json"));
    let mut json = Json::from(stored.get("text_config").unwrap_or(&stored).clone());
    for (key, value) in Json::from(changes).0 {
        if value.is_null() {
            json.0.remove(&key).unwrap();
        } else {
            json.0.insert(key, value);
        }
    }
    Config::from_json(&json)
}

#[test]
fn settings_that_are_not_implemented_are_refused_by_name() {
    for (case, key, value) in [
        ("hf-lfm2", "conv_bias", json!(true)),
        ("hf-lfm2", "conv_L_cache", json!(1)),
        ("hf-lfm2", "block_use_swiglu", json!(false)),
        ("hf-lfm2", "block_ffn_dim_multiplier", json!(-1.0)),
        ("hf-lfm2", "layer_types", json!(["conv", "conv", "sliding_attention", "conv"])),
        ("hf-lfm3", "attention_bias", json!(true)),
        ("hf-lfm3", "rope_parameters", json!({"full_attention": {"rope_theta": 100.0}})),
        ("hf-qwen35", "hidden_act", json!("gelu")),
        ("hf-qwen35", "output_gate_type", json!("sigmoid")),
        ("hf-qwen35", "attn_output_gate", json!(false)),
        ("hf-qwen35", "linear_num_value_heads", json!(3)),
        ("hf-qwen35", "layer_types", json!(["conv", "conv", "conv", "full_attention"])),
        ("hf-qwen35-moe", "norm_topk_prob", json!(false)),
        ("hf-qwen35-moe", "mlp_only_layers", json!([0])),
    ] {
        assert_refused(config(case, json!({key: value})), &[key]);
    }
}

/// The expected values are those of the configuration classes and modules of transformers.
#[test]
fn missing_and_renamed_keys_mean_what_they_do_in_transformers() {
    let read = |case, changes, key: &str| config(case, changes).unwrap().to_json().unwrap().0[key].clone();
    assert_eq!(read("hf-lfm2", json!({"full_attn_idxs": null}), "layer_types"), json!(vec!["full_attention"; 4]));
    assert_eq!(read("hf-lfm2", json!({"block_ff_dim": 6656, "block_multiple_of": null}), "intermediate_size"), 4608);
    assert_eq!(read("hf-lfm2", json!({"block_auto_adjust_ff_dim": false}), "intermediate_size"), 70);
    assert_eq!(read("hf-lfm2", json!({"tie_embedding": false}), "tie_word_embeddings"), false);
    assert_eq!(
        read("hf-lfm3", json!({"layer_types": null, "num_hidden_layers": 5}), "layer_types"),
        json!(["conv", "conv", "full_attention", "conv", "sliding_attention"])
    );
    assert_eq!(
        read("hf-qwen35", json!({"layer_types": null, "full_attention_interval": 3}), "layer_types"),
        json!(["linear_attention", "linear_attention", "full_attention", "linear_attention"])
    );
    assert_eq!(read("hf-lfm3", json!({}), "pad_token_id"), Value::Null);
    assert_eq!(read("hf-qwen35", json!({"rope_parameters": null}), "rope_parameters")["partial_rotary_factor"], 0.25);
}
