//! A run's checkpoints: saving, keeping and resuming.

pub(super) mod best;
pub(super) mod checkpointer;
pub(super) mod dir;
pub(super) mod fingerprint;
pub(crate) mod keys;
pub(super) mod lock;
pub(super) mod notes;
pub(super) mod rescue;
pub(super) mod resume;
pub(super) mod rollback;
pub(super) mod rolling;
mod room;
mod rotation;
pub(super) mod state;
