//! Gives a model a chat template, with the tokens that the template needs.

use crate::{
    format::file,
    load::{Model, Options},
    text::{Message, Tokenizer, TokenizerSource},
};
use anyhow::{Context, Result, bail};
use std::path::Path;

const CHATML: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
/// The special tokens of well-known templates that are not spelled as `<|name|>`.
const OTHER_TOKENS: [&str; 2] = ["<start_of_turn>", "<end_of_turn>"];

/// What the special tokens of a template ask of the model.
pub struct TemplateTokens {
    /// The tokens that the tokenizer lacked.
    pub added: Vec<String>,
    /// The model has never had to write or read some of the template's tokens, which no low-rank change can teach it.
    pub needs_embeddings: bool,
}

/// `name` is `chatml`, a Jinja file, or a model that has the template.
pub fn apply(model: Model, name: &str, options: &Options) -> Result<(Model, TemplateTokens)> {
    let (template, tokens) =
        find(name).with_context(|| format!("`Job::chat_template` is {name}, and must be chatml, a Jinja file or a model"))?;
    let (old, mut checkpoint) = (model.tokenizer()?, model.checkpoint.clone());
    let added = Vec::from_iter(tokens.into_iter().filter(|token| !old.added_tokens().any(|(_, own)| own == token)));
    let own = checkpoint.tokenizer.as_ref().context("the model has no tokenizer")?;
    let mut source = own.with_template(&template, &added, None)?;

    // The token that ends an answer becomes EOS, so that other programs stop at it too.
    let (tokenizer, chat) = (Tokenizer::read(&source)?, [Message::user("a"), Message::assistant("b")]);
    let exchange = tokenizer.encode_answers(&chat, &[1], None)?.next().transpose().with_context(|| name.to_owned())?;
    let last = exchange.and_then(|exchange| exchange.answer.last().copied());
    let mut needs_embeddings = !added.is_empty();
    if let Some((end, text)) = tokenizer.added_tokens().find(|&(id, _)| Some(id) == last) {
        let ends = &mut checkpoint.generation.end_tokens;
        if !ends.contains(&end) {
            ends.push(end);
            needs_embeddings |= old.eos() != Some(end);
        }
        source = own.with_template(&template, &added, Some(text))?;
    }
    checkpoint.tokenizer = Some(source);
    if !added.is_empty() {
        checkpoint.grow_vocabulary(tokenizer.size())?;
    }
    let with_template = Model::new(checkpoint, &Options { tokenizer: None, adapter: None, ..options.clone() })?;
    Ok((Model { adapter: model.adapter, ..with_template }, TemplateTokens { added, needs_embeddings }))
}

/// A template, and the special tokens that it writes.
fn find(name: &str) -> Result<(String, Vec<String>)> {
    let path = Path::new(name);
    let is_tokenizer = path.extension().is_some_and(|ending| ending == "json" || ending == "gguf");
    let template = if path.is_file() && !is_tokenizer {
        file::read_text(path)?
    } else if name.eq_ignore_ascii_case("chatml") {
        CHATML.into()
    } else {
        let source = TokenizerSource::find(name)?;
        let Some(template) = source.template()? else { bail!("it has no chat template") };
        let tokens = Tokenizer::read(&source)?;
        let written =
            tokens.added_tokens().map(|(_, text)| text).filter(|text| text.starts_with(['<', '[']) && template.contains(text));
        let written = written.map(String::from).collect();
        return Ok((template, written));
    };
    let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let names = template.split("<|").skip(1).filter_map(|rest| Some(rest.split_once("|>")?.0)).filter(|name| is_name(name));
    let others = OTHER_TOKENS.into_iter().filter(|token| template.contains(token)).map(String::from);
    let mut tokens = Vec::from_iter(names.map(|name| format!("<|{name}|>")).chain(others));
    let mut seen = std::collections::HashSet::new();
    tokens.retain(|token| seen.insert(token.clone()));
    Ok((template, tokens))
}
