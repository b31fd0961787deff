//! Settings files, read with errors that name the key.

use super::file;
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use std::{fmt::Debug, path::Path};

/// The largest width, count or length that a file may claim. The product of two still fits in 64 bits many times over.
pub(super) const MAX_SIZE: usize = 1 << 24;

/// A JSON object. A key that is null counts as missing.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(transparent)]
pub struct Json(pub Map<String, Value>);

impl Json {
    pub fn read(path: &Path) -> Result<Self> {
        serde_json::from_str(&file::read_text(path)?).with_context(|| format!("{} is not a JSON object", path.display()))
    }

    /// A file that does not exist has no keys.
    pub fn read_optional(path: &Path) -> Result<Self> {
        if path.exists() { Self::read(path) } else { Ok(Self::default()) }
    }

    /// Lays the keys of `other` over these.
    pub fn with(mut self, other: Option<Self>) -> Self {
        self.0.extend(other.unwrap_or_default().0.into_iter().filter(|(_, value)| !value.is_null()));
        self
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.0.get(key).map_or(Ok(None), |value| Option::deserialize(value).with_context(|| format!("`{key}` is not valid")))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.with_context(|| format!("`{key}` is missing"))
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        let size = self.require(key)?;
        ensure!((1..=MAX_SIZE).contains(&size), "`{key}` is {size}, but must be from 1 to {MAX_SIZE}");
        Ok(size)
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

    /// Fails if any of these settings is switched on: anything but false, zero or an empty list.
    pub fn refuse(&self, keys: &[&str]) -> Result<()> {
        for key in keys {
            let value = self.0.get(*key).unwrap_or(&Value::Null);
            let off = value.is_null() || *value == false || *value == 0.0 || value.as_array().is_some_and(Vec::is_empty);
            ensure!(off, "`{key}` is set, which is not supported");
        }
        Ok(())
    }
}
