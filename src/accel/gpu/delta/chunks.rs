//! The forward pass through one slab.

use super::matrices::{Matrices, spread, transposed};
use super::slab::{Slab, Tokens};
use super::{DeltaKernels, Solve};
use crate::Result;
use crate::accel::gpu::operand::{GpuBuffer, Operand};
use crate::accel::{DeltaHeads, Norm, Reduction, Target};

/// The queries or the keys of a slab.
pub(super) struct Normalized<B> {
    /// Their first channel in the packed input.
    first: usize,
    /// As they were given, with a matrix for each key head.
    raw: Operand<B>,
    /// The weight with which an RMS norm gives them their length.
    weight: Operand<B>,
    /// With a matrix for each value head.
    pub values: Operand<B>,
}

/// The RMS norm that is an L2 norm, but for a factor.
fn rms_norm(heads: DeltaHeads) -> Norm {
    Norm { centered: false, eps: DeltaHeads::NORM_EPS / heads.key_width as f32 }
}

fn as_rows<B: GpuBuffer>(x: &Operand<B>) -> Operand<B> {
    x.reshaped(&[x.shape[0] * x.shape[1], x.shape[2]])
}

impl<B: GpuBuffer> Normalized<B> {
    fn new<G: DeltaKernels<Buffer = B>>(
        matrices: &Matrices<G>,
        slab: &Slab,
        packed: &Operand<B>,
        (first, length): (usize, f32),
    ) -> Result<Self> {
        let (heads, width) = (slab.heads, slab.heads.key_width);
        let raw = slab.gather(matrices, packed, first, [heads.key_heads, width])?;
        let weight = matrices.full(length / (width as f32).sqrt(), &[width])?;
        let mut values = matrices.empty(&raw.shape)?;
        let (x, out) = (as_rows(&raw), as_rows(&values));
        matrices.0.norm(rms_norm(heads), x.view(), weight.view(), None, out.view())?;
        if heads.group() > 1 {
            let (count, len) = (raw.shape[0], slab.len * width);
            let repeated = spread(&values.reshaped(&[count, 1, len]), &[count, heads.group(), len]);
            values =
                matrices.copy_of(&repeated)?.reshaped(&[count * heads.group(), slab.len, width]);
        }
        Ok(Self { first, raw, weight, values })
    }

    /// Writes their part of `dpacked`, from the `gradient` of the values.
    pub fn backward<G: DeltaKernels<Buffer = B>>(
        self,
        matrices: &Matrices<G>,
        slab: &Slab,
        gradient: Operand<B>,
        dpacked: &Operand<B>,
    ) -> Result<()> {
        let Self { first, raw, weight, values } = self;
        let (gpu, count, len) = (matrices.0, raw.shape[0], raw.shape[1] * raw.shape[2]);
        // The values and the gradient are no longer needed, so they take the next two results.
        let [summed, draw] = [&values, &gradient].map(|x| x.narrow(0, &(0..count)));
        let by_member = gradient.reshaped(&[count, slab.heads.group(), len]);
        gpu.reduce(Reduction::Sum, by_member.view(), summed.reshaped(&[count, len]).view())?;
        let ([x, dy, dx], unused) =
            ([&raw, &summed, &draw].map(as_rows), matrices.empty(&weight.shape)?);
        let dx = Target { view: dx.view(), accumulate: false };
        gpu.norm_backward(
            rms_norm(slab.heads),
            x.view(),
            weight.view(),
            dy.view(),
            dx,
            unused.view(),
        )?;
        slab.scatter(gpu, &draw, dpacked, first)
    }
}

/// The matrices of a slab. [The module](super) and [`Solve`] say what they are.
pub(super) struct Chunks<'a, B> {
    pub slab: &'a Slab,
    pub query: Normalized<B>,
    pub key: Normalized<B>,
    pub value: Operand<B>,
    /// `[len, 1]`
    pub beta: Operand<B>,
    pub key_dots: Operand<B>,
    pub scores: Operand<B>,
    pub decays: Operand<B>,
    pub inverse: Operand<B>,
    pub factors: Factors<B>,
    /// `−from_start ∘ K`
    pub erasing_keys: Operand<B>,
    /// `to_end ∘ K`
    pub writing_keys: Operand<B>,
    pub erasures: Operand<B>,
    pub updates: Operand<B>,
    pub transitions: Operand<B>,
    /// The state before each chunk, and then that after the last.
    pub states: Operand<B>,
}

/// Each is `[len, 1]`.
pub(super) struct Factors<B> {
    pub from_start: Operand<B>,
    pub negated_from_start: Operand<B>,
    pub to_end: Operand<B>,
}

impl<B: GpuBuffer> Factors<B> {
    /// `[1, 1]`: what is left at a chunk's end of the state from before it.
    pub fn whole_decay(&self) -> Operand<B> {
        let len = self.from_start.shape[1];
        self.from_start.narrow(1, &(len - 1..len))
    }
}

impl<'a, B: GpuBuffer> Chunks<'a, B> {
    /// Finds the updates and the states, from the `state` before the slab.
    pub fn new<G: DeltaKernels<Buffer = B>>(
        matrices: &Matrices<G>,
        slab: &'a Slab,
        tokens: &Tokens<B>,
        resets: Option<&Operand<B>>,
        state: &Operand<B>,
    ) -> Result<Self> {
        let (heads, len) = (slab.heads, slab.len);
        let DeltaHeads { value_heads, key_width, value_width, .. } = heads;
        let [queries, keys, _] = heads.channels();
        let query = Normalized::new(matrices, slab, &tokens.packed, (0, heads.query_scale()))?;
        let key = Normalized::new(matrices, slab, &tokens.packed, (queries, 1.0))?;
        let value =
            slab.gather(matrices, &tokens.packed, queries + keys, [value_heads, value_width])?;
        let log_decay = slab.gather(matrices, &tokens.log_decay, 0, [value_heads, 1])?;
        let beta = slab.gather(matrices, &tokens.beta, 0, [value_heads, 1])?;
        if let Some(resets) = resets {
            let resets = resets.narrow(0, &slab.positions).reshaped(&[slab.chunks(), 1, len]);
            matrices.add(&log_decay.reshaped(&[slab.chunks(), value_heads, len]), &resets)?;
        }

        let (count, key_columns) = (value.shape[0], transposed(&key.values));
        let key_dots = matrices.product(&key.values, &key_columns)?;
        let scores = matrices.product(&query.values, &key_columns)?;
        let (decays, inverse) = (matrices.empty(&scores.shape)?, matrices.empty(&scores.shape)?);
        let factors = matrices.empty(&[count, 3, len])?;
        matrices.0.solve_chunks(Solve {
            log_decay: &log_decay,
            beta: &beta,
            key_dots: &key_dots,
            scores: &scores,
            decays: &decays,
            inverse: &inverse,
            factors: &factors,
        })?;
        let [from_start, negated_from_start, to_end] =
            [0, 1, 2].map(|row| transposed(&factors.narrow(1, &(row..row + 1))));
        let factors = Factors { from_start, negated_from_start, to_end };

        let erasing_keys = matrices.scaled(&key.values, &factors.negated_from_start)?;
        let writing_keys = matrices.scaled(&key.values, &factors.to_end)?;
        let solver = matrices.scaled(&inverse, &transposed(&beta))?;
        let erasures = matrices.product(&solver, &erasing_keys)?;
        let updates = matrices.product(&solver, &value)?;
        let transitions = matrices.product(&transposed(&writing_keys), &erasures)?;
        let diagonals = Operand {
            shape: [count, 1, key_width][..].into(),
            strides: [key_width * key_width, 0, key_width + 1][..].into(),
            ..transitions.clone()
        };
        matrices.add(&diagonals, &factors.whole_decay())?;

        let chunks = slab.chunks();
        let states =
            matrices.empty(&[slab.matrices_of(0..chunks + 1).end, key_width, value_width])?;
        let part = |x: &Operand<B>, chunks| x.narrow(0, &slab.matrices_of(chunks));
        matrices.0.copy(state.view(), part(&states, 0..1).view())?;
        matrices.write_product(
            &part(&states, 1..chunks + 1),
            &transposed(&writing_keys),
            &updates,
        )?;
        for chunk in 0..chunks {
            let [transition, before] = [&transitions, &states].map(|x| part(x, chunk..chunk + 1));
            matrices.add_product(&part(&states, chunk + 1..chunk + 2), &transition, &before)?;
        }
        matrices.add_product(&updates, &erasures, &part(&states, 0..chunks))?;
        Ok(Self {
            slab,
            query,
            key,
            value,
            beta,
            key_dots,
            scores,
            decays,
            inverse,
            factors,
            erasing_keys,
            writing_keys,
            erasures,
            updates,
            transitions,
            states,
        })
    }

    /// The state before each chunk.
    pub fn first_states(&self) -> Operand<B> {
        self.states.narrow(0, &self.slab.matrices_of(0..self.slab.chunks()))
    }

    /// A copy of the state after the slab.
    pub fn last_state<G: DeltaKernels<Buffer = B>>(
        &self,
        matrices: &Matrices<G>,
    ) -> Result<Operand<B>> {
        let chunks = self.slab.chunks();
        matrices.copy_of(&self.states.narrow(0, &self.slab.matrices_of(chunks..chunks + 1)))
    }

    /// `from_start ∘ Q`
    pub fn reading_queries<G: DeltaKernels<Buffer = B>>(
        &self,
        matrices: &Matrices<G>,
    ) -> Result<Operand<B>> {
        matrices.scaled(&self.query.values, &self.factors.from_start)
    }

    pub fn outputs<G: DeltaKernels<Buffer = B>>(
        &self,
        matrices: &Matrices<G>,
    ) -> Result<Operand<B>> {
        let out = matrices.product(&self.reading_queries(matrices)?, &self.first_states())?;
        matrices.add_product(&out, &self.scores, &self.updates).map(|()| out)
    }
}
