//! Runs the kernels for 16×16 matrices, which lavapipe lacks, by writing those matrices out in plain WGSL.
//!
//! That checks the tiles, indices and barriers that NVIDIA's and AMD's GPUs get. It says nothing about their drivers.

use super::{
    kernels::{normed_linear, steps},
    training::{assert_gradients_agree, backward, batch},
    *,
};

/// A lane keeps some quads of one row of the sums, and the values of both operands that those need.
const MATRICES: &str = "
const OWN_QUADS_OF_SUMS = 64u / EMULATED_LANES;
alias Sums = array<vec4f, OWN_QUADS_OF_SUMS>;
alias Inputs = array<f32, 16>;
alias Weights = array<Sums, 16>;
var<private> emulated_lane: u32;
fn own_row() -> u32 { return emulated_lane % 16u; }
fn own_col(quad: u32) -> u32 { return 4u * (emulated_lane / 16u * OWN_QUADS_OF_SUMS + quad); }
fn multiply_add(a: Inputs, b: Weights, c: Sums) -> Sums {
    var sums = c;
    for (var i = 0u; i < 16u * OWN_QUADS_OF_SUMS; i++) { sums[i / 16u] += a[i % 16u] * b[i % 16u][i / 16u]; }
    return sums;
}";

/// The loads and stores on the workgroup array `ARRAY`, whose elements are `PLACE` and have `BYTES` bytes.
const ACCESS: &str = "
fn ARRAY_element(at: u32, stride: u32, row_major: bool, row: u32, col: u32) -> f32 {
    // NVIDIA's matrices are NaN unless they are aligned.
    if (at | stride) * BYTES % 16u != 0u { return bitcast<f32>(0x7fc00000u | at); }
    let line = at + select(col, row, row_major) * stride;
    let within = select(row, col, row_major);
    return f32(ARRAY PLACE);
}
fn ARRAY_row(at: u32, stride: u32, row_major: bool, row: u32) -> Sums {
    var quads: Sums;
    for (var i = 0u; i < 4u * OWN_QUADS_OF_SUMS; i++) { quads[i / 4u][i % 4u] = ARRAY_element(at, stride, row_major, row, own_col(0u) + i); }
    return quads;
}
fn ARRAY_Sums(row_major: bool, at: u32, stride: u32) -> Sums { return ARRAY_row(at, stride, row_major, own_row()); }
fn ARRAY_Inputs(row_major: bool, at: u32, stride: u32) -> Inputs {
    var values: Inputs;
    for (var k = 0u; k < 16u; k++) { values[k] = ARRAY_element(at, stride, row_major, own_row(), k); }
    return values;
}
fn ARRAY_Weights(row_major: bool, at: u32, stride: u32) -> Weights {
    var rows: Weights;
    for (var k = 0u; k < 16u; k++) { rows[k] = ARRAY_row(at, stride, row_major, k); }
    return rows;
}";

const STORE: &str = "
fn ARRAY_store(sums: Sums, at: u32, stride: u32) {
    let line = at + own_row() * stride;
    for (var i = 0u; i < 4u * OWN_QUADS_OF_SUMS; i++) {
        let within = own_col(0u) + i;
        ARRAY PLACE = select(bitcast<f32>(0x7fc00000u | at), sums[i / 4u][i % 4u], (at | stride) * BYTES % 16u == 0u);
    }
}";

/// The arrays that kernels load matrices from, with the bytes of an element and whether it is a quad.
const ARRAYS: [(&str, u32, bool); 3] = [("tiles", 8, true), ("results", 4, false), ("scores", 16, true)];

/// `source` with subgroups of `lanes` threads and no cooperative matrices.
pub fn emulate_matrices(source: &str, lanes: usize) -> String {
    if !source.contains("coop_mat16x16") {
        return source.to_owned();
    }
    let mut text =
        Vec::from_iter(source.lines().filter(|line| !line.contains("coop_mat16x16") && !line.contains("wgpu_cooperative")))
            .join("\n")
            .replace("coopMultiplyAdd", "multiply_add")
            .replace(
                "    @builtin(subgroup_id) subgroup: u32,\n) {",
                ") { let subgroup = thread / EMULATED_LANES; emulated_lane = thread % EMULATED_LANES;",
            );
    text += &format!("\nconst EMULATED_LANES = {lanes}u;{MATRICES}");
    for (array, bytes, quads) in ARRAYS.into_iter().filter(|(array, ..)| source.contains(&format!("&{array}["))) {
        let place = if quads { "[line + within / 4u][within % 4u]" } else { "[line + within]" };
        let functions = ACCESS.to_owned() + if array == "tiles" { "" } else { STORE };
        text += &functions.replace("ARRAY", array).replace("PLACE", place).replace("BYTES", &format!("{bytes}u"));
    }
    while let Some(start) = text.find("coopLoad").or_else(|| text.find("coopStoreT")) {
        let (call, rest) = text[start..].split_once('&').unwrap();
        let (array, rest) = rest.split_once('[').unwrap();
        let (index, _) = rest.split_once("], ").unwrap();
        let emulated = match call.strip_prefix("coopStoreT(") {
            Some(sums) => format!("{array}_store({sums}{index}"),
            None => format!("{array}_{}({}, {index}", call.split(['<', '>']).nth(1).unwrap(), call.starts_with("coopLoadT")),
        };
        text.replace_range(start..start + call.len() + array.len() + index.len() + "&[]".len(), &emulated);
    }
    text
}

/// NVIDIA's subgroups and AMD's widest. Large tiles and splits come early.
fn setups() -> [Setup; 2] {
    let tiling = Tiling { large_tiles: 4, split_terms: 16, matvec_work: 0, ..Tiling::default() };
    [32, 64].map(|lanes| Setup { emulated: Some(lanes), tiling, ..Setup::coop() })
}

#[test]
#[ignore = "needs matrix units"]
fn products_agree_in_tiles_of_every_height() {
    for (setup, dtype) in setups().iter().zip([DType::Q8, DType::Q4]) {
        assert_agrees(setup, &normed_linear(150, 141, dtype), &steps(&[13, 29, 60, 131]));
    }
}

#[test]
#[ignore = "needs matrix units"]
fn attention_and_all_gradients_agree() {
    let mut b = Builder::default();
    let x = b.embed(VOCAB, 72, 1.0);
    let [q, k, v] = [80, 40, 40].map(|width| b.linear(x, width, DType::F32, true));
    let mixed = b.g.attention(q, k, v, Heads { query: 2, kv: 1, size: 40 });
    b.linear(mixed, VOCAB, DType::F32, false);
    for setup in setups() {
        assert_gradients_agree(&setup, &backward(&b.g), &batch(&[75, 3], 0.01));
        assert_agrees(&Setup { variants: [Variant::CoopAttention].into(), ..setup }, &b.g, &steps(&[75]));
    }
}

#[test]
#[ignore = "needs matrix units"]
fn experts_agree_in_small_and_large_tiles() {
    let [narrow, wide] = setups();
    assert_agrees(&wide, &experts::mixture(DType::Q4, experts::SIZES, true), &steps(&[29, 131]));
    assert_gradients_agree(&narrow, &backward(&experts::mixture(DType::F32, [70, 66, 3, 2], false)), &batch(&[150], 0.01));
}
