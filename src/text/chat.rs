//! Conversations, written out as a model was trained to see them.

mod jinja;
mod template;
#[cfg(test)]
pub(crate) mod tests;

pub(super) use template::Template;

use super::{
    Message, Vocabulary, continuation,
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
    pub fn encode(&self, vocabulary: &dyn Vocabulary, messages: &[Message]) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        match self {
            Self::Template(template) => {
                let (escaped, escapes) = template.escape(messages)?;
                template.encode(vocabulary, &template.render_checked(&escaped, true)?, &escapes, &mut ids)?
            }
            Self::Llama2 => encode_llama2(vocabulary, messages, &mut ids)?,
        }
        Ok(ids)
    }

    /// The ids that ask for the last of `messages`, and those of that answer up to and with the token that ends its turn.
    ///
    /// Where the template writes no such token, it is `end`.
    pub fn exchange(&self, vocabulary: &dyn Vocabulary, messages: &[Message], end: Option<u32>) -> Result<[Vec<u32>; 2]> {
        let (last, mut prompt) = (messages.len() - 1, Vec::new());
        let Self::Template(template) = self else {
            let mut answer = Vec::new();
            encode_llama2_answer(vocabulary, &messages[last].content, &mut answer)?;
            return Ok([self.encode(vocabulary, &messages[..last])?, answer]);
        };
        let prompt_text = template.render_checked(&messages[..last], true)?;
        let (rest, after) = answer_text(template, messages, &prompt_text)?;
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

/// The text that follows `prompt_text` when the last of `messages` answers it, and the offset where the answer's content ends.
fn answer_text(template: &Template, messages: &[Message], prompt_text: &str) -> Result<(String, usize)> {
    let (last, open, close) = (messages.len() - 1, "<think>", "</think>");
    let (whole, content) = (template.render_checked(messages, false)?, messages[last].content.trim());
    let rest = if let Some(rest) = whole.strip_prefix(prompt_text) {
        rest.to_owned()
    } else if prompt_text.trim_end().ends_with(open) {
        // DeepSeek-R1's template opens the reasoning in a prompt, and leaves it out of a finished chat.
        ensure!(
            content.contains(close),
            "the chat template starts each answer with {open}, so an answer needs {close} as plain text"
        );
        let answer = content.strip_prefix(open).unwrap_or(content).trim_start();
        return Ok((answer.to_owned() + &template.render_after(last, messages, false)?, answer.len()));
    } else {
        // Mistral's template writes the earlier turns in another way once an answer follows them.
        let (closing, ending) =
            (template.render_after(last - 1, &messages[..last], true)?, template.render_after(last - 1, messages, false)?);
        ending
            .strip_prefix(&closing)
            .context("the chat template does not put an answer right after the prompt for it")?
            .to_owned()
    };
    // A template may rewrite the content, whose own special tokens must not pass for the end of the turn.
    let before_closing = || Some(rest.strip_suffix(&template.render_after(last, messages, false).ok()?)?.len());
    let after = rest.find(content).map(|start| start + content.len()).or_else(before_closing).unwrap_or(0);
    Ok((rest, after))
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
