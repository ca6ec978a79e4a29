//! Which layer, and which part of a step, the present work belongs to.

use std::cell::Cell;

/// A part of a training step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// The model and its loss.
    Forward,
    /// The gradients, with whatever is computed again for them.
    Backward,
    /// Clipping and the optimizer.
    Update,
}

#[derive(Clone, Copy)]
pub(crate) struct Scope {
    /// The innermost layer's id, or null.
    pub layer: *const (),
    pub phase: Phase,
}

thread_local! {
    static CURRENT: Cell<Scope> = const { Cell::new(Scope::outside_layers(Phase::Forward)) };
}

/// Dropping it returns to the scope before.
#[must_use]
pub(crate) struct Entered(Scope);

impl Scope {
    pub const fn outside_layers(phase: Phase) -> Self {
        Self { layer: std::ptr::null(), phase }
    }

    pub fn current() -> Self {
        CURRENT.get()
    }

    pub fn enter(self) -> Entered {
        Entered(CURRENT.replace(self))
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}
