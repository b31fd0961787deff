//! Packs the trained weights into a few large buffers, so that an update takes a few dispatches.
//!
//! Gradients and moments have buffers of the same layout. Padding is zero in all of them, and stays so. Where
//! the matrix units are used, matrices also have a copy in f16, in that layout at half the size.

use crate::{
    gpu::{
        buffer::{ALIGNMENT, Buffer, Weights, vector_bytes},
        matrix::{CHUNK, Matrix},
    },
    graph::{ExpertOp, Graph, Method, Op, State, Weight},
};
use std::{collections::HashMap, ops::Range};

#[derive(Clone, Default)]
pub struct Arenas {
    pub arenas: Vec<Arena>,
    places: HashMap<Weight, Vec<Place>>,
    f16_copies: bool,
}

#[derive(Clone, Copy)]
pub struct Arena {
    pub bytes: u64,
    pub method: Method,
}

/// Where some rows of a weight are.
#[derive(Clone)]
pub struct Place {
    arena: usize,
    offset: u64,
    /// They may reach past the weight's last row.
    pub rows: Range<usize>,
    /// Floats from one row to the next.
    pub pitch: usize,
}

impl Place {
    fn bytes(&self) -> u64 {
        (4 * self.rows.len() * self.pitch) as u64
    }
}

impl Arenas {
    /// The segments of each of the `joined` matrices lie side by side, and so do their biases.
    pub fn new(graph: &Graph, joined: &[Matrix], binding_limit: u64, f16_copies: bool) -> Self {
        let mut arenas = Self { f16_copies, ..Self::default() };
        for matrix in joined.iter().filter(|matrix| graph.trained().contains(&matrix.segments[0].weight)) {
            let (segments, pitch) = (matrix.segments.iter(), matrix.chunks(graph) * CHUNK);
            let weights = segments.clone().map(|segment| (segment.weight, 0..graph[segment.weight].rows(), pitch));
            arenas.place(weights.collect(), graph.method(matrix.segments[0].weight), binding_limit);
            if matrix.has_bias() {
                let biases = segments.filter_map(|segment| segment.bias).map(|bias| (bias, 0..1, graph[bias].cols()));
                arenas.place(biases.collect(), Method::Adam, binding_limit);
            }
        }
        for op in graph.nodes().iter().map(|node| &node.op) {
            let vectors = match *op {
                Op::Norm { .. } | Op::ScaleBy { .. } | Op::Recurrent(_) | Op::Attention { .. } => op.weights(),
                Op::Linear { bias, .. } => bias.into_iter().collect(),
                Op::Experts(op) => op.vector().into_iter().collect(),
                _ => Vec::new(),
            };
            // A norm binds its gain and bias as one, so both come even if one is frozen. That one gets no gradient.
            if vectors.iter().any(|vector| graph.trained().contains(vector)) {
                // A convolution's weight decays. It then lies among matrices, which must stay aligned in the f16 copy.
                let (method, step) = if graph.decays(vectors[0]) { (Method::AdamW, 2 * ALIGNMENT) } else { (Method::Adam, 1) };
                let floats = |vector| vector_bytes(graph, vector).next_multiple_of(step) as usize / 4;
                arenas.place(vectors.iter().map(|&vector| (vector, 0..1, floats(vector))).collect(), method, binding_limit);
            }
            let (weight, experts) = match *op {
                Op::Embed { table: weight, .. } | Op::Linear { weight, .. } | Op::CrossEntropy { head: weight, .. } => {
                    (weight, None)
                }
                Op::Experts(ExpertOp::Linear { weight, choice, .. }) => (weight, Some(graph.expert_count(choice))),
                _ => continue,
            };
            if graph.trained().contains(&weight) {
                let matrix = Matrix::of(weight);
                let parts = match experts {
                    Some(count) => matrix.expert_parts(graph, count, binding_limit).into_iter().map(|(_, rows)| rows).collect(),
                    None => matrix.parts(graph, binding_limit),
                };
                for rows in parts {
                    arenas.place(vec![(weight, rows, matrix.chunks(graph) * CHUNK)], graph.method(weight), binding_limit);
                }
            }
        }
        arenas
    }

    /// Puts runs of rows side by side, unless they are placed already.
    fn place(&mut self, runs: Vec<(Weight, Range<usize>, usize)>, method: Method, limit: u64) {
        if self.places(runs[0].0).iter().any(|place| place.rows.start == runs[0].1.start) {
            return;
        }
        let runs: Vec<_> =
            runs.into_iter().map(|(weight, rows, pitch)| (weight, Place { arena: 0, offset: 0, rows, pitch })).collect();
        let bytes = runs.iter().map(|(_, place)| place.bytes()).sum::<u64>().next_multiple_of(ALIGNMENT);
        let arena =
            self.arenas.iter().position(|arena| arena.method == method && arena.bytes + bytes <= limit).unwrap_or_else(|| {
                self.arenas.push(Arena { bytes: 0, method });
                self.arenas.len() - 1
            });
        let mut offset = self.arenas[arena].bytes;
        self.arenas[arena].bytes += bytes;
        for (weight, place) in runs {
            let end = offset + place.bytes();
            self.places.entry(weight).or_default().push(Place { arena, offset, ..place });
            offset = end;
        }
    }

    /// Empty for a weight that is in no arena.
    pub fn places(&self, weight: Weight) -> &[Place] {
        self.places.get(&weight).map_or(&[], Vec::as_slice)
    }

    pub fn weights(&self) -> impl Iterator<Item = Weight> {
        self.places.keys().copied()
    }

    pub fn method(&self, place: &Place) -> Method {
        self.arenas[place.arena].method
    }

    pub fn buffer(&self, arena: usize, state: State) -> Buffer {
        Buffer::Lasting { role: role(state), index: arena, bytes: self.arenas[arena].bytes }
    }

    pub fn view(&self, place: &Place, state: State) -> Buffer {
        self.buffer(place.arena, state).view(place.offset..place.offset + place.bytes())
    }

    /// The f16 copy of an arena. Four rows of 32 floats are 512 bytes, so a matrix stays aligned in it.
    pub fn f16_copy(&self, arena: usize) -> Option<Buffer> {
        let Arena { bytes, method } = self.arenas[arena];
        (self.f16_copies && method != Method::Adam).then_some(Buffer::Lasting {
            role: "f16 copy",
            index: arena,
            bytes: bytes / 2,
        })
    }

    pub fn f16_view(&self, place: &Place) -> Option<Buffer> {
        Some(self.f16_copy(place.arena)?.view(place.offset / 2..(place.offset + place.bytes()) / 2))
    }

    /// Where `weights` are, if they are trained.
    pub fn find(&self, graph: &Graph, weights: &Weights, state: State) -> Option<Buffer> {
        let (arena, bytes) = self.locate(graph, weights)?;
        Some(self.buffer(arena, state).view(bytes))
    }

    pub fn find_f16_copy(&self, graph: &Graph, weights: &Weights) -> Option<Buffer> {
        let (arena, bytes) = self.locate(graph, weights)?;
        Some(self.f16_copy(arena)?.view(bytes.start / 2..bytes.end / 2))
    }

    fn locate(&self, graph: &Graph, weights: &Weights) -> Option<(usize, Range<u64>)> {
        let place = match weights {
            Weights::Matrix { matrix, channels } => {
                self.places(matrix.segments[0].weight).iter().find(|place| place.rows.start == channels.start)
            }
            Weights::Bias(matrix) => self.places(matrix.segments[0].bias?).first(),
            Weights::Vectors(vectors) => self.places(vectors[0]).first(),
        }?;
        Some((place.arena, place.offset..place.offset + weights.bytes(graph).next_multiple_of(ALIGNMENT)))
    }
}

/// Also its name in the update's shaders.
pub fn role(state: State) -> &'static str {
    match state {
        State::Weights => "weights",
        State::Gradient => "gradient",
        State::Mean => "mean",
        State::Variance => "variance",
    }
}
