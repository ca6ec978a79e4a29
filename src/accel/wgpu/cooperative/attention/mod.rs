//! Attention in bf16 on cooperative matrices: when it applies, and which variants have earned trust.

pub(super) mod call;
pub(super) mod variant;

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;

use call::Call;
use variant::Variant;

use super::offer::{Factor, Matrices};
use super::{Policy, product, verdict};
use crate::Result;
use crate::accel::gpu::attention_trial::{Trial, TrialArrays};
use crate::accel::shapes::{attention_sizes, check_attention_gradients, check_attention_options};
use crate::accel::wgpu::{Wgpu, WgpuBuffer, WgpuView, attention as plain};
use crate::accel::{Attention, AttentionGradients, AttentionOptions, DType};

/// Fewer queries leave most of a tile empty, as in generation.
const FEWEST_QUERIES: usize = 64;
/// The most tokens, over all heads, that stream past one workgroup, on a GPU and on a software
/// driver. A watchdog bounds the first, and the limit on a thread's loop iterations the second.
const MOST_STREAMED: [usize; 2] = [1 << 19, 1 << 11];
/// The batch, the tokens, the heads and the key heads to time on a GPU, and on a software driver.
const TIMED_SIZES: [[usize; 4]; 2] = [[2, 1024, 16, 8], [1, 128, 2, 1]];
const TIMED_WIDTH: usize = 64;

#[derive(Default)]
pub(super) struct Choice {
    /// `None` if the plain kernels stay.
    winner: OnceCell<Option<Matrices>>,
    /// Whether each variant gave the plain kernels' results.
    matches: RefCell<HashMap<Variant, bool>>,
}

/// Those that attention takes. It tries them only where products have.
pub(super) fn matrices(gpu: &Wgpu) -> Result<Option<Matrices>> {
    let choice = &gpu.cooperative.attention;
    if let Some(&known) = choice.winner.get() {
        return Ok(known);
    }
    let winner = match product::matrices(gpu, Factor::F16)? {
        Some(matrices) if gpu.cooperative.policy != Policy::Always => {
            verdict::choose(gpu, || timed(gpu, matrices))?
        }
        untimed => untimed,
    };
    Ok(*choice.winner.get_or_init(|| winner))
}

/// One variant's speed stands for all.
fn timed(gpu: &Wgpu, matrices: Matrices) -> Result<Option<Matrices>> {
    let variant = Variant { matrices, width: TIMED_WIDTH, soft_cap: false, dropout: false };
    if !variant.fits(gpu) {
        return Ok(None);
    }
    let race = || {
        let [batch, tokens, heads, kv_heads] = TIMED_SIZES[usize::from(gpu.adapter.is_software())];
        let trial = Trial::causal([batch, tokens, heads, TIMED_WIDTH], kv_heads);
        let arrays = trial.arrays(gpu)?;
        verdict::race(gpu, &[variant], verdict::LEAST_GAIN, |rival| {
            both_passes(gpu, rival, &arrays)
        })
    };
    let check = || is_right(gpu, variant);
    let winner = verdict::kept_winner(gpu, &[variant], &[variant.shader()], check, race)?;
    Ok(winner.map(|variant| variant.matrices))
}

/// With `variant`, or else with the plain kernels.
fn both_passes(
    gpu: &Wgpu,
    variant: Option<Variant>,
    arrays: &TrialArrays<WgpuBuffer>,
) -> Result<()> {
    let (operands, options, gradients) = arrays.views();
    let Some(variant) = variant else {
        plain::attention(gpu, Attention { ..operands }, options)?;
        return plain::attention_backward(gpu, operands, options, gradients);
    };
    let call = Call::new(gpu, variant, &operands, options)?;
    call.forward()?;
    call.backward(&gradients)
}

fn is_right(gpu: &Wgpu, variant: Variant) -> Result<bool> {
    let matches = &gpu.cooperative.attention.matches;
    if let Some(&known) = matches.borrow().get(&variant) {
        return Ok(known);
    }
    let first_difference = || {
        for trial in Trial::for_checks(variant.width, variant.soft_cap, variant.dropout)? {
            let [candidate, reference] = [Some(variant), None]
                .map(|which| trial.results(gpu, |arrays| both_passes(gpu, which, arrays)));
            if let Some(difference) = candidate?.difference_from(&reference?, "the plain kernel") {
                return Ok(Some(difference));
            }
        }
        Ok(None)
    };
    // Running out of memory is an error here: other ranks already count on this one's choice.
    let is_right = verdict::aside(gpu, || verdict::matched(gpu, variant, first_difference()))?;
    matches.borrow_mut().insert(variant, is_right);
    Ok(is_right)
}

/// `None` if the plain kernels must take these operands.
fn call_for<'a>(
    gpu: &'a Wgpu,
    operands: &Attention<WgpuBuffer>,
    options: &'a AttentionOptions,
    gradients: &[WgpuView],
) -> Result<Option<Call<'a>>> {
    let Some([batch, _, group, queries, keys]) = attention_sizes(operands)? else {
        return Ok(None);
    };
    check_attention_options(options, [batch, queries, keys], operands.causal)?;
    let Attention { query, key, value, output, log_sum_exp, dropout, .. } = *operands;
    let suits = |view: &WgpuView| {
        view.dtype == DType::BF16
            && view.offset.is_multiple_of(4)
            && view.numel() * view.dtype.size() <= gpu.window_bytes()
    };
    let longest_sample =
        options.samples.as_ref().and_then(|all| all.ranges().map(|sample| sample.len()).max());
    let streamed = longest_sample.map_or(keys.max(queries * group), |longest| longest * group);
    let applies = [query, key, value, output].iter().chain(gradients).all(suits)
        && log_sum_exp.dtype == DType::F32
        && Variant::WIDTHS.contains(&query.shape[3])
        && streamed <= MOST_STREAMED[usize::from(gpu.adapter.is_software())]
        && (queries >= FEWEST_QUERIES || gpu.cooperative.policy == Policy::Always);
    let Some(matrices) = (if applies { matrices(gpu)? } else { None }) else { return Ok(None) };
    let (soft_cap, dropout) = (options.soft_cap.is_some(), dropout.is_some());
    let variant = Variant { matrices, width: query.shape[3], soft_cap, dropout };
    if !variant.fits(gpu) || !is_right(gpu, variant)? {
        return Ok(None);
    }
    Call::new(gpu, variant, operands, options).map(Some)
}

/// On cooperative matrices where they apply, and else with the plain kernel.
pub(in crate::accel::wgpu) fn attention(
    gpu: &Wgpu,
    operands: Attention<WgpuBuffer>,
    options: &AttentionOptions,
) -> Result<()> {
    match call_for(gpu, &operands, options, &[])? {
        Some(call) => call.forward(),
        None => plain::attention(gpu, operands, options),
    }
}

/// As for [`attention`].
pub(in crate::accel::wgpu) fn attention_backward(
    gpu: &Wgpu,
    operands: Attention<WgpuBuffer>,
    options: &AttentionOptions,
    gradients: AttentionGradients<WgpuBuffer>,
) -> Result<()> {
    let AttentionGradients { output, query, key, value } = gradients;
    let Some(call) = call_for(gpu, &operands, options, &[output, query, key, value])? else {
        return plain::attention_backward(gpu, operands, options, gradients);
    };
    check_attention_gradients(&operands, &gradients)?;
    call.backward(&gradients)
}
