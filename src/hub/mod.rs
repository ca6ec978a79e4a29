//! Finds a model by name: in a local folder, the Hugging Face cache, or on the Hub.

mod cache;
mod client;
mod download;
#[cfg(test)]
mod mock;
mod repo;
mod resolve;
mod settings;
#[cfg(test)]
mod tests;

pub(crate) use download::Download;
pub(crate) use resolve::{resolve_config, resolve_model};
