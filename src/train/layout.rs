//! How a trainer spreads its model over the mesh.

use std::collections::HashSet;

use super::config::{Precision, TrainConfig, bad_setting};
use crate::error::ensure;
use crate::nn::{Layer, Param, Storage};
use crate::parallel::{
    Axis, DataParallel, Ddp, DeviceMesh, Fsdp, MixedPrecision, Recompute, Style,
    check_names_a_layer, parallelize,
};
use crate::{Error, Result};

/// The axes of a mesh that a trainer knows. One that is missing has one rank.
#[derive(Clone)]
pub(super) struct MeshAxes {
    dp: Option<Axis>,
    fsdp: Option<Axis>,
    tp: Option<Axis>,
}

fn size(axis: &Option<Axis>) -> usize {
    axis.as_ref().map_or(1, Axis::size)
}

fn rank(axis: &Option<Axis>) -> usize {
    axis.as_ref().map_or(0, Axis::rank)
}

impl MeshAxes {
    pub fn of(mesh: &DeviceMesh) -> Self {
        Self { dp: mesh.axis("dp").ok(), fsdp: mesh.axis("fsdp").ok(), tp: mesh.axis("tp").ok() }
    }

    /// Fails if `mesh` has ranks along another axis.
    pub fn check_cover(&self, mesh: &DeviceMesh) -> Result<()> {
        if self.data_parallel_size() * size(&self.tp) == mesh.size() {
            return Ok(());
        }
        Err(Error::Input(format!(
            "a trainer cannot use {mesh:?}; name its axes \"dp\", \"fsdp\" or \"tp\""
        )))
    }

    /// The count of ranks that work on different data.
    pub fn data_parallel_size(&self) -> usize {
        size(&self.dp) * size(&self.fsdp)
    }

    /// Which share of the batch this rank works on.
    pub fn data_parallel_rank(&self) -> usize {
        rank(&self.dp) * size(&self.fsdp) + rank(&self.fsdp)
    }

    /// Whether this rank is the first of those that work on its share.
    pub fn is_tp_rank_0(&self) -> bool {
        rank(&self.tp) == 0
    }

    pub fn shape(&self) -> [(&'static str, usize); 3] {
        [("dp", size(&self.dp)), ("fsdp", size(&self.fsdp)), ("tp", size(&self.tp))]
    }

    /// This rank's place in a row-major grid of that [`shape`](Self::shape).
    pub fn grid_rank(&self) -> usize {
        self.data_parallel_rank() * size(&self.tp) + rank(&self.tp)
    }

    /// Whether gradients can wait for the last micro-batch at no cost in memory.
    pub fn holds_whole_gradients(&self) -> bool {
        size(&self.fsdp) == 1
    }
}

/// What a trainer must be told about a model to parallelize it.
#[derive(Default)]
pub(super) struct ParallelSpec {
    /// Patterns that name the units of FSDP and of recomputation.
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
        axes: &MeshAxes,
        config: &TrainConfig,
    ) -> Result<Option<DataParallel>> {
        let Some(reference) = &self.reference else { return self.apply_to(model, axes, config) };
        let trained: HashSet<_> = model.parameters().iter().map(Param::id).collect();
        ensure!(
            !reference.parameters().iter().any(|param| trained.contains(&param.id())),
            "Trainer",
            "the objective's reference shares parameters with the model; build or load it separately"
        );
        let wrapping = self.apply_to(model, axes, config)?;
        freeze(reference, config.precision)?;
        self.apply_to(reference, axes, config)?;
        Ok(wrapping)
    }

    /// Applies tensor parallelism, recomputation, mixed precision and then DDP or FSDP.
    fn apply_to(
        &self,
        model: &Layer,
        axes: &MeshAxes,
        config: &TrainConfig,
    ) -> Result<Option<DataParallel>> {
        ensure!(
            !model.parameters().iter().any(Param::has_handle),
            "Trainer",
            "the model already has a layout, perhaps from an earlier trainer; build it again, and \
             copy its weights with `load_model_state`"
        );
        for pattern in &self.blocks {
            check_names_a_layer("Trainer::blocks", pattern, model)?;
        }
        if size(&axes.tp) > 1 && self.tp_styles.is_empty() {
            let problem = "the mesh has a \"tp\" axis; give the trainer a `tp_plan` for it";
            return Err(Error::Input(problem.into()));
        }
        if let Some(tp) = axes.tp.clone().filter(|_| !self.tp_styles.is_empty()) {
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
        if let Some(tp) = &axes.tp {
            recompute = recompute.reshard_inputs(tp.clone());
        }
        Ok(recompute)
    }

    /// Gradients are summed, since each rank divides its loss by the whole batch's targets.
    fn apply_data_parallelism(
        &self,
        model: &Layer,
        axes: &MeshAxes,
    ) -> Result<Option<DataParallel>> {
        let Some(shards) = axes.fsdp.clone().filter(|axis| axis.size() > 1) else {
            return axes.dp.clone().map(|dp| Ddp::new(dp).sum_gradients().apply(model)).transpose();
        };
        let mut fsdp = Fsdp::new(shards).sum_gradients();
        for pattern in &self.blocks {
            fsdp = fsdp.unit(pattern);
        }
        if let Some(dp) = &axes.dp {
            fsdp = fsdp.replicate(dp.clone());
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
