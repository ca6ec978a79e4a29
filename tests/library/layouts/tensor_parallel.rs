//! Plans and their styles.

use gradmesh::accel::Cpu;
use gradmesh::comms::run_local;
use gradmesh::models::{Llama, LlamaConfig};
use gradmesh::nn::{
    Activation, Dropout, Embedding, Layer, LayerNorm, Linear, Module, Param, Sequential,
};
use gradmesh::parallel::Layout::{Partial, Replicate, Shard};
use gradmesh::parallel::{Ddp, DeviceMesh, Fsdp, Recompute, Style, clip_grad_norm, parallelize};
use gradmesh::{Device, IGNORED_TARGET, Result, Tensor};

use super::metered::Metered;
use crate::support::{assert_close, assert_fails, gradients, on_mesh};

fn vector(device: &Device, values: &[f32], shape: &[usize]) -> Result<Param> {
    Param::from_tensor(&Tensor::from_slice(device, values, shape)?)
}

/// On 2 to 4 ranks, `plan` leaves the result of `run` and the gradients as they are.
#[track_caller]
fn assert_unchanged_by(
    plan: &[(&str, Style)],
    build: fn(&Device) -> Layer<Sequential>,
    run: fn(&Device, &Layer<Sequential>) -> Result<Tensor>,
) {
    for ranks in 2..=4 {
        let outcome = |mesh: &DeviceMesh, plan: &[(&str, Style)]| -> Result<Vec<f32>> {
            mesh.device().set_seed(1);
            let model = build(mesh.device());
            parallelize(&model, mesh.axis("tp")?, plan.iter().copied())?;
            let output = run(mesh.device(), &model)?;
            output.mul(&Tensor::randn(mesh.device(), 9, output.shape())?)?.sum()?.backward()?;
            Ok([output.to_vec()?, gradients(&model)?].concat())
        };
        let all = on_mesh(&[("tp", ranks)], |mesh| Ok([outcome(mesh, plan)?, outcome(mesh, &[])?]));
        assert_close(&format!("{plan:?} on {ranks}"), &all[0][0], &all[0][1], 3e-6);
        assert!(
            all.iter().all(|outcomes: &[Vec<f32>; 2]| outcomes[0] == all[0][0]),
            "the ranks' bits differ"
        );
    }
}

fn on_sequences(device: &Device, model: &Layer<Sequential>) -> Result<Tensor> {
    model.forward(&Tensor::randn(device, 0, &[2, 5, 3])?)
}

fn block(device: &Device) -> Layer<Sequential> {
    Sequential::new([
        Linear::new(device, 3, 3).erased(),
        LayerNorm::new(device, 3, 0.1).erased(),
        Dropout::new(0.3).erased(),
        Linear::new(device, 3, 6).erased(),
        Activation::new("gelu", Tensor::gelu).erased(),
        Dropout::new(0.3).erased(),
        Linear::new(device, 6, 3).erased(),
    ])
}

#[test]
fn every_layout_at_a_styles_edges_gives_the_plain_result_dropout_included() {
    let (columns, rows, positions) =
        (Style::column_wise(), Style::row_wise(), Style::sequence_parallel(1));
    let plans: [&[(&str, Style)]; 6] = [
        &[("3", columns.in_blocks_of(2)), ("6", rows.in_blocks_of(2))],
        &[
            ("1", positions.input(Replicate)),
            ("2", positions),
            ("3", columns.input(Shard(1))),
            ("6", rows),
        ],
        &[
            ("0", rows.input(Replicate).output(Shard(1))),
            ("1", positions),
            ("2", positions.output(Replicate)),
        ],
        &[
            ("0", rows.input(Replicate).output(Partial)),
            ("1", positions.input(Partial).output(Replicate)),
        ],
        &[("3", columns.output(Shard(0))), ("6", rows.input(Shard(0)))],
        &[("3.weight", Style::shard(0)), ("6.weight", Style::shard(1))],
    ];
    plans.into_iter().for_each(|plan| assert_unchanged_by(plan, block, on_sequences));
}

/// Multiplies by one number.
struct Gain(Param);

impl Module for Gain {
    fn parts(&self, parts: &mut gradmesh::nn::Parts) {
        parts.add("gain", &self.0);
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.mul(&self.0.value()?)
    }
}

#[test]
fn a_whole_parameter_on_sharded_activations_has_its_gradient_summed() {
    let build = |device: &Device| {
        let gain = Layer::new(Gain(vector(device, &[0.7], &[1]).unwrap()));
        Sequential::new([
            Linear::new(device, 3, 5).erased(),
            gain.erased(),
            Linear::new(device, 5, 2).erased(),
        ])
    };
    for name in ["1", "1.gain"] {
        assert_unchanged_by(
            &[("", Style::pairwise()), (name, Style::on_shards())],
            build,
            on_sequences,
        );
    }
}

fn tied(device: &Device) -> Layer<Sequential> {
    let table = Embedding::new(device, 5, 3).weight.clone();
    let (embedding, head) =
        (Embedding::from_param(table.clone(), Some(3)), Linear::from_params(table, None));
    Sequential::new([embedding.erased(), head.erased()])
}

#[test]
fn a_tied_embedding_and_its_loss_are_cut_by_vocabulary_or_by_width() {
    let loss = |device: &Device, model: &Layer<Sequential>| {
        let logits =
            model.forward(&Tensor::from_ids(device, &[4, 0, 3, 1, 3, 1, 2, 0], &[2, 4])?)?;
        let logits = logits.transpose(0, 1)?.narrow(0, 1, 3)?.reshape(&[6, logits.shape()[2]])?;
        logits.cross_entropy_each(&Tensor::from_ids(
            device,
            &[0, 4, IGNORED_TARGET, 3, 2, 4],
            &[6],
        )?)
    };
    assert_unchanged_by(&[("0", Style::row_wise()), ("1", Style::column_wise())], tied, loss);
    assert_unchanged_by(&[("0", Style::column_wise()), ("1", Style::row_wise())], tied, loss);
}

#[test]
fn a_row_wise_layer_adds_its_bias_once() {
    for output in on_mesh(&[("tp", 2)], |mesh| {
        let device = mesh.device();
        let layer = Linear::from_params(
            vector(device, &[0.0; 4], &[2, 2])?,
            Some(vector(device, &[1.0, 2.0], &[2])?),
        );
        parallelize(&layer, mesh.axis("tp")?, [("", Style::row_wise())])?;
        layer.forward(&Tensor::full(device, 1.0, &[1])?)?.to_vec()
    }) {
        assert_eq!(output, [1.0, 2.0]);
    }
}

#[test]
fn clipping_counts_a_sharded_gradient_whole_and_a_replicated_one_once() {
    for norm in on_mesh(&[("dp", 2), ("tp", 2)], |mesh| {
        let device = mesh.device();
        let layer = Linear::from_params(
            vector(device, &[0.0; 2], &[1, 2])?,
            Some(vector(device, &[0.0], &[1])?),
        );
        parallelize(&layer, mesh.axis("tp")?, [("", Style::row_wise().input(Replicate))])?;
        Fsdp::new(mesh.axis("dp")?).apply(&layer)?;
        layer.forward(&Tensor::from_slice(device, &[0.75, 0.0], &[2])?)?.scale(4.0)?.backward()?;
        assert_eq!(gradients(&layer)?, [3.0, 0.0, 4.0]);
        clip_grad_norm(&layer.parameters(), 1.0)
    }) {
        assert_eq!(norm, 5.0);
    }
}

#[test]
fn parameters_that_are_already_filled_take_rank_0s_values_and_stay_tied() {
    for values in on_mesh(&[("tp", 3)], |mesh| {
        mesh.device().set_seed(mesh.rank() as u64);
        let model = tied(mesh.device());
        let before = model.parameters()[0].full_value()?;
        parallelize(
            &model,
            mesh.axis("tp")?,
            [("0", Style::row_wise()), ("1", Style::column_wise())],
        )?;
        assert_eq!(model.parameters().len(), 1);
        let kept = Tensor::full(mesh.device(), 1.0, &[1, 40])?.dropout(0.5)?;
        assert_eq!(kept.to_vec()?, mesh.world().broadcast(&kept, 0)?.to_vec()?);
        Ok([
            mesh.world().broadcast(&before, 0)?.to_vec()?,
            model.parameters()[0].full_value()?.to_vec()?,
        ])
    }) {
        assert_eq!(values[0], values[1]);
    }
}

#[test]
fn a_wrong_plan_is_named_and_changes_nothing() {
    on_mesh(&[("dp", 1), ("tp", 2)], |mesh| {
        let (model, axis) = (block(mesh.device()), mesh.axis("tp")?);
        let (columns, rows) = (Style::column_wise(), Style::row_wise());
        let plans: [(&[_], &[_]); 6] = [
            (&[("0", columns), ("proj*", rows)], &["\"proj*\"", "0.weight"]),
            (&[("0", columns), ("0", rows)], &["two styles for `0`"]),
            (&[("1", columns)], &["`1` is neither"]),
            (&[("3", columns.in_blocks_of(4))], &["`3.weight`", "blocks of 4"]),
            (&[("3.weight", columns)], &["parameter `3.weight` cannot"]),
            (&[("3", Style::pairwise())], &["no pair"]),
        ];
        for (plan, words) in plans {
            assert_fails(parallelize(&model, axis.clone(), plan.iter().copied()), words);
        }
        let local_plan = [(["0", "3"][mesh.rank()], columns)];
        assert_fails(parallelize(&model, axis.clone(), local_plan), &["differ in their plan"]);
        assert_fails(
            parallelize(&tied(mesh.device()), axis.clone(), [("0", rows)]),
            &["`1.weight` is tied"],
        );
        assert_eq!(model.parameters()[0].local_value()?.shape(), [3, 3]);

        parallelize(&model, axis.clone(), [("0", rows)])?;
        assert_fails(on_sequences(mesh.device(), &model), &["`0` got", "pieces [2, 1]"]);
        assert_fails(parallelize(&model, axis.clone(), [("0", rows)]), &["already parallelized"]);
        assert_fails(Ddp::new(axis.clone()).apply(&model).map(drop), &["already"]);
        let wrapped = block(mesh.device());
        Ddp::new(axis.clone()).apply(&wrapped)?;
        assert_fails(parallelize(&wrapped, axis, [("0", rows)]), &["before Ddp or Fsdp"]);
        Ok(())
    });
}

#[test]
fn a_decoder_layer_takes_two_all_reduces_each_way_and_recomputing_it_one_more() {
    let all_reduces = |layers: usize, recompute: bool| {
        let ranks = run_local(2, |world| -> Result<usize> {
            let (world, traffic) = Metered::new(world);
            let mesh = DeviceMesh::new(Cpu::with_threads(1)?, world, [("tp", 2)])?;
            let sizes = r#""vocab_size": 4, "hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 2"#;
            let config =
                format!(r#"{{"model_type": "llama", "num_hidden_layers": {layers}, {sizes}}}"#);
            let model = Llama::new(&LlamaConfig::from_json(&config)?, mesh.device())?;
            parallelize(&model, mesh.axis("tp")?, model.tp_plan(false))?;
            if recompute {
                Recompute::new().layer(Llama::BLOCKS).apply(&model)?;
            }
            let ids = Tensor::from_ids(mesh.device(), &[0, 3], &[1, 2])?;
            model.loss(&ids, &ids)?.backward()?;
            Ok(traffic.get().all_reduces)
        });
        ranks.unwrap().remove(0).unwrap()
    };
    assert_eq!(
        [false, true].map(|recompute| all_reduces(2, recompute) - all_reduces(1, recompute)),
        [4, 5]
    );
}

#[test]
fn a_use_that_would_be_silently_wrong_is_an_error() {
    on_mesh(&[("tp", 2)], |mesh| {
        let (device, axis) = (mesh.device(), mesh.axis("tp")?);
        let (input, ids) =
            (Tensor::randn(device, 0, &[2, 4])?, Tensor::from_ids(device, &[0, 1], &[2])?);
        let fused =
            |head: &Linear, x: &Tensor| x.linear_cross_entropy_sum(&head.weight.value()?, &ids);
        let [columns, rows] = [(); 2].map(|()| Linear::without_bias(device, 4, 6));
        parallelize(&columns, axis.clone(), [("", Style::column_wise())])?;
        parallelize(&rows, axis.clone(), [("", Style::row_wise().input(Replicate))])?;
        assert_fails(fused(&columns, &input), &["`weight` is cut", "`call`"]);
        assert_fails(rows.call(&input, fused), &["row-wise"]);
        assert_fails(columns.forward(&input)?.log_softmax(-1), &["sharded"]);

        let chunked = Sequential::new([Linear::new(device, 4, 2)]);
        parallelize(&chunked, axis.clone(), [("0", Style::row_wise())])?;
        Recompute::new().reshard_inputs(axis.clone()).apply(&chunked)?;
        assert_fails(chunked.forward(&input.narrow(1, 2 * mesh.rank(), 2)?), &["different inputs"]);

        Recompute::new().apply(&columns)?;
        columns.forward(&input)?.sum()?.backward()?;
        assert_fails(columns.call(&input, fused), &["only the `forward` of Linear"]);
        let wrapped = block(device);
        Fsdp::new(axis).apply(&wrapped)?;
        assert_fails(Recompute::new().apply(&wrapped), &["before Ddp or Fsdp"]);
        Ok(())
    });
}
