//! Texts and conversations as samples of tokens.

mod dataset;
mod encoder;
mod options;
mod samples;
mod tokenize;

pub use dataset::{DataChange, TextDataset};
pub use options::TextOptions;
pub use tokenize::TokenizeProgress;

/// The text that a run trains on when it is given none.
pub(super) const BUILTIN_TEXT: &str = include_str!("../builtin.txt");
