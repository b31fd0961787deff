//! Products of many rows: three bodies, each in the forms that it can take.

use super::{
    Chooser, Launch,
    parts::{Destination, Operand, with_rows},
};
use crate::gpu::{Variant, adapter::MatrixUnits, buffer::Buffer, matrix::CHUNK, shader::part};

/// Tiles are large only while that leaves this many, about what a large GPU runs at once.
const ENOUGH_TILES: usize = 128;

#[derive(Clone, Copy)]
pub enum Form<'a> {
    /// `left · Wᵀ`. With `int8_chunks`, W holds that many chunks of integers in a row, and `left` may be rounded too.
    Forward { int8_chunks: Option<usize> },
    /// `left · W`
    InputGrad,
    /// `leftᵀ · x`
    WeightGrad { x: &'a Operand },
}

/// Rows as f16 or int8, with their scales.
struct Narrowed {
    launch: Launch,
    values: Buffer,
    scales: Buffer,
}

impl Narrowed {
    fn attach(&self, launch: Launch) -> Launch {
        launch.bind("narrow", self.values.clone()).bind("scales", self.scales.clone())
    }
}

impl Chooser {
    /// Completes `launch`, whose result is `shape`, and puts before it the launches that prepare its operands.
    /// Many tiles read each row, so a row is normed and narrowed once, ahead of them.
    pub(super) fn tiled(&self, launch: Launch, left: &Operand, form: Form, shape: [usize; 2]) -> Vec<Launch> {
        let units = self.target.matrix_units.filter(|_| self.uses(Variant::Coop));
        let int8_chunks =
            if let Form::Forward { int8_chunks } = form { int8_chunks.filter(|_| self.uses(Variant::Dot4Tiled)) } else { None };
        // A large tile of 8×8 matrices would need more registers than a thread has.
        let may_be_large = int8_chunks.is_some() || units.is_none_or(|units| units.side == 16);
        let tile = if may_be_large && shape[0].div_ceil(128) * shape[1].div_ceil(128) >= ENOUGH_TILES { 128 } else { 64 };
        let [down, across] = shape.map(|size| size.div_ceil(tile));
        let launch = match form {
            Form::Forward { .. } => launch.with(part!("matmul/form_forward")).groups(tile, across),
            Form::InputGrad => launch.with(part!("matmul/form_input_grad")).groups(tile, across),
            Form::WeightGrad { .. } => launch.with(part!("matmul/form_weight_grad")).fixed_groups(down * across),
        };
        let launch = launch.with(part!("matmul/tile")).set("TILE", tile);
        match (int8_chunks, units) {
            (Some(chunks), _) => self.on_int8(launch, left, chunks),
            (None, Some(units)) => self.on_matrix_units(coop(launch, units, tile), left, form),
            (None, None) => self.on_floats(launch, left, form),
        }
    }

    fn on_floats(&self, launch: Launch, left: &Operand, form: Form) -> Vec<Launch> {
        let mut launch = launch.called("tiled").with(part!("matmul/tiled"));
        if let Form::WeightGrad { x } = form {
            launch = stand_in(launch, x.buffer.clone()).with(part!("weights/activations")).set("STAND_IN_WIDTH", x.width);
        }
        if left.norm.is_none() {
            return vec![with_rows(launch, left)];
        }
        let buffer = left.derived("normed", 4 * left.width.next_multiple_of(4));
        let norm =
            Destination::plain(buffer.clone(), left.width).attach(self.over_rows("norm", left)).with(part!("unfused/rows"));
        vec![norm.reusable(), with_rows(launch, &Operand { buffer, select: false, ..left.clone() })]
    }

    fn on_int8(&self, launch: Launch, left: &Operand, chunks: usize) -> Vec<Launch> {
        let rounding = self.over_rows("narrow int8", left).with(part!("input/round")).with(part!("input/narrow_int8"));
        let left = narrowed(rounding, chunks, left.derived("int8", 2 * chunks * CHUNK), left.derived("int8 scales", 4 * chunks));
        vec![
            left.launch.clone(),
            left.attach(launch).called("tiled dot4").with(part!("input/round")).with(part!("matmul/tiled_int8")),
        ]
    }

    fn on_matrix_units(&self, launch: Launch, left: &Operand, form: Form) -> Vec<Launch> {
        let halves = self.halves(left);
        let launch = halves.attach(launch).set("NARROW_CHUNKS", half_chunks(left));
        let Form::WeightGrad { x } = form else { return vec![halves.launch, launch] };

        let (right, factors) = (self.halves(x), left.derived("factors", 8));
        let balance = self
            .with_reduce(self.start("balance", left.count), 256)
            .with(part!("backward/balance"))
            .bind("left_scales", halves.scales)
            .bind("right_scales", right.scales)
            .bind("factors", factors.clone())
            .fixed_groups(1);
        let launch = stand_in(launch, right.values)
            .with(part!("weights/narrowed"))
            .bind("factors", factors.clone())
            .bind("scales", factors);
        vec![halves.launch, right.launch, balance, launch]
    }

    fn halves(&self, rows: &Operand) -> Narrowed {
        let (launch, chunks) = (self.over_rows("narrow f16", rows).with(part!("input/narrow_f16")), half_chunks(rows));
        narrowed(launch, chunks, rows.derived("f16", 2 * chunks * CHUNK), rows.derived("f16 scales", 4))
    }
}

fn half_chunks(rows: &Operand) -> usize {
    rows.width.next_multiple_of(2 * CHUNK) / CHUNK
}

fn narrowed(launch: Launch, chunks: usize, values: Buffer, scales: Buffer) -> Narrowed {
    let launch = launch.set("CHUNKS", chunks).bind("narrow", values.clone()).bind("scales", scales.clone()).reusable();
    Narrowed { launch, values, scales }
}

/// Has the body read activations where it would read weights.
fn stand_in(launch: Launch, rows: Buffer) -> Launch {
    launch.with(part!("weights/matrix")).set("OFFSET", false).set("STAND_IN", true).bind("weights", rows)
}

fn coop(launch: Launch, units: MatrixUnits, tile: usize) -> Launch {
    let (down, across, depth) = if tile == 128 { (2, 4, 2) } else { (2, 2, 4) };
    launch
        .called("coop")
        .with(if units.side == 16 { part!("matmul/coop_16") } else { part!("matmul/coop_8") })
        .with(if units.scalar_pointers { part!("matmul/coop_scalars") } else { part!("matmul/coop_quads") })
        .with(part!("matmul/coop"))
        .set("THREADS", down * across * units.lanes)
        .set("DOWN", down)
        .set("ACROSS", across)
        .set("DEPTH", depth)
}
