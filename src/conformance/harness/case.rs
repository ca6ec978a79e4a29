//! Turns a list of random bytes into shapes, layouts and values.
//!
//! A smaller byte always makes a simpler choice, so shrinking the list shrinks the case.

use std::cell::Cell;

use super::{Layout, Suite};
use crate::DType;

pub(crate) struct Case<'a> {
    pub(super) suite: &'a Suite<'a>,
    choices: Vec<u8>,
    choices_made: Cell<usize>,
    noise: Cell<u64>,
    /// The dtype of every float view, if that is not a choice.
    pub(super) dtype: Option<DType>,
}

impl<'a> Case<'a> {
    pub(super) fn new(suite: &'a Suite<'a>, seed: u64, choices: Vec<u8>) -> Self {
        let noise = Cell::new(seed << 8 | u64::from(choices[0]));
        Self { suite, choices, choices_made: Cell::new(1), noise, dtype: None }
    }

    /// A choice from `0..count`, where `count` is at most 256.
    pub fn below(&self, count: usize) -> usize {
        let index = self.choices_made.replace(self.choices_made.get() + 1);
        usize::from(self.choices[index % self.choices.len()]) * count / 256
    }

    pub fn one_in(&self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub fn pick<T: Copy>(&self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    pub fn size(&self, most: usize) -> usize {
        1 + self.below(most)
    }

    /// A shape of rank 0 to 6, which is sometimes empty.
    pub fn any_shape(&self) -> Vec<usize> {
        let rank = self.below(7);
        let most = [0, 256, 40, 9, 5, 4, 3][rank];
        let mut shape: Vec<_> = (0..rank).map(|_| self.size(most)).collect();
        if rank > 0 && self.one_in(6) {
            shape[self.below(rank)] = 0;
        }
        shape
    }

    /// A source of values from `low` up to `high`. It uses up no choices.
    pub fn uniform(&self, low: f64, high: f64) -> impl Fn(usize) -> f64 {
        move |_| {
            // The high bits of a linear congruential generator, with Knuth's constants.
            let state = self.noise.get().wrapping_mul(6_364_136_223_846_793_005);
            self.noise.set(state.wrapping_add(1_442_695_040_888_963_407));
            low + (high - low) * f64::from((self.noise.get() >> 32) as u32) / 2f64.powi(32)
        }
    }

    /// A source of values from `options`.
    pub fn among(&self, options: &[f64]) -> impl Fn(usize) -> f64 {
        let place = self.uniform(0.0, options.len() as f64);
        move |index| options[place(index) as usize]
    }

    /// A source of ids. Most are among the `count` from `first` on; the rest are just outside
    /// them, or the ignored target.
    pub fn ids(&self, first: u32, count: usize) -> impl Fn(usize) -> f64 {
        let (low, end) = (f64::from(first), f64::from(first) + count as f64);
        let (inside, share) = (self.uniform(low, end), self.uniform(0.0, 1.0));
        move |index| match (share(index) * 16.0) as u8 {
            0 => f64::from(crate::IGNORED_TARGET),
            1 => (low - 1.0).max(0.0),
            2 => end,
            3 => (end - 1.0).max(0.0),
            _ => inside(index).floor(),
        }
    }

    /// The first id of a rank's share. The last option has no exact f32.
    pub fn first_id(&self) -> u32 {
        self.pick(&[0, 0, 1, 1000, (1 << 24) + 1])
    }

    /// A float view with these strides, somewhere in its buffer.
    pub fn with_strides(&self, shape: &[usize], strides: &[usize]) -> Layout {
        let dtype = self.pick(&[DType::F32, DType::F32, DType::F32, DType::BF16, DType::BF16]);
        let dtype = self.dtype.unwrap_or(dtype);
        // With no margins a view is its whole buffer, which may then be empty or end in mid-word.
        let (offset, tail) =
            self.pick(&[(64, 64), (1, 8), (2, 9), (3, 8), (4, 8), (7, 9), (0, 9), (0, 0)]);
        Layout { dtype, offset, tail, shape: shape.to_vec(), strides: strides.to_vec() }
    }

    /// A contiguous float view.
    pub fn dense(&self, shape: &[usize]) -> Layout {
        let mut strides = vec![0; shape.len()];
        let mut step = 1;
        for (stride, &size) in strides.iter_mut().zip(shape).rev() {
            // A dimension of size 1 is contiguous whatever its stride.
            *stride = if size == 1 { self.pick(&[step, step, 0, 7]) } else { step };
            step *= size.max(1);
        }
        self.with_strides(shape, &strides)
    }

    /// A float view that may be transposed and have gaps. Its elements are distinct.
    pub fn strided(&self, shape: &[usize]) -> Layout {
        if self.below(4) == 0 {
            return self.dense(shape);
        }
        let mut dims: Vec<_> = (0..shape.len()).rev().collect();
        let mut strides = vec![0; shape.len()];
        let mut step = self.pick(&[1, 1, 1, 2, 3]);
        while !dims.is_empty() {
            let dim = dims.remove(self.below(dims.len()));
            strides[dim] = step;
            step = step * shape[dim].max(1) + self.pick(&[0, 0, 1, 4]);
        }
        self.with_strides(shape, &strides)
    }

    /// Like [`strided`](Self::strided), but it may also repeat elements.
    pub fn broadcast(&self, shape: &[usize]) -> Layout {
        let mut layout = self.strided(shape);
        if self.one_in(3) {
            layout.strides.iter_mut().filter(|_| self.one_in(2)).for_each(|stride| *stride = 0);
        }
        layout
    }
}
