//! What a device that prefers large calls does differently, shown on the CPU's kernels: it keeps
//! weights' bf16 copies for a pass, and gives the loss large, padded chunks.

use gradmesh::DType::{self, BF16, F32};
use gradmesh::checkpoint::{load_model_state, model_state};
use gradmesh::comms::run_local;
use gradmesh::graph::Graph;
use gradmesh::models::{Llama, LlamaConfig};
use gradmesh::nn::Layer;
use gradmesh::optim::Sgd;
use gradmesh::parallel::{DeviceMesh, Fsdp, MixedPrecision, Recompute, parallelize};
use gradmesh::{Device, IGNORED_TARGET, Result, Tensor, no_grad};

use crate::older_backend::OlderCpu;
use crate::support::{assert_close, gradients};

/// The results of the first rank of a `[dp, fsdp, tp]` mesh.
fn on_mesh<T: Send>(
    sizes: [usize; 3],
    prefers_large_calls: bool,
    body: impl Fn(&DeviceMesh) -> Result<T> + Sync,
) -> T {
    let ranks = run_local(sizes.iter().product(), |world| {
        let shape = ["dp", "fsdp", "tp"].into_iter().zip(sizes);
        let cpu = OlderCpu { prefers_large_calls, ..OlderCpu::new()? };
        body(&DeviceMesh::new(cpu, world, shape)?)
    });
    ranks.unwrap().into_iter().collect::<Result<Vec<T>>>().unwrap().remove(0)
}

fn llama(
    mesh: &DeviceMesh,
    vocabulary: usize,
    dtype: DType,
    recomputes: bool,
) -> Result<Layer<Llama>> {
    let mut config = LlamaConfig::from_json(r#"{"model_type": "llama"}"#)?;
    (config.vocab_size, config.hidden_size, config.intermediate_size) = (vocabulary, 8, 6);
    (config.num_hidden_layers, config.head_dim, config.initializer_range) = (2, 4, 0.4);
    (config.num_key_value_heads, config.num_attention_heads) = (2, 2);
    let model = Llama::new(&config, mesh.device())?;
    parallelize(&model, mesh.axis("tp")?, model.tp_plan(false))?;
    if recomputes {
        Recompute::new().layer(Llama::BLOCKS).apply(&model)?;
    }
    MixedPrecision::new(dtype).apply(&model)?;
    Fsdp::new(mesh.axis("fsdp")?).replicate(mesh.axis("dp")?).unit(Llama::BLOCKS).apply(&model)?;
    Ok(model)
}

/// Every id below 13, as ids and as targets.
fn batch(device: &Device) -> Result<[Tensor; 2]> {
    let ids = Vec::from_iter((0..14).map(|place| place * 5 % 13));
    let targets = Vec::from_iter((0..13).chain([IGNORED_TARGET]));
    Ok([Tensor::from_ids(device, &ids, &[2, 7])?, Tensor::from_ids(device, &targets, &[2, 7])?])
}

fn loss(model: &Layer<Llama>) -> Result<Tensor> {
    let [ids, targets] = batch(model.parameters()[0].device())?;
    model.loss(&ids, &targets)
}

#[test]
fn kept_copies_follow_every_change_of_a_weight() {
    let run = |mesh: &DeviceMesh, recomputes| {
        let model = llama(mesh, 16, BF16, recomputes)?;
        let (params, first_state) = (model.parameters(), model_state(&model)?);
        let (mut optimizer, mut results) = (Sgd::new(params.clone(), 0.1), Vec::new());
        // A forward with no backward leaves its copies behind, for the next change to outdate.
        let mut observe = || loss(&model)?.item().map(|loss| results.push(loss));
        for _micro_batch in 0..2 {
            loss(&model)?.backward()?;
        }
        observe()?;
        optimizer.step()?;
        observe()?;
        params[2].assign(&params[2].full_value()?.scale(2.0)?)?;
        observe()?;
        load_model_state(&model, &first_state)?;
        observe()?;
        params[1].set_trainable(false);
        observe()?;
        params[1].assign(&params[1].full_value()?.scale(2.0)?)?;
        no_grad(&mut observe)?;
        MixedPrecision::new(F32).apply(&model)?;
        observe()?;
        Ok([results, gradients(&model)?].concat())
    };
    for (sizes, recomputes) in [([1, 1, 1], false), ([2, 1, 1], true), ([1, 2, 2], false)] {
        let [found, expected] =
            [true, false].map(|large| on_mesh(sizes, large, |mesh| run(mesh, recomputes)));
        assert_eq!(found, expected, "{sizes:?}");
    }
}

#[test]
fn a_steady_pass_converts_its_weights_in_one_call_and_frees_the_copies() {
    for sizes in [[1, 1, 1], [2, 1, 1], [1, 2, 2]] {
        on_mesh(sizes, true, |mesh| {
            let model = llama(mesh, 16, BF16, false)?;
            let in_use = || {
                model.parameters().iter().for_each(|param| param.zero_grad());
                mesh.device().memory().current_bytes
            };
            no_grad(|| loss(&model))?;
            let before = in_use();
            loss(&model)?.backward()?;
            let graph = Graph::of_step(&model, || loss(&model)?.backward())?;
            let conversions = graph.operations().iter().filter(|op| {
                ["copy", "convert_each"].contains(&op.name) && op.inputs[0].name.contains("weight")
            });
            let names = Vec::from_iter(conversions.map(|op| op.name));
            assert_eq!(names, ["convert_each"], "{sizes:?}");
            assert_eq!(in_use(), before, "{sizes:?}");
            Ok(())
        });
    }
}

#[test]
fn recomputed_layers_keep_no_copy_of_a_matrix_until_backward() {
    let held_by_forward = |prefers_large_calls| {
        on_mesh([1, 1, 1], prefers_large_calls, |mesh| {
            let (model, [ids, _]) = (llama(mesh, 16, BF16, true)?, batch(mesh.device())?);
            loss(&model)?.backward()?;
            let _logits = model.forward(&ids)?;
            Ok(mesh.device().memory().current_bytes)
        })
    };
    // The head has 16 x 8 values, and each of 5 norms takes the least buffer.
    assert_eq!(held_by_forward(true) - held_by_forward(false), 16 * 8 * 2 + 5 * 64);
}

#[test]
fn a_graph_that_is_captured_beside_kept_copies_sees_later_weights() {
    on_mesh([1, 1, 1], true, |mesh| {
        let (model, [ids, _]) = (llama(mesh, 16, BF16, false)?, batch(mesh.device())?);
        let before = model.forward(&ids)?.to_vec()?;
        let graph = Graph::of_forward(&model, &[&ids], |inputs| model.forward(&inputs[0]))?;
        for param in model.parameters() {
            param.assign(&param.full_value()?.scale(2.0)?)?;
        }
        let after = model.forward(&ids)?.to_vec()?;
        assert_ne!(after, before);
        assert_eq!(graph.run(&[&ids])?.to_vec()?, after);
        Ok(())
    });
}

#[test]
fn padded_classes_change_no_loss_or_gradient_even_in_pieces() {
    let run = |mesh: &DeviceMesh| {
        let model = llama(mesh, 13, F32, false)?;
        let first = loss(&model)?;
        first.backward()?;
        loss(&model)?.backward()?;
        Ok([first.to_vec()?, gradients(&model)?].concat())
    };
    let expected = on_mesh([1, 1, 1], false, run);
    for sizes in [[1, 1, 1], [1, 1, 3], [1, 2, 2]] {
        assert_close(&format!("{sizes:?}"), &on_mesh(sizes, true, run), &expected, 1e-5);
    }
}
