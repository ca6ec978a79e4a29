//! Downloads models from the Hugging Face Hub.
//!
//! Files go to the cache of Python's `huggingface_hub`, and its environment variables apply:
//! `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN`, `HF_ENDPOINT`, `HF_HUB_OFFLINE` and the timeouts.
//!
//! ```no_run
//! let folder = gradmesh::hub::download_model("HuggingFaceTB/SmolLM2-135M")?;
//! let tokenizer = gradmesh::data::Tokenizer::from_folder(&folder)?;
//! # Ok::<(), gradmesh::Error>(())
//! ```

mod cache;
mod checksum;
mod client;
mod dataset;
mod download;
mod failure;
#[cfg(test)]
mod mock;
mod partial;
mod refresh;
mod repo;
mod resolve;
mod route;
mod settings;
mod snapshot;
#[cfg(test)]
mod tests;

pub(crate) use dataset::DatasetRequest;
pub use download::DownloadProgress;
pub(crate) use resolve::{cached_model, download_all_but_weights, download_config};
pub use resolve::{download_model, download_model_with_progress};
