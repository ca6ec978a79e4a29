//! The families and argument lists of [`Accelerator`](super::Accelerator)'s kernels.

use super::{DropoutMask, View};

/// A function of one element. Each gives NaN for NaN, except the power 0.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Unary {
    /// `x·scale + shift`
    Affine {
        /// The factor.
        scale: f32,
        /// The term added.
        shift: f32,
    },
    /// `x` limited to a range. The slope is 1 inside it, ends included.
    Clamp {
        /// The lower end.
        min: f32,
        /// The upper end.
        max: f32,
    },
    /// `x` to a power.
    Pow(f32),
    /// `|x|`
    Abs,
    /// `x²`
    Square,
    /// `√x`
    Sqrt,
    /// `1 / x`
    Recip,
    /// `eˣ`
    Exp,
    /// The natural logarithm.
    Log,
    /// The sine.
    Sin,
    /// The cosine.
    Cos,
    /// `max(x, 0)`
    Relu,
    /// `1 / (1 + e⁻ˣ)`
    Sigmoid,
    /// The hyperbolic tangent.
    Tanh,
    /// `x·sigmoid(x)`
    Silu,
    /// `x·Φ(x)`, with Φ the normal distribution function.
    Gelu,
    /// GELU with Φ approximated through `tanh`.
    GeluTanh,
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
impl Unary {
    /// Its number in the shaders, which is its place in this list, and its arguments.
    pub(crate) fn encoded(self) -> (usize, [f32; 2]) {
        use Unary::*;
        const PLAIN: [Unary; 14] = [
            Abs, Square, Sqrt, Recip, Exp, Log, Sin, Cos, Relu, Sigmoid, Tanh, Silu, Gelu, GeluTanh,
        ];
        match self {
            Affine { scale, shift } => (0, [scale, shift]),
            Clamp { min, max } => (1, [min, max]),
            Pow(power) => (2, [power, 0.0]),
            _ => (3 + PLAIN.iter().take_while(|&&other| other != self).count(), [0.0; 2]),
        }
    }
}

/// A function of two elements. Comparisons give 1 or 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Binary {
    /// `a + b`
    Add,
    /// `a − b`
    Sub,
    /// `a·b`
    Mul,
    /// `a / b`
    Div,
    /// The larger, or NaN if either is.
    Max,
    /// The smaller, or NaN if either is.
    Min,
    /// `a = b`
    Equal,
    /// `a < b`
    Less,
    /// `a` where `b` is not zero, else 0, even if `a` is infinite or NaN.
    Mask,
}

/// A way to combine many elements into one. A NaN among them gives NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// The sum; 0 for no elements.
    Sum,
    /// The largest; −∞ for no elements.
    Max,
    /// The smallest; +∞ for no elements.
    Min,
}

impl Reduction {
    /// Its result for no elements.
    pub(crate) fn identity(self) -> f32 {
        match self {
            Self::Sum => 0.0,
            Self::Max => f32::NEG_INFINITY,
            Self::Min => f32::INFINITY,
        }
    }
}

/// How a row is normalised before it is multiplied by a weight.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    /// Whether the mean is subtracted first: layer norm if so, RMS norm if not.
    pub centered: bool,
    /// Added to the mean square before its root is taken.
    pub eps: f32,
}

/// An output that is either overwritten or added to.
#[derive(Debug)]
pub struct Target<'a, B> {
    /// The output.
    pub view: View<'a, B>,
    /// Whether the result is added to its present values.
    pub accumulate: bool,
}

/// A residual connection, `sum = x + term`. All are contiguous, `[rows, width]`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Residual<'a, B> {
    /// Read.
    pub x: View<'a, B>,
    /// Read.
    pub term: View<'a, B>,
    /// Written.
    pub sum: View<'a, B>,
}

impl<'a, B> Residual<'a, B> {
    /// `sum = x + term`.
    pub fn new(x: View<'a, B>, term: View<'a, B>, sum: View<'a, B>) -> Self {
        Self { x, term, sum }
    }
}

/// The operands of scaled dot-product attention. All are contiguous.
#[derive(Debug)]
pub struct Attention<'a, B> {
    /// `[batch, queries, heads, width]`, where `width` is at least 1.
    pub query: View<'a, B>,
    /// `[batch, keys, kv_heads, width]`. Each serves `heads / kv_heads` consecutive query heads.
    pub key: View<'a, B>,
    /// Shaped like `key`.
    pub value: View<'a, B>,
    /// The result, shaped like `query`. Backward reads it.
    pub output: View<'a, B>,
    /// `[batch, heads, queries]` in f32: the log of each softmax's denominator. Backward reads it.
    pub log_sum_exp: View<'a, B>,
    /// The factor on each dot product. It is positive.
    pub scale: f32,
    /// Whether query `i` sees only keys up to `i + keys − queries`. There are then at least as
    /// many keys as queries. Either way, every query sees a key.
    pub causal: bool,
    /// Applied to the weights after the softmax, as `[batch, heads·queries, keys]`.
    pub dropout: Option<DropoutMask>,
}

/// The gradients of [`Attention`]'s operands, each contiguous and shaped like its operand.
#[derive(Debug)]
pub struct AttentionGradients<'a, B> {
    /// Read.
    pub output: View<'a, B>,
    /// Written.
    pub query: View<'a, B>,
    /// Written.
    pub key: View<'a, B>,
    /// Written.
    pub value: View<'a, B>,
}

/// How the elements of a pooling window become one.
#[derive(Debug)]
#[non_exhaustive]
pub enum Pooler<'a, B> {
    /// The largest that is not padding. As in PyTorch, the last NaN wins if there is one, and
    /// otherwise the first of equals, in row-major order.
    Max {
        /// u32, shaped like the result: each winner's `row·width + column` in the input. Forward
        /// writes it, and backward reads it.
        winners: View<'a, B>,
    },
    /// The sum divided by the kernel's area, so that padding counts as zeros.
    Average,
}

/// One Adam update, with every factor that depends on the step worked out by the caller.
///
/// ```text
/// g = gradient·gradient_scale + value·l2
/// m = m + (g − m)·(1 − beta1)
/// v = v·beta2 + g²·(1 − beta2)
/// value = value·decay − step_size·m / (√v·root_correction + eps)
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the formula above defines each")]
pub struct AdamStep {
    pub gradient_scale: f32,
    pub l2: f32,
    pub one_minus_beta1: f32,
    pub beta2: f32,
    pub one_minus_beta2: f32,
    pub decay: f32,
    pub step_size: f32,
    pub root_correction: f32,
    pub eps: f32,
}

/// One parameter's part in an [`AdamStep`]. All are contiguous, and of one size.
#[derive(Debug)]
pub struct AdamTensors<'a, B> {
    /// Updated.
    pub value: View<'a, B>,
    /// Read.
    pub gradient: View<'a, B>,
    /// `m`, updated.
    pub mean: View<'a, B>,
    /// `v`, updated.
    pub mean_square: View<'a, B>,
}

/// One update of stochastic gradient descent.
///
/// ```text
/// g = gradient·gradient_scale + value·l2
/// velocity = velocity·momentum + g
/// value = value − rate·(if nesterov { g + velocity·momentum } else { velocity })
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the formula above defines each")]
pub struct SgdStep {
    pub gradient_scale: f32,
    pub l2: f32,
    pub momentum: f32,
    pub nesterov: bool,
    pub rate: f32,
}

/// One parameter's part in an [`SgdStep`]. All are contiguous, and of one size.
#[derive(Debug)]
pub struct SgdTensors<'a, B> {
    /// Updated.
    pub value: View<'a, B>,
    /// Read.
    pub gradient: View<'a, B>,
    /// Updated. Without it, the value moves by `rate·g`.
    pub velocity: Option<View<'a, B>>,
}

/// The bytes that a device has handed out, kernel scratch included. A back end starts from the
/// default, and sets the fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// In use now.
    pub current_bytes: usize,
    /// The most that was in use at once.
    pub peak_bytes: usize,
    /// What its pool holds of the device's memory now, in use or kept for reuse, if it knows.
    pub held_bytes: Option<usize>,
}
