//! What the conformance tests need to reach every variant, and to spoil one.

use super::Policy;
use super::offer::{Factor, Matrices};
use super::tile::{CooperativeTile, Decoding};
use super::trial::exact_product;
use crate::Result;
use crate::accel::DType;
use crate::accel::wgpu::Wgpu;
use crate::accel::wgpu::matmul::product::Product;

impl Wgpu {
    /// As with `GRADMESH_COOPERATIVE_MATRICES=always`. `None` if the adapter has none.
    #[doc(hidden)]
    pub fn always_cooperative(mut self) -> Option<Self> {
        self.cooperative.policy = Policy::Always;
        (!self.cooperative.features().is_empty()).then_some(self)
    }

    /// Plants a fault: the cooperative kernels for f16 get `to` in the place of `from`.
    #[doc(hidden)]
    #[must_use]
    pub fn with_cooperative_source_edited(mut self, from: &str, to: &str) -> Self {
        for tile in &mut self.cooperative.offered[Factor::F16 as usize] {
            assert!(tile.shader.text.contains(from), "the source has no {from:?}");
            tile.shader.text = tile.shader.text.replace(from, to).leak();
        }
        self
    }

    /// The name and WGSL of each cooperative kernel, for every adapter's matrices.
    #[doc(hidden)]
    pub fn cooperative_sources(&self) -> Result<Vec<(&'static str, String)>> {
        let mut sources = Vec::new();
        for tile in Matrices::ALL.into_iter().flat_map(CooperativeTile::all_of) {
            let product = |side, order| exact_product(self, tile.matrices.factor, [side; 3], order);
            for (side, order) in [(4, [true, false]), (4, [false, true]), (3, [true, true])] {
                sources.extend(tile.sources(self, &product(side, order)?, None)?);
            }
            let words = self.scratch(DType::U32, &[1, 1])?;
            let quantized = Product { b: words, ..product(4, [true, true])? };
            for transposed in [false, true] {
                let decoding = Decoding { has_nibbles: transposed, transposed };
                sources.extend(tile.sources(self, &quantized, Some(decoding))?);
            }
        }
        Ok(sources)
    }
}
