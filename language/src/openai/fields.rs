//! Taking a JSON object apart, with errors that name the field.

use hetr_runtime::Result;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::intake::refuse;

pub struct Fields {
    /// What the names of its fields start with.
    prefix: String,
    /// Those that have not been taken. Null counts as absent.
    pub rest: Map<String, Value>,
}

impl Fields {
    /// The object at `path`, which is empty for the whole body.
    pub fn of(path: &str, value: Value) -> Result<Self> {
        let Value::Object(mut rest) = value else {
            return refuse(if path.is_empty() { "body" } else { path }, "it must be a JSON object");
        };
        rest.retain(|_, value| !value.is_null());
        Ok(Self { prefix: if path.is_empty() { String::new() } else { format!("{path}.") }, rest })
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}{name:.100}", self.prefix)
    }

    pub fn refuse<T>(&self, name: &str, problem: impl ToString) -> Result<T> {
        refuse(&self.path(name), problem)
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.rest.shift_remove(name).map(serde_json::from_value).transpose();
        value.or_else(|error| self.refuse(name, format!("{:.300}", error.to_string())))
    }

    pub fn need<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.map_or_else(|| self.refuse(name, "it is required"), Ok)
    }

    pub fn object(&mut self, name: &str) -> Result<Option<Self>> {
        self.take(name)?.map(|value| Self::of(&self.path(name), value)).transpose()
    }

    pub fn need_object(&mut self, name: &str) -> Result<Self> {
        Self::of(&self.path(name), self.need(name)?)
    }

    /// Reads each of the objects in `items`, the list under `name`.
    pub fn each<T>(
        &self,
        name: &str,
        items: Vec<Value>,
        read: fn(Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let item = |(at, item)| read(Self::of(&format!("{}[{at}]", self.path(name)), item)?);
        items.into_iter().enumerate().map(item).collect()
    }

    pub fn number(&mut self, name: &str, least: f64, most: f64) -> Result<Option<f64>> {
        match self.take(name)? {
            Some(number) if !(least..=most).contains(&number) => {
                self.refuse(name, format!("it must be from {least} to {most}, not {number}"))
            }
            number => Ok(number),
        }
    }

    /// Refuses any other value than this one.
    pub fn only(&mut self, name: &str, supported: Value) -> Result<()> {
        match self.take::<Value>(name)? {
            Some(other) if other != supported => {
                self.refuse(name, format!("only {supported} is supported"))
            }
            _ => Ok(()),
        }
    }

    /// Refuses what is left, since it might change the result.
    pub fn finish(self) -> Result<()> {
        self.rest
            .keys()
            .next()
            .map_or(Ok(()), |name| self.refuse(name, "this field is not supported"))
    }
}
