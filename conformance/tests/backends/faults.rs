//! Shows that the suite can fail: each fault planted in a working back end is caught and named.

use std::cell::Cell;

use gradmesh::accel::{
    Accelerator, AdamStep, AdamTensors, Attention, AttentionGradients, AttentionOptions, Binary,
    Blocks, Convolution, Cpu, CpuBuffer, DeltaHeads, DeltaInputs, DropoutMask, MemoryStats, Norm,
    Pooler, Pooling, Quantization, Reduction, SampleBounds, SgdStep, SgdTensors, Target, Unary,
    View,
};
use gradmesh::{DType, Device, Error, Result};
use gradmesh_conformance::{Family, check, check_complete};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    PeakIsNeverReset,
    FillSkipsTheLastElement,
    FillClobbersTheOtherHalfOfAWord,
    GeluIsTheTanhForm,
    BinaryOverwritesItsInput,
    SumsVaryInTheLastBit,
    MatmulNeverAccumulates,
    SoftmaxStopsAtRow65535,
    NormDoublesEps,
    DropoutIgnoresFirstSample,
    RotaryIsNeverInverse,
    AttentionScaleIsSlightlyOff,
    ConvolutionDropsItsBias,
    WeightGradientNeverAccumulates,
    WinnersAreLeftAsZeros,
    PoolGradientNeverAccumulates,
    GatherIgnoresFirstId,
    StatisticsIgnoreFirstClass,
    AdamHasNoEps,
    WindowIsOneTooLong,
    SamplesAreIgnored,
    BackwardIgnoresTheSoftCap,
    OnlyForwardTakesOptions,
    DequantizeRepeatsTheFirstRow,
    QuantizedMatmulNeverAccumulates,
    CausalConvIgnoresSamples,
    DeltaRuleForgetsItsState,
    DeltaBackwardIgnoresSamples,
    OptionalKernelsAreUnsupported,
    RotaryIsUnsupported,
}
use Fault::*;

#[test]
fn planted_faults_are_caught_and_named() {
    let faults = [
        (PeakIsNeverReset, Family::Memory, "memory", "reset_peak_memory"),
        (FillSkipsTheLastElement, Family::Copy, "fill(", "is NaN, not"),
        (FillClobbersTheOtherHalfOfAWord, Family::Copy, "fill(", "a guard was overwritten"),
        (GeluIsTheTanhForm, Family::Unary, "unary(Gelu)", ", not"),
        (BinaryOverwritesItsInput, Family::Binary, "binary(Sub)", "an input changed: b["),
        (SumsVaryInTheLastBit, Family::Reduce, "reduce(Sum)", "gave other bits: out["),
        (MatmulNeverAccumulates, Family::Matmul, "matmul(accumulate: true)", "out[0, 0, 0] is"),
        (SoftmaxStopsAtRow65535, Family::Softmax, "softmax(", "out[65535, 0] is NaN"),
        (NormDoublesEps, Family::Norm, "norm(", "out["),
        (DropoutIgnoresFirstSample, Family::Dropout, "dropout(", "out["),
        (RotaryIsNeverInverse, Family::Rotary, "rotary(inverse: true)", "out["),
        (AttentionScaleIsSlightlyOff, Family::Attention, "attention(", ", not"),
        (ConvolutionDropsItsBias, Family::Convolution, "convolution(", "out["),
        (WeightGradientNeverAccumulates, Family::Convolution, "convolution_weight", "dweight["),
        (WinnersAreLeftAsZeros, Family::Pooling, "pool(Max", "winners["),
        (PoolGradientNeverAccumulates, Family::Pooling, "pool_backward(", "dx["),
        (GatherIgnoresFirstId, Family::Embedding, "gather_rows(", "out["),
        (StatisticsIgnoreFirstClass, Family::CrossEntropy, "cross_entropy_s", "statistics[2, "),
        (AdamHasNoEps, Family::Optimizer, "adam(", "value"),
        (WindowIsOneTooLong, Family::AttentionOptions, "attention_with_options(", "output["),
        (SamplesAreIgnored, Family::AttentionOptions, "attention_with_options(", "output["),
        (BackwardIgnoresTheSoftCap, Family::AttentionOptions, "attention_with_options_b", ", not"),
        (OnlyForwardTakesOptions, Family::AttentionOptions, "cpu", "has only one of"),
        (DequantizeRepeatsTheFirstRow, Family::Quantized, "dequantize(", "out[1, "),
        (QuantizedMatmulNeverAccumulates, Family::Quantized, "quantized_matmul(", "out[0, 0] is"),
        (CausalConvIgnoresSamples, Family::CausalConv, "causal_conv_silu(Some", "out[0, 1, "),
        (DeltaRuleForgetsItsState, Family::DeltaRule, "gated_delta_rule(", "out["),
        (DeltaBackwardIgnoresSamples, Family::DeltaRule, "gated_delta_rule_backward(", "dpacked["),
        (RotaryIsUnsupported, Family::Rotary, "rotary(", "has no kernel"),
    ];
    for (fault, family, method, symptom) in faults {
        let Err(failure) = check(family, &[Faulty::device(fault)]) else {
            panic!("{fault:?} was not caught");
        };
        let report = failure.to_string();
        let headline = report.lines().next().unwrap();
        assert!(headline.starts_with(method) && headline.contains(symptom), "{fault:?}: {report}");
    }
    assert!(Family::ALL.iter().all(|family| faults.iter().any(|fault| fault.1 == *family)));
}

#[test]
fn a_back_end_may_lack_optional_kernels_unless_it_is_checked_as_complete() {
    let devices = [Faulty::device(OptionalKernelsAreUnsupported)];
    for family in
        [Family::AttentionOptions, Family::Quantized, Family::CausalConv, Family::DeltaRule]
    {
        check(family, &devices).unwrap();
        let report = check_complete(family, &devices).unwrap_err().to_string();
        assert!(report.contains("has no kernel"), "{report}");
    }
}

#[test]
fn a_back_end_is_not_handed_the_formats_that_it_does_not_decode() {
    // Its fault is in another family.
    check(Family::Quantized, &[Faulty::device(PeakIsNeverReset)]).unwrap();
}

/// [`Faulty`] has the default of `decodes`, as a back end from before that method does.
fn assert_is_a_first_format(format: Quantization) {
    assert!(matches!(format, Quantization::Q8_0 | Quantization::Q4_0), "it was handed {format}");
}

struct Faulty {
    cpu: Cpu,
    fault: Fault,
    odd_call: Cell<bool>,
}

impl Faulty {
    fn device(fault: Fault) -> Device {
        Device::new(Self { cpu: Cpu::with_threads(1).unwrap(), fault, odd_call: Cell::new(false) })
    }

    /// Answers that `kernel` is unsupported, if this is the planted fault.
    fn lacks(&self, fault: Fault, kernel: &'static str) -> Result<()> {
        self.choose(fault, Err(Error::unsupported(self.name(), kernel)), Ok(()))
    }

    /// `wrong` if this is the planted fault, and otherwise `right`.
    fn choose<T>(&self, fault: Fault, wrong: T, right: T) -> T {
        if self.fault == fault { wrong } else { right }
    }
}

type V<'a> = View<'a, CpuBuffer>;

macro_rules! unchanged {
    ($($method:ident($($argument:ident: $type:ty),*) -> $result:ty;)+) => {$(
        fn $method(&self, $($argument: $type),*) -> $result {
            self.cpu.$method($($argument),*)
        }
    )+};
}

impl Accelerator for Faulty {
    type Buffer = CpuBuffer;

    fn reset_peak_memory(&self) {
        if self.fault != PeakIsNeverReset {
            self.cpu.reset_peak_memory();
        }
    }

    fn fill(&self, value: f32, out: V) -> Result<()> {
        match (self.fault, out.shape) {
            (FillSkipsTheLastElement, &[len]) if len > 0 => {
                self.cpu.fill(value, View { shape: &[len - 1], ..out })
            }
            (FillClobbersTheOtherHalfOfAWord, _) if out.dtype == DType::BF16 && out.numel() > 0 => {
                self.cpu.write(out.buffer, out.offset / 2 * 4, &[0; 2])?;
                self.cpu.fill(value, out)
            }
            _ => self.cpu.fill(value, out),
        }
    }

    fn unary(&self, op: Unary, x: V, out: V) -> Result<()> {
        let wrong = if op == Unary::Gelu { Unary::GeluTanh } else { op };
        self.cpu.unary(self.choose(GeluIsTheTanhForm, wrong, op), x, out)
    }

    fn binary(&self, op: Binary, a: V, b: V, out: V) -> Result<()> {
        self.cpu.binary(op, a, b, out)?;
        if self.fault == BinaryOverwritesItsInput && op == Binary::Sub && b.is_contiguous() {
            self.cpu.unary(Unary::Abs, b, b)?;
        }
        Ok(())
    }

    fn reduce(&self, op: Reduction, x: V, out: V) -> Result<()> {
        self.cpu.reduce(op, x, out)?;
        if self.fault == SumsVaryInTheLastBit && self.odd_call.replace(!self.odd_call.get()) {
            self.cpu.unary(Unary::Affine { scale: 1.0 + f32::EPSILON, shift: 0.0 }, out, out)?;
        }
        Ok(())
    }

    fn matmul(&self, a: V, b: V, out: Target<CpuBuffer>) -> Result<()> {
        let accumulate = self.choose(MatmulNeverAccumulates, false, out.accumulate);
        self.cpu.matmul(a, b, Target { accumulate, ..out })
    }

    fn softmax(&self, log: bool, x: V, out: V) -> Result<()> {
        let capped = [x.shape[0].min(65_535), x.shape[1]];
        let shape = self.choose(SoftmaxStopsAtRow65535, &capped[..], x.shape);
        self.cpu.softmax(log, View { shape, ..x }, View { shape, ..out })
    }

    fn norm(&self, norm: Norm, x: V, weight: V, bias: Option<V>, out: V) -> Result<()> {
        let eps = self.choose(NormDoublesEps, 2.0 * norm.eps, norm.eps);
        self.cpu.norm(Norm { eps, ..norm }, x, weight, bias, out)
    }

    fn dropout(&self, mask: DropoutMask, x: V, out: V) -> Result<()> {
        let first_sample = self.choose(DropoutIgnoresFirstSample, 0, mask.first_sample);
        self.cpu.dropout(DropoutMask { first_sample, ..mask }, x, out)
    }

    fn rotary(&self, inverse: bool, x: V, cos_sin: V, out: V) -> Result<()> {
        self.lacks(RotaryIsUnsupported, "rotary")?;
        self.cpu.rotary(self.choose(RotaryIsNeverInverse, false, inverse), x, cos_sin, out)
    }

    fn attention(&self, operands: Attention<CpuBuffer>) -> Result<()> {
        let scale = operands.scale * self.choose(AttentionScaleIsSlightlyOff, 1.00002, 1.0);
        self.cpu.attention(Attention { scale, ..operands })
    }

    fn attention_with_options(
        &self,
        operands: Attention<CpuBuffer>,
        mut options: AttentionOptions,
    ) -> Result<()> {
        self.lacks(OptionalKernelsAreUnsupported, "attention_with_options")?;
        let excess = self.choose(WindowIsOneTooLong, 1, 0);
        options.window = options.window.map(|window| window.saturating_add(excess));
        options.samples = self.choose(SamplesAreIgnored, None, options.samples);
        self.cpu.attention_with_options(operands, options)
    }

    fn attention_with_options_backward(
        &self,
        operands: Attention<CpuBuffer>,
        mut options: AttentionOptions,
        gradients: AttentionGradients<CpuBuffer>,
    ) -> Result<()> {
        self.lacks(OptionalKernelsAreUnsupported, "attention_with_options_backward")?;
        self.lacks(OnlyForwardTakesOptions, "attention_with_options_backward")?;
        options.soft_cap = self.choose(BackwardIgnoresTheSoftCap, None, options.soft_cap);
        self.cpu.attention_with_options_backward(operands, options, gradients)
    }

    fn dequantize(&self, blocks: Blocks<CpuBuffer>, out: V) -> Result<()> {
        self.lacks(OptionalKernelsAreUnsupported, "dequantize")?;
        assert_is_a_first_format(blocks.format);
        self.cpu.dequantize(blocks, out)?;
        if self.fault == DequantizeRepeatsTheFirstRow && out.shape[0] > 1 {
            let first = View { shape: &out.shape[1..], strides: &[1], ..out };
            self.cpu.copy(first, View { offset: out.offset + out.shape[1], ..first })?;
        }
        Ok(())
    }

    fn quantized_matmul(
        &self,
        transposed: bool,
        a: V,
        weight: Blocks<CpuBuffer>,
        out: Target<CpuBuffer>,
    ) -> Result<()> {
        self.lacks(OptionalKernelsAreUnsupported, "quantized_matmul")?;
        assert_is_a_first_format(weight.format);
        let accumulate = self.choose(QuantizedMatmulNeverAccumulates, false, out.accumulate);
        self.cpu.quantized_matmul(transposed, a, weight, Target { accumulate, ..out })
    }

    fn causal_conv_silu(&self, samples: Option<SampleBounds>, x: V, w: V, out: V) -> Result<()> {
        self.lacks(OptionalKernelsAreUnsupported, "causal_conv_silu")?;
        self.cpu.causal_conv_silu(self.choose(CausalConvIgnoresSamples, None, samples), x, w, out)
    }

    fn causal_conv_silu_backward(
        &self,
        samples: Option<SampleBounds>,
        x: V,
        w: V,
        dy: V,
        dx: V,
        dw: V,
    ) -> Result<()> {
        self.lacks(OptionalKernelsAreUnsupported, "causal_conv_silu_backward")?;
        self.cpu.causal_conv_silu_backward(samples, x, w, dy, dx, dw)
    }

    fn gated_delta_rule(
        &self,
        heads: DeltaHeads,
        samples: Option<SampleBounds>,
        inputs: DeltaInputs<CpuBuffer>,
        state: Option<V>,
        out: V,
    ) -> Result<()> {
        self.lacks(OptionalKernelsAreUnsupported, "gated_delta_rule")?;
        let state = self.choose(DeltaRuleForgetsItsState, None, state);
        self.cpu.gated_delta_rule(heads, samples, inputs, state, out)
    }

    fn gated_delta_rule_backward(
        &self,
        heads: DeltaHeads,
        samples: Option<SampleBounds>,
        inputs: DeltaInputs<CpuBuffer>,
        dy: V,
        gradients: DeltaInputs<CpuBuffer>,
    ) -> Result<()> {
        self.lacks(OptionalKernelsAreUnsupported, "gated_delta_rule_backward")?;
        let samples = self.choose(DeltaBackwardIgnoresSamples, None, samples);
        self.cpu.gated_delta_rule_backward(heads, samples, inputs, dy, gradients)
    }

    fn convolution(&self, options: Convolution, x: V, w: V, bias: Option<V>, out: V) -> Result<()> {
        self.cpu.convolution(options, x, w, self.choose(ConvolutionDropsItsBias, None, bias), out)
    }

    fn convolution_weight_gradient(
        &self,
        options: Convolution,
        x: V,
        dy: V,
        dw: Target<CpuBuffer>,
    ) -> Result<()> {
        let accumulate = self.choose(WeightGradientNeverAccumulates, false, dw.accumulate);
        self.cpu.convolution_weight_gradient(options, x, dy, Target { accumulate, ..dw })
    }

    fn pool(&self, op: Pooler<CpuBuffer>, options: Pooling, x: V, out: V) -> Result<()> {
        let (WinnersAreLeftAsZeros, &Pooler::Max { winners }) = (self.fault, &op) else {
            return self.cpu.pool(op, options, x, out);
        };
        self.cpu.pool(op, options, x, out)?;
        self.cpu.fill(0.0, winners)
    }

    fn pool_backward(
        &self,
        op: Pooler<CpuBuffer>,
        options: Pooling,
        dy: V,
        dx: Target<CpuBuffer>,
    ) -> Result<()> {
        let accumulate = self.choose(PoolGradientNeverAccumulates, false, dx.accumulate);
        self.cpu.pool_backward(op, options, dy, Target { accumulate, ..dx })
    }

    fn gather_rows(&self, table: V, ids: V, first_id: u32, out: V) -> Result<()> {
        self.cpu.gather_rows(table, ids, self.choose(GatherIgnoresFirstId, 0, first_id), out)
    }

    fn cross_entropy_statistics(&self, logits: V, targets: V, first: u32, out: V) -> Result<()> {
        let first = self.choose(StatisticsIgnoreFirstClass, 0, first);
        self.cpu.cross_entropy_statistics(logits, targets, first, out)
    }

    fn adam(&self, step: AdamStep, parameters: &[AdamTensors<CpuBuffer>]) -> Result<()> {
        let eps = self.choose(AdamHasNoEps, 0.0, step.eps);
        self.cpu.adam(AdamStep { eps, ..step }, parameters)
    }

    unchanged! {
        name() -> String;
        allocate(bytes: usize) -> Result<CpuBuffer>;
        write(buffer: &CpuBuffer, offset: usize, bytes: &[u8]) -> Result<()>;
        read(buffer: &CpuBuffer, offset: usize, bytes: &mut [u8]) -> Result<()>;
        synchronize() -> Result<()>;
        memory() -> MemoryStats;
        copy(x: V, out: V) -> Result<()>;
        unary_backward(op: Unary, x: V, dy: V, dx: V) -> Result<()>;
        sum_squares(views: &[V], out: V) -> Result<()>;
        softmax_backward(log: bool, y: V, dy: V, dx: V) -> Result<()>;
        norm_backward(norm: Norm, x: V, w: V, dy: V, dx: Target<CpuBuffer>, dw: V) -> Result<()>;
        gated(op: Unary, gate: V, up: V, out: V) -> Result<()>;
        gated_backward(op: Unary, gate: V, up: V, dy: V, dgate: V, dup: V) -> Result<()>;
        attention_backward(x: Attention<CpuBuffer>, dx: AttentionGradients<CpuBuffer>) -> Result<()>;
        convolution_input_gradient(c: Convolution, w: V, dy: V, dx: Target<CpuBuffer>)
            -> Result<()>;
        scatter_add_rows(rows: V, ids: V, first_id: u32, table: V) -> Result<()>;
        cross_entropy_gradient(logits: V, targets: V, first: u32, log: V, weights: V) -> Result<()>;
        sgd(step: SgdStep, parameters: &[SgdTensors<CpuBuffer>]) -> Result<()>;
    }
}
