//! The scratch that a GPU's kernels take from its pool, worked out from shapes alone, for plans.
//!
//! Each figure is an upper bound, but for tables and partial sums of a few MiB at most.

use super::cost::{filter_len, size};
use super::{Attention, AttentionGradients, AttentionOptions, DType, View};

/// The most values in a slab of a widened weight: 64 MiB of f32. A product with so many still fills
/// a large GPU.
pub(crate) const SLAB_VALUES: usize = 1 << 24;
/// The most values in the patches or the results of one chunk of a convolution.
pub(crate) const CUDA_PATCH_VALUES: usize = 1 << 25;
/// It keeps the windows over one element, which a thread of WGPU's `fold` loops over, within its root.
pub(crate) const WGPU_PATCH_VALUES: usize = 1 << 24;
/// The tokens over which one thread sums the gradient of a causal convolution's weight.
pub(crate) const CONV_PIECE: usize = 64;
/// What NVIDIA recommends from Hopper on. Older cards take an eighth of it.
pub(crate) const CUBLAS_WORKSPACE_BYTES: usize = 32 << 20;

const F32_BYTES: usize = size_of::<f32>();

/// The GPUs whose kernels take different scratch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum GpuKind {
    Cuda,
    /// With fused attention turned off.
    CudaUnfused,
    /// A card before capability 8.0, whose products widen bf16.
    CudaWithoutBf16,
    Wgpu,
}

/// The bytes of f32 copies of those `views` that are bf16.
fn widened<B>(views: &[View<B>]) -> usize {
    let narrow = views.iter().filter(|view| view.dtype == DType::BF16);
    F32_BYTES * narrow.map(View::numel).sum::<usize>()
}

impl GpuKind {
    pub const ALL: [Self; 4] = [Self::Cuda, Self::CudaUnfused, Self::CudaWithoutBf16, Self::Wgpu];

    pub fn is_cuda(self) -> bool {
        self != Self::Wgpu
    }

    /// cuBLAS takes factors of one dtype, and gives f32 for f32 ones. WGPU reads any.
    fn widens_factors(self, dtypes: [DType; 2]) -> bool {
        match self {
            Self::Cuda | Self::CudaUnfused => dtypes != [DType::BF16; 2],
            Self::CudaWithoutBf16 => true,
            Self::Wgpu => false,
        }
    }

    pub(super) fn matmul<B>(self, a: View<B>, b: View<B>, out: View<B>) -> usize {
        if !self.widens_factors([a.dtype, b.dtype]) {
            return 0;
        }
        // One large factor goes in slabs, and `b` by preference.
        let slab = F32_BYTES * SLAB_VALUES;
        let factors = match (widened(&[a]), widened(&[b])) {
            (a, b) if b > slab => a + slab,
            (a, b) => a.min(slab) + b,
        };
        factors + widened(&[out])
    }

    pub(super) fn quantized_matmul<B>(self, a: View<B>, out: View<B>) -> usize {
        let (depth, lines) = (size(a, 1), size(out, 1));
        let slab = (depth * lines).min(SLAB_VALUES);
        if self.widens_factors([a.dtype; 2]) && a.dtype == DType::BF16 {
            return (a.dtype.size() + F32_BYTES) * slab + widened(&[a, out]);
        }
        // The slabs of a very deep weight are added in f32.
        let fewest_lines = lines.min(SLAB_VALUES.isqrt() / 4);
        let sums = if depth * fewest_lines > SLAB_VALUES { size(out, 0) * fewest_lines } else { 0 };
        a.dtype.size() * slab + F32_BYTES * sums
    }

    pub(super) fn attention<B>(
        self,
        operands: &Attention<B>,
        options: &AttentionOptions,
        gradients: Option<&AttentionGradients<B>>,
    ) -> usize {
        #[cfg(feature = "cuda")]
        if self.is_cuda() {
            return super::cuda::attention_scratch(self, operands, options, gradients);
        }
        #[cfg(not(feature = "cuda"))]
        let _ = options;
        // WGPU builds each result up in f32.
        let Some(&AttentionGradients { query, key, value, .. }) = gradients else {
            return widened(&[operands.output]);
        };
        2 * F32_BYTES * operands.log_sum_exp.numel() + widened(&[query]).max(widened(&[key, value]))
    }

    /// Any pass of a convolution whose result is shaped like `out`. It builds `sums` up in f32.
    pub(super) fn convolution<B>(
        self,
        [x, weight, out]: [View<B>; 3],
        sums: Option<View<B>>,
    ) -> usize {
        let (groups, taps) = (size(x, 1) / size(weight, 1).max(1), filter_len(weight));
        let is_depthwise = size(weight, 1) == 1 && size(out, 1) == groups;
        if is_depthwise {
            return F32_BYTES * size(x, 0) * weight.numel();
        }
        let most = if self.is_cuda() { CUDA_PATCH_VALUES } else { WGPU_PATCH_VALUES };
        let patches = out.numel() / size(out, 1).max(1) * groups * taps;
        F32_BYTES * (patches.min(most) + out.numel().min(most)) + widened(sums.as_slice())
    }

    /// CUDA sorts the ids, and keeps two rows of sums for each 32 rows.
    pub(super) fn scatter_add_rows<B>(self, rows: View<B>, ids: View<B>) -> usize {
        if self.is_cuda() { 16 * ids.numel() + 2 * F32_BYTES * rows.numel() / 32 } else { 0 }
    }
}
