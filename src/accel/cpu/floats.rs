//! Runs of f32 or bf16 values. A kernel widens a few thousand at a time, within the core's cache.

use std::ops::{Deref, DerefMut, Range};

use pulp::Arch;

use super::math::simd;

/// The values that a kernel converts at once: with its other operands, about a first-level cache.
pub(super) const RUN_LEN: usize = 1024;

#[inline(always)]
pub(super) fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// Rounds to the nearest, ties to even. With no branch, a loop of it becomes vector instructions.
#[inline(always)]
pub(super) fn to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    ((if value.is_nan() { bits | 0x40_0000 } else { rounded }) >> 16) as u16
}

/// [`widen`] for a caller that has enabled the vector instructions.
#[inline(always)]
pub(super) fn widen_inline(from: &[u16], to: &mut [f32]) {
    for (to, &bits) in to.iter_mut().zip(from) {
        *to = from_bf16(bits);
    }
}

pub(super) fn widen(arch: Arch, from: &[u16], to: &mut [f32]) {
    simd!(arch, widen_inline(from, to));
}

pub(super) fn narrow(arch: Arch, from: &[f32], to: &mut [u16]) {
    simd!(arch, {
        for (to, &value) in to.iter_mut().zip(from) {
            *to = to_bf16(value);
        }
    });
}

/// Values to read.
#[derive(Clone, Copy)]
pub(super) enum Floats<'a> {
    F32(&'a [f32]),
    Bf16(&'a [u16]),
}

impl<'a> Floats<'a> {
    pub fn len(self) -> usize {
        match self {
            Self::F32(values) => values.len(),
            Self::Bf16(bits) => bits.len(),
        }
    }

    pub fn is_bf16(self) -> bool {
        matches!(self, Self::Bf16(_))
    }

    pub fn slice(self, range: Range<usize>) -> Self {
        match self {
            Self::F32(values) => Self::F32(&values[range]),
            Self::Bf16(bits) => Self::Bf16(&bits[range]),
        }
    }

    /// Runs of `len` values, of which the last may be shorter.
    pub fn chunks(self, len: usize) -> impl ExactSizeIterator<Item = Self> + Send {
        (0..self.len())
            .step_by(len)
            .map(move |first| self.slice(first..self.len().min(first + len)))
    }

    pub fn at(self, index: usize) -> f32 {
        match self {
            Self::F32(values) => values[index],
            Self::Bf16(bits) => from_bf16(bits[index]),
        }
    }

    /// As f32: in place, or at the start of `room`.
    pub fn read<'r>(self, arch: Arch, room: &'r mut [f32]) -> &'r [f32]
    where
        'a: 'r,
    {
        match self {
            Self::F32(values) => values,
            Self::Bf16(bits) => {
                let values = &mut room[..bits.len()];
                widen(arch, bits, values);
                values
            }
        }
    }
}

/// Values to write.
pub(super) enum FloatsMut<'a> {
    F32(&'a mut [f32]),
    Bf16(&'a mut [u16]),
}

impl<'a> FloatsMut<'a> {
    pub fn as_floats(&self) -> Floats<'_> {
        match self {
            Self::F32(values) => Floats::F32(values),
            Self::Bf16(bits) => Floats::Bf16(bits),
        }
    }

    pub fn len(&self) -> usize {
        self.as_floats().len()
    }

    /// Runs of `len` values, of which the last may be shorter.
    pub fn chunks(mut self, len: usize) -> impl ExactSizeIterator<Item = Self> + Send {
        (0..self.len().div_ceil(len)).map(move |_| self.split_off_first(len))
    }

    fn split_off_first(&mut self, most: usize) -> Self {
        let first = ..most.min(self.len());
        match self {
            Self::F32(values) => Self::F32(values.split_off_mut(first).unwrap_or_default()),
            Self::Bf16(bits) => Self::Bf16(bits.split_off_mut(first).unwrap_or_default()),
        }
    }

    pub fn fill_with_zeros(self) {
        match self {
            Self::F32(values) => values.fill(0.0),
            Self::Bf16(bits) => bits.fill(0),
        }
    }

    /// Overwrites them with as many `values`.
    pub fn assign(self, arch: Arch, values: Floats) {
        match (self, values) {
            (Self::F32(to), Floats::F32(from)) => to.copy_from_slice(from),
            (Self::Bf16(to), Floats::Bf16(from)) => to.copy_from_slice(from),
            (Self::F32(to), Floats::Bf16(from)) => widen(arch, from, to),
            (Self::Bf16(to), Floats::F32(from)) => narrow(arch, from, to),
        }
    }

    /// As f32 to change: in place, or at the start of `room`. If `keep`, they are the present values.
    pub fn open<'r>(self, arch: Arch, room: &'r mut [f32], keep: bool) -> OpenFloats<'r>
    where
        'a: 'r,
    {
        match self {
            Self::F32(values) => OpenFloats { arch, values, rounded: &mut [] },
            Self::Bf16(bits) => {
                let values = &mut room[..bits.len()];
                if keep {
                    widen(arch, bits, values);
                }
                OpenFloats { arch, values, rounded: bits }
            }
        }
    }
}

/// Results in f32, which reach a bf16 output when this is dropped.
pub(super) struct OpenFloats<'a> {
    arch: Arch,
    values: &'a mut [f32],
    /// Empty for an f32 output.
    rounded: &'a mut [u16],
}

impl Drop for OpenFloats<'_> {
    fn drop(&mut self) {
        if !self.rounded.is_empty() {
            narrow(self.arch, self.values, self.rounded);
        }
    }
}

impl Deref for OpenFloats<'_> {
    type Target = [f32];
    fn deref(&self) -> &[f32] {
        self.values
    }
}

impl DerefMut for OpenFloats<'_> {
    fn deref_mut(&mut self) -> &mut [f32] {
        self.values
    }
}

/// Cuts `scratch` into parts of `lens`.
pub(super) fn carve<const N: usize>(mut scratch: &mut [f32], lens: [usize; N]) -> [&mut [f32]; N] {
    lens.map(|len| scratch.split_off_mut(..len).expect("the scratch is the sum of its parts"))
}
