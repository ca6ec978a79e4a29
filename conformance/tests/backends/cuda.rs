//! CUDA, on whatever driver is found.

#[path = "../../../tests/common/card.rs"]
pub mod card;

pub use card::skip;
use gradmesh::accel::Cuda;

/// The stand-ins see an overrun, or a read of unwritten memory, only in an allocation of its own.
pub fn open() -> Option<Cuda> {
    let is_standin = std::env::var_os("CUDA_STANDIN").is_some();
    card::open().map(|gpu| if is_standin { gpu.with_separate_allocations() } else { gpu })
}

/// With no fallback that would hide a wrong fused attention.
pub fn unguarded() -> Option<gradmesh::accel::Cuda> {
    open().map(|gpu| gpu.check_fused_attention(false))
}

gradmesh_conformance::conformance_tests!(
    complete: gradmesh::Result::Ok(Vec::from_iter(unguarded()))
);
