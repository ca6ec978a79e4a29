//! One file for each family of kernels: its f64 reference, and its checks.

use crate::harness::{Outcome, Suite};

mod attention;
mod attention_options;
mod binary;
mod convolution;
mod copy;
mod cross_entropy;
mod dropout;
mod embedding;
mod matmul;
mod memory;
mod norm;
mod optimizer;
mod pooling;
mod quantized;
mod reduce;
mod rotary;
mod softmax;
mod unary;

macro_rules! families {
    ($($(#[$doc:meta])+ $family:ident => $module:ident,)+) => {
        /// A group of [`Accelerator`](gradmesh::accel::Accelerator) methods that one test checks.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Family {
            $($(#[$doc])+ $family,)+
        }

        impl Family {
            /// Every family.
            pub const ALL: &[Self] = &[$(Self::$family),+];

            pub(crate) fn check(self, suite: &Suite) -> Outcome {
                match self {
                    $(Self::$family => $module::check(suite),)+
                }
            }
        }
    };
}

// `conformance_tests!` lists these too.
families! {
    /// `allocate`, `write`, `read`, the memory statistics, and the order of calls.
    Memory => memory,
    /// `fill`, `copy` and `convert_each`.
    Copy => copy,
    /// `unary`, `gated` and their gradients.
    Unary => unary,
    /// `binary`.
    Binary => binary,
    /// `reduce` and `sum_squares`.
    Reduce => reduce,
    /// `matmul`.
    Matmul => matmul,
    /// `softmax` and its gradient.
    Softmax => softmax,
    /// `norm`, `add_norm` and their gradients.
    Norm => norm,
    /// `dropout`.
    Dropout => dropout,
    /// `rotary`.
    Rotary => rotary,
    /// `attention` and its gradients.
    Attention => attention,
    /// `convolution` and its gradients.
    Convolution => convolution,
    /// `pool` and its gradient.
    Pooling => pooling,
    /// `gather_rows` and `scatter_add_rows`.
    Embedding => embedding,
    /// `cross_entropy_statistics` and `cross_entropy_gradient`.
    CrossEntropy => cross_entropy,
    /// `adam` and `sgd`.
    Optimizer => optimizer,
    /// `attention_with_options` and its gradients, which a back end may lack.
    AttentionOptions => attention_options,
    /// `dequantize` and `quantized_matmul`, which a back end may lack.
    Quantized => quantized,
}

impl Family {
    /// Whether its kernels have defaults, which answer that they are unsupported.
    pub(crate) fn is_optional(self) -> bool {
        matches!(self, Self::AttentionOptions | Self::Quantized)
    }
}
