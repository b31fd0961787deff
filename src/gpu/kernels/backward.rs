//! The kernels of the loss and of the gradients. Attention's are beside its forward ones.

use super::{
    KernelSelector, Launch, Per, Phase, Training, class_of,
    operand::Operand,
    parts::{Destination, row_threads},
    prepare::{Format, PreparedRows},
    tiled::Form,
};
use crate::{
    gpu::{
        buffer::{Buffer, Weights},
        fuse::Elementwise,
        matrix::Matrix,
        shader::part,
        table::Count,
    },
    graph::{Activation, Lookup, Norm, State, Term, Value, Weight},
};
use std::ops::Range;

impl KernelSelector {
    pub fn training(&self) -> &Training {
        self.training.as_ref().expect("only a learner has backward ops")
    }

    /// For each slice of rows: its logits, their loss and gradient in place, and both products with that gradient.
    pub(super) fn cross_entropy(&self, value: Value, x: Value, head: Weight, soft_cap: Option<f32>) -> Vec<Launch> {
        let (layout, vocab, width) = (self.training().layout, self.graph[head].rows(), self.graph[x].width);
        let (class, matrix) = (class_of(layout.slice_rows), Matrix::of(head));
        let mut launches = Vec::new();
        for index in 0..layout.slices() {
            let rows = layout.slice(index, layout.rows);
            let slice =
                |buffer: Buffer, floats: usize| buffer.view((4 * floats * rows.start) as u64..(4 * floats * rows.end) as u64);
            let [x, dx] = [x, value].map(|value| slice(self.result(value), width.next_multiple_of(4)));
            let x = Operand::plain(x, width, Count::Slice(index), layout.slice_rows, value).labelled("slice");
            let logits = Destination::plain(x.derived("logits", 4 * vocab.next_multiple_of(4)), vocab);
            launches.extend(self.linear(&x, &matrix, &|launch| logits.attach(launch), class));

            let (loss, dy) = self.loss(x.stored_in(logits.buffer, vocab).labelled("logits"), slice(self.losses(), 1));
            launches.push(loss.set("SOFT_CAP", soft_cap.map_or(Activation::Identity, Activation::SoftCap)));
            let mut backward = self.input_grad(&[(dy.clone(), &matrix)], Destination::plain(dx, width), class);
            if self.graph.trained().contains(&head) {
                backward.extend(self.weight_grad(&dy, &x, &matrix));
            }
            launches.extend(backward.into_iter().map(|launch| Launch { phase: Phase::Backward, ..launch }));
        }
        launches
    }

    /// The launch that finds the losses, and the gradient that it stores for the logits.
    fn loss(&self, logits: Operand, losses: Buffer) -> (Launch, Operand) {
        let launch = self
            .with_reduce(self.start("loss", logits.count), 256)
            .with(part!("backward/loss"))
            .set("VOCAB", logits.width)
            .moves(Per::Count, 4 * logits.width)
            .bind("logits", logits.reads[0].0.clone())
            .bind("losses", losses);
        if self.target.product_units().is_none() {
            return (launch.with(part!("backward/loss_f32")).moves(Per::Count, 4 * logits.width), logits);
        }
        let halves = PreparedRows { rows: Operand { reads: Vec::new(), ..logits }, format: Format::F16 };
        (halves.attach(launch).with(part!("backward/loss_f16")), halves.rows)
    }

    /// Each row's weighted loss.
    pub fn losses(&self) -> Buffer {
        Buffer::Lasting { role: "losses", index: 0, bytes: 4 * self.rows as u64 }
    }

    /// `dx = Σ dy · matrix`
    pub(super) fn input_grad(&self, terms: &[(Operand, &Matrix)], mut dx: Destination, class: usize) -> Vec<Launch> {
        let mut launches = Vec::new();
        for (dy, matrix) in terms {
            for channels in self.parts_of(matrix) {
                let name = format!("dx {} {}×{}", matrix.dtype(&self.graph, &channels), dy.width, dx.width);
                let (launch, dtype) = self.with_factor(dx.attach(self.start(name, dy.count)), matrix, &channels, dx.width);
                launches.extend(self.tiled(launch, dy, Form::InputGrad { dtype }, [dy.rows_in(class), dx.width]));
                // Later products add their share. A slope applies to each share, and a residual only to one.
                let finish = if let Elementwise::Plus(_) = dx.finish { Elementwise::Nothing } else { dx.finish };
                dx = Destination { adds: true, finish, ..dx };
            }
        }
        launches
    }

    /// Adds to the gradients of a matrix and of the biases that it names.
    pub(super) fn weight_grad(&self, dy: &Operand, x: &Operand, matrix: &Matrix) -> Vec<Launch> {
        let parts = self.parts_of(matrix).into_iter().flat_map(|channels| {
            let (bias, shape) = (matrix.has_bias(), [channels.len(), x.width]);
            // With no bias, the matrix fills that binding too.
            let vector = if bias {
                Weights::Bias(matrix.clone())
            } else {
                Weights::Matrix { matrix: matrix.clone(), channels: channels.clone() }
            };
            let launch = self
                .with_gradient(self.start(format!("dW {}×{}", dy.width, x.width), dy.count), matrix, channels)
                .bind("bias_gradient", self.gradient(&vector))
                .work(shape[0] * x.width, 0)
                .moves(Per::Dispatch, 8 * shape[0] * x.width);
            self.tiled(launch, dy, Form::WeightGrad { x, bias }, shape)
        });
        parts.collect()
    }

    pub(super) fn with_gradient(&self, launch: Launch, matrix: &Matrix, channels: Range<usize>) -> Launch {
        self.with_part(launch, matrix, &channels)
            .bind("gradient", self.gradient(&Weights::Matrix { matrix: matrix.clone(), channels }))
    }

    pub(super) fn gradient(&self, weights: &Weights) -> Buffer {
        self.training().arenas.find(&self.graph, weights, State::Gradient).expect("every trained weight has a place")
    }

    /// The gradient of a weight that joined no other kernel.
    pub(super) fn accumulate(&self, value: Value, weight: Weight, term: Term) -> Vec<Launch> {
        match term {
            Term::Outer { .. } | Term::Experts(_) => unreachable!("{term:?} always has work of its own"),
            Term::Sum { dy } => {
                let width = self.graph[weight].cols();
                let launch = self.launch("bias grad", dy).in_parts(self.graph[dy].width / width);
                vec![self.sum_rows(launch, &self.operand(dy).stored_in(self.result(dy), width), &Weights::Vectors(vec![weight]))]
            }
            Term::Gain { dy, x, norm } => {
                let width = self.graph[x].width;
                let unread = Destination::plain(self.temporary(value, "dx", 4 * width.next_multiple_of(4)), width);
                self.norm_grad(value, [dy, x], norm, &[weight], unread)
            }
            Term::Taps { dsum, x, conv } => vec![self.taps_grad(dsum, x, conv)],
            Term::Scatter { dy, by } => {
                let launch = self.operand(dy).attach(self.launch("embed grad", dy), 1).with(part!("backward/embed"));
                let (launch, table) = (launch.set("BY_POSITION", by == Lookup::Position), Matrix::of(weight));
                self.parts_of(&table).into_iter().map(|channels| self.with_gradient(launch.clone(), &table, channels)).collect()
            }
        }
    }

    /// Stores a norm's gradient for x, and adds to those of `trained`: its gain, its bias, both or neither.
    pub(super) fn norm_grad(
        &self,
        value: Value,
        [dy, x]: [Value; 2],
        norm: Norm,
        trained: &[Weight],
        dx: Destination,
    ) -> Vec<Launch> {
        let parts = dx.width / norm.size;
        self.on_heads(value, norm.size, [dy, x], dx, None, |inputs, dx, _| {
            self.norm_grad_of_rows(value, inputs, parts, norm, trained, dx)
        })
    }

    /// Each row of `value` counts as `parts` rows of `dy`, `x` and `dx`.
    fn norm_grad_of_rows(
        &self,
        value: Value,
        [dy, x]: [Buffer; 2],
        parts: usize,
        norm: Norm,
        trained: &[Weight],
        dx: Destination,
    ) -> Vec<Launch> {
        let (width, vectors) = (norm.size, Weights::Vectors(norm.weights()));
        let floats = vectors.bytes(&self.graph) as usize / 4;
        // No more workgroups than fill the GPU, since each leaves a row to add up.
        let groups = (self.rows * parts)
            .min(1024 * self.target.tiling.small_tiles / row_threads(width).next_power_of_two())
            .min(self.target.binding_limit as usize / (4 * floats.max(1)));
        let bytes = if trained.is_empty() { 0 } else { 4 * groups * floats };
        let partials = Buffer::Temporary { owner: value, role: "affine partials".into(), bytes: bytes as u64 };
        let launch = self
            .with_reduce(self.launch("norm grad", value).in_parts(parts), row_threads(width))
            .with(part!("backward/norm"))
            .with(part!("input/unprepared"))
            .set("NORM_WIDTH", width)
            .set("CENTRE", norm.bias.is_some())
            .set("EPS", norm.eps)
            .set("GROUPS", groups)
            .set("HAS_GAIN", norm.gain.is_some())
            .set("GAIN_OFFSET", norm.offset)
            .set("GAIN_GRAD", norm.gain.is_some_and(|gain| trained.contains(&gain)))
            .set("BIAS_GRAD", norm.bias.is_some_and(|bias| trained.contains(&bias)))
            .bind("dy", dy)
            .bind("x", x)
            .bind("gain", self.affine(norm))
            .bind("partials", partials.clone())
            .moves(Per::Count, 8 * width)
            .fixed_groups(groups);
        let partials = Operand::plain(partials, floats, Count::Fixed(groups), groups, value);
        let merge =
            (!trained.is_empty()).then(|| self.sum_rows(self.start("merge norm grad", partials.count), &partials, &vectors));
        [dx.attach(launch)].into_iter().chain(merge).collect()
    }

    /// Adds all of `rows` to the gradient of `vectors`.
    fn sum_rows(&self, launch: Launch, rows: &Operand, vectors: &Weights) -> Launch {
        rows.attach(launch, 1)
            .with(part!("backward/columns"))
            .bind("gradient", self.gradient(vectors))
            .fixed_groups(rows.width.div_ceil(16))
    }
}
