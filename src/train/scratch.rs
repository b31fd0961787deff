//! A model to train from scratch: its sizes, and the tokenizer that sets its vocabulary.

use super::{bpe::WordCounts, folder, job::Job};
use crate::{
    data::{Sources, Split, for_each_text, has_shard},
    format::json::{Json, MAX_SIZE},
    load::{Model, Options},
    model::{Checkpoint, Config},
    text::{Tokenizer, TokenizerSource},
};
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use std::path::Path;

const BYTES: usize = 256;

/// Sizes that take the place of those of a new model's shape or config. Each field is also the flag of the same name.
#[derive(Clone, Debug, Default, PartialEq, Eq, clap::Args, Serialize, Deserialize)]
#[command(about = None, long_about = None)]
#[serde(default)]
pub struct Shape {
    /// Train a byte-level BPE tokenizer with this many tokens on the data
    #[arg(long, value_name = "N", help_heading = "With --new")]
    pub vocab: Option<usize>,
    /// Layers [default: the shape's]
    #[arg(long, value_name = "N", help_heading = "With --new")]
    pub layers: Option<usize>,
    /// Channels between layers; the feed-forward network keeps its proportion [default: the shape's]
    #[arg(long, value_name = "N", help_heading = "With --new")]
    pub width: Option<usize>,
    /// Attention heads, which share the width [default: the shape's, or as many as keep their size]
    #[arg(long, value_name = "N", help_heading = "With --new")]
    pub heads: Option<usize>,
    /// The most tokens in a sequence that the model will take [default: the shape's]
    #[arg(long, value_name = "N", help_heading = "With --new")]
    pub context: Option<usize>,
}

impl Shape {
    pub(super) fn check(&self, is_new: bool) -> Result<()> {
        let Self { vocab, layers, width, heads, context } = *self;
        for (name, size, min) in [
            ("vocab", vocab, BYTES + 1),
            ("layers", layers, 1),
            ("width", width, 1),
            ("heads", heads, 1),
            ("context", context, 1),
        ] {
            let Some(size) = size else { continue };
            ensure!(is_new, "`Shape::{name}` sets a size of a new model, and needs `Job::new`");
            ensure!((min..=MAX_SIZE).contains(&size), "`Shape::{name}` is {size}, but must be from {min} to {MAX_SIZE}");
        }
        Ok(())
    }

    /// `config` with these sizes, apart from the vocabulary.
    fn resize(&self, config: Config) -> Result<Config> {
        if *self == (Self { vocab: self.vocab, ..Self::default() }) {
            return Ok(config);
        }
        let mut json = config.to_json()?;
        // Each size goes by Llama's key or by GPT-2's.
        let get = |json: &Json, keys: &[&str]| keys.iter().find_map(|key| json.size(key).ok());
        let set = |json: &mut Json, keys: &[&str], size: usize| {
            keys.iter().find_map(|key| json.0.get_mut(*key).map(|own| *own = size.into()))
        };
        let [layers, width, heads, context, ffn, kv, head_size]: [&[&str]; 7] = [
            &["num_hidden_layers", "n_layer"],
            &["hidden_size", "n_embd"],
            &["num_attention_heads", "n_head"],
            &["max_position_embeddings", "n_positions"],
            &["intermediate_size", "n_inner"],
            &["num_key_value_heads"],
            &["head_dim"],
        ];
        let old_heads = get(&json, heads);
        for (name, keys, size) in [
            ("layers", layers, self.layers),
            ("width", width, self.width),
            ("heads", heads, self.heads),
            ("context", context, self.context),
        ] {
            if size.is_some_and(|size| set(&mut json, keys, size).is_none()) {
                bail!("`Shape::{name}` does not apply to the family {}; give `Job::new` a config.json", config.family.name());
            }
        }
        if let (Some(old_heads), true) = (old_heads, self.width.or(self.heads).is_some()) {
            let (new_width, old_size) =
                (self.width.unwrap_or(config.width), get(&json, head_size).unwrap_or(config.width / old_heads));
            let count = self.heads.unwrap_or(if new_width.is_multiple_of(old_size) { new_width / old_size } else { old_heads });
            ensure!(
                new_width.is_multiple_of(count),
                "a width of {new_width} does not divide into {count} heads; change `Shape::width` or `Shape::heads`"
            );
            let group = old_heads / get(&json, kv).unwrap_or(old_heads);
            set(&mut json, heads, count);
            set(&mut json, kv, if count.is_multiple_of(group) { count / group } else { count });
            set(&mut json, head_size, new_width / count);
            if let Some(old) = get(&json, ffn).filter(|_| new_width != config.width) {
                set(&mut json, ffn, (old * new_width).div_ceil(config.width).next_multiple_of(32));
            }
        }
        Config::from_json(&json).context("the model cannot have these sizes; change them, or give `Job::new` a config.json")
    }
}

impl Job {
    /// The untrained model of a job with [`Self::new`]: a named shape or a `config.json`, with the sizes of [`Self::shape`].
    ///
    /// With [`Shape::vocab`] it trains a tokenizer on the data. A named shape takes its tokenizer's size, and so does a config then.
    pub fn new_model(&self, shape_or_config_json: &str, options: &Options) -> Result<Model> {
        self.check()?;
        let name = shape_or_config_json;
        let initial = |vocab: Option<usize>| {
            let resize =
                |config| self.shape.resize(config).map(|config| Config { vocab: vocab.unwrap_or(config.vocab), ..config });
            Checkpoint::initial_with(name, self.seed, resize)
        };
        let own = initial(None)?;
        let saved = folder::last_record(&self.out)?.filter(|saved| self.resume && saved.step > 0);
        let tokenizer = match (self.shape.vocab, &options.tokenizer) {
            (Some(_), Some(_)) => bail!("`Shape::vocab` trains a tokenizer, and `Options::tokenizer` names one; leave one out"),
            (Some(_), None)
                if saved.is_some()
                    && let Some(saved) = TokenizerSource::in_folder(&self.out) =>
            {
                Some(saved.in_memory()?)
            }
            (Some(vocab), None) => folder::check(&self.out, self.resume).and_then(|()| self.train_tokenizer(vocab)).map(Some)?,
            (None, named) => named.as_deref().map(TokenizerSource::find).transpose()?,
        };
        let vocab = match &tokenizer {
            _ if Path::new(name).exists() && self.shape.vocab.is_none() => None,
            // A run of format 1 kept its shape's size.
            _ if saved.as_ref().is_some_and(|saved| saved.version == 1) => None,
            Some(tokenizer) => Some(Tokenizer::read(tokenizer)?.size()),
            // A shard may have the ids of a tokenizer that nobody named. A little padding costs too little to change a shape for.
            None if own.config.vocab <= 2 * BYTES || has_shard(&self.sources()?.files, own.config.vocab)? => None,
            None => Some(BYTES),
        };
        let mut checkpoint = initial(vocab)?;
        if self.shape.vocab.is_some() {
            checkpoint.generation = Default::default();
        }
        checkpoint.tokenizer = tokenizer.or(checkpoint.tokenizer);
        Model::new(checkpoint, &Options { tokenizer: None, ..options.clone() })
    }

    fn sources(&self) -> Result<Sources> {
        Sources::find(&self.data, Split::Train)
    }

    fn train_tokenizer(&self, vocab: usize) -> Result<TokenizerSource> {
        let mut counts = WordCounts::new()?;
        for source in self.sources()?.files {
            ensure!(
                !source.is_stream(),
                "{} can be read only once, and `Shape::vocab` reads it twice; save it as a file",
                source.name
            );
            for_each_text(&source, &self.records, |text| counts.add(text))?;
        }
        TokenizerSource::of_lexicon(&counts.train(vocab))
    }
}
