//! Borrowed matrices, whose bounds are checked once so that the inner loops need not.

use std::marker::PhantomData;
use std::ops::Range;

/// A matrix to read, with any strides.
#[derive(Clone, Copy)]
pub(in crate::accel::cpu) struct Matrix<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    strides: [usize; 2],
}

impl<'a> Matrix<'a> {
    pub fn new(values: &'a [f32], shape: [usize; 2], strides: [usize; 2]) -> Self {
        let empty = shape.contains(&0);
        assert!(empty || (shape[0] - 1) * strides[0] + (shape[1] - 1) * strides[1] < values.len());
        Self { values, shape, strides }
    }

    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    pub fn strides(&self) -> [usize; 2] {
        self.strides
    }

    /// The values from the first element on.
    pub fn values(&self) -> &'a [f32] {
        self.values
    }

    pub fn transposed(self) -> Self {
        let ([rows, columns], [row_stride, column_stride]) = (self.shape, self.strides);
        Self { values: self.values, shape: [columns, rows], strides: [column_stride, row_stride] }
    }

    pub fn rows(self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.shape[0]);
        let values = self.values.get(rows.start * self.strides[0]..).unwrap_or_default();
        Self { values, shape: [rows.len(), self.shape[1]], ..self }
    }

    pub fn columns(self, columns: Range<usize>) -> Self {
        self.transposed().rows(columns).transposed()
    }

    pub fn has_contiguous_rows(&self) -> bool {
        self.strides[1] == 1 || self.shape[1] == 1
    }

    /// One row of a matrix that [has contiguous rows](Self::has_contiguous_rows).
    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [f32] {
        &self.values[row * self.strides[0]..][..self.shape[1]]
    }

    #[inline(always)]
    pub fn at(&self, row: usize, column: usize) -> f32 {
        self.values[row * self.strides[0] + column * self.strides[1]]
    }
}

/// A matrix to write, with contiguous rows. Blocks of it can go to different threads.
pub(in crate::accel::cpu) struct MatrixMut<'a, T = f32> {
    start: *mut T,
    shape: [usize; 2],
    pitch: usize,
    borrowed: PhantomData<&'a mut [T]>,
}

// SAFETY: it is the only way to its elements, as a `&mut [T]` is.
unsafe impl<T: Send> Send for MatrixMut<'_, T> {}

impl<'a, T> MatrixMut<'a, T> {
    /// `pitch` is the step from one row to the next.
    pub fn new(values: &'a mut [T], shape: [usize; 2], pitch: usize) -> Self {
        assert!(shape[1] <= pitch);
        assert!(shape.contains(&0) || (shape[0] - 1) * pitch + shape[1] <= values.len());
        Self { start: values.as_mut_ptr(), shape, pitch, borrowed: PhantomData }
    }

    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    pub fn pitch(&self) -> usize {
        self.pitch
    }

    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.start
    }

    /// The caller hands out no element twice at once.
    fn alias(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.shape[0]);
        assert!(columns.start <= columns.end && columns.end <= self.shape[1]);
        let start = self.start.wrapping_add(rows.start * self.pitch + columns.start);
        Self { start, shape: [rows.len(), columns.len()], ..*self }
    }

    pub fn block(&mut self, rows: Range<usize>, columns: Range<usize>) -> MatrixMut<'_, T> {
        self.alias(rows, columns)
    }

    pub fn rows(&mut self, rows: Range<usize>) -> MatrixMut<'_, T> {
        self.alias(rows, 0..self.shape[1])
    }

    /// Cuts it into a block for each of the ascending `rows` and `columns`, row by row, each with
    /// the place of its first element.
    pub fn into_grid(
        self,
        rows: &[Range<usize>],
        columns: &[Range<usize>],
    ) -> impl Iterator<Item = ([usize; 2], Self)> {
        for ranges in [rows, columns] {
            assert!(ranges.windows(2).all(|pair| pair[0].end <= pair[1].start));
        }
        let places =
            rows.iter().flat_map(move |rows| columns.iter().map(move |columns| (rows, columns)));
        places.map(move |(rows, columns)| {
            ([rows.start, columns.start], self.alias(rows.clone(), columns.clone()))
        })
    }

    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.shape[0]);
        // SAFETY: the row is within this matrix, which is borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.pitch), self.shape[1]) }
    }
}

/// `0..len` in ranges of at most `size`.
pub(in crate::accel::cpu) fn pieces(
    len: usize,
    size: usize,
) -> impl DoubleEndedIterator<Item = Range<usize>> + ExactSizeIterator + Clone {
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}
