//! GGUF's container: typed keys, a table of tensors, then their data.

use super::{
    cursor::Cursor,
    file,
    json::{Json, checked_size},
};
use crate::tensor::{Bytes, DType, Tensor};
use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use std::{
    collections::{BTreeMap, BTreeSet},
    io::Write,
};

pub const MAGIC: u32 = u32::from_le_bytes(*b"GGUF");
const ALIGNMENT: usize = 32;
/// The most values that all keys together may hold. The largest vocabularies need about a million.
const MAX_VALUES: u64 = 1 << 21;
const MAX_TENSORS: u64 = 1 << 17;

/// Each weight type with its GGUF id, and the `general.file_type` of a file that is mostly of it.
const TYPES: [(DType, u32, u32); 25] = [
    (DType::F32, 0, 0),
    (DType::F16, 1, 1),
    (DType::Q4, 2, 2),
    (DType::Q4_1, 3, 3),
    (DType::Q5_0, 6, 8),
    (DType::Q5_1, 7, 9),
    (DType::Q8, 8, 7),
    (DType::Q4K, 12, 15),
    (DType::Q5K, 13, 17),
    (DType::Q6K, 14, 18),
    (DType::Bf16, 30, 32),
    (DType::Q2K, 10, 10),
    (DType::Q3K, 11, 12),
    (DType::Iq4Nl, 20, 25),
    (DType::Iq4Xs, 23, 30),
    (DType::Mxfp4, 39, 38),
    (DType::Iq1S, 19, 24),
    (DType::Iq1M, 29, 31),
    (DType::Iq2Xxs, 16, 19),
    (DType::Iq2Xs, 17, 20),
    (DType::Iq2S, 22, 29),
    (DType::Iq3Xxs, 18, 23),
    (DType::Iq3S, 21, 26),
    (DType::Tq1_0, 34, 36),
    (DType::Tq2_0, 35, 37),
];

/// The names of all types by id, to refuse the others with.
const TYPE_NAMES: &str = "F32 F16 Q4_0 Q4_1 Q4_2 Q4_3 Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS IQ1_S \
    IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 Q4_0_4_4 Q4_0_4_8 Q4_0_8_8 TQ1_0 TQ2_0 IQ4_NL_4_4 IQ4_NL_4_8 \
    IQ4_NL_8_8 MXFP4 NVFP4 Q1_0";

const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// The keys alone.
pub fn read_keys(bytes: &Bytes) -> Result<Json> {
    Ok(Reader::start(bytes)?.1)
}

/// `check` sees the keys before any tensor is read. With `header_only`, the tensors have their shapes and are all ones.
pub fn read(bytes: &Bytes, header_only: bool, check: impl Fn(&Json) -> Result<()>) -> Result<(Json, BTreeMap<String, Tensor>)> {
    let (mut reader, keys) = Reader::start(bytes)?;
    check(&keys)?;
    let ((mut entries, data), alignment) = (reader.table(&keys)?, alignment(&keys)?);
    entries.sort_by_key(|entry| entry.offset);
    let (mut tensors, mut end) = (BTreeMap::new(), 0);
    for entry @ &Entry { ref name, offset, .. } in &entries {
        let tensor = entry.matrix().and_then(|(rows, cols, dtype)| {
            // A wrong offset would otherwise give other bytes as weights.
            ensure!(
                offset.is_multiple_of(alignment),
                "its offset of {offset} is no multiple of {alignment}, so the file is damaged"
            );
            ensure!(offset >= end, "it starts within the tensor before it, so the file is damaged");
            end = offset.saturating_add(rows.saturating_mul(dtype.row_bytes(cols)));
            reader.cursor.at = data.saturating_add(offset);
            if header_only { Ok(Tensor::constant(rows, cols, 1.0)) } else { reader.cursor.tensor(rows, cols, dtype) }
        });
        let tensor = tensor.with_context(|| format!("the tensor `{name}`"))?;
        ensure!(tensors.insert(name.clone(), tensor).is_none(), "the tensor `{name}` is stored twice");
    }
    Ok((keys, tensors))
}

/// A tensor of any type and rank, as the table describes it.
#[derive(serde::Serialize)]
pub struct Listed {
    pub name: String,
    /// The outermost dimension comes first.
    pub shape: Vec<usize>,
    #[serde(rename = "type")]
    pub dtype: String,
    /// The distance to the next tensor, which is known for every type.
    pub bytes: usize,
}

/// The keys and the table of tensors.
pub fn list(bytes: &Bytes) -> Result<(Json, Vec<Listed>)> {
    let (mut reader, keys) = Reader::start(bytes)?;
    let (entries, data) = reader.table(&keys)?;
    let (starts, length) = (BTreeSet::from_iter(entries.iter().map(|entry| entry.offset)), bytes.len().saturating_sub(data));
    ensure!(starts.last().is_none_or(|&last| last < length), "the file is truncated");
    let describe = |Entry { name, shape, id, offset }| {
        let dtype = dtype_of(id).map_or(type_name(id).to_lowercase(), |dtype| dtype.name().into());
        Listed { name, shape, dtype, bytes: starts.range(offset + 1..).next().unwrap_or(&length) - offset }
    };
    Ok((keys, entries.into_iter().map(describe).collect()))
}

fn alignment(keys: &Json) -> Result<usize> {
    Ok(keys.optional_size("general.alignment")?.unwrap_or(ALIGNMENT))
}

fn dtype_of(id: u32) -> Option<DType> {
    TYPES.iter().find(|entry| entry.1 == id).map(|entry| entry.0)
}

fn type_name(id: u32) -> String {
    TYPE_NAMES.split(' ').nth(id as usize).map_or(id.to_string(), String::from)
}

struct Entry {
    name: String,
    /// The outermost dimension comes first.
    shape: Vec<usize>,
    id: u32,
    offset: usize,
}

impl Entry {
    /// Its rows, columns and type. A stack is read as the rows of each matrix in turn.
    fn matrix(&self) -> Result<(usize, usize, DType)> {
        let rank = self.shape.len();
        ensure!(matches!(rank, 1..=3), "it has {rank} dimensions, so it is no vector, matrix or stack of matrices");
        let sizes = self.shape.iter().map(|&size| checked_size("shape", size as i64)).collect::<Result<Vec<_>>>()?;
        let dtype = dtype_of(self.id).with_context(|| {
            let known = TYPES.map(|entry| type_name(entry.1)).join(", ");
            format!("the type {} is not supported; shadelm reads {known}", type_name(self.id))
        })?;
        let (rows, cols) = (sizes[..rank - 1].iter().product(), sizes[rank - 1]);
        ensure!(cols.is_multiple_of(dtype.block()), "its rows of {cols} are not whole {dtype} blocks");
        Ok((rows, cols, dtype))
    }
}

struct Reader<'a> {
    cursor: Cursor<'a>,
    tensors: u64,
    values: u64,
}

impl<'a> Reader<'a> {
    /// Reads up to the table of tensors.
    fn start(bytes: &'a Bytes) -> Result<(Self, Json)> {
        let mut cursor = Cursor::new(bytes);
        let [_, version] = cursor.read::<[u32; 2]>()?;
        ensure!(!matches!(version.swap_bytes(), 1..=3), "big-endian GGUF files are not supported");
        ensure!(matches!(version, 2 | 3), "GGUF version {version} is not supported; shadelm reads 2 and 3");
        let [tensors, count] = cursor.read::<[u64; 2]>().context("the GGUF header")?;
        ensure!(tensors <= MAX_TENSORS, "{tensors} tensors are more than the limit of {MAX_TENSORS}");
        let (mut reader, mut keys) = (Self { cursor, tensors, values: 0 }, Json::default());
        for index in 0..reader.reserve(count)? {
            let key = reader.name().with_context(|| format!("key {index}"))?;
            let value = reader.cursor.read().and_then(|kind| reader.value(kind)).with_context(|| format!("the key `{key}`"))?;
            ensure!(keys.0.insert(key.clone(), value).is_none(), "the key `{key}` is stored twice");
        }
        Ok((reader, keys))
    }

    fn reserve(&mut self, count: u64) -> Result<u64> {
        self.values = self.values.saturating_add(count);
        ensure!(self.values <= MAX_VALUES, "the header is damaged, or holds more than the limit of {MAX_VALUES} values");
        Ok(count)
    }

    fn string(&mut self) -> Result<&'a str> {
        let length = self.cursor.read::<u64>()?;
        str::from_utf8(self.cursor.take(length as usize)?).context("a string is not UTF-8")
    }

    /// Names end up in messages, so a damaged one is not passed on.
    fn name(&mut self) -> Result<String> {
        let name = self.string()?;
        ensure!(name.len() <= 1024 && !name.contains(char::is_control), "its name is damaged");
        Ok(name.into())
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        // JSON has no NaN, and null would read as a missing key.
        let real = |real: f64| if real.is_finite() { real.into() } else { real.to_string().into() };
        Ok(match kind {
            0 => self.cursor.read::<u8>()?.into(),
            1 => self.cursor.read::<i8>()?.into(),
            2 => self.cursor.read::<u16>()?.into(),
            3 => self.cursor.read::<i16>()?.into(),
            4 => self.cursor.read::<u32>()?.into(),
            5 => self.cursor.read::<i32>()?.into(),
            6 => real(self.cursor.read::<f32>()?.into()),
            7 => (self.cursor.read::<u8>()? != 0).into(),
            STRING => self.string()?.into(),
            ARRAY => {
                let (kind, count) = (self.cursor.read()?, self.cursor.read()?);
                ensure!(kind != ARRAY, "arrays of arrays are not supported");
                (0..self.reserve(count)?).map(|_| self.value(kind)).collect::<Result<_>>()?
            }
            10 => self.cursor.read::<u64>()?.into(),
            11 => self.cursor.read::<i64>()?.into(),
            12 => real(self.cursor.read()?),
            _ => bail!("{kind} is no type of value"),
        })
    }

    /// The table of tensors, and where their data starts.
    fn table(&mut self, keys: &Json) -> Result<(Vec<Entry>, usize)> {
        let entries = (0..self.tensors).map(|_| self.entry()).collect::<Result<_>>()?;
        Ok((entries, self.cursor.at.next_multiple_of(alignment(keys)?)))
    }

    fn entry(&mut self) -> Result<Entry> {
        let name = self.name().context("the table of tensors")?;
        let mut read = || {
            let rank = self.cursor.read::<u32>()?;
            ensure!(rank <= 4, "it has {rank} dimensions, and GGUF allows 4");
            let mut shape = (0..rank).map(|_| Ok(self.cursor.read::<u64>()? as usize)).collect::<Result<Vec<_>>>()?;
            shape.reverse();
            Ok(Entry { name: name.clone(), shape, id: self.cursor.read()?, offset: self.cursor.read::<u64>()? as usize })
        };
        read().with_context(|| format!("the tensor `{name}`"))
    }
}

/// A type that a key can have. llama.cpp insists on the exact one.
pub trait Field {
    const KIND: u32;

    fn put(&self, out: &mut Vec<u8>);
}

macro_rules! numbers {
    ($($number:ty = $kind:expr),*) => {$(
        impl Field for $number {
            const KIND: u32 = $kind;

            fn put(&self, out: &mut Vec<u8>) {
                out.extend(bytemuck::bytes_of(self));
            }
        }
    )*};
}

numbers!(u32 = 4, i32 = 5, f32 = 6, bool = 7, u64 = 10);

impl Field for &str {
    const KIND: u32 = STRING;

    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u64).put(out);
        out.extend(self.bytes());
    }
}

impl<T: Field> Field for Vec<T> {
    const KIND: u32 = ARRAY;

    fn put(&self, out: &mut Vec<u8>) {
        T::KIND.put(out);
        (self.len() as u64).put(out);
        self.iter().for_each(|element| element.put(out));
    }
}

/// Gathers keys and tensors, then writes them.
#[derive(Default)]
pub struct Writer {
    keys: Vec<u8>,
    count: u64,
    /// The type that names the file. By default it is the one that most weights have.
    pub file_type: Option<DType>,
    /// Each tensor's name, its values, and its dimensions from the outermost.
    tensors: Vec<(String, Tensor, Vec<usize>)>,
}

impl Writer {
    pub fn key<T: Field>(&mut self, name: &str, value: T) {
        name.put(&mut self.keys);
        T::KIND.put(&mut self.keys);
        value.put(&mut self.keys);
        self.count += 1;
    }

    /// Adds a vector or a matrix.
    pub fn tensor(&mut self, name: String, tensor: &Tensor, is_vector: bool) {
        self.shaped_tensor(name, tensor, [tensor.rows(), tensor.cols()][usize::from(is_vector)..].into());
    }

    /// A type that GGUF lacks is widened to f32. The `shape` starts with the outermost dimension.
    pub fn shaped_tensor(&mut self, name: String, tensor: &Tensor, shape: Vec<usize>) {
        let known = TYPES.iter().any(|entry| entry.0 == tensor.dtype());
        self.tensors.push((name, if known { tensor.clone() } else { tensor.convert(DType::F32) }, shape));
    }

    pub fn finish(mut self, out: &mut impl Write) -> Result<()> {
        let entry = |dtype| TYPES.into_iter().find(|entry| entry.0 == dtype).unwrap_or(TYPES[0]);
        let weights = |dtype| -> usize {
            self.tensors
                .iter()
                .filter(|(_, tensor, _)| tensor.dtype() == dtype)
                .map(|(_, tensor, _)| tensor.rows() * tensor.cols())
                .sum()
        };
        let named = self.file_type.map(entry).or_else(|| TYPES.into_iter().max_by_key(|entry| weights(entry.0)));
        self.key("general.file_type", named.map_or(0, |entry| entry.2));
        self.key("general.quantization_version", 2u32);

        let mut header = Vec::new();
        [MAGIC, 3].iter().for_each(|field| field.put(&mut header));
        [self.tensors.len() as u64, self.count].iter().for_each(|field| field.put(&mut header));
        header.extend(self.keys);
        let mut offset = 0;
        for (name, tensor, shape) in &self.tensors {
            name.as_str().put(&mut header);
            (shape.len() as u32).put(&mut header);
            shape.iter().rev().for_each(|&size| (size as u64).put(&mut header));
            entry(tensor.dtype()).1.put(&mut header);
            (offset as u64).put(&mut header);
            offset += tensor.size().next_multiple_of(ALIGNMENT);
        }
        file::write_padded(out, &header, header.len().next_multiple_of(ALIGNMENT))?;
        for (_, tensor, _) in &self.tensors {
            file::write_tensor(out, tensor)?;
            file::write_padded(out, &[], tensor.size().next_multiple_of(ALIGNMENT) - tensor.size())?;
        }
        Ok(())
    }
}
