//! Compares a model's tokenizer with the one in its converted copy.

use super::{
    Message, Tokenizer, TokenizerSource,
    tokenizer_files::{Contents, Method, gguf::without_our_keys},
};
use anyhow::{Result, bail};

/// Together these texts meet each rule by which tokenizers split and normalize text.
const TEXTS: [&str; 8] = [
    "Hello, world! It's what they'LL say.",
    " one space first",
    "\ntwo  spaces,   three\tand a tab \n\n  \r\nat the end ",
    "3.14159, 1234567 and  42; x1 ²½",
    "caf\u{e9} cafe\u{301} \u{fb01} \u{ff21} İ ß",
    "日本語、한국어, русский 🦀👍🏽",
    "fn main() { return a_b->c[0] != \"x\"; } // ...\n",
    "aaaaaaaaa ----------",
];
/// How many ordinary tokens are tried as texts.
const SAMPLED_TOKENS: usize = 512;

/// Fails, with an example, unless `after` gives the ids that `before` does, for a model of `vocab` tokens.
///
/// If `after` was read from a `gguf` file, llama.cpp must get the same chats from that file too.
pub(crate) fn check_same_ids(
    mut before: Tokenizer,
    mut after: Tokenizer,
    vocab: usize,
    gguf: Option<&TokenizerSource>,
) -> Result<()> {
    let time = before.hold_clock(None)?;
    after.hold_clock(time.as_deref())?;
    // In GGUF, Gemma 4's prompts start with BOS whatever the file says.
    if let Some(gguf) = gguf.filter(|_| before.prefix != after.prefix)
        && matches!(gguf.lexicon()?.method, Method::Ranks { .. })
    {
        after.prefix = before.prefix.clone();
    }
    let fault = "the format cannot hold all of the tokenizer's rules";
    let advice = "A Hugging Face folder holds them all. Or name another tokenizer with `Options::tokenizer`, or accept the \
                  difference with `Conversion::allow_tokenizer_change`";
    let size = before.vocabulary.size().min(vocab);
    // A model may lack an added token that it never sees. llama2.c's file never finds a special token in a text.
    let added = before.added.iter().chain(after.added.iter()).filter(|(id, _)| (*id as usize) < size);
    let added = added.filter(|_| !before.is_llama2c() && !after.is_llama2c());
    // Gemma 3's runs of `▁` are written as ordinary tokens. That changes only a text which has the mark itself.
    let added = added.filter(|(_, token)| token.chars().any(|character| character != '▁'));
    let around = added.flat_map(|(_, token)| [format!("a{token}b"), format!("a {token} b"), format!("{token}\n{token}")]);
    let specials = before.vocabulary.specials();
    let sampled = (0..size as u32).step_by(size / SAMPLED_TOKENS + 1).filter(|id| !specials.contains(id));
    let sampled = sampled.filter_map(|id| String::from_utf8(before.spell(Some(id), id)).ok());
    // Merges cannot tie, as scores can, so the two may cut a long run of spaces at different places.
    let sampled = sampled.filter(|text| !text.trim().is_empty());
    for text in TEXTS.map(String::from).into_iter().chain(around).chain(sampled) {
        if let Some(difference) = difference(before.encode_prompt(&text), after.encode_prompt(&text)) {
            bail!("{fault}: {text:?} {difference}. {advice}");
        }
    }
    // Chat is refused where a format holds no template, so it cannot go wrong.
    if !before.has_chat_template() || !after.has_chat_template() {
        return Ok(());
    }
    if let Some(difference) = chat_difference(&before, &after) {
        bail!("{fault}: a chat {difference}. {advice}");
    }
    if let Some(gguf) = gguf
        && let Some(difference) = as_in_llama_cpp(gguf, time.as_deref())?.and_then(|theirs| chat_difference(&before, &theirs))
    {
        bail!(
            "llama.cpp puts a space after each special token of SentencePiece and strips none, and this tokenizer differs: a chat \
             {difference} there. Add `Conversion::allow_tokenizer_change` to write the file all the same: shadelm will read it with \
             the source's ids, and llama.cpp with those spaces, as it reads its own converter's file"
        );
    }
    Ok(())
}

/// The tokenizer of a GGUF file without the keys that only we read, if it has any.
fn as_in_llama_cpp(gguf: &TokenizerSource, time: Option<&str>) -> Result<Option<Tokenizer>> {
    let ours = gguf.lexicon()?;
    let lexicon = without_our_keys(ours.clone());
    if lexicon == ours {
        return Ok(None);
    }
    let mut tokenizer = Tokenizer::new(Contents::Lexicon(lexicon))?;
    tokenizer.hold_clock(time).map(|_| Some(tokenizer))
}

fn chat_difference(before: &Tokenizer, after: &Tokenizer) -> Option<String> {
    let chat = [Message::system("Be brief."), Message::user("Hi there"), Message::assistant("Hello!"), Message::user("Why?")];
    [&chat[1..2], &chat[1..], &chat].into_iter().find_map(|chat| difference(before.encode_chat(chat), after.encode_chat(chat)))
}

/// Describes how the ids differ. A text that the source tokenizer refuses has no ids to keep.
fn difference(before: Result<Vec<u32>>, after: Result<Vec<u32>>) -> Option<String> {
    match (before.ok()?, after) {
        (before, Ok(after)) => (before != after).then(|| format!("is {before:?}, and would become {after:?}")),
        (before, Err(error)) => Some(format!("is {before:?}, and would be refused: {error:#}")),
    }
}
