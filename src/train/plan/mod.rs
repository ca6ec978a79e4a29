//! Memory plans: the real training step, run on a mesh that holds only shapes.

pub(super) mod forecast;
pub(super) mod part_costs;
mod recorder;
pub(super) mod traced_rank;
