//! A model's structure as text.

use std::fmt;

use super::{Entry, Layer, Module};

impl<M: Module + ?Sized> fmt::Display for Layer<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let inner: Vec<(String, String)> = (self.entries().into_iter())
            .filter_map(|(name, entry)| match entry {
                Entry::Layer(layer) => Some((name, layer.to_string().replace('\n', "\n  "))),
                Entry::Param(_) => None,
            })
            .collect();
        write!(f, "{}({}", self.module_name(), self.settings())?;
        for alike in inner.chunk_by(|a, b| a.1 == b.1 && in_one_list(&a.0, &b.0)) {
            match alike {
                [(first, text), .., (last, _)] => {
                    write!(f, "\n  {first} to {last}: {} x {text}", alike.len())?;
                }
                [(name, text)] => write!(f, "\n  {name}: {text}")?,
                [] => {}
            }
        }
        f.write_str(if inner.is_empty() { ")" } else { "\n)" })
    }
}

impl<M: Module + ?Sized> fmt::Debug for Layer<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Whether the names differ only in a last part that is a number, as `blocks.0` and `blocks.1` do.
fn in_one_list(a: &str, b: &str) -> bool {
    let [a, b] = [a, b].map(|name| {
        let (list, last) = name.rsplit_once('.').unwrap_or(("", name));
        last.parse::<usize>().is_ok().then_some(list)
    });
    a.is_some() && a == b
}
