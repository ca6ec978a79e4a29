//! The families of kernels.

use gradmesh::conformance::{self, FAMILIES};

macro_rules! families {
    ($($(#[$doc:meta])+ $family:ident => $name:literal,)+) => {
        /// A group of [`Accelerator`](gradmesh::accel::Accelerator) methods that one test checks.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Family {
            $($(#[$doc])+ $family,)+
        }

        impl Family {
            /// Every family.
            pub const ALL: &[Self] = &[$(Self::$family),+];

            fn name(self) -> &'static str {
                match self {
                    $(Self::$family => $name,)+
                }
            }
        }
    };
}

// `conformance_tests!` lists these too.
families! {
    /// `allocate`, `write`, `read`, the memory statistics, and the order of calls.
    Memory => "memory",
    /// `fill`, `copy` and `convert_each`.
    Copy => "copy",
    /// `unary`, `gated` and their gradients.
    Unary => "unary",
    /// `binary`.
    Binary => "binary",
    /// `reduce` and `sum_squares`.
    Reduce => "reduce",
    /// `matmul`.
    Matmul => "matmul",
    /// `softmax` and its gradient.
    Softmax => "softmax",
    /// `norm`, `add_norm` and their gradients.
    Norm => "norm",
    /// `dropout`.
    Dropout => "dropout",
    /// `rotary`.
    Rotary => "rotary",
    /// `attention` and its gradients.
    Attention => "attention",
    /// `convolution` and its gradients.
    Convolution => "convolution",
    /// `pool` and its gradient.
    Pooling => "pooling",
    /// `gather_rows` and `scatter_add_rows`.
    Embedding => "embedding",
    /// `cross_entropy_statistics` and `cross_entropy_gradient`.
    CrossEntropy => "cross_entropy",
    /// `adam` and `sgd`.
    Optimizer => "optimizer",
    /// `attention_with_options` and its gradients, which a back end may lack.
    AttentionOptions => "attention_options",
    /// `dequantize` and `quantized_matmul`, which a back end may lack.
    Quantized => "quantized",
    /// `causal_conv_silu` and its gradients, which a back end may lack.
    CausalConv => "causal_conv",
    /// `gated_delta_rule` and its gradients, which a back end may lack.
    DeltaRule => "delta_rule",
}

const _: () = assert!(Family::ALL.len() == FAMILIES.len(), "a family of gradmesh is missing here");

impl Family {
    pub(crate) fn checks(self) -> &'static conformance::Family {
        let found = FAMILIES.iter().find(|family| family.name == self.name());
        found.expect("gradmesh has the same version, and so the same families")
    }
}
