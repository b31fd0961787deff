//! The formats that are one file, and `gpt_weights/`.

use super::*;
use crate::{
    format::{gguf::Writer, int8},
    model::storage::{gguf, legacy::llama2c},
    tensor::Tensor,
};

fn bytes_of(case: &str, name: &str) -> Vec<u8> {
    fs::read(fixture(case).join(name)).unwrap()
}

fn open_bytes(bytes: &[u8]) -> Result<Checkpoint> {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("odd.file"), bytes).unwrap();
    open(&folder.path().join("odd.file"))
}

fn patched(mut bytes: Vec<u8>, at: usize, patch: &[u8]) -> Vec<u8> {
    bytes[at..][..patch.len()].copy_from_slice(patch);
    bytes
}

/// The Q8_0 fixture, changed `skip` bytes after the start of `text`.
fn gguf_patched(text: &str, skip: usize, patch: &[u8]) -> Vec<u8> {
    let bytes = bytes_of("gguf-q8_0", "model.gguf");
    let at = bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap();
    patched(bytes, at + skip, patch)
}

/// A llama of one layer, with more keys and tensors.
fn gguf_with(more: impl FnOnce(&mut Writer)) -> Result<Checkpoint> {
    let mut writer = Writer::default();
    writer.key("general.architecture", "llama");
    for (key, size) in [("embedding_length", 8), ("block_count", 1), ("context_length", 9), ("feed_forward_length", 8)] {
        writer.key::<u32>(&format!("llama.{key}"), size);
    }
    writer.key("llama.attention.head_count", 2u64);
    writer.key("llama.attention.layer_norm_rms_epsilon", 1e-5f32);
    let matrices =
        ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"].map(|kind| (format!("blk.0.{kind}"), 8));
    let others = [("token_embd", 5), ("output_norm", 1), ("blk.0.attn_norm", 1), ("blk.0.ffn_norm", 1)];
    for (name, rows) in matrices.into_iter().chain(others.map(|(name, rows)| (name.into(), rows))) {
        writer.tensor(format!("{name}.weight"), &Tensor::constant(rows, 8, 1.0), rows == 1);
    }
    more(&mut writer);
    let mut bytes = Vec::new();
    writer.finish(&mut bytes)?;
    open_bytes(&bytes)
}

#[test]
fn what_we_lack_in_a_gguf_file_is_refused_by_name() {
    assert_eq!(gguf_with(|writer| writer.key("llama.rope.scaling.type", "none")).unwrap().summary(Math::Exact).kv_heads, [2]);
    assert_refused(gguf_with(|writer| writer.key("llama.rope.scaling.type", "odd")), &["rope.scaling.type", "odd"]);
    assert_refused(gguf_with(|writer| writer.key("llama.rope.scaling.factor", -4f32)), &["rope.scaling.factor"]);
    assert_refused(gguf_with(|writer| writer.key("llama.rope.dimension_count", 2u32)), &["rope.dimension_count"]);
    assert_refused(gguf_with(|writer| writer.key("llama.rope.freq_base", f32::NAN)), &["rope.freq_base"]);
    assert_refused(gguf_with(|writer| writer.key("llama.expert_count", 8u32)), &["expert_count"]);
    assert_refused(gguf_with(|writer| writer.key("split.count", 3u32)), &["split.count", "NAME-0000"]);
    assert_refused(gguf_with(|writer| writer.key("llama.block_count", 1u32)), &["block_count", "twice"]);
    let bias = |writer: &mut Writer| writer.tensor("blk.0.attn_q.bias".into(), &Tensor::constant(1, 8, 0.0), true);
    assert_refused(gguf_with(bias), &["blk.0.attn_q.bias", "no place"]);
    assert_refused(open_bytes(&gguf_patched("llama", 0, b"mamba")), &["odd.file", "mamba"]);
    assert_refused(open_bytes(&gguf_patched("token_embd.weight", 17 + 20, &[15])), &["token_embd.weight", "Q8_K"]);
    assert_refused(open_bytes(&gguf_patched("GGUF", 4, &[0, 0, 0, 3])), &["big-endian"]);
    assert_refused(open_bytes(&gguf_patched("GGUF", 4, &[1])), &["version 1"]);
}

#[test]
fn a_gguf_tensor_at_an_impossible_offset_is_refused() {
    // After the name come the rank, two sizes and the type.
    let moved = |offset: u64| open_bytes(&gguf_patched("blk.0.attn_q.weight", 19 + 4 + 16 + 4, &offset.to_le_bytes()));
    assert_refused(moved(32), &["odd.file", "blk.0.attn_q.weight", "within the tensor before it"]);
    assert_refused(moved(1), &["odd.file", "blk.0.attn_q.weight", "no multiple of 32"]);
}

#[test]
fn a_later_part_of_a_split_file_is_known_for_one() {
    let (mut writer, mut bytes) = (Writer::default(), Vec::new());
    writer.key("split.no", 1u32);
    writer.key("split.count", 2u32);
    writer.finish(&mut bytes).unwrap();
    assert_refused(open_bytes(&bytes), &["part 2 of a split file", "NAME-0000"]);
}

#[test]
fn a_gguf_header_is_judged_without_its_weights() {
    let check = |bytes: Vec<u8>, length| gguf::check_header(&crate::tensor::Bytes::from(bytes).slice(0..length));
    assert!(!check(bytes_of("gguf-q8_0", "model.gguf"), 100).unwrap());
    assert!(check(bytes_of("gguf-q8_0", "model.gguf"), 8192).unwrap());
    assert_refused(check(gguf_patched("token_embd.weight", 17 + 20, &[15]), 8192), &["Q8_K"]);
}

#[test]
fn sampling_in_a_gguf_file_is_filled_in_as_in_llama_cpp() {
    let sampling = gguf_with(|writer| writer.key("general.sampling.temp", 0.6f32)).unwrap().generation.sampling;
    assert_eq!(sampling, Sampling { temperature: 0.6, top_k: 40, top_p: 0.95, min_p: 0.05, repeat_penalty: 1.0 });
    assert_refused(gguf_with(|writer| writer.key("general.sampling.mirostat", 2)), &["mirostat"]);
}

#[test]
fn rope_freqs_divide_and_need_not_be_llama_3s() {
    let with = |values: &[f32]| {
        gguf_with(|writer| writer.tensor("rope_freqs.weight".into(), &Tensor::from_f32(values.len(), values).unwrap(), true))
    };
    let model = with(&[4.0, 2.0]).unwrap();
    assert_eq!(Vec::from_iter(llama2c::settings(&model.config).unwrap().rotary.frequencies()), [0.25, 0.005]);
    assert_refused(model.write_huggingface(TempDir::new().unwrap().path()), &["rope_freqs"]);
    assert_refused(with(&[1.0; 3]), &["rope_freqs", "1×3"]);
    assert_refused(with(&[1.0, 0.0]), &["rope_freqs", "above 0"]);
}

#[test]
fn a_fused_tensors_parts_keep_their_own_types() {
    let mut model = open(&fixture("hf-openelm")).unwrap();
    let name = "transformer.layers.0.ffn.proj_1.weight";
    let parts = [(0..32, DType::Q8), (32..64, DType::Q4)].map(|(rows, dtype)| model.tensors[name].slice(rows).convert(dtype));
    let joined: Vec<_> = parts.iter().flat_map(Tensor::to_f32).collect();
    model.tensors.insert(name.into(), Tensor::stack(parts.into()));
    let mut bytes = Vec::new();
    gguf::write(&model, None, None::<fn(&Checkpoint) -> _>, &mut bytes).unwrap();
    let model = open_bytes(&bytes).unwrap();
    assert_eq!(model.tensors[name].to_f32(), joined);
    let graph = model::build(&model).unwrap();
    let types: Vec<_> = graph.weights().iter().filter(|weight| weight.name == name).map(|weight| weight.tensor.dtype()).collect();
    assert_eq!(types, [DType::Q8, DType::Q4]);
}

#[test]
fn llmcs_other_files_are_not_taken_for_models() {
    assert_refused(open(&fixture("hf-gpt2/tokens.bin")), &["tokens.bin", "token shard", "`Job::data`"]);
    for (magic, what) in
        [(20_240_328u32, "in `Options::tokenizer`"), (20_240_327, "debug state"), (20_240_527, "optimizer state")]
    {
        assert_refused(open_bytes(&patched(vec![0; 1024], 0, &magic.to_le_bytes())), &["odd.file", what]);
    }
}

#[test]
fn other_versions_are_refused_by_number() {
    for (case, version) in [("llmc-v3", 2), ("llmc-v3", 4), ("llama2c-v1", 3)] {
        assert_refused(open_bytes(&patched(bytes_of(case, "model.bin"), 4, &[version])), &[&format!("version {version}")]);
    }
}

#[test]
fn an_openelm_file_may_round_its_widths_with_or_without_the_ten_percent_step() {
    // With a width and a divisor of 64, 1.4 rounds down to the 64 that the file has, and the step would make it 128.
    let model = open_bytes(&patched(bytes_of("openelm-q8", "model.bin"), 8, &1.4f32.to_le_bytes())).unwrap();
    assert_eq!(model.config, open(&fixture("openelm-q8/model.bin")).unwrap().config);
    // And the step alone makes the 128 of the next layer.
    let stepped = open_bytes(&patched(bytes_of("openelm-q8", "model.bin"), 12, &1.4f32.to_le_bytes())).unwrap();
    assert_eq!(stepped.config, model.config);
}

#[test]
fn two_multipliers_are_the_ends_of_a_ramp() {
    // The shape has Apple's `[0.5, 4.0]`.
    let widths = [3, 4, 5, 6, 7, 8, 10, 11, 12, 13, 14, 15, 17, 18, 19, 20].map(|multiple| 256 * multiple);
    assert_eq!(Checkpoint::open("shape:openelm-270m").unwrap().summary(Math::Exact).ffn, widths);
}

#[test]
fn int8_rounds_halves_to_even_and_zeros_stay_zeros() {
    let weights = Tensor::from_f32(4, &[127.0, 0.5, 1.5, -2.5, 0.0, 0.0, 0.0, 0.0]).unwrap();
    let mut integers = Vec::new();
    let scales = int8::write_integers(&mut integers, &weights, 4).unwrap();
    assert_eq!(bytemuck::cast_slice::<u8, i8>(&integers), [127, 0, 2, -2, 0, 0, 0, 0]);
    assert_eq!(scales, [1f32, 0.0].map(f32::to_le_bytes).concat());
}

#[test]
fn llama2c_gets_groups_that_span_no_rows_and_its_rope_tables() {
    let spanning = open(&fixture("llama2c-v2-spanning/model.bin")).unwrap();
    let mut bytes = Vec::new();
    llama2c::write(&spanning, Some(DType::Q8), &mut bytes).unwrap();
    let (group, ffn) = (usize::from(bytes[37]), spanning.summary(Math::Exact).ffn[0]);
    assert!(ffn.is_multiple_of(group) && !ffn.is_multiple_of(2 * group), "{group} for {ffn}");

    // The tables are PyTorch's, whose sines differ in the last bit.
    for case in ["llama2c-v0", "llama2c-v0-unshared"] {
        let (original, mut bytes) = (bytes_of(case, "model.bin"), Vec::new());
        llama2c::write(&open_bytes(&original).unwrap(), None, &mut bytes).unwrap();
        let [ours, theirs] = [&bytes, &original].map(|file| bytemuck::pod_collect_to_vec::<u8, f32>(&file[28..]));
        assert_eq!((&bytes[..28], bytes.len()), (&original[..28], original.len()));
        assert!(ours.iter().zip(theirs).all(|(ours, theirs)| (ours - theirs).abs() < 1e-5), "{case}");
    }
}

#[test]
fn a_missing_or_short_file_of_gpt_weights_is_named() {
    let copy = || Copy::of("gpt_weights/gpt_weights");
    for name in
        ["h.0.ln_1.weight.bin", "h.1.attn.c_attn.weight.k.bin", "h.1.attn.c_attn.bias.v.bin", "wpe.weight.bin", "ln_f.weight.bin"]
    {
        assert_refused(copy().remove(name).open(), &[name]);
        assert_refused(copy().write(name, [0; 252]).open(), &[name]);
    }
    assert_refused(copy().write("h.3.ln_1.weight.bin", [0; 256]).open(), &["h.2."]);
    assert_refused(copy().write("h.99999999.ln_1.weight.bin", [0; 256]).open(), &["layers", "limit"]);
}

/// Each fixture with the bytes of its header that are in use.
const HEADERS: [(&str, &str, usize); 7] = [
    ("gguf-mixed", "model.gguf", 1800),
    ("gguf-kquants", "model.gguf", 1200),
    ("llama2c-v1", "model.bin", 41),
    ("llama2c-v2-spanning", "model.bin", 41),
    ("llmc-v1", "model.bin", 32),
    ("llmc-v5", "model.bin", 32),
    ("openelm-q8", "model.bin", 252),
];

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn a_damaged_file_gives_a_model_or_an_error_that_names_it(
        (case, name, header) in prop::sample::select(&HEADERS[..]),
        changes in prop::collection::vec((any::<usize>(), prop_oneof![any::<u8>(), Just(0), Just(1), Just(0xff)]), 1..4),
    ) {
        let bytes = changes.iter().fold(bytes_of(case, name), |bytes, &(at, byte)| patched(bytes, at % header, &[byte]));
        if let Err(error) = open_bytes(&bytes) {
            prop_assert!(error.to_string().contains("odd.file") && format!("{error:#}").len() < 1500, "{error:#}");
        }
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_truncated_file_is_refused((case, name, header) in prop::sample::select(&HEADERS[..]), at: usize, in_header: bool) {
        let bytes = bytes_of(case, name);
        // GGUF may pad its last tensor.
        let length = 4 + at % if in_header { header } else { bytes.len() - 36 };
        assert_refused(open_bytes(&bytes[..length]), &["odd.file", "truncated"]);
    }
}
