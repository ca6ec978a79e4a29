//! CUDA's fused attention: how it shares out large problems, and what happens when it is wrong.

use std::env;
use std::process::Command;

use gradmesh::{DType, Device};
use gradmesh_conformance::{Family, check_complete};

use crate::child::Watched;
use crate::cuda::{open, skip, unguarded};
use crate::long_attention::Problem;
use crate::long_options::{packed, windowed, with_dropout};

/// The stand-in's switch that changes a kernel's source.
const PLANT: &str = "CUDA_STANDIN_PLANT";
/// Each is `right=>wrong`.
const FAULTS: [&str; 5] = [
    "wait_for_copies();\n        __syncthreads();=>__syncthreads();",
    "wait_for_copies();\n        __syncthreads();=>wait_for_copies();",
    "offset >= to) scores=>offset > to) scores",
    "high - problem.window, high}=>high - problem.window - 1, high}",
    // Only the keys' gradients take this mask.
    "1 - band.high, 1 - band.low}=>2 - band.high, 1 - band.low}",
];

fn bf16(problem: Problem) -> Problem {
    Problem { dtype: DType::BF16, ..problem }
}

/// Runs the calling test again with `fault` planted, and returns all that it printed.
fn with_fault(fault: &str) -> String {
    let (test, cache) = (std::thread::current(), tempfile::tempdir().unwrap());
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", test.name().unwrap()]);
    // A wrong kernel must not reach the cache of right ones.
    let output = command.env(PLANT, fault).env("GRADMESH_CACHE_DIR", cache.path()).finish();
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && report.contains(" 1 passed"), "{fault}: {report}");
    report
}

fn can_plant() -> bool {
    let on_standins = env::var_os("CUDA_STANDIN").is_some();
    if !on_standins {
        skip("it needs scripts/with-cuda-standin");
    }
    on_standins
}

#[test]
fn every_way_to_share_out_the_work_equals_the_cpu() {
    let Some(gpu) = unguarded().map(Device::new) else { return };
    for problem in [
        // One block takes both heads of a key head, in several tiles each.
        Problem::new([384, 35, 35, 2, 1, 32], true, DType::BF16),
        // One takes two heads, and another the third.
        Problem::new([200, 3, 3, 3, 1, 32], true, DType::BF16),
        // The keys fill one section of the cache and half of another.
        bf16(windowed([1, 2, 22_000, 6, 3, 64], 100)),
        with_dropout(bf16(packed(&[260, 520, 3, 300, 1], [3, 1, 64], true))),
        // Other samples of as many tokens need other tables.
        with_dropout(bf16(packed(&[1, 300, 3, 520, 260], [3, 1, 64], true))),
    ] {
        problem.assert_equals_the_cpu(&gpu);
    }
}

#[test]
fn tensor_cores_pass_their_check_and_take_no_memory_for_scores() {
    let Some(gpu) = open() else { return };
    let unfused = Device::new(open().unwrap().allow_fused_attention(false));
    let fused = Device::new(gpu);
    for width in [64, 96, 128, 256] {
        let problem = Problem::new([1, 256, 256, 1, 1, width], true, DType::BF16);
        problem.assert_equals_the_cpu(&fused);
        let peak = |device: &Device| {
            let idle = device.memory().current_bytes;
            problem.run(device).unwrap().1 - idle
        };
        let scores = 256 * 256 * size_of::<f32>();
        assert!(peak(&fused) + 2 * scores <= peak(&unfused), "{width}");
    }
}

#[test]
fn the_suite_catches_a_missing_wait_a_missing_barrier_and_wrong_masks() {
    if env::var_os(PLANT).is_some() {
        let gpu = Device::new(unguarded().unwrap());
        let failure = check_complete(Family::AttentionOptions, &[gpu]).unwrap_err().to_string();
        assert!(failure.contains("attention_with_options"), "{failure}");
        assert!(!failure.contains("cannot build"), "{failure}");
    } else if can_plant() {
        for fault in FAULTS {
            with_fault(fault);
        }
    }
}

#[test]
fn a_wrong_kernel_is_turned_off_with_one_warning_and_results_stay_right() {
    if env::var_os(PLANT).is_some() {
        let gpu = Device::new(open().unwrap());
        bf16(windowed([1, 150, 150, 2, 1, 64], 70)).assert_equals_the_cpu(&gpu);
    } else if can_plant() {
        let causes = FAULTS.map(|fault| (fault, "where cuBLAS has"));
        for (fault, cause) in causes.into_iter().chain([("struct Band=>struct", "cannot build")]) {
            let report = with_fault(fault);
            let warnings = report.matches("warning: fused attention for heads of 64").count();
            assert!(warnings == 1 && report.contains(cause), "{fault}: {report}");
        }
    }
}
