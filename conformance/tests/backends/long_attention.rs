//! Attention on sequences and heads that the f64 reference is too slow for.

use gradmesh::accel::{AnyBuffer, Attention, AttentionGradients, Cpu, View, WgpuRestrictions};
use gradmesh::{DType, Device};

/// Batch, queries, keys, heads, key heads and width.
type Sizes = [usize; 6];

const RESULTS: [&str; 5] = ["output", "log_sum_exp", "dquery", "dkey", "dvalue"];

pub fn cpu() -> Device {
    Device::new(Cpu::with_threads(2).unwrap())
}

/// `None` if the machine has no adapter.
fn gpu(binding_bytes: Option<u64>) -> Option<Device> {
    let restrictions = WgpuRestrictions { baseline: true, binding_bytes, ..Default::default() };
    crate::wgpu::open(restrictions).map(Device::new)
}

pub struct Array {
    buffer: AnyBuffer,
    dtype: DType,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl Array {
    fn new(device: &Device, dtype: DType, shape: &[usize]) -> Self {
        let strides = (1..=shape.len()).map(|dim| shape[dim..].iter().product()).collect();
        let bytes = shape.iter().product::<usize>() * dtype.size();
        let buffer = device.kernels().allocate(bytes).unwrap();
        let array = Self { buffer, dtype, shape: shape.to_vec(), strides };
        device.kernels().fill(f32::NAN, array.view()).unwrap();
        array
    }

    /// Values from -2 up to 2.
    pub fn random(device: &Device, dtype: DType, shape: &[usize], mut state: u64) -> Self {
        let next = |_| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 40) as f32 / (1 << 22) as f32 - 2.0
        };
        let values: Vec<f32> = (0..shape.iter().product::<usize>()).map(next).collect();
        let wide = Self::new(device, DType::F32, shape);
        device.kernels().write(&wide.buffer, 0, bytemuck::cast_slice(&values)).unwrap();
        wide.converted(device, dtype)
    }

    fn converted(&self, device: &Device, dtype: DType) -> Self {
        let converted = Self::new(device, dtype, &self.shape);
        device.kernels().copy(self.view(), converted.view()).unwrap();
        converted
    }

    pub fn view(&self) -> View<'_, AnyBuffer> {
        let Self { buffer, dtype, shape, strides } = self;
        View { buffer, dtype: *dtype, offset: 0, shape, strides }
    }

    pub fn values(&self, device: &Device) -> Vec<f32> {
        let (wide, mut values) =
            (self.converted(device, DType::F32), vec![0.0; self.view().numel()]);
        device.kernels().read(&wide.buffer, 0, bytemuck::cast_slice_mut(&mut values)).unwrap();
        values
    }
}

/// The [`RESULTS`] of both directions, and the peak of memory while they ran.
fn run(device: &Device, sizes: Sizes, causal: bool, dtype: DType) -> ([Vec<f32>; 5], usize) {
    let [batch, queries, keys, heads, kv_heads, width] = sizes;
    let (like_query, like_key) = ([batch, queries, heads, width], [batch, keys, kv_heads, width]);
    let [query, doutput] = [1, 2].map(|seed| Array::random(device, dtype, &like_query, seed));
    let [key, value] = [3, 4].map(|seed| Array::random(device, dtype, &like_key, seed));
    let [output, dquery, dkey, dvalue] =
        [like_query, like_query, like_key, like_key].map(|shape| Array::new(device, dtype, &shape));
    let logs = Array::new(device, DType::F32, &[batch, heads, queries]);
    let operands = || Attention {
        dropout: None,
        query: query.view(),
        key: key.view(),
        value: value.view(),
        output: output.view(),
        log_sum_exp: logs.view(),
        scale: 1.0 / (width as f32).sqrt(),
        causal,
    };
    let gradients = AttentionGradients {
        output: doutput.view(),
        query: dquery.view(),
        key: dkey.view(),
        value: dvalue.view(),
    };
    device.reset_peak_memory();
    device.kernels().attention(operands()).unwrap();
    device.kernels().attention_backward(operands(), gradients).unwrap();
    let peak = device.memory().peak_bytes;
    ([&output, &logs, &dquery, &dkey, &dvalue].map(|own| own.values(device)), peak)
}

fn assert_equals_the_cpu(gpu: &Device, sizes: Sizes, causal: bool, dtype: DType) {
    let [(got, _), (expected, _)] = [gpu, &cpu()].map(|device| run(device, sizes, causal, dtype));
    for ((name, got), expected) in RESULTS.iter().zip(got).zip(expected) {
        // Two bf16 results may round apart, by one part in 128.
        let share = if dtype == DType::BF16 && *name != "log_sum_exp" { 1e-2 } else { 5e-5 };
        let tolerance = share * expected.iter().fold(0.0, |most, x| x.abs().max(most));
        for (index, (got, expected)) in got.into_iter().zip(expected).enumerate() {
            assert!(
                (got - expected).abs() <= tolerance,
                "{name}[{index}] is {got}, not {expected}, for {sizes:?} in {dtype}, causal: {causal}"
            );
        }
    }
}

#[test]
fn operands_past_a_binding_of_64_kib_equal_the_cpu() {
    let Some(gpu) = gpu(Some(64 << 10)) else { return };
    for (sizes, causal) in [
        ([2, 300, 300, 4, 2, 64], true),
        ([1, 150, 421, 3, 1, 50], true),
        ([1, 140, 330, 2, 2, 64], false),
        // One query against many keys.
        ([1, 1, 3000, 4, 2, 32], true),
        // The statistics of one group of heads are past the limit.
        ([1, 2100, 3, 9, 1, 4], false),
        // So are the heads of one position.
        ([1, 3, 5, 300, 300, 64], true),
    ] {
        assert_equals_the_cpu(&gpu, sizes, causal, DType::F32);
    }
    assert_equals_the_cpu(&gpu, [1, 300, 300, 4, 2, 64], true, DType::BF16);
}

#[test]
fn long_sequences_equal_the_cpu() {
    let Some(gpu) = gpu(None) else { return };
    assert_equals_the_cpu(&gpu, [1, 2048, 2048, 2, 1, 16], true, DType::F32);
    // Each has more columns than one thread may walk.
    assert_equals_the_cpu(&gpu, [1, 2, 20_000, 2, 1, 64], true, DType::F32);
    assert_equals_the_cpu(&gpu, [1, 5000, 33, 4, 1, 64], false, DType::F32);
}

#[test]
fn very_wide_heads_equal_the_cpu() {
    let Some(gpu) = gpu(None) else { return };
    assert_equals_the_cpu(&gpu, [1, 9, 300, 1, 1, 1001], true, DType::F32);
    assert_equals_the_cpu(&gpu, [1, 2, 3, 1, 1, 1 << 15], true, DType::F32);
}

#[test]
fn blocks_of_queries_and_of_heads_equal_the_cpu_on_cuda() {
    let Some(gpu) = crate::cuda::open().map(Device::new) else { return };
    assert_equals_the_cpu(&gpu, [2, 600, 610, 4, 2, 16], true, DType::F32);
    assert_equals_the_cpu(&gpu, [2, 600, 610, 4, 2, 16], true, DType::BF16);
    // Its scores are too many for one block to take every head.
    assert_equals_the_cpu(&gpu, [2, 256, 8200, 4, 2, 2], false, DType::F32);
}

fn assert_peak_grows_linearly(device: &Device) {
    // What a device always holds, such as a workspace, would hide the growth.
    let idle = device.memory().current_bytes;
    let peak = |length| run(device, [1, length, length, 1, 1, 8], true, DType::F32).1 - idle;
    let (short, long) = (peak(1024), peak(2048));
    let name = device.name();
    assert!(long * 10 <= short * 22, "{name}: {short} bytes, then {long} at twice the length");
}

#[test]
fn peak_memory_grows_linearly_with_the_sequence() {
    std::iter::once(cpu()).chain(gpu(None)).for_each(|device| assert_peak_grows_linearly(&device));
}

#[test]
fn peak_memory_grows_linearly_with_the_sequence_on_cuda() {
    let Some(gpu) = crate::cuda::open().map(Device::new) else { return };
    assert_peak_grows_linearly(&gpu);
}
