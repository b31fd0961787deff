//! A JSON object that is taken apart key by key, so that none is ignored and every error names its key.

use super::error::{ApiError, ApiResult};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use std::{fmt::Display, ops::RangeInclusive};

pub struct Fields {
    /// The path to this object from the body, as in `messages[2].`
    prefix: String,
    /// The keys that are not taken yet. A null value counts as absent.
    left: Map<String, Value>,
}

impl Fields {
    pub fn of_body(body: &[u8]) -> ApiResult<Self> {
        let json = serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body));
        let left = json.map_err(|error| ApiError::bad_request(format!("the body is not a JSON object: {error}")))?;
        Ok(Self { prefix: String::new(), left })
    }

    /// The fields of `value`, which was found in this object at `place`.
    pub fn inner(&self, place: &str, value: Value) -> ApiResult<Self> {
        let Value::Object(left) = value else { return Err(self.invalid(place, "expected an object")) };
        Ok(Self { prefix: format!("{}{place}.", self.prefix), left })
    }

    /// As [`Self::inner`], for each item of a list.
    pub fn inner_list(&self, key: &str, list: Value) -> ApiResult<Vec<Self>> {
        let Value::Array(items) = list else { return Err(self.invalid(key, "expected a list")) };
        (0..).zip(items).map(|(index, item)| self.inner(&format!("{key}[{index}]"), item)).collect()
    }

    pub fn unsupported(&self, key: &str) -> ApiError {
        self.invalid(key, "this server does not support it").coded("unsupported_parameter")
    }

    pub fn peek(&self, key: &str) -> Option<&Value> {
        self.left.get(key).filter(|value| !value.is_null())
    }

    pub fn invalid(&self, key: &str, why: impl Display) -> ApiError {
        ApiError::invalid(&format!("{}{key}", self.prefix), why)
    }

    pub fn value(&mut self, key: &str) -> Option<Value> {
        self.left.swap_remove(key).filter(|value| !value.is_null())
    }

    pub fn parse<T: DeserializeOwned>(&self, key: &str, value: Value) -> ApiResult<T> {
        serde_json::from_value(value).map_err(|error| self.invalid(key, error))
    }

    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> ApiResult<Option<T>> {
        self.value(key).map(|value| self.parse(key, value)).transpose()
    }

    pub fn require<T: DeserializeOwned>(&mut self, key: &str) -> ApiResult<T> {
        self.take(key)?.ok_or_else(|| self.invalid(key, "it is required"))
    }

    /// The object's `type`, which must be one of `known`.
    pub fn require_type(&mut self, known: &[&str]) -> ApiResult<String> {
        match self.require::<String>("type")? {
            kind if known.contains(&&*kind) => Ok(kind),
            kind => Err(self.invalid("type", format!("this server reads `{}`, not `{kind}`", known.join("`, `")))),
        }
    }

    pub fn flag(&mut self, key: &str) -> ApiResult<bool> {
        Ok(self.take(key)?.unwrap_or(false))
    }

    pub fn within<T>(&mut self, key: &str, range: RangeInclusive<T>) -> ApiResult<Option<T>>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        match self.take(key)? {
            Some(number) if !range.contains(&number) => {
                Err(self.invalid(key, format!("it must be between {} and {}, not {number}", range.start(), range.end())))
            }
            number => Ok(number),
        }
    }

    pub fn object(&mut self, key: &str) -> ApiResult<Option<Self>> {
        self.value(key).map(|value| self.inner(key, value)).transpose()
    }

    /// Takes the object at `key` apart with `read`, which may leave only `labels` in it.
    pub fn read_object<T: Default>(
        &mut self,
        key: &str,
        labels: &[&str],
        read: impl FnOnce(&mut Self) -> ApiResult<T>,
    ) -> ApiResult<T> {
        let Some(mut object) = self.object(key)? else { return Ok(T::default()) };
        let value = read(&mut object)?;
        object.finish(|key, _| labels.contains(&key)).map(|()| value)
    }

    /// A list of objects, which is empty if it is absent.
    pub fn objects(&mut self, key: &str) -> ApiResult<Vec<Self>> {
        self.value(key).map_or(Ok(Vec::new()), |list| self.inner_list(key, list))
    }

    pub fn required_objects(&mut self, key: &str) -> ApiResult<Vec<Self>> {
        self.require(key).and_then(|list| self.inner_list(key, list))
    }

    /// Refuses any key that was not taken, unless `changes_nothing` says that it can be ignored.
    pub fn finish(self, changes_nothing: impl Fn(&str, &Value) -> bool) -> ApiResult<()> {
        match self.left.iter().find(|(key, value)| !value.is_null() && !changes_nothing(key, value)) {
            Some((key, _)) => Err(self.unsupported(key)),
            None => Ok(()),
        }
    }
}
