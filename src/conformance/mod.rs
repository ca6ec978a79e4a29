//! Checks a back end's kernels against an f64 reference.
//!
//! The crate `gradmesh-conformance` is the public face of this module, and says what is checked.
//! The checks are here because `gradmesh doctor --report` runs them too.

mod families;
mod harness;

pub use families::FAMILIES;
use harness::{Outcome, Skips, Suite};

use crate::Device;

/// The first way in which an accelerator broke the contract, in several lines.
pub struct Failure(pub String);

/// The checks of a group of kernels.
///
/// Each check runs on the first device of each pair, and the second must give the same bits.
pub struct Family {
    pub name: &'static str,
    checks: fn(&Suite) -> Outcome,
    /// Whether its kernels have defaults, which answer that they are unsupported.
    is_optional: bool,
}

impl Family {
    const fn required(name: &'static str, checks: fn(&Suite) -> Outcome) -> Self {
        Self { name, checks, is_optional: false }
    }

    const fn optional(name: &'static str, checks: fn(&Suite) -> Outcome) -> Self {
        Self { name, checks, is_optional: true }
    }

    /// Gives the name of each device that lacks an optional kernel, with that kernel.
    pub fn check(&self, pairs: &[[Device; 2]]) -> Result<Vec<(String, &'static str)>, Failure> {
        let suite = Suite::new(pairs, Skips::new(self.is_optional));
        (self.checks)(&suite)?;
        Ok(suite.skips.into_lacking())
    }

    /// Like [`check`](Self::check), but a device that lacks an optional kernel fails.
    pub fn check_complete(&self, pairs: &[[Device; 2]]) -> Result<(), Failure> {
        (self.checks)(&Suite::new(pairs, Skips::new(false)))
    }
}
