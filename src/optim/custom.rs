//! Optimizers that a user writes in tensor operations.

use super::rule::{ParamState, ParamStates, ParamStep, Rule, state_of};
use crate::error::ensure;
use crate::nn::Param;
use crate::{DType, Result, Tensor, no_grad};

const NAME: &str = "optimizer";

/// An optimizer's arithmetic for one parameter, in tensor operations.
///
/// [`Optimizer::with_rule`](super::Optimizer::with_rule) makes an optimizer of it, with parameter
/// groups, schedules, clipping and checkpoints under every layout.
///
/// ```
/// use gradmesh::nn::Param;
/// use gradmesh::optim::{Optimizer, ParamUpdate, UpdateRule};
/// use gradmesh::{Device, Result, Tensor, accel::Cpu};
///
/// /// Momentum, scaled so that each whole parameter moves by exactly the learning rate.
/// struct Normalised;
///
/// impl UpdateRule for Normalised {
///     fn state_names(&self, _: &Param) -> Vec<String> {
///         vec!["momentum".into()]
///     }
///
///     fn update(&self, update: &mut ParamUpdate) -> Result<Tensor> {
///         update.state[0] = update.state[0].scale(0.9)?.add(&update.gradient)?;
///         let whole = update.gather(&update.state[0])?;
///         let direction = whole.div(&whole.square()?.sum()?.sqrt()?)?;
///         update.value.sub(&update.shard(&direction)?.scale(update.learning_rate)?)
///     }
/// }
///
/// let device = Device::new(Cpu::new()?);
/// let weight = Param::from_tensor(&Tensor::from_slice(&device, &[3.0, 4.0], &[2])?)?;
/// let mut optimizer = Optimizer::with_rule(Normalised, [weight.clone()], 2.5);
/// weight.value()?.square()?.sum()?.backward()?;
/// optimizer.step()?;
/// assert!((weight.full_value()?.to_vec()?[0] - 1.5).abs() < 1e-5);
/// # Ok::<(), gradmesh::Error>(())
/// ```
pub trait UpdateRule {
    /// The names of the tensors that the rule keeps for `param`, which are their keys in a
    /// checkpoint. Each is f32, is shaped and sharded like the parameter, and starts as zeros.
    /// State of any other shape, such as one number for each row, is an error.
    ///
    /// The names are distinct, are not `step`, and stay the same from call to call.
    fn state_names(&self, _param: &Param) -> Vec<String> {
        Vec::new()
    }

    /// Returns the new value of this rank's shard, and may replace the tensors of
    /// [`state`](ParamUpdate::state). No gradients are recorded meanwhile.
    ///
    /// It is called for each parameter that has a gradient, in the same order on every rank, even
    /// one whose shard is empty. An error ends the step, with the earlier parameters updated.
    fn update(&self, update: &mut ParamUpdate) -> Result<Tensor>;
}

/// One parameter's inputs to an [`UpdateRule`]. Its tensors are this rank's shard, in f32.
#[derive(Debug)]
#[non_exhaustive]
pub struct ParamUpdate<'a> {
    /// The parameter. Its [`shape`](Param::shape) is the global one.
    pub param: &'a Param,
    /// The value before this step.
    pub value: Tensor,
    /// The gradient, after reduction over the ranks and after clipping.
    pub gradient: Tensor,
    /// One tensor for each of [`UpdateRule::state_names`].
    pub state: &'a mut [Tensor],
    /// The learning rate of the parameter's group, times the schedule's factor.
    pub learning_rate: f32,
    /// The weight decay of the parameter's group. Applying it is up to the rule.
    pub weight_decay: f32,
    /// The count of this parameter's updates, this one included.
    pub step: u64,
}

impl ParamUpdate<'_> {
    /// The whole of a tensor that is sharded like the parameter, such as its gradient or its state.
    ///
    /// This is a collective. Decide whether to call it by what all ranks share, such as
    /// `param.shape()` or `step`, and never by a shard's shape or values.
    pub fn gather(&self, local: &Tensor) -> Result<Tensor> {
        check_is_shard(self.param, "the argument of `gather`", local)?;
        match self.param.scattered() {
            Some(scattered) => scattered.all_gather(local.detach()),
            None => Ok(local.detach()),
        }
    }

    /// This rank's shard of a tensor that has the parameter's global shape. Nothing is sent.
    pub fn shard(&self, whole: &Tensor) -> Result<Tensor> {
        let param = self.param;
        ensure!(
            whole.shape() == param.shape(),
            NAME,
            "the argument of `shard` is {whole:?}, and must have the shape of {param:?}"
        );
        let local = param.region().of(&whole.detach())?;
        // A copy, so that the whole can be freed.
        if local.numel() < whole.numel() { local.copied() } else { Ok(local) }
    }
}

impl<U: UpdateRule> Rule for U {
    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn moment_names(&self, param: &Param) -> Vec<String> {
        self.state_names(param)
    }

    fn apply(&self, steps: &[ParamStep], states: &mut ParamStates) -> Result<()> {
        for param_step in steps {
            check_names(&self.state_names(&param_step.param))?;
            let state = state_of(self, &param_step.param, states)?;
            no_grad(|| update_param(self, param_step, state))?;
        }
        Ok(())
    }
}

/// Changes the parameter and its state only if the rule succeeds and its results fit.
fn update_param(
    rule: &impl UpdateRule,
    param_step: &ParamStep,
    state: &mut ParamState,
) -> Result<()> {
    let param = &param_step.param;
    let Some(gradient) = param.local_grad()? else { return Ok(()) };
    let (mut moments, step) = (state.moments.clone(), state.steps + 1);
    let value = rule.update(&mut ParamUpdate {
        param,
        value: param.local_value()?,
        gradient,
        state: &mut moments,
        learning_rate: param_step.learning_rate as f32,
        weight_decay: param_step.weight_decay as f32,
        step,
    })?;
    // Replicas on unlike devices are overwritten in place, so no two results may share memory.
    let to_stored = |what: &str, result: Tensor| {
        check_is_shard(param, what, &result)?;
        if result.dtype() == DType::F32 {
            result.into_exclusive()
        } else {
            result.copied_as(DType::F32)
        }
    };
    let value = to_stored("the rule's new value", value)?;
    let moments = moments.into_iter().map(|tensor| to_stored("the rule's new state", tensor));
    *state = ParamState { steps: step, moments: moments.collect::<Result<_>>()? };
    param.set_local_value(value);
    Ok(())
}

fn check_is_shard(param: &Param, what: &str, tensor: &Tensor) -> Result<()> {
    let shape = param.local_shape();
    ensure!(
        tensor.shape() == &shape[..] && tensor.dtype().is_float(),
        NAME,
        "{what} is {tensor:?}, but this rank's shard of {param:?} is floats of shape {shape:?}"
    );
    ensure!(tensor.device() == param.device(), NAME, "{what} is not on the device of {param:?}");
    Ok(())
}

/// A state dict keys a parameter's tensors by these names, beside its `step`.
fn check_names(names: &[String]) -> Result<()> {
    for (index, name) in names.iter().enumerate() {
        ensure!(
            *name != "step" && !names[..index].contains(name),
            NAME,
            "the rule's state names {names:?} must be distinct, and none may be \"step\""
        );
    }
    Ok(())
}
