//! `shadelm chat`

mod input;

use super::{
    console::{note, printable, say},
    flags::{EngineFlags, ModelFlags, SamplingFlags, load},
    hints::with_flags,
    interrupt, profile,
    prompts::StrayPrompt,
    thinking::{ReasoningPrinter, ThinkFlag},
};
use crate::{Engine, Finish, Message, Request};
use anyhow::{Result, ensure};
use input::Input;
use serde::Serialize;
use std::{
    io::{self, Write},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Instant,
};

const HELP: &str = "Enter sends, Alt-Enter adds a line, Ctrl-C stops an answer; /clear starts over; /exit or Ctrl-D leaves";

#[derive(clap::Args)]
pub struct Chat {
    /// The first message
    #[arg(short = 'i', long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The system message
    #[arg(short = 'y', long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most tokens in an answer [default: to the end of the turn]
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    #[command(flatten)]
    think: ThinkFlag,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    flags: ModelFlags,
    #[command(flatten)]
    _stray: StrayPrompt,
    #[command(flatten)]
    sampling: SamplingFlags,
}

/// One answer, as `--json` prints it.
#[derive(Default, Serialize)]
struct Answer {
    text: String,
    reasoning: String,
    /// Why the answer ended, or `None` if it was interrupted.
    finish: Option<Finish>,
    prompt_tokens: usize,
    cached_tokens: usize,
    new_tokens: usize,
    dropped_turns: usize,
    decode_tok_s: f64,
}

impl Chat {
    pub fn run(mut self) -> Result<()> {
        let (model, device) = self.flags.open()?;
        ensure!(
            model.tokenizer()?.has_chat_template(),
            "{0} is a base model, with no chat template. Chat with an instruct model, such as \
             HuggingFaceTB/SmolLM2-135M-Instruct, or let this one continue a text: shadelm run {0} -i \"Once upon a time\"",
            self.flags.model
        );
        let mut engine = load(&model, &device, &self.engine.over(self.flags.options()))?;
        let mut input = Input::new(self.prompt.take())?;
        let ctrl_c = input.is_terminal().then(interrupt::ignore);
        if input.is_terminal() {
            note(HELP);
        }
        // The history alternates between the user's messages and the assistant's.
        let mut turns = Vec::new();
        while let Some(line) = input.next()? {
            match line.trim() {
                "" => {}
                "/exit" | "/quit" => break,
                "/help" => note(HELP),
                "/clear" => {
                    turns.clear();
                    note("starting over");
                }
                _ => match self.fit(&engine, &turns, &line) {
                    Ok((request, dropped_turns)) => {
                        let answer = self.answer(&mut engine, request, dropped_turns, ctrl_c)?;
                        turns.drain(..2 * dropped_turns);
                        turns.extend([Message::user(line), answer]);
                    }
                    // Someone who is typing can try again, and keeps the chat.
                    Err(error) if input.is_terminal() => note(format_args!("error: {}", with_flags(error))),
                    Err(error) => return Err(error),
                },
            }
        }
        profile::report(&self.flags, &engine.take_timings())
    }

    /// The request that answers `message`, and how many of the oldest turns it leaves out.
    fn fit(&self, engine: &Engine, turns: &[Message], message: &str) -> Result<(Request, usize)> {
        let without = |dropped: usize| {
            let (system, kept) = (self.system.iter().map(Message::system), turns[2 * dropped..].iter().cloned());
            engine.chat_request_with(&Vec::from_iter(system.chain(kept).chain([Message::user(message)])), &self.think.options())
        };
        let (context, max_tokens) = (engine.context(), self.max_tokens.filter(|&count| count > 0));
        let (mut request, mut dropped) = (without(0)?, 0);
        if request.prompt.len() + max_tokens.unwrap_or(usize::MAX).min(context / 4) > context {
            // Dropping a turn means prefilling the rest again, so make room for several turns at once.
            let too_few = |&dropped: &usize| without(dropped).is_ok_and(|request| request.prompt.len() > context / 2);
            dropped = Vec::from_iter(0..turns.len() / 2).partition_point(too_few);
            request = without(dropped)?;
        }
        engine.check_prompt(&request.prompt)?;
        (request.max_tokens, request.seed) = (max_tokens, self.sampling.seed);
        request.sampling = self.sampling.over(request.sampling);
        Ok((request, dropped))
    }

    /// Streams the answer, and returns as much of it as came before any Ctrl-C. Only a terminal has `ctrl_c`.
    fn answer(
        &self,
        engine: &mut Engine,
        request: Request,
        dropped_turns: usize,
        ctrl_c: Option<&AtomicBool>,
    ) -> Result<Message> {
        match dropped_turns {
            0 => {}
            1 => note("the context is full: dropped the oldest turn"),
            _ => note(format_args!("the context is full: dropped the {dropped_turns} oldest turns")),
        }
        let interrupted = || ctrl_c.is_some_and(|flag| flag.swap(false, Relaxed));
        // A Ctrl-C from before this answer must not end it.
        interrupted();
        let mut answer = Answer { prompt_tokens: request.prompt.len(), dropped_turns, ..Answer::default() };
        let (id, mut first_token, mut printer) = (engine.add(request)?, None, ReasoningPrinter::default());
        while answer.finish.is_none() && !interrupted() {
            for output in engine.step()? {
                let output = output.map_err(|failure| failure.error)?;
                let elapsed = first_token.get_or_insert_with(Instant::now).elapsed();
                answer.decode_tok_s = answer.new_tokens as f64 / elapsed.as_secs_f64().max(1e-9);
                answer.new_tokens += 1;
                answer.cached_tokens = answer.cached_tokens.max(output.cached);
                answer.finish = output.finish;
                answer.text += &output.text;
                answer.reasoning += &output.reasoning;
                if !self.flags.json {
                    printer.print(&output.reasoning, !output.text.is_empty());
                    io::stdout().write_all(printable(&output.text).as_bytes())?;
                    io::stdout().flush()?;
                }
            }
        }
        engine.cancel(id);

        say(if self.flags.json { serde_json::to_string(&answer)? } else { String::new() })?;
        let Answer { text, reasoning, finish, new_tokens, decode_tok_s, .. } = answer;
        let end = match finish {
            Some(Finish::Stop | Finish::ToolCalls) => "",
            Some(Finish::Length) if self.max_tokens == Some(new_tokens) => "; cut short by -n",
            Some(Finish::Length) => "; cut short by the end of the context",
            None => "; stopped",
        };
        note(format_args!("({new_tokens} tokens, {decode_tok_s:.1} tok/s{end}){}", if ctrl_c.is_some() { "\n" } else { "" }));
        Ok(Message { reasoning_content: reasoning, ..Message::assistant(text) })
    }
}
