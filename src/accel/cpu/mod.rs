//! The CPU back end.

mod attention;
mod buffer;
mod causal_conv;
mod convolution;
mod delta;
mod dropout;
mod elementwise;
mod embedding;
mod floats;
mod math;
mod matmul;
mod norm;
mod operands;
mod optimizer;
mod pool;
mod pooling;
mod reduce;
mod rotary;
mod rows;
mod softmax;
mod strided;
mod threads;

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;

pub use buffer::CpuBuffer;
pub(super) use causal_conv::PIECE as CONV_PIECE;
pub(super) use delta::task_len as delta_task_len;
use matmul::Tiles;
use pool::Pool;
use pulp::Arch;
use threads::Threads;

use super::{
    Accelerator, AdamStep, AdamTensors, Attention, AttentionGradients, AttentionOptions, Binary,
    Blocks, Convolution, DType, DeltaHeads, DeltaInputs, DropoutMask, MemoryStats, Norm, Pooler,
    Pooling, Quantization, Reduction, SampleBounds, SgdStep, SgdTensors, Target, Unary, View,
};
use crate::Result;
use crate::error::ensure;

type CpuView<'a> = View<'a, CpuBuffer>;

/// The elements in one task of a kernel that is bound by memory.
const TASK_ELEMENTS: usize = 32 * 1024;
const MOST_THREADS: usize = 1024;

fn rows_per_task(width: usize) -> usize {
    (TASK_ELEMENTS / width.max(1)).max(1)
}

/// Where `ranks` ranks share the cores that this process may use.
pub(crate) fn threads_of_a_rank(ranks: usize) -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    (cores / ranks.max(1)).clamp(1, MOST_THREADS)
}

/// What each thread keeps for matrix products.
pub(super) fn scratch_bytes() -> usize {
    matmul::SCRATCH_LEN * size_of::<f32>()
}

/// The host's processor. It needs no driver, and picks AVX-512, AVX2 or NEON when it starts.
/// AMD's processors with `avx512_bf16` multiply bf16 with that.
///
/// Its results do not depend on the count of threads.
pub struct Cpu {
    arch: Arch,
    tiles: Tiles,
    /// For factors that are both bf16, if they have an instruction of their own.
    bf16_tiles: Option<Tiles>,
    threads: Threads,
    pool: Arc<Pool>,
    scratch: RefCell<CpuBuffer>,
}

impl Cpu {
    /// A CPU that computes on every core.
    pub fn new() -> Result<Self> {
        Self::shared_by(1)
    }

    /// A CPU with its share of the cores and the memory, where `ranks` ranks run on this machine.
    pub fn shared_by(ranks: usize) -> Result<Self> {
        Self::for_local_ranks(ranks, threads_of_a_rank(ranks))
    }

    pub(crate) fn for_local_ranks(ranks: usize, threads: usize) -> Result<Self> {
        let cpu = Self::with_threads(threads)?;
        cpu.pool.set_limit(super::host_memory() / ranks.max(1));
        Ok(cpu)
    }

    /// A CPU that computes on `threads` threads, from 1 to 1024, the calling one included.
    pub fn with_threads(threads: usize) -> Result<Self> {
        let arch = Arch::new();
        let bf16_tiles = Tiles::of_bf16_dot(arch).filter(|&(_, is_fast)| is_fast);
        Self::with_instructions(arch, bf16_tiles.map(|(tiles, _)| tiles), threads)
    }

    /// One CPU for each instruction set that this processor has, and one that emulates
    /// `vdpbf16ps`, so that tests reach them all. The default is first, and the plainest is last.
    #[doc(hidden)]
    pub fn for_each_instruction_set(threads: usize) -> Result<Vec<Self>> {
        #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
        let vectors =
            [pulp::x86::V4::try_new().map(Arch::V4), pulp::x86::V3::try_new().map(Arch::V3)];
        #[cfg(not(any(target_arch = "x86", target_arch = "x86_64")))]
        let vectors = [Some(Arch::new()).filter(|arch| !matches!(arch, Arch::Scalar))];
        let sets = vectors.into_iter().flatten().chain([Arch::Scalar]);
        let (mut sets, best) = (Vec::from_iter(sets.map(|arch| (arch, None))), Arch::new());
        if let Some((tiles, is_fast)) = Tiles::of_bf16_dot(best) {
            sets.insert(usize::from(!is_fast), (best, Some(tiles)));
        }
        sets.insert((sets.len() - 1).max(1), (best, Some(Tiles::of_emulated_bf16_dot(best))));
        sets.into_iter().map(|(arch, bf16)| Self::with_instructions(arch, bf16, threads)).collect()
    }

    fn with_instructions(arch: Arch, bf16_tiles: Option<Tiles>, threads: usize) -> Result<Self> {
        let allowed = (1..=MOST_THREADS).contains(&threads);
        ensure!(allowed, "Cpu", "{threads} threads is not between 1 and {MOST_THREADS}");
        let pool = Arc::new(Pool::new(super::host_memory()));
        let scratch = RefCell::new(CpuBuffer::new(&pool, 0)?);
        let (tiles, threads) = (Tiles::new(arch), Threads::new(threads)?);
        Ok(Self { arch, tiles, bf16_tiles, threads, pool, scratch })
    }

    pub(super) fn thread_count(&self) -> usize {
        self.threads.count()
    }

    /// The tiles of a product, which may round its factors to bf16 if `is_bf16`.
    fn tiles_for(&self, is_bf16: bool) -> Tiles {
        self.bf16_tiles.filter(|_| is_bf16).unwrap_or(self.tiles)
    }

    /// What its name says of bf16.
    fn bf16_words(&self) -> &'static str {
        match self.bf16_tiles {
            Some(tiles) if tiles.is_emulated() => " with emulated BF16",
            Some(_) => " with BF16",
            None => "",
        }
    }

    /// Runs `run` on each row of `out` and its number, in parallel.
    fn each_row(&self, out: &mut [f32], width: usize, run: impl Fn(usize, &mut [f32]) + Sync) {
        if out.is_empty() {
            return;
        }
        let group = rows_per_task(width);
        self.threads.each(out.chunks_mut(group * width).enumerate(), |(task, rows)| {
            for (row, out) in (task * group..).zip(rows.chunks_exact_mut(width)) {
                run(row, out);
            }
        });
    }
}

impl fmt::Debug for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}

impl Accelerator for Cpu {
    type Buffer = CpuBuffer;

    fn arithmetic(&self) -> String {
        format!("cpu with {} lanes{}", self.tiles.lanes, self.bf16_words())
    }

    fn name(&self) -> String {
        let instructions = match self.tiles.lanes {
            16 => "AVX-512",
            8 => "AVX2",
            4 => "128-bit vectors",
            _ => "no vectors",
        };
        let (bf16, threads) = (self.bf16_words(), self.threads.count());
        format!(
            "cpu ({instructions}{bf16}, {threads} thread{})",
            if threads == 1 { "" } else { "s" }
        )
    }

    fn capacity(&self) -> Option<usize> {
        Some(self.pool.limit()).filter(|&limit| limit < usize::MAX)
    }

    fn allocate(&self, bytes: usize) -> Result<CpuBuffer> {
        CpuBuffer::new(&self.pool, bytes)
    }

    fn write(&self, buffer: &CpuBuffer, offset: usize, bytes: &[u8]) -> Result<()> {
        let mut claim = buffer.claim(offset..offset.saturating_add(bytes.len()), true)?;
        claim.elements_mut().copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, buffer: &CpuBuffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let claim = buffer.claim(offset..offset.saturating_add(bytes.len()), false)?;
        bytes.copy_from_slice(claim.elements());
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn memory(&self) -> MemoryStats {
        self.pool.stats()
    }

    fn reset_peak_memory(&self) {
        self.pool.reset_peak();
    }

    fn fill(&self, value: f32, out: CpuView) -> Result<()> {
        self.map(&[], out, &|_, out| out.fill(value))
    }

    fn copy(&self, mut x: CpuView, mut out: CpuView) -> Result<()> {
        if (x.dtype, out.dtype) == (DType::U32, DType::U32) {
            // Moved as the floats that have their bits, since large ones would round in conversion.
            (x.dtype, out.dtype) = (DType::F32, DType::F32);
        }
        let is_plain = |view: CpuView| view.dtype.is_float() && view.is_contiguous();
        if is_plain(x) && is_plain(out) && x.shape == out.shape && !x.buffer.is(out.buffer) {
            return elementwise::convert(self, x, out);
        }
        self.map(&[x], out, &|inputs, out| out.copy_from_slice(inputs[0]))
    }

    fn unary(&self, op: Unary, x: CpuView, out: CpuView) -> Result<()> {
        let arch = self.arch;
        self.map(&[x], out, &|inputs, out| elementwise::unary(arch, op, inputs[0], out))
    }

    fn unary_backward(&self, op: Unary, x: CpuView, dy: CpuView, dx: CpuView) -> Result<()> {
        let arch = self.arch;
        self.map(&[x, dy], dx, &|x, dx| elementwise::unary_backward(arch, op, x[0], x[1], dx))
    }

    fn binary(&self, op: Binary, a: CpuView, b: CpuView, out: CpuView) -> Result<()> {
        let arch = self.arch;
        self.map(&[a, b], out, &|x, out| elementwise::binary(arch, op, x[0], x[1], out))
    }

    fn reduce(&self, op: Reduction, x: CpuView, out: CpuView) -> Result<()> {
        reduce::reduce(self, op, x, out)
    }

    fn sum_squares(&self, views: &[CpuView], out: CpuView) -> Result<()> {
        reduce::sum_squares(self, views, out)
    }

    fn matmul(&self, a: CpuView, b: CpuView, out: Target<CpuBuffer>) -> Result<()> {
        matmul::matmul(self, a, b, out)
    }

    fn decodes(&self, _: Quantization) -> bool {
        true
    }

    fn dequantize(&self, blocks: Blocks<CpuBuffer>, out: CpuView) -> Result<()> {
        matmul::dequantize(self, blocks, out)
    }

    fn quantized_matmul(
        &self,
        transposed: bool,
        a: CpuView,
        weight: Blocks<CpuBuffer>,
        out: Target<CpuBuffer>,
    ) -> Result<()> {
        matmul::quantized_matmul(self, transposed, (a, weight), out)
    }

    fn softmax(&self, log: bool, x: CpuView, out: CpuView) -> Result<()> {
        softmax::softmax(self, log, x, out)
    }

    fn softmax_backward(&self, log: bool, y: CpuView, dy: CpuView, dx: CpuView) -> Result<()> {
        softmax::softmax_backward(self, log, [y, dy, dx])
    }

    fn norm(
        &self,
        norm: Norm,
        x: CpuView,
        weight: CpuView,
        bias: Option<CpuView>,
        out: CpuView,
    ) -> Result<()> {
        norm::norm(self, norm, [x, weight, out], bias)
    }

    fn norm_backward(
        &self,
        norm: Norm,
        x: CpuView,
        weight: CpuView,
        dy: CpuView,
        dx: Target<CpuBuffer>,
        dweight: CpuView,
    ) -> Result<()> {
        norm::norm_backward(self, norm, [x, weight, dy, dweight], dx)
    }

    fn gated(&self, activation: Unary, gate: CpuView, up: CpuView, out: CpuView) -> Result<()> {
        let arch = self.arch;
        self.map(&[gate, up], out, &|x, out| elementwise::gated(arch, activation, x[0], x[1], out))
    }

    fn gated_backward(
        &self,
        activation: Unary,
        gate: CpuView,
        up: CpuView,
        dy: CpuView,
        dgate: CpuView,
        dup: CpuView,
    ) -> Result<()> {
        elementwise::gated_backward(self, activation, [gate, up, dy], [dgate, dup])
    }

    fn dropout(&self, mask: DropoutMask, x: CpuView, out: CpuView) -> Result<()> {
        dropout::dropout(self, mask, x, out)
    }

    fn rotary(&self, inverse: bool, x: CpuView, cos_sin: CpuView, out: CpuView) -> Result<()> {
        rotary::rotary(self, inverse, [x, cos_sin, out])
    }

    fn attention(&self, operands: Attention<CpuBuffer>) -> Result<()> {
        attention::forward(self, operands, &AttentionOptions::default())
    }

    fn attention_backward(
        &self,
        operands: Attention<CpuBuffer>,
        gradients: AttentionGradients<CpuBuffer>,
    ) -> Result<()> {
        attention::backward(self, operands, &AttentionOptions::default(), gradients)
    }

    fn attention_with_options(
        &self,
        operands: Attention<CpuBuffer>,
        options: AttentionOptions,
    ) -> Result<()> {
        attention::forward(self, operands, &options)
    }

    fn attention_with_options_backward(
        &self,
        operands: Attention<CpuBuffer>,
        options: AttentionOptions,
        gradients: AttentionGradients<CpuBuffer>,
    ) -> Result<()> {
        attention::backward(self, operands, &options, gradients)
    }

    fn causal_conv_silu(
        &self,
        samples: Option<SampleBounds>,
        x: CpuView,
        weight: CpuView,
        out: CpuView,
    ) -> Result<()> {
        causal_conv::forward(self, samples.as_ref(), [x, weight, out])
    }

    fn causal_conv_silu_backward(
        &self,
        samples: Option<SampleBounds>,
        x: CpuView,
        weight: CpuView,
        dy: CpuView,
        dx: CpuView,
        dweight: CpuView,
    ) -> Result<()> {
        causal_conv::backward(self, samples.as_ref(), [x, weight, dy], [dx, dweight])
    }

    fn gated_delta_rule(
        &self,
        heads: DeltaHeads,
        samples: Option<SampleBounds>,
        inputs: DeltaInputs<CpuBuffer>,
        state: Option<CpuView>,
        out: CpuView,
    ) -> Result<()> {
        delta::forward(self, heads, samples.as_ref(), &inputs, state, out)
    }

    fn gated_delta_rule_backward(
        &self,
        heads: DeltaHeads,
        samples: Option<SampleBounds>,
        inputs: DeltaInputs<CpuBuffer>,
        dy: CpuView,
        gradients: DeltaInputs<CpuBuffer>,
    ) -> Result<()> {
        delta::backward(self, heads, samples.as_ref(), &inputs, dy, &gradients)
    }

    fn convolution(
        &self,
        options: Convolution,
        x: CpuView,
        weight: CpuView,
        bias: Option<CpuView>,
        out: CpuView,
    ) -> Result<()> {
        convolution::forward(self, options, [x, weight, out], bias)
    }

    fn convolution_input_gradient(
        &self,
        options: Convolution,
        weight: CpuView,
        dy: CpuView,
        dx: Target<CpuBuffer>,
    ) -> Result<()> {
        convolution::input_gradient(self, options, [weight, dy], dx)
    }

    fn convolution_weight_gradient(
        &self,
        options: Convolution,
        x: CpuView,
        dy: CpuView,
        dweight: Target<CpuBuffer>,
    ) -> Result<()> {
        convolution::weight_gradient(self, options, [x, dy], dweight)
    }

    fn pool(
        &self,
        op: Pooler<CpuBuffer>,
        options: Pooling,
        x: CpuView,
        out: CpuView,
    ) -> Result<()> {
        pooling::pool(self, op, options, [x, out])
    }

    fn pool_backward(
        &self,
        op: Pooler<CpuBuffer>,
        options: Pooling,
        dy: CpuView,
        dx: Target<CpuBuffer>,
    ) -> Result<()> {
        pooling::pool_backward(self, op, options, dy, dx)
    }

    fn gather_rows(&self, table: CpuView, ids: CpuView, first_id: u32, out: CpuView) -> Result<()> {
        embedding::gather_rows(self, [table, ids, out], first_id)
    }

    fn scatter_add_rows(
        &self,
        rows: CpuView,
        ids: CpuView,
        first_id: u32,
        table: CpuView,
    ) -> Result<()> {
        embedding::scatter_add_rows(self, [rows, ids, table], first_id)
    }

    fn cross_entropy_statistics(
        &self,
        logits: CpuView,
        targets: CpuView,
        first_class: u32,
        statistics: CpuView,
    ) -> Result<()> {
        softmax::cross_entropy_statistics(self, [logits, targets, statistics], first_class)
    }

    fn cross_entropy_gradient(
        &self,
        logits: CpuView,
        targets: CpuView,
        first_class: u32,
        log_sum_exp: CpuView,
        weights: CpuView,
    ) -> Result<()> {
        softmax::cross_entropy_gradient(self, [logits, targets, log_sum_exp, weights], first_class)
    }

    fn adam(&self, step: AdamStep, parameters: &[AdamTensors<CpuBuffer>]) -> Result<()> {
        parameters.iter().try_for_each(|tensors| optimizer::adam(self, step, tensors))
    }

    fn sgd(&self, step: SgdStep, parameters: &[SgdTensors<CpuBuffer>]) -> Result<()> {
        parameters.iter().try_for_each(|tensors| optimizer::sgd(self, step, tensors))
    }
}
