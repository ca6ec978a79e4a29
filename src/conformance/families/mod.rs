//! One file for each family of kernels: its f64 reference, and its checks.

mod attention;
mod attention_options;
mod binary;
mod causal_conv;
mod convolution;
mod copy;
mod cross_entropy;
mod delta_rule;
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

use super::Family;

/// Every family.
pub const FAMILIES: &[Family] = &[
    Family::required("memory", memory::check),
    Family::required("copy", copy::check),
    Family::required("unary", unary::check),
    Family::required("binary", binary::check),
    Family::required("reduce", reduce::check),
    Family::required("matmul", matmul::check),
    Family::required("softmax", softmax::check),
    Family::required("norm", norm::check),
    Family::required("dropout", dropout::check),
    Family::required("rotary", rotary::check),
    Family::required("attention", attention::check),
    Family::required("convolution", convolution::check),
    Family::required("pooling", pooling::check),
    Family::required("embedding", embedding::check),
    Family::required("cross_entropy", cross_entropy::check),
    Family::required("optimizer", optimizer::check),
    Family::optional("attention_options", attention_options::check),
    Family::optional("quantized", quantized::check),
    Family::optional("causal_conv", causal_conv::check),
    Family::optional("delta_rule", delta_rule::check),
];
