//! CUDA, on whatever driver is found.

#[path = "../../../tests/common/card.rs"]
mod card;

pub use card::{open, skip};

gradmesh_conformance::conformance_tests!(complete: gradmesh::Result::Ok(Vec::from_iter(open())));
