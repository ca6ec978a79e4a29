//! The files of a data set that a run reads, and an account of the rest.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::chooser::Chooser;
use super::file_kind::refuse_other_formats;
use super::files::list_for_message;
use super::folder_contents::{FolderContents, LeftOut};
use super::{DATA_FOLDER, DataSource};
use crate::Result;
use crate::messages::harmless;
use crate::text_file::bad_file;
use crate::units::counted;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Training,
    /// Training, with the validation split to evaluate on.
    TrainingAndValidation,
    /// The validation split, else the test split, else everything.
    Evaluation,
}

/// The files that are read of one [`DataSource`].
#[derive(Clone, Default)]
pub(crate) struct Selection {
    /// What the files' paths are relative to, and what messages call that.
    pub(super) folder: PathBuf,
    pub(super) shown_folder: PathBuf,
    pub(super) files: Vec<PathBuf>,
    /// Which part of a folder is evaluated on.
    pub(super) remark: Option<String>,
    pub(super) left_out: Vec<LeftOut>,
    pub validation: Option<Box<Selection>>,
}

impl Selection {
    pub(super) fn of_file(path: &Path) -> Self {
        Self { files: vec![path.into()], ..Self::default() }
    }

    /// `files` are relative to the source's folder. If it `is_published`, its subsets are
    /// alternatives, and its test split is never the only thing to learn.
    pub(super) fn in_folder(
        source: &DataSource,
        files: Vec<PathBuf>,
        purpose: Purpose,
        is_published: bool,
    ) -> Result<Self> {
        let contents = FolderContents::sort_out(files);
        if contents.data.is_empty() {
            for file in contents.left_out.iter().flat_map(|group| &group.files) {
                refuse_other_formats(&source.place.join(file), source.names)?;
            }
            let problem = "it has no .jsonl, .json, .parquet, .csv, .tsv, .txt or .md file of \
                           data; name the files";
            return Err(bad_file(DATA_FOLDER, source.place, problem));
        }
        let chooser = Chooser::new(source.place, contents, is_published);
        let selection = chooser.choose(source.choice, purpose);
        selection.map_err(|problem| bad_file(DATA_FOLDER, source.place, harmless(&problem)))
    }

    /// The same files, where they have been downloaded to.
    pub fn stored_in(mut self, folder: &Path) -> Self {
        self.validation = self.validation.map(|validation| validation.stored_in(folder).into());
        Self { folder: folder.into(), ..self }
    }

    /// The files to read and to validate on, by their paths within the folder.
    pub fn used_files(&self) -> impl Iterator<Item = &Path> {
        let validation = self.validation.iter().flat_map(|validation| &validation.files);
        self.files.iter().chain(validation).map(PathBuf::as_path)
    }

    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        self.files.iter().map(|file| self.folder.join(file))
    }

    /// What messages call the files.
    pub(super) fn name(&self) -> String {
        let shown = |file| self.shown_folder.join(file).display().to_string();
        let files = list_for_message(self.files.iter().map(shown));
        self.remark.as_ref().map_or(files.clone(), |remark| format!("{files} ({remark})"))
    }

    /// A line for each group of files that is left out, and is not `accounted_for` yet.
    pub(super) fn report(&self, accounted_for: &mut HashSet<PathBuf>) -> Vec<String> {
        let mut lines = Vec::new();
        for LeftOut { files, reason } in &self.left_out {
            let is_news = |file: &&PathBuf| accounted_for.insert(self.folder.join(file));
            let files = Vec::from_iter(files.iter().filter(is_news).map(|file| file.display()));
            if !files.is_empty() {
                let (folder, count) = (self.shown_folder.display(), counted(files.len(), "file"));
                let files = list_for_message(files.iter());
                lines.push(format!("left out of {folder}: {count} {reason} ({files})"));
            }
        }
        lines
    }
}
