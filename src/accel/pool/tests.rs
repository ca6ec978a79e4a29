//! A card that only counts, and a workload, for the tests of both pools.

use std::cell::Cell;

use crate::random::Stream;

pub const MIB: usize = 1 << 20;

#[derive(Default)]
pub struct Card {
    bytes: usize,
    pub held: Cell<usize>,
    pub most_held: Cell<usize>,
    /// The count of allocations so far.
    pub made: Cell<usize>,
}

pub struct Memory<'a> {
    card: &'a Card,
    pub len: usize,
}

impl Card {
    pub fn new(bytes: usize) -> Self {
        Self { bytes, ..Self::default() }
    }

    pub fn create(&self, len: usize) -> Option<Memory<'_>> {
        let held = self.held.get().checked_add(len).filter(|&held| held <= self.bytes)?;
        self.held.set(held);
        self.most_held.update(|most| most.max(held));
        self.made.update(|made| made + 1);
        Some(Memory { card: self, len })
    }
}

impl Drop for Memory<'_> {
    fn drop(&mut self) {
        self.card.held.update(|held| held - self.len);
    }
}

/// Takes and releases memory as a transformer's step does, on a batch of a random length.
pub fn ragged_step<P, B>(
    pool: &mut P,
    dice: Stream,
    take: impl Fn(&mut P, usize) -> B,
    release: impl Fn(&mut P, B),
) {
    const LAYERS: usize = 12;
    /// The bytes that a layer saves for each token.
    const SAVED: [usize; 8] = [4, 2048, 2048, 512, 512, 5632, 5632, 4096];
    const GRADIENT_BYTES: usize = 11 * MIB;
    let tokens = (8000.0 * (0.25 * dice.normal(0)).exp()) as usize;
    let (mut saved, mut gradients) = (Vec::new(), Vec::new());
    for width in [SAVED; LAYERS].concat() {
        let scratch = take(pool, tokens * 2048);
        saved.push(take(pool, tokens * width));
        release(pool, scratch);
    }
    let logits = take(pool, tokens * 32_000);
    release(pool, logits);
    while let Some(activation) = saved.pop() {
        let scratch = take(pool, tokens * 5632);
        gradients.extend((saved.len() % 2 == 0).then(|| take(pool, GRADIENT_BYTES)));
        release(pool, activation);
        release(pool, scratch);
    }
    gradients.into_iter().for_each(|gradient| release(pool, gradient));
}
