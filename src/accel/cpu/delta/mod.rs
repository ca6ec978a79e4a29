//! The gated delta rule, in chunks. A task is one key head of one sample, with its value heads.
//!
//! Within a chunk that starts from the state `S`, the rule is these products, where `∘` scales
//! elements or rows:
//!
//! ```text
//! errors  = V − from_start ∘ K·S
//! updates = (I + beta ∘ decays ∘ K·Kᵀ, below the diagonal)⁻¹·(beta ∘ errors)
//! out     = from_start ∘ Q·S + (decays ∘ Q·Kᵀ)·updates
//! next S  = the chunk's decay·S + Kᵀ·(to_end ∘ updates)
//! ```

mod backward;
mod chunk;
mod forward;
mod gradients;
mod products;

use std::ops::Range;

pub(super) use backward::backward;
pub(super) use forward::forward;

use super::floats::Floats;
use super::math::LANES;
use super::matmul::pieces;
use super::operands::{Input, Stored};
use super::{Cpu, CpuBuffer};
use crate::Result;
use crate::accel::delta::sample_ranges;
use crate::accel::{DeltaHeads, DeltaInputs, SampleBounds};

/// The work within a chunk grows with its length, and that on the state does not.
const CHUNK: usize = 32;

/// The values that a thread holds for its task: in forward, or in the backward pass of samples of
/// at most `backward_tokens`.
pub(in crate::accel) fn task_len(heads: DeltaHeads, backward_tokens: Option<usize>) -> usize {
    let own = match backward_tokens {
        Some(tokens) => backward::rooms(heads, tokens).iter().sum(),
        None => forward::rooms(heads).iter().sum::<usize>(),
    };
    chunk::rooms(heads).iter().sum::<usize>() + own
}

/// Lengths of rooms that each start on a cache line.
fn aligned<const N: usize>(lens: [usize; N]) -> [usize; N] {
    lens.map(|len| len.next_multiple_of(LANES))
}

/// The inputs of a call, with its batch taken as one run of tokens.
struct Problem {
    heads: DeltaHeads,
    tokens: usize,
    samples: Vec<Range<usize>>,
    packed: Stored,
    log_decay: Input,
    beta: Input,
}

/// What one task reads.
struct Task<'a> {
    heads: DeltaHeads,
    tokens: Range<usize>,
    key_head: usize,
    packed: Floats<'a>,
    log_decay: &'a [f32],
    beta: &'a [f32],
}

impl Problem {
    fn new(
        cpu: &Cpu,
        heads: DeltaHeads,
        samples: Option<&SampleBounds>,
        inputs: &DeltaInputs<CpuBuffer>,
    ) -> Result<Self> {
        let sizes @ [batch, positions] = inputs.sizes(heads, samples)?;
        let tokens = batch * positions;
        Ok(Self {
            heads,
            tokens,
            samples: sample_ranges(samples, sizes),
            packed: cpu.floats(inputs.packed, tokens * heads.packed_width())?,
            log_decay: cpu.input(inputs.log_decay, tokens * heads.value_heads)?,
            beta: cpu.input(inputs.beta, tokens * heads.value_heads)?,
        })
    }

    /// Each task's columns, in a matrix that has `width` for each value head.
    fn columns(&self, width: usize) -> Vec<Range<usize>> {
        pieces(self.heads.value_heads * width, self.heads.group() * width).collect()
    }

    /// Runs the tasks, which go by sample and then by key head, each with one of `outputs` and
    /// with `scratch_len` values.
    fn run<T: Send>(
        &self,
        cpu: &Cpu,
        scratch_len: usize,
        outputs: impl Iterator<Item = T>,
        run: impl Fn(&Task, T, &mut [f32]) + Sync,
    ) -> Result<()> {
        let (heads, packed) = (self.heads, self.packed.floats());
        let (log_decay, beta) = (&*self.log_decay, &*self.beta);
        let tasks = self.samples.iter().flat_map(|tokens| {
            (0..heads.key_heads).map(move |key_head| Task {
                heads,
                tokens: tokens.clone(),
                key_head,
                packed,
                log_decay,
                beta,
            })
        });
        let mut tasks = Vec::from_iter(tasks.zip(outputs));
        // Short tasks come last, to fill the gaps between threads.
        tasks.sort_by_key(|(task, _)| std::cmp::Reverse(task.tokens.len()));
        let mut scratch = cpu.temporary(cpu.threads.count().min(tasks.len()) * scratch_len)?;
        let shares = scratch.chunks_exact_mut(scratch_len);
        cpu.threads
            .each_with(shares, tasks.into_iter(), |share, (task, out)| run(&task, out, share));
        Ok(())
    }
}

impl Task<'_> {
    /// The tokens of each chunk, counted from the sample's start.
    fn chunks(&self) -> impl DoubleEndedIterator<Item = Range<usize>> + ExactSizeIterator {
        pieces(self.tokens.len(), CHUNK)
    }

    /// The index, among all, of its value head number `member`.
    fn value_head(&self, member: usize) -> usize {
        self.key_head * self.heads.group() + member
    }

    /// `len` channels of one of its tokens, from `first` on.
    fn channels(&self, token: usize, first: usize, len: usize) -> Floats<'_> {
        let start = (self.tokens.start + token) * self.heads.packed_width() + first;
        self.packed.slice(start..start + len)
    }

    fn query(&self, token: usize) -> Floats<'_> {
        self.channels(token, self.key_head * self.heads.key_width, self.heads.key_width)
    }

    fn key(&self, token: usize) -> Floats<'_> {
        let DeltaHeads { key_heads, key_width, .. } = self.heads;
        self.channels(token, (key_heads + self.key_head) * key_width, key_width)
    }

    fn value(&self, token: usize, member: usize) -> Floats<'_> {
        let ([queries, keys, _], width) = (self.heads.channels(), self.heads.value_width);
        self.channels(token, queries + keys + self.value_head(member) * width, width)
    }

    /// The place of one of its tokens and value heads in `[tokens, value_heads]`.
    fn gate_index(&self, token: usize, member: usize) -> usize {
        (self.tokens.start + token) * self.heads.value_heads + self.value_head(member)
    }
}
