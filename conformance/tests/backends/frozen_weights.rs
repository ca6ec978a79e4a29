//! Frozen weights that are larger than a slab: the GPUs use them exactly, and never widen them whole.

use gradmesh::DType::{self, BF16, F32, U32};
use gradmesh::Device;
use gradmesh::accel::{AnyBuffer, Blocks, Quantization, Target, View};
use half::{bf16, f16};

use crate::long_attention::Array;

/// Of the weight, as it is stored. As a product's depth, its rows are too many for one slab.
const ROWS: usize = 17_000;
const COLUMNS: usize = 1024;
/// More than a thin product has.
const TOKENS: usize = 5;

/// Integers from -8 to 7. Their sums of products are exact in f32, in any order.
fn integers(count: usize) -> Vec<f32> {
    let mix = |index: u32| index.wrapping_mul(0x9e37_79b9);
    let bits = (0..count as u32).map(|index| mix(mix(index) ^ mix(index) >> 15));
    bits.map(|bits| (bits >> 28) as f32 - 8.0).collect()
}

fn upload(device: &Device, dtype: DType, shape: &[usize], values: &[f32]) -> Array {
    if dtype == F32 {
        return Array::from_bytes(device, F32, shape, bytemuck::cast_slice(values));
    }
    let narrow: Vec<_> = values.iter().map(|&value| bf16::from_f32(value)).collect();
    Array::from_bytes(device, BF16, shape, bytemuck::cast_slice(&narrow))
}

/// `weight` in blocks whose scale is 1.
fn upload_q4_0(device: &Device, weight: &[f32]) -> Array {
    let mut bytes = Vec::new();
    for block in weight.chunks(32) {
        let code = |index: usize| (block[index] + 8.0) as u8;
        bytes.extend(f16::ONE.to_le_bytes());
        bytes.extend((0..16).map(|index| code(index) | code(index + 16) << 4));
    }
    Array::from_bytes(device, U32, &[ROWS, Quantization::Q4_0.row_words(COLUMNS)], &bytes)
}

/// Adds `a` times the weight, or times its transpose, to `sums`.
fn add_product(a: &[f32], weight: &[f32], transposed: bool, sums: &mut [f32]) {
    for (a, sums) in a.chunks(a.len() / TOKENS).zip(sums.chunks_mut(sums.len() / TOKENS)) {
        for (row, weights) in weight.chunks(COLUMNS).enumerate() {
            if transposed {
                sums[row] += a.iter().zip(weights).map(|(a, weight)| a * weight).sum::<f32>();
            } else {
                sums.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += a[row] * weight);
            }
        }
    }
}

/// Runs `kernel`, and checks that it takes less scratch than the whole weight would in `dtype`.
fn assert_not_widened_whole(
    device: &Device,
    dtype: DType,
    kernel: impl Fn() -> gradmesh::Result<()>,
) {
    device.reset_peak_memory();
    kernel().unwrap();
    let scratch = device.memory().peak_bytes - device.memory().current_bytes;
    assert!(scratch < ROWS * COLUMNS * dtype.size() * 3 / 4, "{scratch} bytes of scratch");
}

/// As a batch of one matrix.
fn matrix<'a>(
    array: &'a Array,
    shape: &'a [usize; 3],
    strides: &'a [usize; 3],
) -> View<'a, AnyBuffer> {
    View { shape, strides, ..array.view() }
}

fn check_products(device: &Device, weight: &[f32], narrow: &Array) {
    let (kernels, words) = (device.kernels(), upload_q4_0(device, weight));
    for transposed in [true, false] {
        let [depth, width] = if transposed { [COLUMNS, ROWS] } else { [ROWS, COLUMNS] };
        let [down, across] = if transposed { [1, COLUMNS] } else { [COLUMNS, 1] };
        let (inputs, before) = (integers(TOKENS * depth), integers(TOKENS * width));
        let mut sums = before.clone();
        add_product(&inputs, weight, transposed, &mut sums);
        let rounded: Vec<_> = sums.iter().map(|&sum| bf16::from_f32(sum).to_f32()).collect();

        let a = upload(device, BF16, &[TOKENS, depth], &inputs);
        let out = upload(device, BF16, &[TOKENS, width], &before);
        assert_not_widened_whole(device, BF16, || {
            let blocks = Blocks::new(words.view(), Quantization::Q4_0, COLUMNS);
            let target = Target { view: out.view(), accumulate: true };
            kernels.quantized_matmul(transposed, a.view(), blocks, target)
        });
        assert!(out.values(device) == rounded, "blocks, transposed: {transposed}");

        let a = upload(device, F32, &[1, TOKENS, depth], &inputs);
        let out = upload(device, F32, &[1, TOKENS, width], &before);
        assert_not_widened_whole(device, F32, || {
            let target = Target { view: out.view(), accumulate: true };
            kernels.matmul(a.view(), matrix(narrow, &[1, depth, width], &[0, down, across]), target)
        });
        assert!(out.values(device) == sums, "bf16, transposed: {transposed}");

        // The transpose of that product has the weight on the left.
        let out = Array::new(device, F32, &[1, width, TOKENS]);
        assert_not_widened_whole(device, F32, || {
            kernels.matmul(
                matrix(narrow, &[1, width, depth], &[0, across, down]),
                matrix(&a, &[1, depth, TOKENS], &[0, 1, depth]),
                Target { view: out.view(), accumulate: false },
            )
        });
        for (index, got) in out.values(device).into_iter().enumerate() {
            let place = index % TOKENS * width + index / TOKENS;
            assert_eq!(got, sums[place] - before[place], "on the left, transposed: {transposed}");
        }
    }
}

fn check(device: &Device) {
    let weight = integers(ROWS * COLUMNS);
    let narrow = upload(device, BF16, &[ROWS, COLUMNS], &weight);
    check_products(device, &weight, &narrow);

    let last_id = Array::from_bytes(device, U32, &[1], &(ROWS as u32 - 1).to_ne_bytes());
    let row = Array::new(device, F32, &[1, COLUMNS]);
    assert_not_widened_whole(device, F32, || {
        device.kernels().gather_rows(narrow.view(), last_id.view(), 0, row.view())
    });
    assert!(row.values(device) == weight[(ROWS - 1) * COLUMNS..]);
}

#[test]
fn a_large_weight_is_never_widened_whole_on_wgpu() {
    let one_tile =
        gradmesh::accel::WgpuRestrictions { tile: Some("direct 8x8"), ..Default::default() };
    if let Some(gpu) = crate::wgpu::open(one_tile) {
        check(&Device::new(gpu));
    }
}

#[test]
fn a_large_weight_is_never_widened_whole_on_cuda() {
    if let Some(gpu) = crate::cuda::open() {
        check(&Device::new(gpu));
    }
}
