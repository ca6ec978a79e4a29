//! The CPU of an Arm machine, on its default instruction set.

use gradmesh::accel::{Accelerator, Cpu};

gradmesh_conformance::conformance_tests!(complete: Cpu::with_threads(2).map(|cpu| vec![cpu]));

#[test]
fn the_checked_instruction_set_is_neon() {
    assert_eq!(Cpu::with_threads(2).unwrap().name(), "cpu (128-bit vectors, 2 threads)");
}
