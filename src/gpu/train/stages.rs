//! A differentiated graph as launches. Nothing here touches a device.

use crate::{
    gpu::{
        arenas::Arenas,
        fuse::{self, Fusion},
        kernels::{KernelSelector, Launch, Phase, Prepared, Target, Training, class_of, fuse_preparations},
        program::{Staged, check_support},
        train_table::Layout,
    },
    graph::{CacheType, Graph, Op, TrainSettings, Value},
};
use anyhow::{Context, Result};

/// The head computes about this many bytes of logits at a time, which is enough rows to fill a large GPU.
const SLICE_BYTES: u64 = 256 << 20;

/// Launches whose temporaries all live at once.
pub struct Stage {
    /// This is the last op that the launches complete. The update and the report have none.
    pub value: Option<Value>,
    pub launches: Vec<Staged>,
}

/// Returns the launches of a whole step: forward, backward, update and report. Other passes run only some of these phases.
pub fn stages(graph: &Graph, train_settings: &TrainSettings, target: Target, fuse: bool) -> Result<(KernelSelector, Vec<Stage>)> {
    check_support(graph)?;
    let head = graph.nodes().iter().find_map(|node| if let Op::CrossEntropy { head, .. } = node.op { Some(head) } else { None });
    let head = head.context("only a differentiated graph can be trained")?;
    let logits = 4 * graph[head].rows().next_multiple_of(32) as u64;
    // Each slice reads and writes all of a trained head's gradient, so a large vocabulary must not make the slices short.
    let slice_bytes = SLICE_BYTES.max(if graph.trained().contains(&head) { 1024 * logits } else { 0 });
    let rows = train_settings.rows.next_multiple_of(Layout::ROW_STEP);
    let slice_rows = ((slice_bytes.min(target.binding_limit) / logits) as usize / Layout::ROW_STEP).max(1) * Layout::ROW_STEP;
    let layout = Layout { rows, slice_rows: slice_rows.min(rows) };

    let (tasks, joined) =
        if fuse { fuse::training_tasks(graph, target.binding_limit) } else { (fuse::tasks(graph, Fusion::None), Vec::new()) };
    let mut backward = graph.nodes().iter().skip_while(|node| !matches!(node.op, Op::CrossEntropy { .. }));
    let recomputes_layers = backward.any(|node| matches!(node.op, Op::Linear { .. }));
    let in_f16 = target.product_units().is_some();
    let arenas = Arenas::new(graph, &joined, target.binding_limit, in_f16);
    let training = Training { arenas, layout, keeps_prepared_rows: in_f16 && !recomputes_layers };
    let selector =
        KernelSelector { graph: graph.clone(), target, rows, picks: 0, cache: CacheType::F32, training: Some(training) };

    let mut prepared = Prepared::default();
    let mut lowered = Vec::from_iter(tasks.iter().map(|task| prepared.needed(selector.launches(task, class_of(rows)))));
    fuse_preparations(&mut lowered);
    let (mut phase, mut stages) = (Phase::Forward, Vec::new());
    for (task, launches) in tasks.iter().zip(lowered) {
        let node = &graph[task.value];
        let launches = launches.into_iter().map(|launch| (node.layer, Launch { phase: launch.phase.max(phase), ..launch }));
        stages.push(Stage { value: Some(task.value), launches: launches.collect() });
        if matches!(node.op, Op::CrossEntropy { .. }) {
            phase = Phase::Backward;
        }
    }
    for launches in selector.update()?.into_iter().chain([vec![selector.report()]]) {
        stages.push(Stage { value: None, launches: launches.into_iter().map(|launch| (None, launch)).collect() });
    }
    Ok((selector, stages))
}
