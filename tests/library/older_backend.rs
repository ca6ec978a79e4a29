//! A back end from before there were kernels for blocks and for attention's options.

use gradmesh::accel::{
    Accelerator, AdamStep, AdamTensors, Attention, AttentionGradients, Binary, Blocks, Convolution,
    Cpu, CpuBuffer, DropoutMask, MemoryStats, Norm, Pooler, Pooling, Reduction, SgdStep,
    SgdTensors, Target, Unary, View,
};
use gradmesh::{Error, Result};

/// The CPU with only the required kernels, and perhaps `dequantize`.
pub struct OlderCpu {
    pub cpu: Cpu,
    pub dequantizes: bool,
    pub prefers_large_calls: bool,
}

impl OlderCpu {
    pub fn new() -> Result<Self> {
        Ok(Self { cpu: Cpu::with_threads(1)?, dequantizes: false, prefers_large_calls: false })
    }
}

type V<'a> = View<'a, CpuBuffer>;
type Out<'a> = Target<'a, CpuBuffer>;

macro_rules! as_the_cpu {
    ($($method:ident($($argument:ident: $type:ty),*) -> $result:ty;)+) => {$(
        fn $method(&self, $($argument: $type),*) -> $result {
            self.cpu.$method($($argument),*)
        }
    )+};
}

impl Accelerator for OlderCpu {
    type Buffer = CpuBuffer;

    fn dequantize(&self, blocks: Blocks<CpuBuffer>, out: V) -> Result<()> {
        match self.dequantizes {
            true => self.cpu.dequantize(blocks, out),
            false => Err(Error::unsupported(self.name(), "dequantize")),
        }
    }

    fn prefers_large_calls(&self) -> bool {
        self.prefers_large_calls
    }

    as_the_cpu! {
        name() -> String;
        allocate(bytes: usize) -> Result<CpuBuffer>;
        write(buffer: &CpuBuffer, offset: usize, bytes: &[u8]) -> Result<()>;
        read(buffer: &CpuBuffer, offset: usize, bytes: &mut [u8]) -> Result<()>;
        synchronize() -> Result<()>;
        memory() -> MemoryStats;
        reset_peak_memory() -> ();
        fill(value: f32, out: V) -> Result<()>;
        copy(x: V, out: V) -> Result<()>;
        unary(op: Unary, x: V, out: V) -> Result<()>;
        unary_backward(op: Unary, x: V, dy: V, dx: V) -> Result<()>;
        binary(op: Binary, a: V, b: V, out: V) -> Result<()>;
        reduce(op: Reduction, x: V, out: V) -> Result<()>;
        sum_squares(views: &[V], out: V) -> Result<()>;
        matmul(a: V, b: V, out: Out) -> Result<()>;
        softmax(log: bool, x: V, out: V) -> Result<()>;
        softmax_backward(log: bool, y: V, dy: V, dx: V) -> Result<()>;
        norm(norm: Norm, x: V, weight: V, bias: Option<V>, out: V) -> Result<()>;
        norm_backward(norm: Norm, x: V, weight: V, dy: V, dx: Out, dweight: V) -> Result<()>;
        gated(op: Unary, gate: V, up: V, out: V) -> Result<()>;
        gated_backward(op: Unary, gate: V, up: V, dy: V, dgate: V, dup: V) -> Result<()>;
        dropout(mask: DropoutMask, x: V, out: V) -> Result<()>;
        rotary(inverse: bool, x: V, cos_sin: V, out: V) -> Result<()>;
        attention(x: Attention<CpuBuffer>) -> Result<()>;
        attention_backward(x: Attention<CpuBuffer>, dx: AttentionGradients<CpuBuffer>) -> Result<()>;
        convolution(options: Convolution, x: V, weight: V, bias: Option<V>, out: V) -> Result<()>;
        convolution_input_gradient(options: Convolution, weight: V, dy: V, dx: Out) -> Result<()>;
        convolution_weight_gradient(options: Convolution, x: V, dy: V, dweight: Out) -> Result<()>;
        pool(op: Pooler<CpuBuffer>, options: Pooling, x: V, out: V) -> Result<()>;
        pool_backward(op: Pooler<CpuBuffer>, options: Pooling, dy: V, dx: Out) -> Result<()>;
        gather_rows(table: V, ids: V, first_id: u32, out: V) -> Result<()>;
        scatter_add_rows(rows: V, ids: V, first_id: u32, table: V) -> Result<()>;
        cross_entropy_statistics(logits: V, targets: V, first: u32, statistics: V) -> Result<()>;
        cross_entropy_gradient(logits: V, targets: V, first: u32, log: V, weights: V) -> Result<()>;
        adam(step: AdamStep, parameters: &[AdamTensors<CpuBuffer>]) -> Result<()>;
        sgd(step: SgdStep, parameters: &[SgdTensors<CpuBuffer>]) -> Result<()>;
    }
}
