//! Scaled dot-product attention, one head of one sample at a time.
//!
//! Only the scores of a block of queries exist at once, and only for the keys that it sees, so
//! memory is linear in the sequence. Backward computes them again from the saved log-sum-exp.

mod backward;
mod forward;
mod problem;
mod scores;

pub(super) use backward::backward;
pub(super) use forward::forward;
