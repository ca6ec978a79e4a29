//! Memory plans: the real training step, run on a mesh that holds only shapes.

pub(super) mod dry_run;
pub(super) mod forecast;
mod recorder;
