//! Attention, block by block: cuBLAS's products, with one kernel of `attention.cu` between them.

mod blocks;
mod heads;

use blocks::{Block, Plan};
use heads::Heads;

use super::blas::LONGEST;
use super::matmul::{Operand, factor_dtype, multiply};
use super::operand::{Argument, Mask};
use super::runtime::{Grid, launch};
use super::{Cuda, CudaBuffer, CudaView};
use crate::Result;
use crate::accel::shapes::{attention_sizes, check_attention_gradients};
use crate::accel::{Accelerator, Attention, AttentionGradients, DType};
use crate::error::ensure;

/// The kernels' `Block`.
#[repr(C)]
struct BlockArgument {
    all_rows: usize,
    first_unit: usize,
    sizes: [u32; 9],
    causal: u32,
    drops: u32,
    scale: f32,
}

impl Argument for BlockArgument {}

/// What both directions know of one call.
struct Call<'a> {
    gpu: &'a Cuda,
    operands: &'a Attention<'a, CudaBuffer>,
    plan: Plan,
    /// Of the factors of every product.
    dtype: DType,
    log_sum_exp: u64,
    mask: Mask,
}

impl<'a> Call<'a> {
    /// `None` if there is no query.
    fn new(
        gpu: &'a Cuda,
        operands: &'a Attention<CudaBuffer>,
        factors: &[DType],
    ) -> Result<Option<Self>> {
        let Some(sizes @ [batch, kv_heads, group, queries, keys]) = attention_sizes(operands)?
        else {
            return Ok(None);
        };
        let Attention { query, log_sum_exp, causal, dropout, .. } = *operands;
        ensure!(
            query.shape[1..].iter().all(|&size| size <= LONGEST) && keys <= LONGEST,
            "attention",
            "{keys} keys for queries {:?} are past cuBLAS's limit of {LONGEST} on a side",
            query.shape
        );
        let statistics = log_sum_exp.dtype;
        ensure!(statistics == DType::F32, "attention", "log_sum_exp is f32, not {statistics}");
        Ok(Some(Self {
            gpu,
            operands,
            plan: Plan::new(sizes, causal),
            dtype: factor_dtype(factors),
            log_sum_exp: gpu.dense(log_sum_exp, batch * kv_heads * group * queries)?.address,
            mask: dropout.unwrap_or_default().into(),
        }))
    }

    fn read(&self, view: CudaView) -> Result<Operand> {
        Heads::read(self.gpu, view, self.plan.sizes[1], self.dtype)
    }

    /// Room for a result. It is f32 if several blocks add to it, so that it is rounded once.
    fn room(&self, view: CudaView, is_summed: bool) -> Result<Heads> {
        let dtype = if is_summed { DType::F32 } else { factor_dtype(&[self.dtype, view.dtype]) };
        Heads::room(self.gpu, view, self.plan.sizes[1], dtype)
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
        multiply(self.gpu, operands.each_ref(), block.queries.end < self.plan.sizes[3])
    }

    fn describe(&self, block: &Block) -> (Grid, BlockArgument) {
        let Attention { query, scale, causal, dropout, .. } = *self.operands;
        let ([_, kv_heads, group, queries, keys], width) = (self.plan.sizes, query.shape[3]);
        let (rows, columns, first_query) = (block.rows.len(), block.columns, block.queries.start);
        let sizes =
            [rows, first_query, columns, block.pitch(), kv_heads, group, queries, keys, width];
        let argument = BlockArgument {
            all_rows: block.units.len() * rows,
            first_unit: block.units.start,
            sizes: sizes.map(|size| size as u32),
            causal: causal.into(),
            drops: dropout.is_some().into(),
            scale,
        };
        (Grid::rows(argument.all_rows, columns.div_ceil(4)), argument)
    }
}

pub(super) fn attention(gpu: &Cuda, operands: Attention<CudaBuffer>) -> Result<()> {
    let Attention { query, key, value, output, .. } = operands;
    let dtypes = [query.dtype, key.dtype, value.dtype];
    let Some(call) = Call::new(gpu, &operands, &dtypes)? else { return Ok(()) };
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

pub(super) fn attention_backward(
    gpu: &Cuda,
    operands: Attention<CudaBuffer>,
    gradients: AttentionGradients<CudaBuffer>,
) -> Result<()> {
    let Attention { query, key, value, output, .. } = operands;
    let dtypes = [query.dtype, key.dtype, value.dtype, gradients.output.dtype];
    let Some(call) = Call::new(gpu, &operands, &dtypes)? else {
        gpu.fill(0.0, gradients.key)?;
        return gpu.fill(0.0, gradients.value);
    };
    check_attention_gradients(&operands, &gradients)?;
    let (query, key, value) = (call.read(query)?, call.read(key)?, call.read(value)?);
    let (doutput, dquery) = (call.read(gradients.output)?, call.room(gradients.query, false)?);
    let dkey = call.room(gradients.key, call.plan.splits_queries())?;
    let dvalue = call.room(gradients.value, call.plan.splits_queries())?;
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
