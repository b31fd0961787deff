//! Reading and writing whole files.

use super::temp_path::TempPath;
use crate::tensor::{Bytes, Tensor};
use anyhow::{Context, Result, ensure};
use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    path::Path,
};

/// Ends the refusal of a file that is no model.
pub const READABLE: &str = "shadelm reads Hugging Face folders with safetensors weights, GGUF, the checkpoints of llama2.c and llm.c, \
    the OpenELM int8 file and gpt_weights folders";

/// Bytes of a tensor or of a text that are in memory at once.
const PIECE: usize = 4 << 20;

/// Maps a file that should hold something.
pub fn map(path: &Path) -> Result<Bytes> {
    ensure!(!path.exists() || path.is_file(), "{} is not a regular file", path.display());
    let bytes = Bytes::map(path)?;
    ensure!(!bytes.is_empty(), "{} is empty", path.display());
    ensure!(
        !bytes.starts_with(b"version https://git-lfs"),
        "{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository",
        path.display()
    );
    Ok(bytes)
}

/// The number that a file starts with.
pub fn magic(bytes: &[u8]) -> Option<u32> {
    bytes.first_chunk().copied().map(u32::from_le_bytes)
}

/// A UTF-8 file's text, [cleaned](clean).
pub fn read_text(path: &Path) -> Result<String> {
    Ok(clean(as_text(path, &map(path)?)?))
}

pub fn as_text<'a>(path: &Path, bytes: &'a [u8]) -> Result<&'a str> {
    str::from_utf8(bytes).with_context(|| format!("{} is not UTF-8 text", path.display()))
}

/// A text without what editors add to it: a byte order mark, and line ends other than `\n`.
pub fn clean(text: &str) -> String {
    clean_pieces(text).collect()
}

/// As [`clean`], a few megabytes at a time. Among lines that end in `\n`, a lone `\r` is content and stays.
pub fn clean_pieces(text: &str) -> impl Iterator<Item = String> {
    let mut rest = text.trim_start_matches('\u{feff}');
    let line_end = if rest.contains('\n') { "\r\n" } else { "\r" };
    std::iter::from_fn(move || {
        let (end, piece) = (rest.ceil_char_boundary(PIECE), rest);
        let end = end + usize::from(rest[end..].starts_with('\n'));
        rest = &rest[end..];
        (end > 0).then(|| piece[..end].replace(line_end, "\n"))
    })
}

/// Decides whether a path that the user named may be written. None of the `inputs` may, under any name, and another file
/// that holds something only with `force`.
pub fn check_output<'a>(path: &Path, inputs: impl IntoIterator<Item = &'a Path>, force: bool) -> Result<()> {
    let (name, Ok(metadata)) = (path.display(), path.metadata()) else { return Ok(()) };
    ensure!(metadata.is_file(), "{name} is not a regular file; name another output");
    // Opening a pipe would wait for its writer.
    let is_input = inputs.into_iter().any(|input| input.is_file() && same_file::is_same_file(path, input).unwrap_or(false));
    ensure!(!is_input, "{name} is an input of this command; name another output");
    ensure!(force || metadata.len() == 0, "{name} exists; `Conversion::force` replaces it");
    Ok(())
}

/// Writes beside `path` and renames, so that a failure leaves whatever was there before.
pub fn write_atomically(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<()> {
    let attempt = || {
        let (file, temp) = TempPath::within(folder_of(path), |path| File::create_new(path))?;
        write_and_sync(&file, write)?;
        temp.publish(|temp| fs::rename(temp, path))?;
        anyhow::Ok(())
    };
    attempt().with_context(|| format!("cannot write {}", path.display()))
}

/// Writes a file that does not exist yet, in a place where nobody reads it before it is whole.
pub fn write_new(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<()> {
    write_and_sync(&File::create_new(path)?, write)
}

fn write_and_sync(file: &File, write: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<()> {
    let mut out = BufWriter::new(file);
    write(&mut out)?;
    out.flush()?;
    Ok(file.sync_all()?)
}

/// Writes `bytes`, then zeros up to `length`.
pub fn write_padded(out: &mut impl Write, bytes: &[u8], length: usize) -> Result<()> {
    Ok(out.write_all(&[bytes, &vec![0; length - bytes.len()]].concat())?)
}

pub fn copy(from: &Path, to: &Path) -> Result<()> {
    let bytes = map(from)?;
    write_atomically(to, |out| Ok(out.write_all(&bytes)?))
}

/// A tensor in slices of a few megabytes. Each leaves resident memory once the next is asked for.
pub fn pieces(tensor: &Tensor) -> impl Iterator<Item = Tensor> {
    let rows = (PIECE / tensor.dtype().row_bytes(tensor.cols())).max(1);
    let piece = move |start: usize| tensor.slice(start.min(tensor.rows())..tensor.rows().min(start + rows));
    (0..tensor.rows() + rows).step_by(rows).filter_map(move |start| {
        start.checked_sub(rows).inspect(|&previous| piece(previous).release());
        (start < tensor.rows()).then(|| piece(start))
    })
}

pub fn write_tensor(out: &mut impl Write, tensor: &Tensor) -> Result<()> {
    Ok(pieces(tensor).try_for_each(|piece| out.write_all(&piece.bytes()))?)
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
