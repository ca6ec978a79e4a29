//! The few rows of an embedding or an output layer that train while the rest are frozen.

use std::cell::OnceCell;
use std::rc::Rc;

use super::{Context, Param, Part, Parts};
use crate::Result;
use crate::tensor::ReplacedRows;

/// Takes the place of some rows of its layer's weight.
#[derive(Clone)]
pub(crate) struct TokenRows {
    pub ids: Rc<[u32]>,
    /// `[ids, width]`
    pub values: Param,
    /// How many times the adapters' learning rate they are to train at.
    pub rate_factor: f64,
}

impl TokenRows {
    /// PEFT's name for `values` within their layer. Despite it, they are whole rows.
    pub const NAME: &str = "token_adapter.trainable_tokens_delta";
}

/// A layer's place for [`TokenRows`].
#[derive(Default)]
pub(crate) struct TokenAdapter(OnceCell<TokenRows>);

impl TokenAdapter {
    /// Sets the rows, unless the layer has some already.
    pub fn set(&self, rows: TokenRows) {
        self.0.get_or_init(|| rows);
    }

    pub fn rows(&self) -> Option<&TokenRows> {
        self.0.get()
    }

    /// The rows to compute with, unless there are none or adapters are off.
    pub fn read(&self) -> Result<Option<ReplacedRows>> {
        let Some(rows) = self.rows().filter(|_| Context::uses_adapters()) else { return Ok(None) };
        Ok(Some(ReplacedRows { ids: Rc::clone(&rows.ids), values: rows.values.value()? }))
    }
}

impl Part for TokenAdapter {
    fn add_to(&self, parts: &mut Parts, name: &str) {
        if let Some(rows) = self.rows() {
            parts.add(name, &rows.values);
        }
    }
}
