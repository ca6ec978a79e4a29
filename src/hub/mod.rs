//! Finds a model by name: in a local folder, the Hugging Face cache, or on the Hub.

mod cache;
mod checksum;
mod client;
mod download;
mod failure;
#[cfg(test)]
mod mock;
mod partial;
mod repo;
mod resolve;
mod route;
mod settings;
mod snapshot;
#[cfg(test)]
mod tests;

pub(crate) use download::Download;
pub(crate) use resolve::{cached_model, resolve_config, resolve_model};
