//! From a model's name to an engine.

use crate::{
    Device, DeviceChoice,
    generate::{EMBEDDING_BATCH, Engine, Policy},
    gpu::Kernels,
    graph::{CacheType, Graph, Math, Pooling, Rows, Settings},
    model::{self, Adapter, Checkpoint, missing_tokenizer},
    tensor::{DType, MappedFiles},
    text::{Embedding, Generation, Tokenizer, TokenizerSource},
};
use anyhow::{Result, ensure};
use std::path::PathBuf;

/// Tokens in one chunk of a prompt.
const CHUNK_ROWS: usize = 512;
/// Tokens in one step of an encoder, which cannot take a text in chunks.
const ENCODER_ROWS: usize = 2048;

/// How to load a model. The defaults suit one request at a time on the best device.
#[derive(Clone, Debug)]
pub struct Options {
    /// A tokenizer file or hub id, in place of the model's own.
    pub tokenizer: Option<String>,
    /// The folder of a LoRA adapter in PEFT's layout.
    pub adapter: Option<PathBuf>,
    /// Apply the adapter even if it was trained on other weights of the same shape.
    pub force_adapter: bool,
    /// Convert the matrices to this type. A K-quant stands for llama.cpp's mix, so [`DType::Q4K`] is Q4_K_M.
    pub weights: Option<DType>,
    /// By default the best hardware GPU, else the CPU.
    pub device: DeviceChoice,
    /// The GPU's kernel variants; by default, the fastest that pass their check.
    pub kernels: Kernels,
    /// By default [`Math::Fast`].
    pub math: Math,
    /// The KV cache's type; by default 16 bits with fast math, and f32 with exact.
    pub cache: Option<CacheType>,
    /// Bytes to plan against; by default, what the device has.
    pub memory: Option<u64>,
    /// The most tokens in a sequence; by default the model's context, or as much of it as fits.
    pub context: Option<usize>,
    /// The most tokens that one step picks: requests decoded together, or tokens scored together. A model that gives
    /// embeddings takes up to 256 texts a step, whatever this is.
    pub batch: usize,
    /// Keep the cache's pages for later prompts that start with the same tokens.
    pub reuse_prefixes: bool,
    /// Where an answer repeats its context, check several tokens in one step.
    pub speculate: bool,
    /// Feed prompts in short chunks while others decode, and let short prompts pass long ones. Off, a batch ends sooner.
    pub responsive: bool,
    /// Keep every op's result, for [`Engine::read`]. It takes more memory, a GPU then fuses no ops, and no
    /// token is reused or drafted.
    pub keep_values: bool,
    /// Time every kernel, for [`Engine::take_timings`].
    pub profile: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            tokenizer: None,
            adapter: None,
            force_adapter: false,
            weights: None,
            device: DeviceChoice::Auto,
            kernels: Kernels::Auto,
            math: Math::Fast,
            cache: None,
            memory: None,
            context: None,
            batch: 1,
            reuse_prefixes: true,
            speculate: true,
            responsive: true,
            keep_values: false,
            profile: false,
        }
    }
}

/// A model that is open but on no device yet. None of its weights have been read.
#[derive(Clone)]
pub struct Model {
    /// The model as it was stored, without the adapter.
    pub checkpoint: Checkpoint,
    /// The adapter that [`Options::adapter`] named, or that is being trained.
    pub adapter: Option<Adapter>,
    /// The model's ops and weights, with the adapter applied.
    pub graph: Graph,
    /// `None` for a model that works only on token ids.
    pub tokenizer: Option<Tokenizer>,
}

impl Model {
    /// `name` is a file, a folder, a hub id, `shape:NAME`, or the folder of an adapter that names its model.
    pub fn open(name: &str, options: &Options) -> Result<Self> {
        let (base, options) = Self::resolve_adapter(name, options)?;
        Self::new(if base == name { Checkpoint::open(name) } else { Checkpoint::open_base(&base, name.as_ref()) }?, &options)
    }

    /// If `name` is an adapter, the model that it names and options that apply it. Otherwise, both as they are.
    pub(crate) fn resolve_adapter(name: &str, options: &Options) -> Result<(String, Options)> {
        Ok(match Adapter::base_of(name.as_ref())?.filter(|_| options.adapter.is_none()) {
            Some(base) => (base, Options { adapter: Some(name.into()), ..options.clone() }),
            None => (name.into(), options.clone()),
        })
    }

    /// A tokenizer in `options`, or else the adapter's, becomes the checkpoint's own, so it is saved with it.
    pub fn new(mut checkpoint: Checkpoint, options: &Options) -> Result<Self> {
        let adapter = checkpoint.open_adapter(options.adapter.as_deref(), options.tokenizer.as_deref(), options.force_adapter)?;
        let mut graph = base_graph(&checkpoint, options)?;
        if let Some(adapter) = &adapter {
            // Folding rounds the sums to 16 bits, and in return the model runs as fast as it does alone.
            let folded = if options.math == Math::Fast { adapter.fold(&graph) } else { None };
            graph = folded.unwrap_or_else(|| adapter.attach(&graph));
        }
        Ok(Self { tokenizer: Tokenizer::open(&checkpoint, None)?, checkpoint, adapter, graph })
    }

    /// The model with `adapter` as its only [trainable](Graph::trainable) weights, in place of any that it had.
    pub(crate) fn adapted(self, mut adapter: Adapter, options: &Options) -> Result<Self> {
        adapter.check_trainable()?;
        if options.tokenizer.is_some() || matches!(self.checkpoint.tokenizer, Some(TokenizerSource::InMemory(_))) {
            adapter.tokenizer = self.checkpoint.tokenizer.clone();
        }
        let mut graph = adapter.attach(&base_graph(&self.checkpoint, options)?);
        graph.unfreeze(&adapter.modules_to_save);
        Ok(Self { graph, adapter: Some(adapter), ..self })
    }

    /// Whether the model gives embeddings, and no text.
    pub fn embeds(&self) -> bool {
        self.checkpoint.config.embedding.is_some()
    }

    /// Makes any model give embeddings. As in sentence-transformers, a model of text gives the state of the last token.
    pub fn for_embeddings(mut self) -> Self {
        if !self.embeds() {
            self.checkpoint.config.embedding = Some(Embedding::new(Pooling::Last));
            self.graph = self.graph.pooled(Pooling::Last);
        }
        self
    }

    /// The checkpoint with any adapter [merged](Adapter::merge) in.
    pub fn merged(&self, weights: Option<DType>) -> Checkpoint {
        self.adapter.as_ref().map_or_else(|| self.checkpoint.clone(), |adapter| adapter.merge(&self.checkpoint, weights))
    }

    /// Opens the model and the device of `options` at once, since each takes a while.
    pub fn open_with_device(name: &str, options: &Options) -> Result<(Self, Device)> {
        // Not on rayon's threads: one that holds the tuning lock could pick up another opening, and wait for itself.
        std::thread::scope(|scope| {
            let device = scope.spawn(|| Device::open(&options.device, &options.kernels));
            let model = Self::open(name, options);
            let device = device.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            let model = model?;
            let device = device?.checked(&model.graph, options.math, options.cache)?;
            Ok((model, device))
        })
    }

    /// The model's tokenizer. If it has none, the error names the one that it most likely needs.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_ref().ok_or_else(|| missing_tokenizer(&self.checkpoint))
    }

    /// Puts the weights on `device`.
    pub fn load(&self, device: &Device, options: &Options) -> Result<Engine> {
        let longest = self.checkpoint.config.context;
        let embedding = self.checkpoint.config.embedding.clone();
        let meant = embedding.as_ref().and_then(|embedding| embedding.max_tokens).map_or(longest, |limit| limit.min(longest));
        let context = options.context.unwrap_or(meant);
        ensure!(
            (1..=longest).contains(&context),
            "{} takes a context of 1 to {longest} tokens, not {context}",
            self.checkpoint.name
        );
        let batch = if self.embeds() { EMBEDDING_BATCH } else { options.batch };
        let engine = Engine::from_graph(&self.graph, context, device, &Options { batch, ..options.clone() })?;
        let mut generation = self.checkpoint.generation.clone();
        if let Some(tokenizer) = &self.tokenizer {
            generation = tokenizer.with_end_tokens(generation, self.checkpoint.config.vocab);
        }
        Ok(engine.with_text(self.tokenizer.clone(), generation).with_embedding(embedding))
    }
}

fn base_graph(checkpoint: &Checkpoint, options: &Options) -> Result<Graph> {
    let Some(dtype) = options.weights else { return model::build(checkpoint) };
    dtype.check_writable()?;
    let mut checkpoint = checkpoint.clone();
    checkpoint.convert_matrices(dtype);
    model::build(&checkpoint)
}

impl Engine {
    /// Opens a model and a device, and puts the one on the other.
    pub fn load(name: &str, options: &Options) -> Result<Self> {
        let (model, device) = Model::open_with_device(name, options)?;
        model.load(&device, options)
    }

    /// Puts any graph that ends in a row of logits or an embedding for each pick on `device`, for sequences of up to `longest` tokens.
    ///
    /// The `options` that choose the model and the device have no effect here.
    pub fn from_graph(graph: &Graph, longest: usize, device: &Device, options: &Options) -> Result<Self> {
        let Options { math, cache, memory, batch, keep_values, profile, .. } = *options;
        let context = options.context.unwrap_or(longest);
        let longest = longest.min(i32::MAX as usize);
        ensure!((1..=longest).contains(&context), "the graph takes a context of 1 to {longest} tokens, not {context}");
        ensure!((1..=CHUNK_ROWS).contains(&batch), "a batch has 1 to {CHUNK_ROWS} sequences, not {batch}");
        let ends_in_picks = graph.nodes().last().is_some_and(|node| node.rows == Rows::Picks);
        ensure!(ends_in_picks, "the graph's last op must give the logits, after `select_rows`");

        // Whoever reads the values expects a row for each token, and no others.
        let [reuse_prefixes, speculate] = [options.reuse_prefixes, options.speculate].map(|wanted| wanted && !keep_values);
        let policy = Policy { batch, reuse_prefixes, speculate, responsive: options.responsive };
        let is_encoder = graph.needs_whole_sequences();
        let settings = policy.settings(graph, math, if is_encoder { ENCODER_ROWS } else { CHUNK_ROWS }, context);
        let backend = device.load(graph, &Settings { cache, memory, keep_values, fuse: !keep_values, profile, ..settings })?;
        MappedFiles::of(graph.weights().iter().map(|weight| &weight.tensor)).check()?;
        let granted = backend.capacity().context().min(if is_encoder { backend.capacity().rows } else { usize::MAX });
        ensure!(
            options.context.is_none() || context <= granted,
            "a context of {context} tokens does not fit on {}, which has room for {granted}",
            backend.device(),
        );
        Ok(Self::new(backend, graph, context.min(granted), None, Generation::default()).with_policy(policy))
    }
}
