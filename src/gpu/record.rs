//! Records a step's dispatches into command buffers, a layer or a few at a time.

use super::{Device, profile::Profiler, program::Dispatch, table::Table};
use anyhow::Result;

/// Workgroups along a grid's first dimension, which holds at most 65,535. `shaders/common/step.wgsl` unfolds it.
const FOLD: usize = 32768;

pub struct Recorded {
    /// It holds the last layers, and is not yet submitted.
    pub encoder: wgpu::CommandEncoder,
    pub dispatches: usize,
    pub layer_dispatches: usize,
}

/// Records into `encoder`, and submits it and starts another after every `layers_per_submission` layers.
pub fn record(
    device: &Device,
    mut encoder: wgpu::CommandEncoder,
    dispatches: &[Dispatch],
    table: &Table,
    layers_per_submission: usize,
    mut profiler: Option<&mut Profiler>,
) -> Result<Recorded> {
    let groups = |dispatch: &Dispatch| table.count(dispatch.grid.count).div_ceil(dispatch.grid.per) * dispatch.grid.times;
    let (mut total, mut most) = (0, 0);
    let mut pass = None;
    for (index, layer) in dispatches.chunk_by(|a, b| a.layer == b.layer).enumerate() {
        if index > 0 && index % layers_per_submission == 0 {
            pass = None;
            device.submit(std::mem::replace(&mut encoder, device.encoder()))?;
        }
        let before = total;
        for dispatch in layer.iter().filter(|dispatch| groups(dispatch) > 0) {
            // Timestamps are portable only at the ends of a pass.
            let timestamp_writes = profiler.as_deref_mut().map(|profiler| profiler.timestamps(&dispatch.name));
            if timestamp_writes.is_some() {
                pass = None;
            }
            let descriptor = wgpu::ComputePassDescriptor { label: None, timestamp_writes };
            let pass = pass.get_or_insert_with(|| encoder.begin_compute_pass(&descriptor).forget_lifetime());
            pass.set_pipeline(&dispatch.pipeline);
            pass.set_bind_group(0, &dispatch.bindings, &[]);
            pass.dispatch_workgroups(groups(dispatch).min(FOLD) as u32, groups(dispatch).div_ceil(FOLD) as u32, 1);
            total += 1;
        }
        if layer[0].layer.is_some() {
            most = most.max(total - before);
        }
    }
    drop(pass);
    Ok(Recorded { encoder, dispatches: total, layer_dispatches: most })
}
