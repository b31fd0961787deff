//! How much memory a GPU's driver grants. wgpu does not report it, so this asks each API itself.

use super::Adapter;
use crate::graph::Footprint;
use wgpu::DeviceType;

/// One kind of memory.
#[derive(Clone, Copy, Debug)]
struct Heap {
    /// Buffers for shaders are allocated here.
    device_local: bool,
    /// What the driver grants this process, beside what others use.
    granted: u64,
}

impl Adapter {
    /// The bytes that a model may use by default.
    pub fn memory(&self) -> u64 {
        budget(self.info.device_type, &self.heaps(), Footprint::shared_budget)
    }

    #[cfg(not(target_vendor = "apple"))]
    fn heaps(&self) -> Vec<Heap> {
        let heaps = self.vulkan_heaps();
        #[cfg(windows)]
        let heaps = heaps.or_else(|| self.dx12_heaps());
        heaps.unwrap_or_default()
    }

    #[cfg(not(target_vendor = "apple"))]
    #[expect(unsafe_code)]
    fn vulkan_heaps(&self) -> Option<Vec<Heap>> {
        use ash::vk;
        // SAFETY: the handles are only queried, while `self` keeps them alive.
        let adapter = unsafe { self.raw.as_hal::<wgpu::hal::api::Vulkan>() }?;
        let (instance, device) = (adapter.shared_instance(), adapter.raw_physical_device());
        let mut budgets = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        if instance.instance_api_version() >= vk::API_VERSION_1_1
            && adapter.physical_device_capabilities().supports_extension(ash::ext::memory_budget::NAME)
        {
            let mut query = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budgets);
            // SAFETY: as above, and the driver has this call and this extension.
            unsafe { instance.raw_instance().get_physical_device_memory_properties2(device, &mut query) };
        }
        // SAFETY: as above.
        let memory = unsafe { instance.raw_instance().get_physical_device_memory_properties(device) };
        let heaps = memory.memory_heaps_as_slice().iter().zip(budgets.heap_budget).map(|(heap, budget)| Heap {
            device_local: heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL),
            // Where the driver has no budget to give, the desktop is left a share.
            granted: if budget > 0 { budget } else { heap.size / 20 * 19 },
        });
        Some(heaps.collect())
    }

    #[cfg(windows)]
    #[expect(unsafe_code)]
    fn dx12_heaps(&self) -> Option<Vec<Heap>> {
        // SAFETY: the handle is only queried, while `self` keeps it alive.
        let adapter = unsafe { self.raw.as_hal::<wgpu::hal::api::Dx12>() }?;
        // The default group of segments is the local one, which on an integrated GPU is all that it may use.
        let memory = adapter.raw_adapter().query_video_memory_info(Default::default()).ok()?;
        Some(vec![Heap { device_local: true, granted: memory.Budget }])
    }

    #[cfg(target_vendor = "apple")]
    #[expect(unsafe_code)]
    fn heaps(&self) -> Vec<Heap> {
        use objc2_metal::MTLDevice;
        // SAFETY: the handle is only queried, while `self` keeps it alive.
        let adapter = unsafe { self.raw.as_hal::<wgpu::hal::api::Metal>() };
        let granted = adapter.map(|adapter| adapter.raw_device().recommendedMaxWorkingSetSize()).filter(|&bytes| bytes > 0);
        Vec::from_iter(granted.map(|granted| Heap { device_local: true, granted }))
    }
}

/// `shared` gives the share of the machine's own memory that a model may take.
fn budget(kind: DeviceType, heaps: &[Heap], shared: impl Fn() -> u64) -> u64 {
    // The rest is for compiled kernels, uploads and the allocator's gaps.
    let usable = |heap: &Heap| heap.granted / 20 * 19;
    match (kind, heaps.iter().filter(|heap| heap.device_local).map(usable).max()) {
        // Where the size is unknown, a failed allocation tells.
        (DeviceType::DiscreteGpu, local) => local.unwrap_or(u64::MAX),
        (DeviceType::Cpu, _) | (_, None) => shared(),
        // The firmware may set only a little memory aside for an integrated GPU. Its driver then borrows the machine's.
        (_, Some(local)) => local.max(shared().min(heaps.iter().map(usable).sum())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_budget_is_what_the_driver_grants() {
        // In units of 100 MB: the local heap, the other heap, 60% of the machine's memory, and the budget.
        let machines = [
            ("a card of which another program uses a third", DeviceType::DiscreteGpu, [160, 320, 400], 152),
            ("96 of 128 GB set aside", DeviceType::IntegratedGpu, [960, 160, 192], 912),
            ("2 of 32 GB set aside", DeviceType::IntegratedGpu, [20, 160, 180], 171),
            ("2 of 16 GB set aside, and a generous driver", DeviceType::IntegratedGpu, [20, 120, 84], 84),
            ("a driver that grants a quarter of 16 GB", DeviceType::IntegratedGpu, [40, 0, 96], 38),
            ("lavapipe", DeviceType::Cpu, [20, 0, 96], 96),
        ];
        for (machine, kind, [local, other, shared], expected) in machines {
            let heaps = [Heap { device_local: false, granted: other }, Heap { device_local: true, granted: local }];
            assert_eq!(budget(kind, &heaps, || shared), expected, "{machine}");
        }
    }

    #[test]
    fn the_driver_names_its_memory() {
        let heaps = Adapter::list()[0].heaps();
        assert!(heaps.iter().any(|heap| heap.device_local && heap.granted >= 128 << 20), "{heaps:?}");
    }
}
