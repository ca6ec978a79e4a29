//! Reads metadata by type, and remembers which keys were read.

use std::cell::RefCell;
use std::collections::HashSet;

use super::quoted;
use crate::models::gguf::format::{Metadata, Value};
use crate::models::hf::config_file::shortest_decimal;
use crate::models::hf::config_keys::Checked;

/// The keys that start with one prefix. Each reader gives `None` for a key that is missing.
pub(in crate::models::gguf) struct Keys<'a> {
    metadata: &'a Metadata,
    /// With its dot.
    prefix: String,
    read: RefCell<HashSet<String>>,
}

impl<'a> Keys<'a> {
    pub fn new(metadata: &'a Metadata, prefix: &str) -> Self {
        Self { metadata, prefix: format!("{prefix}."), read: RefCell::default() }
    }

    /// The whole name of `key`, for a message.
    pub fn name(&self, key: &str) -> String {
        quoted(&format!("{}{key}", self.prefix))
    }

    /// The problem with a `key` that is needed and missing.
    pub fn missing(&self, key: &str) -> String {
        format!("it has no {}; convert the model again", self.name(key))
    }

    pub fn get(&self, key: &str) -> Option<&'a Value> {
        self.read.borrow_mut().insert(key.into());
        self.metadata.get(&format!("{}{key}", self.prefix))
    }

    pub fn was_read(&self, key: &str) -> bool {
        self.read.borrow().contains(key)
    }

    /// The keys that nothing has read, without the prefix.
    pub fn unread(&self) -> Vec<(&'a str, &'a Value)> {
        let own = |(key, value): (&'a String, _)| Some((key.strip_prefix(&self.prefix)?, value));
        self.metadata.iter().filter_map(own).filter(|(key, _)| !self.was_read(key)).collect()
    }

    pub fn count(&self, key: &str) -> Checked<Option<usize>> {
        self.typed(key, "a count", Value::as_count)
    }

    pub fn required_count(&self, key: &str) -> Checked<usize> {
        self.count(key)?.ok_or_else(|| self.missing(key))
    }

    pub fn number(&self, key: &str) -> Checked<Option<f64>> {
        self.typed(key, "a finite number", Value::as_number)
    }

    pub fn flag(&self, key: &str) -> Checked<Option<bool>> {
        self.typed(key, "true or false", Value::as_flag)
    }

    pub fn text(&self, key: &str) -> Checked<Option<&'a str>> {
        self.typed(key, "a text", Value::as_text)
    }

    /// An array of `what`, each of which `convert` accepts.
    pub fn list<T>(
        &self,
        key: &str,
        what: &str,
        convert: fn(&'a Value) -> Option<T>,
    ) -> Checked<Option<Vec<T>>> {
        self.typed(key, &format!("an array of {what}"), |value| match value {
            Value::Array(_, items) => items.iter().map(convert).collect(),
            _ => None,
        })
    }

    /// A count for each of the `layers`, which the file may give once for all.
    pub fn count_by_layer(&self, key: &str, layers: usize) -> Checked<Vec<usize>> {
        let counts = self.typed(key, "one count, or one for each layer", |value| match value {
            Value::Array(_, items) if items.len() == layers => {
                items.iter().map(Value::as_count).collect()
            }
            value => Some(vec![value.as_count()?; layers]),
        });
        counts?.ok_or_else(|| self.missing(key))
    }

    fn typed<T>(
        &self,
        key: &str,
        what: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Checked<Option<T>> {
        let wrong = || format!("its {} is not {what}; convert the model again", self.name(key));
        self.get(key).map(|value| convert(value).ok_or_else(wrong)).transpose()
    }
}

impl Value {
    /// An integer of any type that a u32 holds, so that sums and products of two cannot overflow.
    pub fn as_count(&self) -> Option<usize> {
        let integer: i128 = match *self {
            Self::U8(integer) => integer.into(),
            Self::I8(integer) => integer.into(),
            Self::U16(integer) => integer.into(),
            Self::I16(integer) => integer.into(),
            Self::U32(integer) => integer.into(),
            Self::I32(integer) => integer.into(),
            Self::U64(integer) => integer.into(),
            Self::I64(integer) => integer.into(),
            _ => return None,
        };
        u32::try_from(integer).ok().map(|count| count as usize)
    }

    /// An f32 becomes the shortest decimal that gives it, as its config most likely had.
    pub fn as_number(&self) -> Option<f64> {
        match *self {
            Self::F32(number) => number.is_finite().then(|| shortest_decimal(number)),
            Self::F64(number) => number.is_finite().then_some(number),
            _ => self.as_count().map(|count| count as f64),
        }
    }

    pub fn as_flag(&self) -> Option<bool> {
        if let Self::Bool(flag) = self { Some(*flag) } else { None }
    }

    pub fn as_text(&self) -> Option<&str> {
        if let Self::String(text) = self { Some(text) } else { None }
    }
}
