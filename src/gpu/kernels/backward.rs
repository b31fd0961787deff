//! The kernels of the loss and of the gradients. Attention's are beside its forward ones.

use super::{
    Chooser, Launch, Per, Phase, Training, class_of,
    parts::{Destination, Operand, ROW_THREADS, with_rows},
    tiled::Form,
};
use crate::{
    gpu::{
        Tiling,
        buffer::{Buffer, Weights},
        fuse::{Finish, Output},
        matrix::Matrix,
        shader::part,
        table::Count,
    },
    graph::{Lookup, Norm, State, Term, Value, Weight},
};
use std::ops::Range;

impl Chooser {
    pub fn training(&self) -> &Training {
        self.training.as_ref().expect("only a learner has backward ops")
    }

    /// For each slice of rows: its logits, their loss and gradient in place, and both products with that gradient.
    pub(super) fn classify(&self, value: Value, x: Value, head: Weight) -> Vec<Launch> {
        let (layout, vocab, width) = (self.training().layout, self.graph[head].rows(), self.graph[x].width);
        let class = class_of(layout.slice_rows);
        let mut launches = Vec::new();
        for index in 0..layout.slices() {
            let rows = layout.slice(index, layout.rows);
            let slice =
                |buffer: Buffer, floats: usize| buffer.view((4 * floats * rows.start) as u64..(4 * floats * rows.end) as u64);
            let buffer = slice(self.result(x), width.next_multiple_of(4));
            let x = Operand {
                buffer,
                count: Count::Slice(index),
                rows: layout.slice_rows,
                owner: value,
                label: "slice",
                ..self.operand(x)
            };
            let logits = Operand {
                buffer: x.derived("logits", 4 * vocab.next_multiple_of(4)),
                width: vocab,
                label: "logits",
                ..x.clone()
            };

            let stored = Destination::plain(logits.buffer.clone(), vocab);
            launches.extend(self.linear(&x, &Matrix::of(head), &|launch| stored.attach(launch), class));
            let loss = self.with_reduce(self.start("loss", x.count), 256).with(part!("backward/loss")).set("VOCAB", vocab);
            launches.push(
                loss.moves(Per::Count, 8 * vocab).bind("logits", logits.buffer.clone()).bind("losses", slice(self.losses(), 1)),
            );

            let mut backward = self.input_grad(
                &logits,
                head,
                Destination::plain(slice(self.result(value), width.next_multiple_of(4)), width),
                class,
            );
            if self.graph.trained().contains(&head) {
                backward.extend(self.weight_grad(&logits, &x, head));
            }
            launches.extend(backward.into_iter().map(|launch| Launch { phase: Phase::Backward, ..launch }));
        }
        launches
    }

    /// Each row's weighted loss.
    pub(super) fn losses(&self) -> Buffer {
        Buffer::Lasting { role: "losses", index: 0, bytes: 4 * self.rows as u64 }
    }

    pub(super) fn input_grad(&self, dy: &Operand, weight: Weight, mut dx: Destination, class: usize) -> Vec<Launch> {
        let (matrix, mut launches) = (Matrix::of(weight), Vec::new());
        for channels in self.parts_of(&matrix) {
            let launch = self.start(format!("dx {} {}×{}", self.graph[weight].dtype(), dy.width, dx.width), dy.count);
            let launch = self.with_factor(dx.attach(launch), &matrix, &channels, dx.width);
            launches.extend(self.tiled(launch, dy, Form::InputGrad, [dy.rows_in(class), dx.width]));
            // Later parts add their share. A slope applies to each share, and a residual only to one.
            dx = Destination {
                adds: true,
                finish: if let Finish::Plus(_) = dx.finish { Finish::Nothing } else { dx.finish },
                ..dx
            };
        }
        launches
    }

    fn weight_grad(&self, dy: &Operand, x: &Operand, weight: Weight) -> Vec<Launch> {
        let matrix = Matrix::of(weight);
        let parts = self.parts_of(&matrix).into_iter().flat_map(|channels| {
            let launch = self.start(format!("dW {}×{}", dy.width, x.width), dy.count).work(channels.len() * x.width, 0);
            let (launch, shape) = (launch.moves(Per::Dispatch, 8 * channels.len() * x.width), [channels.len(), x.width]);
            self.tiled(self.with_gradient(launch, &matrix, channels), dy, Form::WeightGrad { x }, shape)
        });
        parts.collect()
    }

    fn with_gradient(&self, launch: Launch, matrix: &Matrix, channels: Range<usize>) -> Launch {
        self.with_part(launch, matrix, &channels)
            .bind("gradient", self.gradient(&Weights::Matrix { matrix: matrix.clone(), channels }))
    }

    fn gradient(&self, weights: &Weights) -> Buffer {
        self.training().arenas.find(&self.graph, weights, State::Gradient).expect("every trained weight has a place")
    }

    pub(super) fn accumulate(&self, weight: Weight, term: Term) -> Vec<Launch> {
        match term {
            Term::Outer { dy, x } => self.weight_grad(&self.operand(dy), &self.operand(x), weight),
            Term::Sum { dy } => self.sum_rows("bias grad", dy, None, weight),
            Term::Gain { dy, x, norm } => {
                let (measure, moments) = self.moments(x, norm);
                [measure].into_iter().chain(self.sum_rows("gain grad", dy, Some([self.result(x), moments]), weight)).collect()
            }
            Term::Scatter { dy, by } => {
                let launch = with_rows(self.launch("embed grad", dy), &self.operand(dy))
                    .with(part!("backward/links"))
                    .with(part!("backward/embed"));
                let (launch, table) = (launch.set("BY_POSITION", by == Lookup::Position), Matrix::of(weight));
                self.parts_of(&table).into_iter().map(|channels| self.with_gradient(launch.clone(), &table, channels)).collect()
            }
        }
    }

    /// Adds the rows of `dy` to a vector's gradient, each times a norm's input if that is given with its moments.
    fn sum_rows(&self, name: &str, dy: Value, normed: Option<[Buffer; 2]>, vector: Weight) -> Vec<Launch> {
        let (dy, parts) = self.heads_as_rows(dy, self.graph[vector].cols());
        let groups = dy.width.div_ceil(16);
        let pass = |launch, rows: &Operand, normed: Option<[Buffer; 2]>, splits: usize| {
            let launch = with_rows(launch, rows).set("TIMES_NORMED", normed.is_some()).set("SPLITS", splits);
            let launch = launch.moves(Per::Count, 4 * rows.width * usize::from(normed.is_some()));
            let [x, moments] = normed.unwrap_or([Buffer::Unused, Buffer::Unused]);
            with_normed(launch, x, moments).with(part!("backward/columns")).fixed_groups(groups * splits)
        };
        // These workgroups are lighter than tiles, so a GPU holds more of them, and each needs more terms.
        let Tiling { small_tiles, split_terms, .. } = self.target.tiling;
        let splits = (2 * small_tiles / groups).min((dy.rows * parts).checked_div(2 * split_terms).unwrap_or(0)).max(1);
        let first = pass(self.start(name, dy.count).in_parts(parts), &dy, normed, splits);
        let gradient = self.gradient(&Weights::Vectors(vec![vector]));
        if splits == 1 {
            return vec![first.bind("gradient", gradient)];
        }
        let shares = Operand { rows: splits, count: Count::Fixed(splits), ..dy };
        let shares = Operand { buffer: shares.derived("shares", 4 * shares.width.next_multiple_of(4)), ..shares };
        let merge = pass(self.start(name, shares.count).called("merge"), &shares, None, 1);
        vec![first.bind("gradient", shares.buffer), merge.bind("gradient", gradient)]
    }

    pub(super) fn norm_grad(&self, value: Value, dy: Value, x: Value, norm: Norm, output: &Output) -> Vec<Launch> {
        let ((measure, moments), (dy, parts)) = (self.moments(x, norm), self.heads_as_rows(dy, self.graph[norm.gain].cols()));
        let launch = with_rows(self.with_reduce(self.launch("norm grad", value).in_parts(parts), ROW_THREADS), &dy);
        let launch = with_normed(launch, self.result(x), moments)
            .moves(Per::Count, 4 * dy.width)
            .with(part!("backward/norm"))
            .set("CENTRE", norm.bias.is_some());
        vec![
            measure,
            Destination { width: dy.width, ..self.destination(value, output) }.attach(launch.bind("affine", self.affine(norm))),
        ]
    }

    fn moments(&self, x: Value, norm: Norm) -> (Launch, Buffer) {
        let (rows, parts) = self.heads_as_rows(x, self.graph[norm.gain].cols());
        let moments = rows.derived(&format!("moments for {:?}", norm.gain), 8 * parts);
        let launch =
            self.over_rows("moments", &Operand { norm: Some(norm), ..rows }).in_parts(parts).with(part!("backward/moments"));
        (launch.bind("moments", moments.clone()).reusable(), moments)
    }

    pub(super) fn gate_grad(&self, value: Value, dy: Value, gate: Value, up: Value) -> Launch {
        let launch = with_rows(self.launch("gate grad", value), &self.operand(dy))
            .with(part!("backward/gate"))
            .moves(Per::Count, 8 * self.graph[gate].width);
        self.with_output(launch, value, &Output::PLAIN).bind("gate", self.result(gate)).bind("up", self.result(up))
    }
}

fn with_normed(launch: Launch, x: Buffer, moments: Buffer) -> Launch {
    launch.with(part!("backward/normed")).bind("norm_input", x).bind("moments", moments)
}
