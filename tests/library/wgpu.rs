//! Training on WGPU.

#[path = "../common/adapter.rs"]
mod adapter;

use std::fs;
use std::path::Path;
use std::process::Stdio;

pub use adapter::open;
use gradmesh::accel::WgpuRestrictions;
use gradmesh::comms::{ReduceOp, run_local};
use gradmesh::models::{Llama, LlamaConfig};
use gradmesh::nn::Layer;
use gradmesh::optim::AdamW;
use gradmesh::parallel::{Ddp, DeviceMesh, Fsdp, clip_grad_norm};
use gradmesh::{Device, Error, Result, Tensor};

use crate::support::{assert_close, assert_fails, cpu};

const BATCH: [usize; 2] = [2, 72];

/// Its embedding, each MLP weight and most activations are past 64 KiB.
fn model(device: &Device) -> Result<Layer<Llama>> {
    let config = r#"{"model_type": "llama", "vocab_size": 300, "hidden_size": 128,
        "intermediate_size": 160, "num_hidden_layers": 1, "num_attention_heads": 4,
        "num_key_value_heads": 2, "tie_word_embeddings": true}"#;
    Llama::new(&LlamaConfig::from_json(config)?, device)
}

struct Training {
    device: Device,
    model: Layer<Llama>,
    optimizer: AdamW,
}

impl Training {
    fn new(device: &Device) -> Result<Self> {
        let model = model(device)?;
        let optimizer = AdamW::new(model.parameters(), 1e-3).eps(1e-6);
        Ok(Self { device: device.clone(), model, optimizer })
    }

    fn loss(&self) -> Result<Tensor> {
        let ids = |shift: u32| {
            let ids: Vec<u32> =
                (shift..).take(BATCH[0] * BATCH[1]).map(|at| at * at % 300).collect();
            Tensor::from_ids(&self.device, &ids, &BATCH)
        };
        self.model.loss(&ids(0)?, &ids(1)?)
    }

    /// The loss and the gradient's norm, as `gradmesh train` reads them.
    fn step(&mut self) -> Result<[f32; 2]> {
        let loss = self.loss()?;
        loss.backward()?;
        let norm = clip_grad_norm(&self.model.parameters(), 1.0)?;
        self.optimizer.step()?;
        self.optimizer.zero_grad();
        Ok([loss.item()?, norm])
    }

    fn weights(&self) -> Result<Vec<f32>> {
        let params = self.model.parameters().into_iter();
        Ok(params.map(|param| param.full_value()?.to_vec()).collect::<Result<Vec<_>>>()?.concat())
    }
}

#[test]
fn with_no_optional_feature_and_64_kib_bindings_it_trains_as_the_cpu_does() -> Result<()> {
    let least =
        WgpuRestrictions { baseline: true, binding_bytes: Some(64 << 10), ..Default::default() };
    let Some(wgpu) = open(least) else { return Ok(()) };
    let (mut found, mut expected) = (Training::new(&Device::new(wgpu))?, Training::new(&cpu())?);
    for _ in 0..2 {
        assert_close("loss and norm", &found.step()?, &expected.step()?, 1e-5);
    }
    assert_close("weights", &found.weights()?, &expected.weights()?, 2e-5);
    Ok(())
}

#[test]
fn parameters_past_the_largest_buffer_train_on_two_ranks_as_on_the_cpu() -> Result<()> {
    let [binding_bytes, buffer_bytes] = [64 << 10, 100 << 10].map(Some);
    let least =
        WgpuRestrictions { baseline: true, binding_bytes, buffer_bytes, ..Default::default() };
    if open(least).is_none() {
        return Ok(());
    }
    let outcome = |mut training: Training| Ok([training.step()?.into(), training.weights()?]);
    let expected: [Vec<f32>; 2] = outcome(Training::new(&cpu())?)?;
    let ranks = run_local(2, |world| -> Result<[Vec<f32>; 2]> {
        let mesh = DeviceMesh::new(open(least).unwrap(), world, [("dp", 2)])?;
        let training = Training::new(mesh.device())?;
        Ddp::new(mesh.axis("dp")?).apply(&training.model)?;
        outcome(training)
    });
    for found in ranks? {
        let [loss_and_norm, weights] = found?;
        assert_close("loss and norm", &loss_and_norm, &expected[0], 1e-5);
        assert_close("weights", &weights, &expected[1], 2e-5);
    }
    Ok(())
}

#[test]
fn a_steady_step_creates_nothing_and_reads_back_twice() {
    if open(Default::default()).is_none() {
        return;
    }
    for ranks in [1, 2] {
        let steps = run_local(ranks, |world| -> Result<()> {
            let wgpu = open(Default::default()).unwrap();
            let probe = wgpu.probe();
            let mesh = DeviceMesh::new(wgpu, world, [("dp", ranks)])?;
            let mut training = Training::new(mesh.device())?;
            Fsdp::new(mesh.axis("dp")?).unit(Llama::BLOCKS).apply(&training.model)?;
            // A buffer may serve a smaller request than its first, so the pool takes a step to settle.
            (0..3).try_for_each(|_| training.step().map(drop))?;
            let before = probe.counts();
            (0..5).try_for_each(|_| training.step().map(drop))?;
            let after = probe.counts();
            assert_eq!(after.buffers_created, before.buffers_created);
            assert_eq!(after.pipelines_created, before.pipelines_created);
            assert_eq!(after.readbacks - before.readbacks, 5 * 2);
            let [dispatches, submits] =
                [after.dispatches - before.dispatches, after.submits - before.submits];
            assert!(dispatches > 3 * submits, "{dispatches} dispatches in {submits} submits");
            Ok(())
        });
        steps.unwrap().into_iter().for_each(Result::unwrap);
    }
}

#[test]
fn a_device_lost_in_mid_step_is_an_error_on_every_rank_and_saves_nothing() {
    if open(Default::default()).is_none() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let ranks = run_local(2, |world| -> Result<()> {
        let wgpu = open(Default::default()).unwrap();
        let probe = wgpu.probe();
        let mesh = DeviceMesh::new(wgpu, world, [("dp", 2)])?;
        let training = Training::new(mesh.device())?;
        Fsdp::new(mesh.axis("dp")?).unit(Llama::BLOCKS).apply(&training.model)?;
        let loss = training.loss()?;
        mesh.world().barrier()?;
        if mesh.rank() == 0 {
            probe.lose_device();
        }
        assert_fails(loss.backward().and_then(|()| loss.item()), &["lost"]);
        assert_fails(training.model.save((mesh.rank() == 0).then_some(folder.path())), &["lost"]);
        Ok(())
    });
    ranks.unwrap().into_iter().for_each(Result::unwrap);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn running_out_of_memory_gives_the_sizes_and_leaves_the_device_usable() -> Result<()> {
    let Some(wgpu) = open(WgpuRestrictions { memory_bytes: Some(4 << 20), ..Default::default() })
    else {
        return Ok(());
    };
    let device = Device::new(wgpu);
    let held = Tensor::zeros(&device, &[3 << 18])?;
    let error = Tensor::zeros(&device, &[2 << 18]).unwrap_err();
    let sizes = (2 << 20, 3 << 20);
    assert!(
        matches!(error, Error::OutOfMemory { requested, in_use, .. } if (requested, in_use) == sizes)
    );
    drop(held);
    assert_eq!(Tensor::full(&device, 2.0, &[2 << 18])?.mean()?.item()?, 2.0);
    Ok(())
}

#[test]
fn any_command_buffer_that_the_driver_drops_is_an_error_at_the_next_read() -> Result<()> {
    for reads_in_that_batch in [false, true] {
        // An upload, a pass, an upload and a pass. A read adds its copy, a pass and the logbook's copy.
        let count = if reads_in_that_batch { 7 } else { 4 };
        // The last two are a pass with the copies after it, and the whole batch.
        for dropped in (0..=count).map(|index| index..index + 1).chain([1..3, 0..count]) {
            let Some(wgpu) = open(Default::default()) else { return Ok(()) };
            let (probe, device) = (wgpu.probe(), Device::new(wgpu));
            let upload = |value: f32| Tensor::from_slice(&device, &[value], &[]);
            assert_eq!(upload(1.0)?.item()?, 1.0);
            probe.drop_command_buffers(dropped.clone());
            let sum = upload(2.0)?.add(&upload(3.0)?)?.add(&upload(4.0)?)?;
            if !reads_in_that_batch {
                device.synchronize()?;
            }
            if dropped.start == count {
                assert_eq!(sum.item()?, 9.0);
            } else {
                assert_fails(sum.item(), &["lost", "dropped some work"]);
            }
        }
    }
    Ok(())
}

#[test]
fn no_rank_is_sent_the_results_of_a_dropped_pass() {
    if open(Default::default()).is_none() {
        return;
    }
    let ranks = run_local(2, |world| -> Result<()> {
        let wgpu = open(Default::default()).unwrap();
        let probe = wgpu.probe();
        let mesh = DeviceMesh::new(wgpu, world, [("dp", 2)])?;
        mesh.device().synchronize()?;
        if mesh.rank() == 1 {
            probe.drop_command_buffers(1..2);
        }
        let local = Tensor::full(mesh.device(), 1.0, &[])?;
        let sum = mesh.axis("dp")?.all_reduce(&local, ReduceOp::Sum).and_then(|sum| sum.item());
        assert_fails(sum, &["dropped some work"]);
        Ok(())
    });
    ranks.unwrap().into_iter().for_each(Result::unwrap);
}

/// Runs a test that needs a few pipelines, in several processes at once.
fn compile_in_processes(count: usize, cache: &Path) {
    let test = "wgpu::running_out_of_memory_gives_the_sizes_and_leaves_the_device_usable";
    let mut command = crate::child::command(std::env::current_exe().unwrap());
    command.args(["--exact", test]).env("GRADMESH_CACHE_DIR", cache).stdout(Stdio::piped());
    for child in Vec::from_iter((0..count).map(|_| command.spawn().unwrap())) {
        let report = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
        assert!(report.contains(" 1 passed"), "{report}");
    }
}

#[test]
fn pipelines_are_cached_by_ranks_at_once_and_a_damaged_file_is_replaced() {
    if !open(Default::default()).is_some_and(|wgpu| format!("{wgpu:?}").contains("Vulkan")) {
        return;
    }
    let cache = tempfile::tempdir().unwrap();
    compile_in_processes(3, cache.path());
    let inside = |folder: &Path| folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> = inside(cache.path()).flat_map(|adapter| inside(&adapter)).collect();
    assert!(files.len() >= 2 && files.iter().all(|file| file.extension().unwrap() == "bin"));
    let times =
        || Vec::from_iter(files.iter().map(|file| file.metadata().unwrap().modified().unwrap()));
    let written = times();
    compile_in_processes(1, cache.path());
    assert_eq!(times(), written);

    let whole = fs::read(&files[0]).unwrap();
    let flipped = |at: usize| [&whole[..at], &[!whole[at]], &whole[at + 1..]].concat();
    // Byte 22 is in wgpu's name for the adapter, and the last is the driver's.
    for damaged in [vec![], flipped(22), flipped(whole.len() - 1)] {
        fs::write(&files[0], &damaged).unwrap();
        compile_in_processes(1, cache.path());
        assert_ne!(fs::read(&files[0]).unwrap(), damaged);
    }
    // A file is no folder to write in.
    compile_in_processes(1, &files[0]);
}

#[test]
fn a_replayed_graph_gives_the_eager_bits() {
    if open(Default::default()).is_some() {
        let each = run_local(2, |world| {
            let mesh =
                DeviceMesh::new(open(Default::default()).unwrap(), world, [("dp", 2), ("tp", 1)])?;
            crate::graphs::assert_replays_give_the_eager_bits(&mesh)
        });
        each.unwrap().into_iter().for_each(Result::unwrap);
    }
}
