//! ggml's blocks: neighbours in a row of a matrix, as small integers that share their scales.

mod decode;
mod encode;

use std::fmt;

use super::{DType, View};
use crate::Result;
use crate::error::ensure;

/// A format of blocks, byte for byte as in a GGUF file. `d` and `m` are little-endian f16.
///
/// gradmesh rounds weights only to `Q8_0` and `Q4_0`. The others come from GGUF files, and a back
/// end gets them only if it [`decodes`](super::Accelerator::decodes) them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Quantization {
    /// 34 bytes: `d`, then 32 signed bytes `q`. A value is `d·q`.
    Q8_0,
    /// 18 bytes: `d`, then 16 bytes, of which byte `j` has element `j` in its low half and element
    /// `j + 16` in its high half. A value is `d·(q − 8)`.
    Q4_0,
    /// 20 bytes: `d`, `m`, then 16 bytes as in `Q4_0`. A value is `d·q + m`.
    Q4_1,
    /// 22 bytes: `d`, a little-endian u32 whose bit `j` is the fifth bit of element `j`, then 16
    /// bytes as in `Q4_0`. A value is `d·(q − 16)`.
    Q5_0,
    /// 24 bytes: `d`, `m`, then 20 bytes as in `Q5_0`. A value is `d·q + m`.
    Q5_1,
    /// Q4_K, 144 bytes for 8 runs of 32 values: `d`, `m`, 12 bytes with a 6-bit scale `s` and offset
    /// `o` for each run, then 32 bytes for each two runs, the first in their low halves. A value is
    /// `d·s·q − m·o`.
    ///
    /// For `r` below 4, run `r` has `s` and `o` in the low 6 bits of bytes `r` and `r + 4` of the 12.
    /// Run `r + 4` has their top 2 bits above those, and their low 4 in the halves of byte `r + 8`.
    Q4K,
    /// Q5_K, 176 bytes: as `Q4K`, with 32 more bytes after the scales. Bit `r` of byte `j` of those is
    /// the fifth bit of element `j` of run `r`.
    Q5K,
    /// Q6_K, 210 bytes for 256 values: 128 bytes of low 4 bits, 64 bytes of top 2 bits, a signed byte
    /// `s` for each 16 values, then `d`. A value is `d·s·(q − 32)`.
    ///
    /// Each 128 values have 64 bytes of the first kind and 32 of the second. They take the lowest
    /// field of each of those bytes in turn, and then the next field.
    Q6K,
}

/// The values in the shortest blocks. Longer blocks are several such runs.
pub(crate) const RUN_LEN: usize = 32;

impl Quantization {
    /// Every format.
    pub(crate) const ALL: [Self; 8] = [
        Self::Q8_0,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q4K,
        Self::Q5K,
        Self::Q6K,
    ];

    /// The values in a block.
    pub fn block_len(self) -> usize {
        match self {
            Self::Q8_0 | Self::Q4_0 | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 => RUN_LEN,
            Self::Q4K | Self::Q5K | Self::Q6K => 8 * RUN_LEN,
        }
    }

    /// The bytes in a block.
    pub fn block_bytes(self) -> usize {
        match self {
            Self::Q8_0 => 34,
            Self::Q4_0 => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q4K => 144,
            Self::Q5K => 176,
            Self::Q6K => 210,
        }
    }

    /// The 32-bit words that hold a row of `columns` values. The last may end in padding.
    pub fn row_words(self, columns: usize) -> usize {
        self.bytes_of(columns).div_ceil(size_of::<u32>())
    }

    /// The bytes of the whole blocks in so many `values`.
    pub(crate) fn bytes_of(self, values: usize) -> usize {
        values / self.block_len() * self.block_bytes()
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Q8_0 => "q8_0",
            Self::Q4_0 => "q4_0",
            Self::Q4_1 => "q4_1",
            Self::Q5_0 => "q5_0",
            Self::Q5_1 => "q5_1",
            Self::Q4K => "q4_k",
            Self::Q5K => "q5_k",
            Self::Q6K => "q6_k",
        })
    }
}

/// A matrix whose rows are held as blocks.
#[derive(Debug)]
#[non_exhaustive]
pub struct Blocks<'a, B> {
    /// Contiguous u32, `[rows, format.row_words(columns)]`: each row's blocks, one after another.
    pub words: View<'a, B>,
    /// The format of the blocks.
    pub format: Quantization,
    /// The values in a row, which are whole blocks.
    pub columns: usize,
}

impl<'a, B> Blocks<'a, B> {
    /// The matrix that `words` hold.
    pub fn new(words: View<'a, B>, format: Quantization, columns: usize) -> Self {
        Self { words, format, columns }
    }

    /// Its rows and columns, or an error if its words do not hold such a matrix.
    pub fn shape(&self) -> Result<[usize; 2]> {
        let Self { words, format, columns } = *self;
        let rows = words.shape.first().copied().unwrap_or_default();
        let fits = columns.is_multiple_of(format.block_len())
            && words.shape == [rows, format.row_words(columns)]
            && words.dtype == DType::U32
            && words.is_contiguous();
        let (dtype, shape) = (words.dtype, words.shape);
        ensure!(fits, "blocks", "{dtype}{shape:?} does not hold rows of {columns} in {format}");
        Ok([rows, columns])
    }
}
