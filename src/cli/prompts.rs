//! Files of prompts. Each is read once, a prompt at a time, so it may be of any length or a pipe.

use crate::data::{Column, Container, Source, for_each_prompt};
use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Deserializer, Serialize, de};
use std::{
    fmt,
    fs::File,
    io::{self, BufRead, BufReader, BufWriter, Cursor, Read, Seek},
    path::Path,
};

const FORMS: &str =
    "--prompts takes plain text with one prompt a line, JSON arrays of token ids, or records with --columns prompt=NAME";

#[derive(Serialize, Deserialize)]
pub struct Prompt {
    pub ids: Vec<u32>,
    /// The text to print ahead of the new tokens.
    pub echo: String,
}

impl From<Vec<u32>> for Prompt {
    fn from(ids: Vec<u32>) -> Self {
        Self { ids, echo: String::new() }
    }
}

/// Refuses, with a hint, a prompt that has no `-i` before it. It must come after the flags that have `MODEL`.
#[derive(clap::Args)]
pub struct StrayPrompt {
    #[arg(hide = true, value_name = "TEXT", value_parser = |_: &str| Err::<String, _>("a prompt goes after -i, in quotes"))]
    _stray: Vec<String>,
}

#[derive(clap::Args)]
pub struct PromptColumns {
    /// Read --prompts as CSV, JSON or Parquet records, and take this field of each, as in prompt=question
    #[arg(long, value_name = "prompt=NAME", value_delimiter = ',', requires = "prompts")]
    columns: Vec<Column>,
}

type Reader = BufReader<io::Chain<Cursor<Vec<u8>>, File>>;

enum Content {
    /// One prompt a line. Blank lines are skipped.
    Text(Reader),
    /// Arrays of ids, one after another or within an outer array.
    Json(Reader),
    /// `openelm_prompt.bin`: a count, a length and then the ids, all i32.
    Binary(Reader),
    Records(Source, Vec<Column>),
}

pub struct PromptFile {
    name: String,
    content: Content,
}

/// Takes one prompt, or says what is wrong with it.
type Sink<'a> = &'a mut dyn FnMut(Prompt) -> Result<()>;

impl PromptFile {
    pub fn open(path: &Path, PromptColumns { columns }: &PromptColumns) -> Result<Self> {
        let (name, mut head) = (path.display().to_string(), Vec::new());
        if !columns.is_empty() {
            return Ok(Self { name, content: Content::Records(Source::file(path), columns.clone()) });
        }
        let file = File::open(path).and_then(|file| (&file).take(Container::HEAD as u64).read_to_end(&mut head).map(|_| file));
        let file = file.with_context(|| format!("cannot read {name}"))?;
        let head = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&head).to_vec();

        // A line of ids makes the file JSON even if a later one is broken. A line such as `[INST] Hello` is text.
        let line = head.trim_ascii_start().split(|byte| b"\r\n".contains(byte)).next().unwrap_or_default();
        let starts_with_ids = line.starts_with(b"[") && line.iter().all(|byte| b"[],-.0123456789 \t".contains(byte));
        let content = match (Container::of(path, &head), &head[..]) {
            (Container::Text, [_, _, _, 0, ..]) => Content::Binary,
            (Container::Json, _) => Content::Json,
            (Container::Text | Container::Table, _) if starts_with_ids => Content::Json,
            (Container::Text, _) => Content::Text,
            (other, _) => bail!("{name} is {}; {FORMS}", other.description()),
        };
        Ok(Self { name, content: content(BufReader::new(Cursor::new(head).chain(file))) })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_text(&self) -> bool {
        matches!(self.content, Content::Text(_) | Content::Records(..))
    }

    /// Encodes and checks every prompt before it gives the first. Meanwhile they wait in a temporary file.
    pub fn check(
        self,
        encode: &dyn Fn(&str) -> Result<Prompt>,
        check: &dyn Fn(&[u32]) -> Result<()>,
    ) -> Result<impl Iterator<Item = Result<Prompt>> + use<>> {
        let mut spool = BufWriter::new(tempfile::tempfile().context("cannot make a temporary file")?);
        let mut count = 0;
        let sink: Sink = &mut |prompt| {
            check(&prompt.ids)?;
            count += 1;
            serde_json::to_writer(&mut spool, &prompt).context("cannot write to a temporary file")
        };
        let name = || self.name.clone();
        match self.content {
            Content::Text(reader) => read_lines(reader, |text| sink(encode(text)?)).with_context(name),
            Content::Json(reader) => read_json(reader, sink).with_context(name),
            Content::Binary(reader) => read_binary(reader, sink).with_context(name),
            Content::Records(source, columns) => for_each_prompt(&source, &columns, |text| sink(encode(text)?)),
        }?;
        ensure!(count > 0, "{} has no prompts", self.name);

        let mut spool = spool.into_inner()?;
        spool.rewind()?;
        Ok(serde_json::Deserializer::from_reader(BufReader::new(spool)).into_iter().map(|prompt| Ok(prompt?)))
    }
}

fn read_lines(reader: impl BufRead, mut take: impl FnMut(&str) -> Result<()>) -> Result<()> {
    for (number, line) in (1u64..).zip(reader.lines()) {
        let mut take_line = |line: String| line.split('\r').filter(|text| !text.trim().is_empty()).try_for_each(&mut take);
        line.map_err(Into::into).and_then(&mut take_line).with_context(|| format!("line {number}"))?;
    }
    Ok(())
}

fn read_json(reader: impl Read, sink: Sink) -> Result<()> {
    let mut json = serde_json::Deserializer::from_reader(reader);
    while json.end().is_err() {
        json.deserialize_seq(Element(sink)).map_err(|error| anyhow!("{error}; {FORMS}"))?;
    }
    Ok(())
}

/// Parses a token id, which it returns, or an array, whose prompts it passes on. serde adds the line to an error.
struct Element<'a>(Sink<'a>);

impl<'de> de::DeserializeSeed<'de> for Element<'_> {
    type Value = Option<u32>;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Self::Value, D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> de::Visitor<'de> for Element<'_> {
    type Value = Option<u32>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array of token ids")
    }

    fn visit_u64<E: de::Error>(self, id: u64) -> Result<Self::Value, E> {
        id.try_into().map(Some).map_err(|_| E::custom(format!("token id {id} is out of range")))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut array: A) -> Result<Self::Value, A::Error> {
        let (mut ids, mut nested) = (Vec::new(), false);
        while let Some(element) = array.next_element_seed(Element(self.0))? {
            ids.extend(element);
            nested |= element.is_none();
            if nested && !ids.is_empty() {
                return Err(de::Error::custom("an array has both ids and arrays"));
            }
        }
        if !nested {
            (self.0)(ids.into()).map_err(|error| de::Error::custom(format!("{error:#}")))?;
        }
        Ok(None)
    }
}

fn read_binary(mut reader: impl BufRead, sink: Sink) -> Result<()> {
    const NEITHER: &str = "it is neither UTF-8 text nor a whole openelm_prompt.bin";
    let mut word = || {
        let mut bytes = [0; 4];
        reader.read_exact(&mut bytes).map(|()| u32::from_le_bytes(bytes)).context(NEITHER)
    };
    let (count, length) = (word()?, word()?);
    for number in 1..=count {
        let ids = (0..length).map(|_| word()).collect::<Result<Vec<_>>>()?;
        sink(ids.into()).with_context(|| format!("prompt {number}"))?;
    }
    ensure!(reader.fill_buf()?.is_empty(), "{NEITHER}: it has more than {count} prompts of {length} ids");
    Ok(())
}
