//! Attention's options on sequences that take several dispatches or blocks.

use gradmesh::accel::{AttentionOptions, DropoutMask, SampleBounds};
use gradmesh::{DType, Device, Error};

use crate::long_attention::{Problem, RESULTS, Sizes, gpu};

pub fn windowed(sizes: Sizes, window: usize) -> Problem {
    let mut options = AttentionOptions::default();
    options.window = Some(window);
    Problem { options: Some(options), ..Problem::new(sizes, true, DType::F32) }
}

pub fn packed(lengths: &[usize], [heads, kv_heads, width]: [usize; 3], causal: bool) -> Problem {
    let (mut options, tokens) = (AttentionOptions::default(), lengths.iter().sum());
    options.samples = Some(SampleBounds::from_lengths(lengths.iter().copied()).unwrap());
    let sizes = [1, tokens, tokens, heads, kv_heads, width];
    Problem { options: Some(options), ..Problem::new(sizes, causal, DType::F32) }
}

pub fn with_dropout(problem: Problem) -> Problem {
    let mask = DropoutMask {
        key: [1, 2],
        threshold: 1 << 30,
        scale: 1.25,
        first_sample: 3,
        first_column: 5,
        row_pitch: 1000,
    };
    Problem { dropout: Some(mask), ..problem }
}

#[test]
fn options_past_a_binding_of_64_kib_equal_the_cpu() {
    let Some(gpu) = gpu(Some(64 << 10)) else { return };
    for problem in [
        windowed([2, 200, 330, 4, 2, 64], 70),
        windowed([1, 1, 3000, 4, 2, 64], 1200),
        packed(&[150, 1, 2, 60, 90, 7], [4, 2, 64], true),
        packed(&[5, 170, 33, 100], [2, 2, 64], false),
    ] {
        with_dropout(problem).assert_equals_the_cpu(&gpu);
    }
}

#[test]
fn windows_and_samples_longer_than_a_thread_may_walk_equal_the_cpu() {
    let Some(gpu) = gpu(None) else { return };
    windowed([1, 2, 9000, 2, 1, 64], 7000).assert_equals_the_cpu(&gpu);
    windowed([1, 420, 420, 32, 1, 4], 330).assert_equals_the_cpu(&gpu);
    packed(&[3, 370, 40], [32, 1, 4], true).assert_equals_the_cpu(&gpu);
}

#[test]
fn blocks_of_windows_and_of_samples_equal_the_cpu_on_cuda() {
    let Some(gpu) = crate::cuda::open().map(Device::new) else { return };
    with_dropout(windowed([2, 600, 700, 4, 2, 16], 100)).assert_equals_the_cpu(&gpu);
    // Its scores are too many for one block to take every sample.
    let problem = packed(&[260, 520, 3, 300, 1], [64, 1, 2], true);
    with_dropout(problem).assert_equals_the_cpu(&gpu);
}

/// A block that was only masked would multiply the NaN by 0, and so be spoilt too.
fn assert_distant_blocks_are_skipped(device: &Device) {
    const TOKENS: usize = 1600;
    for problem in [
        windowed([1, TOKENS, TOKENS, 1, 1, 4], 40),
        packed(&[100; TOKENS / 100], [1, 1, 4], true),
        packed(&[100; TOKENS / 100], [1, 1, 4], false),
    ] {
        let (results, _) = Problem { nan_token: Some(TOKENS / 2), ..problem }.run(device).unwrap();
        for (name, values) in RESULTS.iter().zip(results) {
            let spoilt = |quarter: &[f32]| quarter.iter().any(|value| value.is_nan());
            let quarters: Vec<_> = values.chunks(values.len() / 4).map(spoilt).collect();
            assert_eq!([quarters[0], quarters[2], quarters[3]], [false, true, false], "{name}");
        }
    }
}

fn assert_peak_grows_linearly(device: &Device) {
    let idle = device.memory().current_bytes;
    let peaks = |len: usize| {
        // As one padded batch, these samples would grow with the square of the length.
        let lengths = [vec![len / 2], vec![1; len / 2]].concat();
        [windowed([1, len, len, 1, 1, 8], 300), packed(&lengths, [1, 1, 8], true)]
            .map(|problem| problem.run(device).unwrap().1 - idle)
    };
    for (short, long) in peaks(1024).into_iter().zip(peaks(2048)) {
        assert!(long * 10 <= short * 22, "{short} bytes, then {long} at twice the length");
    }
}

fn assert_bad_options_are_refused(device: &Device) {
    let sizes = [1, 4, 4, 1, 1, 4];
    let mut capped = windowed(sizes, 2);
    capped.options.get_or_insert_default().soft_cap = Some(0.0);
    for problem in [
        windowed(sizes, 0),
        Problem { causal: false, ..windowed(sizes, 2) },
        Problem { sizes, ..packed(&[2, 3], [1, 1, 4], true) },
        capped,
    ] {
        assert!(matches!(problem.run(device), Err(Error::Invalid { .. })), "{problem:?}");
    }
}

#[test]
fn options_skip_blocks_in_linear_memory_and_are_checked_on_wgpu() {
    let Some(gpu) = gpu(None) else { return };
    assert_distant_blocks_are_skipped(&gpu);
    assert_peak_grows_linearly(&gpu);
    assert_bad_options_are_refused(&gpu);
}

#[test]
fn options_skip_blocks_in_linear_memory_and_are_checked_on_cuda() {
    let Some(gpu) = crate::cuda::open().map(Device::new) else { return };
    assert_distant_blocks_are_skipped(&gpu);
    assert_peak_grows_linearly(&gpu);
    assert_bad_options_are_refused(&gpu);
}
