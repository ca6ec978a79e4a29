//! WGPU: as the adapter is, and as the least that an adapter may be.

use gradmesh::accel::{Wgpu, WgpuRestrictions};
use gradmesh::{Error, Result};

/// No adapter skips a test, unless the variable says that there must be one.
pub(crate) fn open(restrictions: WgpuRestrictions) -> Result<Vec<Wgpu>> {
    match Wgpu::restricted(restrictions)? {
        None if std::env::var_os("GRADMESH_REQUIRE_WGPU").is_some() => {
            Err(Error::Device("GRADMESH_REQUIRE_WGPU is set, and there is no adapter".into()))
        }
        found => Ok(Vec::from_iter(found)),
    }
}

mod in_full {
    gradmesh_conformance::conformance_tests!(super::open(Default::default()));
}

mod at_baseline {
    use gradmesh::accel::WgpuRestrictions;

    /// The binding holds the suite's longest row, but not two of them.
    const LEAST: WgpuRestrictions =
        WgpuRestrictions { baseline: true, binding_bytes: Some(320 << 10), memory_bytes: None };

    gradmesh_conformance::conformance_tests!(super::open(LEAST));
}
