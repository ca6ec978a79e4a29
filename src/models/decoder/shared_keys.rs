//! Carries one layer's keys and values to the later layers that reuse them.
//!
//! A block has one input and one output. The keys and values leave through an outlet, and enter
//! through the context, where a recomputed block finds them again.

use std::cell::{Cell, RefCell};

use crate::nn::Context;
use crate::{Error, Result, Tensor};

/// Catches an attention's keys and values, with their gradients' edges.
#[derive(Default)]
pub(super) struct KeyValueOutlet {
    /// Closed while backward runs the layer again, so that nothing of that run is kept.
    is_open: Cell<bool>,
    caught: RefCell<Option<[Tensor; 2]>>,
}

impl KeyValueOutlet {
    pub fn offer(&self, key_value: &[Tensor; 2]) {
        if self.is_open.get() {
            self.caught.replace(Some(key_value.clone()));
        }
    }

    /// Runs `layer`, whose number is `index`, and adds its keys and values to `context`.
    pub fn share(
        &self,
        index: usize,
        context: &mut Context,
        layer: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Tensor> {
        self.is_open.set(true);
        let output = layer();
        self.is_open.set(false);
        let (caught, output) = (self.caught.take(), output?);
        let caught = caught.ok_or_else(|| Error::invalid("attention", "a layer made no keys"))?;
        for (name, tensor) in input_names(index).iter().zip(caught) {
            *context = std::mem::take(context).with_input(name, tensor);
        }
        Ok(output)
    }
}

/// The keys and values that the layer `source` has shared.
pub(super) fn shared_keys_and_values(source: usize) -> Result<[Tensor; 2]> {
    let (context, [keys, values]) = (Context::current(), input_names(source));
    Ok([context.input(&keys)?.clone(), context.input(&values)?.clone()])
}

fn input_names(layer: usize) -> [String; 2] {
    ["keys", "values"].map(|part| format!("decoder.{layer}.{part}"))
}
