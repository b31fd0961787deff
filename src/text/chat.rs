//! Conversations, written out as a model was trained to see them.

mod answer_format;
mod arguments;
mod capabilities;
mod jinja;
mod marks;
mod parser;
#[cfg(test)]
pub(crate) mod parser_tests;
pub(crate) mod syntax;
mod template;
#[cfg(test)]
pub(crate) mod tests;
#[cfg(test)]
pub(crate) mod tool_tests;

pub use answer_format::AnswerFormat;
pub(crate) use answer_format::{Start, TYPES, Tool, constants, type_of, types};
pub(crate) use capabilities::Capabilities;
pub use parser::ToolCallDelta;
pub(crate) use parser::{AnswerParser, Delta};
pub(super) use template::Template;

use super::{
    ChatOptions, Message, Vocabulary, continuation,
    tokenizer_files::llama2c::{BOS, EOS},
};
use anyhow::{Context, Result, bail, ensure};

#[expect(clippy::large_enum_variant, reason = "a tokenizer has one, behind an Arc")]
pub(super) enum Chat {
    Template(Template),
    /// `[INST] … [/INST]`, for tokenizers whose special tokens have no text.
    Llama2,
}

impl Chat {
    pub fn capabilities(&self) -> &Capabilities {
        match self {
            Self::Template(template) => template.capabilities(),
            Self::Llama2 => &Capabilities::GENERIC,
        }
    }

    pub fn encode(&self, vocabulary: &dyn Vocabulary, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        let (mut ids, continues) = (Vec::new(), options.continue_final_message);
        let has_calls = messages.last().is_some_and(|last| !last.tool_calls.is_empty());
        ensure!(!(continues && has_calls), "the last message has tool calls, so it cannot be continued; add their results");
        let Self::Template(template) = self else {
            let mut messages = self.capabilities().adapt(messages, options)?.0;
            let begun = messages.pop_if(|last| continues && last.role == "assistant");
            encode_llama2(vocabulary, &messages, &mut ids)?;
            if let Some(begun) = begun {
                encode_llama2_answer(vocabulary, &begun.content, &mut ids)?;
                ids.pop();
            }
            return Ok(ids);
        };
        let (mut messages, mut options) = (messages.to_vec(), options.clone());
        let escapes = template.escape(&mut messages, &mut options)?;
        let text = match continues {
            true => template.render_split(messages.len() - 1, &messages, &options, false)?.0,
            false => template.render_checked(&messages, &options, true)?,
        };
        template.encode(vocabulary, &text, &escapes, &mut ids).map(|()| ids)
    }

    /// The ids that ask for the last of `messages`, and those of that answer up to and with the token that ends its turn.
    ///
    /// Where the template writes no such token, it is `end`.
    pub fn exchange(
        &self,
        vocabulary: &dyn Vocabulary,
        messages: &[Message],
        options: &ChatOptions,
        end: Option<u32>,
    ) -> Result<[Vec<u32>; 2]> {
        let (last, mut prompt, mut options) = (messages.len() - 1, Vec::new(), options.clone());
        let Self::Template(template) = self else {
            let (adapted, mut answer) = (self.capabilities().adapt(&messages[last..], &ChatOptions::default())?.0, Vec::new());
            encode_llama2_answer(vocabulary, &adapted[0].content, &mut answer)?;
            return Ok([self.encode(vocabulary, &messages[..last], &options)?, answer]);
        };
        // A template whose reasoning is off by default would close it in the prompt.
        if !messages[last].reasoning_content.is_empty() {
            options.chat_template_kwargs.entry(ChatOptions::ENABLE_THINKING).or_insert(true.into());
        }
        let prompt_text = template.render_checked(&messages[..last], &options, true)?;
        let rest = answer_text(template, messages, &options, &prompt_text)?;
        let after = answer_end(template, messages, &options, &rest);
        let written = template.end_of_turn(&rest[after..]);
        let length = after + written.unwrap_or(rest[after..].len() - rest[after..].trim_start().len());

        let encode = |text: &str, ids: &mut Vec<u32>| template.encode(vocabulary, text, &[], ids);
        encode(&prompt_text, &mut prompt)?;
        let mut whole = Vec::new();
        encode(&(prompt_text + &rest[..length]), &mut whole)?;
        // Where a token spans the start of the answer, the prompt's ids count: they are what the model gets at inference.
        let mut answer = match whole.strip_prefix(&prompt[..]) {
            Some(answer) => answer.to_vec(),
            None => continuation(vocabulary, &rest[..length], encode)?,
        };
        answer.extend(end.filter(|_| written.is_none()));
        Ok([prompt, answer])
    }
}

/// The text that follows `prompt_text` when the last of `messages` answers it.
fn answer_text(template: &Template, messages: &[Message], options: &ChatOptions, prompt_text: &str) -> Result<String> {
    let (last, capabilities) = (messages.len() - 1, template.capabilities());
    let (open, close) = (capabilities.reasoning.open.trim(), capabilities.reasoning.close.trim());
    let (content, reasoning) = (messages[last].content.trim(), messages[last].reasoning_content.trim());
    let whole = template.render_checked(messages, options, false)?;
    let after = |index, messages, asks| template.render_split(index, messages, options, asks).map(|(_, after)| after);
    // The prompt may open the reasoning, or open and close it, where a finished chat has neither.
    let prompt = prompt_text.trim_end();
    let closed = prompt.strip_suffix(close).and_then(|prompt| prompt.trim_end().strip_suffix(open));
    let (opened, without_marks) = (prompt.ends_with(open), closed.or(prompt.strip_suffix(open)));
    ensure!(
        closed.is_none() || reasoning.is_empty() && !content.contains(close),
        "an answer has reasoning, but the chat template turns reasoning off"
    );

    let rest = if let Some(rest) = whole.strip_prefix(prompt_text) {
        rest.to_owned()
    } else if opened && reasoning.is_empty() {
        ensure!(
            content.contains(close),
            "the chat template starts each answer with {open}, so an answer needs `reasoning_content`, or {close} as plain text"
        );
        content.strip_prefix(open).unwrap_or(content).trim_start().to_owned() + &after(last, messages, false)?
    } else if let Some(rest) = without_marks.and_then(|prompt| whole.strip_prefix(prompt)) {
        rest.trim_start().trim_start_matches(open).trim_start().to_owned()
    } else {
        // Mistral's template writes the earlier turns in another way once an answer follows them.
        let (closing, ending) = (after(last - 1, &messages[..last], true)?, after(last - 1, messages, false)?);
        let rest = ending.strip_prefix(&closing).with_context(|| {
            format!(
                "the chat template does not put an answer right after the prompt for it: a prompt ends in {closing:?}, \
                 and a finished chat has {:?} there",
                &ending[..ending.ceil_char_boundary(closing.len() + 16)]
            )
        });
        rest?.to_owned()
    };
    if reasoning.is_empty() || rest.contains(close) {
        return Ok(rest);
    }
    // Many templates leave the reasoning out of a finished chat.
    let written = capabilities.write_reasoning(reasoning);
    Ok(written[if opened { capabilities.reasoning.open.len() } else { 0 }..].to_owned() + &rest)
}

/// Where the content and the calls of the last of `messages` end in `rest`, its text.
fn answer_end(template: &Template, messages: &[Message], options: &ChatOptions, rest: &str) -> usize {
    let (last, calls) = (messages.len() - 1, template.capabilities().calls);
    // A template may rewrite the content, whose own special tokens must not pass for the end of the turn.
    let closing = template.render_split(last, messages, options, false).ok();
    let content_end = closing.and_then(|(_, closing)| Some(rest.strip_suffix(&closing)?.len()));
    let end_of = |found: Option<usize>, text: &str| found.map(|start| start + text.len());
    let (content, mark) = (messages[last].content.trim(), [calls.close, calls.end].concat());
    let mark = if mark.is_empty() { "}" } else { &mark };
    let calls_end = end_of(rest.rfind(mark), mark).filter(|_| !messages[last].tool_calls.is_empty());
    content_end.or(end_of(rest.find(content), content)).max(calls_end).unwrap_or(0)
}

fn encode_llama2(vocabulary: &dyn Vocabulary, messages: &[Message], ids: &mut Vec<u32>) -> Result<()> {
    const ORDER: &str = "Llama 2's chat format takes an optional system message, then user and assistant in turn, the user last";
    let (mut system, turns) = match messages {
        [first, rest @ ..] if first.role == "system" => (Some(format!("<<SYS>>\n{}\n<</SYS>>\n\n", first.content)), rest),
        _ => (None, messages),
    };
    let roles = ["user", "assistant"].into_iter().cycle();
    if turns.len().is_multiple_of(2) || turns.iter().zip(roles).any(|(turn, role)| turn.role != role) {
        bail!(ORDER);
    }
    for exchange in turns.chunks(2) {
        ids.push(BOS);
        vocabulary.encode(&format!("[INST] {}{} [/INST]", system.take().unwrap_or_default(), exchange[0].content), true, ids)?;
        if let Some(Message { content, .. }) = exchange.get(1) {
            encode_llama2_answer(vocabulary, content, ids)?;
        }
    }
    Ok(())
}

fn encode_llama2_answer(vocabulary: &dyn Vocabulary, content: &str, ids: &mut Vec<u32>) -> Result<()> {
    // An answer starts with a space, which encoding adds again.
    vocabulary.encode(content.strip_prefix(' ').unwrap_or(content), true, ids)?;
    ids.push(EOS);
    Ok(())
}
