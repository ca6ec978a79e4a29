//! Which checkpoint a folder and `--step` name.

use std::path::{Path, PathBuf};

use clap::Args;

use crate::checkpoint::folder::Folder;
use crate::checkpoint::manifest::MANIFEST_FILE;
use crate::cli::console::note;
use crate::cli::train::METRICS_FILE;
use crate::text_file::{bad_file, is_listed};
use crate::train::{CheckpointDir, SavedRun};
use crate::{Error, Result};

#[derive(Clone, Copy)]
enum Step {
    Number(u64),
    Best,
}

#[derive(Args)]
pub(in crate::cli) struct Selection {
    /// A checkpoint, or a run's folder
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Which of a run's checkpoints: a step, or `best` for the lowest evaluation loss [default: the newest]
    #[arg(long, value_name = "N|best", value_parser = step)]
    step: Option<Step>,
}

fn step(word: &str) -> std::result::Result<Step, String> {
    match word.parse() {
        Ok(number) => Ok(Step::Number(number)),
        Err(_) if word == "best" => Ok(Step::Best),
        Err(_) => Err("give a step's number, or `best`".into()),
    }
}

impl Selection {
    pub(super) fn open(&self) -> Result<Folder> {
        let all = checkpoints_in(&self.folder)?;
        let newest = all.last().cloned().unwrap_or_default();
        let step = match self.step {
            None => return Folder::open(&newest),
            Some(Step::Number(step)) => step,
            Some(Step::Best) => self.best_step(&all)?,
        };
        let name = format!("step-{step}");
        if let Some(path) = all.iter().find(|path| path.ends_with(&name)) {
            return Folder::open(path);
        }
        let names = all.iter().filter_map(|path| path.file_name()?.to_str());
        let held = Vec::from_iter(names).join(", ");
        Err(bad_file("the folder", &self.folder, format!("it has no {name}; choose among {held}")))
    }

    fn best_step(&self, all: &[PathBuf]) -> Result<u64> {
        let problem =
            "it has no best checkpoint; a run keeps one if it evaluates, with --keep-best";
        let best = newest_saved_run(all)?.and_then(|run| run.best);
        best.map(|best| best.step).ok_or_else(|| bad_file("the folder", &self.folder, problem))
    }
}

/// What the newest of `all` checkpoints whose manifest is whole says of its run.
fn newest_saved_run(all: &[PathBuf]) -> Result<Option<SavedRun>> {
    for (earlier_count, path) in all.iter().enumerate().rev() {
        match SavedRun::from_manifest(path) {
            Err(error) if earlier_count > 0 && !matches!(error, Error::Io(_)) => {
                note(format!("warning: {error}; taking the best of the checkpoints before it"));
            }
            outcome => return outcome.map(Some),
        }
    }
    Ok(None)
}

/// `folder`, or the checkpoints of the run that it is, oldest first.
pub(super) fn checkpoints_in(folder: &Path) -> Result<Vec<PathBuf>> {
    for dir in [CheckpointDir::of_run(folder), CheckpointDir::at(folder)] {
        let steps = dir.steps_if_a_folder()?;
        if !steps.is_empty() && !is_listed(&folder.join(MANIFEST_FILE)) {
            return Ok(steps.into_iter().map(|step| dir.path(step)).collect());
        }
    }
    if is_listed(&folder.join(METRICS_FILE)) {
        let problem = "this run has no checkpoint; `--checkpoint-every` or `--keep-best` makes a run save them";
        return Err(bad_file("the folder", folder, problem));
    }
    Ok(vec![folder.into()])
}
