//! The handle by which tensors refer to their accelerator.

use std::cell::Cell;
use std::fmt;
use std::rc::Rc;

use super::erased::Erased;
use super::skipping::{Skipped, Skipping};
use super::tap::{Event, Kernels, Tap, Tapped};
use super::{Accelerator, AnyBuffer, Footprint, MemoryStats, Trace};
use crate::Result;
use crate::error::ensure;
use crate::random::Stream;

/// A shared handle to an [`Accelerator`] of any type.
///
/// A device and its tensors belong to the thread that made them; kernels use threads of their own.
#[derive(Clone)]
pub struct Device(Rc<Shared>);

struct Shared {
    kernels: Tapped,
    skipped: Skipped,
    skipping: Cell<Skipping>,
    holds_values: bool,
    footprint: Footprint,
    seed: Cell<u64>,
    streams_drawn: Cell<u64>,
    dropout: Cell<DropoutState>,
}

/// What decides the next mask of dropout.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct DropoutState {
    pub seed: u64,
    /// `None` until the program numbers its batches.
    pub batch: Option<u64>,
    pub first_sample: usize,
    pub masks_drawn: u64,
}

impl Device {
    /// Takes over `accelerator`.
    pub fn new(accelerator: impl Accelerator) -> Self {
        let holds_values = !(&accelerator as &dyn std::any::Any).is::<Trace>();
        let footprint = Footprint::of(&accelerator);
        let (tap, tickets) = Default::default();
        let inner: Rc<Kernels> = Rc::new(Erased(accelerator));
        Self(Rc::new(Shared {
            skipped: Skipped(Rc::clone(&inner)),
            kernels: Tapped { inner, tap, tickets },
            holds_values,
            footprint,
            skipping: Cell::default(),
            seed: Cell::default(),
            streams_drawn: Cell::default(),
            dropout: Cell::default(),
        }))
    }

    /// A description for people, such as `cpu (AVX2, 8 threads)`.
    pub fn name(&self) -> String {
        self.kernels().name()
    }

    pub(crate) fn footprint(&self) -> Footprint {
        self.0.footprint
    }

    /// The most memory that a step can have in use at once, if the device tells its capacity.
    pub(crate) fn usable_bytes(&self) -> Option<u64> {
        self.kernels().capacity().map(|capacity| self.0.footprint.usable_bytes(capacity) as u64)
    }

    /// Restarts the random numbers of dropout, and of parameters created from now on. The first seed is 0.
    ///
    /// The same seed and the same order of creation give the same bits on every device and layout.
    pub fn set_seed(&self, seed: u64) {
        self.0.seed.set(seed);
        self.0.streams_drawn.set(0);
        self.0.dropout.set(DropoutState { seed, ..Default::default() });
    }

    /// Tells dropout that the next forward pass is on batch `number`, from its sample
    /// `first_sample` on. The masks then do not depend on how the batch is divided among ranks and
    /// micro-batches, nor on earlier batches.
    ///
    /// Without it, each pass draws new masks, and DDP and FSDP take the ranks' shares to be equal.
    pub fn start_batch(&self, number: u64, first_sample: usize) {
        self.note(Event::BatchStarted);
        let seed = self.dropout_state().seed;
        self.0.dropout.set(DropoutState {
            seed,
            batch: Some(number),
            first_sample,
            masks_drawn: 0,
        });
    }

    /// Waits for all queued work.
    pub fn synchronize(&self) -> Result<()> {
        self.kernels().synchronize()
    }

    /// The bytes in use.
    pub fn memory(&self) -> MemoryStats {
        self.kernels().memory()
    }

    /// Lowers the peak to the bytes now in use.
    pub fn reset_peak_memory(&self) {
        self.kernels().reset_peak_memory();
    }

    /// Its accelerator, with the buffer type hidden.
    pub fn kernels(&self) -> &dyn Accelerator<Buffer = AnyBuffer> {
        if self.is_skipping() {
            return &self.0.skipped;
        }
        if self.is_tapped() { &self.0.kernels } else { &*self.0.kernels.inner }
    }

    /// Returns the earlier setting.
    pub(crate) fn set_skipping(&self, skipping: Skipping) -> Skipping {
        self.0.skipping.replace(skipping)
    }

    pub(crate) fn skipping(&self) -> Skipping {
        self.0.skipping.get()
    }

    pub(crate) fn is_skipping(&self) -> bool {
        self.skipping() != Skipping::No
    }

    /// Really does `work`, even while the device skips, for a result that outlasts the skipping.
    pub(crate) fn without_skipping<T>(&self, work: impl FnOnce() -> T) -> T {
        let skipping = self.set_skipping(Skipping::No);
        let result = work();
        self.set_skipping(skipping);
        result
    }

    /// False if it holds only shapes.
    pub(crate) fn holds_values(&self) -> bool {
        self.0.holds_values && !self.is_skipping()
    }

    /// Shows `tap` all that the device is asked during `work`.
    pub(crate) fn tapped<T>(
        &self,
        tap: Rc<dyn Tap>,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        struct Untap<'a>(&'a Tapped);
        impl Drop for Untap<'_> {
            fn drop(&mut self) {
                self.0.tap.take();
            }
        }
        ensure!(!self.is_tapped(), "capture", "the device is already in another capture");
        self.0.kernels.tap.replace(Some(tap));
        let _untap = Untap(&self.0.kernels);
        work()
    }

    pub(crate) fn is_tapped(&self) -> bool {
        self.0.kernels.tap.borrow().is_some()
    }

    /// Whether a graph is being captured to run on other values, so that no call may depend on one.
    pub(crate) fn is_recorded_for_replay(&self) -> bool {
        self.0.kernels.tap.borrow().as_ref().is_some_and(|tap| tap.replays())
    }

    pub(crate) fn note(&self, event: Event) {
        if !self.is_skipping() {
            self.0.kernels.note(event);
        }
    }

    /// A number for a collective that no other has.
    pub(crate) fn next_ticket(&self) -> u64 {
        self.0.kernels.tickets.replace(self.0.kernels.tickets.get() + 1)
    }

    /// Has no effect once the program has called [`start_batch`](Self::start_batch).
    pub(crate) fn assume_first_sample(&self, first_sample: usize) {
        let state = self.dropout_state();
        if state.batch.is_none() {
            self.0.dropout.set(DropoutState { first_sample, ..state });
        }
    }

    /// The key of a new mask, and the place of this rank's first sample.
    pub(crate) fn next_dropout(&self) -> ([u32; 2], usize) {
        let state = self.dropout_state();
        self.0.dropout.set(DropoutState { masks_drawn: state.masks_drawn + 1, ..state });
        // Parameters take the streams from 1 up, so these come from the top.
        let stream = Stream::new(state.seed, !state.batch.map_or(0, |batch| batch.wrapping_add(1)));
        let key = stream.bits(state.masks_drawn);
        ([key as u32, (key >> 32) as u32], state.first_sample)
    }

    pub(crate) fn dropout_state(&self) -> DropoutState {
        self.0.dropout.get()
    }

    pub(crate) fn replace_dropout_state(&self, state: DropoutState) -> DropoutState {
        self.0.dropout.replace(state)
    }

    /// Runs a trial, which changes neither later random numbers nor the peak of memory.
    pub(crate) fn without_trace<T>(&self, trial: impl FnOnce() -> T) -> T {
        let (streams_drawn, dropout) = (self.0.streams_drawn.get(), self.dropout_state());
        let result = trial();
        self.0.streams_drawn.set(streams_drawn);
        self.0.dropout.set(dropout);
        self.reset_peak_memory();
        result
    }

    /// Random numbers that no earlier call has given since the seed was set.
    pub(crate) fn next_stream(&self) -> Stream {
        let drawn = self.0.streams_drawn.get() + 1;
        self.0.streams_drawn.set(drawn);
        Stream::new(self.0.seed.get(), drawn)
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}
