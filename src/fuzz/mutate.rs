//! Changes that keep most of an input's structure, so that they get past a parser's first checks.

use super::pick;
use crate::{
    format::{gguf, safetensors::read_safetensors},
    tensor::Bytes,
};
use fastrand::Rng;
use serde_json::{Value, json};
use std::{collections::BTreeSet, fs, path::Path};

const INTEGERS: [i64; 24] = [
    0,
    0,
    1,
    1,
    2,
    3,
    4,
    7,
    8,
    16,
    31,
    32,
    64,
    255,
    256,
    4096,
    65_535,
    1 << 20,
    1 << 24,
    0x7fff_ffff,
    0xffff_ffff,
    1 << 62,
    i64::MAX,
    -1,
];
const REALS: [f64; 9] = [0.5, -0.5, 0.57, 1e-3, 1e-30, 1e-320, 3e38, 1e300, u64::MAX as f64];
const SIGNS: [&str; 24] = [
    "", " ", "\n", "\r", "\r\n", "\t", "\0", "\u{feff}", "\u{a0}", "é", "▁", "🦀", "\"", "'", "\\", ",", ";", ":", "{", "}", "[",
    "]", "(", ")",
];

pub struct Mutator {
    /// The short string literals in a parser's source, which include every key and mark that it looks for.
    words: Vec<String>,
}

impl Mutator {
    /// `sources` is a list of patterns for files under `src/`.
    pub fn new(sources: &str) -> Self {
        let (root, mut words) = (glob::Pattern::escape(env!("CARGO_MANIFEST_DIR")), BTreeSet::new());
        for path in sources.split_whitespace().flat_map(|pattern| glob::glob(&format!("{root}/src/{pattern}")).unwrap()) {
            for line in fs::read_to_string(path.unwrap()).unwrap().replace("\\\"", "\0").lines() {
                let literals = line.split('"').skip(1).step_by(2).map(|text| text.replace('\0', "\"").replace("\\n", "\n"));
                words.extend(literals.filter(|text| text.len() < 48 && text.matches(' ').count() < 3));
            }
        }
        assert!(!words.is_empty(), "{sources} has no words");
        Self { words: words.into_iter().collect() }
    }

    fn word(&self, rng: &mut Rng) -> &str {
        if rng.bool() { SIGNS[rng.usize(..SIGNS.len())] } else { pick::<String>(rng, &self.words) }
    }

    /// Changes a file in the way that suits its name.
    pub fn file(&self, rng: &mut Rng, name: &Path, bytes: &[u8]) -> Vec<u8> {
        match name.extension().and_then(|ending| ending.to_str()).filter(|_| rng.u8(..8) > 0) {
            Some("json") => self.json(rng, &serde_json::from_slice(bytes).unwrap()).to_string().into(),
            Some("jsonl") => {
                let mut lines = Vec::from_iter(str::from_utf8(bytes).unwrap().lines().map(String::from));
                let line = rng.choice(&mut lines).unwrap();
                *line = self.json(rng, &serde_json::from_str(line).unwrap()).to_string();
                (lines.join("\n") + "\n").into()
            }
            Some("gguf") => self.gguf(rng, &bytes.to_vec().into()),
            Some("safetensors" | "state") => self.safetensors(rng, &bytes.to_vec().into()),
            _ => self.bytes(rng, bytes),
        }
    }

    pub fn text(&self, rng: &mut Rng, text: &str) -> String {
        String::from_utf8_lossy(&self.bytes(rng, text.as_bytes())).into()
    }

    fn bytes(&self, rng: &mut Rng, bytes: &[u8]) -> Vec<u8> {
        let (mut bytes, is_binary) = (bytes.to_vec(), bytes.contains(&0));
        for _ in 0..rng.u8(1..4) {
            // A binary file has its sizes at the start or at the end.
            let reach = bytes.len().min(if is_binary { *pick(rng, &[48, 256, 4096, usize::MAX]) } else { usize::MAX });
            let at = if rng.u8(..4) > 0 { rng.usize(..=reach) } else { bytes.len() - rng.usize(..=reach) };
            let end = bytes.len().min(at + *pick(rng, &[0, 1, 1, 4, 16, 64]));
            let (range, new) = match rng.u8(..if is_binary { 16 } else { 8 }) {
                0 => (at..if rng.u8(..4) > 0 { end } else { bytes.len() }, Vec::new()),
                1 => (at..at, bytes[at..end].repeat(*pick(rng, &[1, 1, 2, 300]))),
                2 => (at..end, bytes[rng.usize(..=bytes.len())..].iter().take(rng.usize(..40)).copied().collect()),
                3..7 => (at..if rng.bool() { at } else { end }, self.word(rng).into()),
                7..10 => (at..bytes.len().min(at + 1), vec![rng.u8(..)]),
                _ => {
                    let (at, width) = (if rng.bool() { at & !3 } else { at }, *pick(rng, &[1, 2, 4, 4, 4, 8]));
                    (at..bytes.len().min(at + width), pick(rng, &INTEGERS).to_le_bytes()[..width].into())
                }
            };
            bytes.splice(range, new);
        }
        bytes
    }

    pub fn json(&self, rng: &mut Rng, original: &Value) -> Value {
        let mut value = original.clone();
        for _ in 0..*pick(rng, &[1, 1, 1, 2, 2, 3, 5]) {
            let (other, fresh) = (any_part(rng, &mut original.clone()).take(), self.value(rng));
            let moved = other.as_object().and_then(|keys| rng.choice(keys.clone()));
            let new = if rng.u8(..3) == 0 { other } else { fresh };
            match (any_part(rng, &mut value), rng.u8(..8)) {
                (Value::Object(keys), 0..2) if !keys.is_empty() => {
                    let old = keys.shift_remove(&rng.choice(keys.keys()).unwrap().clone());
                    keys.extend(old.filter(|_| rng.bool()).map(|old| (self.word(rng).into(), old)));
                }
                (Value::Object(keys), 2..5) if moved.is_some() => keys.extend(moved),
                (Value::Object(keys), 2..7) => drop(keys.insert(pick(rng, &self.words).clone(), new)),
                (Value::Array(items), 0..2) if !items.is_empty() => drop(items.remove(rng.usize(..items.len()))),
                (Value::Array(items), 2..4) => items.insert(rng.usize(..=items.len()), new),
                (Value::Array(items), 4) => items.extend(rng.choice(items.clone())),
                (Value::Array(items), 5) => rng.shuffle(items),
                (Value::String(text), 0..4) => *text = self.text(rng, text),
                (Value::Bool(flag), 0..6) => *flag = !*flag,
                (Value::Number(number), 0..6) => {
                    let old = number.as_i64().unwrap_or(1) % (1 << 40);
                    let near = [old + 1, old - 1, old * 2, old / 2];
                    *number = (*pick(rng, &[&near[..], &near, &INTEGERS].concat())).into();
                }
                (part, _) => *part = new,
            }
        }
        value
    }

    fn value(&self, rng: &mut Rng) -> Value {
        match rng.u8(..12) {
            0..3 => (*pick(rng, &INTEGERS)).into(),
            3 => (*pick(rng, &REALS)).into(),
            4..6 => self.word(rng).into(),
            6 => rng.bool().into(),
            7 => Value::Null,
            8..10 => (0..rng.u8(..3)).map(|_| self.value(rng)).collect(),
            _ => (0..rng.u8(..3)).map(|_| (pick(rng, &self.words).clone(), self.value(rng))).collect(),
        }
    }

    /// Changes the keys, or the tensors' names and shapes, and writes a file whose lengths agree with them.
    fn gguf(&self, rng: &mut Rng, bytes: &Bytes) -> Vec<u8> {
        let ((mut keys, listed), tensors) = (gguf::list(bytes).unwrap(), gguf::read(bytes, false, |_| Ok(())).unwrap().1);
        let family = keys.get::<String>("general.architecture").unwrap().unwrap_or_default();
        keys.0.retain(|key, _| !["general.file_type", "general.quantization_version"].contains(&key.as_str()));
        let mut parts = [keys.0.into(), Value::from_iter(listed.iter().map(|entry| (&entry.name, entry.shape.clone())))];
        let changed = &mut parts[usize::from(rng.u8(..4) == 0)];
        *changed = self.json(rng, changed);

        let [keys, shapes] = parts.map(|part| part.as_object().cloned().unwrap_or_default());
        let mut writer = gguf::Writer::default();
        for (key, value) in keys {
            let is_whole = [&family, "general.", "tokenizer.", "split."].iter().any(|start| key.starts_with(start));
            let key = if is_whole { key } else { format!("{family}.{key}") };
            macro_rules! write_as {
                ($($kind:ty),*) => {$(
                    if let Ok(value) = <$kind as serde::Deserialize>::deserialize(&value) {
                        writer.key(&key, value);
                        continue;
                    }
                )*};
            }
            write_as!(i32, u64, f32, bool, &str, Vec<i32>, Vec<u64>, Vec<f32>, Vec<bool>, Vec<&str>);
        }
        for (name, shape) in shapes {
            let Some(tensor) = tensors.get(&name).or(rng.choice(tensors.values())) else { continue };
            writer.shaped_tensor(name, tensor, serde_json::from_value(shape).unwrap_or_default());
        }
        let mut out = Vec::new();
        writer.finish(&mut out).unwrap();
        out
    }

    /// Changes the tensors' names, types and shapes, and gives each as many bytes as it then needs.
    fn safetensors(&self, rng: &mut Rng, bytes: &Bytes) -> Vec<u8> {
        let entries = read_safetensors(bytes).unwrap();
        let shapes = self.json(rng, &entries.iter().map(|(name, entry)| (name, entry.shape.clone())).collect());
        let (mut header, mut data) = (json!({}), Vec::<u8>::new());
        for (name, shape) in shapes.as_object().into_iter().flatten() {
            let entry = entries.get(name).or(rng.choice(entries.values())).unwrap();
            let dtype = if rng.usize(..8 * entries.len()) > 0 { entry.dtype } else { *pick(rng, &TYPES) };
            let shape: Vec<usize> = serde_json::from_value(shape.clone()).unwrap_or_default();
            let (start, size) = (data.len(), shape.iter().fold(dtype.bitsize() / 8, |size, &side| size.saturating_mul(side)));
            data.extend(entry.bytes.iter().cycle().take(size.min(1 << 20)));
            header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, data.len()]});
        }
        let header = header.to_string();
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
    }
}

const TYPES: [safetensors::Dtype; 5] = {
    use safetensors::Dtype::*;
    [F32, F16, F8_E4M3, U8, I64]
};

/// Walks down from the top, so that a long list is no likelier than its neighbours.
fn any_part<'a>(rng: &mut Rng, value: &'a mut Value) -> &'a mut Value {
    let count = value.as_array().map(Vec::len).or(value.as_object().map(|keys| keys.len())).unwrap_or(0);
    if count == 0 || rng.u8(..4) == 0 {
        return value;
    }
    let index = rng.usize(..count);
    match value {
        Value::Object(keys) => any_part(rng, keys.values_mut().nth(index).unwrap()),
        list => any_part(rng, &mut list[index]),
    }
}
