//! Attention in bf16 on tensor cores, with no scores in memory: when it applies, and which of its
//! kernels have earned trust. They are in `shaders/cuda/fused_attention`.

mod kernels;
mod schedule;
mod self_check;
pub(in crate::accel::cuda) mod variant;

use std::cell::RefCell;
use std::collections::HashMap;

use gradmesh_comms::notice;
use kernels::{BackwardScratch, Kernels};
use schedule::{Division, SampleTables};
use variant::{Pass, Variant};

use super::Sizes;
use crate::accel::cuda::{Cuda, CudaBuffer};
use crate::accel::{Attention, AttentionGradients, AttentionOptions, DType, View};
use crate::{Error, Result};

/// The first with bf16 on tensor cores and asynchronous copies.
const OLDEST_ARCHITECTURE: i32 = 80;
/// The kernels count in 32 bits, and add two counts of tokens.
const MOST_TOKENS: usize = 1 << 28;
const MOST_HEADS: usize = 1 << 16;

/// What a device keeps for fused attention.
pub(in crate::accel::cuda) struct FusedAttention {
    pub(super) is_allowed: bool,
    pub(super) is_checked: bool,
    card_has_it: bool,
    /// `None` for a variant that was turned down.
    variants: RefCell<HashMap<Variant, Option<Kernels>>>,
    sample_tables: RefCell<SampleTables>,
}

impl FusedAttention {
    pub fn new(architecture: i32) -> Self {
        Self {
            is_allowed: true,
            is_checked: true,
            card_has_it: architecture >= OLDEST_ARCHITECTURE,
            variants: RefCell::default(),
            sample_tables: RefCell::default(),
        }
    }
}

/// The variant that takes these operands, on a card that has any.
fn variant_for<B>(
    operands: &Attention<B>,
    options: &AttentionOptions,
    gradients: Option<&AttentionGradients<B>>,
) -> Option<Variant> {
    // A buffer starts at a multiple of 16 bytes, and the kernels move 16 at a time.
    let suits = |view: View<B>| view.dtype == DType::BF16 && view.offset.is_multiple_of(8);
    let all_suit = [operands.query, operands.key, operands.value, operands.output].map(suits)
        == [true; 4]
        && gradients.is_none_or(|d| [d.output, d.query, d.key, d.value].map(suits) == [true; 4]);
    let Sizes { queries, keys, heads, width, .. } = Sizes::of(operands);
    let fits = queries.max(keys) <= MOST_TOKENS && heads <= MOST_HEADS;
    let (soft_cap, dropout) = (options.soft_cap.is_some(), operands.dropout.is_some());
    (all_suit && fits && Variant::WIDTHS.contains(&width)).then_some(Variant {
        width,
        soft_cap,
        dropout,
    })
}

/// `None` if no variant takes these operands.
pub(super) fn scratch_bytes<B>(
    operands: &Attention<B>,
    options: &AttentionOptions,
    gradients: Option<&AttentionGradients<B>>,
) -> Option<usize> {
    let (variant, sizes) = (variant_for(operands, options, gradients)?, Sizes::of(operands));
    if gradients.is_none() {
        return Some(0);
    }
    let by_key = Division::new(variant, Pass::KeyGradients, sizes, options.samples.as_ref());
    let BackwardScratch { statistics, partial_sums } = BackwardScratch::new(sizes, &by_key);
    Some((statistics + partial_sums) * size_of::<f32>())
}

/// The kernels for these operands, or `None` if cuBLAS must take them.
pub(super) fn kernels_for(
    gpu: &Cuda,
    operands: &Attention<CudaBuffer>,
    options: &AttentionOptions,
    gradients: Option<&AttentionGradients<CudaBuffer>>,
) -> Result<Option<Kernels>> {
    let state = &gpu.runtime.fused_attention;
    let variant = variant_for(operands, options, gradients);
    let Some(variant) = variant.filter(|_| state.is_allowed && state.card_has_it) else {
        return Ok(None);
    };
    if let Some(&kernels) = state.variants.borrow().get(&variant) {
        return Ok(kernels);
    }
    let kernels = match state.is_checked {
        true => load_checked(gpu, variant)?,
        false => Some(Kernels::load(gpu, variant)?),
    };
    state.variants.borrow_mut().insert(variant, kernels);
    Ok(kernels)
}

/// `None`, after a warning, if the kernels do not build or do not give cuBLAS's results.
fn load_checked(gpu: &Cuda, variant: Variant) -> Result<Option<Kernels>> {
    let context = &gpu.runtime.context;
    let problem = match Kernels::load(gpu, variant) {
        Ok(kernels) => match self_check::first_difference(gpu, &kernels) {
            Ok(None) => return Ok(Some(kernels)),
            Ok(Some(difference)) => difference,
            Err(Error::Device(failure)) => {
                return Err(Error::Device(format!(
                    "{failure}, while checking fused attention; `--no-fused-attention` avoids it"
                )));
            }
            Err(other) => return Err(other),
        },
        Err(error) => error.to_string(),
    };
    // After a failure of the device itself, there is nothing to fall back on.
    context.enter()?;
    notice::warning(&format!(
        "fused attention for {variant} is turned off on {}: {problem}. Attention runs on \
         cuBLAS instead, which is right but several times slower. Please report this.",
        context.card
    ));
    Ok(None)
}
