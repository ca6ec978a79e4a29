//! Pipeline parallelism: each rank has a run of the model's blocks, and micro-batches pass through
//! the ranks in turn.

mod crossing;
mod holders;
mod links;
mod order;
mod partition;
mod stage;
mod state;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fmt;
use std::rc::Rc;

pub(crate) use self::partition::pipeline_blocks;
pub(super) use holders::Holders;
use links::Links;
pub(crate) use order::{Pass, micro_batches_in_flight, pipeline_schedule};
use order::{Transfers, turns};
use partition::Partition;
use stage::{BlockHook, Stage};
use state::ModelState;

use super::DeviceMesh;
use super::agreement::{
    check_buffers_on_mesh, check_same, check_same_model, take_first_ranks_buffers,
    take_first_ranks_values,
};
use super::distribution::Distribution;
use super::selection::Selector;
use crate::error::ensure;
use crate::nn::{Layer, Module};
use crate::{DType, Result, Tensor};

const NAME: &str = "Pipeline";

/// Pipeline parallelism: each rank along an axis is a stage, which makes, holds and runs only a run
/// of the model's blocks. What [`parts`](Module::parts) lists before the first block belongs to the
/// first stage, and what it lists after the last block to the last stage.
///
/// Every rank calls the model with the same batch. A block's input passes to the next stage, with
/// whatever the model has put in the [`Context`](crate::nn::Context). A plain `forward` gives its
/// result on every stage, and `backward` works, but then only one stage is busy at a time.
/// [`accumulate`](Self::accumulate) keeps all of them busy. After an error in a call, the stages
/// may be out of step, so every later call is an error.
///
/// ```
/// use gradmesh::nn::{Linear, Sequential};
/// use gradmesh::optim::AdamW;
/// use gradmesh::parallel::{DeviceMesh, Pipeline};
/// use gradmesh::{Result, Tensor, accel::Cpu, comms::run_local};
///
/// let losses = run_local(2, |world| -> Result<f32> {
///     let mesh = DeviceMesh::new(Cpu::shared_by(2)?, world, [("pp", 2)])?;
///     let model = Sequential::new((0..3).map(|_| Linear::new(mesh.device(), 8, 8)));
///     let pipeline = Pipeline::new(&mesh, "pp")?.block("*").stages([1, 2]);
///     pipeline.apply(&model)?;
///     let mut optimizer = AdamW::new(model.parameters(), 0.01);
///
///     let micro_batches = Tensor::randn(mesh.device(), 0, &[8, 8])?.chunk(4, 0)?;
///     let loss_of = |index: usize| model.forward(&micro_batches[index])?.square()?.mean();
///     for _ in 0..50 {
///         pipeline.accumulate(micro_batches.len(), loss_of)?;
///         optimizer.step()?;
///         optimizer.zero_grad();
///     }
///     loss_of(0)?.item()
/// })?;
/// for loss in losses {
///     assert!(loss? < 0.01);
/// }
/// # Ok::<(), gradmesh::Error>(())
/// ```
#[derive(Clone)]
pub struct Pipeline {
    links: Rc<Links>,
    /// This rank's part of each model that it has been applied to.
    models: Rc<RefCell<Vec<Rc<Stage>>>>,
    selectors: Vec<Selector>,
    block_counts: Vec<usize>,
    extra_in_flight: usize,
}

impl Pipeline {
    /// Makes a stage of each rank along the axis of `mesh` that is called `axis`, and links the
    /// neighbours. Every rank of the job calls it.
    pub fn new(mesh: &DeviceMesh, axis: &str) -> Result<Self> {
        Ok(Self {
            links: Rc::new(Links::new(mesh, axis)?),
            models: Rc::default(),
            selectors: Vec::new(),
            block_counts: Vec::new(),
            extra_in_flight: 0,
        })
    }

    /// Makes a block of each layer named by `pattern`, as [`Fsdp::unit`](super::Fsdp::unit) does.
    /// A layer inside another block is none, nor is an [`Embedding`](crate::nn::Embedding).
    #[must_use]
    pub fn block(mut self, pattern: &str) -> Self {
        self.selectors.push(Selector::Name(pattern.to_owned()));
        self
    }

    /// Sets each stage's count of blocks, which may be 0. By default they are even.
    #[must_use]
    pub fn stages(self, block_counts: impl IntoIterator<Item = usize>) -> Self {
        Self { block_counts: block_counts.into_iter().collect(), ..self }
    }

    /// Lets each stage run `extra` more micro-batches ahead of the next one, which hides the
    /// transfers of a slow link and holds more activations. The default is 0. NCCL ignores it.
    #[must_use]
    pub fn extra_in_flight(self, extra: usize) -> Self {
        let is_allowed = self.links.transfers == Transfers::Independent;
        Self { extra_in_flight: if is_allowed { extra } else { 0 }, ..self }
    }

    /// Divides `model` among the stages. Its parameters keep their names and shapes; on a stage that
    /// does not hold one, the local value is empty. Call it after [`parallelize`](super::parallelize),
    /// and before [`Ddp`](super::Ddp) or [`Fsdp`](super::Fsdp).
    ///
    /// If a loss calls several models, apply one pipeline to all of them.
    pub fn apply<M: Module + ?Sized>(&self, model: &Layer<M>) -> Result<()> {
        let (model, axis) = (model.erased(), &self.links.axis);
        self.selectors.iter().try_for_each(|selector| selector.check_used(NAME, &model))?;
        let partition = Partition::new(&model, &self.selectors, &self.block_counts, axis.size())?;
        self.admit(&model, &partition)?;
        if axis.size() == 1 {
            return Ok(());
        }
        let (mut params, is_in_a_call) = (Vec::new(), Rc::default());
        for param in model.parameters() {
            let holders = Holders { axis: axis.clone(), stages: partition.holders(&param).into() };
            Distribution::stage_param(&param, &holders, Rc::clone(&is_in_a_call))?;
            if holders.are_several() && axis.has_unlike_devices() {
                param.add_unlike_replicas(Rc::new(holders.clone()));
            }
            params.push((param, holders));
        }
        let buffers = model.named_buffers().into_iter().map(|(_, buffer)| buffer).collect();
        let state = ModelState { axis: axis.clone(), params, buffers };
        let stage = Stage::new(Rc::clone(&self.links), state, is_in_a_call);
        partition.blocks.into_iter().for_each(|block| BlockHook::install(block, &stage));
        model.add_hook(stage.clone());
        self.models.borrow_mut().push(stage);
        Ok(())
    }

    /// Checks that the stages agree, and makes equal what several of them hold.
    fn admit(&self, model: &Layer, partition: &Partition) -> Result<()> {
        let axis = &self.links.axis;
        let (mut params, buffers) = (model.named_parameters(), model.named_buffers());
        for (name, param) in &params {
            ensure!(
                !param.has_handle() && !param.is_staged(),
                NAME,
                "`{name}` is already wrapped; apply one pipeline, before Ddp or Fsdp"
            );
            let at_home = param.device() == axis.device();
            ensure!(
                at_home,
                NAME,
                "`{name}` is not on the mesh's device; build it on mesh.device()"
            );
        }
        check_buffers_on_mesh(NAME, axis, &buffers)?;
        let places =
            partition.blocks.iter().map(|block| format!("{} in stage {}", block.name, block.stage));
        let extra = format!("{} extra micro-batches in flight", self.extra_in_flight);
        check_same(axis, "pipeline", &Vec::from_iter(places.chain([extra])))?;
        check_same_model(std::slice::from_ref(axis), &params, &buffers)?;
        if axis.size() > 1 {
            params.retain(|(_, param)| partition.holders(param).len() > 1);
            take_first_ranks_values(axis, &params)?;
            take_first_ranks_buffers(axis, &buffers)?;
        }
        Ok(())
    }

    /// Adds the gradients of `micro_batches` losses to the parameters, one forward and one backward
    /// pass in turn, and returns the sum of the losses on every stage.
    ///
    /// `loss_of` gives the loss of the micro-batch with that index, as a scalar. It must call the
    /// models alike on every stage. Only the last stage gets their true outputs, and the others NaN.
    pub fn accumulate(
        &self,
        micro_batches: usize,
        mut loss_of: impl FnMut(usize) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let axis = &self.links.axis;
        let (mut in_flight, mut sum) = (VecDeque::new(), Tensor::zeros(axis.device(), &[])?);
        self.train(micro_batches, |pass| match pass {
            Pass::Forward(index) => {
                let loss = loss_of(index)?;
                sum = sum.add(&loss.detach().to_dtype(DType::F32)?)?;
                in_flight.push_back(loss);
                Ok(())
            }
            Pass::Backward(_) => in_flight.pop_front().map_or(Ok(()), |loss| loss.backward()),
        })?;
        axis.broadcast(&sum, axis.size() - 1)
    }

    /// Has `work` do this stage's passes, and then completes the gradients.
    pub(crate) fn train(
        &self,
        micro_batches: usize,
        work: impl FnMut(Pass) -> Result<()>,
    ) -> Result<()> {
        let (axis, models) = (&self.links.axis, self.models.borrow().clone());
        models.iter().try_for_each(|model| model.state.start_gradients())?;
        let passes =
            pipeline_schedule(axis.rank(), axis.size(), micro_batches, self.extra_in_flight);
        self.run(&passes, work)?;
        models.iter().try_for_each(|model| model.state.finish_gradients())
    }

    /// Has `forward` take each of `micro_batches` through this stage, with no backward pass.
    pub(crate) fn infer<B, T>(
        &self,
        micro_batches: Vec<B>,
        mut forward: impl FnMut(B) -> Result<T>,
    ) -> Result<Vec<T>> {
        let passes = Vec::from_iter((0..micro_batches.len()).map(Pass::Forward));
        let (mut micro_batches, mut results) = (micro_batches.into_iter(), Vec::new());
        self.run(&passes, |_| {
            results.extend(micro_batches.next().map(&mut forward).transpose()?);
            Ok(())
        })?;
        Ok(results)
    }

    fn run(&self, passes: &[Pass], work: impl FnMut(Pass) -> Result<()>) -> Result<()> {
        self.links.run(&turns(passes, self.links.transfers, self.extra_in_flight), work)?;
        self.models.borrow().iter().try_for_each(|model| model.state.share_buffers())
    }
}

impl fmt::Debug for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pipeline({:?}, blocks {:?})", self.links.axis, self.block_counts)
    }
}
