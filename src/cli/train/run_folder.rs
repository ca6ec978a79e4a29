//! The folder that a run writes, on each of its disks.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::auto::LayoutRecord;
use super::backlog::Backlog;
use super::files::{ADAPTER, FLAGS_FILE, LAYOUT_FILE, METRICS_FILE, MODEL, REPLACED, REPORT_FILE};
use super::finished::FINISHED_FILE;
use super::folder_contents::{check_holds_no_foreign_files, has_metrics, holds_a_run};
use super::folder_path::chosen_path;
pub(super) use super::folder_path::{last_default_path, resumed_path};
use super::launch_mark::{LaunchMark, Lineage};
use super::options::Options;
use super::rank::Rank;
use super::record_keeper::keeps_records;
use crate::accel::host_name;
use crate::cli::console::note;
use crate::durable::{publish_folder, remove_folder, rename};
use crate::text_file::is_listed;
use crate::train::{
    CHECKPOINTS, CheckpointDir, LOCK_FILE, LockedFolder, PROFILE_FILE, free_bytes, unwritable,
};
use crate::{Error, Result, units};

/// A folder that this job alone writes, for as long as it lives.
pub(super) struct RunFolder {
    locked: LockedFolder,
    is_resumed: bool,
    must_go_on: bool,
    keeps_records: bool,
    /// The id of the launch that began the run, if it is resumed and any disk tells.
    first_launch: Option<String>,
    backlog: Backlog,
    /// The metrics that are to replace this disk's, once it has room for them.
    history: RefCell<Option<Vec<u8>>>,
}

fn unusable(path: &Path, cause: io::Error) -> Error {
    unwritable(path, "--out", cause)
}

impl RunFolder {
    /// Every rank calls it. It changes nothing of an earlier run, but for one that `--overwrite`
    /// replaces on the disk of a machine that has joined.
    pub fn claim(rank: &Rank) -> Result<Self> {
        let Rank { options, consensus, .. } = rank;
        let path = chosen_path(rank)?;
        consensus.agree(check_holds_no_foreign_files(&path))?;
        let locked = LockedFolder::claim(&path, "--out", consensus)?;
        let keeps_records = keeps_records(&locked, consensus)?;
        let speaks_for_a_run = keeps_records && holds_a_run(&path);
        let lineage = Lineage::find(rank, &path, speaks_for_a_run)?;
        let is_elastic = rank.is_elastic();
        let folder = Self {
            locked,
            is_resumed: options.resume || lineage.is_restart,
            must_go_on: lineage.is_restart || options.resume && is_elastic,
            keeps_records,
            first_launch: lineage.first_launch,
            backlog: Backlog::default(),
            history: RefCell::default(),
        };
        let is_usable = match lineage.is_of_another_run {
            true => folder.clear_of_another_run(options),
            false => folder.check_is_free(options),
        };
        consensus.agree(is_usable)?;
        let [has_run] =
            consensus.any([lineage.is_restart || options.resume && speaks_for_a_run])?;
        if is_elastic && rank.job.is_some_and(|job| job.is_restarted) && !has_run {
            rank.note(
                "warning: none of these machines has any of the run's files, so it starts at step 1; \
                 a machine that comes back with a checkpoint takes it on from there",
            );
        }
        if (lineage.is_restart || folder.first_launch.is_some()) && !holds_a_run(&path) {
            // The resume copies files to this disk, which with no mark would pass for another run's.
            folder.mark_as_started_by(rank.launch_id())?;
        }
        Ok(folder)
    }

    pub fn locked(&self) -> LockedFolder {
        self.locked.clone()
    }

    /// On request, or because this job's launcher has started it again.
    pub fn is_resumed(&self) -> bool {
        self.is_resumed
    }

    /// Whether a launcher goes on with the run unattended, so that what may pass must not end it.
    pub fn must_go_on(&self) -> bool {
        self.must_go_on
    }

    /// True for one rank on each disk, which writes the metrics there. Rank 0 is one of them.
    pub fn keeps_records(&self) -> bool {
        self.keeps_records
    }

    pub fn backlog(&self) -> Backlog {
        self.backlog.clone()
    }

    pub fn hold_history(&self, metrics: Vec<u8>) {
        self.history.replace(Some(metrics));
    }

    pub fn take_history(&self) -> Option<Vec<u8>> {
        self.history.take()
    }

    /// Has this disk's record keeper `write` in the folder. If the run must go on, a failure is a
    /// warning, and `write` is tried again as it does.
    fn store(&self, write: impl Fn(&Path) -> Result<()> + 'static) -> Result<()> {
        let path = self.path().to_owned();
        match self.keeps_records.then(|| write(&path)) {
            Some(Err(error)) if self.must_go_on => {
                note(format!("warning: {error}; training continues, and it is written later"));
                self.backlog.push(move || write(&path));
                Ok(())
            }
            outcome => outcome.unwrap_or(Ok(())),
        }
    }

    /// Marks each disk, and only once every disk has been [prepared](Self::prepare).
    pub fn mark_as_started_by(&self, launch_id: Option<&str>) -> Result<()> {
        match launch_id
            .or(self.first_launch.as_deref())
            .map(|id| LaunchMark::new(id, self.first_launch.as_deref()))
        {
            Some(mark) => self.store(move |folder| mark.write(folder)),
            None if self.is_resumed => Ok(()),
            None => self.store(LaunchMark::remove),
        }
    }

    /// Writes the run's flags to each of its disks.
    pub fn store_flags(&self, options: &Options) -> Result<()> {
        let flags = options.run_flags.clone();
        self.store(move |folder| flags.write(folder))
    }

    /// Writes what timing chose to each of the run's disks. A new run drops an older one's record.
    pub fn store_layout(&self, record: Option<&LayoutRecord>) -> Result<()> {
        match record.cloned() {
            Some(record) => return self.store(move |folder| record.write(folder)),
            None if self.is_resumed || !self.keeps_records => {}
            None => drop(fs::remove_file(self.path().join(LAYOUT_FILE))),
        }
        Ok(())
    }

    fn clear_of_another_run(&self, options: &Options) -> Result<()> {
        if !options.overwrite {
            return Err(self.refusal(&format!(
                "on {} holds another run than the one that this job continues; move it away there, \
                 or leave that machine out, or if it is a copy of this run, give it the `.launch` \
                 of another machine",
                host_name()
            )));
        }
        self.set_aside(&[MODEL, ADAPTER, CHECKPOINTS])
            .map_err(|cause| unusable(self.path(), cause))?;
        self.remove_records();
        Ok(())
    }

    fn remove_records(&self) {
        for file in [METRICS_FILE, LAYOUT_FILE, PROFILE_FILE, REPORT_FILE] {
            fs::remove_file(self.path().join(file)).ok();
        }
    }

    fn check_is_free(&self, options: &Options) -> Result<()> {
        if options.overwrite || self.is_resumed || !self.locked.holds_lock() {
            return Ok(());
        }
        let problem = if is_listed(&self.path().join(self.result_name())) {
            "already holds a run; choose another --out, or pass --overwrite"
        } else if let Some(step) = self.checkpoints().steps()?.last() {
            &format!(
                "already holds an unfinished run; pass --resume to continue from step {step}, or \
                 --overwrite, or choose another --out"
            )
        } else if has_metrics(self.path()) {
            "already holds an unfinished run; choose another --out, or pass --overwrite"
        } else {
            return Ok(());
        };
        Err(self.refusal(problem))
    }

    fn refusal(&self, problem: &str) -> Error {
        Error::Input(format!("{} {problem}", self.path().display()))
    }

    /// Refuses a disk that has no room for `bytes` more, and sets aside what the run replaces: a
    /// model, and with `overwrite` the checkpoints too.
    pub fn prepare(&self, bytes: u64, overwrite: bool) -> Result<()> {
        if !self.locked.holds_lock() {
            return Ok(());
        }
        self.checkpoints().remove_partials()?;
        self.discard_staged()?;
        if let Some(free) = free_bytes(self.path()).filter(|&free| free < bytes) {
            let [needed, free] = [bytes, free].map(units::bytes);
            let refusal = self.refusal(&format!(
                "needs {needed} for its export, and its disk has {free} free; make room there, or \
                 move the run to another disk"
            ));
            if !self.must_go_on {
                return Err(refusal);
            }
            note(format!("warning: {refusal}"));
        }
        if !self.is_resumed {
            [PROFILE_FILE, REPORT_FILE]
                .iter()
                .for_each(|name| drop(fs::remove_file(self.path().join(name))));
        }
        let replaced = if overwrite && !self.is_resumed {
            &[MODEL, ADAPTER, CHECKPOINTS][..]
        } else {
            &[MODEL, ADAPTER]
        };
        self.set_aside(replaced).map_err(|cause| match self.must_go_on {
            true => Error::io("set aside the model in", self.path(), cause),
            false => unusable(self.path(), cause),
        })
    }

    /// For a new run that may leave this disk out. Afterwards it has only that run's flags, so that
    /// a resume takes nothing of an older run for its own.
    pub fn keep_only_flags(&self, options: &Options) -> Result<()> {
        if !self.locked.holds_lock() {
            return Ok(());
        }
        self.prepare(0, options.overwrite)?;
        self.remove_records();
        self.store_flags(options)
    }

    fn set_aside(&self, names: &[&str]) -> io::Result<()> {
        let held: Vec<_> = names.iter().filter(|name| is_listed(&self.path().join(name))).collect();
        if held.is_empty() {
            return Ok(());
        }
        // A run that was set aside before stays too.
        let (mut aside, mut number) = (self.path().join(REPLACED), 1);
        while [MODEL, ADAPTER, CHECKPOINTS].iter().any(|name| is_listed(&aside.join(name))) {
            number += 1;
            aside = self.path().join(REPLACED).join(number.to_string());
        }
        fs::create_dir_all(&aside)?;
        for file in [METRICS_FILE, FLAGS_FILE, LAYOUT_FILE] {
            if is_listed(&self.path().join(file)) {
                fs::copy(self.path().join(file), aside.join(file))?;
            }
        }
        held.into_iter().try_for_each(|name| {
            match rename(self.path().join(name), aside.join(name)) {
                // On a disk with no locks, another rank may have been first.
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
                _ => Ok(()),
            }
        })
    }

    pub fn path(&self) -> &Path {
        self.locked.path()
    }

    /// The folder that a run here ends with: the model, unless a finished one wrote only the adapter.
    pub fn result_name(&self) -> &'static str {
        if is_listed(&self.path().join(ADAPTER).join(FINISHED_FILE)) { ADAPTER } else { MODEL }
    }

    pub fn checkpoints(&self) -> CheckpointDir {
        CheckpointDir::of_run(self.path())
    }

    fn staged(&self, name: &str) -> PathBuf {
        self.path().join(format!("{name}.partial"))
    }

    /// An empty folder for the model or the adapter, which [`publish`](Self::publish) then renames.
    pub fn stage(&self, name: &str) -> Result<PathBuf> {
        let staged = self.staged(name);
        fs::create_dir(&staged).map_err(|cause| Error::io("create", &staged, cause))?;
        Ok(staged)
    }

    pub fn discard_staged(&self) -> Result<()> {
        [MODEL, ADAPTER].iter().try_for_each(|name| remove_folder(&self.staged(name)))
    }

    pub fn publish(&self, name: &str) -> Result<PathBuf> {
        publish_folder(&self.staged(name), &self.path().join(name)).map(|()| self.path().join(name))
    }

    pub fn remove_replaced_run(&self) -> Result<()> {
        if self.locked.holds_lock() { remove_folder(&self.path().join(REPLACED)) } else { Ok(()) }
    }
}

/// For a machine that a resumed run leaves out, so that `--resume --out DIR` finds its flags there too.
/// The folder of any run, which may be this one's on a shared disk, stays as it is.
pub(super) fn store_flags_for_absent_run(options: &Options) {
    let is_free =
        |out: &&PathBuf| !is_listed(&out.join(LOCK_FILE)) && !is_listed(&out.join(METRICS_FILE));
    if let Some(out) = options.out.as_ref().filter(is_free) {
        // Without them, a resume here needs the whole command.
        fs::create_dir_all(out).ok();
        options.run_flags.write(out).ok();
    }
}
