//! The loss that the command line trains with.

use super::options::{ObjectiveFlag, Options};
use super::settings::FlagValue;
use crate::data::Batch;
use crate::models::{AnyConfig, AnyModel, LanguageModel};
use crate::nn::{Layer, Module};
use crate::train::keys::UNSET;
use crate::train::{Classification, Dpo, Loss, NextToken, Objective, Trainer};
use crate::{Error, Result};

/// What `--objective` and `--dpo-beta` ask for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ObjectiveSettings {
    Sft,
    Dpo { beta: f64 },
}

impl ObjectiveSettings {
    pub fn new(options: &Options, config: &AnyConfig) -> Result<Self> {
        let problem = match (options.objective, options.dpo_beta) {
            (ObjectiveFlag::Sft, None) => return Ok(Self::Sft),
            (ObjectiveFlag::Sft, Some(_)) => {
                "--dpo-beta needs --objective dpo; add it, or drop the flag"
            }
            _ if config.vocabulary().is_none() => "--objective dpo is for language models; drop it",
            _ if options.dropout > Some(0.0) => "--objective dpo turns dropout off; drop --dropout",
            _ if options.lora_dropout > Some(0.0) => {
                "--objective dpo turns dropout off; drop --lora-dropout"
            }
            (ObjectiveFlag::Dpo, beta) => {
                return Ok(Self::Dpo { beta: beta.unwrap_or(Dpo::DEFAULT_BETA) });
            }
        };
        Err(Error::Input(problem.into()))
    }

    pub fn is_dpo(self) -> bool {
        self != Self::Sft
    }

    /// The flag that a resume must keep.
    pub fn fixed_flag(self) -> FlagValue {
        ("--objective", if self.is_dpo() { "dpo" } else { "sft" }.into())
    }

    /// The flag that a resume may change.
    pub fn adjustable_flag(self) -> FlagValue {
        match self {
            Self::Sft => ("--dpo-beta", UNSET.into()),
            Self::Dpo { beta } => ("--dpo-beta", beta.to_string()),
        }
    }

    /// What decides an evaluation's loss, besides the model and the data.
    pub fn loss_settings(self) -> String {
        match self {
            Self::Sft => String::new(),
            Self::Dpo { beta } => format!("DPO with beta {beta}"),
        }
    }

    /// Gives `model`, which `config` has just built, a reference if the objective needs one.
    pub fn prepare(self, model: AnyModel, config: &AnyConfig) -> Result<AnyModel> {
        if self.is_dpo() && !model.has_adapters() {
            model.with_reference(config)
        } else {
            Ok(model)
        }
    }

    /// Sets the objective of a `trainer` of `model`, which [`prepare`](Self::prepare) gave.
    pub fn set_on<'a>(self, trainer: Trainer<'a>, model: &AnyModel) -> Trainer<'a> {
        let (Self::Dpo { beta }, Some(language_model)) = (self, model.language()) else {
            return trainer.objective(ModelObjective(model.clone()));
        };
        let mut dpo = Dpo::new().beta(beta);
        if let Some(reference) = model.reference() {
            dpo = dpo.reference(reference.clone());
        }
        trainer.objective(PreferenceObjective { dpo, model: language_model.clone() })
    }
}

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

/// [`Dpo`], for a trainer that does not know its model to be a language model.
struct PreferenceObjective {
    dpo: Dpo,
    model: Layer<dyn LanguageModel>,
}

impl Objective<dyn Module> for PreferenceObjective {
    fn loss(&self, _: &Layer, batch: &Batch) -> Result<Loss> {
        self.dpo.loss(&self.model, batch)
    }

    fn reference_model(&self) -> Option<Layer> {
        Objective::<dyn LanguageModel>::reference_model(&self.dpo)
    }
}
