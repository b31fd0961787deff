//! A differentiated graph as launches. Nothing here touches a device.

use super::{arenas::Arenas, table::Layout};
use crate::{
    gpu::{
        fuse::{self, Fusion},
        kernels::{Chooser, Launch, Phase, Prepared, Target, Training, class_of},
        program::{Staged, check_support},
    },
    graph::{Graph, Lesson, Op, Value},
};
use anyhow::{Context, Result};

/// The most bytes of logits at a time: enough rows to fill a large GPU.
const SLICE_BYTES: u64 = 256 << 20;

/// Launches whose temporaries all live at once.
pub struct Stage {
    /// The last op that is done after them. The update and the report have none.
    pub value: Option<Value>,
    pub launches: Vec<Staged>,
}

/// The launches of an update. The other passes run some of them.
pub fn stages(graph: &Graph, lesson: &Lesson, target: Target, fuse: bool) -> Result<(Chooser, Vec<Stage>)> {
    check_support(graph)?;
    let head = graph.nodes().iter().find_map(|node| if let Op::Classify { head, .. } = node.op { Some(head) } else { None });
    let logits = 4 * graph[head.context("only a differentiated graph can be trained")?].rows().next_multiple_of(32) as u64;
    let rows = lesson.rows.next_multiple_of(Layout::ROW_STEP);
    let slice_rows = ((SLICE_BYTES.min(target.binding_limit) / logits) as usize / Layout::ROW_STEP).max(1) * Layout::ROW_STEP;
    let training =
        Training { arenas: Arenas::new(graph, target.binding_limit), layout: Layout { rows, slice_rows: slice_rows.min(rows) } };
    let chooser = Chooser { graph: graph.clone(), target, rows, picks: 0, training: Some(training) };

    let (mut phase, mut prepared) = (Phase::Forward, Prepared::default());
    let mut stages = Vec::new();
    for task in fuse::tasks(graph, if fuse { Fusion::Training } else { Fusion::None }, &[].into()) {
        let node = &graph[task.value];
        let needed = prepared.needed(chooser.launches(&task, class_of(rows))).into_iter();
        let needed = needed.map(|launch| Launch { phase: launch.phase.max(phase), ..launch });
        stages.push(Stage { value: Some(task.value), launches: needed.map(|launch| (node.layer, launch)).collect() });
        if matches!(node.op, Op::Classify { .. }) {
            phase = Phase::Backward;
        }
    }
    for launches in chooser.update()?.into_iter().chain([vec![chooser.report()]]) {
        stages.push(Stage { value: None, launches: launches.into_iter().map(|launch| (None, launch)).collect() });
    }
    Ok((chooser, stages))
}
