//! Decodes prompts as a rolling batch, and prints their results in order.

use super::{
    console::{counted, note, printable, say},
    prompts::Prompt,
    thinking::ReasoningPrinter,
};
use crate::{Engine, Finish, Output, Request, generate::RequestId};
use anyhow::{Context, Result};
use serde::Serialize;
use std::{
    collections::BTreeMap,
    io::{self, IsTerminal, Write},
    mem,
    time::Instant,
};

/// How many batches of results may wait behind an unfinished result. It bounds the memory.
const BACKLOG: usize = 16;

#[derive(Default, Serialize)]
struct Completion {
    prompt_ids: Vec<u32>,
    ids: Vec<u32>,
    text: String,
    reasoning: String,
    logprobs: Vec<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_logits: Option<Vec<f32>>,
    finish: Option<Finish>,
    device: String,
    prefill_tok_s: f64,
    decode_tok_s: f64,
}

struct Pending {
    completion: Completion,
    /// The text that is still to be printed, without `--json`.
    unshown: String,
    /// How much of the reasoning has been printed.
    reasoning_shown: usize,
    /// When the prefill started, and later when decoding started.
    since: Instant,
}

impl Pending {
    fn take(&mut self, Output { token, logprob, text, reasoning, finish, logits, .. }: Output, has_text: bool) {
        let Self { completion, unshown, since, .. } = self;
        let first = completion.ids.is_empty();
        if first {
            completion.prefill_tok_s = speed(completion.prompt_ids.len(), mem::replace(since, Instant::now()));
            completion.last_logits = logits;
        }
        match has_text {
            true => *unshown += &text,
            false => *unshown += &format!("{}{token}", if first { "" } else { "," }),
        }
        if finish.is_some() {
            completion.decode_tok_s = speed(completion.ids.len(), *since);
            unshown.push('\n');
        }
        completion.ids.push(token);
        completion.logprobs.push(logprob);
        completion.text += &text;
        completion.reasoning += &reasoning;
        completion.finish = finish;
    }
}

/// Runs `request` on each prompt, `batch` at a time. The oldest unfinished one streams.
pub fn print(
    engine: &mut Engine,
    request: &Request,
    mut prompts: impl Iterator<Item = Result<Prompt>>,
    batch: usize,
    json: bool,
) -> Result<()> {
    let (has_text, mut totals, mut reasoning) = (engine.tokenizer().is_ok(), Totals::new(), ReasoningPrinter::default());
    let show = if io::stdout().is_terminal() { printable } else { str::to_owned };
    let (mut pending, mut running) = (BTreeMap::<RequestId, Pending>::new(), 0);
    loop {
        for prompt in prompts.by_ref().take((batch - running).min(BACKLOG * batch - pending.len())) {
            let (Prompt { ids, echo }, mut request) = (prompt?, request.clone());
            request.prompt.clone_from(&ids);
            let completion = Completion { prompt_ids: ids, device: engine.device().to_owned(), ..Default::default() };
            pending
                .insert(engine.add(request)?, Pending { completion, unshown: echo, reasoning_shown: 0, since: Instant::now() });
            running += 1;
        }
        let Some(mut oldest) = pending.first_entry() else { break };
        let unshown = mem::take(&mut oldest.get_mut().unshown);
        if !json {
            let Pending { completion, reasoning_shown, .. } = oldest.get_mut();
            reasoning
                .print(&completion.reasoning[mem::replace(reasoning_shown, completion.reasoning.len())..], !unshown.is_empty());
            io::stdout().write_all(show(&unshown).as_bytes())?;
            io::stdout().flush()?;
        }
        if oldest.get().completion.finish.is_some() {
            let Pending { completion, .. } = oldest.remove();
            if json {
                say(serde_json::to_string(&completion)?)?;
            }
            totals.add(&completion);
            if request.schema.is_some() && completion.finish == Some(Finish::Length) {
                note(format_args!("answer {} reached the token limit, so its JSON may be incomplete", totals.prompts));
            }
        } else {
            let output = engine.next_output()?.context("a prompt was left unfinished")?;
            running -= usize::from(output.finish.is_some());
            pending.get_mut(&output.request).context("a token belongs to no prompt")?.take(output, has_text);
        }
    }
    totals.report(engine.steps());
    Ok(())
}

struct Totals {
    start: Instant,
    prompts: usize,
    prompt_tokens: usize,
    new_tokens: usize,
    /// The speeds of the latest prompt's prefill and decoding.
    speeds: [f64; 2],
}

impl Totals {
    fn new() -> Self {
        Self { start: Instant::now(), prompts: 0, prompt_tokens: 0, new_tokens: 0, speeds: [0.0; 2] }
    }

    fn add(&mut self, completion: &Completion) {
        self.prompts += 1;
        self.prompt_tokens += completion.prompt_ids.len();
        self.new_tokens += completion.ids.len();
        self.speeds = [completion.prefill_tok_s, completion.decode_tok_s];
    }

    fn report(self, steps: u64) {
        let Self { start, prompts, prompt_tokens, new_tokens, speeds: [prefill, decode] } = self;
        let overall = speed(new_tokens, start);
        let [prompt_tokens, new_tokens] = [prompt_tokens, new_tokens].map(|count| counted(count, "token"));
        let steps = counted(steps as usize, "step");
        match prompts {
            1 => note(format_args!("prompt: {prompt_tokens}, {prefill:.1} tok/s; new: {new_tokens}, {decode:.1} tok/s; {steps}")),
            _ => note(format_args!("{prompts} prompts: {prompt_tokens}; new: {new_tokens}, {overall:.1} tok/s with prefill")),
        }
    }
}

/// Tokens a second. It is finite even if the clock has not moved.
fn speed(tokens: usize, since: Instant) -> f64 {
    tokens as f64 / since.elapsed().as_secs_f64().max(1e-9)
}
