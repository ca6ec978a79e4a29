//! Training data: text, its tokens, and the order of its samples.

mod companions;
mod decoder;
mod order;
mod pieces;
#[cfg(test)]
mod test_tokenizers;
mod text;
mod tokenizer;

pub(crate) use companions::{COMPANION_FILES, Companions};
pub(crate) use order::SampleOrder;
pub(crate) use text::{BUILTIN_TEXT, TokenStream};
pub(crate) use tokenizer::Tokenizer;
