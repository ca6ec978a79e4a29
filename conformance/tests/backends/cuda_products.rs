//! CUDA's products where the suite does not reach: TF32, copies, and work that takes several chunks.

use gradmesh::accel::{AnyBuffer, Convolution, Target, View};
use gradmesh::{DType, Device, Tensor};

use crate::cuda::open;
use crate::long_attention::{Array, cpu};

#[test]
fn tf32_is_off_until_it_is_allowed() {
    // TF32 has 10 bits of mantissa, and so rounds this to 1.
    const FINE: f32 = 1.0 + 1.0 / 4096.0;
    let means = |device: Device| {
        [&[256, 256][..], &[2, 256, 256]].map(|shape| {
            let [a, b] = [FINE, 1.0 / 256.0].map(|x| Tensor::full(&device, x, shape).unwrap());
            a.matmul(&b).unwrap().to_vec().unwrap()[0]
        })
    };
    let (Some(plain), Some(allowed)) = (open(), open()) else { return };
    assert_eq!(means(Device::new(plain)), [FINE; 2]);
    assert_eq!(means(Device::new(allowed.allow_tf32(true))), [1.0; 2]);
}

#[test]
fn a_product_copies_no_operand_that_cublas_can_read() {
    let Some(gpu) = open().map(Device::new) else { return };
    let scratch = |dtypes: [DType; 3], strides: [usize; 3]| {
        let [a, b, out] = dtypes.map(|dtype| Array::random(&gpu, dtype, &[2, 32, 32], 1));
        let part = |view| View { shape: &[2, 8, 8], strides: &strides, offset: 1, ..view };
        let view = View { shape: &[2, 8, 8], strides: &[64, 8, 1], ..out.view() };
        gpu.reset_peak_memory();
        let target = Target { view, accumulate: true };
        gpu.kernels().matmul(part(a.view()), part(b.view()), target).unwrap();
        gpu.memory().peak_bytes - gpu.memory().current_bytes
    };
    let (wide, narrow) = (DType::F32, DType::BF16);
    for dtypes in [[wide; 3], [narrow; 3], [narrow, narrow, wide]] {
        for strides in [[64, 8, 1], [64, 1, 8], [0, 11, 1], [8, 1, 17]] {
            assert_eq!(scratch(dtypes, strides), 0, "{dtypes:?} with strides {strides:?}");
        }
        assert!(scratch(dtypes, [128, 16, 2]) > 0);
    }
}

#[test]
fn a_side_past_the_limit_of_cublas_is_refused() {
    let Some(gpu) = open().map(Device::new) else { return };
    let [one, out] = [1, 2].map(|seed| Array::random(&gpu, DType::F32, &[1, 1, 1], seed));
    let repeated = |shape| View::<AnyBuffer> { shape, strides: &[0; 3], ..one.view() };
    let (a, b) = (repeated(&[1, 1, 1 << 31]), repeated(&[1, 1 << 31, 1]));
    let target = Target { view: out.view(), accumulate: false };
    let error = gpu.kernels().matmul(a, b, target).unwrap_err().to_string();
    assert!(error.contains("past cuBLAS's limit of 2147483647"), "{error}");
    gpu.kernels().synchronize().unwrap();
}

/// A convolution and its two gradients, for the shapes of its input, weight and result.
fn convolve(device: &Device, options: Convolution, shapes: [[usize; 4]; 3]) -> [Vec<f32>; 3] {
    let random = |which: usize| Array::random(device, DType::F32, &shapes[which], which as u64);
    let ([x, weight, dy], [dx, dweight, y]) = ([0, 1, 2].map(random), [0, 1, 2].map(random));
    let (kernels, target) = (device.kernels(), |view| Target { view, accumulate: false });
    kernels.convolution(options, x.view(), weight.view(), None, y.view()).unwrap();
    kernels
        .convolution_input_gradient(options, weight.view(), dy.view(), target(dx.view()))
        .unwrap();
    kernels
        .convolution_weight_gradient(options, x.view(), dy.view(), target(dweight.view()))
        .unwrap();
    [y, dx, dweight].map(|result| result.values(device))
}

#[test]
fn a_convolution_of_several_chunks_equals_the_cpu() {
    let Some(gpu) = open().map(Device::new) else { return };
    let plain = Convolution::new();
    // Each has just over 2²⁵ values in its patches. They are cut by row, column, image and group.
    for (options, shapes) in [
        (plain.stride([2, 1]).padding(3), [[1, 8, 599, 290], [1, 8, 7, 7], [1, 1, 300, 290]]),
        (plain.dilation([1, 2]), [[1, 2, 1, 66_510], [1, 2, 1, 256], [1, 1, 1, 66_000]]),
        (plain.padding(3), [[3, 8, 170, 170], [1, 8, 7, 7], [3, 1, 170, 170]]),
        (plain.padding(3).groups(3), [[2, 12, 170, 170], [3, 4, 7, 7], [2, 3, 170, 170]]),
    ] {
        let [got, expected] = [&gpu, &cpu()].map(|device| convolve(device, options, shapes));
        for (name, (got, expected)) in ["y", "dx", "dweight"].iter().zip(got.iter().zip(expected)) {
            let tolerance = 5e-5 * expected.iter().fold(0.0, |most, x| x.abs().max(most));
            let agree = got.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance);
            assert!(agree, "{name} differs for {shapes:?} with {options}");
        }
    }
}
