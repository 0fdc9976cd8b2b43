//! The keys of a model's JSON files, read with errors that name them.

use std::collections::HashMap;
use std::fmt::Display;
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
pub struct Keys {
    values: Map<String, Value>,
    /// What the file calls those that it has other names for.
    spellings: HashMap<&'static str, String>,
}

impl Keys {
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path, "a configuration", MAX_BYTES)?;
        at(path, |_| Ok(Self::of(serde_json::from_str(&text)?)))
    }

    /// None if there is no such file.
    pub fn read_optional(path: &Path) -> Result<Option<Self>> {
        path.exists().then(|| Self::read(path)).transpose()
    }

    pub fn of(values: Map<String, Value>) -> Self {
        Self { values, spellings: HashMap::new() }
    }

    /// Whether the key is there, and says that there is no value.
    pub fn is_null(&self, key: &str) -> bool {
        self.values.get(key).is_some_and(Value::is_null)
    }

    pub fn remove(&mut self, key: &str) -> Option<Value> {
        self.values.remove(key).filter(|value| !value.is_null())
    }

    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> io::Result<Option<T>> {
        let value = self.remove(key).map(serde_json::from_value).transpose();
        value.or_else(|error| self.refuse(key, format!(": {error}")))
    }

    /// Lets `spelling` stand for `key`, unless that is there itself.
    pub fn spell(&mut self, key: &'static str, spelling: String) {
        if let Some(value) = self.remove(key).or(self.remove(&spelling)) {
            self.values.insert(key.into(), value);
        }
        self.spellings.insert(key, spelling);
    }

    /// What the file calls a key.
    pub fn spelling<'a>(&'a self, key: &'a str) -> &'a str {
        self.spellings.get(key).map_or(key, String::as_str)
    }

    fn refuse<T>(&self, key: &str, rest: impl Display) -> io::Result<T> {
        refuse(format!("{}{rest}", self.spelling(key)))
    }

    /// Gives a key a value unless it is there, even as a null.
    pub fn default_to(&mut self, key: &str, value: impl Into<Value>) {
        self.values.entry(key).or_insert(value.into());
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.values.insert(key.into(), value.into());
    }

    pub fn flag(&mut self, key: &str) -> io::Result<bool> {
        Ok(self.take(key)?.unwrap_or(false))
    }

    /// What `read` gives, if the key has a value.
    pub fn optional<T>(
        &mut self,
        key: &str,
        read: impl FnOnce(&mut Self, &str) -> io::Result<T>,
    ) -> io::Result<Option<T>> {
        let is_there = self.values.get(key).is_some_and(|value| !value.is_null());
        is_there.then(|| read(self, key)).transpose()
    }

    /// A length, which must be there if it has no `default`.
    pub fn size(&mut self, key: &str, default: impl Into<Option<usize>>) -> io::Result<usize> {
        self.within(key, default.into(), MAX_SIZE)
    }

    pub fn layers(&mut self, key: &str) -> io::Result<usize> {
        self.within(key, None, MAX_LAYERS)
    }

    pub fn within(&mut self, key: &str, default: Option<usize>, most: usize) -> io::Result<usize> {
        match self.take(key)?.or(default) {
            Some(size) if (1..=most).contains(&size) => Ok(size),
            Some(size) => self.refuse(key, format!(" must be from 1 to {most}, not {size}")),
            None => self.refuse(key, " is missing"),
        }
    }

    /// A number above zero, which must be there if it has no `default`.
    pub fn positive(&mut self, key: &str, default: impl Into<Option<f64>>) -> io::Result<f64> {
        match self.take(key)?.or(default.into()) {
            Some(number) if number > 0.0 => Ok(number),
            Some(number) => self.refuse(key, format!(" must be above zero, not {number}")),
            None => self.refuse(key, " is missing"),
        }
    }

    /// Refuses any value but `supported`.
    pub fn only(&mut self, key: &str, supported: Value) -> io::Result<()> {
        let is_same = |value: &Value| {
            *value == supported
                || value.as_f64().is_some_and(|number| Some(number) == supported.as_f64())
        };
        match self.remove(key).filter(|value| !is_same(value)) {
            Some(_) if supported.is_null() => self.refuse(key, " is not supported"),
            Some(value) => {
                self.refuse(key, format!(" = {value} is not supported, only {supported}"))
            }
            None => Ok(()),
        }
    }

    /// Those that are left.
    pub fn into_rest(self) -> Map<String, Value> {
        self.values
    }
}
