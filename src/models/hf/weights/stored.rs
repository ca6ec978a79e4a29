//! Reads boxes of a tensor that stays on disk.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use crate::Result;
use crate::error::ensure;
use crate::safetensors_file::{FileStamp, read_exact_at};
use crate::text_file::bad_file;

/// The most values in one piece: 1 MiB of f32.
const PIECE_VALUES: usize = 1 << 18;

#[derive(Debug)]
pub(super) struct OpenFile {
    pub(super) file: File,
    pub(super) stamp: FileStamp,
    pub(super) path: PathBuf,
    /// Where the header ends.
    pub(super) data_start: u64,
}

/// One tensor of a weight file. Clones share the open file.
#[derive(Clone, Debug)]
pub(crate) struct StoredTensor {
    source: Arc<OpenFile>,
    name: Arc<str>,
    info: Arc<TensorInfo>,
}

impl StoredTensor {
    pub(super) fn new(source: &Arc<OpenFile>, name: String, info: &TensorInfo) -> Self {
        Self { source: source.clone(), name: name.into(), info: Arc::new(info.clone()) }
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.info.shape
    }

    pub(crate) fn is_bf16(&self) -> bool {
        self.info.dtype == Dtype::BF16
    }

    pub(super) fn dtype(&self) -> Dtype {
        self.info.dtype
    }

    /// Its size in the file.
    pub(crate) fn byte_len(&self) -> usize {
        self.info.data_offsets.1 - self.info.data_offsets.0
    }

    /// Whether nothing has written to its file since that was opened.
    pub(crate) fn is_unchanged(&self) -> bool {
        self.source.stamp.still_fits(&self.source.file)
    }

    pub(crate) fn file(&self) -> &Path {
        &self.source.path
    }

    /// Reads only the box at `offset`, and hands its values to `sink` as f32, in row-major order,
    /// in pieces of at most 1 MiB.
    pub(crate) fn read_box(
        &self,
        offset: &[usize],
        size: &[usize],
        sink: &mut dyn FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        let shape = self.shape();
        ensure!(
            box_fits(shape, offset, size),
            "read_box",
            "a box of {size:?} at {offset:?} does not fit `{}`, of shape {shape:?}",
            self.name
        );
        let widen = self.widening()?;
        if size.contains(&0) {
            return Ok(());
        }
        let width = self.info.dtype.bitsize() / 8;
        let total: usize = size.iter().product();
        let runs = Runs::new(shape, offset, size);
        let mut values = vec![0.0; total.min(PIECE_VALUES)];
        // Words, so that the bytes are aligned for every type.
        let mut words = vec![0_u64; (values.len() * width).div_ceil(8)];
        for first in (0..total).step_by(PIECE_VALUES) {
            let count = (total - first).min(PIECE_VALUES);
            let bytes = &mut cast_slice_mut(&mut words)[..count * width];
            let mut filled = 0;
            while filled < count {
                let (element, contiguous) = runs.locate(first + filled);
                let end = count.min(filled + contiguous);
                self.read_bytes(element * width, &mut bytes[filled * width..end * width])?;
                filled = end;
            }
            sink(widen(bytes, &mut values[..count]))?;
        }
        Ok(())
    }

    /// [`read_box`](Self::read_box), for a box that is small enough to hold.
    pub(crate) fn read_box_whole(&self, offset: &[usize], size: &[usize]) -> Result<Vec<f32>> {
        let mut values = Vec::new();
        self.read_box(offset, size, &mut |piece| {
            values.extend_from_slice(piece);
            Ok(())
        })?;
        Ok(values)
    }

    /// All the values, of floats or of integers. f64 holds every f32 and every u32 exactly.
    pub(crate) fn read_whole(&self) -> Result<Vec<f64>> {
        match self.info.dtype {
            Dtype::I64 => self.read_integers(|value: i64| value as f64),
            Dtype::U64 => self.read_integers(|value: u64| value as f64),
            Dtype::I32 => self.read_integers::<i32>(f64::from),
            Dtype::U32 => self.read_integers::<u32>(f64::from),
            Dtype::I16 => self.read_integers::<i16>(f64::from),
            Dtype::U16 => self.read_integers::<u16>(f64::from),
            Dtype::I8 => self.read_integers::<i8>(f64::from),
            Dtype::U8 | Dtype::BOOL => self.read_integers::<u8>(f64::from),
            _ => {
                let mut values = Vec::new();
                self.read_box(&vec![0; self.shape().len()], self.shape(), &mut |piece| {
                    values.extend(piece.iter().copied().map(f64::from));
                    Ok(())
                })?;
                Ok(values)
            }
        }
    }

    fn read_integers<T: Pod>(&self, widen: fn(T) -> f64) -> Result<Vec<f64>> {
        let mut values = vec![T::zeroed(); self.shape().iter().product()];
        self.read_bytes(0, cast_slice_mut(&mut values))?;
        Ok(values.into_iter().map(widen).collect())
    }

    fn widening(&self) -> Result<Widen> {
        Ok(match self.info.dtype {
            Dtype::F32 => |bytes, _| cast_slice(bytes),
            Dtype::F16 => |bytes, values| {
                cast_slice::<u8, f16>(bytes).convert_to_f32_slice(values);
                values
            },
            Dtype::BF16 => |bytes, values| {
                convert(cast_slice(bytes), values, |bits: u16| {
                    f32::from_bits(u32::from(bits) << 16)
                })
            },
            Dtype::F64 => |bytes, values| convert(cast_slice(bytes), values, |x: f64| x as f32),
            other => {
                let problem = format!(
                    "`{}` is stored as {other}; use unquantized weights, in F32, F16, BF16 or F64",
                    self.name
                );
                return Err(bad_file("weight file", self.file(), problem));
            }
        })
    }

    /// Fills `bytes` with its own, from byte `start` on.
    pub(crate) fn read_bytes(&self, start: usize, bytes: &mut [u8]) -> Result<()> {
        let position = self.source.data_start + (self.info.data_offsets.0 + start) as u64;
        read_exact_at(&self.source.file, bytes, position).map_err(|cause| {
            let problem = format!(
                "reading `{}` failed ({cause}); check that nothing is changing the file",
                self.name
            );
            bad_file("weight file", self.file(), problem)
        })
    }
}

/// Gives stored bytes as f32, using the second slice if it needs room.
type Widen = for<'a> fn(&'a [u8], &'a mut [f32]) -> &'a [f32];

fn convert<'a, T: Copy>(from: &[T], to: &'a mut [f32], widen: impl Fn(T) -> f32) -> &'a [f32] {
    to.iter_mut().zip(from).for_each(|(value, &stored)| *value = widen(stored));
    to
}

fn box_fits(shape: &[usize], offset: &[usize], size: &[usize]) -> bool {
    let fits =
        |axis: usize| offset[axis] <= shape[axis] && size[axis] <= shape[axis] - offset[axis];
    offset.len() == shape.len() && size.len() == shape.len() && (0..shape.len()).all(fits)
}

/// A non-empty box, seen as equal runs of elements that are neighbours in the file.
struct Runs<'a> {
    shape: &'a [usize],
    offset: &'a [usize],
    size: &'a [usize],
    length: usize,
}

impl<'a> Runs<'a> {
    fn new(shape: &'a [usize], offset: &'a [usize], size: &'a [usize]) -> Self {
        let last_cut = (0..shape.len()).rfind(|&axis| size[axis] != shape[axis]).unwrap_or(0);
        Self { shape, offset, size, length: size[last_cut..].iter().product() }
    }

    /// Where the box's element `index` is in the tensor, and how much of its run is left.
    fn locate(&self, index: usize) -> (usize, usize) {
        let (mut rest, mut stride, mut element) = (index, 1, 0);
        for axis in (0..self.shape.len()).rev() {
            element += (self.offset[axis] + rest % self.size[axis]) * stride;
            rest /= self.size[axis];
            stride *= self.shape[axis];
        }
        (element, self.length - index % self.length)
    }
}
