//! Training in bf16 on each of the CPU's instructions, the emulation of `vdpbf16ps` included.

use gradmesh::accel::Cpu;
use gradmesh::models::{Llama, LlamaConfig};
use gradmesh::parallel::MixedPrecision;
use gradmesh::{DType, Device, Result, Tensor};

use crate::support::{cpu, gradients};

fn gradients_on(device: &Device, dtype: DType) -> Result<Vec<f32>> {
    let config = LlamaConfig::from_json(
        r#"{"model_type": "llama", "vocab_size": 67, "hidden_size": 54, "intermediate_size": 101,
            "num_hidden_layers": 2, "num_attention_heads": 9, "num_key_value_heads": 3}"#,
    )?;
    let model = Llama::new(&config, device)?;
    MixedPrecision::new(dtype).apply(&model)?;
    let [ids, targets] = [0, 1].map(|shift| {
        let ids = Vec::from_iter((shift..shift + 3 * 53).map(|at| at * at % 67));
        Tensor::from_ids(device, &ids, &[3, 53])
    });
    model.loss(&ids?, &targets?)?.backward()?;
    gradients(&model)
}

#[test]
fn a_llamas_gradients_are_those_of_f32_within_the_rounding_of_bf16() -> Result<()> {
    let expected = gradients_on(&cpu(), DType::F32)?;
    let norm = |values: &mut dyn Iterator<Item = f32>| values.map(|x| x * x).sum::<f32>().sqrt();
    let devices = Vec::from_iter(Cpu::for_each_instruction_set(2)?.into_iter().map(Device::new));
    assert!(devices.iter().any(|device| device.name().contains("emulated BF16")));
    for device in devices {
        let found = gradients_on(&device, DType::BF16)?;
        let error = norm(&mut found.iter().zip(&expected).map(|(a, b)| a - b));
        let share = error / norm(&mut expected.iter().copied());
        assert!((1e-4..2e-2).contains(&share), "{device:?} is off by {share}");
    }
    Ok(())
}
