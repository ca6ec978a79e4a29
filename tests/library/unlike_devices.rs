//! A CPU and a WGPU adapter in one job.

use gradmesh::accel::Cpu;
use gradmesh::comms::run_local;
use gradmesh::models::{Llama, LlamaConfig};
use gradmesh::optim::AdamW;
use gradmesh::parallel::{Ddp, DeviceMesh, Fsdp, Pipeline, clip_grad_norm, parallelize};
use gradmesh::{Result, Tensor};

use crate::wgpu::open;

const CONFIG: &str = r#"{"model_type": "llama", "vocab_size": 31, "hidden_size": 16,
    "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2,
    "tie_word_embeddings": true}"#;

/// The bits of each step's norm, and then of every weight as this rank would gather it.
fn train(mesh: &DeviceMesh) -> Result<Vec<u32>> {
    let model = Llama::new(&LlamaConfig::from_json(CONFIG)?, mesh.device())?;
    parallelize(&model, mesh.axis("tp")?, model.tp_plan(false))?;
    Pipeline::new(mesh, "pp")?.block(Llama::BLOCKS).apply(&model)?;
    let (dp, fsdp) = (mesh.axis("dp")?, mesh.axis("fsdp")?);
    match fsdp.size() {
        1 => Ddp::new(dp).apply(&model)?,
        _ => Fsdp::new(fsdp).replicate(dp).apply(&model)?,
    };
    let (params, share) = (model.parameters(), mesh.submesh(&["dp", "fsdp"])?.rank() as u32);
    let (mut optimizer, mut values) = (AdamW::new(params.clone(), 0.01), Vec::new());
    for step in 0..4 {
        let ids: Vec<u32> = (0..9).map(|at| (at * at + step + 7 * share) % 31).collect();
        let row = |ids| Tensor::from_ids(mesh.device(), ids, &[1, 8]);
        model.loss(&row(&ids[..8])?, &row(&ids[1..])?)?.backward()?;
        values.push(clip_grad_norm(&params, 0.5)?);
        optimizer.step()?;
        optimizer.zero_grad();
    }
    for param in params {
        values.extend(param.full_value()?.to_vec()?);
    }
    Ok(values.into_iter().map(f32::to_bits).collect())
}

#[test]
fn their_replicas_stay_bit_identical() {
    if open(Default::default()).is_none() {
        return;
    }
    let run = |[pp, dp, fsdp, tp]: [usize; 4], on_wgpu: &[usize]| {
        let shape = [("pp", pp), ("dp", dp), ("fsdp", fsdp), ("tp", tp)];
        let each = run_local(pp * dp * fsdp * tp, |world| match on_wgpu.contains(&world.rank()) {
            true => train(&DeviceMesh::new(open(Default::default()).unwrap(), world, shape)?),
            false => train(&DeviceMesh::new(Cpu::with_threads(1)?, world, shape)?),
        });
        each.unwrap().into_iter().map(Result::unwrap).collect::<Vec<_>>()
    };
    assert!(run([1; 4], &[]) != run([1; 4], &[0]), "these devices round alike");
    for sizes in [[1, 3, 1, 1], [1, 1, 1, 2], [1, 2, 2, 1], [1, 2, 1, 2], [2, 2, 1, 1]] {
        let ranks = run(sizes, &[1]);
        assert!(ranks.iter().all(|outcome| *outcome == ranks[0]), "{sizes:?}");
    }
}
