//! Data sets, tokenizers and chat templates.
//!
//! A trainer reads any [`Dataset`]. [`TextDataset`] holds texts or conversations, [`ImageDataset`]
//! holds labelled images, [`Subset`] holds some of the samples out for evaluation, and [`Mixture`]
//! mixes data sets by weight.
//!
//! ```no_run
//! use gradmesh::data::{Dataset, Subset, TextDataset, Tokenizer};
//!
//! let tokenizer = Tokenizer::from_folder("SmolLM2-135M-Instruct")?;
//! let chats = TextDataset::open(["chats.jsonl"], &tokenizer, 1024)?;
//! println!("{}", chats.summary());
//!
//! let split = Subset::hold_out(chats, 100)?;
//! let ids: Vec<u32> = split.training.sample(0)?.ids().collect();
//! println!("{}", tokenizer.decode(&ids)?);
//! # Ok::<(), gradmesh::Error>(())
//! ```

mod cache;
mod chat;
mod dataset;
mod first_release;
#[cfg(test)]
mod fixture;
mod formats;
pub(crate) mod hub_id;
mod image;
mod mixture;
mod notes;
mod records;
mod sampler;
mod subset;
#[cfg(test)]
mod tests;
mod text;
mod tokenizer;
mod tokens;

pub use chat::{ChatTemplate, Message};
pub use dataset::{Batch, BatchInfo, Dataset};
pub(crate) use first_release::data_paths as first_release_paths;
pub(crate) use formats::{DataFiles, DataSource, Format, Purpose, Selection, visible_files};
pub(crate) use image::collate_images;
pub use image::{Image, ImageDataset};
pub use mixture::Mixture;
pub(crate) use sampler::SampleOrder;
pub use subset::{Split, Subset};
pub(crate) use text::collate_pairs;
pub use text::{
    DataChange, PreferenceDataset, PreferencePair, TextDataset, TextOptions, TokenizeProgress,
};
pub use tokenizer::Tokenizer;
pub(crate) use tokenizer::{PROCESSOR_FILES, TEMPLATES_FOLDER, TOKENIZER_FILES, TokenizerFiles};
pub use tokens::Tokens;
pub(crate) use tokens::{TextSpan, collate_tokens};
