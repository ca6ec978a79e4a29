//! Texts and conversations as samples of tokens.

mod dataset;
mod encoder;
mod options;
mod preference;
mod samples;
mod tokenize;

pub use dataset::{DataChange, TextDataset};
pub use options::TextOptions;
pub(crate) use preference::collate_pairs;
pub use preference::{PreferenceDataset, PreferencePair};
pub use tokenize::TokenizeProgress;

/// The text that a run trains on when it is given none.
pub(super) const BUILTIN_TEXT: &str = include_str!("../builtin.txt");
