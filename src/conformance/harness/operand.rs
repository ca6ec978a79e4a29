//! A kernel's operands: the bytes that they start with, and what they must end with.

use std::fmt;

use half::bf16;

use super::Real;
use crate::DType;

/// Around an output. It is finite, so that adding to it shows too.
const GUARD: f64 = 1.2345678;

/// Where a view lies in its buffer.
#[derive(Clone)]
pub(crate) struct Layout {
    pub dtype: DType,
    pub offset: usize,
    /// The elements after the view's last.
    pub tail: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

impl Layout {
    pub fn of(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// The place in the buffer of each element, in row-major order.
    fn places(&self) -> Vec<usize> {
        let mut places = vec![self.offset];
        for (&size, &stride) in self.shape.iter().zip(&self.strides) {
            let mut inner = Vec::with_capacity(places.len() * size);
            for first in places {
                inner.extend((0..size).map(|index| first + index * stride));
            }
            places = inner;
        }
        places
    }

    /// An operand whose element `i`, in row-major order, is `source(i)` rounded to its dtype.
    pub fn holding(self, name: &'static str, source: impl Fn(usize) -> f64) -> Operand {
        let places = self.places();
        let end = places.last().map_or(self.offset, |last| last + 1);
        let mut stored = vec![0.0; end + self.tail];
        for (index, &place) in places.iter().enumerate() {
            stored[place] = round(self.dtype, source(index));
        }
        let values = places.iter().map(|&place| Real::exact(stored[place])).collect();
        Operand { name, layout: self, len: stored.len(), places, values, expected: None }
    }

    /// An operand that the kernel must overwrite with `expected`.
    pub fn output(self, name: &'static str, expected: impl IntoIterator<Item = Real>) -> Operand {
        let unwritten =
            if self.dtype == DType::U32 { f64::from(0xdead_beef_u32) } else { f64::NAN };
        self.holding(name, |_| unwritten).becoming(expected)
    }

    /// An operand that the kernel must overwrite with `result`, or add it to.
    pub fn target(self, name: &'static str, accumulate: bool, result: Vec<Real>) -> Operand {
        if !accumulate {
            return self.output(name, result);
        }
        let before = self.holding(name, |index| (index % 23) as f64 / 7.0 - 1.5);
        let totals: Vec<_> =
            before.values.iter().zip(result).map(|(&a, b)| super::sum([a, b])).collect();
        before.becoming(totals)
    }
}

pub(crate) struct Operand {
    name: &'static str,
    pub layout: Layout,
    /// The elements in its buffer.
    len: usize,
    places: Vec<usize>,
    /// What it holds before the kernel runs, in row-major order.
    pub values: Vec<Real>,
    /// What it must hold afterwards, if the kernel writes it.
    expected: Option<Vec<Real>>,
}

impl Operand {
    /// Makes it an operand that the kernel must update to `expected`.
    pub fn becoming(self, expected: impl IntoIterator<Item = Real>) -> Self {
        let expected: Vec<_> = expected.into_iter().collect();
        assert_eq!(expected.len(), self.values.len(), "the reference for {self} has another size");
        let bounded = |x: &Real| x.error.is_finite() || !x.value.is_finite();
        assert!(expected.iter().all(bounded), "the reference for {self} has no tolerance");
        Self { expected: Some(expected), ..self }
    }

    /// Its values along the last dimension, at `index` of the others taken together.
    pub fn row(&self, index: usize) -> &[Real] {
        let width = self.layout.shape.last().copied().unwrap_or(1);
        &self.values[index * width..][..width]
    }

    /// Its buffer before the kernel runs.
    pub(super) fn bytes(&self) -> Vec<u8> {
        let (dtype, size) = (self.layout.dtype, self.layout.dtype.size());
        let around = if self.expected.is_some() { GUARD } else { f64::NAN };
        let mut bytes = vec![0; size];
        encode(dtype, around, &mut bytes);
        bytes = bytes.repeat(self.len);
        for (&place, x) in self.places.iter().zip(&self.values) {
            encode(dtype, x.value, &mut bytes[place * size..][..size]);
        }
        bytes
    }

    /// Says what is first wrong with its buffer, which held `before` and now holds `after`.
    pub(super) fn judge(&self, before: &[u8], after: &[u8]) -> Result<(), String> {
        let (dtype, size) = (self.layout.dtype, self.layout.dtype.size());
        let Some(expected) = &self.expected else {
            return self
                .same(before, after)
                .map_err(|change| format!("an input changed: {change}"));
        };
        let mut allowed = before.to_vec();
        for (index, (&place, &expected)) in self.places.iter().zip(expected).enumerate() {
            let element = &after[place * size..][..size];
            let found = decode(dtype, element);
            if !accepts(dtype, expected, found) {
                let (element, Real { value, error }) = (self.element(index), expected);
                return Err(format!("{element} is {found:?}, not {value:?} ± {error:.1e}"));
            }
            allowed[place * size..][..size].copy_from_slice(element);
        }
        self.same(&allowed, after).map_err(|change| format!("a guard was overwritten: {change}"))
    }

    /// Says where two states of its buffer first differ.
    pub(super) fn same(&self, first: &[u8], second: &[u8]) -> Result<(), String> {
        if first == second {
            return Ok(());
        }
        let (dtype, size) = (self.layout.dtype, self.layout.dtype.size());
        let place = first.iter().zip(second).take_while(|(a, b)| a == b).count() / size;
        let [was, is] = [first, second].map(|bytes| decode(dtype, &bytes[place * size..][..size]));
        let element = match self.places.iter().position(|&candidate| candidate == place) {
            Some(index) => self.element(index),
            None => format!("element {place} of the buffer of {}, outside the view,", self.name),
        };
        Err(format!("{element} was {was:?} and then {is:?}"))
    }

    fn element(&self, mut index: usize) -> String {
        let mut indices = self.layout.shape.clone();
        for size in indices.iter_mut().rev() {
            (*size, index) = (index % *size, index / *size);
        }
        format!("{}{indices:?}", self.name)
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Layout { dtype, offset, shape, strides, .. } = &self.layout;
        write!(f, "{}: {dtype} {shape:?}, strides {strides:?}, offset {offset}", self.name)
    }
}

fn accepts(dtype: DType, Real { value, error }: Real, found: f64) -> bool {
    if error == Real::ANY.error {
        true
    } else if value.is_finite() {
        (round(dtype, value - error)..=round(dtype, value + error)).contains(&found)
    } else {
        found == value || (found.is_nan() && value.is_nan())
    }
}

fn round(dtype: DType, value: f64) -> f64 {
    match dtype {
        DType::BF16 => bf16::from_f32(value as f32).to_f32().into(),
        DType::U32 => (value as u32).into(),
        DType::F32 => (value as f32).into(),
    }
}

fn encode(dtype: DType, value: f64, bytes: &mut [u8]) {
    match dtype {
        DType::BF16 => bytes.copy_from_slice(&bf16::from_f32(value as f32).to_ne_bytes()),
        DType::U32 => bytes.copy_from_slice(&(value as u32).to_ne_bytes()),
        DType::F32 => bytes.copy_from_slice(&(value as f32).to_ne_bytes()),
    }
}

fn decode(dtype: DType, bytes: &[u8]) -> f64 {
    match dtype {
        DType::BF16 => bytemuck::pod_read_unaligned::<bf16>(bytes).to_f32().into(),
        DType::U32 => bytemuck::pod_read_unaligned::<u32>(bytes).into(),
        DType::F32 => bytemuck::pod_read_unaligned::<f32>(bytes).into(),
    }
}
