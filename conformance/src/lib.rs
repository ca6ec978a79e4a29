//! Checks a gradmesh back end against the contract of [`Accelerator`].
//!
//! In a test module, give [`conformance_tests!`] an expression for the accelerators to check:
//!
//! ```no_run
//! use gradmesh::accel::Cpu;
//!
//! gradmesh_conformance::conformance_tests!(Cpu::new().map(|cpu| vec![cpu]));
//! ```
//!
//! That makes one `#[test]` for each [`Family`] of kernels.
//!
//! # What is checked
//!
//! Each kernel runs on seeded random cases (odd and empty shapes, offset and strided views, mixed
//! dtypes, operands that share a buffer) and on fixed ones (long rows, many rows, sizes that cross
//! a tuned kernel's blocks, extreme values). In each case:
//!
//! - Every result matches an f64 reference. The tolerance is worked out for each element, from the
//!   rounding of f32 arithmetic and the accuracy of a GPU's built-in functions. Copies, comparisons
//!   and extremes are exact, and a bf16 result is rounded to the nearest, ties to even.
//! - Outputs start as NaN, so an element that is not written is caught.
//! - Inputs, and the guard values around every view, are unchanged. Those around an input are NaN,
//!   so a stray read shows in the result.
//! - A second run gives the same bits.
//!
//! A [`Failure`] names the accelerator, the method, its operands and the first wrong element. A
//! random case is first shrunk to a simpler one that still fails.
//!
//! # Optional kernels
//!
//! A back end may keep the default of a kernel that has one, and so answer
//! [`Error::Unsupported`](gradmesh::Error::Unsupported). Its checks then pass, and say `SKIPPED` on
//! stderr. For a back end that is meant to have every kernel, [`check_complete`] and
//! `conformance_tests!(complete: …)` make that answer a failure.

mod family;

use std::fmt;
use std::io::Write;

use gradmesh::Device;
use gradmesh::accel::Accelerator;

pub use family::Family;

/// The first way in which an accelerator broke the contract.
pub struct Failure(String);

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

// The same as `Display`, so that `unwrap` prints the lines as they are.
impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Failure {}

/// Checks one family of kernels on each of `devices`.
pub fn check(family: Family, devices: &[Device]) -> Result<(), Failure> {
    check_same_bits(family, &each_twice(devices))
}

/// Like [`check`], but a device that lacks an optional kernel fails.
pub fn check_complete(family: Family, devices: &[Device]) -> Result<(), Failure> {
    family.checks().check_complete(&each_twice(devices)).map_err(|failure| Failure(failure.0))
}

/// Checks one family on the first device of each pair, and that the second gives the same bits.
pub fn check_same_bits(family: Family, pairs: &[[Device; 2]]) -> Result<(), Failure> {
    let lacking = family.checks().check(pairs).map_err(|failure| Failure(failure.0))?;
    for (device, kernel) in lacking {
        print_skipped(kernel, &format!("{device} does not have this kernel"));
    }
    Ok(())
}

fn print_skipped(check: &str, reason: &str) {
    // The test harness captures `eprintln!`, and would hide it for a test that passes.
    std::io::stderr().write_all(format!("SKIPPED {check}: {reason}\n").as_bytes()).ok();
}

fn each_twice(devices: &[Device]) -> Vec<[Device; 2]> {
    devices.iter().map(|device| [device.clone(), device.clone()]).collect()
}

/// The body of each test that [`conformance_tests!`] makes.
#[doc(hidden)]
pub fn run_test<A: Accelerator, E: fmt::Display>(
    test: &str,
    family: Family,
    accelerators: Result<Vec<A>, E>,
    check: fn(Family, &[Device]) -> Result<(), Failure>,
) {
    let accelerators =
        accelerators.unwrap_or_else(|error| panic!("no accelerator opened: {error}"));
    let devices: Vec<_> = accelerators.into_iter().map(Device::new).collect();
    if devices.is_empty() {
        print_skipped(test, "there is no accelerator to check");
    } else if let Err(failure) = check(family, &devices) {
        panic!("{failure}");
    }
}

/// Makes a `#[test]` for each [`Family`].
///
/// Its argument is a `Result<Vec<impl Accelerator>, impl Display>`, which each test evaluates anew
/// on its own thread. An error fails the test. An empty `Vec` passes it, and says on stderr that
/// it was skipped. With `complete:` before the argument, the tests use [`check_complete`].
#[macro_export]
macro_rules! conformance_tests {
    (@each $check:ident, $accelerators:expr, $($test:ident: $family:ident),+) => {$(
        #[test]
        fn $test() {
            let name = concat!(module_path!(), "::", stringify!($test));
            $crate::run_test(name, $crate::Family::$family, $accelerators, $crate::$check);
        }
    )+};
    (@all $check:ident, $accelerators:expr) => {
        $crate::conformance_tests!(
            @each $check, $accelerators,
            memory: Memory, copy: Copy, unary: Unary, binary: Binary, reduce: Reduce,
            matmul: Matmul, softmax: Softmax, norm: Norm, dropout: Dropout, rotary: Rotary, attention: Attention,
            convolution: Convolution, pooling: Pooling,
            embedding: Embedding, cross_entropy: CrossEntropy, optimizer: Optimizer,
            attention_options: AttentionOptions, quantized: Quantized,
            causal_conv: CausalConv, delta_rule: DeltaRule
        );
    };
    (complete: $accelerators:expr $(,)?) => {
        $crate::conformance_tests!(@all check_complete, $accelerators);
    };
    ($accelerators:expr $(,)?) => {
        $crate::conformance_tests!(@all check, $accelerators);
    };
}
