//! The innermost product: a tile of the result, held in registers.

use pulp::{Arch, Simd, WithSimd};

#[cfg(target_arch = "x86_64")]
use super::instruction::Bf16Dot;
use super::instruction::{EmulatedBf16Dot, Fma, Vectors};
use super::matrix::{Matrix, MatrixMut, pieces};

/// With 4 vectors a row this fills 24 of 32 registers, and with 2 it fills 12 of 16.
pub(in crate::accel::cpu) const TILE_ROWS: usize = 6;

#[derive(Clone, Copy)]
enum Instruction {
    Fma,
    #[cfg(target_arch = "x86_64")]
    Bf16Dot(Bf16Dot),
    EmulatedBf16Dot,
}

/// The tile shape of one instruction set.
#[derive(Clone, Copy)]
pub(in crate::accel::cpu) struct Tiles {
    pub arch: Arch,
    /// The values in one vector.
    pub lanes: usize,
    /// The columns of a full tile.
    pub width: usize,
    instruction: Instruction,
}

impl Tiles {
    pub fn new(arch: Arch) -> Self {
        struct Shape;
        impl WithSimd for Shape {
            type Output = (usize, usize);
            fn with_simd<S: Simd>(self, _: S) -> (usize, usize) {
                (S::F32_LANES, if S::REGISTER_COUNT >= 32 { 4 } else { 2 })
            }
        }
        let (lanes, vectors) = arch.dispatch(Shape);
        Self { arch, lanes, width: lanes * vectors, instruction: Instruction::Fma }
    }

    /// Tiles of `vdpbf16ps`, if the processor has it, and whether it is faster than f32 there.
    pub fn of_bf16_dot(arch: Arch) -> Option<(Self, bool)> {
        #[cfg(target_arch = "x86_64")]
        if let Some(dot) = Bf16Dot::detect() {
            let instruction = Instruction::Bf16Dot(dot);
            return Some((Self { instruction, ..Self::of_emulated_bf16_dot(arch) }, dot.is_fast()));
        }
        let _ = arch;
        None
    }

    pub fn of_emulated_bf16_dot(arch: Arch) -> Self {
        let lanes = EmulatedBf16Dot::LANES;
        Self { arch, lanes, width: 4 * lanes, instruction: Instruction::EmulatedBf16Dot }
    }

    pub fn is_emulated(&self) -> bool {
        matches!(self.instruction, Instruction::EmulatedBf16Dot)
    }

    /// Whether a word is two bf16 values, and not an f32.
    pub(super) fn multiplies_pairs(&self) -> bool {
        !matches!(self.instruction, Instruction::Fma)
    }

    pub(super) fn values_in_a_word(&self) -> usize {
        if self.multiplies_pairs() { 2 } else { 1 }
    }

    /// The words that hold `depth` values.
    pub(super) fn steps(&self, depth: usize) -> usize {
        if self.multiplies_pairs() { depth.div_ceil(2) } else { depth }
    }

    /// `c = a·b` or `c += a·b` for factors of words, where `c` is at most [`width`](Self::width) columns wide.
    ///
    /// Row `i` of `b` starts at `b[i·pitch]`, and is readable up to a whole number of vectors.
    pub fn multiply(&self, a: Matrix, b: &[f32], pitch: usize, c: MatrixMut, accumulate: bool) {
        assert!(c.shape()[1] <= self.width);
        self.multiply_across(a, b, [pitch, 0], c, accumulate);
    }

    /// The same for one narrow tile or any count of full ones, whose `b` are `step` apart.
    pub(super) fn multiply_across(
        &self,
        a: Matrix,
        b: &[f32],
        [pitch, step]: [usize; 2],
        mut c: MatrixMut,
        accumulate: bool,
    ) {
        let ([rows, depth], [_, all_columns]) = (a.shape(), c.shape());
        let columns = all_columns.min(self.width);
        let (vectors, tiles) = (columns.div_ceil(self.lanes), all_columns / columns);
        assert!(c.shape()[0] == rows && tiles * columns == all_columns);
        assert!(
            depth == 0
                || (tiles - 1) * step + (depth - 1) * pitch + vectors * self.lanes <= b.len()
        );
        for own in pieces(rows, TILE_ROWS) {
            let operands = Operands {
                a: a.rows(own.clone()).values().as_ptr(),
                a_strides: a.strides(),
                b: b.as_ptr(),
                b_pitch: pitch,
                b_step: step,
                c: c.rows(own.clone()).as_mut_ptr(),
                c_pitch: c.pitch(),
                depth,
                columns,
                tiles,
                accumulate,
            };
            macro_rules! by_shape {
                ($($rows:literal)+) => {
                    match (own.len(), vectors) {
                        $(
                            ($rows, 1) => self.run(Tile::<$rows, 1>(&operands)),
                            ($rows, 2) => self.run(Tile::<$rows, 2>(&operands)),
                            ($rows, 3) => self.run(Tile::<$rows, 3>(&operands)),
                            ($rows, 4) => self.run(Tile::<$rows, 4>(&operands)),
                        )+
                        _ => unreachable!("a tile has at most 6 rows of 4 vectors"),
                    }
                };
            }
            by_shape!(1 2 3 4 5 6);
        }
    }

    fn run<const ROWS: usize, const VECTORS: usize>(&self, tile: Tile<ROWS, VECTORS>) {
        match self.instruction {
            Instruction::Fma => self.arch.dispatch(tile),
            #[cfg(target_arch = "x86_64")]
            Instruction::Bf16Dot(dot) => dot.enabled(
                #[inline(always)]
                move || tile.multiply_all(dot),
            ),
            Instruction::EmulatedBf16Dot => tile.multiply_all(EmulatedBf16Dot),
        }
    }
}

/// Addresses that [`Tiles::multiply`] has checked against their matrices.
#[derive(Clone, Copy)]
struct Operands {
    a: *const f32,
    a_strides: [usize; 2],
    b: *const f32,
    b_pitch: usize,
    b_step: usize,
    c: *mut f32,
    c_pitch: usize,
    depth: usize,
    columns: usize,
    tiles: usize,
    accumulate: bool,
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(in crate::accel::cpu) fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing and cannot fault, and every x86-64 processor has SSE.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

struct Tile<'a, const ROWS: usize, const VECTORS: usize>(&'a Operands);

impl<const ROWS: usize, const VECTORS: usize> WithSimd for Tile<'_, ROWS, VECTORS> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        self.multiply_all(Fma(simd));
    }
}

impl<const ROWS: usize, const VECTORS: usize> Tile<'_, ROWS, VECTORS> {
    #[inline(always)]
    fn multiply_all<S: Vectors>(self, simd: S) {
        for tile in 0..self.0.tiles {
            self.multiply(simd, tile);
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
    fn multiply<S: Vectors>(&self, simd: S, tile: usize) {
        let Operands { mut a, a_strides, b_pitch, c_pitch, depth, columns, accumulate, .. } =
            *self.0;
        let (mut b, c) =
            (self.0.b.wrapping_add(tile * self.0.b_step), self.0.c.wrapping_add(tile * columns));
        let lanes = S::LANES;
        for row in 0..ROWS {
            for column in (0..VECTORS * lanes).step_by(16) {
                prefetch(c.wrapping_add(row * c_pitch + column));
            }
        }

        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        for _ in 0..depth {
            // SAFETY: `a` is in a matrix of `ROWS` × `depth`, and `b` has `depth` rows of `VECTORS`.
            unsafe {
                let right = b.cast::<[S::Vector; VECTORS]>().read_unaligned();
                for row in 0..ROWS {
                    let left = simd.splat(*a.add(row * a_strides[0]));
                    for vector in 0..VECTORS {
                        let sum = &mut sums[row][vector];
                        *sum = simd.mul_add(left, right[vector], *sum);
                    }
                }
            }
            a = a.wrapping_add(a_strides[1]);
            b = b.wrapping_add(b_pitch);
        }

        if columns < VECTORS * lanes {
            let spilled = sums;
            for (row, sums) in spilled.iter().enumerate() {
                // SAFETY: `c` is a matrix of `ROWS` × `columns` that is borrowed mutably.
                let out = unsafe { std::slice::from_raw_parts_mut(c.add(row * c_pitch), columns) };
                for (out, &sum) in out.iter_mut().zip(bytemuck::cast_slice::<_, f32>(sums)) {
                    *out = if accumulate { *out + sum } else { sum };
                }
            }
            return;
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                // SAFETY: as above, and each row is `VECTORS` whole vectors.
                unsafe {
                    let out = c.add(row * c_pitch + vector * lanes).cast::<S::Vector>();
                    let sum = sums[row][vector];
                    let sum = if accumulate { simd.add(out.read_unaligned(), sum) } else { sum };
                    out.write_unaligned(sum);
                }
            }
        }
    }
}
