//! Tensors that an export writes as they are, whatever the dtype of its weights.

use safetensors::Dtype;

use super::StoredTensor;
use crate::Result;

/// The most bytes of a copy that are in memory at once.
const PIECE_BYTES: usize = 1 << 22;

pub(crate) struct RawTensor {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    pub(super) dtype: Dtype,
    content: Content,
}

enum Content {
    InMemory(Vec<u8>),
    InFile(StoredTensor),
}

impl RawTensor {
    pub fn of_bytes(name: String, shape: Vec<usize>, dtype: Dtype, bytes: Vec<u8>) -> Self {
        Self { name, shape, dtype, content: Content::InMemory(bytes) }
    }

    /// As i64, which is how PyTorch holds counts and ids.
    pub fn of_integers(name: String, shape: Vec<usize>, values: &[u32]) -> Self {
        let bytes = values.iter().flat_map(|&value| i64::from(value).to_le_bytes()).collect();
        Self::of_bytes(name, shape, Dtype::I64, bytes)
    }

    /// The bytes of `stored`, which are read only as they are written.
    pub fn copy_of(name: &str, stored: &StoredTensor) -> Self {
        let (shape, dtype) = (stored.shape().to_vec(), stored.dtype());
        Self { name: name.into(), shape, dtype, content: Content::InFile(stored.clone()) }
    }

    pub(super) fn byte_len(&self) -> usize {
        match &self.content {
            Content::InMemory(bytes) => bytes.len(),
            Content::InFile(stored) => stored.byte_len(),
        }
    }

    /// Gives `sink` its bytes, in pieces.
    pub(super) fn stream(&self, mut sink: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let stored = match &self.content {
            Content::InMemory(bytes) => return sink(bytes),
            Content::InFile(stored) => stored,
        };
        let total = stored.byte_len();
        let mut buffer = vec![0; total.min(PIECE_BYTES)];
        (0..total).step_by(PIECE_BYTES).try_for_each(|start| {
            let piece = &mut buffer[..PIECE_BYTES.min(total - start)];
            stored.read_bytes(start, piece)?;
            sink(piece)
        })
    }
}
