//! Products of many rows: three bodies, each in the forms that it can take.

use super::{
    KernelSelector, Launch, Per,
    operand::Operand,
    parts::row_threads,
    prepare::{Format, PreparedRows},
    tile::{CoopLayout, Tile, partial_bytes},
};
use crate::{
    gpu::{Variant, adapter::MatrixUnits, buffer::Buffer, matrix::CHUNK, shader::part},
    graph::Value,
    tensor::DType,
};

#[derive(Clone, Copy)]
pub enum Form<'a> {
    /// `left · Wᵀ`, where a row of W is `chunks` long.
    Forward { dtype: DType, chunks: usize },
    /// `left · W`
    InputGrad { dtype: DType },
    /// `leftᵀ · x`, and with `bias` the sum of the rows of `left`.
    WeightGrad { x: &'a Operand, bias: bool },
}

/// What multiplies a tile.
#[derive(Clone, Copy)]
pub enum Body {
    Floats,
    /// A row of the weights is `chunks` long.
    Int8 {
        chunks: usize,
    },
    Units(MatrixUnits),
}

impl Form<'_> {
    pub fn attach(self, launch: Launch) -> Launch {
        match self {
            Self::Forward { .. } => launch.with(part!("matmul/form_forward")),
            Self::InputGrad { .. } => launch.with(part!("matmul/form_input_grad")).with(part!("output/direct")),
            Self::WeightGrad { .. } => launch.with(part!("matmul/form_weight_grad")).with(part!("output/gradient")),
        }
        .set("BIAS_GRAD", matches!(self, Self::WeightGrad { bias: true, .. }))
    }

    /// For each operand, whether the sum runs over its rows.
    fn transposed(self) -> [bool; 2] {
        [matches!(self, Self::WeightGrad { .. }), !matches!(self, Self::Forward { .. })]
    }

    /// Gives `launch` `times` workgroups for every `per` rows of a result that has at most `rows`.
    fn cover(self, launch: Launch, rows: usize, per: usize, times: usize) -> Launch {
        match self {
            Self::WeightGrad { .. } => launch.fixed_groups(rows.div_ceil(per) * times),
            _ => launch.groups(per, times),
        }
    }
}

impl KernelSelector {
    /// Completes `launch`, whose result is at most `shape`, with the launches that prepare its operands and merge its sums.
    pub(super) fn tiled(&self, launch: Launch, left: &Operand, form: Form, shape: [usize; 2]) -> Vec<Launch> {
        let body = self.body(form, shape[0]);
        let units = if let Body::Units(units) = body { Some(units) } else { None };
        let tile = Tile::choose(&self.target, shape, if form.transposed()[0] { left.rows } else { left.width }, units);

        let launch = tile.attach(form.attach(launch).with(part!("matmul/rows_dense")), shape[1]);
        let (launch, merge) = match tile.splits {
            1 => (launch.with(part!("matmul/sum_whole")), None),
            splits => self.split(launch, left.owner, form, shape, splits),
        };
        let launch = form.cover(launch, shape[0], tile.rows, shape[1].div_ceil(tile.cols) * tile.splits);
        self.with_body(launch, left, form, body, tile).into_iter().chain(merge).collect()
    }

    /// The body for a result of `rows`.
    pub(super) fn body(&self, form: Form, rows: usize) -> Body {
        let units = self.target.product_units();
        // Training keeps to the bodies that have all three forms.
        let prefers_int8 =
            self.training.is_none() && self.uses(Variant::Dot4Tiled) && (units.is_none() || rows <= self.target.tiling.int8_rows);
        match form {
            Form::Forward { dtype, chunks } if prefers_int8 && dtype.quant().is_some() => Body::Int8 { chunks },
            _ => units.map_or(Body::Floats, Body::Units),
        }
    }

    /// The launches that prepare the operands, and then `launch` with its body.
    pub(super) fn with_body(&self, launch: Launch, left: &Operand, form: Form, body: Body, tile: Tile) -> Vec<Launch> {
        let (prepared, launch) = match body {
            Body::Floats => on_floats(launch, left, form),
            Body::Int8 { chunks } => on_int8(launch, left, chunks),
            Body::Units(units) => self.on_matrix_units(launch, left, form, units, tile),
        };
        prepared.iter().filter_map(|rows| self.prepare(rows)).chain([launch]).collect()
    }

    /// Parts a product from its epilogue, which goes to the launch that merges the partial sums.
    fn split(&self, launch: Launch, owner: Value, form: Form, shape: [usize; 2], splits: usize) -> (Launch, Option<Launch>) {
        // Partial sums last only until the next dispatch, so products of like size take turns in one buffer.
        let bytes = (splits * partial_bytes(shape)).next_power_of_two() as u64;
        let launch = launch.bind("partials", Buffer::Temporary { owner, role: "partials".into(), bytes });
        let merge = self
            .with_reduce(launch.clone().without("weights/"), row_threads(shape[1]))
            .with(part!("matmul/merge"))
            .with(part!("input/unprepared"))
            .called("merge")
            .costless();
        let merge = match form {
            Form::WeightGrad { .. } => merge.moves(Per::Dispatch, (splits + 2) * partial_bytes(shape)),
            _ => merge.moves(Per::Count, (splits + 1) * 4 * shape[1]),
        };
        (launch.without("output/").with(part!("matmul/sum_split")), Some(form.cover(merge, shape[0], 1, 1)))
    }

    fn on_matrix_units(
        &self,
        launch: Launch,
        left: &Operand,
        form: Form,
        units: MatrixUnits,
        tile: Tile,
    ) -> (Vec<PreparedRows>, Launch) {
        let halves = |rows: &Operand| PreparedRows { rows: rows.clone(), format: Format::F16 };
        let CoopLayout { down, across, depth, band } =
            CoopLayout::new(tile, units, form.transposed(), self.target.workgroup_bytes);
        let left = halves(left);
        let launch = with_matrix_units(left.attach(launch), units)
            .with(part!("matmul/coop"))
            .set("THREADS", down * across * units.lanes)
            .set("DOWN", down)
            .set("ACROSS", across)
            .set("DEPTH", depth)
            .set("BAND", band);
        match form {
            Form::Forward { dtype, .. } | Form::InputGrad { dtype } => {
                let launch = launch.set("X_SCALE_AT", 0).bind("x_scales", left.buffer()).with(match dtype {
                    DType::F16 => part!("weights/half_to_f16"),
                    DType::F32 | DType::Bf16 | DType::Fp8 => part!("weights/float_to_f16"),
                    _ => part!("weights/blocks_to_f16"),
                });
                (vec![left], launch)
            }
            Form::WeightGrad { x, .. } => {
                let right = halves(x);
                let launch = with_x_as_right(launch, right.buffer(), right.pitch(), right.row_bytes())
                    .with(part!("weights/half"))
                    .with(part!("weights/half_to_f16"))
                    .set("BRAIN_FLOAT", false)
                    .set("X_SCALE_AT", 2 * right.chunks())
                    .bind("x_scales", right.buffer());
                (vec![left, right], launch)
            }
        }
    }
}

fn on_floats(launch: Launch, left: &Operand, form: Form) -> (Vec<PreparedRows>, Launch) {
    let mut prepared = Vec::new();
    let mut plain = |rows: &Operand| {
        if rows.is_plain() {
            return rows.clone();
        }
        let floats = PreparedRows { rows: rows.clone(), format: Format::F32 };
        prepared.push(floats.clone());
        rows.stored_in(floats.buffer(), rows.width)
    };
    let mut launch = plain(left).attach(launch.called("tiled").with(part!("matmul/tiled")), 1);
    if let Form::WeightGrad { x, .. } = form {
        launch = with_x_as_right(launch, plain(x).reads[0].0.clone(), x.width.div_ceil(CHUNK), 4 * x.width)
            .with(part!("weights/activations"))
            .set("X_WIDTH", x.width);
    }
    (prepared, launch)
}

fn on_int8(launch: Launch, left: &Operand, chunks: usize) -> (Vec<PreparedRows>, Launch) {
    let left = PreparedRows { rows: left.clone(), format: Format::Int8 { chunks } };
    let launch = left.attach(launch).called("tiled dot4").with(part!("matmul/tiled_int8"));
    (vec![left], launch)
}

/// Has the body read rows of activations where it would read weights.
fn with_x_as_right(launch: Launch, rows: Buffer, chunks: usize, row_bytes: usize) -> Launch {
    launch.moves(Per::Count, row_bytes).set("OFFSET", false).set("X_CHUNKS", chunks).bind("weights", rows)
}

/// The types of the matrix units, and how their operands lie in workgroup memory.
pub fn with_matrix_units(launch: Launch, units: MatrixUnits) -> Launch {
    launch.called("coop").with(units.types()).with(if units.scalar_pointers {
        part!("matmul/coop_scalars")
    } else {
        part!("matmul/coop_quads")
    })
}
