//! CUDA, on whatever driver is found.

#[path = "../../../tests/common/card.rs"]
mod card;

pub use card::{open, skip};

/// With no fallback that would hide a wrong fused attention.
pub fn unguarded() -> Option<gradmesh::accel::Cuda> {
    open().map(|gpu| gpu.check_fused_attention(false))
}

gradmesh_conformance::conformance_tests!(
    complete: gradmesh::Result::Ok(Vec::from_iter(unguarded()))
);
