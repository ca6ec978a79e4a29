//! Attention on sequences and heads that the f64 reference is too slow for.

use gradmesh::accel::{
    AnyBuffer, Attention, AttentionGradients, AttentionOptions, Cpu, DropoutMask, View,
    WgpuRestrictions,
};
use gradmesh::{DType, Device, Result};

/// Batch, queries, keys, heads, key heads and width.
pub type Sizes = [usize; 6];

pub const RESULTS: [&str; 5] = ["output", "log_sum_exp", "dquery", "dkey", "dvalue"];

pub fn cpu() -> Device {
    Device::new(Cpu::with_threads(2).unwrap())
}

/// `None` if the machine has no adapter.
pub fn gpu(binding_bytes: Option<u64>) -> Option<Device> {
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
    fn unwritten(device: &Device, dtype: DType, shape: &[usize]) -> Self {
        let strides = (1..=shape.len()).map(|dim| shape[dim..].iter().product()).collect();
        let bytes = shape.iter().product::<usize>() * dtype.size();
        let buffer = device.kernels().allocate(bytes).unwrap();
        Self { buffer, dtype, shape: shape.to_vec(), strides }
    }

    pub fn from_bytes(device: &Device, dtype: DType, shape: &[usize], bytes: &[u8]) -> Self {
        let array = Self::unwritten(device, dtype, shape);
        device.kernels().write(&array.buffer, 0, bytes).unwrap();
        array
    }

    /// All NaN.
    pub fn new(device: &Device, dtype: DType, shape: &[usize]) -> Self {
        let array = Self::unwritten(device, dtype, shape);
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
        Self::from_bytes(device, DType::F32, shape, bytemuck::cast_slice(&values))
            .converted(device, dtype)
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

#[derive(Debug)]
pub struct Problem {
    pub sizes: Sizes,
    pub causal: bool,
    pub dtype: DType,
    pub dropout: Option<DropoutMask>,
    /// With these, the kernels that take options run.
    pub options: Option<AttentionOptions>,
    /// A token of the first sample that is NaN in every input.
    pub nan_token: Option<usize>,
}

impl Problem {
    pub fn new(sizes: Sizes, causal: bool, dtype: DType) -> Self {
        Self { sizes, causal, dtype, dropout: None, options: None, nan_token: None }
    }

    fn input(&self, device: &Device, shape: [usize; 4], seed: u64) -> Result<Array> {
        let (array, token_len) =
            (Array::random(device, self.dtype, &shape, seed), shape[2] * shape[3]);
        if let Some(token) = self.nan_token {
            let (offset, shape) = (token * token_len, &[token_len]);
            device
                .kernels()
                .fill(f32::NAN, View { offset, shape, strides: &[1], ..array.view() })?;
        }
        Ok(array)
    }

    /// The [`RESULTS`] of both directions, and the peak of memory while they ran.
    pub fn run(&self, device: &Device) -> Result<([Vec<f32>; 5], usize)> {
        let Self { sizes, causal, dtype, dropout, .. } = *self;
        let [batch, queries, keys, heads, kv_heads, width] = sizes;
        let (like_query, like_key) =
            ([batch, queries, heads, width], [batch, keys, kv_heads, width]);
        let (query, doutput) =
            (self.input(device, like_query, 1)?, self.input(device, like_query, 2)?);
        let (key, value) = (self.input(device, like_key, 3)?, self.input(device, like_key, 4)?);
        let [output, dquery, dkey, dvalue] = [like_query, like_query, like_key, like_key]
            .map(|shape| Array::new(device, dtype, &shape));
        let logs = Array::new(device, DType::F32, &[batch, heads, queries]);
        let operands = || Attention {
            dropout,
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
        let kernels = device.kernels();
        if let Some(options) = &self.options {
            kernels.attention_with_options(operands(), options.clone())?;
            kernels.attention_with_options_backward(operands(), options.clone(), gradients)?;
        } else {
            kernels.attention(operands())?;
            kernels.attention_backward(operands(), gradients)?;
        }
        let peak = device.memory().peak_bytes;
        Ok(([&output, &logs, &dquery, &dkey, &dvalue].map(|result| result.values(device)), peak))
    }

    pub fn assert_equals_the_cpu(&self, gpu: &Device) {
        let [(got, _), (expected, _)] = [gpu, &cpu()].map(|device| self.run(device).unwrap());
        for ((name, got), expected) in RESULTS.iter().zip(got).zip(expected) {
            // Two bf16 results may round apart, by one part in 128.
            let share =
                if self.dtype == DType::BF16 && *name != "log_sum_exp" { 1e-2 } else { 5e-5 };
            let tolerance = share * expected.iter().fold(0.0, |most, x| x.abs().max(most));
            for (index, (got, expected)) in got.into_iter().zip(expected).enumerate() {
                let agrees = (got - expected).abs() <= tolerance;
                assert!(agrees, "{name}[{index}] is {got}, not {expected}, for {self:?}");
            }
        }
    }
}

fn assert_equals_the_cpu(gpu: &Device, sizes: Sizes, causal: bool, dtype: DType) {
    Problem::new(sizes, causal, dtype).assert_equals_the_cpu(gpu);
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
    let problem = |length| Problem::new([1, length, length, 1, 1, 8], true, DType::F32);
    let peak = |length| problem(length).run(device).unwrap().1 - idle;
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
