//! Optimizers and random numbers as state dicts, and back.

use std::collections::{BTreeMap, HashMap};

use super::model::{local_box, mismatch};
use super::{Ranks, State};
use crate::accel::DropoutState;
use crate::nn::{Layer, Module, Param};
use crate::optim::{Optimizer, ParamState, Rule};
use crate::parallel::DTensor;
use crate::{Error, Result};

const RANDOM_KEYS: [&str; 3] = ["seed", "masks", "first_sample"];

/// The names in `model` of each of the optimizer's groups of parameters.
fn named_groups<M: Module + ?Sized, R: Rule>(
    model: &Layer<M>,
    optimizer: &Optimizer<R>,
) -> Result<Vec<Vec<(String, Param)>>> {
    let names: HashMap<_, _> =
        model.named_parameters().into_iter().map(|(name, param)| (param.id(), name)).collect();
    let named = |param: &Param| match names.get(&param.id()) {
        Some(name) => Ok((name.clone(), param.clone())),
        None => Err(Error::invalid("optimizer", format!("its {param:?} is not in the model"))),
    };
    optimizer.groups().map(|(params, _)| params.iter().map(named).collect()).collect()
}

/// The optimizer's state, with PyTorch's keys and the parameters' names in `model`.
///
/// `state` has, for each parameter that has been updated, its `step` and its running averages
/// (`exp_avg` and `exp_avg_sq`, `momentum_buffer`, or a custom rule's state), laid out like the
/// parameter. `param_groups` lists each group's `params`, `lr` and `weight_decay`. `rate_factor` is
/// the schedule's.
///
/// Every rank calls it.
pub fn optimizer_state<M: Module + ?Sized, R: Rule>(
    model: &Layer<M>,
    optimizer: &Optimizer<R>,
) -> Result<State> {
    optimizer.sync_states()?;
    let (mut states, mut groups) = (BTreeMap::new(), Vec::new());
    for (params, (_, [rate, decay])) in
        named_groups(model, optimizer)?.into_iter().zip(optimizer.groups())
    {
        let names = params.iter().map(|(name, _)| name.as_str().into()).collect();
        groups.push(State::map([
            ("params", State::List(names)),
            ("lr", rate.into()),
            ("weight_decay", decay.into()),
        ]));
        for (name, param) in params {
            let Some(ParamState { steps, moments }) = optimizer.param_state(&param) else {
                continue;
            };
            let moments =
                moments.iter().map(|moment| DTensor::laid_out_like(&param, moment.clone()).into());
            let names = optimizer.moment_names(&param);
            let entries = names.iter().map(String::as_str).zip(moments);
            states
                .insert(name, State::map(entries.chain([("step", State::Integer(*steps as i64))])));
        }
    }
    Ok(State::map([
        ("state", State::Map(states)),
        ("param_groups", State::List(groups)),
        ("rate_factor", optimizer.rate_factor().into()),
    ]))
}

/// Gives an optimizer with the same groups, stepped or not, a `state` that is full, sharded or on
/// disk. Every rank calls it. After an error, nothing has changed.
pub fn load_optimizer_state<M: Module + ?Sized, R: Rule>(
    model: &Layer<M>,
    optimizer: &mut Optimizer<R>,
    state: &State,
) -> Result<()> {
    let (optimizer_groups, groups) =
        (named_groups(model, optimizer)?, state.get("param_groups")?.as_list()?);
    if optimizer_groups.len() != groups.len() {
        return Err(mismatch(format!(
            "it has {} parameter groups, not {}",
            groups.len(),
            optimizer_groups.len()
        )));
    }
    let (mut settings, mut states) = (Vec::new(), Vec::new());
    for (index, (params, group)) in optimizer_groups.iter().zip(groups).enumerate() {
        let names = group.get("params")?.as_list()?.iter().map(State::as_text);
        if !names.collect::<Result<Vec<_>>>()?.into_iter().eq(params.iter().map(|(name, _)| name)) {
            return Err(mismatch(format!("its group {index} has other parameters")));
        }
        settings.push([*group.get("lr")?.as_float()?, *group.get("weight_decay")?.as_float()?]);
        for (name, param) in params {
            if let Some(saved) = state.get("state")?.as_map()?.get(name) {
                states.push((
                    param.clone(),
                    param_state(name, param, saved, &optimizer.moment_names(param))?,
                ));
            }
        }
    }
    if let Ok(factor) = state.get("rate_factor") {
        optimizer.set_rate_factor(*factor.as_float()?);
    }
    optimizer.restore(&settings, states);
    Ok(())
}

fn param_state(
    name: &str,
    param: &Param,
    saved: &State,
    moment_names: &[String],
) -> Result<ParamState> {
    let entries = saved.as_map()?;
    if entries.len() != moment_names.len() + 1
        || !moment_names.iter().all(|key| entries.contains_key(key))
    {
        let found: Vec<_> = entries.keys().collect();
        return Err(mismatch(format!(
            "`{name}` has {found:?}, but the optimizer keeps {moment_names:?}"
        )));
    }
    let steps = u64::try_from(*saved.get("step")?.as_integer()?);
    let moments = moment_names.iter().map(|key| local_box(name, param, saved.get(key)?));
    Ok(ParamState {
        steps: steps.map_err(|_| mismatch(format!("the step of `{name}` is negative")))?,
        moments: moments.collect::<Result<_>>()?,
    })
}

/// What decides each rank's next masks of dropout. All `ranks` call it. A program that calls
/// [`Device::start_batch`](crate::Device::start_batch) before each pass needs only its seed.
pub fn random_state(ranks: impl Into<Ranks>) -> Result<State> {
    let ranks = ranks.into();
    let DropoutState { seed, masks_drawn, first_sample, .. } = ranks.device.dropout_state();
    let all = ranks.gather([seed, masks_drawn, first_sample as u64])?;
    let named = |numbers: [u64; 3]| {
        State::map(RANDOM_KEYS.into_iter().zip(numbers.map(|n| n.cast_signed().into())))
    };
    Ok(State::List(all.into_iter().map(named).collect()))
}

/// Makes dropout go on from a [`random_state`]. If there are more ranks now, they take the saved
/// ranks' states in turn.
pub fn load_random_state(ranks: impl Into<Ranks>, state: &State) -> Result<()> {
    let (ranks, all) = (ranks.into(), state.as_list()?);
    let local_state = all.get(ranks.rank() % all.len().max(1));
    let local_state =
        local_state.ok_or_else(|| Error::invalid("state", "it has no rank's random state"))?;
    let [seed, masks, first] =
        RANDOM_KEYS.map(|key| local_state.get(key)?.as_integer().map(|n| n.cast_unsigned()));
    let (seed, masks_drawn, first_sample) = (seed?, masks?, first? as usize);
    ranks.device.replace_dropout_state(DropoutState {
        seed,
        masks_drawn,
        first_sample,
        batch: None,
    });
    Ok(())
}
