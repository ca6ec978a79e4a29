//! A model's parameters and buffers as a state dict, and back.

use std::collections::BTreeMap;

use super::State;
use crate::nn::{Buffer, Layer, Module, Param};
use crate::parallel::DTensor;
use crate::{Error, Result, Tensor};

/// Each parameter and buffer by its name. A parameter is sharded as it is stored, and
/// [`State::full`] gathers them.
///
/// The result shares the model's memory, and later steps do not change it.
pub fn model_state<M: Module + ?Sized>(model: &Layer<M>) -> Result<State> {
    state_of(&model.named_parameters(), &model.named_buffers())
}

/// Gives each parameter and buffer its value in `state`, which is full, sharded or on disk, and has
/// exactly those names. Every rank calls it. After an error, nothing has changed.
pub fn load_model_state<M: Module + ?Sized>(model: &Layer<M>, state: &State) -> Result<()> {
    load_into(&model.named_parameters(), &model.named_buffers(), state)
}

/// [`model_state`] without the frozen parameters: all that training can change.
pub(crate) fn trained_state(model: &Layer) -> Result<State> {
    state_of(&trainable_parameters(model), &model.named_buffers())
}

/// [`load_model_state`] for a [`trained_state`].
pub(crate) fn load_trained_state(model: &Layer, state: &State) -> Result<()> {
    load_into(&trainable_parameters(model), &model.named_buffers(), state)
}

fn trainable_parameters(model: &Layer) -> Vec<(String, Param)> {
    model.named_parameters().into_iter().filter(|(_, param)| param.is_trainable()).collect()
}

fn state_of(params: &[(String, Param)], buffers: &[(String, Buffer)]) -> Result<State> {
    let mut entries = BTreeMap::new();
    for (name, param) in params {
        entries.insert(name.clone(), DTensor::from_param(param)?.into());
    }
    for (name, buffer) in buffers {
        entries.insert(name.clone(), buffer.stored().into());
    }
    Ok(State::Map(entries))
}

fn load_into(
    params: &[(String, Param)],
    buffers: &[(String, Buffer)],
    state: &State,
) -> Result<()> {
    let mut unused: BTreeMap<_, _> = state.as_map()?.iter().collect();
    let mut take =
        |name: &String| unused.remove(name).ok_or_else(|| mismatch(format!("it lacks `{name}`")));
    let (mut param_values, mut buffer_values) = (Vec::new(), Vec::new());
    for (name, param) in params {
        param_values.push(local_box(name, param, take(name)?)?);
    }
    for (name, buffer) in buffers {
        buffer_values.push(whole_like(name, &buffer.stored(), take(name)?)?);
    }
    if let Some(name) = unused.keys().next() {
        return Err(mismatch(format!("the model has no `{name}`")));
    }
    for ((_, param), value) in params.iter().zip(param_values) {
        param.set_local_value(value);
    }
    for ((_, buffer), value) in buffers.iter().zip(buffer_values) {
        buffer.replace(value);
    }
    Ok(())
}

/// This rank's box of `value`, which is shaped like `param` and laid out in any way.
pub(super) fn local_box(name: &str, param: &Param, value: &State) -> Result<Tensor> {
    check_shape(name, value, param.shape())?;
    match value {
        State::Stored(stored) => stored.box_stored_by(param),
        _ => value.as_tensor()?.box_stored_by(param),
    }
}

/// The whole of `value`, with the shape, dtype and device of `like`.
fn whole_like(name: &str, like: &Tensor, value: &State) -> Result<Tensor> {
    check_shape(name, value, like.shape())?;
    if let State::Stored(stored) = value {
        return Ok(stored.read_like(&DTensor::replicated(like))?.to_local());
    }
    let whole = value.as_tensor()?.full()?;
    if whole.dtype().is_float() != like.dtype().is_float() {
        return Err(mismatch(format!("`{name}` is {}, not {}", whole.dtype(), like.dtype())));
    }
    if whole.device() != like.device() {
        return Err(Error::invalid("state", format!("`{name}` is not on the model's device")));
    }
    whole.copied_as(like.dtype())
}

fn check_shape(name: &str, value: &State, expected: &[usize]) -> Result<()> {
    let shape = match value {
        State::Stored(stored) => stored.shape(),
        _ => value.as_tensor()?.shape(),
    };
    if shape != expected {
        return Err(mismatch(format!("`{name}` has shape {shape:?}, not {expected:?}")));
    }
    Ok(())
}

pub(super) fn mismatch(problem: String) -> Error {
    Error::Input(format!(
        "the state does not fit: {problem}; load it into the model and optimizer that it came from"
    ))
}

#[cfg(test)]
mod tests {
    use super::{load_trained_state, trained_state};
    use crate::accel::Cpu;
    use crate::nn::BatchNorm;
    use crate::{Device, Result, Tensor};

    #[test]
    fn a_trained_state_has_the_buffers_and_no_frozen_parameter() -> Result<()> {
        let device = Device::new(Cpu::with_threads(1)?);
        let norm = BatchNorm::new(&device, 1)?;
        norm.weight.set_trainable(false);
        let state = trained_state(&norm.erased())?;
        let names = Vec::from_iter(state.as_map()?.keys().map(String::as_str));
        assert_eq!(names, ["bias", "num_batches_tracked", "running_mean", "running_var"]);

        let seven = Tensor::full(&device, 7.0, &[1])?;
        norm.weight.assign(&seven)?;
        norm.bias.assign(&seven)?;
        norm.running_mean.assign(&seven)?;
        load_trained_state(&norm.erased(), &state)?;
        assert_eq!(norm.weight.full_value()?.item()?, 7.0);
        assert_eq!(norm.bias.full_value()?.item()?, 0.0);
        assert_eq!(norm.running_mean.value()?.item()?, 0.0);
        Ok(())
    }
}
