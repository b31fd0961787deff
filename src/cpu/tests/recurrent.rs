//! The recurrent ops against their formulas, token by token in f64.

use super::{
    gradients::{check, linear},
    learner::{batch, trainable},
    *,
};
use crate::{
    graph::{ConvKind, DeltaHeads, Op, Recompute, Recurrent, StateSlots},
    verify::recurrent::{add_conv, add_delta_rule},
};

const VOCAB: usize = 50;

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// The results of `op` for one sequence, given its rows of each input.
pub fn by_formula<'a>(op: Recurrent, weights: &[Vec<f64>], input: impl Fn(Value) -> &'a [Vec<f64>]) -> Vec<Vec<f64>> {
    match op {
        Recurrent::Conv { x, conv } => {
            let (x, channels, gated) = (input(x), conv.channels, conv.kind == ConvKind::Gated);
            let result = |t: usize, c: usize| {
                let taps = weights[conv.weight.0][c * conv.taps..][..conv.taps].iter().rev();
                let sum: f64 =
                    taps.zip(x[..=t].iter().rev()).map(|(w, x)| w * x[c] * if gated { x[2 * channels + c] } else { 1.0 }).sum();
                sum * if gated { x[t][channels + c] } else { sigmoid(sum) }
            };
            (0..x.len()).map(|t| (0..channels).map(|c| result(t, c)).collect()).collect()
        }
        Recurrent::DeltaRule { inputs, rule } => {
            let ([qkv, b, a], DeltaHeads { key, value, key_size, value_size, tiled }) = (inputs.map(input), rule.heads);
            let mut y = vec![Vec::new(); qkv.len()];
            for head in 0..value {
                let (key_head, mut columns) =
                    (if tiled { head % key } else { head * key / value }, vec![vec![0.0; key_size]; value_size]);
                for (t, y) in y.iter_mut().enumerate() {
                    let [q, k] = [key_head, key + key_head].map(|at| {
                        let x = &qkv[t][at * key_size..][..key_size];
                        let norm = (x.iter().map(|x| x * x).sum::<f64>() + 1e-6).sqrt();
                        Vec::from_iter(x.iter().map(|x| x / norm))
                    });
                    let softplus = (a[t][head] + weights[rule.dt_bias.0][head]).exp().ln_1p();
                    let alpha = (-weights[rule.a_log.0][head].exp() * softplus).exp();
                    for (column, v) in columns.iter_mut().zip(&qkv[t][2 * key * key_size + head * value_size..]) {
                        let u = sigmoid(b[t][head]) * (v - alpha * column.iter().zip(&k).map(|(s, k)| s * k).sum::<f64>());
                        column.iter_mut().zip(&k).for_each(|(s, k)| *s = alpha * *s + k * u);
                        y.push(column.iter().zip(&q).map(|(s, q)| s * q).sum::<f64>() / (key_size as f64).sqrt());
                    }
                }
            }
            y
        }
        _ => unreachable!(),
    }
}

/// Graphs whose last op is recurrent, and reads embeddings.
fn single_ops() -> Vec<Graph> {
    let mut rng = Rng::with_seed(21);
    let convs = [(5, 2, ConvKind::Silu), (277, 4, ConvKind::Silu), (19, 7, ConvKind::Gated)].map(|(channels, taps, kind)| {
        let (mut g, width) = (Graph::default(), channels * kind.parts());
        let x = input(&mut g, width, &random(&mut rng, VOCAB * width, 1.0));
        add_conv(&mut g, x, taps, kind);
        g
    });
    let rules = [(2, 4, 5, 19, false), (2, 6, 18, 3, true)].map(|(key, value, key_size, value_size, tiled)| {
        let (mut g, heads) = (Graph::default(), DeltaHeads { key, value, key_size, value_size, tiled });
        let inputs = [(heads.qkv_width(), 1.0), (value, 4.0), (value, 4.0)]
            .map(|(width, size)| input(&mut g, width, &random(&mut rng, VOCAB * width, size)));
        add_delta_rule(&mut g, inputs, heads);
        g
    });
    convs.into_iter().chain(rules).collect()
}

/// Runs the tokens `0..VOCAB` in spans of these lengths, each after another sequence's rows and on to a new slot if it is long.
fn in_spans(cpu: &mut Cpu, graph: &Graph, lengths: &[usize]) -> Vec<f32> {
    let (mut results, mut slot, pages) = (Vec::new(), 1, Vec::from_iter(0..8));
    for (index, &length) in lengths.iter().enumerate() {
        let (mut step, position) = (Step::default(), lengths[..index].iter().sum());
        step.push((0..index as u32 + 1).map(Token::Id), 0, &pages);
        let state = StateSlots { from: slot, to: if length > 2 { 3 - slot } else { slot } };
        step.push_with((position as u32..).take(length).map(Token::Id), position, &pages[4..], &[], state);
        results.extend(&run(cpu, graph, &step).0[(index + 1) * graph[graph.logits()].width..]);
        slot = state.to;
    }
    results
}

#[test]
fn results_follow_the_formulas_and_keep_their_bits_however_a_sequence_is_cut() {
    for graph in single_ops() {
        let weights = widened(&graph);
        let tables = Vec::from_iter(
            graph.nodes().iter().zip(&weights).map(|(node, w)| Vec::from_iter(w.chunks(node.width).map(Vec::from))),
        );
        let Op::Recurrent(op) = graph[graph.logits()].op else { unreachable!() };
        let expected = Vec::from_iter(by_formula(op, &weights, |x| &tables[x.0]).concat().into_iter().map(|y| (y, 2e-6)));
        for level in levels() {
            let settings = Settings { states: 3, ..settings(Math::Exact) };
            let [mut one, mut three] = [1, 3].map(|threads| Cpu::on(&graph, &settings, level, threads).unwrap());
            let whole = in_spans(&mut one, &graph, &[VOCAB]);
            assert_close(&whole, &expected, &format!("{op:?} on {}", one.device()));
            // The second run starts on slots that the first has left full.
            assert!(in_spans(&mut three, &graph, &[1, 2, 12, 1, 1, 20, 13]) == whole, "{op:?}");
            assert!(in_spans(&mut one, &graph, &[16, 34]) == whole, "{op:?}");
        }
    }
}

#[test]
fn gradients_follow_the_formulas_on_packed_sequences() {
    for (tiled, recompute) in [(false, Recompute::Cheap), (true, Recompute::Layers)] {
        let (mut rng, mut graph) = (Rng::with_seed(22), Graph::default());
        let (key_size, value_size) = if tiled { (18, 3) } else { (5, 17) };
        let (g, heads) = (&mut graph, DeltaHeads { key: 2, value: 4, key_size, value_size, tiled });
        let x = input(g, 7, &random(&mut rng, 20 * 7, 1.0));
        g.set_layer(Some(0));
        let x = linear(g, &mut rng, x, 3 * 18);
        let x = add_conv(g, x, 3, ConvKind::Gated);
        let [qkv, b, a] = [heads.qkv_width(), 4, 4].map(|width| linear(g, &mut rng, x, width));
        let qkv = add_conv(g, qkv, 4, ConvKind::Silu);
        let x = add_delta_rule(g, [qkv, b, a], heads);
        g.set_layer(None);
        linear(g, &mut rng, x, 20);
        check(&graph, &trainable(&graph, recompute), &batch(5, 20, &[37, 1, 16, 2]), &format!("{heads:?}"));
    }
}
