//! The kernels of a mixture of experts. A token and one of its experts are a pair.
//!
//! With few pairs for each expert, every pair gets a matvec of its own. Otherwise the pairs are sorted by expert, and the
//! tiled bodies multiply each group. The host never learns the routing: a grid covers the worst case, and spare workgroups leave.

use super::{
    KernelSelector, Launch, Per,
    matmul::AttachEpilogue,
    operand::Operand,
    parts::{Destination, row_threads, threads_for},
    tile::Tile,
    tiled::Form,
};
use crate::{
    gpu::{
        buffer::{Buffer, Weights},
        fuse::experts::ExpertWork,
        matrix::{CHUNK, Matrix},
        shader::part,
    },
    graph::{ExpertOp, Routing, Value, Weight},
    tensor::DType,
};
use std::ops::Range;

/// The channels of a bias's gradient that one workgroup sums.
const BIAS_SPAN: usize = 32;

/// A layer's routing, in the steps of one class.
#[derive(Clone, Copy)]
struct Mixture {
    choice: Value,
    experts: usize,
    used: usize,
    /// The most pairs in a step.
    pairs: usize,
    /// The tile that groups are cut into, unless each pair gets a matvec.
    tile: Option<Tile>,
}

/// Whole experts of a stacked matrix, in one binding.
struct Part {
    experts: Range<usize>,
    channels: Range<usize>,
    /// The channels of one expert.
    each: usize,
}

impl KernelSelector {
    pub(super) fn experts(&self, value: Value, work: &ExpertWork, class: usize) -> Vec<Launch> {
        let mixture = |choice| self.mixture(choice, class);
        match *work {
            ExpertWork::Project { ref input, choice, ref matrix, ref output } => {
                self.expert_linear(mixture(choice), &self.input(input), matrix, &|launch| self.with_output(launch, value, output))
            }
            ExpertWork::ProjectAndCombine { x, routing, ref matrix, ref output } => {
                self.linear_and_combine(value, mixture(routing.choice), (x, routing), matrix, self.destination(value, output))
            }
            ExpertWork::Combine { y, routing, ref output } => {
                let used = self.graph[y].rows.per_token();
                vec![self.combine(value, (self.result(y), used), routing, self.destination(value, output))]
            }
            ExpertWork::InputGrad { ref dy, choice, ref matrix, ref output } => {
                self.expert_input_grad(mixture(choice), &self.input(dy), matrix, self.destination(value, output))
            }
            ExpertWork::WeightGrad { ref dy, ref x, choice, ref matrix } => {
                self.expert_weight_grad(mixture(choice), &self.input(dy), &self.input(x), matrix)
            }
            ExpertWork::BiasGrad { dy, choice, bias } => vec![self.expert_bias_grad(mixture(choice), dy, bias)],
            ExpertWork::Alone(ExpertOp::Choose { scores, .. }) => self.choose(mixture(value), scores),
            ExpertWork::Alone(ExpertOp::CombineGrad { dy, routing }) => vec![self.combine_grad(value, dy, routing)],
            ExpertWork::Alone(ExpertOp::RoutingGrad { dy, y, routing, of_scale }) => {
                vec![self.routing_grad(value, [dy, y], routing, of_scale)]
            }
            ExpertWork::Alone(op) => unreachable!("{op:?} always has work of its own"),
        }
    }

    fn mixture(&self, choice: Value, class: usize) -> Mixture {
        let (experts, used) = (self.graph.expert_count(choice), self.graph[choice].rows.per_token());
        let pairs = used * self.operand(self.graph[choice].op.inputs()[0]).rows_in(class);
        // A plain matvec reads its weights once for four rows, and this one for every pair.
        let is_grouped = self.training.is_some() || 4 * pairs > self.target.tiling.matvec_rows * experts;
        // On the matrix units a row of padding costs less than a second tile, which would decode the weights again.
        let units = self.target.product_units();
        let rows = (if units.is_some() { 3 * pairs / 2 } else { pairs }).div_ceil(experts);
        Mixture { choice, experts, used, pairs, tile: is_grouped.then(|| Tile::for_experts([rows, usize::MAX], units)) }
    }

    fn choose(&self, mixture: Mixture, scores: Value) -> Vec<Launch> {
        let Mixture { choice, experts, used, tile, .. } = mixture;
        let choose = self
            .launch("top k", scores)
            .with(part!("experts/choose"))
            .set("SCORES", experts)
            .set("TOP_K", used)
            .set("THREADS", threads_for(experts, 256))
            .moves(Per::Count, 4 * experts + 16 * used)
            .bind("scores", self.result(scores))
            .bind("choice", self.result(choice));
        let sort = tile.map(|tile| {
            self.with_choice(self.launch("sort by expert", choice), choice)
                .with(part!("experts/sort"))
                .set("EXPERTS", experts)
                .set("TILE_ROWS", tile.rows)
                .moves(Per::Count, 20)
                .bind("new_lists", self.lists(mixture))
                .fixed_groups(experts)
        });
        [choose].into_iter().chain(sort).collect()
    }

    /// `matrix[expert] · input + bias[expert]`
    fn expert_linear(&self, mixture: Mixture, input: &Operand, matrix: &Matrix, output: AttachEpilogue) -> Vec<Launch> {
        let chunks = matrix.chunks(&self.graph);
        let launches = self.expert_parts(mixture, matrix).into_iter().flat_map(|part| {
            let (launch, dtype) = self.start_product(mixture, "", (matrix, &part), input.width);
            let launch = self.with_expert_bias(output(launch), matrix).with(part!("output/expert_bias"));
            let launch = launch.set("X_SHARED", self.max_rows(mixture.choice) / input.rows);
            if let Some(tile) = mixture.tile {
                return self.grouped(launch, mixture, (input, Form::Forward { dtype, chunks }), tile, (&part, part.each));
            }
            let (launch, _, taken) = self.matvec_body(launch, input, dtype, [1, mixture.pairs * part.each, chunks * CHUNK]);
            let (launch, groups) = (self.with_choice(launch, mixture.choice), part.each.div_ceil(taken));
            vec![launch.with(part!("matmul/batch_expert")).set("GROUPS", groups).groups(1, groups)]
        });
        launches.collect()
    }

    /// A matvec sums all of a token's pairs itself, if it can bind all the experts.
    fn linear_and_combine(
        &self,
        value: Value,
        mixture: Mixture,
        (x, routing): (Value, Routing),
        matrix: &Matrix,
        y: Destination,
    ) -> Vec<Launch> {
        let (x, Mixture { used, pairs, .. }) = (self.operand(x), mixture);
        if let ([part], None) = (&self.expert_parts(mixture, matrix)[..], mixture.tile) {
            let (launch, dtype) = self.start_product(mixture, "combined ", (matrix, part), x.width);
            let launch = self.with_expert_bias(y.attach(launch), matrix).with(part!("output/mixed_bias"));
            let shape = [1, pairs / used * part.each, used * matrix.chunks(&self.graph) * CHUNK];
            let (launch, _, taken) = self.matvec_body(self.with_mix(launch, routing), &x, dtype, shape);
            let groups = part.each.div_ceil(taken);
            return vec![launch.with(part!("matmul/batch_mixed")).set("GROUPS", groups).groups(used, groups)];
        }
        let room = self.temporary(mixture.choice, &format!("results for {value:?}"), 4 * y.width.next_multiple_of(4));
        let results = Destination::plain(room.clone(), y.width);
        let mut launches = self.expert_linear(mixture, &x, matrix, &|launch| results.attach(launch));
        launches.push(self.combine(value, (room, used), Some(routing), y));
        launches
    }

    /// `results` has `used` rows for each token.
    fn combine(&self, value: Value, (results, used): (Buffer, usize), routing: Option<Routing>, y: Destination) -> Launch {
        let launch = match routing {
            Some(routing) => self.with_mix(self.launch("combine", value), routing),
            None => {
                let launch = self.launch("expert sum", value).set("USED", used).set("SCALED", false);
                launch.bind("choice", Buffer::Unused).bind("expert_scales", Buffer::Unused)
            }
        };
        by_quads(y.attach(launch), y.width)
            .with(part!("experts/combine"))
            .set("WEIGHTED", routing.is_some())
            .moves(Per::Count, 4 * used * y.width)
            .bind("results", results)
    }

    fn combine_grad(&self, value: Value, dy: Value, routing: Routing) -> Launch {
        by_quads(self.with_mix(self.launch("combine grad", value), routing), self.graph[dy].width)
            .with(part!("experts/combine_grad"))
            .moves(Per::Count, 8 * self.graph[dy].width)
            .bind("dy", self.result(dy))
            .bind("dx", self.result(value))
    }

    fn routing_grad(&self, value: Value, [dy, y]: [Value; 2], routing: Routing, of_scale: bool) -> Launch {
        let width = self.graph[dy].width;
        self.with_reduce(self.with_mix(self.launch("routing grad", value), routing), row_threads(width))
            .with(part!("experts/routing_grad"))
            .set("SCORES", self.graph[value].width)
            .set("WIDTH", width)
            .set("OF_SCALE", of_scale)
            .moves(Per::Count, 4 * width * (1 + self.graph[y].rows.per_token()))
            .bind("dy", self.result(dy))
            .bind("results", self.result(y))
            .bind("dx", self.result(value))
    }

    /// `dx = dy · matrix[expert]`. Each pair's expert is in just one part, so no part adds to another's rows.
    fn expert_input_grad(&self, mixture: Mixture, dy: &Operand, matrix: &Matrix, dx: Destination) -> Vec<Launch> {
        let tile = mixture.tile.expect("training groups its pairs");
        let launches = self.expert_parts(mixture, matrix).into_iter().flat_map(|part| {
            let (launch, dtype) = self.start_product(mixture, "dx ", (matrix, &part), dx.width);
            self.grouped(dx.attach(launch).set("X_SHARED", 1), mixture, (dy, Form::InputGrad { dtype }), tile, (&part, dx.width))
        });
        launches.collect()
    }

    /// `gradient[expert] += dyᵀ · x`, over the expert's pairs.
    fn expert_weight_grad(&self, mixture: Mixture, dy: &Operand, x: &Operand, matrix: &Matrix) -> Vec<Launch> {
        let launches = self.expert_parts(mixture, matrix).into_iter().flat_map(|part| {
            let (channels, tile) = (part.channels.clone(), Tile::for_experts([part.each, x.width], self.target.product_units()));
            let launch = with_stack(self.start(format!("experts dW {}×{}", dy.width, x.width), dy.count), &part)
                .set("X_SHARED", dy.rows / x.rows)
                .work(channels.len() * x.width / mixture.experts, 0)
                .moves(Per::Dispatch, 8 * channels.len() * x.width)
                // The bias has a kernel of its own, so the matrix fills that binding too.
                .bind("bias_gradient", self.gradient(&Weights::Matrix { matrix: matrix.clone(), channels: channels.clone() }));
            let launch = self.with_gradient(launch, matrix, channels);
            self.grouped(launch, mixture, (dy, Form::WeightGrad { x, bias: false }), tile, (&part, x.width))
        });
        launches.collect()
    }

    fn expert_bias_grad(&self, mixture: Mixture, dy: Value, bias: Weight) -> Launch {
        let width = self.graph[dy].width;
        self.with_lists(self.launch("experts bias grad", dy), mixture)
            .with(part!("experts/bias_grad"))
            .set("WIDTH", width)
            .set("SPAN", BIAS_SPAN)
            .moves(Per::Count, 4 * width)
            .bind("dy", self.result(dy))
            .bind("gradient", self.gradient(&Weights::Vectors(vec![bias])))
            .fixed_groups(mixture.experts * width.div_ceil(BIAS_SPAN))
    }

    fn expert_parts(&self, mixture: Mixture, matrix: &Matrix) -> Vec<Part> {
        let each = matrix.expert_channels(&self.graph, mixture.experts);
        let parts = matrix.expert_parts(&self.graph, mixture.experts, self.target.binding_limit);
        parts.into_iter().map(|(experts, channels)| Part { experts, channels, each }).collect()
    }

    /// A launch that multiplies each pair by its expert's channels, which are `width` long. It also gives the type that is read.
    fn start_product(&self, mixture: Mixture, kind: &str, (matrix, part): (&Matrix, &Part), width: usize) -> (Launch, DType) {
        let name = format!("experts {kind}{} {}×{width}", matrix.dtype(&self.graph, &part.channels), part.each);
        let (launch, dtype) = self.with_factor(self.launch(name, mixture.choice), matrix, &part.channels, width);
        // The costs take the pairs to be spread evenly over the experts.
        let bytes = part.channels.len() * dtype.row_bytes(width);
        let launch = with_stack(launch.costless(), part).work(part.channels.len() * width / mixture.experts, 0);
        (
            if mixture.tile.is_some() {
                launch.moves(Per::Dispatch, bytes)
            } else {
                launch.moves(Per::Count, bytes / mixture.experts)
            },
            dtype,
        )
    }

    /// Completes a tiled product for each expert of a part. Its result has `cols` columns.
    fn grouped(
        &self,
        launch: Launch,
        mixture: Mixture,
        (left, form): (&Operand, Form),
        tile: Tile,
        (part, cols): (&Part, usize),
    ) -> Vec<Launch> {
        let down = match form {
            Form::WeightGrad { .. } => part.experts.len() * part.each.div_ceil(tile.rows),
            // Each expert's last tile may be short, and no expert has a token twice.
            _ => {
                let each = (mixture.pairs / mixture.used).div_ceil(tile.rows);
                (mixture.pairs / tile.rows + part.experts.len()).min(part.experts.len() * each).min(mixture.pairs)
            }
        };
        let launch =
            tile.attach(self.with_lists(form.attach(launch), mixture), cols).fixed_groups(down * cols.div_ceil(tile.cols));
        let launch = launch.with(part!("matmul/rows_expert")).with(part!("matmul/sum_whole"));
        self.with_body(launch, left, form, self.body(form, tile.rows), tile)
    }

    fn with_choice(&self, launch: Launch, choice: Value) -> Launch {
        launch.set("USED", self.graph[choice].rows.per_token()).bind("choice", self.result(choice))
    }

    fn with_mix(&self, launch: Launch, Routing { choice, scale, .. }: Routing) -> Launch {
        let scales = scale.map_or(Buffer::Unused, |scale| self.weights(Weights::Vectors(vec![scale])));
        self.with_choice(launch, choice).set("SCALED", scale.is_some()).bind("expert_scales", scales)
    }

    /// The lists that `shaders/experts/lists.wgsl` lays out.
    fn lists(&self, Mixture { choice, experts, .. }: Mixture) -> Buffer {
        let pairs = self.max_rows(choice);
        let words = 2 * (experts + 1) + pairs + (pairs / Tile::MIN_ROWS + experts);
        Buffer::Temporary { owner: choice, role: "lists".into(), bytes: 4 * words as u64 }
    }

    fn with_lists(&self, launch: Launch, mixture: Mixture) -> Launch {
        launch.set("EXPERTS", mixture.experts).bind("lists", self.lists(mixture))
    }

    fn with_expert_bias(&self, launch: Launch, matrix: &Matrix) -> Launch {
        let bias = if matrix.has_bias() { self.weights(Weights::Bias(matrix.clone())) } else { Buffer::Unused };
        launch.set("BIAS", matrix.has_bias()).bind("bias", bias)
    }
}

fn with_stack(launch: Launch, part: &Part) -> Launch {
    launch.set("EXPERT_CHANNELS", part.each).set("FIRST_EXPERT", part.experts.start).set("PART_EXPERTS", part.experts.len())
}

/// For a kernel whose threads share out the quads of a row.
fn by_quads(launch: Launch, width: usize) -> Launch {
    launch.set("QUADS", width.div_ceil(4)).set("THREADS", row_threads(width))
}
