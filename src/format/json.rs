//! Settings files, read with errors that name the key.

use super::file;
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use std::{fmt::Debug, io::Write, path::Path};

/// The largest width, count or length that a file may claim. The product of two still fits in 64 bits many times over.
pub const MAX_SIZE: usize = 1 << 24;
/// The most layers that a file may claim.
pub const MAX_LAYERS: usize = 4096;

/// A JSON object. A key that is null counts as missing.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(transparent)]
pub struct Json(pub Map<String, Value>);

/// Takes the keys of an object.
impl From<Value> for Json {
    fn from(value: Value) -> Self {
        Self(if let Value::Object(keys) = value { keys } else { Map::new() })
    }
}

pub fn checked_size(key: &str, size: i64) -> Result<usize> {
    ensure!((1..=MAX_SIZE as i64).contains(&size), "`{key}` is {size}, but must be from 1 to {MAX_SIZE}");
    Ok(size as usize)
}

/// The number with the digits that the f32 prints with, where a plain widening would show its rounding.
pub fn real(value: f32) -> f64 {
    value.to_string().parse().unwrap_or(value.into())
}

impl Json {
    pub fn read(path: &Path) -> Result<Self> {
        serde_json::from_str(&file::read_text(path)?).with_context(|| format!("{} is not a JSON object", path.display()))
    }

    /// A file that does not exist has no keys.
    pub fn read_optional(path: &Path) -> Result<Self> {
        if path.exists() { Self::read(path) } else { Ok(Self::default()) }
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        file::write_atomically(path, |out| Ok(writeln!(out, "{}", serde_json::to_string_pretty(self)?)?))
    }

    /// Lays the keys of `other` over these.
    pub fn with(mut self, other: Option<Self>) -> Self {
        self.0.extend(other.unwrap_or_default().0.into_iter().filter(|(_, value)| !value.is_null()));
        self
    }

    /// Adds the keys of `defaults` that are absent. As in `transformers`, a key that is null stays null.
    pub fn with_defaults(&self, defaults: Value) -> Self {
        let mut json = self.clone();
        json.0.extend(Self::from(defaults).0.into_iter().filter(|(key, _)| !self.0.contains_key(key)));
        json
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.0.get(key).map_or(Ok(None), |value| Option::deserialize(value).with_context(|| format!("`{key}` is not valid")))
    }

    /// A list, for which one value may stand alone.
    pub fn one_or_list<T: DeserializeOwned>(&self, key: &str) -> Result<Option<Vec<T>>> {
        if self.0.get(key).is_some_and(Value::is_array) { self.get(key) } else { Ok(self.get(key)?.map(|one| vec![one])) }
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.with_context(|| format!("`{key}` is missing"))
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        checked_size(key, self.require(key)?)
    }

    /// A list with an entry for each of `count` layers, or one value for them all.
    pub fn per_layer<T: DeserializeOwned + Clone>(&self, key: &str, count: usize) -> Result<Vec<T>> {
        ensure!(count <= MAX_LAYERS, "{count} layers are more than the limit of {MAX_LAYERS}");
        let is_list = self.0.get(key).is_some_and(Value::is_array);
        let list = if is_list { self.require(key)? } else { vec![self.require(key)?; count] };
        ensure!(list.len() == count, "`{key}` has {} entries for {count} layers", list.len());
        Ok(list)
    }

    pub fn sizes(&self, key: &str, count: usize) -> Result<Vec<usize>> {
        self.per_layer(key, count)?.into_iter().map(|size| checked_size(key, size)).collect()
    }

    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        self.get::<usize>(key)?.map(|_| self.size(key)).transpose()
    }

    pub fn positive(&self, key: &str) -> Result<Option<f32>> {
        match self.get::<f32>(key)? {
            Some(value) if value <= 0.0 || value.is_infinite() => bail!("`{key}` is {value}, but must be finite and above 0"),
            value => Ok(value),
        }
    }

    /// Fails if `key` has any value but those that are implemented.
    pub fn allow<T: Debug>(&self, key: &str, supported: &[T]) -> Result<()>
    where
        Value: PartialEq<T>,
    {
        match self.0.get(key) {
            Some(value) if !value.is_null() && !supported.iter().any(|supported| value == supported) => {
                bail!("`{key}` is {value}, which is not supported; shadelm has {supported:?}")
            }
            _ => Ok(()),
        }
    }

    /// Whether a setting is switched on: anything but false, zero, or an empty list or object.
    pub fn is_set(&self, key: &str) -> bool {
        let value = self.0.get(key).unwrap_or(&Value::Null);
        let empty = value.as_array().is_some_and(Vec::is_empty) || value.as_object().is_some_and(Map::is_empty);
        !(value.is_null() || *value == false || *value == 0.0 || empty)
    }

    /// Fails if any of these settings [is set](Self::is_set).
    pub fn refuse(&self, keys: &[&str]) -> Result<()> {
        for key in keys {
            ensure!(!self.is_set(key), "`{key}` is set, which is not supported");
        }
        Ok(())
    }
}
