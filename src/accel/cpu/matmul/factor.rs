//! A product's operands and result, in whatever form they are stored.

use std::ops::Range;

use pulp::Arch;

use super::matrix::{Matrix, MatrixMut};
use super::prefetch::Upcoming;
use crate::accel::cpu::floats::{Floats, FloatsMut, narrow};
use crate::accel::cpu::math::simd;
use crate::accel::{Quantization, RUN_LEN};

/// No staged line is cut finer.
pub(super) const SHORT_RUN: usize = 256;

/// Rows of blocks. Element `row·columns + column` is in row `row`.
#[derive(Clone, Copy)]
pub(in crate::accel::cpu) struct BlockRows<'a> {
    pub bytes: &'a [u8],
    pub format: Quantization,
    pub columns: usize,
}

impl BlockRows<'_> {
    /// The first byte of the block that holds element `index`.
    fn block_start(&self, index: usize) -> usize {
        let row_bytes = self.format.row_words(self.columns) * size_of::<u32>();
        let block = index % self.columns / self.format.block_len();
        index / self.columns * row_bytes + block * self.format.block_bytes()
    }

    /// Fills `out` from element `first` on, within one row.
    pub fn read(&self, arch: Arch, first: usize, out: &mut [f32]) {
        let (format, column) = (self.format, first % self.columns.max(1));
        let head_len = (column.next_multiple_of(RUN_LEN) - column).min(out.len());
        let (head, rest) = out.split_at_mut(head_len);
        let (whole, tail) = rest.split_at_mut(rest.len() / RUN_LEN * RUN_LEN);
        let row = || &self.bytes[self.block_start(first - column)..];
        for (start, part) in [(column, head), (column + head_len + whole.len(), tail)] {
            if !part.is_empty() {
                let mut run = [0.0; RUN_LEN];
                format.dequantize_from(row(), start / RUN_LEN, &mut run);
                part.copy_from_slice(&run[start % RUN_LEN..][..part.len()]);
            }
        }
        if !whole.is_empty() {
            let (row, first_run) = (row(), (column + head_len) / RUN_LEN);
            simd!(arch, format.dequantize_from(row, first_run, whole));
        }
    }
}

#[derive(Clone, Copy)]
enum Elements<'a> {
    Floats(Floats<'a>),
    Blocks(BlockRows<'a>),
}

/// A matrix to multiply: f32 or bf16 with any strides, or blocks.
#[derive(Clone, Copy)]
pub(in crate::accel::cpu) struct Factor<'a> {
    elements: Elements<'a>,
    first: usize,
    shape: [usize; 2],
    strides: [usize; 2],
}

impl<'a> From<Matrix<'a>> for Factor<'a> {
    fn from(matrix: Matrix<'a>) -> Self {
        Self::new(Floats::F32(matrix.values()), 0, matrix.shape(), matrix.strides())
    }
}

impl<'a> Factor<'a> {
    /// It starts at `values[first]`.
    pub fn new(values: Floats<'a>, first: usize, shape: [usize; 2], strides: [usize; 2]) -> Self {
        Self { elements: Elements::Floats(values), first, shape, strides }
    }

    pub fn of_blocks(blocks: BlockRows<'a>, rows: usize) -> Self {
        let (shape, strides) = ([rows, blocks.columns], [blocks.columns, 1]);
        Self { elements: Elements::Blocks(blocks), first: 0, shape, strides }
    }

    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    pub fn transposed(self) -> Self {
        let ([rows, columns], [row_stride, column_stride]) = (self.shape, self.strides);
        Self { shape: [columns, rows], strides: [column_stride, row_stride], ..self }
    }

    pub fn rows(self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.shape[0]);
        let first = self.first + rows.start * self.strides[0];
        Self { first, shape: [rows.len(), self.shape[1]], ..self }
    }

    pub fn columns(self, columns: Range<usize>) -> Self {
        self.transposed().rows(columns).transposed()
    }

    /// Whether its rows are read faster than its columns. Blocks can be read only the fast way.
    pub fn is_row_major(&self) -> bool {
        self.strides[1] == 1 || self.strides[0] != 1
    }

    pub fn is_bf16(&self) -> bool {
        matches!(self.elements, Elements::Floats(Floats::Bf16(_)))
    }

    pub fn as_f32(&self) -> Option<Matrix<'a>> {
        let Elements::Floats(Floats::F32(values)) = self.elements else { return None };
        Some(Matrix::new(values.get(self.first..).unwrap_or_default(), self.shape, self.strides))
    }

    /// Each pair of neighbours in a row as one word, if the bf16 values lie so in memory.
    pub fn as_pairs(&self) -> Option<Matrix<'a>> {
        let Elements::Floats(Floats::Bf16(bits)) = self.elements else { return None };
        let ([rows, columns], [pitch, step]) = (self.shape, self.strides);
        if step != 1 || pitch % 2 != 0 || columns % 2 != 0 {
            return None;
        }
        let bits = bits.get(self.first..)?;
        let words = bytemuck::try_cast_slice(&bits[..bits.len() / 2 * 2]).ok()?;
        Some(Matrix::new(words, [rows, columns / 2], [pitch / 2, 1]))
    }

    /// Fills `out` with the start of a row.
    pub fn read_row(&self, arch: Arch, row: usize, out: &mut [f32]) {
        let (first, step) = (self.first + row * self.strides[0], self.strides[1]);
        match self.elements {
            Elements::Blocks(blocks) => blocks.read(arch, first, out),
            Elements::Floats(values) if step == 1 => {
                let values = values.slice(first..first + out.len());
                FloatsMut::F32(out).assign(arch, values);
            }
            Elements::Floats(values) => {
                for (column, out) in out.iter_mut().enumerate() {
                    *out = values.at(first + column * step);
                }
            }
        }
    }

    /// A row, if it lies in memory as a run of floats.
    #[inline(always)]
    pub fn stored_row(&self, row: usize) -> Option<Floats<'a>> {
        let (Elements::Floats(values), 1) = (self.elements, self.strides[1]) else { return None };
        let first = self.first + row * self.strides[0];
        Some(values.slice(first..first + self.shape[1]))
    }

    /// Fills `out` with a row, rounded to bf16.
    pub fn read_rounded_row(&self, arch: Arch, row: usize, out: &mut [u16]) {
        if let Some(values) = self.stored_row(row) {
            return FloatsMut::Bf16(out).assign(arch, values);
        }
        let mut room = [0.0; SHORT_RUN];
        for (index, out) in out.chunks_mut(SHORT_RUN).enumerate() {
            let values = &mut room[..out.len()];
            self.columns(index * SHORT_RUN..self.shape[1]).read_row(arch, row, values);
            narrow(arch, values, out);
        }
    }

    /// Where its rows lie, if they are runs in memory.
    pub(super) fn rows_in_memory(&self) -> Upcoming {
        let (first, len, [pitch, step]) = (self.first, self.shape[1], self.strides);
        match self.elements {
            _ if step != 1 => Upcoming::NOTHING,
            Elements::Floats(Floats::F32(values)) => {
                Upcoming::new(values.as_ptr().wrapping_add(first), pitch, len)
            }
            Elements::Floats(Floats::Bf16(values)) => {
                Upcoming::new(values.as_ptr().wrapping_add(first), pitch, len)
            }
            Elements::Blocks(blocks) => {
                let start = blocks.bytes.as_ptr().wrapping_add(blocks.block_start(first));
                let bytes = len.div_ceil(blocks.format.block_len()) * blocks.format.block_bytes();
                Upcoming::new(start, blocks.block_start(blocks.columns), bytes)
            }
        }
    }
}

/// A matrix to write, in f32 or bf16. Blocks of it can go to different threads.
pub(in crate::accel::cpu) enum Product<'a> {
    F32(MatrixMut<'a>),
    Bf16(MatrixMut<'a, u16>),
}

impl<'a> Product<'a> {
    pub fn new(values: FloatsMut<'a>, shape: [usize; 2]) -> Self {
        match values {
            FloatsMut::F32(values) => Self::F32(MatrixMut::new(values, shape, shape[1])),
            FloatsMut::Bf16(bits) => Self::Bf16(MatrixMut::new(bits, shape, shape[1])),
        }
    }

    pub fn shape(&self) -> [usize; 2] {
        match self {
            Self::F32(matrix) => matrix.shape(),
            Self::Bf16(matrix) => matrix.shape(),
        }
    }

    pub fn block(&mut self, rows: Range<usize>, columns: Range<usize>) -> Product<'_> {
        match self {
            Self::F32(matrix) => Product::F32(matrix.block(rows, columns)),
            Self::Bf16(matrix) => Product::Bf16(matrix.block(rows, columns)),
        }
    }

    pub fn row(&mut self, row: usize) -> FloatsMut<'_> {
        match self {
            Self::F32(matrix) => FloatsMut::F32(matrix.row(row)),
            Self::Bf16(matrix) => FloatsMut::Bf16(matrix.row(row)),
        }
    }

    /// As [`MatrixMut::into_grid`].
    pub fn into_grid(
        self,
        rows: &[Range<usize>],
        columns: &[Range<usize>],
    ) -> Vec<([usize; 2], Self)> {
        match self {
            Self::F32(matrix) => {
                matrix.into_grid(rows, columns).map(|(at, block)| (at, Self::F32(block))).collect()
            }
            Self::Bf16(matrix) => {
                matrix.into_grid(rows, columns).map(|(at, block)| (at, Self::Bf16(block))).collect()
            }
        }
    }
}
