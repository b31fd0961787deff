//! `shadelm run`

use super::{
    flags::{Ids, ModelFlags, SamplingFlags, load, positive},
    note, profile, read_stdin, say,
};
use anyhow::Result;
use serde::Serialize;
use shadelm::{Finish, Message, Model, Options, Output};
use std::{
    io::{self, IsTerminal, Write},
    time::Instant,
};

const DEFAULT_TOKENS: usize = 256;

#[derive(clap::Args)]
pub struct Run {
    /// The text to continue [default: standard input, unless that is a terminal]
    #[arg(short = 'i', long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The prompt as token ids, such as 1,2,3; nothing is added to them
    #[arg(long, conflicts_with_all = ["prompt", "chat"])]
    ids: Option<Ids>,
    /// Wrap the prompt in the model's chat template
    #[arg(long)]
    chat: bool,
    /// The system message of the chat
    #[arg(short = 'y', long, value_name = "TEXT", requires = "chat", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most new tokens; 0 fills the context [default: 256; with --chat, to the end of the turn]
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    /// End the text just before this string; may be given more than once
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    /// Carry on past an end token
    #[arg(long)]
    ignore_eos: bool,
    /// The most tokens of prompt and answer together [default: the model's, or as much as fits]
    #[arg(long, value_name = "N", value_parser = positive())]
    context: Option<usize>,
    /// Add the logits that follow the prompt to the JSON
    #[arg(long, requires = "json")]
    logits: bool,
    #[command(flatten)]
    flags: ModelFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
}

#[derive(Default, Serialize)]
struct Completion {
    prompt_ids: Vec<u32>,
    ids: Vec<u32>,
    text: String,
    logprobs: Vec<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_logits: Option<Vec<f32>>,
    finish: Option<Finish>,
    device: String,
    prefill_tok_s: f64,
    decode_tok_s: f64,
}

impl Run {
    pub fn run(self) -> Result<()> {
        let (model, device) = self.flags.open()?;
        let (prompt, echo) = self.prompt(&model)?;
        let mut engine = load(&model, &device, &Options { context: self.context, ..self.flags.options() })?;
        let mut completion = Completion { prompt_ids: prompt.clone(), device: engine.device().to_owned(), ..Default::default() };

        let mut request = engine.request(prompt);
        request.max_tokens = self.max_tokens.or((!self.chat).then_some(DEFAULT_TOKENS)).filter(|&count| count > 0);
        request.sampling = self.sampling.over(request.sampling);
        (request.seed, request.stop) = (self.sampling.seed, self.stop.clone());
        (request.ignore_eos, request.logits) = (self.ignore_eos, self.logits);

        let (outputs, start) = (engine.generate(request)?, Instant::now());
        let mut first = None;
        self.show(&echo)?;
        for output in outputs {
            let Output { token, logprob, text, finish, logits, .. } = output?;
            first.get_or_insert_with(Instant::now);
            match model.tokenizer {
                Some(_) => self.show(&text)?,
                None => self.show(&format!("{}{token}", if completion.ids.is_empty() { "" } else { "," }))?,
            }
            completion.ids.push(token);
            completion.logprobs.push(logprob);
            completion.text += &text;
            completion.finish = finish;
            completion.last_logits = completion.last_logits.or(logits);
        }
        self.show("\n")?;

        let (first, prompt_tokens, new_tokens) = (first.unwrap_or(start), completion.prompt_ids.len(), completion.ids.len());
        completion.prefill_tok_s = prompt_tokens as f64 / (first - start).as_secs_f64();
        completion.decode_tok_s = (new_tokens - 1) as f64 / first.elapsed().as_secs_f64();
        let Completion { prefill_tok_s, decode_tok_s, .. } = completion;
        note(format_args!(
            "prompt: {prompt_tokens} tokens, {prefill_tok_s:.1} tok/s; new: {new_tokens} tokens, {decode_tok_s:.1} tok/s"
        ));
        if self.flags.json {
            say(serde_json::to_string(&completion)?)?;
        }
        profile::report(&self.flags, &engine.take_timings())
    }

    /// The prompt's ids, and the text to print ahead of the new tokens.
    fn prompt(&self, model: &Model) -> Result<(Vec<u32>, String)> {
        if let Some(Ids(ids)) = &self.ids {
            return Ok((ids.clone(), String::new()));
        }
        let tokenizer = model.tokenizer()?;
        let text = match &self.prompt {
            Some(text) => text.clone(),
            None if io::stdin().is_terminal() => String::new(),
            None => shadelm::text::clean(&read_stdin()?),
        };
        if !self.chat {
            return Ok((tokenizer.encode_prompt(&text)?, text));
        }
        anyhow::ensure!(!text.is_empty(), "--chat needs a message; give one with -i");
        let messages: Vec<_> = self.system.iter().map(Message::system).chain([Message::user(text)]).collect();
        Ok((tokenizer.encode_chat(&messages)?, String::new()))
    }

    fn show(&self, text: &str) -> io::Result<()> {
        if self.flags.json {
            return Ok(());
        }
        io::stdout().write_all(text.as_bytes())?;
        io::stdout().flush()
    }
}
