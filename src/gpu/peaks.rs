//! Measures a GPU's limits, with kernels that do nothing but read or multiply.

use super::{
    Device,
    adapter::MatrixUnits,
    shader::{Part, Shader, part},
};
use crate::graph::Peaks;
use anyhow::Result;
use wgpu::{BufferUsages, Features};

const THREADS: usize = 256;
/// Quads that a thread reads.
const READS: usize = 8;
/// Each thread runs the multiplying loop this many times.
const ITERATIONS: usize = 128;

impl Device {
    /// The matrix units are measured only if the device was opened for a variant that uses them.
    pub fn peaks(&self) -> Result<Peaks> {
        // Several times the largest caches, and enough workgroups for many rounds on every core.
        let (bytes, groups) = if self.adapter.is_software() { (32 << 20, 8) } else { (512 << 20, 8192) };
        let readers = self.adapter.binding_limit().min(bytes) as usize / (16 * READS * THREADS);
        let bytes = readers * 16 * READS * THREADS;
        let buffers = [self.buffer(bytes as u64, BufferUsages::STORAGE)?, self.buffer(256, BufferUsages::STORAGE)?];

        let [read, multiply] = plain_shaders();
        let units =
            self.adapter.matrix_units().filter(|_| self.raw.features().contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX));
        let tflop_s = |shader: &Shader, in_turn: usize| -> Result<f64> {
            Ok(self.dispatch_rate(shader, &buffers, groups)? * (2 * groups * ITERATIONS * in_turn) as f64 / 1e12)
        };
        Ok(Peaks {
            gb_s: self.dispatch_rate(&read, &buffers, readers)? * bytes as f64 / 1e9,
            tflop_s: tflop_s(&multiply, 64 * THREADS)?,
            matrix_tflop_s: units
                .map(|units| tflop_s(&matrix_shader(units), THREADS / units.lanes * 4 * units.side.pow(3)))
                .transpose()?,
        })
    }

    fn dispatch_rate(&self, shader: &Shader, buffers: &[wgpu::Buffer; 2], groups: usize) -> Result<f64> {
        let pipeline = self.pipeline(shader)?;
        let entries =
            [0, 1].map(|binding| wgpu::BindGroupEntry { binding, resource: buffers[binding as usize].as_entire_binding() });
        let bindings =
            self.raw.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout: &pipeline.layout, entries: &entries });
        Peaks::rate(|dispatches| {
            let mut encoder = self.encoder();
            let mut pass = encoder.begin_compute_pass(&Default::default());
            pass.set_pipeline(&pipeline.raw);
            pass.set_bind_group(0, &bindings, &[]);
            (0..dispatches).for_each(|_| pass.dispatch_workgroups(groups as u32, 1, 1));
            drop(pass);
            self.wait(self.submit(encoder)?)
        })
    }
}

fn shader(body: Part, iterations: usize) -> Shader {
    Shader {
        parts: vec![part!("peak/common"), body],
        constants: [("ITERATIONS", iterations.into()), ("THREADS", THREADS.into())].into(),
    }
}

pub fn plain_shaders() -> [Shader; 2] {
    [shader(part!("peak/read"), READS), shader(part!("peak/multiply"), ITERATIONS)]
}

pub fn matrix_shader(units: MatrixUnits) -> Shader {
    let mut shader = shader(part!("peak/matrices"), ITERATIONS);
    shader.parts.push(units.types());
    shader.constants.insert("SUBGROUPS", (THREADS / units.lanes).into());
    shader
}
