//! Products with, and lookups in, a frozen matrix that is held as quantised blocks.

use std::collections::BTreeSet;
use std::ops::Range;

use super::{check_devices, check_floats};
use crate::accel::{AnyBuffer, Binary, Blocks, DType, Quantization};
use crate::error::ensure;
use crate::tensor::autograd::stop_if_recomputed;
use crate::tensor::{Dims, Tensor};
use crate::{Error, Result};

/// The most values that are dequantised at once for a back end that cannot multiply by blocks.
const SLAB_VALUES: usize = 1 << 20;
/// The same for a lookup, each of whose slabs costs a pass over the result.
const LOOKUP_SLAB_VALUES: usize = 1 << 23;

/// Some columns of a quantised matrix. They are stored as the blocks that overlap them, so a cut
/// inside a block changes no value.
#[derive(Clone, Debug)]
pub(crate) struct BlockColumns {
    pub format: Quantization,
    pub wanted: Range<usize>,
}

impl BlockColumns {
    /// The columns of the overlapping blocks.
    pub fn stored(&self) -> Range<usize> {
        let (Range { start, end }, block) = (self.wanted.clone(), self.format.block_len());
        let first = start / block * block;
        first..if start == end { first } else { end.next_multiple_of(block) }
    }

    /// The 32-bit words in a stored row.
    pub fn row_words(&self) -> usize {
        self.format.row_words(self.stored().len())
    }

    /// The counts of stored columns before and after the wanted ones.
    fn margins(&self) -> [usize; 2] {
        let (wanted, stored) = (&self.wanted, self.stored());
        if wanted.is_empty() {
            [0, 0]
        } else {
            [wanted.start - stored.start, stored.end - wanted.end]
        }
    }
}

/// A matrix whose rows are held as blocks. It has no gradient.
#[derive(Clone)]
pub(crate) struct BlockMatrix {
    /// u32, `[rows, columns.row_words()]`
    pub words: Tensor,
    pub columns: BlockColumns,
}

impl BlockMatrix {
    fn rows(&self) -> usize {
        self.words.shape()[0]
    }

    pub(super) fn with_words(&self, words: Tensor) -> Self {
        Self { words, columns: self.columns.clone() }
    }

    /// Its rows in slabs of at most about `most_values`.
    fn slabs(&self, most_values: usize) -> impl Iterator<Item = Range<usize>> {
        let (rows, step) = (self.rows(), (most_values / self.columns.stored().len().max(1)).max(1));
        (0..rows).step_by(step).map(move |first| first..rows.min(first + step))
    }

    fn slab(&self, rows: &Range<usize>) -> Result<Self> {
        Ok(self.with_words(self.words.narrow(0, rows.start, rows.len())?))
    }

    /// See [`Tensor::embed`]. Its values never exist whole.
    pub(super) fn embed(&self, ids: &Tensor, dtype: DType) -> Result<Tensor> {
        let (first_id, device) = (self.words.check_lookup(ids)?, &self.words.device);
        // A graph runs again on other ids.
        if self.rows() > 0 && !device.is_recorded_for_replay() {
            return self.embed_from_own_rows(ids, first_id, dtype);
        }
        let shape = [ids.shape(), &[self.columns.wanted.len()]].concat();
        let out = Tensor::uninitialized(device, dtype, &shape)?;
        out.write_constant(0.0)?;
        for rows in self.slabs(LOOKUP_SLAB_VALUES) {
            // A slab gives zeros for the ids of the others.
            let values = self.slab(&rows)?.dequantized()?;
            out.update(Binary::Add, &values.look_up(ids, first_id + rows.start, None, dtype)?)?;
        }
        Ok(out)
    }

    /// Dequantises only the rows that `ids` name. The table's first row has `first_id`.
    fn embed_from_own_rows(&self, ids: &Tensor, first_id: usize, dtype: DType) -> Result<Tensor> {
        let device = &self.words.device;
        let rows = match device.holds_values() {
            true => {
                Vec::from_iter(ids.to_ids()?.iter().map(|&id| (id as usize).wrapping_sub(first_id)))
            }
            // A plan takes every id for a new one.
            false => Vec::from_iter(0..ids.numel()),
        };
        // Row 0 keeps the table from being empty on a rank that has none of the ids.
        let own_rows = rows.iter().copied().filter(|&row| row < self.rows()).chain([0]);
        let distinct = Vec::from_iter(BTreeSet::from_iter(own_rows));
        let runs = distinct.chunk_by(|row, next| row + 1 == *next);
        let runs = runs.map(|run| self.words.narrow(0, run[0], run.len()));
        let table = self.with_words(Tensor::cat(&runs.collect::<Result<Vec<_>>>()?, 0)?);
        // An index past the last row gives zeros.
        let place = |row| distinct.binary_search(row).map_or(u32::MAX, |place| place as u32);
        let places =
            Tensor::from_ids(device, &Vec::from_iter(rows.iter().map(place)), ids.shape())?;
        table.dequantized()?.look_up(&places, 0, None, dtype)
    }

    /// Gives `kernel` the blocks, unless the back end is older than their format and might misread them.
    fn run_kernel(&self, kernel: impl FnOnce(Blocks<AnyBuffer>) -> Result<()>) -> Result<()> {
        let (kernels, format) = (self.words.kernels(), self.columns.format);
        if !kernels.decodes(format) {
            return Err(Error::unsupported(kernels.name(), "decodes"));
        }
        kernel(Blocks::new(self.words.view(), format, self.columns.stored().len()))
    }

    /// The values of its wanted columns, in f32.
    pub fn dequantized(&self) -> Result<Tensor> {
        let [before, _] = self.columns.margins();
        self.stored_values()?.narrow(1, before, self.columns.wanted.len())?.contiguous()
    }

    /// The values of its stored columns, in f32.
    fn stored_values(&self) -> Result<Tensor> {
        let shape = [self.rows(), self.columns.stored().len()];
        let out = Tensor::uninitialized(&self.words.device, DType::F32, &shape)?;
        match self.run_kernel(|blocks| self.words.kernels().dequantize(blocks, out.view())) {
            Err(Error::Unsupported { .. }) => self.dequantize_on_host(&out)?,
            outcome => outcome?,
        }
        Ok(out)
    }

    fn dequantize_on_host(&self, out: &Tensor) -> Result<()> {
        if out.numel() == 0 {
            return Ok(());
        }
        let (bytes, mut values) = (self.words.to_ids()?, vec![0.0; out.numel()]);
        let rows = bytes.chunks(self.columns.row_words()).zip(values.chunks_mut(out.shape()[1]));
        for (words, values) in rows {
            self.columns.format.dequantize(bytemuck::cast_slice(words), values);
        }
        out.write_values(0, &values)
    }

    /// A copy that holds only the blocks of `wanted`, which lie within its own columns.
    pub fn narrowed(&self, wanted: Range<usize>) -> Result<Self> {
        let format = self.columns.format;
        let columns = BlockColumns { format, wanted };
        let (old_words, new_words) = (self.columns.row_words(), columns.row_words());
        let mut kept = vec![0_u32; self.rows() * new_words];
        if !kept.is_empty() {
            let skipped = format.bytes_of(columns.stored().start - self.columns.stored().start);
            let len = format.bytes_of(columns.stored().len());
            for (old, new) in self.words.to_ids()?.chunks(old_words).zip(kept.chunks_mut(new_words))
            {
                let old: &[u8] = bytemuck::cast_slice(old);
                bytemuck::cast_slice_mut(new)[..len].copy_from_slice(&old[skipped..][..len]);
            }
        }
        let (bytes, shape) = (bytemuck::cast_slice(&kept), [self.rows(), new_words]);
        let words = Tensor::from_bytes(&self.words.device, DType::U32, bytes, &shape)?;
        Ok(Self { words, columns })
    }

    /// Writes or adds to `out` the product of `a` and its stored columns, or their transpose.
    pub(super) fn multiply(
        &self,
        transposed: bool,
        a: &Tensor,
        out: &Tensor,
        accumulate: bool,
    ) -> Result<()> {
        let target = out.target(accumulate);
        match self
            .run_kernel(|blocks| a.kernels().quantized_matmul(transposed, a.view(), blocks, target))
        {
            Err(Error::Unsupported { .. }) => {
                let product = self.product_by_slabs(transposed, a, out.shape())?;
                if accumulate {
                    out.update(Binary::Add, &product)
                } else {
                    out.write_from(&product)
                }
            }
            outcome => outcome,
        }
    }

    /// In f32, so that a sum over the slabs is rounded only once.
    fn product_by_slabs(&self, transposed: bool, a: &Tensor, shape: &[usize]) -> Result<Tensor> {
        let product = Tensor::zeros(&a.device, shape)?;
        for rows in self.slabs(SLAB_VALUES) {
            let (first, len, slab) = (rows.start, rows.len(), self.slab(&rows)?.stored_values()?);
            if transposed {
                let part = product.sibling(&[shape[0], len])?;
                part.write_product(a, &slab.transpose(0, 1)?, false)?;
                product.narrow(1, first, len)?.write_from(&part)?;
            } else {
                product.write_product(&a.narrow(1, first, len)?, &slab, true)?;
            }
        }
        Ok(product)
    }
}

impl Tensor {
    /// [`linear`](Self::linear) for a quantised `weight`, whose values never exist whole.
    pub(super) fn quantized_linear(
        &self,
        weight: &BlockMatrix,
        bias: Option<&Self>,
    ) -> Result<Self> {
        const NAME: &str = "linear";
        check_floats(NAME, &Vec::from_iter([self].into_iter().chain(bias)))?;
        check_devices(NAME, &[self, &weight.words])?;
        let (outputs, inputs) = (weight.rows(), weight.columns.wanted.len());
        let fits = self.shape().last() == Some(&inputs);
        ensure!(fits, NAME, "the input {self:?} does not end in the weight's width, {inputs}");
        stop_if_recomputed()?;

        let input = self.zero_padded(weight.columns.margins())?;
        let mut shape = Dims::from(self.shape());
        shape[self.ndim() - 1] = outputs;
        let out = self.start_linear_output(&shape, bias)?;
        weight.multiply(true, &input.as_dense_rows()?, &out.as_rows()?, bias.is_some())?;

        let (words, columns) = (weight.words.save(), weight.columns.clone());
        let operands = Vec::from_iter([&input].into_iter().chain(bias));
        let has_bias = bias.is_some();
        Ok(out.with_gradient(NAME, &operands, move |dy, inputs| {
            let dy = dy.as_dense_rows()?;
            inputs.accumulate(0, |dx, accumulate| {
                let weight = BlockMatrix { words: words.get()?, columns };
                weight.multiply(false, &dy, &dx.as_rows()?, accumulate)
            })?;
            if has_bias {
                inputs.add(1, || dy.sum_to(&[outputs]))?;
            }
            Ok(())
        }))
    }

    /// With these counts of zeros before and after its last dimension.
    fn zero_padded(&self, [before, after]: [usize; 2]) -> Result<Self> {
        if before + after == 0 {
            return Ok(self.clone());
        }
        let (width, mut shape) = (self.shape()[self.ndim() - 1], Dims::from(self.shape()));
        shape[self.ndim() - 1] += before + after;
        let padded = self.sibling(&shape)?;
        padded.write_constant(0.0)?;
        padded.narrow(-1, before, width)?.write_from(self)?;
        Ok(padded.with_gradient("pad", &[self], move |dy, inputs| {
            inputs.add(0, || dy.narrow(-1, before, width))
        }))
    }
}
