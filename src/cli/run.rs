//! `shadelm run`

use super::{
    console::read_stdin,
    flags::{EngineFlags, Ids, ModelFlags, SamplingFlags, load, positive},
    profile,
    prompts::{Prompt, PromptColumns, PromptFile, StrayPrompt},
    results,
    thinking::ThinkFlag,
};
use crate::{Engine, Message, Model, Options};
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::{
    fs::File,
    io::{self, IsTerminal, Read},
    path::{Path, PathBuf},
};

const DEFAULT_TOKENS: usize = 256;
/// Far more than the largest schema takes with its indentation.
const SCHEMA_FILE_BYTES: u64 = 4 << 20;

#[derive(clap::Args)]
#[command(mut_arg("think", |think| think.requires("chat")))]
pub struct Run {
    /// The text to continue [default: standard input, unless that is a terminal]
    #[arg(short = 'i', long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The prompt as token ids, such as 1,2,3; nothing is added to them
    #[arg(long, conflicts_with_all = ["prompt", "chat"])]
    ids: Option<Ids>,
    /// Many prompts, decoded together and printed in order: one a line, JSON arrays of ids, or openelm_prompt.bin
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "ids"])]
    prompts: Option<PathBuf>,
    #[command(flatten)]
    columns: PromptColumns,
    /// How many of those prompts are decoded at a time
    #[arg(long, value_name = "N", default_value_t = 32, requires = "prompts", value_parser = positive())]
    batch: usize,
    /// Wrap the prompt in the model's chat template
    #[arg(long)]
    chat: bool,
    /// The system message of the chat
    #[arg(short = 'y', long, value_name = "TEXT", requires = "chat", allow_hyphen_values = true)]
    system: Option<String>,
    #[command(flatten)]
    think: ThinkFlag,
    /// The most new tokens; 0 fills the context [default: 256; with --chat or --schema, to the end of the answer]
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    /// End the text just before this string; may be given more than once
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    /// Carry on past an end token
    #[arg(long)]
    ignore_eos: bool,
    /// Write only JSON that fits the JSON schema in this file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["stop", "ignore_eos"])]
    schema: Option<PathBuf>,
    #[command(flatten)]
    engine: EngineFlags,
    /// Add the logits that follow the prompt to the JSON
    #[arg(long, requires = "json")]
    logits: bool,
    #[command(flatten)]
    flags: ModelFlags,
    #[command(flatten)]
    _stray: StrayPrompt,
    #[command(flatten)]
    sampling: SamplingFlags,
}

impl Run {
    pub fn run(self) -> Result<()> {
        let file = self.prompts.as_deref().map(|path| PromptFile::open(path, &self.columns)).transpose()?;
        let schema = self.schema.as_deref().map(read_schema).transpose()?;
        let (model, device) = self.flags.open_beside(self.prompts.iter().chain(&self.schema).map(PathBuf::as_path))?;
        let options = Options { responsive: false, ..self.engine.over(self.flags.options()) };
        let load = |batch| load(&model, &device, &Options { batch, ..options.clone() });
        let mut engine;
        match file {
            Some(file) => {
                ensure!(!self.chat || file.is_text(), "--chat needs text, and {} holds token ids", file.name());
                engine = load(self.batch)?;
                let prompts = file.check(&|text| self.encode(&model, text), &|ids| engine.check_prompt(ids))?;
                self.complete(&mut engine, schema, prompts, self.batch)?;
            }
            None => {
                let prompt = self.prompt(&model)?;
                engine = load(1)?;
                self.complete(&mut engine, schema, [Ok(prompt)].into_iter(), 1)?;
            }
        }
        profile::report(&self.flags, &engine.take_timings())
    }

    fn complete(
        &self,
        engine: &mut Engine,
        schema: Option<Value>,
        prompts: impl Iterator<Item = Result<Prompt>>,
        batch: usize,
    ) -> Result<()> {
        // Each prompt takes the place of this one, and its answer has the same format.
        let mut request = match self.chat {
            true => engine.chat_request_with(&self.messages("a"), &self.think.options())?,
            false => engine.request(Vec::new()),
        };
        let ends_itself = self.chat || schema.is_some();
        request.max_tokens = self.max_tokens.or((!ends_itself).then_some(DEFAULT_TOKENS)).filter(|&count| count > 0);
        request.sampling = self.sampling.over(request.sampling);
        request.seed = self.sampling.seed;
        if !self.stop.is_empty() {
            request.stop = self.stop.clone();
        }
        (request.ignore_eos, request.logits) = (self.ignore_eos, self.logits);
        request.schema = schema;
        if let Some((path, schema)) = self.schema.as_ref().zip(request.schema.clone()) {
            engine.check_schema(schema).with_context(|| path.display().to_string())?;
        }
        results::print(engine, &request, prompts, batch, self.flags.json)
    }

    fn prompt(&self, model: &Model) -> Result<Prompt> {
        if let Some(Ids(ids)) = &self.ids {
            return Ok(ids.clone().into());
        }
        // Fail before waiting for standard input.
        model.tokenizer()?;
        let text = match &self.prompt {
            Some(text) => text.clone(),
            None if io::stdin().is_terminal() => String::new(),
            None => crate::text::clean(&read_stdin()?),
        };
        self.encode(model, &text)
    }

    fn encode(&self, model: &Model, text: &str) -> Result<Prompt> {
        let tokenizer = model.tokenizer()?;
        if !self.chat {
            return Ok(Prompt {
                ids: tokenizer.encode_prompt(text)?,
                echo: if self.schema.is_some() { "" } else { text }.to_owned(),
            });
        }
        ensure!(!text.is_empty(), "--chat needs a message; give one with -i");
        Ok(tokenizer.encode_chat_with(&self.messages(text), &self.think.options())?.into())
    }

    fn messages(&self, text: &str) -> Vec<Message> {
        self.system.iter().map(Message::system).chain([Message::user(text)]).collect()
    }
}

fn read_schema(path: &Path) -> Result<Value> {
    let name = path.display();
    let text = File::open(path).and_then(|file| io::read_to_string(file.take(SCHEMA_FILE_BYTES)));
    let text = text.with_context(|| format!("cannot read {name}"))?;
    ensure!((text.len() as u64) < SCHEMA_FILE_BYTES, "{name} is too large for a schema");
    serde_json::from_str(&crate::text::clean(&text)).with_context(|| format!("{name} is not JSON"))
}
