mod binary;
mod experts;
mod families;
mod hybrids;
mod initial;
mod wrapped;

use super::*;
use crate::{
    format::{file, huggingface::INDEX},
    graph::{Math, Sampling},
    model,
    tensor::DType,
    testing::{assert_refused, fixture, read_json, seeded},
    text::{Generation, TokenizerSource},
};
use anyhow::Result;
use proptest::prelude::*;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Value, json};
use std::{
    collections::BTreeMap,
    fs,
    io::{Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};
use tempfile::TempDir;

type Stored = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

/// Opens a model and builds its graph, as every command does.
fn open(path: &Path) -> Result<Checkpoint> {
    let checkpoint = Checkpoint::open(path.to_str().unwrap())?;
    model::build(&checkpoint).map(|_| checkpoint)
}

/// A fixture's folder, to be changed.
struct Copy(TempDir);

impl Copy {
    fn of(name: &str) -> Self {
        let copy = Self(TempDir::new().unwrap());
        for entry in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), copy.0.path().join(entry.file_name())).unwrap();
        }
        copy
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn set(self, name: &str, keys: Value) -> Self {
        let mut json = read_json(&self.path(name));
        json.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        self.write(name, json.to_string())
    }

    fn write(self, name: &str, bytes: impl AsRef<[u8]>) -> Self {
        fs::write(self.path(name), bytes).unwrap();
        self
    }

    fn remove(self, name: &str) -> Self {
        fs::remove_file(self.path(name)).unwrap();
        self
    }

    fn stored(&self) -> Stored {
        let bytes = fs::read(self.path("model.safetensors")).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        file.iter().map(|(name, view)| (name.into(), (view.dtype(), view.shape().into(), view.data().into()))).collect()
    }

    fn store(self, name: &str, tensors: &Stored) -> Self {
        let views =
            tensors.iter().map(|(name, (dtype, shape, data))| (name, TensorView::new(*dtype, shape.clone(), data).unwrap()));
        self.write(name, safetensors::serialize(views, None).unwrap())
    }

    fn edit(self, change: impl FnOnce(&mut Stored)) -> Self {
        let mut tensors = self.stored();
        change(&mut tensors);
        self.store("model.safetensors", &tensors)
    }

    fn open(&self) -> Result<Checkpoint> {
        open(self.0.path())
    }

    #[track_caller]
    fn assert_is(&self, name: &str) {
        let contents = |checkpoint: Checkpoint| {
            let tensors: Vec<_> = checkpoint.tensors.into_iter().map(|(name, tensor)| (name, tensor.to_f32())).collect();
            (checkpoint.config, checkpoint.generation, tensors)
        };
        assert!(contents(self.open().unwrap()) == contents(open(&fixture(name)).unwrap()));
    }
}

fn llama() -> Copy {
    Copy::of("hf-llama3")
}

fn gpt2() -> Copy {
    Copy::of("hf-gpt2")
}

fn zeros(shape: &[usize]) -> (Dtype, Vec<usize>, Vec<u8>) {
    (Dtype::F32, shape.into(), vec![0; 4 * shape.iter().product::<usize>()])
}

#[test]
fn both_spellings_of_rope_agree() {
    let mut parameters = read_json(&fixture("hf-llama3/config.json"))["rope_scaling"].take();
    parameters["rope_theta"] = json!(500);
    let keys = json!({"rope_theta": null, "rope_scaling": null, "rope_parameters": parameters});
    llama().set("config.json", keys).assert_is("hf-llama3");
}

#[test]
fn settings_that_we_lack_or_that_make_no_sense_are_named() {
    let cases = [
        (llama(), json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "dynamic"),
        (llama(), json!({"rope_scaling": null, "rope_parameters": {"rope_type": "linear"}}), "`factor`"),
        (llama(), json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "partial_rotary_factor"),
        (llama(), json!({"rope_scaling": {"rope_type": "llama3"}}), "`factor`"),
        (llama(), json!({"model_type": "mamba"}), "mamba"),
        (llama(), json!({"hidden_act": "relu"}), "hidden_act"),
        (llama(), json!({"attention_bias": true}), "attention_bias"),
        (llama(), json!({"mlp_bias": true}), "mlp_bias"),
        (llama(), json!({"quantization_config": {"bits": 4}}), "quantization_config"),
        (llama(), json!({"quantization_config": {"quant_method": "awq"}}), "quantized with awq"),
        (llama(), json!({"transformers_weights": "other.safetensors"}), "transformers_weights"),
        (llama(), json!({"num_key_value_heads": 3}), "3 key/value heads"),
        (llama(), json!({"num_attention_heads": 0}), "num_attention_heads"),
        (llama(), json!({"num_hidden_layers": 1 << 24}), "layers"),
        (llama(), json!({"vocab_size": 1u64 << 40}), "vocab_size"),
        (llama(), json!({"hidden_size": "wide"}), "hidden_size"),
        (llama(), json!({"rms_norm_eps": -1}), "rms_norm_eps"),
        (Copy::of("hf-qwen2"), json!({"use_sliding_window": true}), "use_sliding_window"),
        (Copy::of("hf-qwen3"), json!({"layer_types": ["full_attention", "sliding_attention"]}), "sliding_attention"),
        (Copy::of("hf-smollm3"), json!({"no_rope_layers": [1, 0]}), "`no_rope_layers` has 2 entries"),
        (llama(), json!({"model_type": "mistral", "layer_types": ["full_attention"]}), "layer_types"),
        (llama(), json!({"head_dim": 7}), "a head has 7"),
        (llama(), json!({"head_dim": 1 << 20}), "limit"),
        (Copy::of("hf-openelm"), json!({"num_kv_heads": [1, 2]}), "`num_kv_heads` has 2 entries"),
        (Copy::of("hf-openelm"), json!({"ffn_with_glu": false}), "ffn_with_glu"),
        (Copy::of("hf-openelm"), json!({"normalize_qk_projections": null}), "normalize_qk_projections"),
        (Copy::of("hf-openelm"), json!({"ffn_multipliers": 1e300}), "limit"),
        (gpt2(), json!({"activation_function": "gelu"}), "activation_function"),
        (gpt2(), json!({"scale_attn_weights": false}), "scale_attn_weights"),
        (gpt2(), json!({"scale_attn_by_inverse_layer_idx": true}), "scale_attn_by_inverse_layer_idx"),
        (gpt2(), json!({"n_head": 5}), "5 heads"),
        (gpt2(), json!({"n_embd": null}), "`n_embd` is missing"),
    ];
    for (copy, keys, name) in cases {
        assert_refused(copy.set("config.json", keys).open(), &["config.json", name]);
    }
}

#[test]
fn a_tied_matrix_may_be_stored_under_either_name_or_both() {
    let wte = "transformer.wte.weight";
    gpt2().edit(|all| drop(all.insert(HEAD.into(), all[wte].clone()))).assert_is("hf-gpt2");
    let rename = |all: &mut Stored| all.remove(wte).map(|tensor| all.insert(HEAD.into(), tensor));
    gpt2().edit(|all| drop(rename(all))).assert_is("hf-gpt2");
    assert_refused(llama().edit(|all| drop(all.remove(HEAD))).open(), &[HEAD, "missing", "does not tie"]);
}

#[test]
fn a_stored_head_that_differs_is_not_tied() {
    let tie = |copy: Copy| copy.set("config.json", json!({"tie_word_embeddings": true}));
    tie(llama()).assert_is("hf-llama3");
    let embedding = "model.embed_tokens.weight";
    let almost = |all: &mut Stored| {
        all.insert(HEAD.into(), all[embedding].clone());
        *all.get_mut(HEAD).unwrap().2.last_mut().unwrap() ^= 1;
    };
    assert!(!tie(llama().edit(almost)).open().unwrap().config.tied);
    let narrower = |all: &mut Stored| {
        all.insert(embedding.into(), zeros(&[131, 48]));
        all.insert(HEAD.into(), (Dtype::F16, vec![131, 48], vec![0; 2 * 131 * 48]));
    };
    assert!(tie(llama().edit(narrower)).open().unwrap().config.tied);
}

#[test]
fn a_folder_without_the_usual_weights_is_told_what_it_has() {
    for (name, advice) in [
        ("pytorch_model.bin", "save_pretrained"),
        ("model-00001-of-00002.safetensors", "copy that file"),
        ("model-q8.gguf", "name that file"),
    ] {
        assert_refused(gpt2().remove("model.safetensors").remove("grads.safetensors").write(name, "PK").open(), &[name, advice]);
    }
}

#[test]
fn names_may_lack_the_prefix_and_buffers_are_skipped() {
    let copy = gpt2().edit(|all| {
        *all = all.iter().map(|(name, tensor)| (name.replace("transformer.", ""), tensor.clone())).collect();
        all.insert("h.0.attn.bias".into(), (Dtype::BOOL, vec![1, 1, 2, 2], vec![1, 0, 1, 1]));
        all.insert("h.0.attn.masked_bias".into(), zeros(&[]));
    });
    copy.assert_is("hf-gpt2");
}

#[test]
fn head_dim_wins_over_the_width() {
    let keys = |size| json!({"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": size});
    let narrow = |all: &mut Stored| {
        for (name, tensor) in all {
            match name.rsplit('.').nth(1) {
                Some("q_proj") => *tensor = zeros(&[20, 48]),
                Some("k_proj" | "v_proj") => *tensor = zeros(&[10, 48]),
                Some("o_proj") => *tensor = zeros(&[48, 20]),
                _ => {}
            }
        }
    };
    assert_eq!(llama().edit(narrow).set("config.json", keys(json!(10))).open().unwrap().summary(Math::Exact).head_size, 10);
    assert_refused(llama().edit(narrow).set("config.json", keys(Value::Null)).open(), &["q_proj", "20×48", "48×48"]);
}

#[test]
fn head_dim_survives_conversion_or_is_refused() {
    let keys = json!({"head_dim": 10, "rope_scaling": null, "rope_theta": 10_000, "rms_norm_eps": 1e-5});
    let copy = llama().set("config.json", keys);
    let original = Checkpoint::initial(copy.path("config.json").to_str().unwrap(), 1).unwrap();
    let through =
        |model: &Checkpoint, name| model.convert(&copy.path(name), &Conversion::default()).and_then(|_| open(&copy.path(name)));
    let back = through(&through(&original, "a.gguf").unwrap(), "b").unwrap();
    assert_eq!((back.summary(Math::Exact).head_size, &back.config), (10, &original.config));
    assert!(original.tensors.iter().all(|(name, tensor)| back.tensors[name].to_f32() == tensor.to_f32()));
    assert_refused(through(&original, "a.bin"), &["`head_dim` of 10"]);
}

#[test]
fn a_tensor_that_does_not_belong_is_named() {
    let bias = "model.layers.1.self_attn.q_proj.bias";
    assert_refused(llama().edit(|all| drop(all.insert(bias.into(), zeros(&[48])))).open(), &[bias, "no place"]);
    assert_refused(llama().set("config.json", json!({"num_hidden_layers": 1})).open(), &["model.layers.1.", "no place"]);
    assert_refused(llama().set("config.json", json!({"num_hidden_layers": 3})).open(), &["model.layers.2.", "missing"]);
    assert_refused(llama().edit(|all| all.get_mut(HEAD).unwrap().0 = Dtype::I32).open(), &[HEAD, "I32"]);
    assert_refused(llama().edit(|all| drop(all.insert(HEAD.into(), zeros(&[1, 131, 48])))).open(), &[HEAD, "1×131×48"]);
}

#[test]
fn shards_are_read_through_their_index() {
    let (first, second): (Stored, Stored) = llama().stored().into_iter().partition(|(name, _)| name.contains("mlp"));
    let places = first.keys().map(|name| (name, "a.safetensors")).chain(second.keys().map(|name| (name, "b.safetensors")));
    let index = json!({"weight_map": BTreeMap::from_iter(places)}).to_string();
    let copy = llama().remove("model.safetensors").store("a.safetensors", &first).store("b.safetensors", &second);
    let copy = copy.write(INDEX, &index);
    copy.assert_is("hf-llama3");
    let copy = copy.remove("b.safetensors");
    assert_refused(copy.open(), &["cannot read", "b.safetensors"]);
    let copy = copy.write(INDEX, index.replace("a.safetensors", "../a.safetensors"));
    assert_refused(copy.open(), &["../a.safetensors", "not in its folder"]);
}

#[test]
fn a_file_of_the_folder_stands_for_it() {
    for name in ["model.safetensors", "config.json"] {
        assert_eq!(open(&fixture("hf-gpt2").join(name)).unwrap().config.vocab, 203);
    }
}

#[test]
fn settings_may_have_a_byte_order_mark_and_crlf() {
    let text = fs::read_to_string(fixture("hf-llama3/config.json")).unwrap();
    llama().write("config.json", format!("\u{feff}{}", text.replace('\n', "\r\n"))).assert_is("hf-llama3");
}

#[test]
fn bad_files_are_named_with_the_cause() {
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 548105171\n";
    let weights = fs::read(fixture("hf-gpt2/model.safetensors")).unwrap();
    let in_folder: [(&[u8], _); 5] = [
        (pointer, "Git LFS"),
        (b"", "empty"),
        (&weights[..100], "truncated"),
        (&weights[..weights.len() - 1], "truncated"),
        (b"<!DOCTYPE html>", "not a safetensors file"),
    ];
    for (bytes, cause) in in_folder {
        assert_refused(gpt2().write("model.safetensors", bytes).open(), &["model.safetensors", cause]);
    }
    let v0 = fs::read(fixture("llama2c-v0/model.bin")).unwrap();
    let alone: [(&[u8], _); 6] = [
        (pointer, "Git LFS"),
        (&v0[..v0.len() - 4], "truncated"),
        (&v0[..10], "not a model file"),
        (b"Some text that is long enough for a header", "not a model file"),
        (b"GGUF\x03\0\0\0", "GGUF"),
        (b"PK\x03\x04", "PyTorch"),
    ];
    for (bytes, cause) in alone {
        assert_refused(open(&gpt2().write("other.bin", bytes).path("other.bin")), &["other.bin", cause]);
    }
    assert_refused(gpt2().remove("config.json").open(), &["has no config.json"]);
    assert_refused(gpt2().remove("model.safetensors").open(), &["neither model.safetensors"]);
    assert_refused(gpt2().write("config.json", "{\n\"a\": 1,\n}").open(), &["config.json", "line 3"]);
}

#[test]
fn a_missing_path_is_not_taken_for_a_hub_id() {
    for name in ["src/missing", "./missing", "/missing/model", "gpt2", "a/b/c"] {
        assert_refused(Checkpoint::open(name), &[name, "no such file"]);
    }
}

#[test]
fn generation_settings_lie_over_the_defaults() {
    let read = |keys| llama().set("generation_config.json", keys).open().map(|checkpoint| checkpoint.generation);
    let plain = Generation { end_tokens: vec![2], start_token: Some(1), ..Generation::default() };
    assert_eq!(read(json!({"num_beams": 1, "suppress_tokens": [], "min_length": 0, "max_length": 20})).unwrap(), plain);
    assert_eq!(llama().remove("generation_config.json").open().unwrap().generation, plain);
    assert_eq!(read(json!({"eos_token_id": [7, 9]})).unwrap().end_tokens, [7, 9]);
    assert_eq!(read(json!({"do_sample": false, "temperature": 0.6})).unwrap().sampling.temperature, 0.0);
    let keys = json!({"do_sample": true, "temperature": 0.6, "top_k": 20, "min_p": 0.1, "repetition_penalty": 1.1});
    assert_eq!(
        read(keys).unwrap().sampling,
        Sampling { temperature: 0.6, top_k: 20, top_p: 1.0, min_p: 0.1, repeat_penalty: 1.1 }
    );
    for (key, value) in
        [("num_beams", json!(4)), ("bad_words_ids", json!([[3]])), ("top_p", json!(2)), ("eos_token_id", json!("x"))]
    {
        assert_refused(read(json!({key: value})), &["generation_config.json", key]);
    }
}

/// The values are those that `generate` uses in `transformers`.
#[test]
fn sampling_is_filled_in_as_in_transformers() {
    let sampling = |copy: Copy| copy.open().unwrap().generation.sampling;
    let keys = json!({"do_sample": true, "temperature": 0.6});
    let expected = Sampling { temperature: 0.6, top_k: 50, top_p: 1.0, min_p: 0.0, repeat_penalty: 1.0 };
    assert_eq!(sampling(llama().set("generation_config.json", keys.clone())), expected);
    assert_eq!(sampling(llama().set("config.json", keys.clone()).remove("generation_config.json")), expected);
    assert_eq!(sampling(llama().set("config.json", keys)), Sampling::default());
}

#[test]
fn penalties_and_stop_strings_are_read_and_survive_conversion() {
    let keys = json!({"presence_penalty": 1.5, "frequency_penalty": -0.25, "stop_strings": "\n\n", "suppress_tokens": [7, 3]});
    let copy = llama().set("generation_config.json", keys);
    let mut model = copy.open().unwrap();
    for name in ["a.gguf", "b"] {
        model.convert(&copy.path(name), &Conversion::default()).unwrap();
        model = open(&copy.path(name)).unwrap();
        let Generation { presence_penalty, frequency_penalty, stop, suppress_tokens, .. } = &model.generation;
        assert_eq!(suppress_tokens, &[7, 3]);
        assert_eq!((*presence_penalty, *frequency_penalty, &stop[..]), (1.5, -0.25, &["\n\n".to_owned()][..]));
    }
}

#[test]
fn llama2c_stops_at_bos_and_finds_the_tokenizer_beside_it() {
    let copy = Copy::of("llama2c-v0");
    let checkpoint = open(&copy.path("model.bin")).unwrap();
    assert_eq!((checkpoint.generation.end_tokens, checkpoint.tokenizer), (vec![1, 2], None));
    let copy = copy.write("tokenizer.bin", "");
    assert_eq!(open(&copy.path("model.bin")).unwrap().tokenizer, Some(TokenizerSource::File(copy.path("tokenizer.bin"))));
}

#[test]
#[cfg_attr(windows, ignore = "NTFS would write out the 4 GiB of zeros")]
fn tensors_past_4_gib_are_read() {
    // The embedding alone is 4 GiB. The last norm follows 2 norms and 7 matrices.
    let (width, vocab) = (128, 1 << 23);
    let last_norm = 28 + 4 * (vocab * width + 2 * width + 7 * width * width);
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytemuck::cast_slice(&[width, width, 1, 1, 1, vocab, 1].map(|size: u64| size as i32))).unwrap();
    file.seek(SeekFrom::Start(last_norm - 4 * (2 * width + 7 * width * width) - 4)).unwrap();
    file.write_all(&3f32.to_le_bytes()).unwrap();
    file.seek(SeekFrom::Start(last_norm)).unwrap();
    file.write_all(&5f32.to_le_bytes()).unwrap();
    file.as_file().set_len(last_norm + 8 * width).unwrap();
    let tensors = open(file.path()).unwrap().tensors;
    assert_eq!(tensors["model.embed_tokens.weight"].slice((1 << 23) - 1..1 << 23).to_f32()[127], 3.0);
    assert_eq!(tensors["model.norm.weight"].to_f32()[0], 5.0);
}

#[test]
fn shapes_have_the_published_counts_of_weights() {
    let published = [
        ("gpt2-124m", 124_439_808, DType::F32),
        ("gpt2-355m", 354_823_168, DType::F32),
        ("gpt2-774m", 774_030_080, DType::F32),
        ("gpt2-1558m", 1_557_611_200, DType::F32),
        ("smollm2-135m", 134_515_008, DType::Bf16),
        ("llama3.2-1b", 1_235_814_400, DType::Bf16),
        ("llama2-7b", 6_738_415_616, DType::F16),
        ("openelm-270m", 271_527_168, DType::F32),
        ("qwen2.5-0.5b", 494_032_768, DType::Bf16),
        ("qwen3-0.6b", 596_049_920, DType::Bf16),
        ("stories260K", 260_032, DType::F32),
        ("stories15M", 15_191_712, DType::F32),
        ("stories42M", 41_689_600, DType::F32),
        ("stories110M", 109_529_856, DType::F32),
        ("gemma3-1b", 999_885_952, DType::Bf16),
        // `transformers` leaves each layer's scalar out of its count.
        ("gemma4-e2b", 4_628_569_344 + 35, DType::Bf16),
        ("gpt-oss-20b", 20_914_757_184, DType::Bf16),
        ("lfm2-350m", 354_483_968, DType::Bf16),
        ("lfm3-1.7b", 1_728_801_536, DType::Bf16),
        ("ministral3-3b", 3_429_006_336, DType::Bf16),
        ("phi4-mini", 3_836_021_760, DType::Bf16),
        ("qwen3-30b-a3b", 30_532_122_624, DType::Bf16),
        ("qwen3.5-0.8b", 752_393_024, DType::Bf16),
        ("qwen3.5-35b-a3b", 34_660_610_688, DType::Bf16),
    ];
    for (name, count, dtype) in published {
        let tensors = open(format!("shape:{name}").as_ref()).unwrap().tensors;
        assert_eq!(tensors.values().map(|tensor| tensor.rows() * tensor.cols()).sum::<usize>(), count, "{name}");
        let is_packed = |tensor: &str| name == "gpt-oss-20b" && tensor.contains(".experts.") && tensor.ends_with("_proj");
        assert!(
            tensors.iter().all(|(name, tensor)| tensor.dtype() == if is_packed(name) { DType::Mxfp4 } else { dtype }),
            "{name}"
        );
    }
    assert_refused(Checkpoint::open("shape:gpt5"), &["gpt5", "gpt2-124m"]);
}

#[test]
fn a_shapes_experts_differ_and_keep_the_variance_of_their_input() {
    for (name, ffn) in [("shape:gpt-oss-20b", 2880), ("shape:qwen3-30b-a3b", 768)] {
        let up = &Checkpoint::open(name).unwrap().tensors["model.layers.1.mlp.experts.up_proj"];
        let [first, second] = [0, ffn].map(|row| up.slice(row..row + 1).to_f32());
        let gain: f32 = first.iter().map(|weight| weight * weight).sum();
        assert!(first != second && (0.45..2.2).contains(&gain), "{name}: {gain}");
    }
}

#[test]
fn a_failed_write_leaves_the_old_file_and_nothing_else() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("out");
    file::write_atomically(&path, |out| Ok(out.write_all(b"old")?)).unwrap();
    let full = |out: &mut dyn Write| out.write_all(&[0; 100_000]).and(Err(std::io::ErrorKind::StorageFull.into()));
    assert_refused(file::write_atomically(&path, |out| Ok(full(out)?)), &["cannot write", "out", "storage"]);
    assert_eq!(fs::read(&path).unwrap(), b"old");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_damaged_header_gives_a_model_or_an_error_that_names_it(
        (name, file, header) in prop::sample::select(&[
            ("hf-gpt2", "model.safetensors", 2500usize),
            ("hf-llama3", "config.json", 800),
            ("hf-openelm", "config.json", 780),
            ("hf-gemma4", "config.json", 1860),
            ("llama2c-v0-unshared", "model.bin", 28),
        ][..]),
        changes in prop::collection::vec((any::<usize>(), prop_oneof![any::<u8>(), b'0'..=b'9']), 1..4),
        cut: bool,
    ) {
        let mut bytes = fs::read(fixture(name).join(file)).unwrap();
        changes.iter().for_each(|&(at, byte)| bytes[at % header] = byte);
        if cut {
            bytes.truncate(changes[0].0 % (bytes.len() - 2));
        }
        let copy = Copy::of(name).write(file, bytes);
        match open(&copy.path(file)) {
            Ok(_) => prop_assert!(!cut),
            Err(error) => prop_assert!(error.to_string().contains(copy.0.path().to_str().unwrap()), "{error:#}"),
        }
    }
}
