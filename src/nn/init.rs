//! Recipes for a parameter's first value, any box of which can be made alone.

use std::ops::Range;
use std::rc::Rc;

use super::Storage;
use crate::accel::{Device, Quantization, row_major_strides};
use crate::random::Stream;
use crate::tensor::{BlockColumns, Dims};
use crate::{Result, Tensor};

/// Values made on the host at once: few enough to still be in cache when they are written.
const PIECE: usize = 1 << 16;

/// The distribution of a parameter's first values.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// Every element is this.
    Constant(f32),
    /// Uniform between minus this and this.
    Uniform(f32),
    /// Normal, with mean 0 and this standard deviation.
    Normal(f32),
}

/// A box of a global tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Region {
    pub offset: Dims,
    pub size: Dims,
}

impl Region {
    pub fn whole(shape: &[usize]) -> Self {
        Self { offset: smallvec::smallvec![0; shape.len()], size: shape.into() }
    }

    /// Its indices along `dim`.
    pub fn range(&self, dim: usize) -> Range<usize> {
        self.offset[dim]..self.offset[dim] + self.size[dim]
    }

    /// Cuts a box that is not empty into boxes of at most `most_values`, in row-major order.
    pub fn parts(&self, most_values: usize) -> Vec<Self> {
        let total: usize = self.size.iter().product();
        let outermost = self.size.iter().position(|&len| len > 1);
        let Some(dim) = outermost.filter(|_| total > most_values) else {
            return vec![self.clone()];
        };
        let len = self.size[dim];
        let step = (most_values / (total / len)).max(1);
        let parts_from = |first: usize| {
            let mut part = self.clone();
            (part.offset[dim], part.size[dim]) = (self.offset[dim] + first, step.min(len - first));
            part.parts(most_values)
        };
        (0..len).step_by(step).flat_map(parts_from).collect()
    }

    /// This box of `whole`.
    pub fn of(&self, whole: &Tensor) -> Result<Tensor> {
        let mut edges = self.offset.iter().zip(&self.size).zip(0..);
        edges.try_fold(whole.clone(), |part, ((&start, &len), dim)| part.narrow(dim, start, len))
    }
}

/// Takes the values of a box in row-major order, in pieces.
pub(super) type Sink<'a> = &'a mut dyn FnMut(&[f32]) -> Result<()>;
type Produce = dyn Fn(&Region, Sink) -> Result<()> + Sync;
/// Gives the blocks of some rows, one row after another. The columns start and end between blocks.
type ReadBlocks = dyn Fn(Range<usize>, Range<usize>) -> Result<Vec<u8>> + Sync;

#[derive(Clone)]
pub(crate) struct Recipe {
    /// Equal on two ranks if their recipes give the same values.
    pub identity: String,
    /// The smallest storage that is known to hold its values exactly.
    pub lossless: Storage,
    produce: Rc<Produce>,
    /// The blocks of `lossless`, if its values come as such.
    blocks: Option<Rc<ReadBlocks>>,
    /// Present if what it reads from can change.
    is_unchanged: Option<Rc<dyn Fn() -> bool>>,
}

impl Recipe {
    pub fn new(
        identity: String,
        produce: impl Fn(&Region, Sink) -> Result<()> + Sync + 'static,
    ) -> Self {
        Self {
            identity,
            lossless: Storage::F32,
            produce: Rc::new(produce),
            blocks: None,
            is_unchanged: None,
        }
    }

    pub fn lossless_in(self, lossless: Storage) -> Self {
        Self { lossless, ..self }
    }

    pub fn repeatable_while(self, is_unchanged: impl Fn() -> bool + 'static) -> Self {
        Self { is_unchanged: Some(Rc::new(is_unchanged)), ..self }
    }

    /// Whether it still gives the values that it gave at first.
    pub fn is_repeatable(&self) -> bool {
        self.is_unchanged.as_ref().is_none_or(|is_unchanged| is_unchanged())
    }

    /// Its values are those of the blocks that `read` gives, which storage in `format` keeps as they are.
    pub fn with_blocks(
        self,
        format: Quantization,
        read: impl Fn(Range<usize>, Range<usize>) -> Result<Vec<u8>> + Sync + 'static,
    ) -> Self {
        Self { blocks: Some(Rc::new(read)), ..self.lossless_in(Storage::Blocks(format)) }
    }

    pub fn drawn(init: Init, stream: Stream, shape: &[usize]) -> Self {
        Self::drawn_and_mapped(init, stream, shape, |value| value)
    }

    /// `map` of each value that `init` draws.
    pub fn drawn_and_mapped(
        init: Init,
        stream: Stream,
        shape: &[usize],
        map: impl Fn(f32) -> f32 + Sync + 'static,
    ) -> Self {
        let strides = row_major_strides(shape);
        Self::new(format!("{init:?} {stream:?}"), move |region, sink| match init {
            Init::Constant(value) => generate(region, &strides, sink, |_| map(value)),
            Init::Uniform(bound) => {
                generate(region, &strides, sink, |i| map((2.0 * stream.uniform(i) - 1.0) * bound))
            }
            Init::Normal(std) => generate(region, &strides, sink, |i| map(stream.normal(i) * std)),
        })
    }

    /// Gives `sink` the values of `region`, on the host.
    pub fn read(&self, region: &Region, sink: Sink) -> Result<()> {
        (self.produce)(region, sink)
    }

    pub fn make(&self, device: &Device, region: &Region, storage: Storage) -> Result<Tensor> {
        match (storage, self.blocks.as_deref()) {
            (Storage::Blocks(format), Some(read)) if storage == self.lossless => {
                storage.upload_in_parallel(device, region, |part| stored_blocks(format, part, read))
            }
            _ => storage.encode_in_parallel(device, region, &*self.produce),
        }
    }
}

/// The blocks that overlap `region`, with each row padded to whole words.
fn stored_blocks(format: Quantization, region: &Region, read: &ReadBlocks) -> Result<Vec<u8>> {
    let columns = BlockColumns { format, wanted: region.range(1) };
    let (blocks, mut padded) = (read(region.range(0), columns.stored())?, Vec::new());
    for row in blocks.chunks(format.bytes_of(columns.stored().len())) {
        padded.extend_from_slice(row);
        padded.resize(padded.len().next_multiple_of(size_of::<u32>()), 0);
    }
    Ok(padded)
}

/// Gives `sink` the `value` at the global index of each element of `region`.
fn generate(
    region: &Region,
    strides: &[usize],
    sink: Sink,
    value: impl Fn(u64) -> f32,
) -> Result<()> {
    let total: usize = region.size.iter().product();
    let (&width, outer) = region.size.split_last().unwrap_or((&1, &[]));
    let corner: usize = region.offset.iter().zip(strides).map(|(start, step)| start * step).sum();
    let start_of_row = |mut row: usize| {
        let mut first = corner;
        for (size, step) in outer.iter().zip(strides).rev() {
            first += row % size * step;
            row /= size;
        }
        first
    };
    let mut piece = Vec::with_capacity(PIECE.min(total));
    for start in (0..total).step_by(PIECE) {
        let len = PIECE.min(total - start);
        piece.clear();
        while piece.len() < len {
            let (row, column) = ((start + piece.len()) / width, (start + piece.len()) % width);
            let (first, run) =
                (start_of_row(row) + column, (width - column).min(len - piece.len()));
            piece.extend((first..first + run).map(|index| value(index as u64)));
        }
        sink(&piece)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::accel::Cpu;

    #[test]
    fn a_box_made_in_parts_has_the_bytes_of_one_made_whole() -> Result<()> {
        let device = Device::new(Cpu::new()?);
        let blocks = Storage::Blocks(Quantization::Q4_0);
        for (shape, offset, size, storage) in [
            (&[][..], &[][..], &[][..], Storage::F32),
            (&[3, 2, 300_000], &[1, 1, 7], &[2, 1, 270_001], Storage::F32),
            (&[900, 500], &[3, 10], &[801, 333], Storage::BF16),
            (&[900, 512], &[3, 10], &[801, 333], blocks),
            (&[2, 300_000], &[0, 40], &[2, 270_001], blocks),
        ] {
            let recipe = Recipe::drawn(Init::Uniform(1.0), Stream::new(0, 0), shape);
            let region = Region { offset: offset.into(), size: size.into() };
            let bytes = |tensor: Tensor| {
                let mut bytes = vec![0; tensor.numel() * storage.dtype().size()];
                device.kernels().read(tensor.view().buffer, 0, &mut bytes).map(|()| bytes)
            };
            let whole = bytes(storage.encode(&device, &region, &*recipe.produce)?)?;
            assert!(bytes(recipe.make(&device, &region, storage)?)? == whole, "{region:?}");
        }
        Ok(())
    }
}
