//! Proof that every compute pass of a step ran.
//!
//! On Metal each pass is a command buffer, and wgpu does not report one that fails. A step's last pass proves itself by
//! writing the step's serial. Each earlier one ends with a dispatch that adds to a counter, which the host compares
//! with its own.

use super::{
    Device,
    buffer::ALIGNMENT,
    pipeline::Pipeline,
    shader::{Shader, part},
};
use anyhow::Result;
use std::sync::Arc;
use wgpu::BufferUsages;

pub struct Breadcrumbs {
    pipeline: Arc<Pipeline>,
    bindings: wgpu::BindGroup,
    pub counter: wgpu::Buffer,
    /// What the counter holds once everything recorded so far has run.
    pub expected: u32,
}

impl Breadcrumbs {
    pub fn new(device: &Device) -> Result<Self> {
        let pipeline = device.pipeline(&Self::shader())?;
        let counter = device.buffer(ALIGNMENT, BufferUsages::STORAGE | BufferUsages::COPY_SRC)?;
        let entries = &[wgpu::BindGroupEntry { binding: 0, resource: counter.as_entire_binding() }];
        let bindings =
            device.raw.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout: &pipeline.layout, entries });
        Ok(Self { pipeline, bindings, counter, expected: 0 })
    }

    pub fn shader() -> Shader {
        Shader { parts: vec![part!("common/breadcrumb")], ..Shader::default() }
    }

    /// Ends a pass that is not its step's last.
    pub fn end(&mut self, pass: Option<wgpu::ComputePass>) {
        let Some(mut pass) = pass else { return };
        pass.set_pipeline(&self.pipeline.raw);
        pass.set_bind_group(0, &self.bindings, &[]);
        pass.dispatch_workgroups(1, 1, 1);
        self.expected = self.expected.wrapping_add(1);
    }
}
