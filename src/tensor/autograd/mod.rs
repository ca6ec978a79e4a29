//! Recording operations, and running them backwards.

mod backward;
mod gradients;
mod graph;
mod recompute;
mod saved;
mod scope;

use std::cell::Cell;

pub use gradients::Gradients;
pub(crate) use gradients::sum_gradients;
pub(super) use graph::Edge;
pub(crate) use graph::{BackwardObserver, Leaf};
pub(super) use recompute::stop_if_recomputed;
pub(crate) use recompute::{
    KeptInput, is_recomputing, recomputed, reused_in_recomputation, will_be_recomputed,
};
pub use saved::Saved;
pub(crate) use saved::Source;
pub use scope::Phase;
pub(crate) use scope::Scope;

thread_local! {
    static GRAD_ENABLED: Cell<bool> = const { Cell::new(true) };
}

/// Runs `body` without recording operations, so that its results need no memory for backward.
pub fn no_grad<T>(body: impl FnOnce() -> T) -> T {
    with_grad_mode(false, body)
}

fn with_grad_mode<T>(enabled: bool, body: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            GRAD_ENABLED.set(self.0);
        }
    }
    let _restore = Restore(GRAD_ENABLED.replace(enabled));
    body()
}

pub(crate) fn is_grad_enabled() -> bool {
    GRAD_ENABLED.get()
}
