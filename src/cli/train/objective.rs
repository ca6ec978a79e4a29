//! The loss that the command line trains with.

use crate::Result;
use crate::data::Batch;
use crate::models::AnyModel;
use crate::nn::{Layer, Module};
use crate::train::{Classification, Loss, NextToken, Objective};

/// Next-token prediction for a language model, and classification for the image model.
pub(super) struct ModelObjective(pub AnyModel);

impl Objective<dyn Module> for ModelObjective {
    fn loss(&self, layer: &Layer, batch: &Batch) -> Result<Loss> {
        match self.0.language() {
            Some(language_model) => NextToken.loss(language_model, batch),
            None => Classification.loss(layer, batch),
        }
    }
}
