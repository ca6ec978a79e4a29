//! Operations that are composed of other kernels give the CPU's results on every back end, and under
//! FSDP and recomputation.

use gradmesh::accel::Cpu;
use gradmesh::comms::run_local;
use gradmesh::nn::{AttentionConfig, BatchNorm, Conv1d, Convolution, GroupNorm, Layer, Module};
use gradmesh::parallel::{DeviceMesh, Fsdp, MixedPrecision, Recompute};
use gradmesh::{DType, Device, Result, Tensor, parts};

use crate::support::cpu;

struct Net {
    conv: Layer<Conv1d>,
    batch_norm: Layer<BatchNorm>,
    norm: Layer<GroupNorm>,
    mixer: Layer<Mixer>,
}

impl Net {
    fn new(device: &Device) -> Result<Layer<Self>> {
        let conv = Conv1d::new(device, 3, 4, 3, Convolution::new().padding(1))?;
        let norm = GroupNorm::new(device, 2, 4, 1e-5)?;
        let batch_norm = BatchNorm::new(device, 4)?;
        Ok(Layer::new(Self { conv, batch_norm, norm, mixer: Layer::new(Mixer) }))
    }
}

impl Module for Net {
    parts!(conv, batch_norm, norm, mixer);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = self.batch_norm.forward(&self.conv.forward(x)?)?;
        self.mixer.forward(&self.norm.forward(&x)?)
    }
}

/// Takes `[2, 4, 7]` through each operation in turn, to a loss.
struct Mixer;

impl Module for Mixer {
    parts!();

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let device = x.device();
        let x = x.pad(&[2, -1], 0.5)?.cumsum(-1)?.scale(0.5)?;
        let heads = x.reshape(&[2, 4, 2, 4])?;
        let bias = Tensor::from_slice(device, &[0.0, f32::NEG_INFINITY, 0.5, 0.0], &[4])?;
        let x = heads.attention_with_bias(&heads, &heads, &bias, &AttentionConfig::new(false))?;
        let x = x.reshape(&[2, 4, 8])?;
        let largest = x.gather(-1, &x.argmax(-1)?)?;
        let x = x.adaptive_avg_pool2d([4, 5])?.add(&largest)?;
        let repeated = Tensor::from_ids(device, &[1, 1, 4], &[3])?;
        let x = x.index_add(2, &repeated, &x.topk(3, 2)?.values)?;
        let logits = x.adaptive_max_pool2d([2, 5])?.log_sigmoid()?;
        logits.binary_cross_entropy_with_logits(&Tensor::full(device, 0.25, &[2, 2, 5])?)
    }
}

/// The loss, and then every gradient.
fn pass(model: &Layer<Net>, device: &Device) -> Result<Vec<f32>> {
    let loss = model.forward(&Tensor::randn(device, 1, &[2, 3, 7])?)?;
    loss.backward()?;
    let mut results = vec![loss.item()?];
    for param in model.parameters() {
        results.extend(param.full_grad()?.expect("it has a gradient").to_vec()?);
    }
    Ok(results)
}

fn assert_like_the_cpu(found: &[f32]) -> Result<()> {
    let device = cpu();
    let expected = pass(&Net::new(&device)?, &device)?;
    let largest = expected[1..].iter().fold(0.0, |largest, value| value.abs().max(largest));
    assert!(largest > 0.0 && found.len() == expected.len());
    for (found, expected) in found.iter().zip(expected) {
        let tolerance = 1e-4 * largest + 1e-5 * expected.abs();
        assert!((found - expected).abs() <= tolerance, "{found} is not {expected}");
    }
    Ok(())
}

#[cfg(feature = "wgpu")]
#[test]
fn wgpu_gives_the_cpus_results() -> Result<()> {
    let Some(device) = crate::wgpu::open(Default::default()).map(Device::new) else {
        return Ok(());
    };
    assert_like_the_cpu(&pass(&Net::new(&device)?, &device)?)
}

#[cfg(feature = "cuda")]
#[test]
fn cuda_gives_the_cpus_results() -> Result<()> {
    let Some(device) = crate::card::open().map(Device::new) else { return Ok(()) };
    assert_like_the_cpu(&pass(&Net::new(&device)?, &device)?)
}

#[test]
fn fsdp_and_recomputation_change_nothing() -> Result<()> {
    let ranks = run_local(3, |world| {
        let mesh = DeviceMesh::new(Cpu::shared_by(3)?, world, [("dp", 3)])?;
        let model = Net::new(mesh.device())?;
        Recompute::new().layer("*").apply(&model)?;
        Fsdp::new(mesh.axis("dp")?).unit("conv").apply(&model)?;
        pass(&model, mesh.device())
    })?;
    ranks.into_iter().try_for_each(|results| assert_like_the_cpu(&results?))
}

#[test]
fn bf16_gives_nearly_the_same_loss() -> Result<()> {
    let device = cpu();
    let model = Net::new(&device)?;
    MixedPrecision::new(DType::BF16).apply(&model)?;
    let found = pass(&model, &device)?;
    let device = cpu();
    let expected = pass(&Net::new(&device)?, &device)?[0];
    assert!((found[0] / expected - 1.0).abs() < 0.02, "{} is not {expected}", found[0]);
    assert!(found.iter().all(|value| value.is_finite()));
    Ok(())
}
