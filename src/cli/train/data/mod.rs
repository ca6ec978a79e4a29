//! The samples that the flags name, for training and for evaluation.

mod any_dataset;
mod sources;

pub(super) use any_dataset::{AnyDataset, AnySample};
pub(super) use sources::download_bars;
use sources::{TextOpener, select};

use super::options::Options;
use super::source::ModelSource;
use crate::cli::flag_values::FLAG_NAMES;
use crate::data::{
    DataChange, DataFiles, DataSource, Dataset, Format, ImageDataset, Mixture, Purpose, Subset,
};
use crate::units::counted;
use crate::{Error, Result};

pub(super) struct RunData {
    pub training: Subset<AnyDataset>,
    pub evaluation: Option<Subset<AnyDataset>>,
    /// Whether the evaluation's samples come from those of the training data.
    is_held_out: bool,
    /// Whether the samples are those of the first release, which differ from today's.
    is_of_first_release: bool,
}

/// The training data is one data set, or with `--data-weights` one for each source.
struct Opened {
    training: Vec<AnyDataset>,
    evaluation: Option<AnyDataset>,
}

impl RunData {
    /// `seq_len` is `None` for the image classifier.
    pub fn open(options: &Options, source: &ModelSource, seq_len: Option<usize>) -> Result<Self> {
        check_weights(options)?;
        let opened = match seq_len {
            Some(seq_len) => open_texts(options, source, seq_len)?,
            None => open_images(options)?,
        };
        Self::new(opened, options)
    }

    /// The samples that the first release made of the same flags.
    pub fn open_as_first_release(
        options: &Options,
        source: &ModelSource,
        seq_len: usize,
    ) -> Result<Self> {
        let opener = TextOpener::new(options, source, seq_len, []);
        let training = vec![opener.open_as_first_release(&options.data, &options.eval_data)?];
        let evaluates = !options.eval_data.is_empty();
        let evaluation = evaluates.then(|| opener.open_as_first_release(&options.eval_data, &[]));
        let data = Self::new(Opened { training, evaluation: evaluation.transpose()? }, options)?;
        Ok(Self { is_of_first_release: true, ..data })
    }

    fn new(Opened { training, evaluation }: Opened, options: &Options) -> Result<Self> {
        if let Some(fraction) = options.eval_fraction {
            return Self::holding_out(training, fraction, &options.data_weights);
        }
        if evaluation.is_none() && options.eval_every.is_some() {
            return Err(Error::Input(
                "--eval-every has nothing to evaluate; add --eval-data or --eval-fraction".into(),
            ));
        }
        let training = training.into_iter().map(Subset::whole).collect();
        Ok(Self {
            training: mixed(training, &options.data_weights)?,
            evaluation: evaluation.map(Subset::whole),
            is_held_out: false,
            is_of_first_release: false,
        })
    }

    /// Whether `--data` holds records and not plain text. A Hub id is taken to, with no request.
    pub fn holds_records(options: &Options) -> bool {
        options.data.iter().any(|path| {
            let source = DataSource::parse(path, FLAG_NAMES);
            let selection = || source.select_local(purpose_of(options), &options.eval_data).ok();
            let files = || DataFiles::new(selection()?.paths().collect()).ok();
            source.hub_id().is_some()
                || files().is_some_and(|files| files.format == Format::Records)
        })
    }

    /// Each source is divided before it is repeated, so that no held-out sample is learnt.
    fn holding_out(sources: Vec<AnyDataset>, fraction: f64, weights: &[f64]) -> Result<Self> {
        let (mut training, mut held_out) = (Vec::new(), Vec::new());
        for source in sources {
            let count = source.len();
            let held = ((fraction * count as f64).round() as usize).max(1);
            if held >= count {
                return Err(Error::Input(format!(
                    "--eval-fraction {fraction} of {count} samples leaves none to train on; lower it, or use more data"
                )));
            }
            let split = Subset::hold_out(source, held)?;
            training.push(split.training);
            held_out.push(split.held_out);
        }
        let (training, evaluation) = (mixed(training, weights)?, Some(joined(held_out)?));
        Ok(Self { training, evaluation, is_held_out: true, is_of_first_release: false })
    }

    /// The data sets behind the training and the evaluation samples.
    pub fn datasets(&self) -> impl Iterator<Item = &AnyDataset> {
        [&self.training].into_iter().chain(&self.evaluation).map(Subset::dataset)
    }

    /// A label and a summary for each.
    pub fn summaries(&self) -> Vec<(&'static str, String)> {
        let training = self.training.dataset();
        let mut lines =
            Vec::from_iter(training.parts().iter().map(|part| ("data", part.summary())));
        if let AnyDataset::Mixed(mixture) = training {
            lines.push(("mix", describe_shares(mixture)));
        }
        match &self.evaluation {
            Some(held) if self.is_held_out => {
                lines.push(("eval", format!("{} of those, held out", held.len())));
            }
            Some(apart) => lines.push(("eval", apart.dataset().summary())),
            None => {}
        }
        lines
    }

    /// What is left out, split, cut or dropped.
    pub fn changes(&self) -> Vec<DataChange> {
        let mut changes = self.training.dataset().changes();
        if let Some(apart) = self.evaluation.as_ref().filter(|_| !self.is_held_out) {
            for mut change in apart.dataset().changes() {
                change.description.insert_str(0, "in the evaluation data, ");
                changes.push(change);
            }
        }
        if self.is_of_first_release {
            let description = "an earlier gradmesh began this run, so it goes on with the samples and \
                               targets that it had, which today's rules correct; for those, start a new run";
            changes.push(DataChange { description: description.into(), loses_data: true });
        }
        changes
    }
}

fn check_weights(options: &Options) -> Result<()> {
    let (weights, sources) = (options.data_weights.len(), options.data.len());
    if weights == 0 || weights == sources {
        return Ok(());
    }
    Err(Error::Input(format!(
        "--data-weights has {}, but --data has {}; give one weight for each",
        counted(weights, "weight"),
        counted(sources, "source")
    )))
}

/// How many entries of `--data` make one data set.
fn entries_per_dataset(options: &Options) -> usize {
    if options.data_weights.is_empty() { usize::MAX } else { 1 }
}

/// Which splits of `--data` are read.
fn purpose_of(options: &Options) -> Purpose {
    if !options.eval_data.is_empty() || options.eval_fraction.is_some() {
        Purpose::Training
    } else if options.only_evaluates {
        Purpose::Evaluation
    } else {
        Purpose::TrainingAndValidation
    }
}

fn open_texts(options: &Options, source: &ModelSource, seq_len: usize) -> Result<Opened> {
    let job = options.cluster.to_cluster().job()?;
    let purpose = purpose_of(options);
    let validates = purpose == Purpose::TrainingAndValidation;
    let mut for_training = select(&options.data, purpose, &options.eval_data, job.as_ref())?;
    let mut for_evaluation = select(&options.eval_data, Purpose::Evaluation, &[], job.as_ref())?;
    let validation = for_training.iter_mut().filter_map(|selection| selection.validation.take());
    for_evaluation.extend(validation.map(|selection| *selection));

    let mut opener =
        TextOpener::new(options, source, seq_len, for_training.iter().chain(&for_evaluation));
    let mut training = Vec::new();
    for selections in for_training.chunks(entries_per_dataset(options)) {
        training.push(opener.open(selections)?);
    }
    if training.is_empty() {
        training.push(opener.open_builtin()?);
    }
    let mut evaluation = Vec::new();
    for selections in for_evaluation.chunks(entries_per_dataset(options)) {
        let opened = opener.open(selections);
        evaluation
            .push(opened.map_err(|error| if validates { with_way_out(error) } else { error })?);
    }
    let evaluation = match evaluation.len() {
        0 | 1 => evaluation.pop(),
        _ => Some(AnyDataset::Mixed(Mixture::joined(
            evaluation.into_iter().map(Subset::whole).collect(),
        )?)),
    };
    Ok(Opened { training, evaluation })
}

/// For an error in a validation split, which no flag asked for.
fn with_way_out(error: Error) -> Error {
    match error.without_source() {
        Error::Input(problem) => Error::Input(format!(
            "{problem} (to train with no evaluation, add `:train` to the name in --data)"
        )),
        _ => error,
    }
}

fn open_images(options: &Options) -> Result<Opened> {
    if options.data.is_empty() {
        return Err(Error::Input("a classifier needs --data, a folder of IDX images".into()));
    }
    let any = |images| AnyDataset::Images(Box::new(images));
    let groups = options.data.chunks(entries_per_dataset(options));
    let training = groups.map(|paths| ImageDataset::open(paths).map(any)).collect::<Result<_>>()?;
    let eval_paths = if options.eval_data.is_empty() && options.eval_fraction.is_none() {
        &ImageDataset::folders_with_test_sets(&options.data)
    } else {
        &options.eval_data
    };
    let evaluation = (!eval_paths.is_empty()).then(|| ImageDataset::open_test(eval_paths).map(any));
    Ok(Opened { training, evaluation: evaluation.transpose()? })
}

/// With no `weights`, there is one source.
fn mixed(sources: Vec<Subset<AnyDataset>>, weights: &[f64]) -> Result<Subset<AnyDataset>> {
    if weights.is_empty() {
        return joined(sources);
    }
    let mixture = Mixture::new(sources.into_iter().zip(weights.iter().copied()))?;
    Ok(Subset::whole(AnyDataset::Mixed(mixture)))
}

fn joined(mut sources: Vec<Subset<AnyDataset>>) -> Result<Subset<AnyDataset>> {
    if sources.len() == 1 {
        return Ok(sources.remove(0));
    }
    Ok(Subset::whole(AnyDataset::Mixed(Mixture::joined(sources)?)))
}

fn describe_shares(mixture: &Mixture<Subset<AnyDataset>>) -> String {
    let describe = |(index, (source, count)): (usize, (&Subset<AnyDataset>, usize))| {
        let percent = 100.0 * count as f64 / mixture.len() as f64;
        let passes = count as f64 / source.len() as f64;
        format!("{percent:.1}% from source {}, seen {passes:.2} times", index + 1)
    };
    let shares = Vec::from_iter(mixture.sources().enumerate().map(describe)).join("; ");
    format!("an epoch of {}: {shares}", counted(mixture.len(), "sample"))
}
