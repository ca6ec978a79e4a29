//! An output whose tasks each own many scattered runs of it.

use std::marker::PhantomData;

pub(super) struct Canvas<'a> {
    start: *mut f32,
    len: usize,
    borrowed: PhantomData<&'a mut [f32]>,
}

// SAFETY: the only way to its elements is `run`, whose callers keep threads apart.
unsafe impl Sync for Canvas<'_> {}

impl<'a> Canvas<'a> {
    pub fn new(values: &'a mut [f32]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrowed: PhantomData }
    }

    /// # Safety
    /// No other run that overlaps this one may be alive.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "the caller keeps runs apart")]
    pub unsafe fn run(&self, start: usize, len: usize) -> &mut [f32] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the run is within the borrowed values, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}
