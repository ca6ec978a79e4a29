//! The forms in which a parameter's box is stored.

use std::ops::RangeInclusive;

use half::bf16;
use half::slice::HalfFloatSliceExt;

use super::Region;
use super::init::Sink;
use crate::accel::Quantization;
use crate::error::ensure;
use crate::tensor::{BlockColumns, BlockMatrix, Dims};
use crate::workers::{cores, pipeline};
use crate::{DType, Device, Result, Tensor};

/// The values that a thread encodes at once: enough to repay starting it, and few enough to stay in
/// its cache.
const PART_VALUES: RangeInclusive<usize> = 1 << 15..=1 << 18;
/// More would only wait for the one thread that writes to the device.
const MOST_THREADS: usize = 32;

/// Takes the stored bytes of a box, in pieces.
type Append<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

/// A trainable parameter is always f32. A frozen one may be smaller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Storage {
    F32,
    BF16,
    /// Only for a matrix whose whole rows are whole blocks.
    Blocks(Quantization),
}

fn block_columns(format: Quantization, region: &Region) -> BlockColumns {
    BlockColumns { format, wanted: region.range(1) }
}

impl Storage {
    /// The dtype of the stored tensor.
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::BF16 => DType::BF16,
            Self::Blocks(_) => DType::U32,
        }
    }

    /// The shape of the tensor that stores `region`.
    pub fn shape(self, region: &Region) -> Dims {
        let mut shape = region.size.clone();
        if let Self::Blocks(format) = self {
            shape[1] = block_columns(format, region).row_words();
        }
        shape
    }

    /// The tensor that stores `region`. `produce` gives the values of a box, which are encoded as
    /// they arrive.
    pub fn encode(
        self,
        device: &Device,
        region: &Region,
        produce: impl FnOnce(&Region, Sink) -> Result<()>,
    ) -> Result<Tensor> {
        self.upload(device, region, |append| self.encode_on_host(region, produce, append))
    }

    /// Like [`encode`](Self::encode), but other threads produce and encode the parts of the box.
    pub fn encode_in_parallel(
        self,
        device: &Device,
        region: &Region,
        produce: impl Fn(&Region, Sink) -> Result<()> + Sync,
    ) -> Result<Tensor> {
        let encode_part = |part: &Region| {
            let words: usize = self.shape(part).iter().product();
            let mut bytes = Vec::with_capacity(words * self.dtype().size());
            self.encode_on_host(part, &produce, &mut |piece| {
                bytes.extend_from_slice(piece);
                Ok(())
            })?;
            Ok(bytes)
        };
        self.upload_in_parallel(device, region, encode_part)
    }

    /// The tensor that stores `region`. Other threads give the stored bytes of the parts of the box.
    pub fn upload_in_parallel(
        self,
        device: &Device,
        region: &Region,
        bytes_of: impl Fn(&Region) -> Result<Vec<u8>> + Sync,
    ) -> Result<Tensor> {
        self.upload(device, region, |append| {
            let threads = cores().min(MOST_THREADS);
            let share = region.size.iter().product::<usize>().div_ceil(threads);
            let mut most_values = share.clamp(*PART_VALUES.start(), *PART_VALUES.end());
            if let Self::Blocks(_) = self {
                // Each stored row is padded, so rows stay whole.
                most_values = most_values.max(region.size[1]);
            }
            pipeline(&region.parts(most_values), threads, bytes_of, |bytes| append(&bytes))
        })
    }

    fn upload(
        self,
        device: &Device,
        region: &Region,
        fill: impl FnOnce(Append) -> Result<()>,
    ) -> Result<Tensor> {
        let tensor = Tensor::uninitialized(device, self.dtype(), &self.shape(region))?;
        if device.holds_values() && tensor.numel() > 0 {
            let mut written = 0;
            fill(&mut |bytes| {
                written += bytes.len();
                tensor.write_bytes(written - bytes.len(), bytes)
            })?;
        }
        Ok(tensor)
    }

    fn encode_on_host(
        self,
        region: &Region,
        produce: impl FnOnce(&Region, Sink) -> Result<()>,
        append: Append,
    ) -> Result<()> {
        match self {
            Self::F32 => produce(region, &mut |values| append(bytemuck::cast_slice(values))),
            Self::BF16 => produce(region, &mut |values| {
                let mut rounded = vec![bf16::ZERO; values.len()];
                rounded.convert_from_f32_slice(values);
                append(bytemuck::cast_slice(&rounded))
            }),
            Self::Blocks(format) => {
                let (columns, mut covering) = (block_columns(format, region), region.clone());
                let (stored, mut pending) = (columns.stored(), Vec::new());
                (covering.offset[1], covering.size[1]) = (stored.start, stored.len());
                produce(&covering, &mut |values| {
                    pending.extend_from_slice(values);
                    append(&quantize_whole_rows(&columns, &mut pending)?)
                })
            }
        }
    }

    /// `stored` as a quantised matrix, if it is one. It holds the columns of `region`, and any rows.
    pub fn as_blocks(self, stored: &Tensor, region: &Region) -> Option<BlockMatrix> {
        let Self::Blocks(format) = self else { return None };
        Some(BlockMatrix { words: stored.clone(), columns: block_columns(format, region) })
    }

    /// The values of `stored`, which holds the columns of `region` and any rows, in `dtype`.
    pub fn decode(self, stored: &Tensor, region: &Region, dtype: DType) -> Result<Tensor> {
        let blocks = self.as_blocks(stored, region);
        let is_as_stored = blocks.is_some() != stored.dtype().is_float();
        ensure!(is_as_stored, "parameter", "a quantised one was changed during a pass");
        blocks.map_or_else(|| Ok(stored.clone()), |blocks| blocks.dequantized())?.to_dtype(dtype)
    }

    /// A copy of `len` indices of dimension `dim` of the `region` that `stored` holds.
    pub fn narrow(
        self,
        stored: &Tensor,
        region: &Region,
        (dim, start, len): (usize, usize, usize),
    ) -> Result<Tensor> {
        match self.as_blocks(stored, region) {
            Some(blocks) if dim == 1 => {
                let first = region.offset[1] + start;
                Ok(blocks.narrowed(first..first + len)?.words)
            }
            _ => stored.narrow(dim as isize, start, len)?.copied(),
        }
    }
}

/// Takes the whole rows out of `pending`, and gives their blocks.
fn quantize_whole_rows(columns: &BlockColumns, pending: &mut Vec<f32>) -> Result<Vec<u8>> {
    let (width, row_bytes) = (columns.stored().len(), columns.row_words() * size_of::<u32>());
    let rows = pending.len() / width;
    let mut bytes = vec![0; rows * row_bytes];
    for (values, blocks) in pending.chunks(width).zip(bytes.chunks_mut(row_bytes)) {
        columns.format.quantize(values, blocks)?;
    }
    pending.drain(..rows * width);
    Ok(bytes)
}
