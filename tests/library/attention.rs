//! Attention's options: fused on our back ends, and composed on an older one.

use gradmesh::accel::Quantization;
use gradmesh::graph::Graph;
use gradmesh::models::{Llama, LlamaConfig, Lora};
use gradmesh::nn::{AttentionConfig, Context, Init, Linear, Param, SampleBounds};
use gradmesh::{Device, Result, Tensor};

use crate::older_backend::OlderCpu;
use crate::support::{assert_close, assert_fails, cpu};

fn older_cpu() -> Result<Device> {
    Ok(Device::new(OlderCpu::new()?))
}

/// The result, and the gradients of the queries, keys and values.
fn attend(
    device: &Device,
    [batch, queries, keys]: [usize; 3],
    config: &AttentionConfig,
) -> Result<Vec<f32>> {
    let shapes = [[batch, queries, 4, 6], [batch, keys, 2, 6], [batch, keys, 2, 6]];
    let params = shapes.map(|shape| Param::new(device, &shape, Init::Normal(1.0)));
    let output =
        params[0].value()?.attention_with(&params[1].value()?, &params[2].value()?, config)?;
    output.backward_with(&Tensor::randn(device, 9, &shapes[0])?)?;
    let mut results = output.to_vec()?;
    for param in params {
        results.extend(param.local_grad()?.unwrap().to_vec()?);
    }
    Ok(results)
}

#[test]
fn an_older_back_end_composes_what_the_kernels_give() -> Result<()> {
    let (causal, samples) =
        (AttentionConfig::new(true), SampleBounds::from_lengths([3, 270, 1, 26])?);
    let everything =
        causal.clone().samples(&samples).window(40).soft_cap(1.5).scale(0.7).dropout(0.3);
    for (sizes, config) in [
        ([2, 300, 300], causal.clone().window(17).dropout(0.3)),
        ([2, 5, 90], causal.clone().window(8)),
        ([2, 7, 11], AttentionConfig::new(false).soft_cap(0.5)),
        ([1, 300, 300], AttentionConfig::new(false).samples(&samples)),
        ([1, 300, 300], everything),
        ([0, 9, 9], causal.window(2)),
    ] {
        let [composed, fused] = [older_cpu()?, cpu()].map(|device| attend(&device, sizes, &config));
        assert_close(&format!("{config:?}"), &composed?, &fused?, 1e-5);
    }
    Ok(())
}

#[test]
fn a_scale_stands_in_for_that_of_the_width() -> Result<()> {
    let device = cpu();
    let [query, key, value] = [0, 1, 2].map(|seed| Tensor::randn(&device, seed, &[1, 5, 2, 4]));
    let (query, key, value) = (query?, key?, value?);
    let scaled = query.attention_with(&key, &value, &AttentionConfig::new(true).scale(1.5))?;
    let expected = query.scale(3.0)?.attention(&key, &value, true)?;
    assert_close("scale", &scaled.to_vec()?, &expected.to_vec()?, 1e-6);
    Ok(())
}

#[test]
fn options_that_make_no_sense_are_refused() -> Result<()> {
    let (causal, samples) = (AttentionConfig::new(true), SampleBounds::from_lengths([2, 2])?);
    for (config, cause) in [
        (causal.clone().window(0), "window of 0"),
        (AttentionConfig::new(false).window(9), "needs causal"),
        (causal.clone().soft_cap(f32::NAN), "soft cap NaN"),
        (causal.clone().scale(-1.0), "scale -1"),
        (causal.samples(&samples), "2 samples of 4 tokens"),
    ] {
        assert_fails(attend(&cpu(), [2, 4, 4], &config), &[cause]);
    }
    Ok(())
}

#[test]
fn a_graph_of_the_fallback_runs_again() -> Result<()> {
    let device = older_cpu()?;
    let windowed = |x: &Tensor| x.attention_with(x, x, &AttentionConfig::new(true).window(2));
    let [first, second] = [0, 1].map(|seed| Tensor::randn(&device, seed, &[1, 5, 2, 4]));
    let (first, second) = (first?, second?);
    let graph = Graph::of_forward(&Linear::new(&device, 1, 1), &[&first], |x| windowed(&x[0]))?;
    assert_eq!(graph.run(&[&second])?.to_vec()?, windowed(&second)?.to_vec()?);
    Ok(())
}

/// The kernels of a step with a window, samples end to end and quantised weights.
fn kernels_of_a_step(device: &Device) -> Result<Vec<&'static str>> {
    let config = LlamaConfig::from_json(
        r#"{"model_type": "mistral", "sliding_window": 3, "vocab_size": 9, "hidden_size": 32,
            "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
            "num_key_value_heads": 1}"#,
    )?;
    let model = Llama::new(&config, device)?;
    Lora::new(2).quantize(Quantization::Q4_0).apply(&model)?;
    let ids = Tensor::from_ids(device, &[1, 2, 3, 4, 5, 6, 7], &[1, 7])?;
    let context = Context::new().with_samples(SampleBounds::from_lengths([5, 2])?);
    let graph = Graph::of_step(&model, || context.scope(|| model.loss(&ids, &ids))?.backward())?;
    Ok(graph.operations().iter().map(|operation| operation.name).collect())
}

/// Whether such a step runs on fused kernels alone.
fn fuses_a_step(device: &Device) -> Result<bool> {
    let kernels = kernels_of_a_step(device)?;
    let fused = ["attention_with_options", "attention_with_options_backward", "quantized_matmul"];
    let composed = ["softmax", "dequantize"];
    Ok(fused.iter().all(|kernel| kernels.contains(kernel))
        && !composed.iter().any(|kernel| kernels.contains(kernel)))
}

#[test]
fn the_cpu_never_falls_back_in_a_step() -> Result<()> {
    assert!(fuses_a_step(&cpu())?);
    assert!(!fuses_a_step(&older_cpu()?)?);
    Ok(())
}

#[cfg(feature = "wgpu")]
#[test]
fn wgpu_never_falls_back_in_a_step() -> Result<()> {
    let Some(wgpu) = crate::wgpu::open(Default::default()) else { return Ok(()) };
    assert!(fuses_a_step(&Device::new(wgpu))?);
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn cuda_never_falls_back_in_a_step() -> Result<()> {
    let Some(cuda) = crate::card::open() else { return Ok(()) };
    assert!(fuses_a_step(&Device::new(cuda))?);
    Ok(())
}
