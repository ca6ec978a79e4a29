//! What is benchmarked. A multiplication and an addition are two operations, and only those of
//! matrix products count. A backward pass counts as twice its forward pass.

use gradmesh::models::{Llama, LlamaConfig};
use gradmesh::nn::{Convolution, Init, Param};
use gradmesh::optim::AdamW;
use gradmesh::parallel::{MixedPrecision, clip_grad_norm};
use gradmesh::{DType, Device, Result, Tensor};

type Run = Box<dyn FnMut() -> Result<()>>;

pub struct Work {
    pub name: &'static str,
    pub description: &'static str,
    pub flops: f64,
    pub dtype: DType,
    pub prepare: fn(&Device, DType) -> Result<Run>,
}

pub fn all() -> Vec<Work> {
    let product = |factors: &[usize]| factors.iter().product::<usize>() as f64;
    // A causal query sees half of the keys.
    let attention = |tokens, keys, width| 3.0 * 2.0 * product(&[tokens, keys, width]);
    let llama_matrices = 4 * 256 * (2 * 256 + 2 * 128 + 3 * 704) + 256 * 256;
    let step_flops = 6.0 * product(&[512, llama_matrices]) + 4.0 * attention(512, 128, 256);
    vec![
        Work {
            name: "matmul",
            description: "Matmul, 1024³",
            flops: 2.0 * product(&[1024; 3]),
            dtype: DType::F32,
            prepare: matmul,
        },
        Work {
            name: "convolution",
            description: "Convolution 3×3, 64 to 64 channels, 8×32×32, with backward",
            flops: 6.0 * product(&[8, 32, 32, 64, 64, 9]),
            dtype: DType::F32,
            prepare: convolution,
        },
        Work {
            name: "attention",
            description: "Causal attention, 8 heads of 64, 512 tokens, with backward",
            flops: attention(512, 512, 8 * 64),
            dtype: DType::F32,
            prepare: causal_attention,
        },
        Work {
            name: "step",
            description: "Training step, Llama of 3M parameters, 4×128 tokens",
            flops: step_flops,
            dtype: DType::F32,
            prepare: training_step,
        },
        Work {
            name: "matmul-bf16",
            description: "Matmul in bf16, 1024³",
            flops: 2.0 * product(&[1024; 3]),
            dtype: DType::BF16,
            prepare: matmul,
        },
        Work {
            name: "step-bf16",
            description: "Training step in bf16, Llama of 3M parameters, 4×128 tokens",
            flops: step_flops,
            dtype: DType::BF16,
            prepare: training_step,
        },
    ]
}

fn matmul(device: &Device, dtype: DType) -> Result<Run> {
    let [a, b] = [0, 1].map(|seed| Tensor::randn(device, seed, &[1024, 1024])?.to_dtype(dtype));
    let (a, b) = (a?, b?);
    Ok(Box::new(move || a.matmul(&b).map(drop)))
}

/// Forward and backward of `operation`, whose result is shaped like its first input.
fn with_backward(
    device: &Device,
    shapes: &[&[usize]],
    operation: fn(&[Tensor]) -> Result<Tensor>,
) -> Result<Run> {
    let params: Vec<_> =
        shapes.iter().map(|own| Param::new(device, own, Init::Normal(1.0))).collect();
    let gradient = Tensor::randn(device, 0, shapes[0])?;
    Ok(Box::new(move || {
        params.iter().for_each(Param::zero_grad);
        let inputs = params.iter().map(Param::value).collect::<Result<Vec<_>>>()?;
        operation(&inputs)?.backward_with(&gradient)
    }))
}

fn convolution(device: &Device, _: DType) -> Result<Run> {
    with_backward(device, &[&[8, 64, 32, 32], &[64, 64, 3, 3]], |inputs| {
        inputs[0].conv2d(&inputs[1], None, Convolution::default().padding(1))
    })
}

fn causal_attention(device: &Device, _: DType) -> Result<Run> {
    let shape: &[usize] = &[1, 512, 8, 64];
    with_backward(device, &[shape; 3], |inputs| inputs[0].attention(&inputs[1], &inputs[2], true))
}

fn training_step(device: &Device, dtype: DType) -> Result<Run> {
    let config = r#"{"model_type": "llama", "vocab_size": 256, "hidden_size": 256,
        "intermediate_size": 704, "num_hidden_layers": 4, "num_attention_heads": 4,
        "num_key_value_heads": 2}"#;
    let model = Llama::new(&LlamaConfig::from_json(config)?, device)?;
    MixedPrecision::new(dtype).apply(&model)?;
    let (params, mut optimizer) = (model.parameters(), AdamW::new(model.parameters(), 1e-5));
    let ids: Vec<u32> = (0..513).map(|at| at * at % 251).collect();
    let inputs = Tensor::from_ids(device, &ids[..512], &[4, 128])?;
    let targets = Tensor::from_ids(device, &ids[1..], &[4, 128])?;
    Ok(Box::new(move || {
        model.loss(&inputs, &targets)?.backward()?;
        clip_grad_norm(&params, 1.0)?;
        optimizer.step()?;
        optimizer.zero_grad();
        Ok(())
    }))
}
