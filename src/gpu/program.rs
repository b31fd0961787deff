//! A graph as launches, and those launches bound to a device for one class of step.

use super::{
    Device,
    fuse::{self, Fusion, Task},
    kernels::{
        BYTES_PER_LOGIT, CLASSES, Grid, KernelSelector, LARGEST_HEAD, Launch, Prepared, Target, check_delta_heads, class_of,
        fuse_preparations,
    },
    low_rank,
    memory::Memory,
    plan::BufferPlan,
};
use crate::graph::{Graph, Op, Recurrent, Rows, Settings, Step};
use anyhow::{Context, Result, ensure};

pub struct Program {
    pub selector: KernelSelector,
    tasks: Vec<Task>,
}

/// The classes of a step's rows and of its picks.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape([usize; 2]);

impl Shape {
    pub const DECODE: Self = Self([1, 1]);

    pub fn of(step: &Step) -> Self {
        Self([Rows::Tokens, Rows::Picks].map(|rows| class_of(step.count(rows))))
    }
}

/// A launch with its layer.
pub type Staged = (Option<usize>, Launch);

pub struct Dispatch {
    pub name: String,
    pub layer: Option<usize>,
    pub pipeline: wgpu::ComputePipeline,
    pub bindings: wgpu::BindGroup,
    pub grid: Grid,
}

impl Program {
    /// Grants fewer rows and picks than `settings` asks for if their values would pass the binding limit.
    pub fn new(graph: &Graph, settings: &Settings, target: Target, fuse: bool) -> Result<Self> {
        let (mut rows, mut picks) = (settings.rows, settings.picks.max(1));
        check_support(graph)?;
        for node in graph.nodes() {
            let count = if node.rows == Rows::Picks { &mut picks } else { &mut rows };
            let floats = node.rows.per_token() * node.width.next_multiple_of(32);
            *count = (*count).min(target.binding_limit as usize / (BYTES_PER_LOGIT * floats));
            ensure!(*count > 0, "a row of {} channels is past the GPU's binding limit", node.width);
        }
        let mut graph = graph.clone();
        let mut tasks = fuse::tasks(&graph, if fuse { Fusion::Inference } else { Fusion::None });
        low_rank::join_loras(&mut graph, &mut tasks);
        Ok(Self { tasks, selector: KernelSelector { graph, target, rows, picks, cache: settings.cache_type(), training: None } })
    }

    /// One plan serves steps of every shape.
    pub fn buffer_plan(&self, share: bool) -> BufferPlan {
        BufferPlan::new(self.stages(), share)
    }

    /// For each task and then for sampling, the launches of all classes.
    pub fn stages(&self) -> impl Iterator<Item = Vec<Launch>> {
        let largest = [self.selector.rows, self.selector.picks].map(class_of);
        let mut stages = vec![Vec::new(); self.tasks.len()];
        for class in CLASSES.into_iter().filter(|&class| largest.iter().any(|&largest| class <= largest)) {
            let lowered = self.lower(Shape(largest.map(|largest| largest.min(class))));
            stages.iter_mut().zip(lowered).for_each(|(stage, launches)| stage.extend(launches));
        }
        stages.into_iter().chain([self.selector.sample()])
    }

    pub fn launches(&self, shape: Shape) -> Vec<Staged> {
        let launches = self
            .tasks
            .iter()
            .zip(self.lower(shape))
            .flat_map(|(task, launches)| launches.into_iter().map(|launch| (self.selector.graph[task.value].layer, launch)));
        launches.chain(self.selector.sample().into_iter().map(|launch| (None, launch))).collect()
    }

    /// The launches of each task.
    fn lower(&self, shape: Shape) -> Vec<Vec<Launch>> {
        let mut lowered = Vec::from_iter(self.tasks.iter().map(|task| {
            let class = shape.0[usize::from(self.selector.graph[task.value].rows == Rows::Picks)];
            // The products of one task share their prologue.
            Prepared::default().needed(self.selector.launches(task, class))
        }));
        fuse_preparations(&mut lowered);
        self.selector.fuse_residuals(&mut lowered);
        lowered
    }
}

/// Fails on the few shapes that the kernels cannot take.
pub fn check_support(graph: &Graph) -> Result<()> {
    for node in graph.nodes() {
        if let Op::Attention { spec, .. } = node.op {
            let size = spec.heads.size;
            ensure!(size <= LARGEST_HEAD, "a head size of {size} is past the GPU's limit of {LARGEST_HEAD}");
        }
        if let Op::Recurrent(Recurrent::DeltaRule { rule, .. }) = node.op {
            check_delta_heads(rule.heads)?;
        }
    }
    Ok(())
}

/// Compiles what is new, and makes a bind group for each launch.
pub fn bind(device: &Device, memory: &Memory, launches: impl IntoIterator<Item = Staged>) -> Result<Vec<Dispatch>> {
    let launches: Vec<_> = launches.into_iter().collect();
    device.precompile(launches.iter().map(|(_, launch)| &launch.shader))?;
    let bind = |(layer, launch): Staged| {
        let pipeline = device.pipeline(&launch.shader)?;
        let entries = pipeline.bindings.iter().map(|binding| {
            let buffer =
                launch.buffers.iter().find(|(name, _)| *name == binding.name).and_then(|(_, buffer)| memory.binding(buffer));
            let buffer = buffer.with_context(|| format!("{} has no buffer for `{}`", launch.name, binding.name))?;
            Ok(wgpu::BindGroupEntry { binding: binding.index, resource: wgpu::BindingResource::Buffer(buffer) })
        });
        let entries = entries.collect::<Result<Vec<_>>>()?;
        let bindings =
            device.raw.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout: &pipeline.layout, entries: &entries });
        device.check()?;
        Ok(Dispatch { name: launch.name, layer, pipeline: pipeline.raw.clone(), bindings, grid: launch.grid })
    };
    launches.into_iter().map(bind).collect()
}
