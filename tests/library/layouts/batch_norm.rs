//! Batch norm gives one rank's numbers however the batch is divided.

use gradmesh::checkpoint::{self, load_model_state, model_state};
use gradmesh::graph::{Graph, Phase};
use gradmesh::nn::{Activation, BatchNorm, Conv1d, Convolution, Layer, Linear, Sequential};
use gradmesh::optim::Sgd;
use gradmesh::parallel::{self, Ddp, DeviceMesh, Fsdp, Recompute, Style, parallelize};
use gradmesh::{Device, Result, Tensor};

use super::layout::{Layout, Rank, Units};
use crate::support::{assert_close, assert_fails, buffer_values, cpu, gradients, on_mesh};

const SAMPLES: usize = 7;

/// For each step, the first sample of each rank. The last rank takes all that are left.
const FIRST_SAMPLES: [[usize; 4]; 3] = [[0, 1, 5, 5], [0, 0, 0, 0], [0, 7, 7, 7]];

/// For `[batch, 3, 5]`. The first norm's input has no gradient, and the last norm ends its block.
fn net(device: &Device) -> Result<Layer<Sequential>> {
    let norm = |channels| BatchNorm::new(device, channels).map(|norm| norm.erased());
    let conv = Conv1d::new(device, 3, 2, 3, Convolution::new())?.erased();
    let tanh = Activation::new("tanh", Tensor::tanh).erased();
    Ok(Sequential::new([
        Sequential::new([norm(3)?, conv, norm(2)?, tanh]).erased(),
        Sequential::new([Linear::new(device, 3, 4).erased(), norm(2)?]).erased(),
        Linear::new(device, 4, 2).erased(),
    ]))
}

fn batch(device: &Device, step: usize) -> Result<Tensor> {
    Tensor::randn(device, step as u64, &[SAMPLES, 3, 5])?.affine(2.0, 1.0)
}

/// The gradients and the buffers after each step, and then an output in evaluation mode.
fn train(rank: &Rank, model: &Layer<Sequential>) -> Result<Vec<Vec<f32>>> {
    let mut optimizer = Sgd::new(model.parameters(), 0.01);
    let mut results = Vec::new();
    for (step, firsts) in FIRST_SAMPLES.iter().enumerate() {
        let start = firsts[rank.share()];
        let end =
            if rank.share() + 1 == rank.shares() { SAMPLES } else { firsts[rank.share() + 1] };
        let samples = batch(rank.device(), step)?.narrow(0, start, end - start)?;
        rank.backward(&model.forward(&samples)?.sin()?.sum()?)?;
        results.extend([gradients(model)?, buffer_values(model)?]);
        optimizer.step()?;
        optimizer.zero_grad();
    }
    results.push(evaluate(rank.device(), model)?);
    Ok(results)
}

fn evaluate(device: &Device, model: &Layer<Sequential>) -> Result<Vec<f32>> {
    model.eval();
    model.forward(&batch(device, 9)?)?.to_vec()
}

/// Trains under every layout, after `prepare`, and compares with the plain model on one rank.
fn check_layouts(prepare: impl Fn(&Layer<Sequential>) -> Result<()> + Sync) {
    let expected = Layout::REFERENCE.run(|rank| train(rank, &net(rank.device())?)).remove(0);
    for layout in [Layout::REFERENCE].into_iter().chain(Layout::all()) {
        layout.run(|rank| {
            let model = net(rank.device())?;
            prepare(&model)?;
            rank.wrap(&model)?;
            for (index, found) in train(rank, &model)?.iter().enumerate() {
                assert_close(&format!("result {index}"), found, &expected[index], 1e-4);
            }
            Ok(())
        });
    }
}

#[test]
fn uneven_and_empty_ranks_give_the_whole_batchs_numbers() {
    check_layouts(|_| Ok(()));
}

#[test]
fn recomputation_updates_the_running_statistics_once() {
    check_layouts(|model| Recompute::new().apply(model));
    check_layouts(|model| Recompute::new().layer("*").assume_pure().apply(model));
    check_layouts(|model| Recompute::new().layer("*").layer("*.*").apply(model));
}

#[test]
fn a_checkpoint_takes_the_running_statistics_to_another_layout() {
    let folder = tempfile::tempdir().unwrap();
    let saved = Layout::fsdp(3, Units::Nested, true).run(|rank| {
        let model = net(rank.device())?;
        rank.wrap(&model)?;
        train(rank, &model)?;
        checkpoint::save(folder.path(), &model_state(&model)?, rank.mesh)?;
        Ok((buffer_values(&model)?, evaluate(rank.device(), &model)?))
    });
    let (buffers, output) = &saved[0];
    assert_eq!(buffers.last(), Some(&3.0));
    Layout::ddp(2, 64).run(|rank| {
        let model = net(rank.device())?;
        rank.wrap(&model)?;
        load_model_state(&model, &checkpoint::open(folder.path(), rank.mesh)?)?;
        assert_eq!(buffer_values(&model)?, *buffers);
        assert_close("the output", &evaluate(rank.device(), &model)?, output, 1e-6);
        Ok(())
    });
}

#[test]
fn statistics_span_the_positions_that_sequence_parallelism_divides() -> Result<()> {
    let pass = |model: &Layer<Sequential>, samples: &Tensor| -> Result<Vec<f32>> {
        model.forward(samples)?.sin()?.sum()?.backward()?;
        Ok([gradients(model)?, buffer_values(model)?].concat())
    };
    let device = cpu();
    let expected = pass(&net(&device)?, &batch(&device, 0)?)?;
    let whole = parallel::Layout::Replicate;
    on_mesh(&[("dp", 2), ("tp", 2)], |mesh| {
        let (model, dp) = (net(mesh.device())?, mesh.axis("dp")?);
        let style = Style::sequence_parallel(2).input(whole).output(whole);
        parallelize(&model, mesh.axis("tp")?, [("0.2", style)])?;
        Ddp::new(dp.clone()).sum_gradients().apply(&model)?;
        let samples = &batch(mesh.device(), 0)?.chunk(2, 0)?[dp.rank()];
        assert_close("the results", &pass(&model, samples)?, &expected, 1e-4);

        let norm = BatchNorm::new(mesh.device(), 3)?;
        parallelize(&norm, mesh.axis("tp")?, [("", Style::sequence_parallel(1).input(whole))])?;
        assert_fails(norm.forward(samples), &["BatchNorm", "sharded"]);
        Ok(())
    });
    Ok(())
}

/// Each collective of one step of a traced rank, as its name, its layer and its phase.
fn collectives(rank: usize, samples: usize) -> Result<Vec<(&'static str, String, Phase)>> {
    let mesh = DeviceMesh::traced(rank, [("dp", 4)])?;
    let (model, x) = (net(mesh.device())?, Tensor::zeros(mesh.device(), &[samples, 3, 5])?);
    Recompute::new().layer("0").apply(&model)?;
    Fsdp::new(mesh.axis("dp")?).unit("*").apply(&model)?;
    let graph = Graph::of_step(&model, || model.forward(&x)?.sum()?.backward())?;
    assert!(graph.breaks().is_empty(), "{:?}", graph.breaks());
    let sent = graph.operations().iter().filter(|op| op.axis.is_some() && op.name != "wait");
    Ok(sent.map(|op| (op.name, op.module.clone(), op.phase)).collect())
}

#[test]
fn an_empty_rank_issues_the_same_collectives_and_nothing_is_read_back() -> Result<()> {
    let issued = collectives(0, 3)?;
    assert_eq!(collectives(3, 0)?, issued);
    let sums = |layer: &str, phase: Phase| {
        issued.iter().filter(|&call| *call == ("all_reduce", layer.to_owned(), phase)).count()
    };
    assert_eq!([sums("0.0", Phase::Forward), sums("0.0", Phase::Backward)], [2, 0]);
    assert_eq!([sums("0.2", Phase::Forward), sums("0.2", Phase::Backward)], [2, 1]);
    Ok(())
}
