//! How a trainer spreads its model over the mesh.

use std::collections::HashSet;

use super::config::{Precision, TrainConfig, bad_setting};
use crate::error::ensure;
use crate::nn::{Layer, Param, Storage};
use crate::parallel::{
    Axis, DataParallel, Ddp, DeviceMesh, Fsdp, MixedPrecision, Pipeline, Recompute, Style,
    check_names_a_layer, parallelize,
};
use crate::{Error, Result};

/// The axes that a trainer knows, the outermost first.
const AXES: [&str; 4] = ["pp", "dp", "fsdp", "tp"];
/// Those along which ranks work on different data.
const DATA_AXES: [&str; 2] = ["dp", "fsdp"];

/// Those of [`AXES`] that a mesh has. One that is missing has one rank.
#[derive(Clone)]
pub(super) struct MeshAxes(Vec<Axis>);

impl MeshAxes {
    pub fn of(mesh: &DeviceMesh) -> Self {
        Self(AXES.iter().filter_map(|name| mesh.axis(name).ok()).collect())
    }

    fn get(&self, name: &str) -> Option<Axis> {
        self.0.iter().find(|axis| axis.name() == name).cloned()
    }

    /// The count of places in the grid that the axes `names` span.
    fn size(&self, names: &[&str]) -> usize {
        names.iter().filter_map(|name| self.get(name)).map(|axis| axis.size()).product()
    }

    /// This rank's place in that grid, in row-major order.
    fn rank(&self, names: &[&str]) -> usize {
        let axes = names.iter().filter_map(|name| self.get(name));
        axes.fold(0, |place, axis| place * axis.size() + axis.rank())
    }

    /// Fails if `mesh` has ranks along another axis.
    pub fn check_cover(&self, mesh: &DeviceMesh) -> Result<()> {
        if self.size(&AXES) == mesh.size() {
            return Ok(());
        }
        Err(Error::Input(format!(
            "a trainer cannot use {mesh:?}; name its axes \"pp\", \"dp\", \"fsdp\" or \"tp\""
        )))
    }

    /// The count of ranks that work on different data.
    pub fn data_parallel_size(&self) -> usize {
        self.size(&DATA_AXES)
    }

    /// Which share of the batch this rank works on.
    pub fn data_parallel_rank(&self) -> usize {
        self.rank(&DATA_AXES)
    }

    /// The count of ranks that hold the same part of the model.
    pub fn replicas(&self) -> usize {
        self.size(&["dp"])
    }

    /// The count of pipeline stages, which is 1 with no pipeline.
    pub fn stages(&self) -> usize {
        self.size(&["pp"])
    }

    /// This rank's pipeline stage.
    pub fn stage(&self) -> usize {
        self.rank(&["pp"])
    }

    /// Whether this rank is the first of those in its stage that work on its share.
    pub fn is_tp_rank_0(&self) -> bool {
        self.rank(&["tp"]) == 0
    }

    /// Whether this rank reports its share's loss: only the last stage has it, and the ranks of a
    /// tensor-parallel group all have the same.
    pub fn reports_loss(&self) -> bool {
        self.is_tp_rank_0() && self.stage() + 1 == self.stages()
    }

    pub fn shape(&self) -> [(&'static str, usize); 4] {
        AXES.map(|name| (name, self.size(&[name])))
    }

    /// This rank's place in a row-major grid of that [`shape`](Self::shape).
    pub fn grid_rank(&self) -> usize {
        self.rank(&AXES)
    }

    /// Whether gradients can wait for the last micro-batch at no cost in memory.
    pub fn holds_whole_gradients(&self) -> bool {
        self.size(&["fsdp"]) == 1
    }
}

/// The parts of a model's layout that a step steers.
pub(super) struct Wrapping {
    pub pipeline: Option<Pipeline>,
    pub data_parallel: Option<DataParallel>,
}

/// What a trainer must be told about a model to parallelize it.
#[derive(Default)]
pub(super) struct ParallelSpec {
    /// Patterns that name the units of FSDP, of recomputation and of pipeline stages.
    pub blocks: Vec<String>,
    pub tp_styles: Vec<(String, Style)>,
    /// The objective's frozen model, which gets the same layout.
    pub reference: Option<Layer>,
}

impl ParallelSpec {
    /// Lays out `model` and any reference, and returns the model's wrapping.
    pub fn apply(
        &self,
        model: &Layer,
        mesh: &DeviceMesh,
        config: &TrainConfig,
    ) -> Result<Wrapping> {
        let trained: HashSet<_> = model.parameters().iter().map(Param::id).collect();
        let mut of_reference = self.reference.iter().flat_map(Layer::parameters);
        ensure!(
            !of_reference.any(|param| trained.contains(&param.id())),
            "Trainer",
            "the objective's reference shares parameters with the model; build or load it separately"
        );
        let axes = &MeshAxes::of(mesh);
        let pipeline = self.pipeline(mesh, axes.stages(), config)?;
        let data_parallel = self.apply_to(model, axes, pipeline.as_ref(), config)?;
        if let Some(reference) = &self.reference {
            freeze(reference, config.precision)?;
            self.apply_to(reference, axes, pipeline.as_ref(), config)?;
        }
        Ok(Wrapping { pipeline, data_parallel })
    }

    /// `None` if there is one stage.
    fn pipeline(
        &self,
        mesh: &DeviceMesh,
        stages: usize,
        config: &TrainConfig,
    ) -> Result<Option<Pipeline>> {
        if !config.stages.is_empty() && config.stages.len() != stages {
            let problem =
                format!("is {:?}, but the mesh's \"pp\" axis has the size {stages}", config.stages);
            return Err(bad_setting("stages", problem));
        }
        if stages == 1 {
            return Ok(None);
        }
        if self.blocks.is_empty() {
            let problem =
                "the mesh has a \"pp\" axis; give the trainer the `blocks` to cut between";
            return Err(Error::Input(problem.into()));
        }
        let pipeline = Pipeline::new(mesh, "pp")?
            .stages(config.stages.iter().copied())
            .extra_in_flight(config.extra_in_flight);
        Ok(Some(self.blocks.iter().fold(pipeline, |pipeline, pattern| pipeline.block(pattern))))
    }

    /// Applies tensor parallelism, recomputation, mixed precision, the pipeline, and then DDP or FSDP.
    fn apply_to(
        &self,
        model: &Layer,
        axes: &MeshAxes,
        pipeline: Option<&Pipeline>,
        config: &TrainConfig,
    ) -> Result<Option<DataParallel>> {
        ensure!(
            !model.parameters().iter().any(|param| param.has_handle() || param.is_staged()),
            "Trainer",
            "the model already has a layout, perhaps from an earlier trainer; build it again, and \
             copy its weights with `load_model_state`"
        );
        for pattern in &self.blocks {
            check_names_a_layer("Trainer::blocks", pattern, model)?;
        }
        if axes.size(&["tp"]) > 1 && self.tp_styles.is_empty() {
            let problem = "the mesh has a \"tp\" axis; give the trainer a `tp_plan` for it";
            return Err(Error::Input(problem.into()));
        }
        if let Some(tp) = axes.get("tp").filter(|_| !self.tp_styles.is_empty()) {
            parallelize(model, tp, self.tp_styles.iter().cloned())?;
        }
        if config.recompute {
            self.recomputation(axes)?.apply(model)?;
        }
        // Gradients that do not travel are not rounded.
        let reduced =
            if axes.data_parallel_size() > 1 { config.reduce_precision } else { Precision::F32 };
        if [config.precision, reduced].contains(&Precision::Bf16) {
            MixedPrecision::new(config.precision.into()).reduce(reduced.into()).apply(model)?;
        }
        pipeline.map_or(Ok(()), |pipeline| pipeline.apply(model))?;
        self.apply_data_parallelism(model, axes)
    }

    fn recomputation(&self, axes: &MeshAxes) -> Result<Recompute> {
        if self.blocks.is_empty() {
            return Err(bad_setting("recompute", "needs layers; give the trainer its `blocks`"));
        }
        let mut recompute = Recompute::new();
        for pattern in &self.blocks {
            recompute = recompute.layer(pattern);
        }
        if let Some(tp) = axes.get("tp") {
            recompute = recompute.reshard_inputs(tp);
        }
        Ok(recompute)
    }

    /// Gradients are summed, since each rank divides its loss by the whole batch's targets.
    fn apply_data_parallelism(
        &self,
        model: &Layer,
        axes: &MeshAxes,
    ) -> Result<Option<DataParallel>> {
        let Some(shards) = axes.get("fsdp").filter(|axis| axis.size() > 1) else {
            return axes.get("dp").map(|dp| Ddp::new(dp).sum_gradients().apply(model)).transpose();
        };
        let mut fsdp = Fsdp::new(shards).sum_gradients();
        for pattern in &self.blocks {
            fsdp = fsdp.unit(pattern);
        }
        if let Some(dp) = axes.get("dp") {
            fsdp = fsdp.replicate(dp);
        }
        fsdp.apply(model).map(Some)
    }
}

/// Freezes a `reference`, in the least memory that holds the values that it is read as.
fn freeze(reference: &Layer, precision: Precision) -> Result<()> {
    reference.eval();
    for param in reference.parameters() {
        if param.has_handle() || param.has_reader() || param.storage() != Storage::F32 {
            // Its storage has been chosen, or it has a layout, which is refused next.
            param.set_trainable(false);
        } else if precision == Precision::Bf16 && param.shape().len() > 1 {
            param.freeze_as(Storage::BF16)?;
        } else {
            param.freeze_losslessly();
        }
    }
    Ok(())
}
