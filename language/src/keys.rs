//! The keys of a model's JSON files, read with errors that name them.

use std::io;
use std::path::Path;

use hetr_io::{read_text, refuse};
use hetr_runtime::Result;
use hetr_runtime::internal::at;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

const MAX_BYTES: u64 = 16 << 20;
/// The most that any length may be.
const MAX_SIZE: usize = 1 << 24;
const MAX_LAYERS: usize = 1024;

/// The keys of a JSON object that have not been asked for yet. A null counts as absent.
#[derive(Default)]
pub struct Keys(Map<String, Value>);

impl Keys {
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path, "a configuration", MAX_BYTES)?;
        at(path, |_| Ok(Self::of(serde_json::from_str(&text)?)))
    }

    /// None if there is no such file.
    pub fn read_optional(path: &Path) -> Result<Option<Self>> {
        path.exists().then(|| Self::read(path)).transpose()
    }

    pub fn of(keys: Map<String, Value>) -> Self {
        Self(keys)
    }

    /// Whether the key is there, and says that there is no value.
    pub fn is_null(&self, key: &str) -> bool {
        self.0.get(key).is_some_and(Value::is_null)
    }

    fn remove(&mut self, key: &str) -> Option<Value> {
        self.0.remove(key).filter(|value| !value.is_null())
    }

    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> io::Result<Option<T>> {
        let value = self.remove(key).map(serde_json::from_value).transpose();
        value.or_else(|error| refuse(format!("{key}: {error}")))
    }

    /// Lets the first key of each pair, if it is there, take the place of the second.
    pub fn rename<const N: usize>(&mut self, pairs: [(&str, &str); N]) {
        for (alias, key) in pairs {
            let value = self.remove(alias);
            self.0.extend(value.map(|value| (key.to_owned(), value)));
        }
    }

    /// A length, which must be there if it has no `default`.
    pub fn size(&mut self, key: &str, default: impl Into<Option<usize>>) -> io::Result<usize> {
        self.within(key, default.into(), MAX_SIZE)
    }

    pub fn layers(&mut self, key: &str) -> io::Result<usize> {
        self.within(key, None, MAX_LAYERS)
    }

    fn within(&mut self, key: &str, default: Option<usize>, most: usize) -> io::Result<usize> {
        match self.take(key)?.or(default) {
            Some(size) if (1..=most).contains(&size) => Ok(size),
            Some(size) => refuse(format!("{key} must be from 1 to {most}, not {size}")),
            None => refuse(format!("{key} is missing")),
        }
    }

    /// A number above zero, which must be there if it has no `default`.
    pub fn positive(&mut self, key: &str, default: impl Into<Option<f64>>) -> io::Result<f64> {
        match self.take(key)?.or(default.into()) {
            Some(number) if number > 0.0 => Ok(number),
            Some(number) => refuse(format!("{key} must be above zero, not {number}")),
            None => refuse(format!("{key} is missing")),
        }
    }

    /// Refuses any value but `supported`.
    pub fn only(&mut self, key: &str, supported: Value) -> io::Result<()> {
        let is_same = |value: &Value| {
            *value == supported
                || value.as_f64().is_some_and(|number| Some(number) == supported.as_f64())
        };
        match self.remove(key).filter(|value| !is_same(value)) {
            Some(_) if supported.is_null() => refuse(format!("{key} is not supported")),
            Some(value) => refuse(format!("{key} = {value} is not supported, only {supported}")),
            None => Ok(()),
        }
    }

    /// Those that are left.
    pub fn into_rest(self) -> Map<String, Value> {
        self.0
    }
}
