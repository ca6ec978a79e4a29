//! Launches the fused kernels.

use super::schedule::Division;
use super::variant::{Pass, THREADS, Variant};
use crate::Result;
use crate::accel::cuda::attention::Sizes;
use crate::accel::cuda::modules::Function;
use crate::accel::cuda::operand::{Argument, Mask};
use crate::accel::cuda::runtime::Grid;
use crate::accel::cuda::{Cuda, CudaBuffer, CudaView};
use crate::accel::{Attention, AttentionGradients, AttentionOptions, DType};

/// `Problem` of `problem.cuh`.
#[repr(C)]
struct Problem {
    /// The queries, keys, values and output.
    operands: [u64; 4],
    gradients: [u64; 4],
    log_sum_exp: u64,
    statistics: u64,
    batch: u32,
    queries: u32,
    keys: u32,
    heads: u32,
    kv_heads: u32,
    window: u32,
    causal: u32,
    scale: f32,
    soft_cap: f32,
    mask: Mask,
}

impl Argument for Problem {}

impl Problem {
    fn new(
        gpu: &Cuda,
        operands: &Attention<CudaBuffer>,
        options: &AttentionOptions,
    ) -> Result<Self> {
        let Attention { query, key, value, output, log_sum_exp, scale, causal, dropout } =
            *operands;
        let Sizes { batch, queries, keys, heads, kv_heads, .. } = Sizes::of(operands);
        Ok(Self {
            operands: addresses(gpu, [query, key, value, output])?,
            gradients: [0; 4],
            log_sum_exp: gpu.dense(log_sum_exp, batch * heads * queries)?.address,
            statistics: 0,
            batch: batch as u32,
            queries: queries as u32,
            keys: keys as u32,
            heads: heads as u32,
            kv_heads: kv_heads as u32,
            window: options.window.unwrap_or(keys).min(keys) as u32,
            causal: causal.into(),
            scale,
            soft_cap: options.soft_cap.unwrap_or(0.0),
            mask: dropout.unwrap_or_default().into(),
        })
    }
}

fn addresses(gpu: &Cuda, views: [CudaView; 4]) -> Result<[u64; 4]> {
    let [a, b, c, d] = views.map(|view| gpu.dense(view, view.numel()));
    Ok([a?, b?, c?, d?].map(|array| array.address))
}

/// `Parts` of `key_gradients.cu`.
#[repr(C)]
struct Parts {
    sums: u64,
    elements: usize,
    count: u32,
    heads_per_part: u32,
}

impl Argument for Parts {}

/// The f32 values that backward takes as scratch.
pub(super) struct BackwardScratch {
    pub statistics: usize,
    pub partial_sums: usize,
}

impl BackwardScratch {
    pub fn new(sizes: Sizes, by_key: &Division) -> Self {
        let kept_parts = if by_key.parts() > 1 { by_key.parts() } else { 0 };
        Self {
            statistics: 2 * sizes.statistics_shape().iter().product::<usize>(),
            partial_sums: 2 * kept_parts * sizes.key_shape().iter().product::<usize>(),
        }
    }
}

/// The kernels of one variant, loaded.
#[derive(Clone, Copy)]
pub(in crate::accel::cuda::attention) struct Kernels {
    pub(super) variant: Variant,
    /// Sends a small problem the way of a large one, for the check at first use.
    pub(super) keeps_groups_whole: bool,
    forward: Function,
    query_gradient: Function,
    key_gradients: Function,
    add_parts: Function,
}

impl Kernels {
    pub(super) fn load(gpu: &Cuda, variant: Variant) -> Result<Self> {
        let mut modules = gpu.runtime.modules.borrow_mut();
        let loaded = modules.load(&Pass::ALL.map(|pass| variant.source(pass)))?;
        let find = |pass: Pass| {
            modules.find(loaded[pass as usize], pass.kernel_name(), variant.shared_bytes(pass))
        };
        let of_keys = loaded[Pass::KeyGradients as usize];
        Ok(Self {
            variant,
            keeps_groups_whole: false,
            forward: find(Pass::Forward)?,
            query_gradient: find(Pass::QueryGradient)?,
            key_gradients: find(Pass::KeyGradients)?,
            add_parts: modules.find(of_keys, "fused_attention_add_parts", 0)?,
        })
    }

    pub fn forward(
        &self,
        gpu: &Cuda,
        operands: &Attention<CudaBuffer>,
        options: &AttentionOptions,
    ) -> Result<()> {
        let (problem, samples) = (Problem::new(gpu, operands, options)?, options.samples.as_ref());
        let division = Division::new(self.variant, Pass::Forward, Sizes::of(operands), samples);
        let schedule = division.schedule(gpu, samples, operands.causal)?;
        gpu.runtime.run(self.forward, grid(&division), &[&problem, &schedule])
    }

    pub fn backward(
        &self,
        gpu: &Cuda,
        operands: &Attention<CudaBuffer>,
        options: &AttentionOptions,
        gradients: &AttentionGradients<CudaBuffer>,
    ) -> Result<()> {
        let (sizes, samples) = (Sizes::of(operands), options.samples.as_ref());
        let by_query = Division::new(self.variant, Pass::QueryGradient, sizes, samples);
        let mut by_key = Division::new(self.variant, Pass::KeyGradients, sizes, samples);
        if self.keeps_groups_whole {
            by_key = by_key.with_whole_groups();
        }
        let scratch = BackwardScratch::new(sizes, &by_key);
        let statistics = gpu.scratch(DType::F32, scratch.statistics)?;
        let partial_sums = gpu.scratch(DType::F32, scratch.partial_sums)?;

        let AttentionGradients { query, key, value, output } = *gradients;
        let problem = Problem {
            gradients: addresses(gpu, [query, key, value, output])?,
            statistics: statistics.array.address,
            ..Problem::new(gpu, operands, options)?
        };
        let schedule = by_query.schedule(gpu, samples, operands.causal)?;
        gpu.runtime.run(self.query_gradient, grid(&by_query), &[&problem, &schedule])?;

        let parts = Parts {
            sums: partial_sums.array.address,
            elements: key.numel(),
            count: by_key.parts() as u32,
            heads_per_part: by_key.heads_per_block as u32,
        };
        let schedule = by_key.schedule(gpu, samples, operands.causal)?;
        gpu.runtime.run(self.key_gradients, grid(&by_key), &[&problem, &schedule, &parts])?;
        if parts.count > 1 {
            let quads = 2 * parts.elements / 4;
            gpu.runtime.run(self.add_parts, Grid::items(quads), &[&problem, &parts])?;
        }
        Ok(())
    }
}

fn grid(division: &Division) -> Grid {
    Grid::new(division.blocks(), THREADS)
}
