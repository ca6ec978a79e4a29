//! GPT-2.

mod block;
mod config;
mod files;
mod model;

pub use config::Gpt2Config;
pub(super) use files::NAMING;
pub use model::Gpt2;
