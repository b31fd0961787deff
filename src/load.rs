//! From a model's name to an engine.

use crate::{
    Device, DeviceChoice,
    checkpoint::Checkpoint,
    generate::Engine,
    gpu::Kernels,
    graph::{Graph, Math, PAGE, Settings},
    model,
    tensor::DType,
    text::{NO_TOKENIZER, Tokenizer},
};
use anyhow::{Context, Result, ensure};

/// Tokens in one chunk of a prompt.
const CHUNK_ROWS: usize = 512;

/// How to load a model. The defaults suit one request at a time on the best device.
#[derive(Clone, Debug)]
pub struct Options {
    /// A tokenizer file or hub id, in place of the model's own.
    pub tokenizer: Option<String>,
    /// Convert the matrices to this type.
    pub weights: Option<DType>,
    pub device: DeviceChoice,
    pub kernels: Kernels,
    pub math: Math,
    /// Bytes to plan against; by default, what the device has.
    pub memory: Option<u64>,
    /// The most tokens in a sequence; by default the model's context, or as much of it as fits.
    pub context: Option<usize>,
    /// The most tokens that one step picks: requests decoded together, or tokens scored together.
    pub batch: usize,
    /// Time every kernel, for [`Engine::take_timings`].
    pub profile: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            tokenizer: None,
            weights: None,
            device: DeviceChoice::Auto,
            kernels: Kernels::Auto,
            math: Math::Fast,
            memory: None,
            context: None,
            batch: 1,
            profile: false,
        }
    }
}

/// A model that is open but on no device yet. None of its weights have been read.
pub struct Model {
    pub checkpoint: Checkpoint,
    pub graph: Graph,
    pub tokenizer: Option<Tokenizer>,
}

impl Model {
    /// `name` is a file, a folder, a hub id or `shape:NAME`.
    pub fn open(name: &str, options: &Options) -> Result<Self> {
        let checkpoint = Checkpoint::open(name)?;
        let mut graph = model::build(&checkpoint)?;
        if let Some(dtype) = options.weights {
            graph.convert_matrices(dtype);
        }
        Ok(Self { tokenizer: Tokenizer::open(&checkpoint, options.tokenizer.as_deref())?, checkpoint, graph })
    }

    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_ref().context(NO_TOKENIZER)
    }

    /// Puts the weights on `device`.
    pub fn load(&self, device: &Device, options: &Options) -> Result<Engine> {
        let longest = self.checkpoint.config.context;
        let context = options.context.unwrap_or(longest);
        ensure!(
            (1..=longest).contains(&context),
            "{} takes a context of 1 to {longest} tokens, not {context}",
            self.checkpoint.name
        );
        ensure!((1..=CHUNK_ROWS).contains(&options.batch), "a batch has 1 to {CHUNK_ROWS} sequences, not {}", options.batch);

        let cells = context.next_multiple_of(PAGE) * options.batch;
        let settings = Settings::new(options.math, CHUNK_ROWS.min(cells), options.batch, cells);
        let backend = device.load(&self.graph, &Settings { memory: options.memory, profile: options.profile, ..settings })?;
        let granted = backend.capacity().pages * PAGE;
        ensure!(
            options.context.is_none() || context <= granted,
            "a context of {context} tokens does not fit on {}, which has room for {granted}",
            backend.device(),
        );
        Ok(Engine::new(backend, &self.graph, context.min(granted), self.tokenizer.clone(), self.checkpoint.generation.clone()))
    }
}

impl Engine {
    /// Opens a model and a device, and puts the one on the other.
    pub fn load(name: &str, options: &Options) -> Result<Self> {
        let (model, device) = rayon::join(|| Model::open(name, options), || Device::open(&options.device, &options.kernels));
        model?.load(&device?, options)
    }
}
