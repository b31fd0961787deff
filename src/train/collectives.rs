//! Moves a learner's tensors between ranks, through host memory and in a layout that all back ends share.

use super::group::ProcessGroup;
use crate::graph::{Batch, Graph, Learner, State};
use anyhow::Result;
use std::{panic, sync::mpsc, thread};

/// Submits a step's last `batch`, and leaves the sum of all ranks' gradients in the learner. A second thread reduces each
/// layer's gradients while the backward pass goes on. A rank with no batch adds zeros.
pub fn all_reduce_gradients(group: &ProcessGroup, learner: &mut dyn Learner, graph: &Graph, batch: Option<&Batch>) -> Result<()> {
    let (buckets, (outbox, queue), (results, sums)) = (graph.gradient_groups(), mpsc::channel::<Vec<f32>>(), mpsc::channel());
    thread::scope(|scope| {
        let summing = scope.spawn(move || {
            queue
                .into_iter()
                .try_for_each(|mut gradients| group.all_reduce(&mut gradients).map(|()| drop(results.send(gradients))))
        });
        // Sending fails only if the all-reduce has failed, and its error is the one to report.
        let mut send = move |gradients| drop(outbox.send(gradients));
        match batch {
            Some(batch) => learner.submit_and_send(batch, &mut send)?,
            None => buckets.iter().for_each(|bucket| send(vec![0.0; bucket.values])),
        }
        drop(send);
        for (bucket, sums) in buckets.iter().zip(&sums) {
            let mut rest = &sums[..];
            for &weight in &bucket.weights {
                let (own, others) = rest.split_at(graph[weight].rows() * graph[weight].cols());
                learner.write_state(weight, State::Gradient, own)?;
                rest = others;
            }
        }
        summing.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
    })
}

/// Gives every rank the weights and moments of rank 0.
pub fn broadcast_state(group: &ProcessGroup, learner: &mut dyn Learner, graph: &Graph) -> Result<()> {
    for &weight in graph.trained().iter().filter(|_| group.world_size() > 1) {
        for &state in graph.method(weight).states().iter().filter(|&&state| state != State::Gradient) {
            // Adding −0 changes no bit of any number.
            let nothing = || vec![-0.0; graph[weight].rows() * graph[weight].cols()];
            let mut values = if group.is_main() { learner.read_state(weight, state)? } else { nothing() };
            group.all_reduce(&mut values)?;
            learner.write_state(weight, state, &values)?;
        }
    }
    Ok(())
}
