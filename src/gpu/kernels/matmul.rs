//! The forward kernels that read a weight matrix: the embedding and the linear layer.

use super::{
    Chooser, Launch,
    parts::{Destination, Operand, with_bias, with_history},
    tiled::Form,
};
use crate::{
    gpu::{
        Tiling, Variant,
        buffer::{Buffer, Weights},
        fuse::{Finish, Input, Output},
        low_rank::Change,
        matrix::Matrix,
        shader::part,
    },
    graph::{Lookup, Value, Weight},
};

/// Attaches what takes a product's results.
type Epilogue<'a> = &'a dyn Fn(Launch) -> Launch;

impl Chooser {
    pub(super) fn embed(&self, value: Value, table: Weight, by: Lookup, output: &Output) -> Vec<Launch> {
        let launch = with_history(self.launch("embed", value)).with(part!("embed")).set("BY_POSITION", by == Lookup::Position);
        let (launch, table) = (self.with_output(launch, value, output), Matrix::of(table));
        self.parts_of(&table).iter().map(|channels| self.with_weights(launch.clone(), &table, channels)).collect()
    }

    pub(super) fn project(
        &self,
        value: Value,
        input: Input,
        matrix: &Matrix,
        change: Option<&Change>,
        output: &Output,
        class: usize,
    ) -> Vec<Launch> {
        let input = self.input(value, input);
        let linear = |output: Epilogue| match change {
            Some(change) => self.changed_linear(value, &input, matrix, change, output, class),
            None => self.linear(&input, matrix, output, class),
        };
        let Output::Heads { norms: Some(norms), .. } = output else {
            return linear(&|launch| self.with_output(launch, value, output));
        };
        // No thread of a matmul sees a whole head, so the heads' norms take a launch of their own.
        let heads = self.scratch(value, "heads", matrix);
        let mut launches = linear(&|launch| heads.attach(launch));
        launches.push(self.head_norm(value, heads, *norms, output));
        launches
    }

    /// `matrix · input + bias`
    pub(super) fn linear(&self, input: &Operand, matrix: &Matrix, output: Epilogue, class: usize) -> Vec<Launch> {
        let bias = if matrix.has_bias() { self.weights(Weights::Bias(matrix.clone())) } else { Buffer::Unused };
        self.matmul(input, matrix, &|launch| with_bias(output(launch), bias.clone(), 0), class)
    }

    /// As [`Self::linear`], where two thin products first make a bias for each row. A matmul can bind no more buffers.
    fn changed_linear(
        &self,
        value: Value,
        input: &Operand,
        matrix: &Matrix,
        Change { a, b, scale }: &Change,
        output: Epilogue,
        class: usize,
    ) -> Vec<Launch> {
        let thin = Destination { finish: Finish::Times(*scale), ..self.scratch(value, "thin", a) };
        let thin_rows = Operand { buffer: thin.buffer.clone(), width: thin.width, label: "thin", ..self.operand(value) };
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

    fn matmul(&self, input: &Operand, matrix: &Matrix, output: Epilogue, class: usize) -> Vec<Launch> {
        let mut launches: Vec<Launch> = Vec::new();
        for channels in self.parts_of(matrix) {
            let dtype = matrix.dtype(&self.graph, &channels);
            let launch = self.start(format!("{dtype} {}×{}", matrix.channels(&self.graph), input.width), input.count);
            let launch = self.with_factor(output(launch), matrix, &channels, input.width);
            let (integers, chunks) = (dtype.quant().is_some(), matrix.chunks(&self.graph));
            let Tiling { matvec_rows, matvec_work, .. } = self.target.tiling;
            let small = class <= 64 && class * channels.len() * input.width <= matvec_work * 1_000_000;
            if self.training.is_none() && (class <= matvec_rows || small) {
                launches.push(self.matvec(launch, input, integers, [class, channels.len(), chunks]));
                continue;
            }
            // Training keeps to the bodies that have all three orientations.
            let form = Form::Forward { int8_chunks: (integers && self.training.is_none()).then_some(chunks) };
            launches.extend(self.tiled(launch, input, form, [input.rows_in(class), channels.len()]));
        }
        launches
    }

    fn matvec(&self, launch: Launch, input: &Operand, integers: bool, [class, channels, chunks]: [usize; 3]) -> Launch {
        let (batch, Tiling { matvec_threads, matvec_groups, .. }) = (class.min(4), self.target.tiling);
        // More channels in a workgroup spread the cost of reading and norming the input.
        let (threads, quads) = match self.target.software {
            // One vector of a CPU's lanes, for which a barrier costs nothing.
            true => (8, 4.min(8 / batch)),
            // As few passes as the most threads need, and no more threads than those passes need.
            false => {
                // Four quads of floats, or of several rows, would take too many registers.
                let most = if integers && batch == 1 { 4 } else { 2 };
                let quads = [4, 2].into_iter().find(|&quads| quads <= most && channels / 4 >= quads * quads * matvec_groups);
                (chunks.div_ceil(chunks.div_ceil(matvec_threads)).next_multiple_of(32), quads.unwrap_or(1))
            }
        };
        let launch = self.with_input(launch, input, threads, batch);
        let large = class * channels * input.width >= self.target.tiling.dot4_work * 1_000_000;
        match integers && large && self.uses(Variant::Dot4) {
            true => launch.called("matvec dot4").with(part!("input/round")).with(part!("matmul/product_int8")),
            false => launch.called("matvec").with(part!("matmul/product_float")),
        }
        .with(part!("matmul/matvec"))
        .set("QUADS", quads)
        .set("BATCHES", class / batch)
        .groups(class, channels.div_ceil(4 * quads) * class / batch)
    }
}
