//! A DDP rank that loses its peer saves the last whole step alone.

use std::cell::Cell;
use std::fs;
use std::path::Path;
use std::rc::Rc;

use gradmesh::accel::{Cpu, CpuBuffer as B};
use gradmesh::checkpoint::model_state;
use gradmesh::comms::{self, Collective, Pending, ReduceOp, Ring, Sharded, Span, run_local};
use gradmesh::nn::{BatchNorm, Dropout, Linear, Sequential};
use gradmesh::parallel::DeviceMesh;
use gradmesh::train::{Callback, MetricsFile, StepReport, TrainConfig, Trainer};
use gradmesh::{DType, Error, Result};

use crate::trainer::points;

const STEPS: u64 = 3;

/// A ring that breaks as NCCL does: a reduction then leaves wrong values, and only an exchange fails.
struct Brittle {
    ring: Box<dyn Collective<B>>,
    calls_left: Rc<Cell<usize>>,
}

impl Brittle {
    fn is_broken(&self) -> bool {
        self.calls_left.replace(self.calls_left.get().saturating_sub(1)) == 0
    }
}

impl Collective<B> for Brittle {
    fn transport(&self) -> &'static str {
        "brittle"
    }

    fn rank(&self) -> usize {
        self.ring.rank()
    }

    fn size(&self) -> usize {
        self.ring.size()
    }

    fn all_reduce(&self, spans: Vec<Span<B>>, op: ReduceOp) -> comms::Result<Pending> {
        if self.is_broken() { Ok(Pending::done()) } else { self.ring.all_reduce(spans, op) }
    }

    fn all_gather(&self, arrays: Vec<Sharded<B>>) -> comms::Result<Pending> {
        if self.is_broken() { Ok(Pending::done()) } else { self.ring.all_gather(arrays) }
    }

    fn reduce_scatter(&self, arrays: Vec<Sharded<B>>, op: ReduceOp) -> comms::Result<Pending> {
        self.ring.reduce_scatter(arrays, op)
    }

    fn broadcast(&self, spans: Vec<Span<B>>, root: usize) -> comms::Result<Pending> {
        self.ring.broadcast(spans, root)
    }

    fn send(&self, spans: Vec<Span<B>>, to: usize) -> comms::Result<Pending> {
        self.ring.send(spans, to)
    }

    fn receive(&self, spans: Vec<Span<B>>, from: usize) -> comms::Result<Pending> {
        self.ring.receive(spans, from)
    }

    fn exchange(&self, message: &[u8]) -> comms::Result<Vec<Vec<u8>>> {
        if self.is_broken() {
            return Err(comms::Error::RankLost { rank: 1, reason: "its link broke".into() });
        }
        self.ring.exchange(message)
    }

    fn split(&self, _: &[Vec<usize>]) -> comms::Result<Self> {
        unreachable!("these tests use one axis")
    }
}

struct OnStep<F>(F);

impl<F: FnMut(u64)> Callback for OnStep<F> {
    fn on_step(&mut self, report: &StepReport) -> Result<()> {
        self.0(report.step);
        Ok(())
    }
}

/// The last step that the rank reported, and the final weights and buffers. Its ring breaks so many
/// `calls` after step 1.
fn train(ring: Ring, axis: &str, folder: &Path, calls: usize) -> (u64, Result<Vec<Vec<f32>>>) {
    let (calls_left, mut reported) = (Rc::new(Cell::new(usize::MAX)), 0);
    let ring = Brittle { ring: Box::new(ring), calls_left: Rc::clone(&calls_left) };
    let mesh = DeviceMesh::new(Cpu::with_threads(1).unwrap(), ring, [(axis, 2)]).unwrap();
    let model = Sequential::new([
        Linear::new(mesh.device(), 4, 3).erased(),
        BatchNorm::new(mesh.device(), 3).unwrap().erased(),
        Dropout::new(0.2).erased(),
    ]);
    let mut config = TrainConfig::default();
    (config.steps, config.batch_size, config.learning_rate) = (STEPS, 6, 0.05);
    (config.output_dir, config.resume, config.checkpoint_at_end) =
        (Some(folder.into()), true, false);
    let on_step = OnStep(|step| {
        reported = step;
        if step == 1 {
            calls_left.set(calls);
        }
    });
    let outcome = Trainer::new(config, &mesh, model.clone())
        .callback(on_step)
        .callback(MetricsFile::new(folder.join("metrics.jsonl")))
        .fit(&points(13));
    let values = outcome.and_then(|_| {
        let state = model_state(&model)?.full()?;
        let tensors = state.as_map()?.values().map(|value| value.as_tensor().unwrap().to_local());
        tensors
            .filter(|tensor| tensor.dtype() == DType::F32)
            .map(|tensor| tensor.to_vec())
            .collect()
    });
    (reported, values)
}

#[test]
fn wherever_a_step_breaks_the_last_whole_one_is_saved_and_resumes_bit_for_bit() {
    let unbroken = |folder: &Path| {
        run_local(2, |ring| train(ring, "dp", folder, usize::MAX).1.unwrap()).unwrap().remove(0)
    };
    let expected = unbroken(tempfile::tempdir().unwrap().path());
    let mut saved_steps = Vec::new();
    while saved_steps.last() != Some(&STEPS) {
        let (scratch, calls) = (tempfile::tempdir().unwrap(), saved_steps.len());
        let folder = scratch.path();
        let results = run_local(2, |ring| train(ring, "dp", folder, calls)).unwrap();
        assert!(results.iter().all(|(_, values)| matches!(values, Err(Error::Comms(_)))));
        let step = results[0].0;
        let names = folder.join("checkpoints").read_dir().unwrap();
        let names = Vec::from_iter(names.map(|entry| entry.unwrap().file_name()));
        assert_eq!(names, [&*format!("step-{step}")], "after {calls} calls");
        // As if rank 0 had been lost just before it wrote the last line.
        let metrics = || fs::read_to_string(folder.join("metrics.jsonl")).unwrap();
        let written = metrics();
        let earlier: String = written.split_inclusive('\n').take(step as usize - 1).collect();
        fs::write(folder.join("metrics.jsonl"), earlier).unwrap();
        assert_eq!(unbroken(folder), expected, "after {calls} calls");
        assert_eq!(metrics().lines().count() as u64, STEPS);
        saved_steps.push(step);
    }
    assert!(saved_steps.iter().filter(|&&step| step == 2).count() >= 4, "{saved_steps:?}");
}

#[test]
fn a_rank_that_holds_only_shards_saves_nothing() {
    let scratch = tempfile::tempdir().unwrap();
    let results = run_local(2, |ring| train(ring, "fsdp", scratch.path(), 0)).unwrap();
    assert!(results.iter().all(|(step, values)| *step == 1 && values.is_err()));
    assert!(!scratch.path().join("checkpoints").exists());
}
