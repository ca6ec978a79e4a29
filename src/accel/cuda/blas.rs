//! Not written yet.

use super::runtime::Runtime;
use crate::Result;

pub(super) struct Blas {
    pub tf32: bool,
}

impl Blas {
    pub fn new(_: &Runtime) -> Result<Self> {
        Ok(Self { tf32: false })
    }
}
