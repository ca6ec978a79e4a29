//! The backward pass through one slab.

use super::chunks::Chunks;
use super::matrices::{Matrices, transposed};
use super::slab::Tokens;
use super::{DeltaKernels, SolveGradients};
use crate::Result;
use crate::accel::gpu::operand::{GpuBuffer, Operand};

impl<B: GpuBuffer> Chunks<'_, B> {
    /// The gradients of all its states, given that of the last, and those of the outputs and of
    /// the updates through the outputs.
    fn state_gradients<G: DeltaKernels<Buffer = B>>(
        &self,
        matrices: &Matrices<G>,
        reading_queries: &Operand<B>,
        [dlast, dout, dupdates]: [&Operand<B>; 3],
    ) -> Result<Operand<B>> {
        let (chunks, dstates) = (self.slab.chunks(), matrices.empty(&self.states.shape)?);
        let part = |x: &Operand<B>, chunks| x.narrow(0, &self.slab.matrices_of(chunks));
        matrices.0.copy(dlast.view(), part(&dstates, chunks..chunks + 1).view())?;
        let dfirsts = part(&dstates, 0..chunks);
        matrices.write_product(&dfirsts, &transposed(reading_queries), dout)?;
        matrices.add_product(&dfirsts, &transposed(&self.erasures), dupdates)?;
        for chunk in (0..chunks).rev() {
            let [transition, dbefore] =
                [&self.transitions, &dstates].map(|x| part(x, chunk..chunk + 1));
            let dafter = part(&dstates, chunk + 1..chunk + 2);
            matrices.add_product(&dbefore, &transposed(&transition), &dafter)?;
        }
        Ok(dstates)
    }

    /// Writes the slab's part of `gradients`. It takes the gradient of the state after the slab,
    /// and returns that of the state before it.
    pub fn backward<G: DeltaKernels<Buffer = B>>(
        self,
        matrices: &Matrices<G>,
        dy: &Operand<B>,
        dlast: &Operand<B>,
        gradients: &Tokens<B>,
    ) -> Result<Operand<B>> {
        let (gpu, slab, heads) = (matrices.0, self.slab, self.slab.heads);
        let dout = slab.gather(matrices, dy, 0, [heads.value_heads, heads.value_width])?;
        let (reading_queries, states) = (self.reading_queries(matrices)?, self.first_states());
        let dupdates = matrices.product(&transposed(&self.scores), &dout)?;
        let dstates =
            self.state_gradients(matrices, &reading_queries, [dlast, &dout, &dupdates])?;
        let dnext_states = dstates.narrow(0, &slab.matrices_of(1..slab.chunks() + 1));
        let Self {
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
            updates,
            ..
        } = self;

        // The updates solve the triangular system for `beta ∘ errors`.
        matrices.add_product(&dupdates, &writing_keys, &dnext_states)?;
        let dtargets = matrices.product(&transposed(&inverse), &dupdates)?;
        let dsystem = matrices.product(&dtargets, &transposed(&updates))?;
        let dscores = matrices.product(&dout, &transposed(&updates))?;
        let errors = value;
        matrices.add_product(&errors, &erasing_keys, &states)?;
        let dbeta = matrices.row_dots(errors, &dtargets)?;
        let dvalue = dtargets;
        matrices.scale(&dvalue, &beta)?;
        slab.scatter(gpu, &dvalue, &gradients.packed, 2 * heads.channels()[0])?;

        // The scaled queries and keys, and their factors.
        let dquery = matrices.product(&dout, &transposed(&states))?;
        let dkey = matrices.product(&dvalue, &transposed(&states))?;
        let dwriting_keys = matrices.product(&updates, &transposed(&dnext_states))?;
        let dto_end = matrices.row_dots(writing_keys, &dwriting_keys)?;
        let dfrom_start = matrices.row_dots(reading_queries, &dquery)?;
        matrices.add(&dfrom_start, &matrices.row_dots(erasing_keys, &dkey)?)?;
        let flat = |x: &Operand<B>| x.reshaped(&[x.shape[0], 1, heads.state_len()]);
        let dwhole_decay = matrices.row_dots(flat(&states), &flat(&dnext_states))?;
        matrices.scale(&dwhole_decay, &factors.whole_decay())?;
        matrices.add(&dfrom_start.narrow(1, &(slab.len - 1..slab.len)), &dwhole_decay)?;
        matrices.scale(&dquery, &factors.from_start)?;
        matrices.scale(&dkey, &factors.negated_from_start)?;
        matrices.scale(&dwriting_keys, &factors.to_end)?;
        matrices.add(&dkey, &dwriting_keys)?;

        gpu.chunk_gradients(SolveGradients {
            beta: &beta,
            decays: &decays,
            dfrom_start: &dfrom_start,
            dto_end: &dto_end,
            key_dots: &key_dots,
            scores: &scores,
            dsystem: &dsystem,
            dscores: &dscores,
        })?;
        let (beta_terms, log_decay_terms, dkey_dots, dquery_dots) =
            (key_dots, scores, dsystem, dscores);
        matrices.add(&dbeta, &matrices.row_sums(&beta_terms)?)?;
        slab.scatter(gpu, &dbeta, &gradients.beta, 0)?;
        slab.scatter(gpu, &matrices.row_sums(&log_decay_terms)?, &gradients.log_decay, 0)?;

        matrices.add_product(&dquery, &dquery_dots, &key.values)?;
        matrices.add_product(&dkey, &transposed(&dquery_dots), &query.values)?;
        matrices.add_product(&dkey, &dkey_dots, &key.values)?;
        matrices.add_product(&dkey, &transposed(&dkey_dots), &key.values)?;
        query.backward(matrices, slab, dquery, &gradients.packed)?;
        key.backward(matrices, slab, dkey, &gradients.packed)?;
        matrices.copy_of(&dstates.narrow(0, &slab.matrices_of(0..1)))
    }
}
