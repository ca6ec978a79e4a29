//! A model's weights in safetensors files, read by boxes and written as a stream.

pub(crate) mod file_names;
mod folder;
mod header;
mod raw;
mod stored;
#[cfg(test)]
mod tests;
mod writer;

pub(crate) use folder::WeightFiles;
pub(crate) use raw::RawTensor;
pub(crate) use stored::StoredTensor;
pub(crate) use writer::WeightWriter;
