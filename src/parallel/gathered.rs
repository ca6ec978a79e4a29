//! A scope in which a model's parameters are whole.

use std::collections::BTreeMap;

use crate::error::ensure;
use crate::nn::{Layer, Module};
use crate::{Result, Tensor};

/// Gathers every parameter of `model`, and runs `body` on them by name. Afterwards they are sharded
/// again, and any that `body` replaced has its new value.
///
/// Every rank calls it, and makes the same changes. Each holds the whole model meanwhile.
pub fn with_full_parameters<M: Module + ?Sized, T>(
    model: &Layer<M>,
    body: impl FnOnce(&mut BTreeMap<String, Tensor>) -> Result<T>,
) -> Result<T> {
    const NAME: &str = "with_full_parameters";
    let params = model.named_parameters();
    let wholes = params.iter().map(|(name, param)| Ok((name.clone(), param.full_value()?)));
    let before: BTreeMap<String, Tensor> = wholes.collect::<Result<_>>()?;
    let mut after = before.clone();
    let result = body(&mut after)?;
    for (name, whole) in &after {
        let fits = before.get(name).is_some_and(|old| old.shape() == whole.shape());
        ensure!(fits, NAME, "the model has no parameter `{name}` shaped like {whole:?}");
    }
    for (name, param) in &params {
        if let Some(whole) = after.get(name).filter(|whole| !whole.is(&before[name])) {
            param.assign(whole)?;
        }
    }
    Ok(result)
}
