//! Training data: texts, conversations and images, their tokens, and the order of their samples.

mod any;
mod chat;
mod corpus;
mod dataset;
mod decoder;
mod encoder;
mod files;
mod images;
mod json_stream;
mod order;
mod pieces;
mod record;
mod samples;
mod store;
#[cfg(test)]
mod test_tokenizers;
#[cfg(test)]
mod tests;
mod tokenizer;
mod tokenizer_files;
mod tokenizing;
mod tokens;

pub(crate) use any::{Collated, Dataset, Sample, Size, Subset, collate};
pub(crate) use chat::ChatTemplate;
pub(crate) use corpus::Corpus;
pub(crate) use encoder::Encoder;
pub(crate) use files::{DataFiles, Format};
pub(crate) use images::{Images, Role};
pub(crate) use order::SampleOrder;
pub(crate) use samples::Samples;
pub(crate) use tokenizer::Tokenizer;
pub(crate) use tokenizer_files::{TOKENIZER_FILES, TokenizerFiles};
pub(crate) use tokens::Tokens;

/// The text that a run trains on when it is given none.
pub(crate) const BUILTIN_TEXT: &str = include_str!("builtin.txt");

/// A data file's role in messages.
const WHAT: &str = "data file";
