//! Reading and writing whole files.

use super::aside::Aside;
use crate::tensor::{Bytes, Tensor};
use anyhow::{Context, Result, ensure};
use safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};
use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    path::Path,
};

/// Bytes of a tensor that are in memory at once while it is written.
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

/// A UTF-8 file's text, with no byte order mark and with `\n` for `\r\n`.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = map(path)?;
    let text = str::from_utf8(&bytes).with_context(|| format!("{} is not UTF-8 text", path.display()))?;
    Ok(clean(text))
}

/// A text without what editors add to it: a byte order mark, and carriage returns at the ends of lines.
pub fn clean(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n")
}

/// Writes beside `path` and renames, so that a failure leaves whatever was there before.
pub fn write_atomically(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<()> {
    let attempt = || {
        let (file, aside) = Aside::within(folder_of(path), |path| File::create_new(path))?;
        write_and_sync(&file, write)?;
        aside.publish(|aside| fs::rename(aside, path))?;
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

/// Starts a safetensors file. The tensors' bytes must follow in the order of these names, types and shapes.
pub fn write_safetensors_header(out: &mut impl Write, tensors: impl Iterator<Item = (String, Dtype, Vec<usize>)>) -> Result<()> {
    let mut end = 0;
    let entries = tensors.map(|(name, dtype, shape)| {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        (name, TensorInfo { dtype, shape, data_offsets: (start, end) })
    });
    let mut header = serde_json::to_vec(&Metadata::new(Some([("format".into(), "pt".into())].into()), entries.collect())?)?;
    header.resize(header.len().next_multiple_of(size_of::<u64>()), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    Ok(out.write_all(&header)?)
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
