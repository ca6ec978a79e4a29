//! Attention, in memory linear in the sequence. `attention_tiles.wgsl` describes its tiles.

mod plan;
mod visibility;

use plan::{COLUMNS, Pass, Plan, WIDEST_HEAD, Window};
use visibility::Visibility;

use super::kernel::Kernel;
use super::memory::lock;
use super::operand::Operand;
use super::source::{Form, shader};
use super::{Wgpu, WgpuBuffer, WgpuView};
use crate::Result;
use crate::accel::shapes::{attention_sizes, check_attention_gradients, check_attention_options};
use crate::accel::{
    Accelerator, Attention, AttentionGradients, AttentionOptions, DType, DropoutMask,
};
use crate::error::ensure;

pub(super) fn attention(
    gpu: &Wgpu,
    operands: Attention<WgpuBuffer>,
    options: &AttentionOptions,
) -> Result<()> {
    let Some(call) = Call::new(gpu, &operands, options)? else { return Ok(()) };
    let [query, key, value] = call.inputs([operands.query, operands.key, operands.value])?;
    let logs = call.statistics(operands.log_sum_exp)?;
    let out = call.room_for(operands.output)?;
    let by_query = [call.by_head(&query), call.by_head(&out), logs];
    let by_key = [&key, &value].map(|operand| call.by_head(operand));
    call.each_window::<5>(Pass::Forward, &by_query, &by_key, |window, operands| {
        let [query, out, logs, key, value] = &operands;
        let parts = call.plan.parts(window, gpu.window_bytes());
        let samples = call.samples(Pass::Forward, window);
        let attend = |out: &Operand, logs: &Operand| {
            let part_keys = window.keys().len().div_ceil(parts).next_multiple_of(COLUMNS);
            let kernel = call.kernel(Pass::Forward, window, parts, &samples, [query, key, value]);
            with_results(kernel, out, logs)
                .uint("part_keys", part_keys)
                .run_groups(call.plan.groups(Pass::Forward, window) * parts)
        };
        let continues = call.plan.continues(Pass::Forward, window);
        if parts == 1 && !continues {
            return attend(out, logs);
        }
        let stacked = |count: usize, like: &Operand| {
            gpu.scratch(DType::F32, &[&[count * like.shape[0]], &like.shape[1..]].concat())
        };
        let log_count = parts + usize::from(continues);
        let (part_outputs, part_logs) = (stacked(parts, out)?, stacked(log_count, logs)?);
        attend(&part_outputs, &part_logs)?;
        if continues {
            let last = part_logs.narrow(0, &(parts * logs.shape[0]..part_logs.shape[0]));
            gpu.copy(logs.view(), last.view())?;
        }
        with_results(gpu.kernel(shader!("attention_merge"), "attention_merge", 4), out, logs)
            .input("part_outputs", &part_outputs)
            .bind("part_logs", &part_logs, Form::Scalars, false)
            .uints("sizes", &logs.shape, 1)
            .uint("width", call.plan.vectors)
            .uint("parts", parts)
            .uint("logs", log_count)
            .run_threads(out.numel() / 4)
    })?;
    call.deliver(&out, operands.output)
}

fn with_results<'a>(kernel: Kernel<'a>, out: &'a Operand, logs: &'a Operand) -> Kernel<'a> {
    (kernel.output("out", out).uints("out_strides", &row_strides(out), 0))
        .bind("log_sum_exp", logs, Form::Scalars, true)
        .uints("statistic_strides", &logs.strides, 0)
}

pub(super) fn attention_backward(
    gpu: &Wgpu,
    operands: Attention<WgpuBuffer>,
    options: &AttentionOptions,
    gradients: AttentionGradients<WgpuBuffer>,
) -> Result<()> {
    let Some(call) = Call::new(gpu, &operands, options)? else {
        gpu.fill(0.0, gradients.key)?;
        return gpu.fill(0.0, gradients.value);
    };
    let Attention { query, key, value, output, log_sum_exp, .. } = operands;
    check_attention_gradients(&operands, &gradients)?;
    let inputs = call.inputs([query, key, value, output, gradients.output])?;
    let [query, key, value, output, doutput] = inputs.map(|operand| call.by_head(&operand));
    let statistics =
        call.backward_statistics([&call.statistics(log_sum_exp)?, &output, &doutput])?;
    let (by_query, by_key) = ([query, doutput, statistics], [key, value]);

    let run =
        |pass, window: &Window, shared: [&Operand; 5], results: &[(&'static str, &Operand)]| {
            let [query, doutput, statistics, key, value] = shared;
            let samples = call.samples(pass, window);
            let mut kernel = (call.kernel(pass, window, 1, &samples, [query, key, value]))
                .input("doutput", doutput)
                .bind("statistics", statistics, Form::Scalars, false)
                .uints("statistic_strides", &statistics.strides[..4], 0)
                .uint("accumulate", call.plan.continues(pass, window).into());
            for &(name, result) in results {
                kernel = kernel.output(name, result);
            }
            kernel.run_groups(call.plan.groups(pass, window))
        };

    // The block frees the room for this result before the others take theirs.
    {
        let dquery = call.room_for(gradients.query)?;
        let by_query = [&by_query[..], &[call.by_head(&dquery)]].concat();
        call.each_window::<6>(Pass::Queries, &by_query, &by_key, |window, operands| {
            let [query, doutput, statistics, dquery, key, value] = &operands;
            let shared = [query, doutput, statistics, key, value];
            run(Pass::Queries, window, shared, &[("dquery", dquery)])
        })?;
        call.deliver(&dquery, gradients.query)?;
    }

    let (dkey, dvalue) = (call.room_for(gradients.key)?, call.room_for(gradients.value)?);
    let by_key = [by_key, [&dkey, &dvalue].map(|operand| call.by_head(operand))].concat();
    call.each_window::<7>(Pass::Keys, &by_query, &by_key, |window, operands| {
        let [query, doutput, statistics, key, value, dkey, dvalue] = &operands;
        let shared = [query, doutput, statistics, key, value];
        run(Pass::Keys, window, shared, &[("dkey", dkey), ("dvalue", dvalue)])
    })?;
    call.deliver(&dkey, gradients.key)?;
    call.deliver(&dvalue, gradients.value)
}

/// The strides of an operand [by head](Call::by_head), in vectors.
fn row_strides(operand: &Operand) -> [usize; 4] {
    std::array::from_fn(|dim| operand.strides[dim] / 4)
}

fn dense(view: WgpuView) -> Result<Operand> {
    Operand::dense(view, view.shape)
}

/// What the dispatches of one call share.
struct Call<'a> {
    gpu: &'a Wgpu,
    plan: Plan,
    scale: f32,
    soft_cap: Option<f32>,
    dropout: Option<DropoutMask>,
    /// [`Visibility::sample_starts`]. With no samples it is one word to bind, which is never read.
    sample_starts: Operand,
}

/// The samples that hold the rows of a window. There are none unless samples lie end to end.
struct Samples {
    first: usize,
    /// The first token of each, and then the end of the last.
    starts: Operand,
}

impl<'a> Call<'a> {
    /// `None` if there is no query.
    fn new(
        gpu: &'a Wgpu,
        operands: &Attention<WgpuBuffer>,
        options: &AttentionOptions,
    ) -> Result<Option<Self>> {
        let Some(sizes @ [batch, _, _, queries, keys]) = attention_sizes(operands)? else {
            return Ok(None);
        };
        let Attention { query, scale, causal, dropout, .. } = *operands;
        check_attention_options(options, [batch, queries, keys], causal)?;
        let width = query.shape[3];
        ensure!(
            width <= WIDEST_HEAD,
            "attention",
            "a head of width {width} is past wgpu's limit of {WIDEST_HEAD}"
        );
        let visibility = Visibility::new([queries, keys], causal, options);
        let starts = &visibility.sample_starts;
        let sample_starts = gpu.scratch(DType::U32, &[starts.len().max(1)])?;
        gpu.write(&sample_starts.buffer, 0, bytemuck::cast_slice(starts))?;
        Ok(Some(Self {
            gpu,
            plan: Plan { sizes, vectors: width.div_ceil(4), visibility },
            scale,
            soft_cap: options.soft_cap,
            dropout,
            sample_starts,
        }))
    }

    /// The kernels read whole vectors, all of f32 or all of bf16, so they have few variants. Any
    /// other input is copied to f32, and padded with zeros.
    fn inputs<const N: usize>(&self, views: [WgpuView; N]) -> Result<[Operand; N]> {
        let operands = views.map(dense).into_iter().collect::<Result<Vec<_>>>()?;
        let is_ready =
            |operand: &Operand, dtype| operand.dtype == dtype && operand.is_vectorizable();
        let all_bf16 = operands.iter().all(|operand| is_ready(operand, DType::BF16));
        let prepare = |operand: Operand| {
            if all_bf16 || is_ready(&operand, DType::F32) {
                return Ok(operand);
            }
            let padded = self.padded(&operand)?;
            if padded.shape != operand.shape {
                self.gpu.fill(0.0, padded.view())?;
            }
            self.gpu.copy(operand.view(), padded.narrow(3, &(0..operand.shape[3])).view())?;
            Ok(padded)
        };
        let prepared = operands.into_iter().map(prepare).collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|index| prepared[index].clone()))
    }

    fn padded(&self, like: &Operand) -> Result<Operand> {
        self.gpu.scratch(DType::F32, &[&like.shape[..3], &[4 * self.plan.vectors]].concat())
    }

    /// Whole vectors of f32, where a result builds up until it is [delivered](Self::deliver).
    fn room_for(&self, result: WgpuView) -> Result<Operand> {
        let operand = dense(result)?;
        if operand.dtype == DType::F32 && operand.is_vectorizable() {
            Ok(operand)
        } else {
            self.padded(&operand)
        }
    }

    fn deliver(&self, room: &Operand, result: WgpuView) -> Result<()> {
        if room.buffer.is(result.buffer) {
            return Ok(());
        }
        self.gpu.copy(room.narrow(3, &(0..result.shape[3])).view(), result)
    }

    /// `[batch, positions, heads, width]` as `[batch, kv_heads, group, positions, width]`.
    fn by_head(&self, operand: &Operand) -> Operand {
        let (shape, kv_heads) = (&operand.shape, self.plan.sizes[1]);
        let mut by_head =
            operand.reshaped(&[shape[0], shape[1], kv_heads, shape[2] / kv_heads, shape[3]]);
        by_head.shape[1..4].rotate_left(1);
        by_head.strides[1..4].rotate_left(1);
        by_head
    }

    /// A number for each query, as `[batch, kv_heads, group, queries]`.
    fn statistics(&self, view: WgpuView) -> Result<Operand> {
        ensure!(
            view.dtype == DType::F32,
            "attention",
            "its log-sum-exp is f32, not {}",
            view.dtype
        );
        Operand::dense(view, &self.plan.sizes[..4])
    }

    /// For each query, its log-sum-exp and the mean of its weights' gradients. They share an operand,
    /// because the keys' gradients take all 8 bindings that every adapter has.
    fn backward_statistics(&self, [logs, output, doutput]: [&Operand; 3]) -> Result<Operand> {
        let (gpu, [batch, kv_heads, group, queries, _]) = (self.gpu, self.plan.sizes);
        let statistics = gpu.scratch(DType::F32, &[batch, kv_heads, group, queries, 2])?;
        gpu.each_window(
            [batch, kv_heads, group, queries],
            |window| [logs, output, doutput, &statistics].map(|operand| operand.part(window)),
            |_, [logs, output, doutput, statistics]| {
                (gpu.kernel(shader!("attention_statistics"), "attention_statistics", 4))
                    .input("output", &output)
                    .input("doutput", &doutput)
                    .uints("out_strides", &row_strides(&output), 0)
                    .bind("log_sum_exp", &logs, Form::Scalars, false)
                    .with_strides()
                    .bind("statistics", &statistics, Form::Scalars, true)
                    .uints("statistic_strides", &statistics.strides[..4], 0)
                    .uints("sizes", &logs.shape, 1)
                    .uint("width", self.plan.vectors)
                    .teams(4 * self.plan.vectors)?
                    .run_teams(logs.numel())
            },
        )?;
        Ok(statistics)
    }

    fn samples(&self, pass: Pass, window: &Window) -> Samples {
        let rows = if pass == Pass::Keys { window.keys() } else { window.queries() };
        let samples = self.plan.visibility.samples_of(rows);
        let starts = self.sample_starts.narrow(0, &(samples.start..samples.end + 1));
        Samples { first: samples.start, starts }
    }

    /// Calls `run` on each window that has work, with its parts of `by_query` and then of `by_key`.
    fn each_window<const N: usize>(
        &self,
        pass: Pass,
        by_query: &[Operand],
        by_key: &[Operand],
        mut run: impl FnMut(&Window, [Operand; N]) -> Result<()>,
    ) -> Result<()> {
        let cut = |Window([samples, kv_heads, group, queries, keys]): Window| {
            let of_queries = [samples.clone(), kv_heads.clone(), group, queries];
            let of_keys = [samples, kv_heads, 0..1, keys];
            std::array::from_fn(|index| match by_query.get(index) {
                Some(operand) => operand.part(&of_queries),
                None => by_key[index - by_query.len()].part(&of_keys),
            })
        };
        for piece in self.plan.pieces(pass) {
            self.gpu.each_window(
                piece.sizes(),
                |ranges| cut(piece.part(ranges)),
                |ranges, operands| {
                    let window = piece.part(ranges);
                    let adds_nothing = self.plan.trimmed(pass, window.clone()).is_none();
                    if adds_nothing { Ok(()) } else { run(&window, operands) }
                },
            )?;
            // Each score takes several products of that width.
            let work = self.plan.work(pass, &piece).saturating_mul(4);
            lock(&self.gpu.memory.batch).add_work(&self.gpu.memory.driver, work)?;
        }
        Ok(())
    }

    fn kernel<'b>(
        &self,
        pass: Pass,
        window: &Window,
        parts: usize,
        samples: &'b Samples,
        [query, key, value]: [&'b Operand; 3],
    ) -> Kernel<'b>
    where
        'a: 'b,
    {
        let name = match pass {
            Pass::Forward => "attention",
            Pass::Queries => "attention_dquery",
            Pass::Keys => "attention_dkey",
        };
        let (plan, [_, _, group, queries, _]) = (&self.plan, self.plan.sizes);
        let [sample, kv_head, head, first_query, key_column] =
            window.0.clone().map(|range| range.start);
        let (visibility, mask) = (&plan.visibility, self.dropout.unwrap_or_default());
        let sample_count = samples.starts.numel() - 1;
        // The rows that each head has in dropout's mask.
        let head_rows = if sample_count > 0 { mask.row_pitch as usize } else { queries };
        let first_row = (kv_head * group + head) * head_rows + first_query;
        let kernel = self.gpu.kernel(shader!("attention"), name, 4);
        // SAFETY: these three kernels stay in bounds whatever their operands hold:
        // - A slot of workgroup memory comes from a thread's band and seat, a vector below `BAND`
        //   and a column below `COLUMNS`, or below `TILE` in one half. Other arrays have constant
        //   indices, and a vector is indexed only by a seat below `row_count`, which is at most 4.
        // - An element of an operand comes from a workgroup below `p.groups`, a row clamped to the
        //   last, a column that `columns_before` clamps, and a vector below `p.width`. Those bounds
        //   are the shapes of the bound operands. Operands that share strides are dense and of one
        //   shape, as `attention_sizes` and `check_attention_gradients` ensure, and an `Operand`
        //   lies within its buffer.
        // - The search of `sample_starts` ends at `p.samples`, its last index.
        let kernel = unsafe { kernel.without_bounds_checks() };
        (kernel.threads(window.threads(pass)))
            .constant("CHUNKS", plan.chunks(pass, window))
            .input("query", query)
            .input("key", key)
            .input("value", value)
            .bind("sample_starts", &samples.starts, Form::Ids, false)
            .uints("sizes", &query.shape[..4], 1)
            .uints("query_strides", &row_strides(query), 0)
            .uints("key_strides", &row_strides(key), 0)
            .uint("keys", window.keys().len())
            .uint("first_key", window.keys().start)
            .uint("first_query", visibility.position(first_query))
            .uint("samples", sample_count)
            .uint("causal", visibility.causal.into())
            .uint("window", visibility.window)
            .uint("width", plan.vectors)
            .uint("slices", plan.slices(pass))
            .uint("groups", plan.groups(pass, window) * parts)
            .float("scale", self.scale)
            .float("soft_cap", self.soft_cap.unwrap_or(0.0))
            .constant("DROPS", self.dropout.is_some())
            .mask(mask, [sample + samples.first, first_row, key_column])
            .uint("whole_group", group)
            .uint("head_rows", head_rows)
    }
}
