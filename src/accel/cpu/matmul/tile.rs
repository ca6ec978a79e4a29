//! The innermost product: a tile of the result, held in registers.

use std::hint::black_box;
use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};

#[cfg(target_arch = "x86_64")]
use super::instruction::Bf16Dot;
use super::instruction::{EmulatedBf16Dot, Fma, Vectors};
use super::matrix::{Matrix, MatrixMut, pieces};
use super::prefetch::{Upcoming, prefetch};
use crate::accel::cpu::floats::{from_bf16, to_bf16};
use crate::accel::cpu::math::{LANES, add_to};

/// With 4 vectors a row this fills 24 of 32 registers, and with 2 it fills 12 of 16.
pub(in crate::accel::cpu) const TILE_ROWS: usize = 6;

#[derive(Clone, Copy)]
enum Instruction {
    Fma,
    #[cfg(target_arch = "x86_64")]
    Bf16Dot(Bf16Dot),
    EmulatedBf16Dot,
}

/// Where a product goes.
pub(super) struct Destination<'a> {
    pub sums: MatrixMut<'a>,
    /// Whether the present `sums` are added to the product.
    pub adds_sums: bool,
    /// If present, it takes the result, and `sums` are not written.
    pub rounded: Option<Rounded<'a>>,
}

pub(super) struct Rounded<'a> {
    pub c: MatrixMut<'a, u16>,
    /// Whether its present values are added before the rounding.
    pub accumulates: bool,
}

impl<'a> Destination<'a> {
    pub fn new(sums: MatrixMut<'a>, adds_sums: bool) -> Self {
        Self { sums, adds_sums, rounded: None }
    }

    pub fn columns(&mut self, columns: Range<usize>) -> Destination<'_> {
        let rows = 0..self.sums.shape()[0];
        let rounded = self.rounded.as_mut().map(|rounded| Rounded {
            c: rounded.c.block(rows.clone(), columns.clone()),
            accumulates: rounded.accumulates,
        });
        Destination { sums: self.sums.block(rows, columns), adds_sums: self.adds_sums, rounded }
    }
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
        self.multiply_across(
            (a, Upcoming::NOTHING),
            b,
            [pitch, 0],
            Destination::new(c, accumulate),
        );
    }

    /// The same for one narrow tile or any count of full ones, whose `b` are `step` apart.
    pub(super) fn multiply_across(
        &self,
        (a, next): (Matrix, Upcoming),
        b: &[f32],
        [pitch, step]: [usize; 2],
        Destination { sums: mut c, adds_sums: accumulate, mut rounded }: Destination,
    ) {
        let ([rows, depth], [_, all_columns]) = (a.shape(), c.shape());
        let columns = all_columns.min(self.width);
        let (vectors, tiles) = (columns.div_ceil(self.lanes), all_columns / columns);
        assert!(c.shape()[0] == rows && tiles * columns == all_columns);
        assert!(rounded.as_ref().is_none_or(|rounded| rounded.c.shape() == c.shape()));
        assert!(
            depth == 0
                || (tiles - 1) * step + (depth - 1) * pitch + vectors * self.lanes <= b.len()
        );
        for tile_rows in pieces(rows, TILE_ROWS) {
            let operands = Operands {
                a: a.rows(tile_rows.clone()).values().as_ptr(),
                a_strides: a.strides(),
                b: b.as_ptr(),
                b_pitch: pitch,
                b_step: step,
                c: c.rows(tile_rows.clone()).as_mut_ptr(),
                c_pitch: c.pitch(),
                depth,
                columns,
                tiles,
                accumulate,
                rounded: rounded.as_mut().map(|Rounded { c, accumulates }| RoundedRows {
                    start: c.rows(tile_rows.clone()).as_mut_ptr(),
                    pitch: c.pitch(),
                    accumulates: *accumulates,
                }),
                next,
            };
            macro_rules! by_shape {
                ($($rows:literal)+) => {
                    match (tile_rows.len(), vectors) {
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
    rounded: Option<RoundedRows>,
    next: Upcoming,
}

#[derive(Clone, Copy)]
struct RoundedRows {
    start: *mut u16,
    pitch: usize,
    accumulates: bool,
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
        let Operands { a, a_strides, tiles, next, .. } = *self.0;
        // If it knew their pitch, the compiler would reach each row from the one before, in a chain
        // of additions as long as the step's multiplications.
        let rows = black_box(std::array::from_fn(|row| a.wrapping_add(row * a_strides[0])));
        // The next rows are asked for a little with each tile, and late, or `b` would evict them.
        let lines_per_tile = if next.lines() <= tiles { 1 } else { next.lines().div_ceil(tiles) };
        for tile in 0..tiles {
            let lines_left = (tiles - 1 - tile) * lines_per_tile;
            for line in lines_left..next.lines().min(lines_left + lines_per_tile) {
                (0..ROWS).for_each(|row| next.prefetch_line(row, line));
            }
            self.multiply(simd, rows, tile);
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
    fn multiply<S: Vectors>(&self, simd: S, a_rows: [*const f32; ROWS], tile: usize) {
        let Operands { a_strides, b_pitch, c_pitch, depth, columns, accumulate, .. } = *self.0;
        let (mut b, c) =
            (self.0.b.wrapping_add(tile * self.0.b_step), self.0.c.wrapping_add(tile * columns));
        let lanes = S::LANES;
        let rounded = self.0.rounded.map(|rounded| RoundedRows {
            start: rounded.start.wrapping_add(tile * columns),
            ..rounded
        });
        for row in 0..ROWS {
            for column in (0..VECTORS * lanes).step_by(16) {
                if accumulate || rounded.is_none() {
                    prefetch(c.wrapping_add(row * c_pitch + column));
                }
                if let Some(RoundedRows { start, pitch, .. }) = rounded {
                    prefetch(start.wrapping_add(row * pitch + column));
                }
            }
        }

        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        for step in 0..depth {
            // SAFETY: `a_rows` are a matrix of `ROWS` × `depth`, and `b` has `depth` rows of `VECTORS`.
            unsafe {
                let right = b.cast::<[S::Vector; VECTORS]>().read_unaligned();
                for row in 0..ROWS {
                    let left = simd.splat(*a_rows[row].add(step * a_strides[1]));
                    for vector in 0..VECTORS {
                        let sum = &mut sums[row][vector];
                        *sum = simd.mul_add(left, right[vector], *sum);
                    }
                }
            }
            b = b.wrapping_add(b_pitch);
        }

        if let Some(RoundedRows { start, pitch, accumulates }) = rounded {
            let spilled = sums;
            for (row, sums) in spilled.iter().enumerate() {
                // SAFETY: `c` and `start` are matrices of `ROWS` × `columns`, borrowed mutably.
                let (earlier, out) = unsafe {
                    let earlier = std::slice::from_raw_parts(c.add(row * c_pitch), columns);
                    (earlier, std::slice::from_raw_parts_mut(start.add(row * pitch), columns))
                };
                let (sums, earlier) = (bytemuck::cast_slice(sums), accumulate.then_some(earlier));
                round_row(sums, earlier, out, accumulates);
            }
            return;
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

/// Rounds the sum of `sums`, the `earlier` ones and perhaps `out` itself to `out`.
#[inline(always)]
fn round_row(sums: &[f32], earlier: Option<&[f32]>, out: &mut [u16], accumulates: bool) {
    // On local arrays of one length, the compiler sees that nothing overlaps, and makes vectors.
    #[inline(always)]
    fn rounded<const N: usize>(
        mut sums: [f32; N],
        earlier: Option<[f32; N]>,
        old: Option<[u16; N]>,
    ) -> [u16; N] {
        if let Some(earlier) = earlier {
            add_to(&mut sums, &earlier);
        }
        if let Some(old) = old {
            sums.iter_mut().zip(old).for_each(|(sum, bits)| *sum += from_bf16(bits));
        }
        let mut bits = [0; N];
        bits.iter_mut().zip(sums).for_each(|(bits, sum)| *bits = to_bf16(sum));
        bits
    }
    let (vectors, rest) = out.as_chunks_mut::<LANES>();
    for (index, out) in vectors.iter_mut().enumerate() {
        let earlier = earlier.map(|earlier| earlier.as_chunks().0[index]);
        *out = rounded(sums.as_chunks().0[index], earlier, accumulates.then_some(*out));
    }
    for (column, out) in (vectors.len() * LANES..).zip(rest) {
        [*out] = rounded(
            [sums[column]],
            earlier.map(|earlier| [earlier[column]]),
            accumulates.then_some([*out]),
        );
    }
}
