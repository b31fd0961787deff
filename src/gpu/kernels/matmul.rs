//! The forward kernels that read a weight matrix: the embedding and the linear layer.

use super::{
    KernelSelector, Launch,
    operand::Operand,
    parts::{Destination, threads_for, with_bias, with_history},
    tiled::Form,
};
use crate::{
    gpu::{
        Tiling, Variant,
        buffer::{Buffer, Weights},
        fuse::{Elementwise, Epilogue, Prologue},
        matrix::{CHUNK, JoinedLora, Matrix},
        shader::part,
    },
    graph::{Lookup, Value, Weight},
    tensor::DType,
};

/// `matvec.wgsl` keeps at most this many quads of results in workgroup memory.
const MAX_SUMS: usize = 8;

/// Attaches what takes a product's results.
pub type AttachEpilogue<'a> = &'a dyn Fn(Launch) -> Launch;

impl KernelSelector {
    pub(super) fn embed(&self, value: Value, table: Weight, by: Lookup, output: &Epilogue) -> Vec<Launch> {
        let launch = with_history(self.launch("embed", value))
            .with(part!("embed"))
            .set("BY_TOKEN", by == Lookup::Token)
            .set("BY_POSITION", by == Lookup::Position);
        let (launch, table) = (self.with_output(launch, value, output), Matrix::of(table));
        self.parts_of(&table).iter().map(|channels| self.with_weights(launch.clone(), &table, channels)).collect()
    }

    pub(super) fn project(
        &self,
        value: Value,
        input: &Prologue,
        matrix: &Matrix,
        lora: Option<&JoinedLora>,
        output: &Epilogue,
        class: usize,
    ) -> Vec<Launch> {
        let input = self.input(input);
        let linear = |output: AttachEpilogue| match lora {
            Some(lora) => self.linear_with_lora(value, &input, matrix, lora, output, class),
            None => self.linear(&input, matrix, output, class),
        };
        let Epilogue::Heads { norms: Some(norms), .. } = output else {
            return linear(&|launch| self.with_output(launch, value, output));
        };
        // No thread of a matmul sees a whole head, so the heads' norms take a launch of their own.
        let heads = self.scratch(value, "heads", matrix);
        let mut launches = linear(&|launch| heads.attach(launch));
        launches.push(self.head_norm(value, heads, *norms, output));
        launches
    }

    /// `matrix · input + bias`
    pub(super) fn linear(&self, input: &Operand, matrix: &Matrix, output: AttachEpilogue, class: usize) -> Vec<Launch> {
        let bias = if matrix.has_bias() { self.weights(Weights::Bias(matrix.clone())) } else { Buffer::Unused };
        self.matmul(input, matrix, &|launch| with_bias(output(launch), bias.clone(), 0), class)
    }

    /// As [`Self::linear`], where two thin products first make a bias for each row. A matmul can bind no more buffers.
    fn linear_with_lora(
        &self,
        value: Value,
        input: &Operand,
        matrix: &Matrix,
        JoinedLora { a, b, scale }: &JoinedLora,
        output: AttachEpilogue,
        class: usize,
    ) -> Vec<Launch> {
        let thin = Destination { finish: Elementwise::Times(*scale), ..self.scratch(value, "thin", a) };
        let thin_rows = self.operand(value).stored_in(thin.buffer.clone(), thin.width).labelled("thin");
        let biases = self.scratch(value, "biases", b);
        let biased = |launch| with_bias(output(launch), biases.buffer.clone(), biases.width);
        [
            self.linear(input, a, &|launch| thin.attach(launch), class),
            self.linear(&thin_rows, b, &|launch| biases.attach(launch), class),
            self.matmul(input, matrix, &biased, class),
        ]
        .concat()
    }

    /// Room for all of a matrix's channels, within the task that ends in `value`.
    fn scratch(&self, value: Value, role: &str, matrix: &Matrix) -> Destination {
        let channels = matrix.channels(&self.graph);
        Destination::plain(self.temporary(value, role, 4 * channels), channels)
    }

    fn matmul(&self, input: &Operand, matrix: &Matrix, output: AttachEpilogue, class: usize) -> Vec<Launch> {
        let mut launches: Vec<Launch> = Vec::new();
        for channels in self.parts_of(matrix) {
            let dtype = matrix.dtype(&self.graph, &channels);
            let launch = self.start(format!("{dtype} {}×{}", matrix.channels(&self.graph), input.width), input.count);
            let (launch, dtype) = self.with_factor(output(launch), matrix, &channels, input.width);
            let (chunks, Tiling { matvec_rows, matvec_work, .. }) = (matrix.chunks(&self.graph), self.target.tiling);
            let small = class <= 64 && class * channels.len() * input.width <= matvec_work * 1_000_000;
            if self.training.is_none() && (class <= matvec_rows || small) {
                launches.push(self.matvec(launch, input, dtype, [class, channels.len(), chunks * CHUNK]));
            } else {
                launches.extend(self.tiled(
                    launch,
                    input,
                    Form::Forward { dtype, chunks },
                    [input.rows_in(class), channels.len()],
                ));
            }
        }
        launches
    }

    /// `width` is that of the matrix, with its padding.
    fn matvec(&self, launch: Launch, input: &Operand, dtype: DType, [class, channels, width]: [usize; 3]) -> Launch {
        let (launch, batch, taken) = self.matvec_body(launch, input, dtype, [class, channels, width]);
        launch
            .with(part!("matmul/batch_dense"))
            .set("ONE_ROW", class == 1)
            .set("BATCHES", class / batch)
            .groups(class, channels.div_ceil(taken) * class / batch)
    }

    /// All of a matvec but its `batch_*.wgsl` and its grid, with the rows and the channels that a workgroup takes.
    pub(super) fn matvec_body(
        &self,
        launch: Launch,
        input: &Operand,
        dtype: DType,
        [class, channels, width]: [usize; 3],
    ) -> (Launch, usize, usize) {
        let Tiling { matvec_threads, matvec_groups, dot4_work, .. } = self.target.tiling;
        let large = class * channels * width >= dot4_work * 1_000_000;
        let dot4 = dtype.quant().is_some() && self.uses(Variant::Dot4) && large;
        let in_load = dtype.quant().map_or(8, |quant| if quant.bits == 8 { 16 } else { 32 });
        // A thread keeps `in_load` values of each row in registers, as floats or as digits of half their size.
        let batch = class.min(if in_load == 32 && !dot4 { 2 } else { 4 });
        let (threads, rounds) = if self.target.software {
            // One vector of a CPU's lanes, for which a barrier costs nothing.
            (8, MAX_SUMS / batch)
        } else {
            // More rounds spread the cost of preparing x, until too few workgroups are left or each takes too long.
            // On an H100, rows of 4,096 do best in 8 rounds with 4 bits and in 2 with 8. Rounding x for `dot4` costs so
            // much that a second round pays even with half the workgroups.
            let max_weights = if in_load == 32 { 128 << 10 } else { 24 << 10 };
            let fits = |&rounds: &usize| match channels / (4 * rounds) {
                _ if rounds * batch > MAX_SUMS => false,
                groups if dot4 && rounds == 2 => 2 * groups >= matvec_groups,
                groups => groups >= matvec_groups && 4 * rounds * width <= max_weights,
            };
            (threads_for(width / in_load, matvec_threads), [8, 4, 2].into_iter().find(fits).unwrap_or(1))
        };
        // On an H100 this gains up to a fifth, except on large matrices of 8 bits, which lose up to 12%.
        let coalesce = in_load == 32 || (in_load == 16 && !large);
        let launch = self.with_input(launch, input, threads, batch).set("COALESCE", coalesce);
        let launch = match dot4 {
            true => launch.called("matvec dot4").with(part!("matmul/product_int8")),
            false => launch.called("matvec").with(part!("matmul/product_float")),
        };
        (launch.with(part!("matmul/matvec")).with(part!("input/no_residual")).set("ROUNDS", rounds), batch, 4 * rounds)
    }
}
