//! The settings of Qwen3-MoE and gpt-oss.

use super::*;
use crate::graph::{ExpertOp, Op};

#[test]
fn settings_of_experts_that_are_not_implemented_are_refused_by_name() {
    let qwen = json!({
        "norm_topk_prob": false, "decoder_sparse_step": 2, "mlp_only_layers": [0], "use_sliding_window": true, "attention_bias": true,
        "hidden_act": "gelu", "num_experts_per_tok": 8, "num_experts": 5000, "moe_intermediate_size": 1 << 23,
    });
    let gpt_oss = json!({
        "swiglu_alpha": 1.0, "swiglu_limit": 0, "attention_bias": false, "layer_types": ["conv", "conv"], "sliding_window": null,
        "num_experts_per_tok": 0, "num_experts": 6,
    });
    for (case, settings) in [("hf-qwen3-moe", qwen), ("hf-gpt-oss", gpt_oss)] {
        for (key, value) in settings.as_object().unwrap() {
            assert_refused(Copy::of(case).set("config.json", json!({key: value})).open(), &[key]);
        }
    }
}

#[test]
fn a_missing_expert_is_named_with_its_folder() {
    let copy = Copy::of("hf-qwen3-moe");
    let mut bytes = fs::read(copy.path("model.safetensors")).unwrap();
    let at = bytes.windows(12).position(|window| window == b"experts.1.up").unwrap();
    bytes[at] = b'E';
    let copy = copy.write("model.safetensors", bytes);
    assert_refused(copy.open(), &[copy.0.path().to_str().unwrap(), "experts.1.up_proj.weight` is missing"]);
}

#[test]
fn a_folder_keeps_the_settings_of_gpt_oss_that_gguf_cannot_hold() {
    let unscaled = json!({"rope_type": "default"});
    for (key, value) in [("swiglu_limit", json!(3.5)), ("layer_types", json!(["full_attention", "sliding_attention"]))] {
        let copy = Copy::of("hf-gpt-oss").set("config.json", json!({key: value, "rope_scaling": unscaled}));
        let model = copy.open().unwrap();
        assert_refused(model.convert(&copy.path("a.gguf"), &Conversion::default()), &[key]);
        model.convert(&copy.path("a"), &Conversion::default()).unwrap();
        assert_eq!(open(&copy.path("a")).unwrap().config, model.config);
    }
}

#[test]
fn converting_a_graph_packs_its_experts_and_leaves_its_routers() {
    let mut graph = build(&open(&fixture("hf-qwen3-moe")).unwrap()).unwrap();
    graph.convert_matrices(DType::Q8);
    let experts = graph.nodes().iter().filter_map(|node| match node.op {
        Op::Experts(ExpertOp::Linear { weight, .. }) => Some(graph[weight].dtype()),
        _ => None,
    });
    assert_eq!(Vec::from_iter(experts), [DType::Q8; 6]);
    assert_eq!(Vec::from_iter(graph.routers().into_iter().map(|router| graph[router].dtype())), [DType::Bf16; 2]);
}
