//! Typed reading of the keys of a `config.json`, for any architecture.

use serde_json::{Map, Value};

use crate::text_file::parse_json;

/// A value, or a problem and its fix. The caller adds the file's name.
pub(crate) type Checked<T> = Result<T, String>;

/// A JSON object whose keys are removed as they are read, which leaves the unknown ones.
/// A null reads as a missing key.
#[derive(Clone, Debug, Default)]
pub(crate) struct ConfigKeys {
    /// The path to this object, such as `rope_scaling.`, for messages.
    prefix: String,
    entries: Map<String, Value>,
}

impl ConfigKeys {
    pub(crate) fn parse(text: &str) -> Checked<Self> {
        let entries = parse_json(text.trim_start_matches('\u{feff}'))
            .map_err(|problem| problem.to_string())?;
        Ok(Self { prefix: String::new(), entries })
    }

    /// The key as messages show it.
    pub(crate) fn name(&self, key: &str) -> String {
        format!("`{}{key}`", self.prefix)
    }

    /// Whether the key is there, even as a null.
    pub(crate) fn contains(&self, key: &str) -> bool {
        self.entries.contains_key(key)
    }

    pub(crate) fn peek(&self, key: &str) -> Option<&Value> {
        self.entries.get(key).filter(|value| !value.is_null())
    }

    pub(crate) fn insert(&mut self, key: &str, value: Value) {
        self.entries.insert(key.into(), value);
    }

    pub(crate) fn discard(&mut self, keys: &[&str]) {
        self.entries.retain(|key, _| !keys.contains(&key.as_str()));
    }

    pub(crate) fn into_unread(self) -> Map<String, Value> {
        self.entries
    }

    pub(crate) fn count(&mut self, key: &str) -> Checked<Option<usize>> {
        self.take(key, "a whole number that is not negative", |value| whole(value)?.try_into().ok())
    }

    pub(crate) fn integer(&mut self, key: &str) -> Checked<Option<i64>> {
        self.take(key, "a whole number", whole)
    }

    pub(crate) fn number(&mut self, key: &str) -> Checked<Option<f64>> {
        self.take(key, "a number", Value::as_f64)
    }

    pub(crate) fn positive(&mut self, key: &str) -> Checked<Option<f64>> {
        self.take(key, "a number above 0", positive)
    }

    pub(crate) fn positives(&mut self, key: &str) -> Checked<Option<Vec<f64>>> {
        self.take(key, "a list of numbers above 0", |value| {
            value.as_array()?.iter().map(positive).collect()
        })
    }

    pub(crate) fn flag(&mut self, key: &str) -> Checked<Option<bool>> {
        self.take(key, "true or false", Value::as_bool)
    }

    pub(crate) fn text(&mut self, key: &str) -> Checked<Option<String>> {
        self.take(key, "a string", |value| value.as_str().map(String::from))
    }

    /// A nested object. An empty one reads as missing, as it does in transformers.
    pub(crate) fn object(&mut self, key: &str) -> Checked<Option<Self>> {
        let entries = self.take(key, "an object", |value| value.as_object().cloned())?;
        let prefix = format!("{}{key}.", self.prefix);
        Ok(entries.filter(|entries| !entries.is_empty()).map(|entries| Self { prefix, entries }))
    }

    /// One token id or a list. A missing key gives `default`; a null or negative id gives none.
    pub(crate) fn token_ids(&mut self, key: &str, default: &[u32]) -> Checked<Vec<u32>> {
        if !self.contains(key) {
            return Ok(default.to_vec());
        }
        let ids = self.take(key, "a token id or a list of them", |value| {
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let ids: Vec<i64> = items.iter().map(whole).collect::<Option<_>>()?;
            ids.into_iter().filter(|&id| id >= 0).map(|id| id.try_into().ok()).collect()
        })?;
        Ok(ids.unwrap_or_default())
    }

    fn take<T>(
        &mut self,
        key: &str,
        expected: &str,
        convert: impl Fn(&Value) -> Option<T>,
    ) -> Checked<Option<T>> {
        match self.entries.shift_remove(key) {
            None | Some(Value::Null) => Ok(None),
            Some(value) => convert(&value).map(Some).ok_or_else(|| {
                format!("{} is {}; make it {expected}", self.name(key), excerpt(&value))
            }),
        }
    }
}

/// The value's JSON, cut short enough for a message.
pub(crate) fn excerpt(value: &Value) -> String {
    let text = value.to_string();
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}

/// Takes `8192.0` too, which scripts that compute a length write.
fn whole(value: &Value) -> Option<i64> {
    value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64)
}

fn positive(value: &Value) -> Option<f64> {
    value.as_f64().filter(|&number| number > 0.0 && (number as f32).is_normal())
}
