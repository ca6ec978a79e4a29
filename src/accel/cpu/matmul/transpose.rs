//! Packs a right operand that is stored column by column, as a linear layer's weight is in the
//! forward pass, with AVX-512 and in one pass.

use std::arch::x86_64::{
    __m512i, _mm512_and_si512, _mm512_loadu_si512, _mm512_set1_epi32, _mm512_setzero_si512,
    _mm512_shuffle_i32x4, _mm512_slli_epi32, _mm512_storeu_si512, _mm512_unpackhi_epi32,
    _mm512_unpackhi_epi64, _mm512_unpacklo_epi32, _mm512_unpacklo_epi64,
};

use super::factor::Factor;
use super::matrix::Matrix;
use super::prefetch::prefetch;
use super::tile::Tiles;

/// The words in a vector, and the side of the squares that are transposed.
const SIDE: usize = 16;
/// The columns of a panel.
const WIDTH: usize = 4 * SIDE;

/// Fills `panels` from the rows of `by_column`. False, with nothing done, if the processor or the
/// factor does not suit.
pub(super) fn pack_columns(tiles: &Tiles, by_column: Factor, panels: &mut [f32]) -> bool {
    let Some(words) = tiles.in_place(by_column).or_else(|| by_column.as_pairs()) else {
        return false;
    };
    let suits = tiles.width == WIDTH
        && words.strides()[1] == 1
        && words.shape().iter().all(|size| size.is_multiple_of(SIDE))
        && is_x86_feature_detected!("avx512f");
    if suits {
        let widens = by_column.is_bf16() && !tiles.multiplies_pairs();
        // SAFETY: AVX-512 is present.
        unsafe { if widens { pack::<2>(words, panels) } else { pack::<1>(words, panels) } }
    }
    suits
}

/// Each word gives `ROWS` rows of a panel: itself, or its two bf16 values as f32.
#[target_feature(enable = "avx512f")]
fn pack<const ROWS: usize>(columns: Matrix, panels: &mut [f32]) {
    let ([count, words], [pitch, step]) = (columns.shape(), columns.strides());
    let panel_len = words * ROWS * WIDTH;
    assert!(step == 1 && count.div_ceil(WIDTH) * panel_len <= panels.len());
    let (from, to) = (columns.values().as_ptr(), panels.as_mut_ptr());
    for column in (0..count / SIDE).map(|square| square * SIDE) {
        for word in (0..words / SIDE).map(|square| square * SIDE) {
            let mut square = [_mm512_setzero_si512(); SIDE];
            for (index, vector) in square.iter_mut().enumerate() {
                let start = from.wrapping_add((column + index) * pitch + word);
                prefetch(start.wrapping_add(SIDE * pitch));
                // SAFETY: the square lies within `columns`, which is a checked matrix.
                *vector = unsafe { _mm512_loadu_si512(start.cast()) };
            }
            let corner = column / WIDTH * panel_len + word * ROWS * WIDTH + column % WIDTH;
            // SAFETY: the square's rows lie within its panel, and all panels fit, as asserted.
            let store = |row: usize, vector| unsafe {
                _mm512_storeu_si512(to.add(corner + row * WIDTH).cast(), vector);
            };
            for (index, vector) in transposed(square).into_iter().enumerate() {
                if ROWS == 1 {
                    store(index, vector);
                } else {
                    store(2 * index, _mm512_slli_epi32::<16>(vector));
                    store(2 * index + 1, _mm512_and_si512(vector, _mm512_set1_epi32(!0xffff)));
                }
            }
        }
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn transposed(mut square: [__m512i; SIDE]) -> [__m512i; SIDE] {
    // First each 4 × 4 block of words within itself.
    for rows in square.as_chunks_mut::<4>().0 {
        let [a, b, c, d] = *rows;
        let (ab_low, cd_low) = (_mm512_unpacklo_epi32(a, b), _mm512_unpacklo_epi32(c, d));
        let (ab_high, cd_high) = (_mm512_unpackhi_epi32(a, b), _mm512_unpackhi_epi32(c, d));
        *rows = [
            _mm512_unpacklo_epi64(ab_low, cd_low),
            _mm512_unpackhi_epi64(ab_low, cd_low),
            _mm512_unpacklo_epi64(ab_high, cd_high),
            _mm512_unpackhi_epi64(ab_high, cd_high),
        ];
    }
    // Then the blocks among each other. These take the even and the odd blocks of two vectors.
    let even = |a, b| _mm512_shuffle_i32x4::<0x88>(a, b);
    let odd = |a, b| _mm512_shuffle_i32x4::<0xdd>(a, b);
    for row in 0..4 {
        let [a, b, c, d] = [square[row], square[row + 4], square[row + 8], square[row + 12]];
        let (ab_even, cd_even, ab_odd, cd_odd) = (even(a, b), even(c, d), odd(a, b), odd(c, d));
        square[row] = even(ab_even, cd_even);
        square[row + 4] = even(ab_odd, cd_odd);
        square[row + 8] = odd(ab_even, cd_even);
        square[row + 12] = odd(ab_odd, cd_odd);
    }
    square
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use pulp::Arch;

    use super::*;
    use crate::accel::cpu::floats::{Floats, from_bf16};

    #[test]
    fn each_value_lands_in_its_panel() {
        let (arch, [columns, depth, pitch]) = (Arch::new(), [80, 64, 70]);
        if Tiles::new(arch).width != WIDTH {
            let notice = "SKIPPED packing with AVX-512: this processor lacks it\n";
            return std::io::stderr().write_all(notice.as_bytes()).unwrap();
        }
        let bits: Vec<u16> = (0..columns * pitch).map(|index| 0x2000 + index as u16).collect();
        let floats: Vec<f32> = bits.iter().copied().map(from_bf16).collect();
        let pairs: &[f32] = bytemuck::cast_slice(&bits);
        for (tiles, stored, words) in [
            (Tiles::new(arch), Floats::F32(&floats), &floats[..]),
            (Tiles::new(arch), Floats::Bf16(&bits), &floats[..]),
            (Tiles::of_emulated_bf16_dot(arch), Floats::Bf16(&bits), pairs),
        ] {
            let (mut panels, steps) = (vec![0.0; 2 * WIDTH * depth], tiles.steps(depth));
            let by_column = Factor::new(stored, 0, [columns, depth], [pitch, 1]);
            assert!(pack_columns(&tiles, by_column, &mut panels));
            for (column, step) in (0..columns * steps).map(|index| (index / steps, index % steps)) {
                let packed = panels[(column / WIDTH * steps + step) * WIDTH + column % WIDTH];
                assert_eq!(packed, words[column * tiles.steps(pitch) + step]);
            }
        }
    }
}
