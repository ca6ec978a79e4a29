//! Attention, block by block: cuBLAS's products, with one kernel of `attention.cu` between them.

mod blocks;
mod buckets;
mod heads;

use blocks::{Block, Plan};
use buckets::Bucket;
use heads::{Heads, Units};

use super::Sizes;
use crate::Result;
use crate::accel::cuda::blas::LONGEST;
use crate::accel::cuda::matmul::{Operand, factor_dtype, multiply};
use crate::accel::cuda::operand::{Argument, Mask};
use crate::accel::cuda::runtime::{Grid, launch};
use crate::accel::cuda::{Cuda, CudaBuffer, CudaView};
use crate::accel::gpu_scratch::GpuKind;
use crate::accel::{Accelerator, Attention, AttentionGradients, AttentionOptions, DType};
use crate::error::ensure;

/// The kernels' `Block`.
#[repr(C)]
struct BlockArgument {
    all_rows: usize,
    first_unit: usize,
    samples: u64,
    sizes: [u32; 11],
    causal: u32,
    drops: u32,
    scale: f32,
    soft_cap: f32,
}

impl Argument for BlockArgument {}

/// What both directions know of one call, or of its part for one bucket of samples.
struct Call<'a> {
    gpu: &'a Cuda,
    operands: &'a Attention<'a, CudaBuffer>,
    plan: Plan,
    bucket: Option<Bucket>,
    soft_cap: Option<f32>,
    /// Of the factors of every product.
    dtype: DType,
    log_sum_exp: u64,
    mask: Mask,
}

impl<'a> Call<'a> {
    /// One for each bucket if there are samples.
    fn parts(
        gpu: &'a Cuda,
        operands: &'a Attention<CudaBuffer>,
        options: &AttentionOptions,
        factors: &[DType],
    ) -> Result<Vec<Self>> {
        let Sizes { batch, queries, keys, heads, kv_heads, .. } = Sizes::of(operands);
        let Attention { query, log_sum_exp, causal, dropout, .. } = *operands;
        let group = heads / kv_heads;
        let sizes = [batch, kv_heads, group, queries, keys];
        ensure!(
            query.shape[1..].iter().all(|&size| size <= LONGEST) && keys <= LONGEST,
            "attention",
            "{keys} keys for queries {:?} are past cuBLAS's limit of {LONGEST} on a side",
            query.shape
        );
        let log_sum_exp = gpu.dense(log_sum_exp, batch * heads * queries)?.address;
        let part = |bucket: Option<Bucket>| {
            let padded = bucket.as_ref().map(Bucket::shape);
            let sizes = padded.map_or(sizes, |[samples, len]| [samples, kv_heads, group, len, len]);
            let lengths = bucket.as_ref().map(|bucket| bucket.lengths.clone());
            Self {
                gpu,
                operands,
                plan: Plan::new(sizes, causal, options.window, lengths),
                bucket,
                soft_cap: options.soft_cap,
                dtype: factor_dtype(factors),
                log_sum_exp,
                mask: dropout.unwrap_or_default().into(),
            }
        };
        Ok(match &options.samples {
            Some(samples) => {
                Bucket::all(gpu, samples, causal)?.into_iter().map(Some).map(part).collect()
            }
            None => vec![part(None)],
        })
    }

    fn units(&self) -> Units<'_> {
        Units { kv_heads: self.plan.sizes[1], bucket: self.bucket.as_ref() }
    }

    fn read(&self, view: CudaView) -> Result<Operand> {
        Heads::read(self.gpu, view, self.units(), self.dtype)
    }

    /// Room for a result. It is f32 if several blocks add to it, so that it is rounded once.
    fn room(&self, view: CudaView, is_summed: bool) -> Result<Heads<'_>> {
        let dtype = if is_summed { DType::F32 } else { factor_dtype(&[self.dtype, view.dtype]) };
        Heads::room(self.gpu, view, self.units(), dtype)
    }

    /// Room for the results of [`mix_queries`](Self::mix_queries).
    fn room_by_key(&self, view: CudaView) -> Result<Heads<'_>> {
        let room = self.room(view, self.plan.splits_queries())?;
        if !self.plan.starts_with_every_key() {
            self.gpu.fill(0.0, room.matrices.view())?;
        }
        Ok(room)
    }

    /// Scratch for a block's products in f32, and for the factors that a kernel makes of them.
    /// Those overwrite the products if they are f32 too.
    fn scratch(&self) -> Result<[Operand; 2]> {
        let flat = |dtype| Operand::scratch(self.gpu, dtype, &[self.plan.most_scores()]);
        let products = flat(DType::F32)?;
        let factors = if self.dtype == DType::F32 { products.clone() } else { flat(self.dtype)? };
        Ok([products, factors])
    }

    /// Writes to `scratch` the dot product of each row of `by_query` with each row of `by_key`.
    fn dots(&self, block: &Block, [by_query, by_key, scratch]: [&Operand; 3]) -> Result<()> {
        let (rows, columns) = (block.of_queries(by_query), block.of_keys(by_key).swapped(1, 2));
        multiply(self.gpu, [&rows, &columns, &block.within(scratch)], false)
    }

    /// For each query, the sum of the rows of `by_key`, each times its factor in `scratch`.
    fn mix_keys(&self, block: &Block, [scratch, by_key, out]: [&Operand; 3]) -> Result<()> {
        let operands = [block.within(scratch), block.of_keys(by_key), block.of_queries(out)];
        multiply(self.gpu, operands.each_ref(), false)
    }

    /// For each key, the like sum of the rows of `by_query`, added to that of earlier blocks.
    fn mix_queries(&self, block: &Block, [scratch, by_query, out]: [&Operand; 3]) -> Result<()> {
        let factors = block.within(scratch).swapped(1, 2);
        let operands = [factors, block.of_queries(by_query), block.of_keys(out)];
        let overwrites =
            self.plan.starts_with_every_key() && block.queries.end == self.plan.sizes[3];
        multiply(self.gpu, operands.each_ref(), !overwrites)
    }

    fn describe(&self, block: &Block) -> (Grid, BlockArgument) {
        let Attention { query, key, scale, causal, dropout, .. } = *self.operands;
        let [_, kv_heads, group, ..] = self.plan.sizes;
        let (queries, keys, width) = (query.shape[1], key.shape[1], query.shape[3]);
        let (rows, columns) = (block.rows.len(), block.keys.len());
        let sizes = [
            rows,
            block.queries.start,
            block.keys.start,
            columns,
            block.pitch(),
            kv_heads,
            group,
            queries,
            keys,
            width,
            self.plan.window,
        ];
        let argument = BlockArgument {
            all_rows: block.units.len() * rows,
            first_unit: block.units.start,
            samples: self.bucket.as_ref().map_or(0, |bucket| bucket.table.address()),
            sizes: sizes.map(|size| size as u32),
            causal: causal.into(),
            drops: dropout.is_some().into(),
            scale,
            soft_cap: self.soft_cap.unwrap_or(0.0),
        };
        (Grid::rows(argument.all_rows, columns.div_ceil(4)), argument)
    }
}

pub(super) fn forward(
    gpu: &Cuda,
    operands: &Attention<CudaBuffer>,
    options: &AttentionOptions,
) -> Result<()> {
    let dtypes = [operands.query.dtype, operands.key.dtype, operands.value.dtype];
    Call::parts(gpu, operands, options, &dtypes)?.iter().try_for_each(forward_part)
}

fn forward_part(call: &Call) -> Result<()> {
    let (gpu, &Attention { query, key, value, output, .. }) = (call.gpu, call.operands);
    let (query, key, value) = (call.read(query)?, call.read(key)?, call.read(value)?);
    let (output, [scores, weights]) = (call.room(output, false)?, call.scratch()?);
    for block in call.plan.blocks() {
        call.dots(&block, [&query, &key, &scores])?;
        let (grid, argument) = call.describe(&block);
        launch!(
            gpu,
            "attention",
            "attention_weights",
            grid,
            argument,
            call.mask,
            scores.buffer.address(),
            gpu.strided(weights.view())?,
            call.log_sum_exp,
        )?;
        call.mix_keys(&block, [&weights, &value, &output.matrices])?;
    }
    output.deliver(gpu)
}

pub(super) fn backward(
    gpu: &Cuda,
    operands: &Attention<CudaBuffer>,
    options: &AttentionOptions,
    gradients: &AttentionGradients<CudaBuffer>,
) -> Result<()> {
    let Attention { query, key, value, .. } = operands;
    let dtypes = [query.dtype, key.dtype, value.dtype, gradients.output.dtype];
    let calls = Call::parts(gpu, operands, options, &dtypes)?;
    calls.iter().try_for_each(|call| backward_part(call, gradients))
}

fn backward_part(call: &Call, gradients: &AttentionGradients<CudaBuffer>) -> Result<()> {
    let (gpu, &Attention { query, key, value, output, .. }) = (call.gpu, call.operands);
    let (query, key, value) = (call.read(query)?, call.read(key)?, call.read(value)?);
    let (doutput, dquery) = (call.read(gradients.output)?, call.room(gradients.query, false)?);
    let (dkey, dvalue) = (call.room_by_key(gradients.key)?, call.room_by_key(gradients.value)?);
    let ([scores, weights], [dweights, dscores]) = (call.scratch()?, call.scratch()?);
    for block in call.plan.blocks() {
        call.dots(&block, [&query, &key, &scores])?;
        call.dots(&block, [&doutput, &value, &dweights])?;
        let (grid, argument) = call.describe(&block);
        launch!(
            gpu,
            "attention",
            "attention_score_gradients",
            grid,
            argument,
            call.mask,
            scores.buffer.address(),
            dweights.buffer.address(),
            call.log_sum_exp,
            gpu.dense(output, output.numel())?,
            gpu.dense(gradients.output, output.numel())?,
            gpu.strided(weights.view())?,
            gpu.strided(dscores.view())?,
        )?;
        call.mix_keys(&block, [&dscores, &key, &dquery.matrices])?;
        call.mix_queries(&block, [&dscores, &query, &dkey.matrices])?;
        call.mix_queries(&block, [&weights, &doutput, &dvalue.matrices])?;
    }
    [dquery, dkey, dvalue].into_iter().try_for_each(|gradient| gradient.deliver(gpu))
}

/// The most that a call takes from the pool, if every operand must be copied to matrices.
pub(super) fn scratch_bytes<B>(
    kind: GpuKind,
    operands: &Attention<B>,
    options: &AttentionOptions,
    is_backward: bool,
) -> usize {
    let Sizes { batch, queries, keys, heads, kv_heads, width } = Sizes::of(operands);
    let dtype = factor_dtype(&[operands.query.dtype, operands.key.dtype, operands.value.dtype]);
    let (element, wide) = (dtype.size(), size_of::<f32>());
    // A score is f32, and then a factor in `dtype`, which an older card widens again.
    let score = wide + if dtype == DType::BF16 { element } else { 0 };
    let is_widened = kind == GpuKind::CudaWithoutBf16 && dtype == DType::BF16;

    let of_batch = |[batch, queries, keys]: [usize; 3]| {
        let sizes = [batch, kv_heads, heads / kv_heads, queries, keys];
        let plan = Plan::new(sizes, operands.causal, options.window, None);
        let (by_query, by_key) = (batch * queries * heads * width, batch * keys * kv_heads * width);
        let widened = if is_widened { wide * (plan.most_scores() + by_query + by_key) } else { 0 };
        let forward = 2 * (by_query + by_key) * element + score * plan.most_scores() + widened;
        let key_sum = if plan.splits_queries() { wide } else { element };
        let gradients = by_query * element + 2 * by_key * key_sum + score * plan.most_scores();
        forward + if is_backward { gradients } else { 0 }
    };
    let Some(samples) = &options.samples else { return of_batch([batch, queries, keys]) };
    let shapes = buckets::padded_shapes(samples, operands.causal).into_iter();
    shapes.map(|[samples, len]| of_batch([samples, len, len])).max().unwrap_or(0)
}
