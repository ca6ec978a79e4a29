//! A model of whichever family its config names.

mod config;
mod model;

pub(crate) use config::{Config, Vocabulary};
pub(crate) use model::{AnyLanguageModel, Model};

pub(crate) use super::cnn::Cnn;
