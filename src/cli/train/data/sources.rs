//! From the names in `--data` and `--eval-data` to files on disk, and from those to tokens.

use std::collections::HashSet;
use std::path::PathBuf;

use gradmesh_comms::Job;
use indicatif::ProgressBar;

use super::AnyDataset;
use crate::cli::console::byte_bar;
use crate::cli::flag_values::FLAG_NAMES;
use crate::cli::train::options::{ObjectiveFlag, Options};
use crate::cli::train::source::ModelSource;
use crate::data::{DataFiles, DataSource, Purpose, Selection, TextOptions, first_release_paths};
use crate::hub::{DatasetRequest, DownloadProgress};
use crate::{Error, Result};

/// Tokenising less is done before anyone could read about it.
const LEAST_BYTES_SHOWN: u64 = 4 << 20;

/// The files to read of each of `given`, downloaded if need be. A folder's files within `excluded`
/// are passed over.
///
/// In a `job`, a machine's first rank must go first. The others then make no request.
pub(super) fn select(
    given: &[PathBuf],
    purpose: Purpose,
    excluded: &[PathBuf],
    job: Option<&Job>,
) -> Result<Vec<Selection>> {
    let select_one = |given: &PathBuf| {
        let source = DataSource::parse(given, FLAG_NAMES);
        let Some(id) = source.hub_id() else { return source.select_local(purpose, excluded) };
        let wanted = |listed: &[String]| {
            Ok(source.select_listed(purpose, listed)?.used_files().map(PathBuf::from).collect())
        };
        let trusts_the_cache = job.is_some_and(|job| job.local_rank > 0);
        let request = DatasetRequest { id, wanted: &wanted, trusts_the_cache };
        let snapshot = request.download(download_bars(job.is_none_or(|job| job.rank == 0)))?;
        Ok(source.select_listed(purpose, &snapshot.listed)?.stored_in(&snapshot.folder))
    };
    given.iter().map(select_one).collect()
}

/// Draws a bar for each file that is downloaded.
pub(crate) fn download_bars(are_shown: bool) -> impl FnMut(DownloadProgress) {
    let (mut shown_file, mut bar) = (String::new(), ProgressBar::hidden());
    move |progress| {
        if are_shown && shown_file != progress.file {
            shown_file = progress.file.to_owned();
            bar = byte_bar("downloading", &shown_file.escape_debug().to_string(), progress.total);
        }
        bar.set_position(progress.done);
    }
}

/// Opens the text data sets of one run.
pub(super) struct TextOpener<'a> {
    flags: &'a Options,
    source: &'a ModelSource,
    seq_len: usize,
    /// The files that the run reads, and those that are already reported as left out.
    accounted_for: HashSet<PathBuf>,
}

impl<'a> TextOpener<'a> {
    /// `used` is all that the run reads.
    pub fn new<'s>(
        flags: &'a Options,
        source: &'a ModelSource,
        seq_len: usize,
        used: impl IntoIterator<Item = &'s Selection>,
    ) -> Self {
        let accounted_for = used.into_iter().flat_map(Selection::paths).collect();
        Self { flags, source, seq_len, accounted_for }
    }

    pub fn open(&mut self, selections: &[Selection]) -> Result<AnyDataset> {
        let files = DataFiles::of_selections(selections, &mut self.accounted_for)?;
        let (options, tokenizer) = (self.options(), &self.source.tokenizer);
        Ok(match self.flags.objective {
            ObjectiveFlag::Sft => AnyDataset::Text(Box::new(options.open_files(files, tokenizer)?)),
            ObjectiveFlag::Dpo => {
                AnyDataset::Pairs(Box::new(options.open_preference_files(files, tokenizer)?))
            }
        })
    }

    /// The samples that the first release made of `given`.
    pub fn open_as_first_release(
        &self,
        given: &[PathBuf],
        excluded: &[PathBuf],
    ) -> Result<AnyDataset> {
        let files = DataFiles::new(first_release_paths(given, excluded)?)?;
        let mut options = self.options();
        if let Some(vocabulary) = self.source.first_release_vocabulary() {
            options = options.vocabulary(&vocabulary);
        }
        Ok(AnyDataset::Text(Box::new(
            options.open_as_first_release(files, &self.source.tokenizer)?,
        )))
    }

    pub fn open_builtin(&self) -> Result<AnyDataset> {
        if self.flags.objective == ObjectiveFlag::Dpo || !self.flags.columns.is_empty() {
            let problem = "--objective dpo and --columns are for records; name some with --data";
            return Err(Error::Input(problem.into()));
        }
        Ok(AnyDataset::Text(Box::new(self.options().open_builtin(&self.source.tokenizer)?)))
    }

    fn options(&self) -> TextOptions<'static> {
        let mut bar = None;
        let options = TextOptions::new(self.seq_len)
            .setting_names(FLAG_NAMES)
            .columns(&self.flags.columns)
            .on_progress(move |progress| {
                if progress.total >= LEAST_BYTES_SHOWN {
                    let new_bar = || byte_bar("tokenising", progress.name, progress.total);
                    bar.get_or_insert_with(new_bar).set_position(progress.done);
                }
            });
        match self.source.config.vocabulary() {
            Some(vocabulary) => options.vocabulary(&vocabulary),
            None => options,
        }
    }
}
