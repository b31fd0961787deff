//! The ops of a mixture of experts, forward and backward.

use super::{
    interpreter::Interpreter,
    linear::{Linear, LinearGrad, Stacked},
    pool::Workers,
    products::siblings,
    simd::dispatch,
};
use crate::graph::{ExpertOp, ExpertTerm, Graph, Node, Op, Routing, Term, Value};

/// The tokens that a thread routes or combines at a time.
const TOKENS: usize = 16;

/// The product that a node makes with a stacked matrix, and the value that chooses its experts.
pub fn product(nodes: &[Node], node: &Node) -> Option<(Stacked, Value)> {
    let (out, cols, choice) = match node.op {
        Op::Experts(ExpertOp::Linear { x, choice, .. }) => (node.width, nodes[x.0].width, choice),
        Op::Experts(ExpertOp::LinearGrad { dy, choice, .. }) => (nodes[dy.0].width, node.width, choice),
        Op::Accumulate { term: Term::Experts(ExpertTerm::Outer { dy, x, choice }), .. } => {
            (nodes[dy.0].width, nodes[x.0].width, choice)
        }
        _ => return None,
    };
    let Op::Experts(ExpertOp::Choose { scores, .. }) = nodes[choice.0].op else { unreachable!("a routing has a choice") };
    Some((Stacked { experts: nodes[scores.0].width, out, cols }, choice))
}

/// The bytes of staging memory that the graph's experts need, in steps of up to `tokens`.
pub fn staging_bytes(graph: &Graph, tokens: usize) -> usize {
    let bytes = graph.values().filter_map(|(value, node)| {
        let (shape, choice) = product(graph.nodes(), node)?;
        let used = graph[choice].rows.per_token();
        let of_one_token = siblings(graph.nodes(), value).len() * Linear::staging_bytes(used, shape.cols);
        Some(shape.staging_bytes(tokens, tokens * used).max(of_one_token))
    });
    bytes.max().unwrap_or(0)
}

/// The scratch bytes that each thread needs for them.
pub fn scratch_bytes(graph: &Graph) -> usize {
    let products = graph.nodes().iter().filter_map(|node| product(graph.nodes(), node));
    products.map(|(shape, _)| Linear::scratch_bytes(shape.cols)).max().unwrap_or(0)
}

/// A step's routing.
#[derive(Clone, Copy)]
struct Mix<'a> {
    scores: &'a [f32],
    choice: &'a [f32],
    scale: Option<&'a [f32]>,
    experts: usize,
    used: usize,
}

/// One of a token's experts.
struct Pair {
    /// Its row in a value that has one for each pair.
    row: usize,
    expert: usize,
    probability: f32,
    scale: f32,
}

impl Mix<'_> {
    fn pairs(self, token: usize) -> impl Iterator<Item = Pair> {
        let rows = token * self.used..(token + 1) * self.used;
        let score = move |row: usize| self.scores[token * self.experts + self.choice[row] as usize];
        let best = score(rows.start);
        let total: f32 = rows.clone().map(|row| (score(row) - best).exp()).sum();
        rows.map(move |row| {
            let expert = self.choice[row] as usize;
            let scale = self.scale.map_or(1.0, |scale| scale[expert]);
            Pair { row, expert, probability: (score(row) - best).exp() / total, scale }
        })
    }
}

impl Interpreter {
    pub fn run_expert(&mut self, value: Value, op: ExpertOp, y: &mut [f32]) {
        if matches!(op, ExpertOp::Linear { .. }) && self.ids.len() == 1 {
            return self.run_linear(value, y);
        }
        let Self { nodes, weights, workers, values, staging, settings, .. } = self;
        let (node, input) = (&nodes[value.0], |x: Value| values.get(x));
        let groups = product(nodes, node).map(|(shape, choice)| shape.group(input(choice), staging.get_mut()));
        let groups = || groups.expect("a product has groups");
        let (width, used) = (node.width, |x: Value| nodes[x.0].rows.per_token());
        let row = |x: Value, row: usize| &input(x)[row * nodes[x.0].width..][..nodes[x.0].width];
        let mix = |Routing { scores, choice, scale }| Mix {
            scores: input(scores),
            choice: input(choice),
            scale: scale.map(|scale| weights.vector(scale)),
            experts: nodes[scores.0].width,
            used: used(choice),
        };
        let level = workers.level;
        let add = |sum: &mut [f32], terms: &[f32], factor: f32| {
            dispatch!(level, _simd => sum.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term));
        };
        match op {
            ExpertOp::Choose { scores, used } => each_token(workers, y, used, &|token, choice| top_k(row(scores, token), choice)),
            ExpertOp::Linear { x, weight, bias, .. } => {
                let linear = Linear { x: input(x), weight: weights.matrix(weight), bias: bias.map(|bias| weights.vector(bias)) };
                groups().linear(workers, settings.math, linear, y);
            }
            ExpertOp::LinearGrad { dy, weight, .. } => {
                groups().linear_grad(workers, LinearGrad { dy: input(dy), weight: weights.matrix(weight) }, y);
            }
            ExpertOp::Combine { y: results, routing } => each_token(workers, y, width, &|token, sum| {
                mix(routing).pairs(token).for_each(|pair| add(sum, row(results, pair.row), pair.probability * pair.scale));
            }),
            ExpertOp::Sum { y: terms } => each_token(workers, y, width, &|token, sum| {
                (0..used(terms)).for_each(|slot| add(sum, row(terms, token * used(terms) + slot), 1.0));
            }),
            ExpertOp::CombineGrad { dy, routing } => each_token(workers, y, used(value) * width, &|token, rows| {
                for (pair, dx) in mix(routing).pairs(token).zip(rows.chunks_mut(width)) {
                    add(dx, row(dy, token), pair.probability * pair.scale);
                }
            }),
            ExpertOp::RoutingGrad { dy, y: results, routing, of_scale } => each_token(workers, y, width, &|token, gradient| {
                let mut mean = 0.0;
                for Pair { row: pair, expert, probability, scale } in mix(routing).pairs(token) {
                    let dot = row(dy, token).iter().zip(row(results, pair)).map(|(dy, y)| f64::from(dy * y)).sum::<f64>() as f32;
                    gradient[expert] = probability * dot * if of_scale { 1.0 } else { scale };
                    mean += gradient[expert];
                }
                if !of_scale {
                    mix(routing).pairs(token).for_each(|pair| gradient[pair.expert] -= pair.probability * mean);
                }
            }),
        }
    }

    /// Adds the `term` of the op `value` to a stacked weight's `gradient`.
    pub fn accumulate_by_expert(&mut self, value: Value, term: ExpertTerm, gradient: &mut [f32]) {
        let Self { nodes, workers, values, staging, .. } = self;
        match term {
            ExpertTerm::Outer { dy, x, choice } => {
                let (shape, _) = product(nodes, &nodes[value.0]).expect("an outer product has a shape");
                shape.group(values.get(choice), staging.get_mut()).matrix_grad(workers, values.get(dy), values.get(x), gradient);
            }
            ExpertTerm::Sum { dy, choice } => {
                let width = nodes[dy.0].width;
                for (dy, &expert) in values.get(dy).chunks(width).zip(values.get(choice)) {
                    gradient[expert as usize * width..].iter_mut().zip(dy).for_each(|(sum, dy)| *sum += dy);
                }
            }
        }
    }

    /// The bytes of weights that an op reads and its multiplications, if it multiplies by a stacked matrix.
    pub fn expert_cost(&self, value: Value, op: ExpertOp) -> Option<(usize, usize)> {
        let ((Stacked { experts, out, cols }, choice), weight) = (product(&self.nodes, &self.nodes[value.0])?, op.matrix()?);
        let choice = self.values.get(choice);
        let chosen = (0..experts).filter(|&expert| choice.contains(&(expert as f32))).count();
        Some((self.weights.matrix(weight).bytes.len() / experts * chosen, choice.len() * out * cols))
    }
}

/// Calls `work` with each token's `floats` of `y`, which start as zeros.
fn each_token(workers: &mut Workers, y: &mut [f32], floats: usize, work: &(dyn Fn(usize, &mut [f32]) + Sync)) {
    workers.pool.tiles(y, floats, [TOKENS, floats], |mut tile, _| {
        for token in tile.rows() {
            tile.row(token).fill(0.0);
            work(token, tile.row(token));
        }
    });
}

/// Fills `choice` with the numbers of the best `scores`, the best first.
fn top_k(scores: &[f32], choice: &mut [f32]) {
    // With its sign cleared, NaN is the greatest float of all.
    let key = |expert: usize| if scores[expert].is_nan() { f32::NAN.abs() } else { scores[expert] };
    let beats = |a: usize, b: usize| key(a).total_cmp(&key(b)).then(b.cmp(&a));
    let mut previous = None;
    for chosen in choice {
        let left = (0..scores.len()).filter(|&expert| previous.is_none_or(|previous| beats(previous, expert).is_gt()));
        previous = left.max_by(|&a, &b| beats(a, b));
        *chosen = previous.expect("there are enough experts") as f32;
    }
}
