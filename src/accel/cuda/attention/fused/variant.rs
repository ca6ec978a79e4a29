//! The constants that the fused kernels are compiled with.

use std::fmt;

use crate::accel::cuda::compiler::Source;

macro_rules! shader {
    ($file:literal) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/shaders/cuda/fused_attention/", $file))
    };
}

pub(super) const THREADS: usize = 128;
const WARPS: usize = THREADS / 32;

/// The options that would cost registers and time if they were chosen at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::accel::cuda) struct Variant {
    pub width: usize,
    pub soft_cap: bool,
    pub dropout: bool,
}

/// One of the three kernels that walk the scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::accel::cuda) enum Pass {
    Forward,
    QueryGradient,
    KeyGradients,
}

impl Pass {
    pub const ALL: [Self; 3] = [Self::Forward, Self::QueryGradient, Self::KeyGradients];

    pub fn kernel_name(self) -> &'static str {
        match self {
            Self::Forward => "fused_attention_forward",
            Self::QueryGradient => "fused_attention_query_gradient",
            Self::KeyGradients => "fused_attention_key_gradients",
        }
    }
}

/// The constants of `tiles.cuh`.
struct Tiling {
    warp_rows: usize,
    columns: usize,
    rows_in_registers: bool,
}

impl Variant {
    pub const WIDTHS: [usize; 6] = [32, 64, 80, 96, 128, 256];

    /// The largest tiles that fit 255 registers, and the 99 KiB of shared memory that every card
    /// has. With 32 rows a warp, each load from shared memory feeds twice as many products.
    fn tiling(self, pass: Pass) -> Tiling {
        let is_plain = !self.soft_cap && !self.dropout;
        let (warp_rows, columns, rows_in_registers) = match (pass, self.width) {
            (Pass::Forward, ..=64) if is_plain => (32, 64, false),
            (Pass::Forward, ..=96) => (32, 32, false),
            (Pass::Forward, ..=128) if is_plain => (32, 32, false),
            (Pass::Forward, ..=128) => (16, 32, true),
            (Pass::Forward, _) => (16, 32, false),
            (Pass::QueryGradient, ..=64) => (32, 32, is_plain),
            (Pass::QueryGradient, ..=128) => (16, 32, true),
            (Pass::KeyGradients, ..=64) if is_plain => (32, 32, false),
            (Pass::KeyGradients, ..=64) => (16, 32, true),
            (Pass::KeyGradients, ..=128) => (16, 32, false),
            (Pass::QueryGradient | Pass::KeyGradients, _) => (16, 16, false),
        };
        Tiling { warp_rows, columns, rows_in_registers }
    }

    /// The queries or keys that one block takes.
    pub fn block_rows(self, pass: Pass) -> usize {
        WARPS * self.tiling(pass).warp_rows
    }

    /// For the resident rows, and two pairs of streamed tiles. Each row has 16 spare bytes.
    pub fn shared_bytes(self, pass: Pass) -> u32 {
        let resident_operands = if pass == Pass::Forward { 1 } else { 2 };
        let rows = resident_operands * self.block_rows(pass) + 4 * self.tiling(pass).columns;
        (rows * (2 * self.width + 16)) as u32
    }

    pub fn source(self, pass: Pass) -> Source {
        let text = match pass {
            Pass::Forward => shader!("forward.cu"),
            Pass::QueryGradient => shader!("query_gradient.cu"),
            Pass::KeyGradients => shader!("key_gradients.cu"),
        };
        let headers = [shader!("instructions.cuh"), shader!("tiles.cuh"), shader!("problem.cuh")];
        let Tiling { warp_rows, columns, rows_in_registers } = self.tiling(pass);
        let defines = vec![
            format!("WIDTH={}", self.width),
            format!("WARP_ROWS={warp_rows}"),
            format!("COLUMNS={columns}"),
            format!("ROWS_IN_REGISTERS={}", u8::from(rows_in_registers)),
            format!("SOFT_CAP={}", u8::from(self.soft_cap)),
            format!("DROPOUT={}", u8::from(self.dropout)),
        ];
        Source { defines, ..Source::new(pass.kernel_name(), &headers, text) }
    }

    #[cfg(test)]
    pub fn all() -> impl Iterator<Item = Self> {
        let options = [(false, false), (true, false), (false, true), (true, true)];
        Self::WIDTHS.into_iter().flat_map(move |width| {
            options.map(|(soft_cap, dropout)| Self { width, soft_cap, dropout })
        })
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let options = match (self.soft_cap, self.dropout) {
            (false, false) => "",
            (true, false) => " with a soft cap",
            (false, true) => " with dropout",
            (true, true) => " with a soft cap and dropout",
        };
        write!(f, "heads of {}{options}", self.width)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_variant_fits_the_shared_memory_of_consumer_cards() {
        for variant in Variant::all() {
            assert!(Pass::ALL.iter().all(|&pass| variant.shared_bytes(pass) <= 99 << 10));
        }
    }
}
