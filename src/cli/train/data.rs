//! The samples that the flags name, for training and for evaluation.

use std::path::PathBuf;

use super::Options;
use super::source::Source;
use crate::data::{Corpus, DataFiles, Dataset, Images, Role, Samples, Subset};
use crate::{Error, Result};

pub(super) struct Data {
    pub training: Subset,
    pub evaluation: Option<Subset>,
}

impl Data {
    pub fn open(options: &Options, source: &Source, seq_len: usize) -> Result<Self> {
        let encoder = source.encoder()?;
        let open = |paths: &[PathBuf], apart: &[PathBuf], role: Role| match (&encoder, paths) {
            (None, []) => {
                Err(Error::Input("a classifier needs --data, a folder of IDX images".into()))
            }
            (None, _) => Images::open(paths, role).map(Dataset::Images),
            (Some(encoder), []) => {
                Samples::new(Corpus::built_in(encoder)?, seq_len).map(Dataset::Text)
            }
            (Some(encoder), _) => {
                Samples::new(Corpus::open(&DataFiles::find(paths, apart)?, encoder)?, seq_len)
                    .map(Dataset::Text)
            }
        };
        let training = open(&options.data, &options.eval_data, Role::Training)?;
        if let Some(fraction) = options.eval_fraction {
            return Self::holding_out(training, fraction);
        }
        let others = match (&encoder, &options.eval_data[..]) {
            (None, []) => &Images::with_test_sets(&options.data),
            (_, given) => given,
        };
        let evaluation = (!others.is_empty()).then(|| open(others, &[], Role::Test)).transpose()?;
        if evaluation.is_none() && options.eval_every.is_some() {
            return Err(Error::Input(
                "--eval-every has nothing to evaluate; add --eval-data or --eval-fraction".into(),
            ));
        }
        Ok(Self { training: Subset::whole(training), evaluation: evaluation.map(Subset::whole) })
    }

    fn holding_out(all: Dataset, fraction: f64) -> Result<Self> {
        let (count, held) = (all.len(), ((fraction * all.len() as f64).round() as usize).max(1));
        if held >= count {
            return Err(Error::Input(format!(
                "--eval-fraction {fraction} of {count} samples leaves none to train on; lower it, or use more data"
            )));
        }
        let [training, held] = Subset::holding_out(all, held);
        Ok(Self { training, evaluation: Some(held) })
    }
}
