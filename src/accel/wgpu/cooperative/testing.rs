//! What the conformance tests need to reach every variant, and to spoil one.

use super::Policy;
use super::attention::call::Call;
use super::attention::variant::Variant;
use super::offer::{Factor, Matrices};
use super::product::tile::CooperativeTile;
use super::product::trial::Trial as ProductTrial;
use super::product::variant::{Decoding, Variant as ProductVariant};
use crate::Result;
use crate::accel::gpu::attention_trial::Trial;
use crate::accel::wgpu::Wgpu;
use crate::accel::wgpu::kernel::Kernel;
use crate::accel::wgpu::source::Shader;

/// NVIDIA's and Apple's, and AMD's largest. A workgroup has four subgroups.
const SUBGROUP_SIZES: [usize; 2] = [32, 64];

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

    /// The WGSL of the cooperative kernels, for every adapter's matrices and subgroups.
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
        let common = ProductVariant::common(tile);
        let quantized = [false, true].map(|transposed| {
            common[0].with_blocks(Decoding { has_nibbles: transposed, transposed })
        });
        for variant in common.into_iter().chain(quantized) {
            let product = ProductTrial::small(self, variant)?.product;
            for subgroup_size in SUBGROUP_SIZES {
                sources.extend(tile.sources(self, &product, variant.decoding, subgroup_size)?);
            }
        }
        // The kernels that find exponents are the same for all subgroups.
        sources.sort();
        sources.dedup();
        Ok(sources)
    }

    fn attention_sources(&self, matrices: Matrices) -> Result<Sources> {
        let mut sources = Vec::new();
        for width in Variant::WIDTHS {
            let trial = Trial::causal([1, 1, 1, width], 1);
            let arrays = trial.arrays(self)?;
            let (operands, options, gradients) = arrays.views();
            let variant = Variant { matrices, width, soft_cap: true, dropout: true };
            let call = Call::new(self, variant, &operands, options)?;
            for threads in SUBGROUP_SIZES.map(Variant::threads_for) {
                if variant.is_shared_evenly(threads) {
                    sources.extend(call.sources(&gradients, threads)?);
                }
            }
        }
        Ok(sources)
    }
}
