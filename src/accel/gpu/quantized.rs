//! Matrices of quantised blocks, and products that widen them in slabs.

use std::ops::Range;

use super::operand::{GpuBuffer, Operand};
use super::slabs::Slabs;
use crate::Result;
use crate::accel::shapes::quantized_matmul_sizes;
use crate::accel::{Accelerator, Blocks, DType, Quantization, Target, View};

/// [`Blocks`] that lie within their buffer, and whose rows may have gaps between them.
pub(crate) struct BlockMatrix<B> {
    /// `[rows, words]`.
    pub words: Operand<B>,
    pub format: Quantization,
    pub columns: usize,
}

impl<B: GpuBuffer> BlockMatrix<B> {
    pub fn new(blocks: &Blocks<B>) -> Result<Self> {
        let [_, columns] = blocks.shape()?;
        let words = Operand::dense(blocks.words, blocks.words.shape)?;
        Ok(Self { words, format: blocks.format, columns })
    }

    pub fn shape(&self) -> [usize; 2] {
        [self.words.shape[0], self.columns]
    }

    /// The values in two blocks. A row is cut between such pairs, which are whole words.
    pub fn pair_len(&self) -> usize {
        2 * self.format.block_len()
    }

    /// The columns start at a [pair](Self::pair_len) of blocks.
    pub fn part(&self, rows: &Range<usize>, columns: &Range<usize>) -> Self {
        let format = self.format;
        debug_assert!(columns.start.is_multiple_of(self.pair_len()));
        let words = format.row_words(columns.start)..format.row_words(columns.end);
        Self { words: self.words.part(&[rows.clone(), words]), format, columns: columns.len() }
    }
}

/// The number by which the shaders know `format`, which is ggml's.
pub(crate) fn shader_id(format: Quantization) -> usize {
    match format {
        Quantization::Q4_0 => 2,
        Quantization::Q4_1 => 3,
        Quantization::Q5_0 => 6,
        Quantization::Q5_1 => 7,
        Quantization::Q8_0 => 8,
        Quantization::Q4K => 12,
        Quantization::Q5K => 13,
        Quantization::Q6K => 14,
    }
}

/// The operands of a `quantized_matmul`, none of which is empty.
pub(crate) struct QuantizedProduct<B> {
    pub transposed: bool,
    /// `[1, rows, depth]`.
    pub a: Operand<B>,
    pub weight: BlockMatrix<B>,
    /// `[1, rows, columns]`.
    pub out: Operand<B>,
    pub accumulate: bool,
}

impl<B: GpuBuffer> QuantizedProduct<B> {
    /// `None` if there is nothing to multiply. The result is then complete.
    pub fn new(
        gpu: &impl Accelerator<Buffer = B>,
        transposed: bool,
        a: View<B>,
        weight: &Blocks<B>,
        Target { view: out, accumulate }: Target<B>,
    ) -> Result<Option<Self>> {
        let sizes @ [rows, depth, columns] = quantized_matmul_sizes(transposed, a, weight, out)?;
        let (a, weight) = (Operand::dense(a, &[1, rows, depth])?, BlockMatrix::new(weight)?);
        let out = Operand::dense(out, &[1, rows, columns])?;
        if !sizes.contains(&0) {
            return Ok(Some(Self { transposed, a, weight, out, accumulate }));
        }
        if !accumulate {
            gpu.fill(0.0, out.view())?;
        }
        Ok(None)
    }

    /// Widens slabs of at most `most_values` with `dequantize`, to bf16 if `a` is bf16, and gives
    /// each to `multiply` as the second of its three operands.
    pub fn in_slabs(
        &self,
        gpu: &impl Accelerator<Buffer = B>,
        most_values: usize,
        dequantize: impl Fn(&BlockMatrix<B>, &Operand<B>) -> Result<()>,
        multiply: impl Fn([&Operand<B>; 3], bool) -> Result<()>,
    ) -> Result<()> {
        let Self { transposed, ref a, ref weight, ref out, accumulate } = *self;
        let units = if transposed { [weight.pair_len(), 1] } else { [1, weight.pair_len()] };
        let slabs = Slabs::aligned([a.shape[2], out.shape[2]], most_values, units);
        let dtype = if a.dtype == DType::BF16 { DType::BF16 } else { DType::F32 };
        let scratch = Operand::scratch(gpu, dtype, &[slabs.most_values()])?;
        slabs.multiply(gpu, out, 2, accumulate, |slab, out, accumulate| {
            let blocks = match transposed {
                true => weight.part(&slab.lines, &slab.depth),
                false => weight.part(&slab.depth, &slab.lines),
            };
            let [rows, columns] = blocks.shape();
            let values = scratch.narrow(0, &(0..rows * columns));
            dequantize(&blocks, &values.reshaped(&[rows, columns]))?;
            let stored = values.reshaped(&[1, rows, columns]);
            let b = if transposed { stored.swapped(1, 2) } else { stored };
            multiply([&a.narrow(2, &slab.depth), &b, out], accumulate)
        })
    }
}
