//! Asks for memory before it is used. The processor does not foresee the start of each short row.

pub(super) const CACHE_LINE: usize = 64;

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(in crate::accel::cpu) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing and cannot fault, and every x86-64 processor has SSE.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Where some rows lie in memory. They are only ever asked for, so they need not be valid.
#[derive(Clone, Copy)]
pub(super) struct Upcoming {
    start: *const u8,
    /// In bytes.
    pitch: usize,
    /// The cache lines that a row may touch.
    lines: usize,
}

impl Upcoming {
    pub const NOTHING: Self = Self { start: std::ptr::null(), pitch: 0, lines: 0 };

    /// Rows of `len` elements from `start` on, which are `pitch` elements apart.
    pub fn new<T>(start: *const T, pitch: usize, len: usize) -> Self {
        let (pitch, bytes) = (pitch * size_of::<T>(), len * size_of::<T>());
        let is_aligned = (start.addr() | pitch).is_multiple_of(CACHE_LINE);
        let lines = bytes.div_ceil(CACHE_LINE) + usize::from(!is_aligned);
        Self { start: start.cast(), pitch, lines }
    }

    pub fn lines(self) -> usize {
        self.lines
    }

    /// Without its first `rows`.
    pub fn after(self, rows: usize) -> Self {
        Self { start: self.start.wrapping_add(rows * self.pitch), ..self }
    }

    #[inline(always)]
    pub fn prefetch_line(self, row: usize, line: usize) {
        prefetch(self.start.wrapping_add(row * self.pitch + line * CACHE_LINE));
    }

    #[inline(always)]
    pub fn prefetch_row(self, row: usize) {
        (0..self.lines).for_each(|line| self.prefetch_line(row, line));
    }
}
