//! The samples that the flags name, for training and for evaluation.

use std::path::PathBuf;

use super::options::Options;
use super::source::ModelSource;
use crate::cli::console::byte_bar;
use crate::cli::flag_values::FLAG_NAMES;
use crate::data::{
    Batch, BatchInfo, DataChange, DataFiles, Dataset, Image, ImageDataset, Subset, TextDataset,
    TextOptions, Tokens, collate_images, collate_tokens,
};
use crate::{Device, Error, Result};

/// Tokenising less is done before anyone could read about it.
const LEAST_BYTES_SHOWN: u64 = 4 << 20;

pub(super) struct RunData {
    pub training: Subset<AnyDataset>,
    pub evaluation: Option<Subset<AnyDataset>>,
}

impl RunData {
    /// `seq_len` is `None` for the image classifier.
    pub fn open(options: &Options, source: &ModelSource, seq_len: Option<usize>) -> Result<Self> {
        let training = match seq_len {
            Some(seq_len) => open_text(&options.data, &options.eval_data, source, seq_len)?,
            None if options.data.is_empty() => {
                return Err(Error::Input(
                    "a classifier needs --data, a folder of IDX images".into(),
                ));
            }
            None => AnyDataset::Images(Box::new(ImageDataset::open(&options.data)?)),
        };
        if let Some(fraction) = options.eval_fraction {
            return Self::holding_out(training, fraction);
        }
        let eval_paths = match seq_len {
            None if options.eval_data.is_empty() => {
                &ImageDataset::folders_with_test_sets(&options.data)
            }
            _ => &options.eval_data,
        };
        let evaluation = match seq_len {
            _ if eval_paths.is_empty() => None,
            Some(seq_len) => Some(open_text(eval_paths, &[], source, seq_len)?),
            None => Some(AnyDataset::Images(Box::new(ImageDataset::open_test(eval_paths)?))),
        };
        if evaluation.is_none() && options.eval_every.is_some() {
            return Err(Error::Input(
                "--eval-every has nothing to evaluate; add --eval-data or --eval-fraction".into(),
            ));
        }
        Ok(Self { training: Subset::whole(training), evaluation: evaluation.map(Subset::whole) })
    }

    fn holding_out(all: AnyDataset, fraction: f64) -> Result<Self> {
        let count = all.len();
        let held = ((fraction * count as f64).round() as usize).max(1);
        if held >= count {
            return Err(Error::Input(format!(
                "--eval-fraction {fraction} of {count} samples leaves none to train on; lower it, or use more data"
            )));
        }
        let split = Subset::hold_out(all, held)?;
        Ok(Self { training: split.training, evaluation: Some(split.held_out) })
    }

    /// The data sets behind the training and the evaluation samples.
    pub fn datasets(&self) -> impl Iterator<Item = &AnyDataset> {
        [&self.training].into_iter().chain(&self.evaluation).map(Subset::dataset)
    }

    /// A label and a summary for each.
    pub fn summaries(&self) -> Vec<(&'static str, String)> {
        let mut lines = vec![("data", self.training.dataset().summary())];
        match &self.evaluation {
            Some(held) if held.is_held_out() => {
                lines.push(("eval", format!("{} of those, held out", held.len())));
            }
            Some(apart) => lines.push(("eval", apart.dataset().summary())),
            None => {}
        }
        lines
    }

    /// What is split, cut or dropped.
    pub fn changes(&self) -> Vec<DataChange> {
        let mut changes = self.training.dataset().changes();
        if let Some(apart) = self.evaluation.as_ref().filter(|subset| !subset.is_held_out()) {
            for mut change in apart.dataset().changes() {
                change.description.insert_str(0, "in --eval-data, ");
                changes.push(change);
            }
        }
        changes
    }
}

/// With no `paths`, the built-in text.
fn open_text(
    paths: &[PathBuf],
    excluded: &[PathBuf],
    source: &ModelSource,
    seq_len: usize,
) -> Result<AnyDataset> {
    let mut bar = None;
    let mut options =
        TextOptions::new(seq_len).setting_names(FLAG_NAMES).on_progress(move |progress| {
            if progress.total >= LEAST_BYTES_SHOWN {
                let new_bar = || byte_bar("tokenising", progress.name, progress.total);
                bar.get_or_insert_with(new_bar).set_position(progress.done);
            }
        });
    if let Some(vocabulary) = source.config.vocabulary() {
        options = options.vocabulary(&vocabulary);
    }
    let tokenizer = &source.tokenizer;
    let text = if paths.is_empty() {
        options.open_builtin(tokenizer)
    } else {
        options.open_files(DataFiles::find(paths, excluded, FLAG_NAMES)?, tokenizer)
    };
    Ok(AnyDataset::Text(Box::new(text?)))
}

/// A data set of either kind that the command line reads.
pub(super) enum AnyDataset {
    Text(Box<TextDataset>),
    Images(Box<ImageDataset>),
    /// One sample of zeros, for a plan: a text of this length, or with none an image.
    Blank {
        seq_len: Option<usize>,
    },
}

pub(super) enum AnySample {
    Text(Tokens),
    Image(Image),
}

impl AnyDataset {
    /// The length of the longest text. `None` for images.
    pub fn max_len(&self) -> Option<usize> {
        match self {
            Self::Text(text) => Some(text.max_len()),
            Self::Images(_) => None,
            Self::Blank { seq_len } => *seq_len,
        }
    }

    /// Whether all samples have one size.
    pub fn is_uniform(&self) -> bool {
        !matches!(self, Self::Text(text) if !text.is_uniform())
    }

    fn summary(&self) -> String {
        match self {
            Self::Text(text) => text.summary(),
            Self::Images(images) => images.summary(),
            Self::Blank { .. } => String::new(),
        }
    }

    fn changes(&self) -> Vec<DataChange> {
        if let Self::Text(text) = self { text.changes() } else { Vec::new() }
    }
}

impl Dataset for AnyDataset {
    type Sample = AnySample;

    fn len(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Images(images) => images.len(),
            Self::Blank { .. } => 1,
        }
    }

    fn sample(&self, index: usize) -> Result<AnySample> {
        match self {
            Self::Text(text) => text.sample(index).map(AnySample::Text),
            Self::Images(images) => images.sample(index).map(AnySample::Image),
            Self::Blank { seq_len: Some(len) } => Ok(AnySample::Text(Tokens::blank(*len))),
            Self::Blank { seq_len: None } => Ok(AnySample::Image(Image::blank())),
        }
    }

    fn collate(
        &self,
        device: &Device,
        samples: Vec<AnySample>,
        whole: &BatchInfo,
    ) -> Result<Batch> {
        let (mut texts, mut images) = (Vec::new(), Vec::new());
        for sample in samples {
            match sample {
                AnySample::Text(tokens) => texts.push(tokens),
                AnySample::Image(image) => images.push(image),
            }
        }
        match whole.max_len {
            Some(max_len) => collate_tokens(device, &texts, max_len),
            None => collate_images(device, &images),
        }
    }

    fn batch_info(&self, indices: &mut dyn ExactSizeIterator<Item = usize>) -> Result<BatchInfo> {
        match self {
            Self::Text(text) => text.batch_info(indices),
            Self::Blank { seq_len: Some(len) } => {
                Ok(BatchInfo::new(len * indices.len()).with_max_len(*len))
            }
            Self::Images(_) | Self::Blank { seq_len: None } => Ok(BatchInfo::new(indices.len())),
        }
    }

    fn fingerprint(&self) -> String {
        match self {
            Self::Text(text) => text.fingerprint(),
            Self::Images(images) => images.fingerprint(),
            Self::Blank { .. } => String::new(),
        }
    }
}
