//! The mask of dropout, which every back end computes alike.

/// Says which elements of a `[samples, rows, columns]` array dropout keeps.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DropoutMask {
    /// Differs from call to call.
    pub key: [u32; 2],
    /// An element is kept if its random bits are at least this.
    pub threshold: u32,
    /// The factor on a kept element. A dropped one is 0, even if it was infinite or NaN.
    pub scale: f32,
    /// The place of sample 0 in the whole batch.
    pub first_sample: u32,
    /// The global place, within its sample, of row 0's first element.
    pub first_column: u32,
    /// The global step from one row to the next.
    pub row_pitch: u32,
}

/// The finaliser of MurmurHash3.
#[inline(always)]
fn mix(mut bits: u32) -> u32 {
    bits = (bits ^ (bits >> 16)).wrapping_mul(0x85eb_ca6b);
    bits = (bits ^ (bits >> 13)).wrapping_mul(0xc2b2_ae35);
    bits ^ (bits >> 16)
}

impl DropoutMask {
    /// Whether the element is kept. This is the definition that kernels follow.
    #[inline(always)]
    pub fn keeps(&self, sample: u32, row: u32, column: u32) -> bool {
        let of_sample = mix(self.key[0] ^ mix(self.first_sample.wrapping_add(sample)));
        let place =
            row.wrapping_mul(self.row_pitch).wrapping_add(self.first_column).wrapping_add(column);
        mix(of_sample ^ mix(place.wrapping_add(self.key[1]))) >= self.threshold
    }
}
