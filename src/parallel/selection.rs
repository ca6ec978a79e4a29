//! Picking layers of a model by name or by type.

use std::any::{TypeId, type_name};
use std::fmt;

use crate::nn::{Entry, Layer, Module};
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub(super) enum Selector {
    /// A dotted name, in which `*` stands for any run of characters but a dot.
    Name(String),
    Type(TypeId, &'static str),
}

impl Selector {
    pub fn of_type<M: Module>() -> Self {
        Self::Type(TypeId::of::<M>(), type_name::<M>())
    }

    pub fn matches(&self, name: &str, layer: &Layer) -> bool {
        match self {
            Self::Name(pattern) => name_matches(pattern, name),
            Self::Type(id, _) => layer.module_type() == *id,
        }
    }

    /// A selector that picks nothing is a mistake, and would silently change the layout.
    pub fn check_used(&self, operation: &'static str, model: &Layer) -> Result<()> {
        let (mut names, mut used) = (Vec::new(), false);
        model.walk("", &mut |name, entry| {
            if let Entry::Layer(layer) = entry {
                used |= self.matches(name, layer);
                names.push(name.to_owned());
            }
        });
        if used {
            return Ok(());
        }
        let names = some_names(names.iter().map(String::as_str));
        Err(Error::invalid(operation, format!("no layer {self}; the model has {names}")))
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(pattern) => write!(f, "is named {pattern:?}"),
            Self::Type(_, name) => write!(f, "is a {name}"),
        }
    }
}

/// Fails unless `pattern` names some layer of `model`.
pub(crate) fn check_names_a_layer(
    operation: &'static str,
    pattern: &str,
    model: &Layer,
) -> Result<()> {
    Selector::Name(pattern.into()).check_used(operation, model)
}

/// The first few of `names`, for a message.
pub(super) fn some_names<'a>(names: impl ExactSizeIterator<Item = &'a str>) -> String {
    const SHOWN: usize = 12;
    let more = if names.len() > SHOWN { ", …" } else { "" };
    format!("[{}{more}]", names.take(SHOWN).collect::<Vec<_>>().join(", "))
}

/// Only the empty pattern matches the empty name, which is the model's own.
pub(super) fn name_matches(pattern: &str, name: &str) -> bool {
    pattern.is_empty() == name.is_empty()
        && pattern.split('.').count() == name.split('.').count()
        && pattern
            .split('.')
            .zip(name.split('.'))
            .all(|(pattern, word)| word_matches(pattern, word))
}

fn word_matches(pattern: &str, word: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('*') else { return pattern == word };
    let (middle, suffix) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inside = word.strip_prefix(prefix).and_then(|word| word.strip_suffix(suffix));
    let find_all = |inside| {
        middle.split('*').try_fold(inside, |left: &str, piece| Some(left.split_once(piece)?.1))
    };
    inside.and_then(find_all).is_some()
}

#[cfg(test)]
mod tests {
    use super::name_matches;

    #[test]
    fn a_star_stays_within_one_word() {
        assert!(name_matches("layers.*", "layers.10"));
        assert!(name_matches("*.*_proj", "mlp.up_proj"));
        assert!(name_matches("a*b*c", "a-b-c"));
        assert!(!name_matches("layers.*", "layers.1.mlp"));
        assert!(!name_matches("a*b*c", "a-c"));
        assert!(!name_matches("ab*ba", "aba"));
    }
}
