//! Mixtures of experts: their ops, the methods that add them, and their gradient rules.
//!
//! A token and one of the experts that it chose are a *pair*. Between [`Graph::route`] and [`Graph::combine`] a value has a
//! row for each pair: token t's are rows `t·k` to `t·k + k − 1`, with the best expert first.

use super::{Graph, Op, Rows, Term, Value, Weight, autodiff::Backward};

/// The most experts in a layer. A workgroup keeps a word for each.
pub(crate) const MAX_EXPERTS: usize = 2048;

/// Which experts each token takes, and how much of each. It comes from [`Graph::route`].
///
/// A pair's weight is `p · scale[expert]`, where `p` is the softmax of the token's chosen scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Routing {
    pub(crate) scores: Value,
    pub(crate) choice: Value,
    pub(crate) scale: Option<Weight>,
}

/// What an [`Op::Experts`] computes. Those from [`Self::LinearGrad`] on come only from automatic differentiation.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each variant's formula names its fields")]
#[non_exhaustive]
pub enum ExpertOp {
    /// The numbers of the `used` best of a token's `scores`. The lower number wins a tie, and NaN beats everything.
    Choose { scores: Value, used: usize },
    /// `weight[expert] · x + bias[expert]` for each pair. `x` has a row for each token or for each pair.
    Linear { x: Value, choice: Value, weight: Weight, bias: Option<Weight> },
    /// The weighted sum of each token's rows of `y`.
    Combine { y: Value, routing: Routing },

    /// `weight[expert]ᵀ · dy` for each pair.
    LinearGrad { dy: Value, choice: Value, weight: Weight },
    /// The plain sum of each token's rows of `y`.
    Sum { y: Value },
    /// The token's `dy` times the pair's weight.
    CombineGrad { dy: Value, routing: Routing },
    /// The gradient for a token's scores, which is zero for the experts that it did not choose. With `g = scale[expert] · dy·y`,
    /// it is `p (g − Σ p g)`. With `of_scale` it is the token's share of the scale's gradient, `p · dy·y`.
    RoutingGrad { dy: Value, y: Value, routing: Routing, of_scale: bool },
}

/// What a pair adds to its expert's part of a weight's gradient.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each variant's formula names its fields")]
pub enum ExpertTerm {
    /// `dy xᵀ`, for the matrix.
    Outer { dy: Value, x: Value, choice: Value },
    /// `dy`, for the bias.
    Sum { dy: Value, choice: Value },
}

impl ExpertOp {
    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Choose { .. } => "top_k",
            Self::Linear { .. } => "expert_linear",
            Self::Combine { .. } => "combine",
            Self::LinearGrad { .. } => "expert_linear_grad",
            Self::Sum { .. } => "expert_sum",
            Self::CombineGrad { .. } => "combine_grad",
            Self::RoutingGrad { .. } => "routing_grad",
        }
    }

    /// The stacked matrix that it multiplies by.
    pub(crate) fn matrix(&self) -> Option<Weight> {
        if let Self::Linear { weight, .. } | Self::LinearGrad { weight, .. } = *self { Some(weight) } else { None }
    }

    /// The bias or the scale that it reads.
    pub(crate) fn vector(&self) -> Option<Weight> {
        match *self {
            Self::Linear { bias, .. } => bias,
            Self::Combine { routing, .. } | Self::CombineGrad { routing, .. } | Self::RoutingGrad { routing, .. } => {
                routing.scale
            }
            _ => None,
        }
    }

    pub(super) fn inputs_mut(&mut self) -> Vec<&mut Value> {
        match self {
            Self::Choose { scores: x, .. } | Self::Sum { y: x } => vec![x],
            Self::Linear { x, choice, .. } | Self::LinearGrad { dy: x, choice, .. } => vec![x, choice],
            Self::Combine { y, routing } | Self::CombineGrad { dy: y, routing } => {
                vec![y, &mut routing.scores, &mut routing.choice]
            }
            Self::RoutingGrad { dy, y, routing, .. } => vec![dy, y, &mut routing.scores, &mut routing.choice],
        }
    }

    /// The rows of its result.
    pub(super) fn rows(&self, graph: &Graph) -> Rows {
        match *self {
            Self::Choose { used, .. } => Rows::Routed(used),
            Self::Linear { choice, .. } | Self::LinearGrad { choice, .. } => graph[choice].rows,
            Self::CombineGrad { routing, .. } => graph[routing.choice].rows,
            Self::Combine { .. } | Self::Sum { .. } | Self::RoutingGrad { .. } => Rows::Tokens,
        }
    }
}

impl ExpertTerm {
    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Outer { .. } => "expert_matrix_grad",
            Self::Sum { .. } => "expert_bias_grad",
        }
    }

    pub(super) fn inputs_mut(&mut self) -> Vec<&mut Value> {
        match self {
            Self::Outer { dy, x, choice } => vec![dy, x, choice],
            Self::Sum { dy, choice } => vec![dy, choice],
        }
    }
}

impl Rows {
    /// How many rows a token or a pick has.
    pub(crate) fn per_token(self) -> usize {
        if let Self::Routed(used) = self { used } else { 1 }
    }
}

impl Graph {
    /// Sends each token to the `used` experts with the best `scores`, which have a channel for each of at most 2,048 experts.
    ///
    /// `scale` is one row as wide as `scores`. It multiplies an expert's weight after the softmax.
    pub fn route(&mut self, scores: Value, used: usize, scale: Option<Weight>) -> Routing {
        let count = self[scores].width;
        assert!(self[scores].rows == Rows::Tokens, "only tokens are routed");
        assert!((1..=count).contains(&used) && count <= MAX_EXPERTS, "cannot choose {used} of {count} experts");
        self.check_vectors(scale, count);
        Routing { scores, choice: self.push_expert(ExpertOp::Choose { scores, used }, 1), scale }
    }

    /// A linear op whose `weight` is the experts' matrices one after another, `[experts · out, in]`, and whose `bias` is one
    /// row. The result has a row for each token and each of its experts, and so may `x`. Element-wise ops take such rows too.
    pub fn expert_linear(&mut self, x: Value, routing: Routing, weight: Weight, bias: Option<Weight>) -> Value {
        let (choice, count, rows) = (routing.choice, self[routing.scores].width, self[weight].rows());
        let fits = rows.is_multiple_of(count) && self[weight].cols() == self[x].width;
        assert!(
            fits && [Rows::Tokens, self[choice].rows].contains(&self[x].rows),
            "the input of {}",
            self.weights[weight.0].name
        );
        self.check_vectors(bias, rows);
        self.push_expert(ExpertOp::Linear { x, choice, weight, bias }, rows / count)
    }

    /// Adds up each token's rows of `y`, weighted by the softmax of its chosen scores.
    pub fn combine(&mut self, y: Value, routing: Routing) -> Value {
        assert_eq!(self[y].rows, self[routing.choice].rows, "only the experts' results are combined");
        self.push_expert(ExpertOp::Combine { y, routing }, self[y].width)
    }

    /// How many experts an [`ExpertOp::Choose`] chooses from.
    pub(crate) fn expert_count(&self, choice: Value) -> usize {
        self[self[choice].op.inputs()[0]].width
    }

    /// The matrices of the linear ops that score experts. Rounding one would change which experts run.
    pub(crate) fn routers(&self) -> Vec<Weight> {
        let router = |op: &Op| match *op {
            Op::Experts(ExpertOp::Choose { scores, .. }) => match self[scores].op {
                Op::Linear { weight, .. } => Some(weight),
                _ => None,
            },
            _ => None,
        };
        self.nodes.iter().filter_map(|node| router(&node.op)).collect()
    }

    fn push_expert(&mut self, op: ExpertOp, width: usize) -> Value {
        self.push(Op::Experts(op), width, op.rows(self))
    }
}

impl Backward {
    /// The gradient rules, for an `op` whose result has the gradient `dy`. A choice has none, and is never made again.
    pub(super) fn visit_expert(&mut self, op: ExpertOp, dy: Value) {
        match op {
            ExpertOp::Linear { x, choice, weight, bias } => {
                self.accumulate(Some(weight), |pass| Term::Experts(ExpertTerm::Outer { dy, x: pass.saved(x), choice }));
                self.accumulate(bias, |_| Term::Experts(ExpertTerm::Sum { dy, choice }));
                self.flow(x, |pass| {
                    let dx = ExpertOp::LinearGrad { dy, choice, weight };
                    let is_shared = pass.graph[x].rows == Rows::Tokens;
                    Op::Experts(if is_shared { ExpertOp::Sum { y: pass.add_expert(dx, x) } } else { dx })
                });
            }
            ExpertOp::Combine { y, routing } => {
                let of_routing = |pass: &mut Self, of_scale| ExpertOp::RoutingGrad { dy, y: pass.saved(y), routing, of_scale };
                self.accumulate(routing.scale, |pass| {
                    let shares = of_routing(pass, true);
                    Term::Sum { dy: pass.add_expert(shares, routing.scores) }
                });
                self.flow(routing.scores, |pass| Op::Experts(of_routing(pass, false)));
                self.flow(y, |_| Op::Experts(ExpertOp::CombineGrad { dy, routing }));
            }
            _ => unreachable!("{} is never given a gradient", op.name()),
        }
    }

    /// Adds an op whose result is as wide as `like`.
    fn add_expert(&mut self, op: ExpertOp, like: Value) -> Value {
        self.graph.append(Op::Experts(op), self.graph[like].width, self.layer)
    }
}
