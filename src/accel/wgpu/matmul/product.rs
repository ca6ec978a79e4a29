//! The operands of a product, and the parts of it that one dispatch can take.

use std::ops::Range;

use crate::Result;
use crate::accel::wgpu::Wgpu;
use crate::accel::wgpu::kernel::Kernel;
use crate::accel::wgpu::operand::Operand;
use crate::accel::wgpu::source::Form;

/// Keeps a thread well within the 65,535 iterations after which a software driver ends its loops.
const MOST_DEPTH: usize = 8192;
/// The multiplications of one dispatch. They fill a large GPU, and a small one ends them well
/// before a watchdog of 2 s resets it.
const MOST_WORK: u64 = 1 << 34;
/// No tile has more rows or columns.
const WIDEST_TILE: usize = 128;

/// Ranges of the batch, the rows, the columns and the depth.
pub(in crate::accel::wgpu) type Window = [Range<usize>; 4];

#[derive(Clone)]
pub(in crate::accel::wgpu) struct Product {
    /// `[batch, rows, depth]`.
    pub a: Operand,
    /// `[batch, columns, depth]`, so that kernels read both operands alike.
    pub b: Operand,
    /// `[batch, rows, columns]`.
    pub out: Operand,
    pub accumulate: bool,
}

pub(in crate::accel::wgpu) fn transposed(matrices: &Operand) -> Operand {
    let mut swapped = matrices.clone();
    swapped.shape.swap(1, 2);
    swapped.strides.swap(1, 2);
    swapped
}

impl Product {
    /// `b` is `[batch, depth, columns]`.
    pub fn new(a: Operand, b: &Operand, out: Operand, accumulate: bool) -> Self {
        Self { a, b: transposed(b), out, accumulate }
    }

    /// The batch, the rows, the columns and the depth.
    pub fn shape(&self) -> [usize; 4] {
        [self.out.shape[0], self.out.shape[1], self.out.shape[2], self.a.shape[2]]
    }

    /// The count of multiplications.
    pub fn work(&self) -> usize {
        self.shape().into_iter().fold(1, usize::saturating_mul)
    }

    /// The same sums, with rows as columns.
    pub fn transposed(self) -> Self {
        Self { a: self.b, b: self.a, out: transposed(&self.out), ..self }
    }

    /// Gives `kernel` the sizes, and the operands in `forms`.
    pub fn bind<'a>(&'a self, kernel: Kernel<'a>, forms: [Form; 3]) -> Kernel<'a> {
        let [batch, rows, columns, depth] = self.shape();
        (kernel.bind("a", &self.a, forms[0], false).with_strides())
            .bind("b", &self.b, forms[1], false)
            .with_strides()
            .bind("out", &self.out, forms[2], true)
            .with_strides()
            .uint("batch", batch)
            .uint("rows", rows)
            .uint("columns", columns)
            .uint("depth", depth)
            .uint("accumulate", self.accumulate.into())
    }

    /// Products to dispatch in order, which together are this one.
    pub fn parts(&self, gpu: &Wgpu) -> Result<Vec<Self>> {
        let mut windows = Vec::new();
        gpu.each_window(
            self.shape(),
            |window| self.operands(window),
            |window, _| {
                cut_to_size(window.clone(), &mut windows);
                Ok(())
            },
        )?;
        let part = |window: &Window| {
            let [a, b, out] = self.operands(window);
            Self { a, b, out, accumulate: self.accumulate || window[3].start > 0 }
        };
        Ok(windows.iter().map(part).collect())
    }

    fn operands(&self, window: &Window) -> [Operand; 3] {
        [(&self.a, [0, 1, 3]), (&self.b, [0, 2, 3]), (&self.out, [0, 1, 2])]
            .map(|(operand, dims)| operand.part(&dims.map(|dim| window[dim].clone())))
    }
}

/// Halves `window` until each part is within [`MOST_DEPTH`] and [`MOST_WORK`]. It cuts a matrix only
/// at multiples of [`WIDEST_TILE`].
pub(in crate::accel::wgpu) fn cut_to_size(window: Window, parts: &mut Vec<Window>) {
    let [batch, rows, columns, depth] = window.each_ref().map(Range::len);
    // A thin product costs as much as its padded tiles.
    let padded = [batch, rows.max(16), columns.max(16), depth].map(|size| size as u64);
    let (dim, unit) = if depth > MOST_DEPTH {
        (3, WIDEST_TILE)
    } else if padded.into_iter().fold(1, u64::saturating_mul) <= MOST_WORK {
        return parts.push(window);
    } else if batch > 1 {
        (0, 1)
    } else {
        (if rows > columns { 1 } else { 2 }, WIDEST_TILE)
    };
    let Range { start, end } = window[dim];
    let middle = start + ((end - start) / 2).next_multiple_of(unit);
    for half in [start..middle, middle..end] {
        let mut part = window.clone();
        part[dim] = half;
        cut_to_size(part, parts);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_products_are_cut_into_bounded_dispatches() {
        let work = |part: &Window| part.iter().map(|range| range.len() as u64).product::<u64>();
        for shape in [[1, 8191, 50_257, 4096], [3, 4096, 4096, 20_000], [1, 1, 1 << 26, 9000]] {
            let (whole, mut parts) = (shape.map(|size| 0..size), Vec::new());
            cut_to_size(whole.clone(), &mut parts);
            assert!(parts.iter().all(|part| work(part) <= MOST_WORK), "{shape:?}");
            assert!(parts.iter().all(|part| part[3].len() <= MOST_DEPTH), "{shape:?}");
            assert_eq!(parts.iter().map(work).sum::<u64>(), work(&whole), "{shape:?}");
        }
    }
}
