//! WGPU: as the adapter is, and as the least that an adapter may be.

#[path = "../../../tests/common/adapter.rs"]
mod adapter;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Mutex;

pub use adapter::open;
use gradmesh::accel::{Wgpu, WgpuProbe, WgpuRestrictions};
use gradmesh::{Device, Tensor};
use gradmesh_conformance::{Family, check, check_complete, conformance_tests};

use crate::translation::assert_translates;

conformance_tests!(complete: gradmesh::Result::Ok(Vec::from_iter(open(Default::default()))));

/// Returns the names of the kernels.
fn translate_all(probe: &WgpuProbe) -> BTreeSet<String> {
    let sources = probe.sources();
    sources.iter().for_each(|(kernel, source)| assert_translates(kernel, source));
    sources.into_iter().map(|(kernel, _)| kernel.to_owned()).collect()
}

fn kernels_in_the_shader_files() -> BTreeSet<String> {
    // Cargo runs a test in its package's folder. A bundled binary may hold no path of the checkout.
    let files = Path::new("../shaders/wgsl").read_dir().unwrap();
    let text: String =
        files.filter_map(|file| std::fs::read_to_string(file.unwrap().path()).ok()).collect();
    let lists = text.lines().filter_map(|line| line.strip_prefix("//@kernel "));
    lists.flat_map(str::split_whitespace).map(Into::into).collect()
}

#[test]
fn every_kernel_conforms_with_no_optional_feature_and_translates_to_msl_and_hlsl() {
    // A binding holds the suite's longest row, but not two of them, and large operands have seams.
    let least = WgpuRestrictions {
        baseline: true,
        binding_bytes: Some(320 << 10),
        buffer_bytes: Some(500 << 10),
        ..Default::default()
    };
    if open(least).is_none() {
        return;
    }
    // This is the longest test, so two devices share its families.
    let families = Mutex::new(Family::ALL.iter().rev());
    let check_some = || {
        let wgpu = open(least).unwrap();
        let (probe, device) = (wgpu.probe(), [Device::new(wgpu)]);
        for &family in std::iter::from_fn(|| families.lock().unwrap().next()) {
            check_complete(family, &device).unwrap();
        }
        translate_all(&probe)
    };
    let mut translated = std::thread::scope(|scope| {
        let other = scope.spawn(check_some);
        &check_some() | &other.join().unwrap()
    });

    // The suite reaches only the tiles that this adapter likes.
    for tile in Wgpu::tile_names() {
        let wgpu = open(WgpuRestrictions { tile: Some(tile), ..least }).unwrap();
        let (probe, device) = (wgpu.probe(), Device::new(wgpu));
        // Compiling is slow, so only the small tiles take the unaligned form.
        for side in [128, 127].into_iter().take(if tile.ends_with("x4") || tile.ends_with("x32") {
            2
        } else {
            1
        }) {
            let ones = Tensor::full(&device, 1.0, &[side, side]).unwrap();
            ones.matmul(&ones).unwrap();
        }
        translated.extend(translate_all(&probe));
    }
    let missed: Vec<_> = kernels_in_the_shader_files().difference(&translated).cloned().collect();
    assert!(missed.is_empty(), "{missed:?} did not run");
}

#[test]
fn tensors_in_oversized_buffers_move_with_their_values_when_memory_runs_out() {
    const MIB: usize = 1 << 20;
    let limited = WgpuRestrictions { memory_bytes: Some(7 * MIB), ..Default::default() };
    let Some(wgpu) = open(limited) else { return };
    let (probe, device) = (wgpu.probe(), Device::new(wgpu));
    let full = |value: f32, mib: usize| Tensor::full(&device, value, &[mib * MIB / 4]);
    drop([2, 2].map(|mib| full(0.0, mib).unwrap()));
    let created = probe.counts().buffers_created;
    let [one, two] = [1.0, 2.0].map(|value| full(value, 1).unwrap());
    assert_eq!(probe.counts().buffers_created, created);

    let three = full(3.0, 5).unwrap();
    assert!(full(4.0, 1).is_err());
    for (tensor, value) in [(one, 1.0), (two, 2.0), (three, 3.0)] {
        assert!(tensor.to_vec().unwrap().iter().all(|&element: &f32| element == value));
    }
    assert_eq!(full(4.0, 7).unwrap().to_vec().unwrap().last(), Some(&4.0f32));
}

#[test]
fn the_kernels_that_use_subgroups_and_immediates_translate_too() {
    let Some(wgpu) = open(Default::default()) else { return };
    let (probe, device) = (wgpu.probe(), [Device::new(wgpu)]);
    check(Family::CrossEntropy, &device).unwrap();
    assert!(translate_all(&probe).contains("cross_entropy_statistics"));
}
