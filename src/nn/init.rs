//! Recipes for a parameter's first value, any box of which can be made alone.

use std::rc::Rc;

use crate::accel::{DType, Device, row_major_strides};
use crate::random::Stream;
use crate::tensor::Dims;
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

    /// This box of `whole`.
    pub fn of(&self, whole: &Tensor) -> Result<Tensor> {
        let mut edges = self.offset.iter().zip(&self.size).zip(0..);
        edges.try_fold(whole.clone(), |part, ((&start, &len), dim)| part.narrow(dim, start, len))
    }
}

/// Takes the values of a box in row-major order, in pieces.
type Sink<'a> = &'a mut dyn FnMut(&[f32]) -> Result<()>;
type Produce = dyn Fn(&Region, Sink) -> Result<()>;

#[derive(Clone)]
pub(crate) struct Recipe {
    /// Equal on two ranks if their recipes give the same values.
    pub identity: String,
    produce: Rc<Produce>,
}

impl Recipe {
    pub fn new(identity: String, produce: impl Fn(&Region, Sink) -> Result<()> + 'static) -> Self {
        Self { identity, produce: Rc::new(produce) }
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

    pub fn make(&self, device: &Device, region: &Region) -> Result<Tensor> {
        let tensor = Tensor::uninitialized(device, DType::F32, &region.size)?;
        if !device.holds_values() {
            return Ok(tensor);
        }
        let mut written = 0;
        (self.produce)(region, &mut |values| {
            written += values.len();
            tensor.write_values(written - values.len(), values)
        })?;
        Ok(tensor)
    }
}

/// Gives `sink` the `value` at the global index of each element of `region`.
fn generate(
    region: &Region,
    strides: &[usize],
    sink: Sink,
    value: impl Fn(u64) -> f32,
) -> Result<()> {
    if region.size.contains(&0) {
        return Ok(());
    }
    let (&width, outer) = region.size.split_last().unwrap_or((&1, &[]));
    let corner: usize = region.offset.iter().zip(strides).map(|(start, step)| start * step).sum();
    let mut piece = Vec::with_capacity(2 * PIECE);
    for mut row in 0..outer.iter().product() {
        let mut first = corner;
        for (size, step) in outer.iter().zip(strides).rev() {
            first += row % size * step;
            row /= size;
        }
        for start in (first..first + width).step_by(PIECE) {
            piece.extend((start..(first + width).min(start + PIECE)).map(|i| value(i as u64)));
            if piece.len() >= PIECE {
                sink(&piece)?;
                piece.clear();
            }
        }
    }
    sink(&piece)
}
