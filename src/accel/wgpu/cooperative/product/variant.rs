//! What a cooperative product is compiled with.

use std::fmt;

use super::tile::CooperativeTile;
use crate::accel::wgpu::matmul::product::Product;
use crate::accel::wgpu::matmul::tiles::Reads;
use crate::accel::{DType, Quantization};

/// How a product's `b` is read, where it holds the words of a quantised weight.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::accel::wgpu) struct Decoding {
    pub has_nibbles: bool,
    /// Whether the weight's rows are the result's columns.
    pub transposed: bool,
}

impl Decoding {
    /// `None` for the formats that have no trial against the plain kernel, and so go in slabs.
    pub fn of(format: Quantization, transposed: bool) -> Option<Self> {
        let each = [false, true].map(|has_nibbles| Self { has_nibbles, transposed });
        each.into_iter().find(|decoding| decoding.format() == format)
    }

    pub fn format(self) -> Quantization {
        if self.has_nibbles { Quantization::Q4_0 } else { Quantization::Q8_0 }
    }

    fn reads(self) -> Reads {
        if self.transposed { Reads::AlongDepth } else { Reads::AcrossLines }
    }
}

/// A driver compiles each variant on its own, so one may be wrong where the others are right.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::accel::wgpu::cooperative) struct Variant {
    pub tile: CooperativeTile,
    /// Of `a` and `b`.
    pub dtypes: [DType; 2],
    pub reads: [Reads; 2],
    pub decoding: Option<Decoding>,
    pub out_dtype: DType,
    /// Whether the result moves as vectors.
    pub is_aligned: bool,
}

impl Variant {
    /// The one that `tile` runs for `product`.
    pub fn of(tile: CooperativeTile, product: &Product, decoding: Option<Decoding>) -> Self {
        let Product { a, b, out, .. } = product;
        Self {
            tile,
            dtypes: [a.dtype, b.dtype],
            reads: [Reads::of(a), decoding.map_or_else(|| Reads::of(b), Decoding::reads)],
            decoding,
            out_dtype: out.dtype,
            is_aligned: out.is_vectorizable(),
        }
    }

    /// A layer's forward, its input's gradient and its weight's.
    pub fn of_layer(tile: CooperativeTile) -> [Self; 3] {
        let dtype = tile.matrices.factor.dtype();
        let dense = |reads, out_dtype| Self {
            tile,
            dtypes: [dtype; 2],
            reads,
            decoding: None,
            out_dtype,
            is_aligned: true,
        };
        [
            dense([Reads::AlongDepth; 2], dtype),
            dense([Reads::AlongDepth, Reads::AcrossLines], dtype),
            dense([Reads::AcrossLines; 2], DType::F32),
        ]
    }

    /// A layer's products, and one of odd sizes, as with an odd vocabulary.
    pub fn common(tile: CooperativeTile) -> [Self; 4] {
        let [forward, input_gradient, weight_gradient] = Self::of_layer(tile);
        let unaligned = Self { reads: [Reads::Scalars; 2], is_aligned: false, ..forward };
        [forward, input_gradient, weight_gradient, unaligned]
    }

    /// The same, with a quantised weight for `b`.
    pub fn with_blocks(self, decoding: Decoding) -> Self {
        Self {
            dtypes: [self.dtypes[0], DType::U32],
            reads: [self.reads[0], decoding.reads()],
            decoding: Some(decoding),
            ..self
        }
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tile, dtypes: [a, b], out_dtype, .. } = *self;
        let b = self.decoding.map_or(b.to_string(), |decoding| decoding.format().to_string());
        let [a_reads, b_reads] = self.reads.map(|reads| match reads {
            Reads::Scalars => "unaligned",
            Reads::AlongDepth => "depth-contiguous",
            Reads::AcrossLines => "line-contiguous",
        });
        let alignment = if self.is_aligned { "aligned" } else { "unaligned" };
        write!(f, "{tile} of {a_reads} {a} by {b_reads} {b} into {alignment} {out_dtype}")
    }
}
