//! Reads data as the first release did, so that its runs resume on the samples that they began with.
//!
//! Nothing here may change: a checkpoint knows its data by a hash of these tokens and targets. Data
//! that the first release refused has no such checkpoint, so the errors say little.

mod answers;
mod files;
mod record;

pub(super) use answers::Template;
pub(crate) use files::data_paths;
pub(super) use record::read_record;
