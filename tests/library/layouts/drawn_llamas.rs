//! Drawn Llamas, 4-D meshes, batches and options train as one rank does.

use gradmesh::models::{Llama, LlamaConfig};
use gradmesh::optim::Sgd;
use gradmesh::parallel::{Ddp, DeviceMesh, Fsdp, Pipeline, Recompute, clip_grad_norm, parallelize};
use gradmesh::{IGNORED_TARGET, Result, Tensor, comms::ReduceOp};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::support::{assert_close, gradients, on_mesh};

#[derive(Clone, Debug)]
struct Work {
    config: LlamaConfig,
    batch: usize,
    positions: usize,
}

#[derive(Clone, Copy, Debug)]
struct Spread {
    mesh: [usize; 4],
    /// The stage of each layer is drawn from these.
    cuts: [usize; 2],
    extra_in_flight: usize,
    micro_batch: usize,
    sequence_parallel: bool,
    recompute: bool,
    reshard_inputs: bool,
    reshard_after_forward: bool,
}

const ALONE: Spread = Spread {
    mesh: [1; 4],
    cuts: [0; 2],
    extra_in_flight: 0,
    micro_batch: 100,
    sequence_parallel: false,
    recompute: false,
    reshard_inputs: false,
    reshard_after_forward: true,
};

fn works() -> impl Strategy<Value = Work> {
    let sizes = (2..12usize, 2..9usize, 1..8usize, 1..3usize, 1..4usize, 1..4usize, 1..3usize);
    let options = (any::<[bool; 3]>(), select(vec![0.0, 0.3]), 1..6usize, 1..8usize);
    (sizes, options).prop_map(|(sizes, ([tied, biased, padded], dropout, batch, positions))| {
        let mut config = LlamaConfig::from_json(r#"{"model_type": "llama"}"#).unwrap();
        let (vocabulary, width, inner, layers, kv_heads, group, half_head) = sizes;
        (config.vocab_size, config.hidden_size, config.intermediate_size) =
            (vocabulary, width, inner);
        (config.num_hidden_layers, config.head_dim) = (layers, 2 * half_head);
        (config.num_key_value_heads, config.num_attention_heads) = (kv_heads, kv_heads * group);
        (config.tie_word_embeddings, config.attention_bias, config.mlp_bias) =
            (tied, biased, biased);
        (config.initializer_range, config.rms_norm_eps, config.attention_dropout) =
            (0.4, 0.1, dropout);
        config.pad_token_id = padded.then_some(vocabulary as u32 - 1);
        Work { config, batch, positions }
    })
}

fn spreads() -> impl Strategy<Value = Spread> {
    let meshes = [
        [1, 1, 1, 2],
        [1, 1, 1, 3],
        [1, 1, 1, 4],
        [1, 1, 2, 2],
        [1, 2, 1, 2],
        [1, 1, 3, 2],
        [1, 1, 2, 3],
        [1, 2, 2, 2],
        [1, 2, 2, 1],
        [2, 1, 1, 1],
        [4, 1, 1, 1],
        [3, 2, 1, 1],
        [3, 1, 2, 1],
        [3, 1, 1, 2],
        [2, 1, 2, 2],
        [2, 2, 2, 1],
    ];
    let pipelines = (prop::array::uniform2(0..12usize), 0..3usize);
    (select(meshes.to_vec()), pipelines, 1..4usize, any::<[bool; 4]>()).prop_map(
        |(mesh, (cuts, extra_in_flight), micro_batch, flags)| {
            let [sequence_parallel, recompute, reshard_inputs, reshard_after_forward] = flags;
            Spread {
                mesh,
                cuts,
                extra_in_flight,
                micro_batch,
                sequence_parallel,
                recompute,
                reshard_inputs,
                reshard_after_forward,
            }
        },
    )
}

/// Each step's loss, norm and gradients.
fn train(work: &Work, spread: Spread, mesh: &DeviceMesh) -> Result<Vec<f32>> {
    let (device, [dp, fsdp, tp]) =
        (mesh.device(), ["dp", "fsdp", "tp"].map(|name| mesh.axis(name).unwrap()));
    let model = Llama::new(&work.config, device)?;
    parallelize(&model, tp.clone(), model.tp_plan(spread.sequence_parallel))?;
    if spread.recompute {
        let blocks = Recompute::new().layer(Llama::BLOCKS);
        if spread.reshard_inputs { blocks.reshard_inputs(tp) } else { blocks }.apply(&model)?;
    }
    let mut stages = vec![0; spread.mesh[0]];
    for cut in &spread.cuts[..work.config.num_hidden_layers] {
        stages[cut % spread.mesh[0]] += 1;
    }
    let pipeline = Pipeline::new(mesh, "pp")?.block(Llama::BLOCKS).stages(stages);
    let pipeline = pipeline.extra_in_flight(spread.extra_in_flight);
    pipeline.apply(&model)?;
    if fsdp.size() == 1 {
        Ddp::new(dp).sum_gradients().apply(&model)?;
    } else {
        let units = Fsdp::new(fsdp).replicate(dp).unit(Llama::BLOCKS).unit("model.layers.*.mlp");
        units.reshard_after_forward(spread.reshard_after_forward).sum_gradients().apply(&model)?;
    }
    let data = mesh.submesh(&["dp", "fsdp"])?;
    let share = work.batch.div_ceil(data.size());
    let end = work.batch.min((data.rank() + 1) * share);
    let (mut optimizer, mut results) = (Sgd::new(model.parameters(), 0.1), Vec::new());
    for step in 0..2 {
        let total = pipeline.accumulate(share.div_ceil(spread.micro_batch), |index| {
            let first = end.min(data.rank() * share + index * spread.micro_batch);
            let places =
                first * work.positions..end.min(first + spread.micro_batch) * work.positions;
            let tokens = |token: &dyn Fn(usize) -> u32| {
                let ids: Vec<u32> = places.clone().map(token).collect();
                Tensor::from_ids(device, &ids, &[ids.len() / work.positions, work.positions])
            };
            let id = |at: usize| ((at * at + at / 2 + step) % work.config.vocab_size) as u32;
            let targets = tokens(&|at| if at % 5 == 3 { IGNORED_TARGET } else { id(at + 1) })?;
            device.start_batch(step as u64, first);
            model.loss_sum(&tokens(&id)?, &targets)
        })?;
        results.push(data.world().all_reduce(&total, ReduceOp::Sum)?.item()?);
        results.push(clip_grad_norm(&model.parameters(), 2.0)?);
        results.extend(gradients(&model)?.into_iter().map(|value| value * 10.0));
        optimizer.step()?;
        optimizer.zero_grad();
    }
    Ok(results)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 120,
        max_shrink_iters: 100,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_mesh_trains_a_llama_as_one_rank(work in works(), spread in spreads()) {
        let [expected, found] = [ALONE, spread].map(|spread| {
            let shape: Vec<_> = ["pp", "dp", "fsdp", "tp"].into_iter().zip(spread.mesh).collect();
            on_mesh(&shape, |mesh| train(&work, spread, mesh))
        });
        assert_close("losses, norms and gradients", &found[0], &expected[0], 1e-5);
        assert!(found.iter().all(|outcome| *outcome == found[0]), "the ranks' bits differ");
    }
}
