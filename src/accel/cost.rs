//! What a kernel's call takes. [`kernels`](super::kernels) declares each beside its signature.

use super::delta::sample_ranges;
use super::delta_slabs::DeltaSlabs;
use super::gpu_scratch::{CONV_PIECE, GpuKind};
use super::{
    Attention, AttentionGradients, AttentionOptions, DType, DeltaHeads, DeltaInputs, SampleBounds,
    View, cpu,
};

/// What a kernel is for, as far as plans and graphs tell kernels apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    #[default]
    Other,
    /// Its results are its inputs, perhaps in another dtype.
    Conversion,
    /// It takes matrices as batches of one.
    BatchedProduct,
    /// It reads gradients, and updates parameters and their state.
    Optimizer,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cost {
    pub kind: Kind,
    /// Of matrix products, with a multiplication and an addition as two.
    pub flops: f64,
    /// What the CPU's kernel holds while it runs, besides its threads' lasting scratch.
    pub cpu_scratch_bytes: usize,
    /// The same for each [`GpuKind`].
    pub gpu_scratch_bytes: [usize; GpuKind::ALL.len()],
    /// What the CPU's kernel holds besides, for each thread that has a task.
    pub cpu_task_bytes: usize,
    pub cpu_tasks: usize,
}

impl Cost {
    /// No products and no scratch.
    pub(crate) const NONE: Self = Self::of_kind(Kind::Other);

    pub(super) const fn of_kind(kind: Kind) -> Self {
        let gpu_scratch_bytes = [0; GpuKind::ALL.len()];
        Self {
            kind,
            flops: 0.0,
            cpu_scratch_bytes: 0,
            gpu_scratch_bytes,
            cpu_task_bytes: 0,
            cpu_tasks: 0,
        }
    }

    /// A GPU's kernel holds the bytes that `scratch` gives.
    pub(super) fn on_gpus(self, scratch: impl Fn(GpuKind) -> usize) -> Self {
        Self { gpu_scratch_bytes: GpuKind::ALL.map(scratch), ..self }
    }

    /// Each element of `result` is a sum of `depth` products.
    pub(super) fn products<B>(self, result: View<B>, depth: usize) -> Self {
        Self { flops: 2.0 * result.numel() as f64 * depth as f64, ..self }
    }

    /// The CPU's kernel holds so many f32 values.
    pub(super) fn holding(self, values: usize) -> Self {
        Self { cpu_scratch_bytes: self.cpu_scratch_bytes + values * size_of::<f32>(), ..self }
    }

    /// The CPU's kernel works on f32 copies of those `views` that are bf16.
    pub(super) fn widening<B>(self, views: &[View<B>]) -> Self {
        let narrow = views.iter().filter(|view| view.dtype == DType::BF16);
        self.holding(narrow.map(View::numel).sum())
    }

    pub(super) fn attention<B>(operands: &Attention<B>, options: &AttentionOptions) -> Self {
        Self::scores(2, operands, options).on_gpus(|gpu| gpu.attention(operands, options, None))
    }

    /// A pass of attention that makes `products` for each score: two forward, and four backward,
    /// where computing the scores again does not count.
    fn scores<B>(products: usize, operands: &Attention<B>, options: &AttentionOptions) -> Self {
        // A causal query sees half of the keys, or all of a window once that is full.
        let mean_keys = |keys: usize| match (operands.causal, options.window) {
            (false, _) => keys as f64,
            (true, window) => {
                let window = window.unwrap_or(keys).min(keys) as f64;
                window - window * window / (2.0 * keys.max(1) as f64)
            }
        };
        let mean_keys = match &options.samples {
            Some(samples) => {
                let scores =
                    samples.ranges().map(|sample| sample.len() as f64 * mean_keys(sample.len()));
                scores.sum::<f64>() / samples.tokens().max(1) as f64
            }
            None => mean_keys(size(operands.key, 1)),
        };
        let flops = 2.0 * products as f64 * operands.query.numel() as f64 * mean_keys;
        Self { flops, ..Self::NONE }
    }

    /// At most, the CPU holds the gradients of the keys and values once for each query head.
    pub(super) fn attention_backward<B>(
        operands: &Attention<B>,
        options: &AttentionOptions,
        gradients: &AttentionGradients<B>,
    ) -> Self {
        let group = size(operands.query, 2) / size(operands.key, 2).max(1);
        Self::scores(4, operands, options)
            .holding(2 * operands.key.numel() * group)
            .on_gpus(|gpu| gpu.attention(operands, options, Some(gradients)))
    }

    /// Each piece of tokens has its own sums for the weight. A GPU also holds the gradient of the
    /// convolution's result.
    pub(super) fn causal_conv_backward<B>(x: View<B>, weight: View<B>) -> Self {
        let tokens = size(x, 0) * size(x, 1);
        Self::NONE
            .products(x, 2 * size(weight, 2))
            .holding(tokens.div_ceil(cpu::CONV_PIECE) * weight.numel())
            .on_gpus(|_| {
                size_of::<f32>() * (x.numel() + tokens.div_ceil(CONV_PIECE) * weight.numel())
            })
    }

    /// A token's key and query each read the state, and its update writes it. Backward makes twice
    /// as many products. Those within a chunk, and those made again, do not count.
    pub(super) fn delta_rule<B>(
        heads: DeltaHeads,
        samples: Option<&SampleBounds>,
        inputs: &DeltaInputs<B>,
        is_backward: bool,
    ) -> Self {
        let sizes = [0, 1].map(|dim| size(inputs.packed, dim));
        let samples = sample_ranges(samples, sizes);
        let longest = samples.iter().map(ExactSizeIterator::len).max().unwrap_or_default();
        let task_len = cpu::delta_task_len(heads, is_backward.then_some(longest));
        let products = if is_backward { 6 } else { 3 };
        Self {
            cpu_task_bytes: size_of::<f32>() * task_len,
            cpu_tasks: samples.len() * heads.key_heads,
            ..Self::NONE
        }
        .products(inputs.beta, products * heads.state_len())
        .on_gpus(|_| DeltaSlabs::new(heads, sizes).scratch_bytes(is_backward))
    }
}

/// Dimension `dim` of `view`, or 0 if it has none, which the kernel then refuses.
pub(super) fn size<B>(view: View<B>, dim: usize) -> usize {
    view.shape.get(dim).copied().unwrap_or_default()
}

/// The weights of one output channel of a convolution.
pub(super) fn filter_len<B>(weight: View<B>) -> usize {
    weight.shape.iter().skip(1).product()
}
