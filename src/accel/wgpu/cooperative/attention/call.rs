//! The dispatches of one call of cooperative attention.

use std::ops::Range;

use super::variant::Variant;
use crate::Result;
use crate::accel::wgpu::kernel::Kernel;
use crate::accel::wgpu::memory::lock;
use crate::accel::wgpu::operand::Operand;
use crate::accel::wgpu::source::Form;
use crate::accel::wgpu::{Wgpu, WgpuBuffer, WgpuView};
use crate::accel::{
    Accelerator, Attention, AttentionGradients, AttentionOptions, DType, DropoutMask,
};

/// The multiplications of one dispatch. Matrix units end them well before a watchdog of 2 s.
const MOST_WORK: usize = 1 << 36;
/// The products of tiles in the pass that has most.
const PRODUCTS: usize = 4;

/// Whose tokens a pass keeps as its rows. The other's stream past.
#[derive(Clone, Copy, PartialEq)]
enum Rows {
    Queries,
    Keys,
}

pub(in crate::accel::wgpu::cooperative) struct Call<'a> {
    gpu: &'a Wgpu,
    variant: Variant,
    query: Operand,
    key: Operand,
    value: Operand,
    output: Operand,
    log_sum_exp: Operand,
    scale: f32,
    causal: bool,
    dropout: Option<DropoutMask>,
    options: &'a AttentionOptions,
}

fn dense(view: WgpuView) -> Result<Operand> {
    Operand::dense(view, view.shape)
}

impl<'a> Call<'a> {
    pub fn new(
        gpu: &'a Wgpu,
        variant: Variant,
        operands: &Attention<WgpuBuffer>,
        options: &'a AttentionOptions,
    ) -> Result<Self> {
        let Attention { query, key, value, output, log_sum_exp, scale, causal, dropout } =
            *operands;
        Ok(Self {
            gpu,
            variant,
            query: dense(query)?,
            key: dense(key)?,
            value: dense(value)?,
            output: dense(output)?,
            log_sum_exp: Operand::dense(log_sum_exp, &[query.numel() / variant.width])?,
            scale,
            causal,
            dropout,
            options,
        })
    }

    pub fn forward(&self) -> Result<()> {
        let tiles = self.tiles(Rows::Queries)?;
        self.run(Rows::Queries, &tiles, || self.forward_kernel(&tiles))
    }

    pub fn backward(&self, gradients: &AttentionGradients<WgpuBuffer>) -> Result<()> {
        let gradients = Gradients::new(self, gradients)?;
        for rows in [Rows::Queries, Rows::Keys] {
            let tiles = self.tiles(rows)?;
            self.run(rows, &tiles, || self.backward_kernel(rows, &tiles, &gradients))?;
        }
        Ok(())
    }

    /// The names and the WGSL of the kernels of both passes, for workgroups of `threads`.
    pub fn sources(
        &self,
        gradients: &AttentionGradients<WgpuBuffer>,
        threads: usize,
    ) -> Result<[(&'static str, String); 3]> {
        let (gradients, tiles) = (Gradients::new(self, gradients)?, self.tiles(Rows::Queries)?);
        let [of_queries, of_keys] =
            [Rows::Queries, Rows::Keys].map(|rows| self.backward_kernel(rows, &tiles, &gradients));
        Ok([self.forward_kernel(&tiles), of_queries, of_keys]
            .map(|kernel| with_groups(kernel, &(0..0)).threads(threads).source()))
    }

    /// The first token of each sample, with its counts of queries and of keys.
    fn samples(&self) -> Vec<[usize; 3]> {
        match &self.options.samples {
            Some(all) => {
                all.ranges().map(|sample| [sample.start, sample.len(), sample.len()]).collect()
            }
            None => vec![[0, self.query.shape[1], self.key.shape[1]]],
        }
    }

    /// `[tiles, 5]`: for each workgroup of one head, its sample's number, that sample, and its first row.
    fn tiles(&self, rows: Rows) -> Result<Operand> {
        let mut tiles = Vec::new();
        for (sample, [start, queries, keys]) in self.samples().into_iter().enumerate() {
            let firsts =
                (0..if rows == Rows::Keys { keys } else { queries }).step_by(self.variant.rows());
            tiles.extend(
                firsts.map(|first| [sample, start, queries, keys, first].map(|n| n as u32)),
            );
        }
        // Under a causal mask the last queries have most work, and so start first.
        if rows == Rows::Queries {
            tiles.reverse();
        }
        let table = self.gpu.scratch(DType::U32, &[tiles.len(), 5])?;
        self.gpu.write(&table.buffer, 0, bytemuck::cast_slice(tiles.as_flattened()))?;
        Ok(table)
    }

    /// Runs a workgroup for each tile of each head, in as many dispatches as their work needs.
    fn run<'k>(&self, rows: Rows, tiles: &Operand, kernel: impl Fn() -> Kernel<'k>) -> Result<()> {
        let (batch, heads, kv_heads) =
            (self.query.shape[0], self.query.shape[2], self.key.shape[2]);
        let (units, heads_of_a_unit) =
            if rows == Rows::Keys { (kv_heads, heads / kv_heads) } else { (heads, 1) };
        let longest =
            self.samples().iter().fold(1, |most, sample| most.max(sample[1]).max(sample[2]));
        let work = PRODUCTS * self.variant.rows() * self.variant.width * longest * heads_of_a_unit;
        let (groups, at_once) = (batch * units * tiles.shape[0], (MOST_WORK / work).max(1));
        (0..groups).step_by(at_once).try_for_each(|first| {
            let dispatched = first..groups.min(first + at_once);
            with_groups(kernel(), &dispatched).run_groups(dispatched.len())?;
            lock(&self.gpu.memory.batch).add_work(&self.gpu.memory.driver, work * dispatched.len())
        })
    }

    fn kernel<'k>(&'k self, name: &'static str, tiles: &'k Operand) -> Kernel<'k> {
        let (queries, keys) = (self.query.shape[1], self.key.shape[1]);
        let mask = self.dropout.unwrap_or_default();
        let mask_rows =
            if self.options.samples.is_some() { mask.row_pitch as usize } else { queries };
        (self.gpu.cooperative_kernel(self.variant.shader(), name))
            .threads(Variant::threads(self.gpu))
            .constant("SOFT_CAP", self.variant.soft_cap)
            .constant("DROPOUT", self.variant.dropout)
            .input("query", &self.query)
            .input("key", &self.key)
            .input("value", &self.value)
            .bind("tiles", tiles, Form::Ids, false)
            .uint("tile_count", tiles.shape[0])
            .uint("column_step", self.variant.matrices.side)
            .uint("queries", queries)
            .uint("keys", keys)
            .uint("heads", self.query.shape[2])
            .uint("kv_heads", self.key.shape[2])
            .uint("causal", self.causal.into())
            .uint("window", self.options.window.unwrap_or(keys).min(keys))
            .float("scale", self.scale)
            .float("soft_cap", self.options.soft_cap.unwrap_or(1.0))
            .mask(mask, [0; 3])
            .uint("mask_rows", mask_rows)
    }

    fn forward_kernel<'k>(&'k self, tiles: &'k Operand) -> Kernel<'k> {
        (self.kernel("cooperative_attention", tiles).output("output", &self.output)).bind(
            "log_sum_exp",
            &self.log_sum_exp,
            Form::Scalars,
            true,
        )
    }

    fn backward_kernel<'k>(
        &'k self,
        rows: Rows,
        tiles: &'k Operand,
        gradients: &'k Gradients,
    ) -> Kernel<'k> {
        let start = |name| {
            (self.kernel(name, tiles).input("doutput", &gradients.output))
                .bind("log_sum_exp", &self.log_sum_exp, Form::Scalars, false)
                .bind("means", &gradients.means, Form::Scalars, rows == Rows::Queries)
        };
        match rows {
            Rows::Queries => (start("cooperative_dquery").input("output", &self.output))
                .output("dquery", &gradients.query),
            Rows::Keys => (start("cooperative_dkeys").output("dkey", &gradients.key))
                .output("dvalue", &gradients.value),
        }
    }
}

fn with_groups<'k>(kernel: Kernel<'k>, groups: &Range<usize>) -> Kernel<'k> {
    kernel.uint("first_group", groups.start).uint("end_group", groups.end)
}

struct Gradients {
    output: Operand,
    query: Operand,
    key: Operand,
    value: Operand,
    /// For each query, the mean of its weights' gradients. The first pass leaves them for the second.
    means: Operand,
}

impl Gradients {
    fn new(call: &Call, views: &AttentionGradients<WgpuBuffer>) -> Result<Self> {
        Ok(Self {
            output: dense(views.output)?,
            query: dense(views.query)?,
            key: dense(views.key)?,
            value: dense(views.value)?,
            means: call.gpu.scratch(DType::F32, &call.log_sum_exp.shape)?,
        })
    }
}
