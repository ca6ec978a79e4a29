//! Opens a WGPU adapter for a test, or says that the test is skipped.

use std::io::Write;

use gradmesh::accel::{Wgpu, WgpuRestrictions};

/// `None` if there is no adapter, unless `GRADMESH_REQUIRE_WGPU` makes that a failure.
pub fn open(restrictions: WgpuRestrictions) -> Option<Wgpu> {
    let wgpu = Wgpu::restricted(restrictions).unwrap();
    if wgpu.is_none() {
        assert!(std::env::var_os("GRADMESH_REQUIRE_WGPU").is_none(), "there is no WGPU adapter");
        let test = std::thread::current().name().unwrap_or("a test").to_owned();
        // The harness would hide `eprintln!`, since the test passes.
        let notice = format!("SKIPPED {test}: there is no WGPU adapter\n");
        std::io::stderr().write_all(notice.as_bytes()).unwrap();
    }
    wgpu
}
