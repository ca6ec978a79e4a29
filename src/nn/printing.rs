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
        for alike in inner.chunk_by(|a, b| a.1 == b.1 && numbered(&a.0) && numbered(&b.0)) {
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

fn numbered(name: &str) -> bool {
    name.rsplit('.').next().is_some_and(|last| last.parse::<usize>().is_ok())
}
