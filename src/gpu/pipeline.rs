//! Compiles shaders, each once for a device.

use super::shader::{Binding, Shader};
use anyhow::{Context, Result};
use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

pub struct Pipeline {
    pub raw: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
    pub bindings: Vec<Binding>,
}

#[derive(Default)]
pub struct Pipelines {
    compiled: Mutex<HashMap<Shader, Arc<Pipeline>>>,
    /// Keep wgpu's bounds checks, loop counters and zeroing, which cost time in every dispatch.
    pub checked: bool,
    /// Rewrites every shader, to plant a fault or to emulate what the adapter lacks.
    #[cfg(test)]
    pub rewrite: Option<Box<dyn Fn(String) -> String + Send + Sync>>,
}

impl Pipelines {
    /// `check` fails if `device` has reported an error, as it does for a shader that it cannot compile.
    pub fn get(&self, device: &wgpu::Device, shader: &Shader, check: impl Fn() -> Result<()>) -> Result<Arc<Pipeline>> {
        if let Some(pipeline) = self.compiled().get(shader) {
            return Ok(pipeline.clone());
        }
        let pipeline = Arc::new(self.compile(device, shader));
        check().with_context(|| format!("cannot compile {:?}", Vec::from_iter(shader.parts.iter().map(|part| part.name))))?;
        self.compiled().insert(shader.clone(), pipeline.clone());
        Ok(pipeline)
    }

    fn compiled(&self) -> MutexGuard<'_, HashMap<Shader, Arc<Pipeline>>> {
        self.compiled.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[expect(unsafe_code)]
    fn compile(&self, device: &wgpu::Device, shader: &Shader) -> Pipeline {
        let (source, bindings) = shader.assemble();
        #[cfg(test)]
        let source = self.rewrite.iter().fold(source, |source, rewrite| rewrite(source));
        let checked = self.checked;
        let checks = if checked { wgpu::ShaderRuntimeChecks::checked() } else { wgpu::ShaderRuntimeChecks::unchecked() };
        let descriptor = wgpu::ShaderModuleDescriptor { label: None, source: wgpu::ShaderSource::Wgsl(source.into()) };
        // SAFETY: the kernels' loops end, and their indices come from the graph's shapes and from a step or batch that
        // has been checked. The kernel tests run them with and without the checks.
        let module = unsafe { device.create_shader_module_trusted(descriptor, checks) };

        let entry = |binding: &Binding| wgpu::BindGroupLayoutEntry {
            binding: binding.index,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only: !binding.writes },
                has_dynamic_offset: false,
                // A known size spares wgpu a check at every dispatch.
                min_binding_size: wgpu::BufferSize::new(super::buffer::ALIGNMENT),
            },
            count: None,
        };
        let entries: Vec<_> = bindings.iter().map(entry).collect();
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries });
        let layouts = wgpu::PipelineLayoutDescriptor { label: None, bind_group_layouts: &[Some(&layout)], immediate_size: 0 };
        let raw = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: Some(&device.create_pipeline_layout(&layouts)),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions { constants: &[], zero_initialize_workgroup_memory: checked },
            cache: None,
        });
        Pipeline { raw, layout, bindings }
    }
}
