//! AMD's compiler in Mesa, which compiles for a card that is not there. wgpu cannot open such a card, so this is bare Vulkan.
#![expect(unsafe_code)]

use super::{Kernel, MatrixUnits, kernels};
use crate::gpu::{
    shader::{Part, Shader},
    tests::translation::parse,
};
use ash::{khr::pipeline_executable_properties, vk};
use naga::back::spv;
use rayon::prelude::*;
use std::collections::HashMap;

/// Its array is too large for registers.
const SPILLER: &str = "@group(0) @binding(0) var<storage, read_write> y: array<u32>;
    @compute @workgroup_size(32) fn main(@builtin(local_invocation_index) thread: u32) {
        var sums: array<u32, 300>;
        for (var i = 0u; i < y[0]; i++) { sums[y[i + thread]] += i; }
        y[thread] = sums[y[thread]];
    }";

/// Its Vulkan objects last until the process ends.
struct Compiler {
    _library: ash::Entry,
    device: ash::Device,
    executables: pipeline_executable_properties::Device,
}

impl Compiler {
    fn open() -> Self {
        let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_3);
        let extensions = [pipeline_executable_properties::NAME, ash::khr::cooperative_matrix::NAME].map(|name| name.as_ptr());
        let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])];
        // wgpu always asks for this, and it changes the code.
        let features = vk::PhysicalDeviceFeatures::default().robust_buffer_access(true);
        let mut statistics = vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR::default().pipeline_executable_info(true);
        let info = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_extension_names(&extensions)
            .enabled_features(&features)
            .push_next(&mut statistics);
        // SAFETY: each description outlives its call, and no object is ever destroyed.
        unsafe {
            let library = ash::Entry::load().unwrap();
            let instance =
                library.create_instance(&vk::InstanceCreateInfo::default().application_info(&application), None).unwrap();
            let card = instance.enumerate_physical_devices().unwrap()[0];
            assert_eq!(instance.get_physical_device_properties(card).vendor_id, 0x1002, "run scripts/check-registers");
            let device = instance.create_device(card, &info, None).unwrap();
            Self { executables: pipeline_executable_properties::Device::new(&instance, &device), device, _library: library }
        }
    }

    /// The compiler's statistics by name.
    fn compile(&self, shader: &Shader, lanes: usize) -> HashMap<String, u64> {
        let (code, device) = (spirv(shader), &self.device);
        let bindings = Vec::from_iter(shader.assemble().1.iter().map(|slot| {
            vk::DescriptorSetLayoutBinding::default()
                .binding(slot.index)
                .descriptor_type(vk::DescriptorType::STORAGE_BUFFER)
                .descriptor_count(1)
                .stage_flags(vk::ShaderStageFlags::COMPUTE)
        }));
        let mut width = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default().required_subgroup_size(lanes as u32);
        // SAFETY: as in `open`. naga has validated the shader, which never runs, and every statistic of RADV is an integer.
        unsafe {
            let set = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            let sets = [device.create_descriptor_set_layout(&set, None).unwrap()];
            let stage = vk::PipelineShaderStageCreateInfo::default()
                .stage(vk::ShaderStageFlags::COMPUTE)
                .module(device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None).unwrap())
                .name(c"main")
                .push_next(&mut width);
            let info = vk::ComputePipelineCreateInfo::default()
                .flags(vk::PipelineCreateFlags::CAPTURE_STATISTICS_KHR)
                .layout(device.create_pipeline_layout(&vk::PipelineLayoutCreateInfo::default().set_layouts(&sets), None).unwrap())
                .stage(stage);
            let pipeline = device.create_compute_pipelines(vk::PipelineCache::null(), &[info], None).unwrap()[0];
            let executable = vk::PipelineExecutableInfoKHR::default().pipeline(pipeline);
            let statistics = self.executables.get_pipeline_executable_statistics(&executable).unwrap();
            statistics.iter().map(|found| (found.name_as_c_str().unwrap().to_string_lossy().into(), found.value.u64)).collect()
        }
    }
}

/// With the options that wgpu gives a module that has no run-time checks.
fn spirv(shader: &Shader) -> Vec<u32> {
    let (module, info) = parse(&shader.source());
    let options = spv::Options {
        lang_version: (1, 6),
        flags: spv::WriterFlags::empty(),
        force_loop_bounding: false,
        emit_int_div_checks: false,
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        ..Default::default()
    };
    spv::write_vec(&module, &info, &options, None).unwrap()
}

#[test]
#[ignore = "scripts/check-registers installs the compiler"]
fn no_kernel_spills_registers() {
    let compiler = Compiler::open();
    let spiller = Shader { parts: vec![Part { name: "spiller", source: SPILLER }], ..Shader::default() };
    assert!(compiler.compile(&spiller, 32)["Scratch size"] > 0, "this compiler does not report spills");

    let mut spills = Vec::new();
    println!("VGPRs SGPRs scratch  shared waves instructions");
    for (has_units, lanes) in [(true, 32), (true, 64), (false, 32), (false, 64)] {
        let units = has_units.then_some(MatrixUnits { side: 16, lanes, scalar_pointers: false });
        spills.par_extend(kernels(units, lanes).into_par_iter().map(|Kernel { label, shader }| {
            let statistics = compiler.compile(&shader, lanes);
            let [vector, scalar, scratch, shared, waves, instructions] =
                ["VGPRs", "SGPRs", "Scratch size", "LDS size", "Subgroups per SIMD", "Instructions"].map(|name| statistics[name]);
            println!("{vector:5} {scalar:5} {scratch:7} {shared:7} {waves:5} {instructions:12}  {label}");
            // Attention keeps its tile in input matrices, and this compiler gives each 16 registers where NVIDIA's gives 4.
            // So the gradients, and heads of 128, fit only with the 64 lanes that AMD's cards get.
            let is_nvidia_s =
                lanes == 32 && label.contains("coop attention") && (!label.ends_with("tiled") || label.contains("7b"));
            (scratch > 0 && !is_nvidia_s).then_some(label)
        }));
    }
    assert!(!spills.is_empty(), "no kernel's label has all of those words");
    let (count, spills) = (spills.len(), Vec::from_iter(spills.into_iter().flatten()));
    assert!(spills.is_empty(), "{} of {count} kernels use scratch memory: {spills:#?}", spills.len());
}
