//! The gated delta rule, as batched f32 products over all the chunks and heads of a slab.
//!
//! Within a chunk that starts from the state `S`, the rule is linear in `S`:
//!
//! ```text
//! updates = inverse·(beta ∘ V) + erasures·S,  erasures = inverse·(beta ∘ −from_start ∘ K)
//! out     = (from_start ∘ Q)·S + scores·updates
//! next S  = transition·S + (to_end ∘ K)ᵀ·inverse·(beta ∘ V)
//! ```
//!
//! where `transition = the chunk's decay·I + (to_end ∘ K)ᵀ·erasures`, and `∘` scales rows. So only
//! one product for each chunk has to wait for the chunk before. A sample's start is a decay of 0.

mod chunks;
mod gradients;
mod matrices;
mod slab;

use chunks::Chunks;
use matrices::Matrices;
use slab::{Slab, Tokens};

use super::operand::{GpuBuffer, Operand};
use crate::Result;
use crate::accel::{Accelerator, DeltaHeads, DeltaInputs, SampleBounds, View};
use crate::error::ensure;

/// The operands of [`DeltaKernels::solve_chunks`]. Each is contiguous f32, with a first dimension
/// for the matrices. Those of no stated shape are `[len, len]`.
pub(crate) struct Solve<'a, B> {
    /// `[len]`, read.
    pub log_decay: &'a Operand<B>,
    /// `[len]`, read.
    pub beta: &'a Operand<B>,
    /// Read: `K·Kᵀ`.
    pub key_dots: &'a Operand<B>,
    /// `Q·Kᵀ`, which is multiplied by the decays.
    pub scores: &'a Operand<B>,
    /// Written: what is left at the row's token of the column's update, or 0 above the diagonal.
    pub decays: &'a Operand<B>,
    /// Written: the inverse of the identity plus the strictly lower part of `beta ∘ decays ∘ K·Kᵀ`.
    pub inverse: &'a Operand<B>,
    /// `[3, len]`, written: `from_start`, its negative, and `to_end`.
    pub factors: &'a Operand<B>,
}

/// The operands of [`DeltaKernels::chunk_gradients`], which are like those of [`Solve`].
pub(crate) struct SolveGradients<'a, B> {
    /// `[len]`, read.
    pub beta: &'a Operand<B>,
    /// Read.
    pub decays: &'a Operand<B>,
    /// `[len]`, read: the gradient of the logarithm of `from_start`.
    pub dfrom_start: &'a Operand<B>,
    /// `[len]`, read: the same for `to_end`.
    pub dto_end: &'a Operand<B>,
    /// It is replaced by terms whose row sums are beta's gradient through the triangular system.
    pub key_dots: &'a Operand<B>,
    /// It is replaced by terms whose row sums are the log decays' gradient.
    pub scores: &'a Operand<B>,
    /// The negated gradient of the triangular system, which is replaced by that of `K·Kᵀ`.
    pub dsystem: &'a Operand<B>,
    /// The gradient of the scores, which is replaced by that of `Q·Kᵀ`.
    pub dscores: &'a Operand<B>,
}

/// A back end that has the two kernels on a chunk's square matrices. Each has a thread for every
/// column, which needs nothing from the others.
pub(crate) trait DeltaKernels: Accelerator<Buffer: GpuBuffer> + Sized {
    fn solve_chunks(&self, operands: Solve<Self::Buffer>) -> Result<()>;

    fn chunk_gradients(&self, operands: SolveGradients<Self::Buffer>) -> Result<()>;
}

pub(crate) fn forward<G: DeltaKernels>(
    gpu: &G,
    heads: DeltaHeads,
    samples: Option<&SampleBounds>,
    inputs: &DeltaInputs<G::Buffer>,
    state: Option<View<G::Buffer>>,
    out: View<G::Buffer>,
) -> Result<()> {
    let DeltaHeads { value_heads, key_width, value_width, .. } = heads;
    let sizes @ [batch, positions] = inputs.sizes(heads, samples)?;
    ensure!(state.is_none() || samples.is_none(), "gated_delta_rule", "it has a state and samples");
    let out = Operand::dense(out, &[batch, positions, value_heads * value_width])?;
    let state_shape = [batch * value_heads, key_width, value_width];
    let carried = state.map(|state| Operand::dense(state, &state_shape)).transpose()?;
    let (matrices, tokens) = (Matrices(gpu), Tokens::new(inputs, heads, sizes)?);
    let resets = slab::resets(&matrices, samples)?;
    for slabs in Slab::all(heads, sizes) {
        let carried = carried.as_ref().map(|all| all.narrow(0, &slabs[0].state_rows()));
        let mut state = match &carried {
            Some(carried) => matrices.copy_of(carried)?,
            None => matrices.zeros(&slabs[0].state_shape())?,
        };
        for slab in &slabs {
            let chunks = Chunks::new(&matrices, slab, &tokens, resets.as_ref(), &state)?;
            slab.scatter(gpu, &chunks.outputs(&matrices)?, &out, 0)?;
            state = chunks.last_state(&matrices)?;
        }
        if let Some(carried) = carried {
            gpu.copy(state.view(), carried.view())?;
        }
    }
    Ok(())
}

pub(crate) fn backward<G: DeltaKernels>(
    gpu: &G,
    heads: DeltaHeads,
    samples: Option<&SampleBounds>,
    inputs: &DeltaInputs<G::Buffer>,
    dy: View<G::Buffer>,
    gradients: &DeltaInputs<G::Buffer>,
) -> Result<()> {
    let sizes @ [batch, positions] = inputs.sizes(heads, samples)?;
    let dy = Operand::dense(dy, &[batch, positions, heads.value_heads * heads.value_width])?;
    let (tokens, gradients) =
        (Tokens::new(inputs, heads, sizes)?, Tokens::new(gradients, heads, sizes)?);
    let matrices = Matrices(gpu);
    let resets = slab::resets(&matrices, samples)?;
    for slabs in Slab::all(heads, sizes) {
        let chunks_of =
            |slab, state: &_| Chunks::new(&matrices, slab, &tokens, resets.as_ref(), state);
        let mut first_states = vec![matrices.zeros(&slabs[0].state_shape())?];
        for (index, slab) in slabs[..slabs.len() - 1].iter().enumerate() {
            first_states.push(chunks_of(slab, &first_states[index])?.last_state(&matrices)?);
        }
        let mut dstate = matrices.zeros(&slabs[0].state_shape())?;
        for (slab, state) in slabs.iter().zip(first_states).rev() {
            dstate = chunks_of(slab, &state)?.backward(&matrices, &dy, &dstate, &gradients)?;
        }
    }
    Ok(())
}
