//! llama2.c's `tokenizer.bin`: SentencePiece's pieces with their scores.

use super::{Kind, Lexicon, Method, SpacePrefix, byte_piece};
use crate::{format::cursor::Cursor, tensor::Bytes};
use anyhow::{Context, Result, bail, ensure};

pub const BOS: u32 = 1;
pub const EOS: u32 = 2;
/// The id of byte 0. The pieces that text can merge into follow the bytes.
const FIRST_BYTE: usize = 3;
const FIRST_PIECE: usize = FIRST_BYTE + 256;

/// Llama 2's chat format, for the formats that state one.
const TEMPLATE: &str = r"{%- set skipped = 1 if messages[0]['role'] == 'system' else 0 -%}
{%- for message in messages[skipped:] -%}
    {%- if message['role'] != ('user' if loop.index0 % 2 == 0 else 'assistant') -%}
        {{- raise_exception('after an optional system message come user and assistant in turn') -}}
    {%- elif message['role'] == 'user' -%}
        {%- set system = '<<SYS>>\n' + messages[0]['content'] + '\n<</SYS>>\n\n' if skipped and loop.first else '' -%}
        {{- bos_token + '[INST] ' + system + message['content'] + ' [/INST]' -}}
    {%- else -%}
        {{- ('' if message['content'].startswith(' ') else ' ') + message['content'] + eos_token -}}
    {%- endif -%}
{%- endfor -%}";

/// llama2.c names a tokenizer that it trained after its size.
pub fn name(vocab: usize) -> String {
    if vocab == 32_000 { "tokenizer.bin".into() } else { format!("tok{vocab}.bin") }
}

/// A token as the file holds it and as llama2.c prints it.
pub fn stored(text: &str, id: usize) -> String {
    if matches!(id as u32, BOS | EOS) { format!("\n{text}\n") } else { text.replace('▁', " ") }
}

pub(super) fn read(bytes: &Bytes) -> Result<Lexicon> {
    let (mut cursor, mut tokens, mut scores) = (Cursor::new(bytes), Vec::new(), Vec::new());
    cursor.at = size_of::<u32>();
    while cursor.left() > 0 || tokens.len() < FIRST_PIECE {
        let id = tokens.len();
        let mut take = || {
            scores.push(cursor.read().ok()?);
            let length = cursor.read::<u32>().ok()?;
            str::from_utf8(cursor.take(length as usize).ok()?).ok()
        };
        let text = take().with_context(|| format!("not a tokenizer, or truncated at token {id}"))?;
        tokens.push(match id {
            0 => (text.into(), Kind::Unknown),
            1..FIRST_BYTE => (text.trim_matches('\n').into(), Kind::Control),
            FIRST_BYTE..FIRST_PIECE => (text.into(), Kind::Byte),
            _ => (text.replace(' ', "▁"), Kind::Normal),
        });
        check_byte(text, id).context("not a llama2.c tokenizer")?;
    }
    let method = Method::Scores { scores, prefix: SpacePrefix::Always };
    Ok(Lexicon {
        tokens,
        method,
        stripping: Default::default(),
        bos: Some(BOS),
        eos: Some(EOS),
        add_bos: true,
        template: Some(TEMPLATE.into()),
    })
}

fn check_byte(text: &str, id: usize) -> Result<()> {
    let byte = id.checked_sub(FIRST_BYTE).and_then(|byte| u8::try_from(byte).ok());
    ensure!(byte.is_none() || byte_piece(text) == byte, "token {id} should be <0x{:02X}>", id - FIRST_BYTE);
    Ok(())
}

pub fn to_bytes(lexicon: &Lexicon) -> Result<Vec<u8>> {
    let Lexicon { tokens, method: Method::Scores { scores, .. }, bos: Some(BOS), eos: Some(EOS), .. } = lexicon else {
        bail!("llama2.c's file holds only SentencePiece tokenizers like Llama 2's");
    };
    let extra = tokens.iter().skip(FIRST_BYTE).find(|token| matches!(token.1, Kind::Control | Kind::Added));
    ensure!(extra.is_none() && tokens.len() >= FIRST_PIECE, "llama2.c's file holds three special tokens, the bytes, and pieces");
    let texts: Vec<_> = tokens.iter().enumerate().map(|(id, token)| stored(&token.0, id)).collect();
    let mut bytes = (texts.iter().map(String::len).fold(0, usize::max) as u32).to_le_bytes().to_vec();
    for (id, (text, score)) in texts.iter().zip(scores).enumerate() {
        check_byte(text, id)?;
        bytes.extend([&score.to_le_bytes(), &(text.len() as u32).to_le_bytes(), text.as_bytes()].concat());
    }
    Ok(bytes)
}
