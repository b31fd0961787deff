//! Products of many rows: three bodies, each in the forms that it can take.

use super::{
    Chooser, Launch, Per,
    parts::{Destination, Operand, with_rows},
};
use crate::{
    gpu::{Tiling, Variant, adapter::MatrixUnits, buffer::Buffer, matrix::CHUNK, shader::part},
    graph::Value,
};

/// One thread adds up all the shares of a sum.
const MOST_SPLITS: usize = 64;

#[derive(Clone, Copy)]
pub enum Form<'a> {
    /// `left · Wᵀ`. With `int8_chunks`, W holds that many chunks of integers in a row, and `left` may be rounded too.
    Forward { int8_chunks: Option<usize> },
    /// `left · W`
    InputGrad,
    /// `leftᵀ · x`
    WeightGrad { x: &'a Operand },
}

impl Form<'_> {
    fn attach(self, launch: Launch) -> Launch {
        match self {
            Self::Forward { .. } => launch.with(part!("matmul/form_forward")),
            Self::InputGrad => launch.with(part!("matmul/form_input_grad")).with(part!("output/direct")),
            Self::WeightGrad { .. } => launch.with(part!("matmul/form_weight_grad")).with(part!("output/gradient")),
        }
    }

    /// Gives `launch` `times` workgroups for each `block` of a result of `shape`.
    fn cover(self, launch: Launch, shape: [usize; 2], block: [usize; 2], times: usize) -> Launch {
        let in_row = shape[1].div_ceil(block[1]) * times;
        match self {
            Self::WeightGrad { .. } => launch.fixed_groups(shape[0].div_ceil(block[0]) * in_row),
            _ => launch.groups(block[0], in_row),
        }
    }
}

/// Rows as f16 or int8, with their scales.
struct Narrowed {
    launch: Launch,
    values: Buffer,
    scales: Buffer,
    row_bytes: usize,
}

impl Narrowed {
    fn attach(&self, launch: Launch) -> Launch {
        launch.bind("narrow", self.values.clone()).bind("scales", self.scales.clone()).moves(Per::Count, self.row_bytes)
    }
}

impl Chooser {
    /// Completes `launch`, whose result is at most `shape`, and puts before it the launches that prepare its operands.
    /// Many tiles read each row, so a row is normed and narrowed once, ahead of them.
    pub(super) fn tiled(&self, launch: Launch, left: &Operand, form: Form, shape: [usize; 2]) -> Vec<Launch> {
        let units = self.target.matrix_units.filter(|_| self.uses(Variant::Coop));
        let on_int8 = self.uses(Variant::Dot4Tiled) && (units.is_none() || shape[0] <= self.target.tiling.int8_rows);
        let int8_chunks = if let Form::Forward { int8_chunks } = form { int8_chunks.filter(|_| on_int8) } else { None };
        // A large tile of 8×8 matrices would need more registers than a thread has.
        let may_be_large = int8_chunks.is_some() || units.is_none_or(|units| units.side == 16);
        let terms = if let Form::WeightGrad { .. } = form { left.rows } else { left.width };
        let (tile, splits) = self.cut(shape, terms, may_be_large);

        let launch = form.attach(launch).set("RESULT_QUADS", shape[1].div_ceil(4)).set("SPLITS", splits);
        let (launch, merge) =
            if splits == 1 { (launch.with(part!("matmul/sum_whole")), None) } else { split(launch, form, shape, splits) };
        let launch = form.cover(launch, shape, [tile; 2], splits).with(part!("matmul/tile")).set("TILE", tile);
        let mut launches = match (int8_chunks, units) {
            (Some(chunks), _) => self.on_int8(launch, left, chunks),
            (None, Some(units)) => self.on_matrix_units(coop(launch, units, tile), left, form),
            (None, None) => self.on_floats(launch, left, form),
        };
        launches.extend(merge);
        launches
    }

    /// The side of a tile, and how many workgroups share its sum of `terms`. Few tiles would leave most of a GPU idle.
    fn cut(&self, shape: [usize; 2], terms: usize, may_be_large: bool) -> (usize, usize) {
        let Tiling { large_tiles, small_tiles, split_terms, .. } = self.target.tiling;
        let [large, small] = [128, 64].map(|tile| shape[0].div_ceil(tile) * shape[1].div_ceil(tile));
        // The shares' buffer is up to twice their size.
        let room = (self.target.binding_limit as usize / 2 / share_bytes(shape)).min(MOST_SPLITS);
        let splits = |wanted: usize, least: usize| wanted.min(terms.checked_div(least).unwrap_or(0)).min(room).max(1);
        // A large tile has four times the results to store and to merge.
        let large_splits = splits(large_tiles.div_ceil(large), 4 * split_terms);
        if may_be_large && shape.iter().all(|&size| size > 64) && large * large_splits >= large_tiles {
            return (128, large_splits);
        }
        (64, splits(small_tiles / small, split_terms))
    }

    fn on_floats(&self, launch: Launch, left: &Operand, form: Form) -> Vec<Launch> {
        let mut launch = launch.called("tiled").with(part!("matmul/tiled"));
        if let Form::WeightGrad { x } = form {
            launch =
                stand_in(launch, x.buffer.clone(), 4 * x.width).with(part!("weights/activations")).set("STAND_IN_WIDTH", x.width);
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
        let launch = stand_in(launch, right.values, right.row_bytes)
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

fn share_bytes([rows, width]: [usize; 2]) -> usize {
    4 * rows * width.next_multiple_of(4)
}

/// Parts a product from its epilogue, which goes to the launch that merges the shares.
fn split(launch: Launch, form: Form, shape: [usize; 2], splits: usize) -> (Launch, Option<Launch>) {
    // Shares last only until the next dispatch, so all products take turns in a few buffers.
    let bytes = (splits * share_bytes(shape)).next_power_of_two() as u64;
    let launch = launch.bind("shares", Buffer::Temporary { owner: Value(0), role: "shares".into(), bytes });
    let merge = launch.clone().without("weights/").with(part!("matmul/merge")).called("merge").costless();
    let merge = match form {
        Form::WeightGrad { .. } => merge.moves(Per::Dispatch, (splits + 2) * share_bytes(shape)),
        _ => merge.moves(Per::Count, (splits + 1) * 4 * shape[1]),
    };
    (launch.without("output/").with(part!("matmul/sum_split")), Some(form.cover(merge, shape, [4, 64], 1)))
}

fn half_chunks(rows: &Operand) -> usize {
    rows.width.next_multiple_of(2 * CHUNK) / CHUNK
}

fn narrowed(launch: Launch, chunks: usize, values: Buffer, scales: Buffer) -> Narrowed {
    let rows = Narrowed { launch, values, scales, row_bytes: 2 * chunks * CHUNK };
    Narrowed { launch: rows.attach(rows.launch.clone()).set("CHUNKS", chunks).reusable(), ..rows }
}

/// Has the body read activations where it would read weights.
fn stand_in(launch: Launch, rows: Buffer, row_bytes: usize) -> Launch {
    launch
        .moves(Per::Count, row_bytes)
        .with(part!("weights/matrix"))
        .set("OFFSET", false)
        .set("STAND_IN", true)
        .bind("weights", rows)
}

/// The types of the matrix units, and how their operands lie in workgroup memory.
pub fn with_matrix_units(launch: Launch, units: MatrixUnits) -> Launch {
    launch.called("coop").with(units.types()).with(if units.scalar_pointers {
        part!("matmul/coop_scalars")
    } else {
        part!("matmul/coop_quads")
    })
}

fn coop(launch: Launch, units: MatrixUnits, tile: usize) -> Launch {
    let (down, across, depth) = if tile == 128 { (2, 4, 2) } else { (2, 2, 4) };
    with_matrix_units(launch, units)
        .with(part!("matmul/coop"))
        .set("THREADS", down * across * units.lanes)
        .set("DOWN", down)
        .set("ACROSS", across)
        .set("DEPTH", depth)
}
