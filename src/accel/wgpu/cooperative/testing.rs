//! What the conformance tests need to reach every variant, and to spoil one.

use super::Policy;
use super::attention::call::Call;
use super::attention::variant::Variant;
use super::offer::{Factor, Matrices};
use super::product::tile::{CooperativeTile, Decoding};
use super::product::trial::exact_product;
use crate::Result;
use crate::accel::DType;
use crate::accel::gpu::attention_trial::Trial;
use crate::accel::wgpu::Wgpu;
use crate::accel::wgpu::kernel::Kernel;
use crate::accel::wgpu::matmul::product::Product;
use crate::accel::wgpu::source::Shader;

/// Each with its kernel's name.
type Sources = Vec<(&'static str, String)>;

impl Wgpu {
    /// As with `GRADMESH_COOPERATIVE_MATRICES=always`. `None` if the adapter has none.
    #[doc(hidden)]
    pub fn always_cooperative(mut self) -> Option<Self> {
        self.cooperative.policy = Policy::Always;
        (!self.cooperative.features().is_empty()).then_some(self)
    }

    /// Plants a fault: the cooperative kernels get `to` in the place of `from`.
    #[doc(hidden)]
    #[must_use]
    pub fn with_cooperative_source_edited(mut self, from: &'static str, to: &'static str) -> Self {
        self.cooperative.edit = Some([from, to]);
        self
    }

    /// Starts a dispatch, with any fault that is planted.
    pub(super) fn cooperative_kernel(&self, mut shader: Shader, name: &'static str) -> Kernel<'_> {
        if let Some([from, to]) = self.cooperative.edit {
            shader.text = shader.text.replace(from, to).leak();
        }
        self.kernel(shader, name, 4)
    }

    /// The WGSL of the cooperative kernels, for every adapter's matrices.
    #[doc(hidden)]
    pub fn cooperative_sources(&self) -> Result<Sources> {
        let mut sources = Vec::new();
        for matrices in Matrices::ALL {
            for tile in CooperativeTile::all_of(matrices) {
                sources.extend(self.product_sources(tile)?);
            }
            if matrices.factor == Factor::F16 {
                sources.extend(self.attention_sources(matrices)?);
            }
        }
        Ok(sources)
    }

    fn product_sources(&self, tile: CooperativeTile) -> Result<Sources> {
        let mut sources = Vec::new();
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
        Ok(sources)
    }

    fn attention_sources(&self, matrices: Matrices) -> Result<Sources> {
        let mut sources = Vec::new();
        for width in Variant::WIDTHS {
            let trial = Trial::causal([1, 1, 1, width], 1);
            let arrays = trial.arrays(self)?;
            let (operands, options, gradients) = arrays.views();
            let variant = Variant { matrices, width, soft_cap: true, dropout: true };
            sources.extend(Call::new(self, variant, &operands, options)?.sources(&gradients)?);
        }
        Ok(sources)
    }
}
