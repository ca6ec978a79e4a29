//! Recipes for a parameter's first value, any box of which can be made alone.

use std::rc::Rc;

use super::Storage;
use crate::accel::{Device, row_major_strides};
use crate::random::Stream;
use crate::tensor::Dims;
use crate::workers::in_parallel;
use crate::{Result, Tensor};

/// Values made on the host at once: few enough to still be in cache when they are written.
const PIECE: usize = 1 << 16;
/// The pieces that are drawn at once, and so the most threads that draw.
const PIECES_AT_ONCE: usize = 16;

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

    /// This box of `whole`.
    pub fn of(&self, whole: &Tensor) -> Result<Tensor> {
        let mut edges = self.offset.iter().zip(&self.size).zip(0..);
        edges.try_fold(whole.clone(), |part, ((&start, &len), dim)| part.narrow(dim, start, len))
    }
}

/// Takes the values of a box in row-major order, in pieces.
pub(super) type Sink<'a> = &'a mut dyn FnMut(&[f32]) -> Result<()>;
type Produce = dyn Fn(&Region, Sink) -> Result<()>;

#[derive(Clone)]
pub(crate) struct Recipe {
    /// Equal on two ranks if their recipes give the same values.
    pub identity: String,
    /// The smallest storage that is known to hold its values exactly.
    pub lossless: Storage,
    produce: Rc<Produce>,
}

impl Recipe {
    pub fn new(identity: String, produce: impl Fn(&Region, Sink) -> Result<()> + 'static) -> Self {
        Self { identity, lossless: Storage::F32, produce: Rc::new(produce) }
    }

    pub fn lossless_in(self, lossless: Storage) -> Self {
        Self { lossless, ..self }
    }

    pub fn drawn(init: Init, stream: Stream, shape: &[usize]) -> Self {
        let strides = row_major_strides(shape);
        Self::new(format!("{init:?} {stream:?}"), move |region, sink| match init {
            Init::Constant(value) => generate(region, &strides, sink, |_| value),
            Init::Uniform(bound) => {
                generate(region, &strides, sink, |i| (2.0 * stream.uniform(i) - 1.0) * bound)
            }
            Init::Normal(std) => generate(region, &strides, sink, |i| stream.normal(i) * std),
        })
    }

    pub fn make(&self, device: &Device, region: &Region, storage: Storage) -> Result<Tensor> {
        storage.encode(device, region, &*self.produce)
    }
}

/// Gives `sink` the `value` at the global index of each element of `region`.
fn generate(
    region: &Region,
    strides: &[usize],
    sink: Sink,
    value: impl Fn(u64) -> f32 + Sync,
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
    let draw_piece = |&start: &usize| {
        let len = PIECE.min(total - start);
        let mut piece = Vec::with_capacity(len);
        while piece.len() < len {
            let (row, column) = ((start + piece.len()) / width, (start + piece.len()) % width);
            let (first, run) =
                (start_of_row(row) + column, (width - column).min(len - piece.len()));
            piece.extend((first..first + run).map(|index| value(index as u64)));
        }
        Ok(piece)
    };
    // A small tensor would not repay starting threads.
    let threads = if total < PIECES_AT_ONCE * PIECE { 1 } else { PIECES_AT_ONCE };
    for starts in Vec::from_iter((0..total).step_by(PIECE)).chunks(threads) {
        in_parallel(starts, threads, draw_piece)?.iter().try_for_each(|piece| sink(piece))?;
    }
    Ok(())
}
