//! A nested tree of tensors and plain values.

use std::collections::BTreeMap;
use std::fmt;

use super::Stored;
use crate::parallel::DTensor;
use crate::{Error, Result, Tensor};

/// A state dict: a tree of tensors, which may be sharded, and plain values. It prints as a tree.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is what it holds")]
#[allow(clippy::large_enum_variant, reason = "most leaves are tensors")]
pub enum State {
    Map(BTreeMap<String, State>),
    List(Vec<State>),
    Tensor(DTensor),
    Stored(Stored),
    Integer(i64),
    Float(f64),
    Bool(bool),
    Text(String),
}

macro_rules! kinds {
    ($($variant:ident($type:ty), $getter:ident, $what:literal;)+) => {
        $(impl From<$type> for State {
            fn from(value: $type) -> Self {
                Self::$variant(value)
            }
        })+

        impl State {
            $(
                #[doc = concat!("Its content, if it is ", $what, ".")]
                pub fn $getter(&self) -> Result<&$type> {
                    match self {
                        Self::$variant(value) => Ok(value),
                        _ => Err(Error::invalid("state", format!("{} is not {}", self.kind(), $what))),
                    }
                }
            )+

            pub(super) fn kind(&self) -> &'static str {
                match self {
                    $(Self::$variant(_) => $what,)+
                }
            }
        }
    };
}

kinds! {
    Map(BTreeMap<String, State>), as_map, "a map";
    List(Vec<State>), as_list, "a list";
    Tensor(DTensor), as_tensor, "a tensor";
    Stored(Stored), as_stored, "a tensor on disk";
    Integer(i64), as_integer, "an integer";
    Float(f64), as_float, "a float";
    Bool(bool), as_bool, "a flag";
    Text(String), as_text, "a text";
}

impl From<Tensor> for State {
    /// A tensor of which every rank holds the same values.
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(DTensor::replicated(&tensor.detach()))
    }
}

impl From<&str> for State {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl State {
    /// A map of `entries`.
    pub fn map(entries: impl IntoIterator<Item = (impl Into<String>, Self)>) -> Self {
        Self::Map(entries.into_iter().map(|(key, value)| (key.into(), value)).collect())
    }

    /// The entry of a map under `key`.
    pub fn get(&self, key: &str) -> Result<&Self> {
        self.as_map()?.get(key).ok_or_else(|| Error::invalid("state", format!("it has no `{key}`")))
    }

    /// What a map or a list holds, by key or index.
    pub(super) fn children(&self) -> Option<Vec<(String, &Self)>> {
        match self {
            Self::Map(entries) => {
                Some(entries.iter().map(|(key, child)| (key.clone(), child)).collect())
            }
            Self::List(items) => Some((0..).map(|at: usize| at.to_string()).zip(items).collect()),
            _ => None,
        }
    }

    /// The same tree with every tensor whole, and in memory. Every rank calls it.
    pub fn full(&self) -> Result<Self> {
        Ok(match self {
            Self::Map(entries) => {
                let each = entries.iter().map(|(key, value)| Ok((key.clone(), value.full()?)));
                Self::Map(each.collect::<Result<_>>()?)
            }
            Self::List(items) => Self::List(items.iter().map(Self::full).collect::<Result<_>>()?),
            Self::Tensor(tensor) => tensor.full()?.into(),
            Self::Stored(stored) => stored.read()?.into(),
            plain => plain.clone(),
        })
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = match self {
            Self::Map(_) | Self::List(_) => self.children().unwrap_or_default(),
            Self::Stored(stored) => return write!(f, "{stored:?}"),
            Self::Tensor(tensor) => return write!(f, "{tensor:?}"),
            Self::Integer(value) => return write!(f, "{value}"),
            Self::Float(value) => return write!(f, "{value:?}"),
            Self::Bool(value) => return write!(f, "{value}"),
            Self::Text(text) => return write!(f, "{text:?}"),
        };
        if entries.is_empty() {
            return f.write_str("empty");
        }
        let lines = entries.iter().map(|(key, value)| match (key.escape_debug(), value) {
            (key, Self::Map(_) | Self::List(_)) => format!("{key}:\n{value}").replace('\n', "\n  "),
            (key, _) => format!("{key}: {value}"),
        });
        f.write_str(&lines.collect::<Vec<_>>().join("\n"))
    }
}
