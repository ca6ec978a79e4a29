//! A state's tree without its tensors' values, as the manifest holds it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::State;
use crate::error::ensure;
use crate::parallel::DTensor;
use crate::safetensors_file::METADATA_KEY;
use crate::{Error, Result};

/// Twice this is well within the nesting that the manifest's parser takes.
const DEEPEST: usize = 32;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Outline {
    Map(BTreeMap<String, Outline>),
    List(Vec<Outline>),
    /// Its name in the shards.
    Tensor(String),
    Integer(i64),
    /// As text, since JSON has no infinity and its parsers may round.
    Float(#[serde(with = "exact")] f64),
    Bool(bool),
    Text(String),
}

/// The name of what is under `key` of the tree called `parent`. The root has no name.
pub(super) fn joined(parent: Option<&str>, key: impl std::fmt::Display) -> String {
    parent.map_or_else(|| key.to_string(), |parent| format!("{parent}.{key}"))
}

/// A state taken apart.
#[derive(Default)]
pub(super) struct Parts {
    pub tensors: BTreeMap<String, DTensor>,
    /// One for each leaf, by which ranks compare their states.
    pub lines: Vec<String>,
}

impl Parts {
    pub fn of(state: &State) -> Result<(Outline, Self)> {
        let is_a_map = matches!(state, State::Map(_));
        ensure!(is_a_map, "save", "the state must be a map, such as State::map([(\"model\", …)])");
        let mut parts = Self::default();
        Ok((parts.take(state, None, 0)?, parts))
    }

    fn take(&mut self, state: &State, name: Option<&str>, depth: usize) -> Result<Outline> {
        let shown = name.unwrap_or_default();
        ensure!(depth <= DEEPEST, "save", "`{shown}` is nested past the limit of {DEEPEST} levels");
        let mut below = |key: &dyn std::fmt::Display, state: &State| {
            self.take(state, Some(&joined(name, key)), depth + 1)
        };
        let leaf = match state {
            State::Map(entries) => {
                let each = entries.iter().map(|(key, child)| Ok((key.clone(), below(key, child)?)));
                return each.collect::<Result<_>>().map(Outline::Map);
            }
            State::List(items) => {
                let each = items.iter().enumerate().map(|(index, child)| below(&index, child));
                return each.collect::<Result<_>>().map(Outline::List);
            }
            State::Tensor(tensor) => {
                let is_new = self.tensors.insert(shown.into(), tensor.clone()).is_none();
                ensure!(is_new, "save", "two tensors would be named `{shown}`; rename a key");
                ensure!(shown != METADATA_KEY, "save", "no tensor can be named `{shown}`");
                let (dtype, shape) = (tensor.to_local().dtype(), tensor.shape());
                self.lines.push(format!("`{shown}` as {dtype} of shape {shape:?}"));
                return Ok(Outline::Tensor(shown.into()));
            }
            State::Stored(_) => {
                let problem = format!("`{shown}` is still on disk; read it with `full` or `load`");
                return Err(Error::invalid("save", problem));
            }
            State::Integer(value) => Outline::Integer(*value),
            State::Float(value) => Outline::Float(*value),
            State::Bool(value) => Outline::Bool(*value),
            State::Text(text) => Outline::Text(text.clone()),
        };
        self.lines.push(format!("`{shown}` = {state}"));
        Ok(leaf)
    }
}

impl Outline {
    /// The tree with each tensor's name in its place, which needs no shard.
    pub fn without_tensors(&self) -> State {
        self.to_state(&|name| name.into())
    }

    /// The tree, with what `tensor` makes of each tensor's name.
    pub(super) fn to_state(&self, tensor: &impl Fn(&str) -> State) -> State {
        match self {
            Self::Map(entries) => {
                State::map(entries.iter().map(|(key, child)| (key, child.to_state(tensor))))
            }
            Self::List(items) => {
                State::List(items.iter().map(|child| child.to_state(tensor)).collect())
            }
            Self::Tensor(name) => tensor(name),
            Self::Integer(value) => (*value).into(),
            Self::Float(value) => (*value).into(),
            Self::Bool(value) => (*value).into(),
            Self::Text(text) => text.clone().into(),
        }
    }

    /// Each leaf's name, and its value or what `tensor` says of it.
    pub fn leaves(&self, name: Option<&str>, tensor: &impl Fn(&str) -> String) -> Vec<[String; 2]> {
        let below = |(key, child): (&String, &Self)| child.leaves(Some(&joined(name, key)), tensor);
        let value = match self {
            Self::Map(entries) => return entries.iter().flat_map(below).collect(),
            Self::List(items) if items.iter().all(|child| matches!(child, Self::Text(_))) => {
                format!("a list of {} texts", items.len())
            }
            Self::List(items) => {
                let each = items.iter().enumerate();
                return each
                    .flat_map(|(index, child)| below((&index.to_string(), child)))
                    .collect();
            }
            Self::Tensor(name) => tensor(name),
            plain => plain.to_state(&|_| false.into()).to_string(),
        };
        vec![[name.unwrap_or_default().into(), value]]
    }

    /// The first tensor's name for which `holds` is true.
    pub(super) fn find_tensor(&self, holds: &impl Fn(&str) -> bool) -> Option<&str> {
        match self {
            Self::Map(entries) => entries.values().find_map(|child| child.find_tensor(holds)),
            Self::List(items) => items.iter().find_map(|child| child.find_tensor(holds)),
            Self::Tensor(name) if holds(name) => Some(name),
            _ => None,
        }
    }
}

mod exact {
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(value: &f64, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&format_args!("{value:?}"))
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<f64, D::Error> {
        String::deserialize(from)?.parse().map_err(de::Error::custom)
    }
}
