//! DDP, FSDP and HSDP: the layouts in which ranks work on different data.

use std::rc::Rc;

use gradmesh_comms::ReduceOp;

use super::agreement::{
    check_buffers_on_mesh, check_same_across, check_same_model, take_first_ranks_buffers,
    take_first_ranks_values,
};
use super::distribution::{Distribution, Spread};
use super::schedule::{Plan, Schedule, Unit};
use super::selection::Selector;
use super::units::{self, Members};
use super::{Axis, replicas};
use crate::Result;
use crate::error::ensure;
use crate::nn::{BatchNorm, Layer, Module, Param};
use crate::tensor::ShardGroup;

const BUCKET_BYTES: usize = 8 << 20;

/// Distributed data parallelism: every rank holds the whole model, and backward averages the
/// gradients, in buckets that travel while it goes on.
#[derive(Clone, Debug)]
pub struct Ddp {
    axis: Axis,
    bucket_bytes: usize,
    op: ReduceOp,
}

impl Ddp {
    /// Replicates along `axis`.
    pub fn new(axis: Axis) -> Self {
        Self { axis, bucket_bytes: BUCKET_BYTES, op: ReduceOp::Mean }
    }

    /// Sets the size at which a bucket of gradients is sent. It is 8 MiB by default.
    #[must_use]
    pub fn bucket_bytes(self, bucket_bytes: usize) -> Self {
        Self { bucket_bytes, ..self }
    }

    /// Adds the ranks' gradients instead of averaging them. Ranks whose shares of the batch differ
    /// need this, each dividing its loss by the size of the whole batch.
    #[must_use]
    pub fn sum_gradients(self) -> Self {
        Self { op: ReduceOp::Sum, ..self }
    }

    /// Wraps `model`, whose parameters and buffers keep their names and take rank 0's values.
    pub fn apply<M: Module + ?Sized>(&self, model: &Layer<M>) -> Result<DataParallel> {
        let (model, axes) = (model.erased(), vec![self.axis.clone()]);
        let settings = format!("reduction {:?} and bucket_bytes {}", self.op, self.bucket_bytes);
        let mut params = admit("Ddp", &model, &axes, &settings)?;
        params.retain(|(_, param)| param.is_held());
        let buckets = units::by_size(params, self.bucket_bytes, 0);
        let units = buckets.into_iter().map(|bucket| Unit::replicated(bucket, &axes)).collect();
        Ok(install(&model, Plan { units, axes, op: self.op, reshard_after_forward: false }))
    }
}

/// Fully sharded data parallelism: each rank stores a slice of every parameter, of its gradient
/// and of the optimizer's state. A unit's parameters are gathered just before they are used, while
/// the unit before it computes, and are freed after.
///
/// The model as a whole is a unit, which holds the parameters that no inner unit does.
#[derive(Clone, Debug)]
pub struct Fsdp {
    shard: Axis,
    replicate: Option<Axis>,
    selectors: Vec<Selector>,
    reshard_after_forward: bool,
    op: ReduceOp,
}

impl Fsdp {
    /// Shards each parameter's first dimension along `axis`.
    pub fn new(axis: Axis) -> Self {
        let (selectors, op) = (Vec::new(), ReduceOp::Mean);
        Self { shard: axis, replicate: None, selectors, reshard_after_forward: true, op }
    }

    /// Also replicates the shards along `axis`, which makes it HSDP.
    #[must_use]
    pub fn replicate(self, axis: Axis) -> Self {
        Self { replicate: Some(axis), ..self }
    }

    /// Makes a unit of each layer named by `pattern`, such as `model.layers.*`. A `*` stands for
    /// any run of characters but a dot. Units may nest, and a pattern must match some layer.
    #[must_use]
    pub fn unit(mut self, pattern: &str) -> Self {
        self.selectors.push(Selector::Name(pattern.to_owned()));
        self
    }

    /// Makes a unit of each layer that is an `M`.
    #[must_use]
    pub fn unit_of_type<M: Module>(mut self) -> Self {
        self.selectors.push(Selector::of_type::<M>());
        self
    }

    /// With `false`, gathered parameters are kept from forward until backward ends. That halves the
    /// gathers and allows units to be used in any order, but holds the whole model on each rank.
    #[must_use]
    pub fn reshard_after_forward(self, reshard_after_forward: bool) -> Self {
        Self { reshard_after_forward, ..self }
    }

    /// As [`Ddp::sum_gradients`].
    #[must_use]
    pub fn sum_gradients(self) -> Self {
        Self { op: ReduceOp::Sum, ..self }
    }

    /// Wraps `model`, whose parameters and buffers keep their names and take rank 0's values.
    pub fn apply<M: Module + ?Sized>(&self, model: &Layer<M>) -> Result<DataParallel> {
        let model = model.erased();
        self.selectors.iter().try_for_each(|selector| selector.check_used("Fsdp", &model))?;
        if let Some(axis) = &self.replicate {
            self.shard.check_crosses("Fsdp", axis)?;
        }
        let replicate = Vec::from_iter(self.replicate.clone());
        let axes = [std::slice::from_ref(&self.shard), &replicate].concat();
        let params = admit("Fsdp", &model, &axes, &self.settings())?;

        // A scalar has no dimension to cut, and one rank has no one to share with.
        let is_cut =
            |(_, param): &(String, Param)| self.shard.size() > 1 && !param.shape().is_empty();
        let layers = units::by_layer(&model, &self.selectors);
        let unused_number = layers.iter().map(|unit| unit.nest.end).max().unwrap_or_default();
        let whole =
            params.into_iter().filter(|named| !is_cut(named) && named.1.is_held()).collect();
        let buckets = units::by_size(whole, BUCKET_BYTES, unused_number).into_iter();
        let mut units: Vec<Unit> = buckets.map(|bucket| Unit::replicated(bucket, &axes)).collect();
        for mut members in layers {
            members.params.retain(is_cut);
            let unit = self.sharded(members, &replicate)?;
            if !unit.members.params.is_empty() {
                units.push(unit);
            }
        }
        let Self { op, reshard_after_forward, .. } = *self;
        Ok(install(&model, Plan { units, axes, op, reshard_after_forward }))
    }

    fn settings(&self) -> String {
        let Self { op, reshard_after_forward, .. } = *self;
        let units =
            self.selectors.iter().map(|selector| format!(", a unit of each layer that {selector}"));
        let units: String = units.collect();
        format!("reduction {op:?}, reshard_after_forward {reshard_after_forward}{units}")
    }

    /// Another stage's parameters are cut too, so that all ranks describe them alike, but are left out
    /// of the unit.
    fn sharded(&self, mut members: Members, replicate: &[Axis]) -> Result<Unit> {
        let mut cuts = Vec::new();
        for (_, param) in &members.params {
            let cut = Distribution::of(param).even_cut(&self.shard, 0)?;
            Distribution::shard_param(param, &self.shard, &cut)?;
            cuts.extend(param.is_held().then_some(cut));
        }
        members.params.retain(|(_, param)| param.is_held());
        Ok(Unit {
            sharding: Some((self.shard.clone(), cuts)),
            ..Unit::replicated(members, replicate)
        })
    }
}

/// A model's data-parallel wrapping. It stays in force whether or not this handle is kept.
///
/// All ranks call the model, and `backward`, the same number of times; a rank with no samples
/// passes an empty batch. Within a call they may use different layers, unless the model has a
/// [`BatchNorm`] in training mode.
///
/// An error in backward, or in forward once a gather has begun, can leave the ranks out of step.
/// Every later call of the model is then an error.
pub struct DataParallel(Option<Rc<Schedule>>);

impl DataParallel {
    /// While `true`, backward keeps its gradients on each rank, and the first backward after that
    /// reduces them all. It saves traffic when gradients accumulate over micro-batches, but under
    /// FSDP it holds whole gradients meanwhile. Clipping and the optimizer see only reduced ones.
    pub fn defer_reduction(&self, defer: bool) {
        if let Some(schedule) = &self.0 {
            schedule.defer_reduction(defer);
        }
    }
}

/// Checks that `model` can be spread along `axes` and that the ranks agree on `settings`, and makes
/// their copies of it equal.
fn admit(
    operation: &'static str,
    model: &Layer,
    axes: &[Axis],
    settings: &str,
) -> Result<Vec<(String, Param)>> {
    let (params, buffers) = (model.named_parameters(), model.named_buffers());
    for axis in axes {
        check_buffers_on_mesh(operation, axis, &buffers)?;
        for (name, param) in &params {
            let free =
                !param.has_handle() && *Distribution::of(param).along(axis) == Spread::Replicate;
            ensure!(
                free,
                operation,
                "{name} is already wrapped; wrap once, naming the inner units"
            );
            let at_home = param.device() == axis.device();
            ensure!(
                at_home,
                operation,
                "{name} is not on the mesh's device; build it on mesh.device()"
            );
        }
    }
    check_same_across(axes, "layout", &[format!("{operation} with {settings}")])?;
    check_same_model(axes, &params, &buffers)?;
    for axis in axes.iter().filter(|axis| axis.size() > 1) {
        take_first_ranks_values(axis, &params)?;
        take_first_ranks_buffers(axis, &buffers)?;
    }
    Ok(params)
}

/// Makes each [`BatchNorm`] of `model` take its statistics over the ranks along `axes`.
fn synchronize_batch_norms(model: &Layer, axes: &[Axis]) {
    let peers = Vec::from_iter(axes.iter().map(|axis| Rc::new(axis.clone()) as Rc<dyn ShardGroup>));
    for (_, layer) in model.layers_with_prefixes() {
        if let Some(norm) = layer.downcast::<BatchNorm>() {
            norm.synchronize_over(peers.clone());
        }
    }
}

fn install(model: &Layer, mut plan: Plan) -> DataParallel {
    plan.axes.retain(|axis| axis.size() > 1);
    for param in model.parameters() {
        let distribution = Distribution::of(&param);
        let copies = plan.axes.iter().filter(|axis| *distribution.along(axis) == Spread::Replicate);
        copies.for_each(|axis| replicas::register(&param, axis));
    }
    if plan.axes.is_empty() || plan.units.is_empty() {
        return DataParallel(None);
    }
    synchronize_batch_norms(model, &plan.axes);
    let schedule = Schedule::new(plan);
    model.add_hook(schedule.clone());
    DataParallel(Some(schedule))
}
