//! WGPU's products and attention on cooperative matrices. `scripts/with-lavapipe` supplies a driver that has them.

use std::env;
use std::io::Write;
use std::process::Command;
use std::time::Duration;

use gradmesh::DType::{BF16, F32, U32};
use gradmesh::accel::{
    Accelerator, Attention, AttentionGradients, Blocks, Cpu, Quantization, Target, Wgpu,
};
use gradmesh::{Device, Tensor};
use gradmesh_conformance::{Family, check_complete};
use half::{bf16, f16};
use naga::back::{msl, spv};
use naga::valid::{Capabilities, ValidationFlags, Validator};

use crate::child::Watched;
use crate::long_attention::Array;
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

/// The names of the kernels that `body` ran.
fn ran(gpu: Wgpu, body: impl FnOnce(Device)) -> Vec<&'static str> {
    let probe = gpu.probe();
    body(Device::new(gpu));
    probe.sources().into_iter().map(|(kernel, _)| kernel).collect()
}

/// Set where a test runs in a process of its own, to the number of its case.
const CASE: &str = "COOPERATIVE_TEST_CASE";

/// With an empty cache, a software driver compiles these shaders for minutes.
const SHADER_TIME_LIMIT: Duration = Duration::from_secs(1200);

/// Runs the calling test again on `case`, and gives the warnings that it printed.
fn warnings_of(case: usize) -> Vec<String> {
    let mut again = Command::new(env::current_exe().unwrap());
    again.args(["--exact", std::thread::current().name().unwrap()]);
    let output =
        again.env(CASE, case.to_string()).start().with_time_limit(SHADER_TIME_LIMIT).finish();
    let report = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(report.contains(" 1 passed"), "case {case}: {report}");
    report.lines().filter(|line| line.starts_with("warning:")).map(Into::into).collect()
}

/// Integers of 4 bits, times each row's own magnitude.
fn values([rows, columns]: [usize; 2], magnitudes: &[f32]) -> Vec<f32> {
    let value = |index: usize| {
        let digits = (((index + rows).pow(2) as u32).wrapping_mul(0x9e37_79b9) >> 28) as f32 - 8.0;
        digits * magnitudes[index / columns % magnitudes.len()]
    };
    (0..rows * columns).map(value).collect()
}

/// A linear layer's output, and the gradients of its input and its weight.
fn layer_products(device: &Device, [tokens, inputs, outputs]: [usize; 3]) -> Vec<Vec<f32>> {
    let matrix = |shape: [usize; 2], magnitudes| {
        let wide = Tensor::from_slice(device, &values(shape, magnitudes), &shape);
        wide.unwrap().to_dtype(BF16).unwrap()
    };
    let x = matrix([tokens, inputs], &[1e5, 3e3]);
    let weight = matrix([outputs, inputs], &[0.02]);
    let dy = matrix([tokens, outputs], &[1e-8, 0.0, 3e-10]);
    let transposed = |matrix: &Tensor| matrix.transpose(0, 1).unwrap();
    [x.matmul(&transposed(&weight)), dy.matmul(&weight), transposed(&dy).matmul(&x)]
        .map(|product| product.unwrap().to_dtype(F32).unwrap().to_vec().unwrap())
        .into()
}

/// The output of a linear layer whose weight is in `q8_0`.
fn quantised_product(device: &Device) -> Vec<Vec<f32>> {
    let (tokens, inputs, outputs, format) = (40, 64, 44, Quantization::Q8_0);
    let x = Vec::from_iter(values([tokens, inputs], &[1.0]).into_iter().map(bf16::from_f32));
    let x = Array::from_bytes(device, BF16, &[tokens, inputs], bytemuck::cast_slice(&x));
    let mut bytes = Vec::new();
    for codes in values([outputs, inputs], &[1.0]).chunks(format.block_len()) {
        bytes.extend(f16::from_f32(0.25).to_le_bytes());
        bytes.extend(codes.iter().map(|&code| (code as i8).cast_unsigned()));
    }
    let words = Array::from_bytes(device, U32, &[outputs, format.row_words(inputs)], &bytes);
    let out = Array::new(device, BF16, &[tokens, outputs]);
    let weight = Blocks::new(words.view(), format, inputs);
    let target = Target { view: out.view(), accumulate: false };
    device.kernels().quantized_matmul(true, x.view(), weight, target).unwrap();
    vec![out.values(device)]
}

/// Attention's output, and the gradients of its queries, keys and values.
fn attention(device: &Device) -> Vec<Vec<f32>> {
    const SHAPE: [usize; 4] = [1, 70, 1, 64];
    let head = |magnitudes: &[f32]| {
        let narrow = values([70, 64], magnitudes).into_iter().map(bf16::from_f32);
        Array::from_bytes(device, BF16, &SHAPE, bytemuck::cast_slice(&Vec::from_iter(narrow)))
    };
    let (query, key, value) = (head(&[1e5]), head(&[1e-7, 3e-8]), head(&[1e5, 7.0]));
    let (doutput, logs) = (head(&[1e-8, 0.0, 3e-10]), Array::new(device, F32, &[1, 1, 70]));
    let results = [(); 4].map(|()| Array::new(device, BF16, &SHAPE));
    let [output, dquery, dkey, dvalue] = results.each_ref().map(Array::view);
    let operands = Attention {
        query: query.view(),
        key: key.view(),
        value: value.view(),
        output,
        log_sum_exp: logs.view(),
        scale: 0.125,
        causal: false,
        dropout: None,
    };
    let gradients =
        AttentionGradients { output: doutput.view(), query: dquery, key: dkey, value: dvalue };
    device.kernels().attention(Attention { ..operands }).unwrap();
    device.kernels().attention_backward(operands, gradients).unwrap();
    results.iter().map(|result| result.values(device)).collect()
}

fn assert_like_the_cpu(device: &Device, work: impl Fn(&Device) -> Vec<Vec<f32>>) {
    let expected = work(&Device::new(Cpu::new().unwrap()));
    for (found, expected) in work(device).into_iter().zip(expected) {
        let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
        assert!(largest > 0.0);
        for (found, expected) in found.into_iter().zip(expected) {
            // A result may round to the next bf16, and attention rounds its weights too.
            let tolerance = expected.abs() / 128.0 + largest * 2e-3;
            assert!((found - expected).abs() <= tolerance, "{found} is not {expected}");
        }
    }
}

/// Checks `family` in a process of its own, which must print no warning: a variant that was turned
/// down would leave the suite to the plain kernels. `check_kernels` gets the names of those that ran.
fn assert_conforms(family: Family, check_kernels: impl FnOnce(Vec<&'static str>)) {
    let Some(gpu) = always() else { return };
    if env::var_os(CASE).is_none() {
        return assert_eq!(warnings_of(0), [""; 0]);
    }
    check_kernels(ran(gpu, |device| check_complete(family, &[device]).unwrap()));
}

#[test]
fn products_conform() {
    assert_conforms(Family::Matmul, |kernels| {
        assert!(kernels.contains(&"cooperative") && kernels.contains(&"cooperative_unaligned"));
    });
}

#[test]
fn quantised_weights_are_widened_in_the_tile_and_conform() {
    assert_conforms(Family::Quantized, |kernels| {
        assert!(kernels.contains(&"cooperative_of_blocks"))
    });
}

#[test]
fn attention_conforms() {
    assert_conforms(Family::AttentionOptions, |kernels| {
        assert!(kernels.iter().filter(|&&kernel| kernel == "cooperative_dkeys").count() >= 10);
    });
}

#[test]
fn activations_of_1e5_do_not_overflow_and_gradients_of_1e_minus_8_do_not_vanish() {
    let Some(gpu) = always() else { return };
    // The output has enough tiles for the large one.
    let kernels = ran(gpu, |device| {
        assert_like_the_cpu(&device, |device| layer_products(device, [516, 36, 516]));
        assert_like_the_cpu(&device, attention);
    });
    assert!(kernels.contains(&"cooperative") && kernels.contains(&"cooperative_dkeys"));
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
    // Each is a text of the source, what replaces it, and the kernel that this spoils.
    let faults = [
        ("coopLoad<Right>(&b_panel[column", "coopLoadT<Right>(&b_panel[column", "product"),
        ("const SCALED = true", "const SCALED = false", "product"),
        ("at >= vec4(row + band.low)", "at > vec4(row + band.low + 4)", "attention"),
    ];
    let Some(gpu) = always() else { return };
    if let Ok(case) = env::var(CASE) {
        let (from, to, _) = faults[case.parse::<usize>().unwrap()];
        let device = Device::new(gpu.with_cooperative_source_edited(from, to));
        assert_like_the_cpu(&device, |device| layer_products(device, [40, 36, 44]));
        return assert_like_the_cpu(&device, attention);
    }
    for (case, (_, to, kernel)) in faults.into_iter().enumerate() {
        let warnings = warnings_of(case);
        let names_it = |warning: &str| warning.contains(&format!("cooperative {kernel} ("));
        assert!(matches!(&warnings[..], [only] if names_it(only)), "{to}: {warnings:?}");
    }
}

#[test]
fn a_fault_in_the_quantised_variant_alone_is_found_at_its_first_use() {
    let Some(gpu) = always() else { return };
    if env::var_os(CASE).is_some() {
        let spoiled = gpu.with_cooperative_source_edited("decode(lines.y,", "decode(lines.x,");
        let device = Device::new(spoiled);
        // The second product must not warn again.
        assert_like_the_cpu(&device, quantised_product);
        return assert_like_the_cpu(&device, quantised_product);
    }
    let warnings = warnings_of(0);
    assert!(matches!(&warnings[..], [only] if only.contains("q8_0")), "{warnings:?}");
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
    let (second, later_dispatches, peak_bytes) = choose();
    assert!(first == second && later_dispatches < dispatches && peak_bytes == 0);

    let files = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
    for file in files.filter(|file| file.to_str().unwrap().contains("wgpu-matrices")) {
        std::fs::write(file, "plain\n").unwrap();
    }
    assert!(
        choose()
            .0
            .ends_with("products on no cooperative matrices, attention on no cooperative matrices")
    );
    assert!(always().unwrap().arithmetic().contains("attention on cooperative matrices of"));
}

#[test]
fn every_variant_is_valid_and_translates_to_spirv_and_metal() {
    let Some(gpu) = open(Default::default()) else { return };
    let sources = gpu.cooperative_sources().unwrap();
    for matrices in ["coop_mat16x16<f16, A>", "coop_mat8x8<f16, A>", "coop_mat8x8<f32, A>"] {
        assert!(sources.iter().any(|(_, source)| source.contains(matrices)), "{matrices}");
    }
    for name in ["cooperative", "cooperative_of_blocks", "cooperative_dkeys"] {
        for threads in ["const THREADS = 128u;", "const THREADS = 256u;"] {
            let found =
                sources.iter().any(|(kernel, source)| *kernel == name && source.contains(threads));
            assert!(found, "{name} with {threads}");
        }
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
