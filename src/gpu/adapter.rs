//! Finding the GPUs of this machine.

use super::{
    Variant, Variants,
    shader::{Part, part},
    tune::Findings,
};
use std::sync::{Arc, Mutex};
use wgpu::{Backend, CooperativeScalarType, DeviceType, Features};

/// The PCI vendor id.
pub(super) const NVIDIA: u32 = 0x10de;

/// A GPU, or a driver that imitates one, before it is opened.
#[derive(Clone)]
pub struct Adapter {
    pub(super) raw: wgpu::Adapter,
    pub(super) info: wgpu::AdapterInfo,
    /// What [`super::Tuning`] could not save. Clones share it, and so do the devices that are opened from them.
    pub(super) unsaved: Arc<Mutex<Option<Findings>>>,
}

/// How a device's matrix units are driven.
#[derive(Clone, Copy, Debug)]
pub(super) struct MatrixUnits {
    /// Rows and columns of one matrix.
    pub side: usize,
    /// The widest subgroup that a pipeline may get.
    pub lanes: usize,
    pub scalar_pointers: bool,
}

impl MatrixUnits {
    /// The part that names their types.
    pub fn types(self) -> Part {
        if self.side == 16 { part!("matmul/coop_16") } else { part!("matmul/coop_8") }
    }
}

impl Adapter {
    /// Every adapter, best first. The list is empty where there is no driver. `WGPU_BACKEND` limits the APIs.
    pub fn list() -> Vec<Self> {
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
        let found = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::all()));
        let mut adapters: Vec<_> =
            found.into_iter().map(|raw| Self { info: raw.get_info(), raw, unsaved: Arc::default() }).collect();
        let kinds =
            [DeviceType::DiscreteGpu, DeviceType::IntegratedGpu, DeviceType::VirtualGpu, DeviceType::Other, DeviceType::Cpu];
        // Of two APIs for one GPU, DX12 is the one without matrix units.
        adapters.sort_by_key(|Self { info, .. }| {
            (kinds.iter().position(|&kind| kind == info.device_type), info.backend == Backend::Dx12)
        });
        adapters
    }

    /// With its API, as in `Apple M2 (Metal)`.
    pub fn name(&self) -> String {
        format!("{} ({:?})", self.info.name, self.info.backend)
    }

    /// Its name and version. It may be empty.
    pub fn driver(&self) -> String {
        format!("{} {}", self.info.driver, self.info.driver_info).trim().to_owned()
    }

    /// Whether it runs on the CPU, as lavapipe does.
    pub fn is_software(&self) -> bool {
        self.info.device_type == DeviceType::Cpu
    }

    /// Whether both are one kind of GPU, such as discrete, behind one API.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        (self.info.device_type, self.info.backend) == (other.info.device_type, other.info.backend)
    }

    pub(crate) fn has_own_memory(&self) -> bool {
        self.info.device_type == DeviceType::DiscreteGpu
    }

    /// The most bytes that a shader can see of one buffer.
    pub fn binding_limit(&self) -> u64 {
        let limits = self.raw.limits();
        // Shaders index with 32 bits, and some drivers' byte offsets are signed.
        limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(i32::MAX as u64)
    }

    /// The narrowest and widest subgroup.
    pub fn subgroup_widths(&self) -> (u32, u32) {
        (self.info.subgroup_min_size, self.info.subgroup_max_size)
    }

    /// The fast variants that it has the features for.
    pub(crate) fn variants(&self) -> Variants {
        let supported = |variant: &Variant| match variant {
            Variant::Subgroup => self.raw.features().contains(Features::SUBGROUP),
            Variant::Coop => self.matrix_units().is_some(),
            Variant::CoopAttention => self.matrix_units().is_some_and(|units| units.lanes <= 64),
            // Where there is no such instruction, naga emulates it.
            Variant::Dot4 | Variant::Dot4Tiled => true,
        };
        Variant::ALL.into_iter().filter(supported).collect()
    }

    /// The variants that are faster on this class of GPU, if one of the class has been timed.
    pub(crate) fn known_winners(&self) -> Option<Variants> {
        let winners = Variants::from([Variant::Subgroup, Variant::Dot4, Variant::Coop, Variant::CoopAttention]);
        (self.info.vendor == NVIDIA && self.variants().is_superset(&winners)).then_some(winners)
    }

    pub(super) fn matrix_units(&self) -> Option<MatrixUnits> {
        let needed = Features::SUBGROUP | Features::SHADER_F16 | Features::EXPERIMENTAL_COOPERATIVE_MATRIX;
        if !self.raw.features().contains(needed) {
            return None;
        }
        let shapes = self.raw.cooperative_matrix_properties();
        let side = [16, 8].into_iter().find(|&side| {
            shapes.iter().any(|shape| {
                [shape.m_size, shape.n_size, shape.k_size] == [side; 3]
                    && (shape.ab_type, shape.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32)
            })
        })?;
        // Lavapipe lists its matrices at every vector width. At any but their own, it cannot be opened or it crashes.
        if self.is_software() && self.info.subgroup_max_size != side {
            return None;
        }
        // Metal reports a range, but every GPU on which it has matrices runs 32 lanes.
        let metal = self.info.backend == Backend::Metal;
        let lanes = if metal { 32 } else { self.info.subgroup_max_size as usize };
        Some(MatrixUnits { side: side as usize, lanes, scalar_pointers: metal })
    }
}
