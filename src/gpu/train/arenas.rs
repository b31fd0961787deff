//! Packs the trained weights into a few large buffers, so that an update takes a few dispatches.
//!
//! Gradients and moments have buffers of the same layout. Padding is zero in all of them, and stays so.

use crate::{
    gpu::{
        buffer::{ALIGNMENT, Buffer, Weights, vector_bytes},
        matrix::{CHUNK, Matrix},
    },
    graph::{Graph, Method, Op, State, Weight},
};
use std::{collections::HashMap, ops::Range};

#[derive(Clone, Default)]
pub struct Arenas {
    pub arenas: Vec<Arena>,
    places: HashMap<Weight, Vec<Place>>,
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
        ((4 * self.rows.len() * self.pitch) as u64).next_multiple_of(ALIGNMENT)
    }
}

impl Arenas {
    pub fn new(graph: &Graph, binding_limit: u64) -> Self {
        let mut arenas = Self::default();
        for op in graph.nodes().iter().map(|node| &node.op) {
            let vectors = match *op {
                Op::Norm { .. } => op.weights(),
                Op::Linear { bias, .. } => bias.into_iter().collect(),
                _ => Vec::new(),
            };
            // A norm binds its gain and bias as one, so both come even if one is frozen. That one gets no gradient.
            if vectors.iter().any(|vector| graph.trained().contains(vector)) {
                let rows = vectors.iter().map(|&vector| (vector, 0..1, vector_bytes(graph, vector) as usize / 4));
                arenas.place(rows.collect(), Method::Adam, binding_limit);
            }
            if let Op::Embed { table: weight, .. } | Op::Linear { weight, .. } | Op::Classify { head: weight, .. } = *op
                && graph.trained().contains(&weight)
            {
                let matrix = Matrix::of(weight);
                for rows in matrix.parts(graph, binding_limit) {
                    arenas.place(vec![(weight, rows, matrix.chunks(graph) * CHUNK)], graph.method(weight), binding_limit);
                }
            }
        }
        arenas
    }

    /// Puts runs of rows side by side, unless they are placed already.
    fn place(&mut self, runs: Vec<(Weight, Range<usize>, usize)>, method: Method, limit: u64) {
        if self.places(runs[0].0).iter().any(|place| place.rows == runs[0].1) {
            return;
        }
        let runs: Vec<_> =
            runs.into_iter().map(|(weight, rows, pitch)| (weight, Place { arena: 0, offset: 0, rows, pitch })).collect();
        let bytes: u64 = runs.iter().map(|(_, place)| place.bytes()).sum();
        let arena =
            self.arenas.iter().position(|arena| arena.method == method && arena.bytes + bytes <= limit).unwrap_or_else(|| {
                self.arenas.push(Arena { bytes: 0, method });
                self.arenas.len() - 1
            });
        for (weight, place) in runs {
            let offset = self.arenas[arena].bytes;
            self.arenas[arena].bytes += place.bytes();
            self.places.entry(weight).or_default().push(Place { arena, offset, ..place });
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

    /// Where `weights` are, if they are trained. In training a matrix has one segment.
    pub fn find(&self, graph: &Graph, weights: &Weights, state: State) -> Option<Buffer> {
        let place = match weights {
            Weights::Matrix { matrix, channels } => {
                self.places(matrix.segments[0].weight).iter().find(|place| place.rows == *channels)
            }
            Weights::Bias(matrix) => self.places(matrix.segments[0].bias?).first(),
            Weights::Vectors(vectors) => self.places(vectors[0]).first(),
        }?;
        Some(self.buffer(place.arena, state).view(place.offset..place.offset + weights.bytes(graph).next_multiple_of(ALIGNMENT)))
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
