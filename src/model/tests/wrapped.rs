//! Multimodal checkpoints, and the settings of the families that come as such.

use super::*;

impl Copy {
    /// Lays `keys` over those of `text_config`. Null removes one.
    fn set_text(self, keys: Value) -> Self {
        let mut text = read_json(&self.path("config.json"))["text_config"].take();
        text.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        text.as_object_mut().unwrap().retain(|key, value| !(value.is_null() && keys.get(key).is_some()));
        self.set("config.json", json!({"text_config": text}))
    }
}

#[test]
fn the_language_model_is_found_under_each_prefix() {
    for prefix in ["model.language_model.", "model."] {
        let rename = |(name, tensor): (&String, &_)| (name.replace("language_model.model.", prefix), Clone::clone(tensor));
        Copy::of("hf-gemma3").edit(|all| *all = all.iter().map(rename).collect()).assert_is("hf-gemma3");
    }
    let stray = "language_model.model.layers.0.self_attn.q_proj.bias";
    assert_refused(
        Copy::of("hf-gemma3").edit(|all| drop(all.insert(stray.into(), zeros(&[64])))).open(),
        &["q_proj.bias", "no place"],
    );
}

#[test]
fn a_shard_of_another_tower_need_not_be_there() {
    let (text, towers): (Stored, Stored) =
        Copy::of("hf-gemma3").stored().into_iter().partition(|(name, _)| name.starts_with("lang"));
    let places = text.keys().map(|name| (name, "a.safetensors")).chain(towers.keys().map(|name| (name, "b.safetensors")));
    let index = json!({"weight_map": BTreeMap::from_iter(places)}).to_string();
    Copy::of("hf-gemma3").remove("model.safetensors").store("a.safetensors", &text).write(INDEX, index).assert_is("hf-gemma3");
}

#[test]
fn tokens_come_from_the_wrapper_and_else_from_its_text_config() {
    let generation = open(&fixture("hf-gemma4")).unwrap().generation;
    assert_eq!((generation.end_tokens, generation.start_token), (vec![1, 2], Some(1)));
}

#[test]
fn gemma_4_has_several_spellings() {
    let sizes = json!({"1": {"head_dim": 16}, "3": {"head_dim": 16}, "05": {"head_dim": 16}});
    Copy::of("hf-gemma4").set_text(json!({"global_head_dim": null, "per_layer_config": sizes})).assert_is("hf-gemma4");
    let unified = Copy::of("hf-gemma4").set("config.json", json!({"model_type": "gemma4_unified"}));
    unified.set_text(json!({"model_type": "gemma4_unified_text"})).assert_is("hf-gemma4");
    // transformers saves no keys or values for the layers that share them.
    let is_unused = |name: &String| {
        ["4", "5"].iter().any(|layer| ["k", "v"].iter().any(|of| name.contains(&format!("{layer}.self_attn.{of}_"))))
    };
    Copy::of("hf-gemma4").edit(|all| all.retain(|name, _| !is_unused(name))).assert_is("hf-gemma4");
}

#[test]
fn settings_that_we_lack_or_that_make_no_sense_are_named() {
    for (case, keys, cause) in [
        ("hf-gemma3", json!({"model_type": "gemma2"}), "gemma2"),
        ("hf-gemma3", json!({"attn_logit_softcapping": 50}), "attn_logit_softcapping"),
        ("hf-gemma3", json!({"use_bidirectional_attention": true}), "use_bidirectional_attention"),
        ("hf-gemma3", json!({"hidden_activation": "gelu"}), "hidden_activation"),
        ("hf-gemma3", json!({"layer_types": "chunked_attention"}), "chunked_attention"),
        ("hf-gemma4", json!({"use_bidirectional_attention": "all"}), "use_bidirectional_attention"),
        ("hf-gemma4", json!({"attention_bias": true}), "attention_bias"),
        ("hf-gemma4", json!({"num_kv_shared_layers": 5}), "no layer of its kind"),
        ("hf-gemma4", json!({"vocab_size_per_layer_input": 100}), "vocab_size_per_layer_input"),
        ("hf-gemma4", json!({"hidden_size_per_layer_input": 1u64 << 60}), "limit"),
        ("hf-gemma4", json!({"per_layer_config": {"1": {"sliding_window": 3}}}), "sliding_window"),
        ("hf-gemma4", json!({"per_layer_config": {"1": {"head_dim": 16}}}), "heads of layer 1"),
        ("hf-gemma4", json!({"per_layer_config": {"6": {"head_dim": 16}}}), "past the last"),
    ] {
        assert_refused(Copy::of(case).set_text(keys).open(), &["config.json", "text_config", cause]);
    }
}

#[test]
fn an_fp8_matrix_needs_its_scale() {
    let unscaled = Copy::of("hf-ministral3-fp8").edit(|all| all.retain(|name, _| !name.ends_with("q_proj.weight_scale_inv")));
    assert_refused(unscaled.open(), &["model.safetensors", "q_proj.weight_scale_inv", "missing"]);
}

#[test]
fn the_cache_counts_only_the_layers_that_own_one_and_stops_at_the_window() {
    // Two sliding layers with a head of 8, two full ones with a head of 16, and two that share theirs.
    let summary = open(&fixture("hf-gemma4")).unwrap().summary(Math::Exact);
    assert_eq!(summary.cache_bytes_per_token, 2 * 2 * (8 + 16) * 4);
    assert_eq!(summary.memory_bytes - summary.weight_bytes, 2 * 2 * (8 * 10 + 16 * 64) * 4);
    assert_eq!((&summary.layer_types[4..], &summary.ffn[3..]), (&["sliding_attention", "full_attention"][..], &[28, 56, 56][..]));
}
