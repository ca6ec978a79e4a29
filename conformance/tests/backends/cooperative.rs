//! WGPU's products on cooperative matrices. `scripts/with-lavapipe` supplies a driver that has them.

use std::env;
use std::io::Write;
use std::process::Command;

use gradmesh::DType::{BF16, F32};
use gradmesh::accel::{Accelerator, Cpu, Wgpu};
use gradmesh::{Device, Tensor};
use gradmesh_conformance::{Family, check_complete};
use naga::back::{msl, spv};
use naga::valid::{Capabilities, ValidationFlags, Validator};

use crate::wgpu::open;

/// A device on which every product that can takes them.
fn always() -> Option<Wgpu> {
    let gpu = open(Default::default())?.always_cooperative();
    if gpu.is_none() {
        let why = "the adapter has no cooperative matrices";
        assert!(env::var_os("GRADMESH_REQUIRE_COOPERATIVE_MATRICES").is_none(), "{why}");
        let notice = format!("SKIPPED {}: {why}\n", std::thread::current().name().unwrap());
        std::io::stderr().write_all(notice.as_bytes()).unwrap();
    }
    gpu
}

fn ran(gpu: Wgpu, body: impl FnOnce(Device)) -> Vec<&'static str> {
    let probe = gpu.probe();
    body(Device::new(gpu));
    probe.sources().into_iter().map(|(kernel, _)| kernel).collect()
}

/// In bf16. Each row has its own magnitude, and integers of 4 bits times that.
fn matrix(device: &Device, shape: [usize; 2], magnitudes: &[f32]) -> Tensor {
    let value = |index: usize| {
        let digits = ((index as u32).wrapping_mul(0x9e37_79b9) >> 28) as f32 - 8.0;
        digits * magnitudes[index / shape[1] % magnitudes.len()]
    };
    let values = Vec::from_iter((0..shape[0] * shape[1]).map(value));
    Tensor::from_slice(device, &values, &shape).unwrap().to_dtype(BF16).unwrap()
}

/// A linear layer's output, and the gradients of its input and its weight.
fn layer_products(device: &Device, [tokens, inputs, outputs]: [usize; 3]) -> [Vec<f32>; 3] {
    let x = matrix(device, [tokens, inputs], &[1e5, 3e3]);
    let weight = matrix(device, [outputs, inputs], &[0.02]);
    let dy = matrix(device, [tokens, outputs], &[1e-8, 0.0, 3e-10]);
    let transposed = |matrix: &Tensor| matrix.transpose(0, 1).unwrap();
    [x.matmul(&transposed(&weight)), dy.matmul(&weight), transposed(&dy).matmul(&x)]
        .map(|product| product.unwrap().to_dtype(F32).unwrap().to_vec().unwrap())
}

fn assert_like_the_cpu(device: &Device, sizes: [usize; 3]) {
    let expected = layer_products(&Device::new(Cpu::new().unwrap()), sizes);
    for (found, expected) in layer_products(device, sizes).into_iter().zip(expected) {
        let largest = expected.iter().fold(0.0, |largest, own| own.abs().max(largest));
        assert!(largest > 0.0);
        for (found, expected) in found.into_iter().zip(expected) {
            // Sums in another order may round to the next bf16.
            let tolerance = expected.abs() / 128.0 + largest * 1e-6;
            assert!((found - expected).abs() <= tolerance, "{found} is not {expected}");
        }
    }
}

#[test]
fn products_conform() {
    let Some(gpu) = always() else { return };
    let kernels = ran(gpu, |device| check_complete(Family::Matmul, &[device]).unwrap());
    assert!(kernels.contains(&"cooperative") && kernels.contains(&"cooperative_unaligned"));
}

#[test]
fn quantised_weights_are_widened_in_the_tile_and_conform() {
    let Some(gpu) = always() else { return };
    let kernels = ran(gpu, |device| check_complete(Family::Quantized, &[device]).unwrap());
    assert!(kernels.contains(&"cooperative_of_blocks"));
}

#[test]
fn activations_of_1e5_do_not_overflow_and_gradients_of_1e_minus_8_do_not_vanish() {
    let Some(gpu) = always() else { return };
    // The output has enough tiles for the large one.
    let kernels = ran(gpu, |device| assert_like_the_cpu(&device, [520, 36, 1028]));
    assert!(kernels.contains(&"cooperative"));
}

#[test]
fn an_f32_product_keeps_all_its_digits() {
    let Some(device) = always().map(Device::new) else { return };
    let fine = Tensor::full(&device, 1.0 + 2f32.powi(-17), &[64, 64]).unwrap();
    let product = fine.matmul(&Tensor::full(&device, 1.0, &[64, 64]).unwrap()).unwrap();
    assert_eq!(product.to_vec().unwrap(), [64.0 + 2f32.powi(-11); 64 * 64]);
}

#[test]
fn a_planted_wrong_variant_is_turned_down_with_a_warning() {
    const PLANT: &str = "PLANTED_FAULT";
    let faults = [
        ("coopLoad<Right>(&b_panel[column", "coopLoadT<Right>(&b_panel[column"),
        ("const SCALED = true", "const SCALED = false"),
        ("k < p.depth; k += PANEL_DEPTH", "k + PANEL_DEPTH <= p.depth; k += PANEL_DEPTH"),
    ];
    let Some(gpu) = always() else { return };
    if let Ok(index) = env::var(PLANT) {
        let (from, to) = faults[index.parse::<usize>().unwrap()];
        let gpu = gpu.with_cooperative_source_edited(from, to);
        return assert_like_the_cpu(&Device::new(gpu), [40, 36, 44]);
    }
    for (index, fault) in faults.into_iter().enumerate() {
        let mut again = Command::new(env::current_exe().unwrap());
        again.args(["--exact", std::thread::current().name().unwrap()]);
        let output = again.env(PLANT, index.to_string()).output().unwrap();
        let report = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(report.contains(" 1 passed"), "{fault:?}: {report}");
        assert_eq!(report.matches("in f16 are turned off").count(), 1, "{fault:?}: {report}");
    }
}

#[test]
fn the_choice_is_timed_once_and_ranks_can_compare_it() {
    if always().is_none() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let choose = || {
        let gpu = open(Default::default()).unwrap().with_cache_folder(folder.path());
        (gpu.arithmetic(), gpu.probe().counts().dispatches, gpu.memory().peak_bytes)
    };
    let (first, dispatches, peak_bytes) = choose();
    assert!(dispatches > 0 && peak_bytes == 0);
    assert_eq!(choose(), (first, 0, 0));

    let files = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
    for file in files.filter(|file| file.to_str().unwrap().contains("wgpu-matrices")) {
        std::fs::write(file, "plain\n").unwrap();
    }
    assert!(choose().0.ends_with("products on no cooperative matrices"));
    assert!(always().unwrap().arithmetic().contains("products on cooperative matrices of"));
}

#[test]
fn every_variant_is_valid_and_translates_to_spirv_and_metal() {
    let Some(gpu) = open(Default::default()) else { return };
    let sources = gpu.cooperative_sources().unwrap();
    for matrices in ["coop_mat16x16<f16, A>", "coop_mat8x8<f16, A>", "coop_mat8x8<f32, A>"] {
        assert!(sources.iter().any(|(_, source)| source.contains(matrices)), "{matrices}");
    }
    for (kernel, source) in sources {
        let module = naga::front::wgsl::parse_str(&source)
            .unwrap_or_else(|error| panic!("{kernel}: {}", error.emit_to_string(&source)));
        let info = Validator::new(ValidationFlags::all(), Capabilities::all())
            .validate(&module)
            .unwrap_or_else(|error| panic!("{kernel}: {}", error.emit_to_string(&source)));
        let options = spv::Options { lang_version: (1, 6), ..Default::default() };
        spv::write_vec(&module, &info, &options, None).expect(kernel);
        // Metal has matrices of 8 alone.
        if source.contains("coop_mat8x8") {
            let options = msl::Options {
                lang_version: (2, 3),
                fake_missing_bindings: true,
                ..Default::default()
            };
            let (_, entries) =
                msl::write_string(&module, &info, &options, &Default::default()).expect(kernel);
            assert!(matches!(entries.entry_point_names[..], [Ok(_)]), "{kernel}");
        }
    }
}
