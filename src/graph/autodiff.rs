//! Turns a model's graph into one that also computes its loss and gradients.

use super::{Activation, ExpertOp, Graph, Lora, Node, Op, Qkv, Recurrent, Rows, Term, Value, Weight};
use crate::tensor::DType;
use anyhow::{Result, bail, ensure};
use std::collections::{BTreeSet, HashMap};

/// What the backward pass computes again, so that the forward pass need not keep it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Recompute {
    /// Norms and activations, which cost little.
    Cheap,
    /// Every value but each layer's input is computed again, which costs a third more work.
    Layers,
}

impl Graph {
    /// The forward ops, then one [`Op::CrossEntropy`] in place of the head, then the backward ops.
    ///
    /// Only the `trained` weights get gradients, and they become f32. Weights keep their indices.
    pub(crate) fn differentiate(&self, trained: &BTreeSet<Weight>, recompute: Recompute) -> Result<Self> {
        ensure!(self.pooling().is_none(), "training an embedding model is not supported");
        let (logits, soft_cap) = match self[self.logits()].op {
            Op::Activate { x, activation: Activation::SoftCap(cap) } => (x, Some(cap)),
            _ => (self.logits(), None),
        };
        let Op::Linear { x, weight: head, bias: None, lora: None } = self[logits].op else {
            bail!("a trained model ends in a linear head with no bias or LoRA")
        };
        let trained = &(trained - &self.constants());
        let mut graph = Self { weights: self.weights.clone(), trained: trained.clone(), muon: self.muon, ..Self::default() };
        for &weight in trained {
            graph.weights[weight.0].tensor = self[weight].convert(DType::F32);
        }

        let (mut renamed, mut thin) = (Vec::<Value>::new(), HashMap::new());
        for node in &self.nodes[..logits.0] {
            graph.layer = node.layer;
            renamed.push(match node.op.with_inputs(|input| renamed[input.0]) {
                // Every row has a target, so none is selected.
                Op::SelectRows { x } => x,
                // The gradients of A and B need the thin product `scale · a · x`, so that product gets a node of its own.
                Op::Linear { x, weight, bias, lora: Some(Lora { a, b, scale }) } => {
                    let product = graph.linear(x, weight, bias);
                    let thin = *thin.entry((a, x)).or_insert_with(|| {
                        let unscaled = graph.linear(x, a, None);
                        graph.scale(unscaled, scale)
                    });
                    let change = graph.linear(thin, b, None);
                    graph.add(product, change)
                }
                op => graph.append(op, node.width, node.layer),
            });
        }
        let (x, forward) = (renamed[x.0], graph.nodes.len());

        let mut wanted: Vec<bool> = Vec::new();
        for node in &graph.nodes {
            let inputs_wanted = node.op.inputs().iter().any(|input| wanted[input.0]);
            wanted.push(inputs_wanted || node.op.weights().iter().any(|weight| trained.contains(weight)));
        }
        let start = graph.append(Op::CrossEntropy { x, head, soft_cap }, graph[x].width, None);
        let mut pass =
            Backward { graph, recompute, wanted, gradients: HashMap::from([(x, start)]), again: HashMap::new(), layer: None };
        (0..forward).rev().try_for_each(|value| pass.visit(Value(value)))?;
        Ok(pass.graph)
    }

    pub(super) fn append(&mut self, op: Op, width: usize, layer: Option<usize>) -> Value {
        let rows = match op {
            Op::Experts(op) => op.rows(self),
            _ => op.inputs().first().map_or(Rows::Tokens, |&x| self[x].rows),
        };
        self.nodes.push(Node { op, width, rows, layer });
        Value(self.nodes.len() - 1)
    }
}

pub(super) struct Backward {
    pub(super) graph: Graph,
    recompute: Recompute,
    /// Whether a forward value depends on a trained weight.
    wanted: Vec<bool>,
    gradients: HashMap<Value, Value>,
    /// The second computation of a forward value.
    again: HashMap<Value, Value>,
    pub(super) layer: Option<usize>,
}

impl Backward {
    /// The gradient rules. All of `y`'s readers come after it, so its gradient is complete by now.
    fn visit(&mut self, y: Value) -> Result<()> {
        let Some(&dy) = self.gradients.get(&y).filter(|_| self.wanted[y.0]) else { return Ok(()) };
        self.layer = self.graph[y].layer;
        match self.graph[y].op.clone() {
            Op::Embed { table, by } => self.accumulate(Some(table), |_| Term::Scatter { dy, by }),
            Op::Linear { x, weight, bias, lora: None } => {
                self.accumulate(Some(weight), |pass| Term::Outer { dy, x: pass.saved(x) });
                self.accumulate(bias, |_| Term::Sum { dy });
                self.flow(x, |_| Op::LinearGrad { dy, weight });
            }
            Op::Norm { x, norm } => {
                self.accumulate(norm.gain, |pass| Term::Gain { dy, x: pass.saved(x), norm });
                self.accumulate(norm.bias, |_| Term::Sum { dy });
                self.flow(x, |pass| Op::NormGrad { dy, x: pass.saved(x), norm });
            }
            Op::Rope { x, rope } => self.flow(x, |_| Op::Rope { x: dy, rope: rope.transposed() }),
            Op::Attention { spec, .. } if !spec.causal => bail!("attention that is not causal has no gradient"),
            Op::Attention { q, k, v, spec } => {
                let (qkv, y) = ([q, k, v].map(|x| self.saved(x)), self.saved(y));
                let dots = self.graph.append(Op::HeadDots { a: dy, b: y }, spec.heads.query, self.layer);
                for (x, of) in [(q, Qkv::Query), (k, Qkv::Key), (v, Qkv::Value)] {
                    self.flow(x, |_| Op::AttentionGrad { of, dy, dots, qkv, y, spec });
                }
                self.accumulate(spec.sinks, |pass| {
                    let terms = Op::AttentionGrad { of: Qkv::Sinks, dy, dots, qkv, y, spec };
                    Term::Sum { dy: pass.graph.append(terms, spec.heads.query, pass.layer) }
                });
            }
            Op::Activate { x, activation } => self.flow(x, |pass| Op::ActivateGrad { dy, x: pass.saved(x), activation }),
            Op::Gated { gate, up, activation } => {
                self.flow(gate, |pass| Op::GateGrad { dy, gate: pass.saved(gate), up: pass.saved(up), activation });
                self.flow(up, |pass| Op::UpGrad { dy, gate: pass.saved(gate), up: pass.saved(up), activation });
            }
            Op::Add { a, b } => [a, b].into_iter().for_each(|x| self.add_gradient(x, dy)),
            Op::Scale { x, factor } => self.flow(x, |_| Op::Scale { x: dy, factor }),
            Op::ScaleBy { x, weight } => {
                self.accumulate(Some(weight), |pass| {
                    let product = Op::Gated { gate: pass.saved(x), up: dy, activation: Activation::Identity };
                    Term::Sum { dy: pass.graph.append(product, pass.graph[x].width, pass.layer) }
                });
                self.flow(x, |_| Op::ScaleBy { x: dy, weight });
            }
            Op::Columns { x, map } => self.flow(x, |_| Op::Columns { x: dy, map: map.transposed() }),
            Op::Experts(op) => self.visit_expert(op, dy),
            Op::Recurrent(Recurrent::Conv { x, conv }) => self.conv(dy, x, conv),
            Op::Recurrent(Recurrent::DeltaRule { inputs, rule }) => self.delta_rule(dy, inputs, rule),
            op => bail!("{} has no gradient", op.name()),
        }
        Ok(())
    }

    pub(super) fn accumulate(&mut self, weight: Option<Weight>, term: impl FnOnce(&mut Self) -> Term) {
        if let Some(weight) = weight.filter(|weight| self.graph.trained.contains(weight)) {
            let term = term(self);
            self.graph.append(Op::Accumulate { weight, term }, 0, self.layer);
        }
    }

    pub(super) fn flow(&mut self, x: Value, rule: impl FnOnce(&mut Self) -> Op) {
        if self.wanted[x.0] {
            let op = rule(self);
            let dx = self.graph.append(op, self.graph[x].width, self.layer);
            self.add_gradient(x, dx);
        }
    }

    fn add_gradient(&mut self, x: Value, dx: Value) {
        let sum = match self.gradients.get(&x) {
            Some(&so_far) => self.graph.append(Op::Add { a: so_far, b: dx }, self.graph[x].width, self.layer),
            None => dx,
        };
        self.gradients.insert(x, sum);
    }

    /// A forward value for the backward pass to read: the original, or a copy that is recomputed here.
    pub(super) fn saved(&mut self, value: Value) -> Value {
        let Node { op, width, layer, .. } = self.graph[value].clone();
        let cheap =
            matches!(op, Op::Recurrent(Recurrent::Conv { .. }) | Op::Norm { .. } | Op::Activate { .. } | Op::Gated { .. });
        // If rounding tipped a near tie the other way, the gradients would be another expert's.
        let is_choice = matches!(op, Op::Experts(ExpertOp::Choose { .. }));
        if !cheap && (self.recompute == Recompute::Cheap || is_choice || layer.is_none() || layer != self.layer) {
            return value;
        }
        if !self.again.contains_key(&value) {
            let op = op.with_inputs(|input| self.saved(input));
            let again = self.graph.append(op, width, self.layer);
            self.again.insert(value, again);
        }
        self.again[&value]
    }
}
