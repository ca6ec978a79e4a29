//! Runs a trainer's step on one rank of a mesh that holds only shapes.

use std::rc::Rc;

use super::forecast::{Forecast, MemoryCategory};
use super::part_costs::{PartCosts, PartRecorder};
use super::recorder::StepRecorder;
use crate::accel::{Footprint, Trace};
use crate::data::Dataset;
use crate::error::ensure;
use crate::nn::Module;
use crate::parallel::{DeviceMesh, micro_batches_in_flight, pipeline_blocks};
use crate::train::batches::DataLoader;
use crate::train::consensus::Consensus;
use crate::train::layout::MeshAxes;
use crate::train::parts::Trainer;
use crate::units::bytes;
use crate::{Error, Result};

/// One rank with no device and no peers, which counts memory as a device of its footprint does.
pub(crate) struct TracedRank {
    pub mesh: DeviceMesh,
    trace: Trace,
    footprint: Footprint,
}

impl TracedRank {
    pub fn new(
        rank: usize,
        shape: &[(&str, usize)],
        footprint: Footprint,
        unlike_devices: bool,
    ) -> Result<Self> {
        let mut trace = Trace::new(footprint.rounding());
        trace.prefers_large_calls = footprint.is_cuda();
        let mesh = DeviceMesh::fake(trace.clone(), rank, shape, unlike_devices)?;
        Ok(Self { mesh, trace, footprint })
    }

    /// For a `trainer` on this rank's mesh, and the first batch of `data`.
    pub fn forecast<M: Module + ?Sized>(
        &self,
        mut trainer: Trainer<M>,
        data: &impl Dataset,
    ) -> Result<Forecast> {
        let device = self.mesh.device();
        let is_traced = trainer.runner.mesh.device() == device;
        ensure!(is_traced, "Forecast", "build the trainer on the mesh that the closure is given");
        trainer.parallelize()?;
        let params = trainer.held_parameters();
        let runner = &mut trainer.runner;
        let mut loader = DataLoader::for_training(data, &runner.config, &runner.axes)?;
        // A stage's memory is steady once the pipeline is full, and its sends' buffers are freed.
        let (stages, extra) = (runner.axes.stages(), runner.config.extra_in_flight);
        let in_flight = micro_batches_in_flight(runner.axes.stage(), stages, extra);
        let leading =
            if stages > 1 { in_flight.saturating_add(extra).saturating_add(2) } else { 1 };
        let repeats = loader.drop_repeated_micro_batches(leading);
        let recorder = Rc::new(StepRecorder::new(self.trace.clone(), self.footprint, repeats));
        let scratch = device.kernels().allocate(self.footprint.lasting_bytes())?;
        recorder.mark(&scratch, MemoryCategory::Buffer);
        for param in params {
            recorder.mark(param.stored_value()?.view().buffer, MemoryCategory::Parameter);
        }
        // Only the second step has the optimizer's state from its start.
        for _ in 0..2 {
            recorder.start_step();
            let step = || runner.train_step(1, &loader, &mut loader.steps_after(0), None);
            device.tapped(recorder.clone(), step)?;
        }
        Ok(recorder.finish(runner.model.parameter_count()))
    }

    /// Divides the first step of a `trainer` with no pipeline among its model's parts.
    pub fn part_costs<M: Module + ?Sized>(
        &self,
        mut trainer: Trainer<M>,
        data: &impl Dataset,
    ) -> Result<PartCosts> {
        trainer.parallelize()?;
        let (runner, spec) = (&mut trainer.runner, &trainer.parallel_spec);
        let models =
            Vec::from_iter([runner.model.erased()].into_iter().chain(spec.reference.clone()));
        let block_names = pipeline_blocks(&models[0], &spec.blocks);
        let recorder = Rc::new(PartRecorder::attach(&models, &block_names)?);
        let loader = DataLoader::for_training(data, &runner.config, &runner.axes)?;
        let step = || runner.train_step(1, &loader, &mut loader.steps_after(0), None);
        self.mesh.device().tapped(recorder.clone(), step)?;
        Ok(recorder.finish())
    }
}

impl Forecast {
    /// Predicts a step on the first batch of `data`, for this rank of `mesh`, in a moment and with
    /// no device memory. If samples differ in size, give it the largest.
    ///
    /// `build` makes the model and its trainer on a stand-in for `mesh` whose tensors have no values.
    pub fn of_step<'a, M: Module + ?Sized>(
        mesh: &DeviceMesh,
        data: &impl Dataset,
        build: impl FnOnce(&DeviceMesh) -> Result<Trainer<'a, M>>,
    ) -> Result<Self> {
        let axes = MeshAxes::of(mesh);
        axes.check_cover(mesh)?;
        let (footprint, unlike) = (mesh.device().footprint(), mesh.world().has_unlike_devices());
        let traced = TracedRank::new(axes.grid_rank(), &axes.shape(), footprint, unlike)?;
        traced.forecast(build(&traced.mesh)?, data)
    }

    /// Fails on every rank if the step does not fit some rank's device. Every rank calls it.
    pub fn check_memory(&self, mesh: &DeviceMesh) -> Result<()> {
        let device = mesh.device();
        let fits = match device.usable_bytes() {
            Some(usable) if self.peak_bytes > usable => Err(Error::Input(format!(
                "a step needs {} on a rank, and {} has {}; lower `micro_batch_size`, set \
                 `recompute`, or shard over more ranks",
                bytes(self.peak_bytes),
                device.name(),
                bytes(usable)
            ))),
            _ => Ok(()),
        };
        Consensus::new(mesh.world()).agree(fits)
    }
}
