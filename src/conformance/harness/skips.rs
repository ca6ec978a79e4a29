//! The optional kernels that a device lacks, whose checks are skipped.

use std::cell::RefCell;
use std::collections::BTreeSet;

use super::Outcome;
use crate::conformance::Failure;
use crate::{Device, Error};

pub(crate) struct Skips {
    /// Whether [`Error::Unsupported`] skips a check. Otherwise it fails like any other error.
    allowed: bool,
    /// The name of each device, with a kernel that it lacks.
    lacking: RefCell<BTreeSet<(String, &'static str)>>,
}

impl Skips {
    pub fn new(allowed: bool) -> Self {
        Self { allowed, lacking: RefCell::default() }
    }

    /// Records a skip, if `error` is a reason for one.
    pub(super) fn excuses(&self, device: &Device, error: &Error) -> bool {
        match *error {
            Error::Unsupported { kernel, .. } if self.allowed => {
                self.lacking.borrow_mut().insert((device.name(), kernel));
                true
            }
            _ => false,
        }
    }

    /// Fails if a device lacks one of two kernels, and has the other.
    pub fn both_or_neither(&self, [first, second]: [&'static str; 2]) -> Outcome {
        let lacking = self.lacking.borrow();
        for (device, _) in lacking.iter() {
            let lacks = |kernel| lacking.contains(&(device.clone(), kernel));
            if lacks(first) != lacks(second) {
                return Err(Failure(format!("{device} has only one of {first} and {second}")));
            }
        }
        Ok(())
    }

    pub fn into_lacking(self) -> Vec<(String, &'static str)> {
        self.lacking.into_inner().into_iter().collect()
    }
}
