//! Opens a CUDA device for a test, or says that the test is skipped.

use std::io::Write;

use gradmesh::accel::Cuda;

pub fn skip(why: &str) {
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    // The harness would hide `eprintln!`, since the test passes.
    std::io::stderr().write_all(format!("SKIPPED {test}: {why}\n").as_bytes()).unwrap();
}

/// `None` if there is no device, unless `GRADMESH_REQUIRE_CUDA` makes that a failure.
pub fn open() -> Option<Cuda> {
    let opened = Cuda::new();
    if let Err(error) = &opened {
        assert!(std::env::var_os("GRADMESH_REQUIRE_CUDA").is_none(), "{error}");
        skip("there is no CUDA device");
    }
    opened.ok()
}
