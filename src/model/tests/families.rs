use super::*;
use crate::{
    cpu::Cpu,
    graph::{Backend, Graph, Math, PAGE, Pick, Rule, Settings, Step, Token},
    testing::{cases, fixture, read_json},
};

fn open(case: &str) -> Checkpoint {
    let model = read_json(&fixture(case).join("expected.json"))["model"].take();
    Checkpoint::open(fixture(case).join(model.as_str().unwrap()).to_str().unwrap()).unwrap()
}

#[test]
fn the_graphs_weights_join_to_the_checkpoints_tensors() {
    for checkpoint in cases("expected.json").iter().map(|case| open(case)) {
        let mut joined = BTreeMap::<_, Vec<f32>>::new();
        for weight in build(&checkpoint).unwrap().weights() {
            joined.entry(weight.name.clone()).or_default().extend(weight.tensor.to_f32());
        }
        let stored = checkpoint.tensors.into_iter().map(|(name, tensor)| (name, tensor.to_f32())).collect();
        assert!(joined == stored, "{}", checkpoint.name);
    }
}

/// The back end after one step over `ids`, with the last row picked.
fn run(graph: &Graph, ids: &[u32]) -> Cpu {
    let pages: Vec<_> = (0..ids.len().div_ceil(PAGE) as u32).collect();
    let (rows, slots) = (ids.len(), pages.len() * PAGE);
    let settings = Settings { keep_values: true, ..Settings::new(Math::Exact, rows, 1, slots) };
    let (mut cpu, mut step) = (Cpu::new(graph, &settings).unwrap(), Step::default());
    step.push(ids.iter().copied().map(Token::Id), 0, &pages);
    step.picks.push(Pick { row: rows - 1, rule: Rule::Score(0) });
    cpu.submit(&step).unwrap();
    cpu.collect(&mut Vec::new()).unwrap();
    cpu
}

#[test]
fn logits_match_the_original_implementations() {
    for case in &cases("expected.json") {
        let mut expected = read_json(&fixture(case).join("expected.json"));
        let ids: Vec<u32> = serde_json::from_value(expected["prompt_ids"].take()).unwrap();
        let expected: Vec<f32> = serde_json::from_value(expected["last_logits"].take()).unwrap();
        let graph = build(&open(case)).unwrap();
        let logits = run(&graph, &ids).read(graph.logits()).unwrap().unwrap();
        assert_eq!(logits.len(), expected.len());
        assert!(logits.iter().zip(&expected).all(|(ours, theirs)| (ours - theirs).abs() < 1e-3), "{case:?}: {logits:?}");
    }
}

/// The order decides the bytes of a written file and the seed of each random tensor.
#[test]
fn the_order_of_the_layout_is_fixed() {
    let kinds = |case| Vec::from_iter(open(case).config.layout().into_iter().map(|param| param.kind)).join(" ");
    assert!(kinds("hf-gpt2").starts_with("token_embd position_embd attn_norm attn_norm ffn_norm ffn_norm attn_qkv attn_qkv"));
    assert!(kinds("hf-qwen2").ends_with("ffn_down output_norm attn_q attn_k attn_v attn_q attn_k attn_v"));
    assert!(kinds("hf-qwen3").ends_with("ffn_down output_norm attn_q_norm attn_k_norm attn_q_norm attn_k_norm"));
}

#[test]
fn smollm3_takes_the_defaults_of_transformers_and_keeps_its_layers_without_rope() {
    let copy = Copy::of("hf-smollm3");
    let mut json = read_json(&copy.path("config.json"));
    for key in ["no_rope_layers", "no_rope_layer_interval", "rope_parameters", "tie_word_embeddings"] {
        json.as_object_mut().unwrap().remove(key).unwrap();
    }
    let copy = copy.write("config.json", json.to_string());
    copy.assert_is("hf-smollm3");

    let copy = copy.set("config.json", json!({"no_rope_layer_interval": 2}));
    let model = copy.open().unwrap();
    assert_eq!(model.config.to_json().unwrap().0["no_rope_layers"], json!([1, 0, 1, 0, 1]));
    assert_refused(model.convert(&copy.path("a.gguf"), &Conversion::default()), &["no_rope_layers"]);
}

#[test]
fn mistral_is_a_llama_in_gguf_unless_it_has_a_window() {
    let through = |copy: Copy, name| {
        copy.open().unwrap().convert(&copy.path(name), &Conversion::default()).unwrap();
        let json = Checkpoint::open(copy.path(name).to_str().unwrap()).unwrap().config.to_json().unwrap().0;
        json!([json["model_type"], json.get("sliding_window")])
    };
    let without_window = || Copy::of("hf-mistral").set("config.json", json!({"sliding_window": null}));
    assert_eq!(through(Copy::of("hf-mistral"), "a.gguf"), json!(["mistral", 11]));
    assert_eq!(through(without_window(), "a.gguf"), json!(["llama", null]));
    // A null window must be written out, since a missing key means 4,096.
    assert_eq!(through(without_window(), "a"), json!(["mistral", null]));
    assert_eq!(through(llama().set("config.json", json!({"model_type": "mistral"})), "a"), json!(["mistral", 4096]));
}

#[test]
fn a_shapes_activations_neither_blow_up_nor_die_out() {
    for name in ["shape:gpt2-124m", "shape:smollm2-135m"] {
        let graph = build(&Checkpoint::open(name).unwrap()).unwrap();
        let mut cpu = run(&graph, &[5, 900, 77, 31_000]);
        for (value, node) in graph.values() {
            let values = cpu.read(value).unwrap().unwrap();
            let rms = (values.iter().map(|x| x * x).sum::<f32>() / values.len() as f32).sqrt();
            assert!((0.02..10.0).contains(&rms), "{name}: {} in layer {:?} has a size of {rms}", node.op.name(), node.layer);
        }
    }
}
